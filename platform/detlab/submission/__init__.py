"""Submitting a command to a cluster through Ray's Jobs API, with the local files that it needs."""
