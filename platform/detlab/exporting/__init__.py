"""ONNX export: tracing a trained detector, and verifying the graph against PyTorch."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # otherwise onnxruntime sends telemetry on import
