"""Hyperparameter searches and studies: trials under one parent run, scheduled by Ray Tune."""
