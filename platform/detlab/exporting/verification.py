"""Verification of an exported graph in onnxruntime against PyTorch."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor, nn

from detlab.errors import UsageError
from detlab.exporting.graph import OUTPUT_NAMES, ExportWrapper, get_graph_inputs
from detlab_detectors.contract import AnyDetector
from detlab_pipelines.batching.eval_batcher import EvalBatch

GraphOutputs = list[np.ndarray]  # boxes, scores and labels, optionally followed by the raw network outputs
BOX_TOLERANCE, SCORE_TOLERANCE = 0.5, 0.001
NETWORK_TOLERANCE = 0.001  # relative to an output's largest magnitude
ROUNDING_NOISE_STD = 1e-5  # relative; simulates floating-point rounding differences
MIN_MATCHED_FRACTION = 0.75  # of the detections that are stable under rounding noise


@dataclass(frozen=True)
class DetectionAgreement:
    detections: int  # total over both runtimes
    matched: int  # detections that the other runtime also has, within the tolerances
    box_error: float  # maximum over the matched detections, in pixels
    score_error: float

    @property
    def matched_fraction(self) -> float:
        return self.matched / self.detections if self.detections else 1


def check_network(model: ir.Model, detector: AnyDetector, batch: EvalBatch) -> float:
    """Return the maximum error of the raw outputs of `model`, relative to each output's largest magnitude.

    Raise `UsageError` if it exceeds `NETWORK_TOLERANCE` or is NaN.
    """
    (onnx_outputs,) = _run_onnxruntime(ir.to_proto(model).SerializeToString(), [batch])
    pairs = list(zip(_run_torch(detector, batch), onnx_outputs, strict=True))[len(OUTPUT_NAMES) :]
    errors = [np.abs(expected - actual).max() / max(1e-6, np.abs(expected).max()) for expected, actual in pairs]
    if not (error := float(np.max(errors, initial=0))) <= NETWORK_TOLERANCE:
        raise UsageError(
            f"The exported network's outputs differ from PyTorch's by {error:.2%}, and the tolerance is "
            f"{NETWORK_TOLERANCE:.2%}. No file was written."
        )
    return error


def check_detections(
    serialized_model: bytes, detector: AnyDetector, batches: Sequence[EvalBatch]
) -> DetectionAgreement:
    """Return the agreement between the detections of `serialized_model` and `detector`, or raise `UsageError`.

    Where scores tie, as on uniform backgrounds, rounding decides which box is kept. The required agreement is
    therefore relative to that of PyTorch with itself when rounding noise is added to each layer's outputs.
    """
    generator = torch.Generator().manual_seed(0)

    def predict_with_torch() -> list[GraphOutputs]:
        return [_run_torch(detector, batch)[: len(OUTPUT_NAMES)] for batch in batches]

    def add_rounding_noise(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return output * (1 + ROUNDING_NOISE_STD * torch.randn(output.shape, generator=generator))

    expected = predict_with_torch()
    with ExitStack() as hooks:
        for layer in detector.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_hook(add_rounding_noise))
        baseline = _compute_agreement(expected, predict_with_torch())
    agreement = _compute_agreement(expected, _run_onnxruntime(serialized_model, batches))
    min_fraction = MIN_MATCHED_FRACTION * baseline.matched_fraction
    if agreement.matched_fraction < min_fraction:
        raise UsageError(
            f"Only {agreement.matched:,} of {agreement.detections:,} detections match between onnxruntime and "
            f"PyTorch, and at least {min_fraction:.0%} must match. No file was written."
        )
    return agreement


def _run_onnxruntime(serialized_model: bytes, batches: Sequence[EvalBatch]) -> list[GraphOutputs]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(serialized_model, options, ["CPUExecutionProvider"])
    return [
        session.run(None, {name: tensor.numpy() for name, tensor in get_graph_inputs(batch).items()})
        for batch in batches
    ]


@torch.no_grad()
def _run_torch(detector: AnyDetector, batch: EvalBatch) -> GraphOutputs:
    return [tensor.numpy() for tensor in ExportWrapper(detector, batch)(list(get_graph_inputs(batch).values()))]


def _compute_agreement(expected: list[GraphOutputs], actual: list[GraphOutputs]) -> DetectionAgreement:
    """Match the detections of each image in both directions. Both arguments have one element per batch."""
    per_image = [[image for batch in batches for image in zip(*batch, strict=True)] for batches in (expected, actual)]
    errors = np.concatenate(
        [_compute_nearest_errors(*pair) for a, b in zip(*per_image, strict=True) for pair in ((a, b), (b, a))]
    )
    matched_errors = errors[(errors <= (BOX_TOLERANCE, SCORE_TOLERANCE)).all(axis=1)]
    return DetectionAgreement(len(errors), len(matched_errors), *matched_errors.max(axis=0, initial=0).tolist())


def _compute_nearest_errors(queries: Sequence[np.ndarray], candidates: Sequence[np.ndarray]) -> np.ndarray:
    """Return the (D, 2) box and score errors from each detection in `queries` to the nearest in `candidates`.

    Both are one image's boxes, scores and labels. Padding has score 0.
    """
    boxes, scores, labels = (array[queries[1] > 0][:, None] for array in queries)
    candidate_boxes, candidate_scores, candidate_labels = candidates
    errors = np.stack([np.abs(boxes - candidate_boxes).max(axis=-1), np.abs(scores - candidate_scores)], axis=-1)
    errors[(labels != candidate_labels) | (candidate_scores <= 0)] = np.inf
    nearest = (errors / (BOX_TOLERANCE, SCORE_TOLERANCE)).max(axis=-1).argmin(axis=1)
    return errors[np.arange(len(errors)), nearest]
