"""Sampling of each rank's images at each step, and their delivery through Ray Data."""
