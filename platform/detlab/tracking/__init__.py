"""Experiment tracking and the model registry in MLflow."""
