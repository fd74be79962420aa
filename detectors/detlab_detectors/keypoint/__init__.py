"""Anchor-free detectors that predict keypoint heatmaps."""
