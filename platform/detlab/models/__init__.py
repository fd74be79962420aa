"""Model specifications, checkpoints and device support."""
