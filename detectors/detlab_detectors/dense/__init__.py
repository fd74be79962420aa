"""Anchor-free detectors that predict a box at every cell."""
