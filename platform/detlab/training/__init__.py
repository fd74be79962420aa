"""The training step, the training loop, the worker function and its Ray Train launcher."""
