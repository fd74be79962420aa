"""Detectors that refine anchor boxes."""
