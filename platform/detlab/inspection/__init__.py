"""Target assignment on a dataset before training: the positive samples, and the boxes that have none."""
