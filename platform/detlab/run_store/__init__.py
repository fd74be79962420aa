"""Run directories, their event logs and their leases."""
