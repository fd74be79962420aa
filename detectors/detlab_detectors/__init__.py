"""Object detectors on one fixed-shape contract, usable in any PyTorch script."""
