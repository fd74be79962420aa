"""A detector's positive samples on one image, at each scale at which the detector processes it."""

from typing import Any, NamedTuple

import numpy as np
import torch

from detlab.errors import UsageError
from detlab.models.spec import ModelSpec
from detlab_detectors.anchor_based.anchors import get_anchor_shapes
from detlab_detectors.contract import Detector
from detlab_pipelines.batching.canvas import Size
from detlab_pipelines.batching.instances import Instances
from detlab_pipelines.ground_truth import GroundTruth


class AssignedView(NamedTuple):
    """The G ground-truth boxes and P positive samples of one image at one scale."""

    scale: float
    size: Size  # of the resized image, at the top left of the canvas
    canvas: Size
    boxes: np.ndarray  # (G, 4) in canvas pixels
    labels: np.ndarray  # (G,)
    regions: np.ndarray  # (P, 4) the positive anchors or cells
    matched_gt_indices: np.ndarray  # (P,) index of each positive's ground-truth box
    heatmap: np.ndarray | None  # (h, w) over the canvas

    def count_positives(self) -> np.ndarray:
        """Return the (G,) number of positives per box."""
        return np.bincount(self.matched_gt_indices, minlength=len(self.boxes))


class Assigner:
    """Runs a detector's target assignment on ground truth.

    An untrained network's outputs carry no information about the image, so it runs once per canvas, on noise.
    """

    def __init__(self, spec: ModelSpec) -> None:
        if spec.config.detector_class.positives is Detector.positives:
            raise UsageError(
                f"{spec.config.detector_name} does not expose its positive samples. To inspect it, implement "
                "a method `positives(outputs, targets)` that returns a detlab_detectors.tensors.Positives."
            )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(spec.config.seed)
            self.detector = spec.build_detector(for_training=False).eval()
        self.canvas_spec = spec.layout
        # A detector trained on patches learns one object size, and detects each object at some image pyramid scale.
        self.pyramid_scales = spec.get_test_scales() if spec.needs.patch else None
        self.outputs_by_canvas: dict[Size, Any] = {}

    def __call__(self, ground_truth: GroundTruth, image_index: int) -> list[AssignedView]:
        """Return the assignment of one image: one view per pyramid scale, or a single view without a pyramid."""
        size = ground_truth.sizes[image_index]
        return [
            self._assign_view(ground_truth, image_index, scale, *self.canvas_spec.compute_eval_sizes(size, scale))
            for scale in self.pyramid_scales or (1.0,)
        ]

    def get_anchor_shapes(self) -> torch.Tensor | None:
        """Return the (A, 2) effective anchor widths and heights, or None for an anchor-free detector.

        A detector that adjusts its anchors beyond scale and stretch defines a `get_anchor_shapes` method.
        """
        detector: Any = self.detector
        if not hasattr(detector.values, "anchors"):
            return None
        shapes = (
            detector.get_anchor_shapes()
            if hasattr(detector, "get_anchor_shapes")
            else get_anchor_shapes(detector.values)
        )
        return shapes.double()

    @torch.no_grad()
    def _assign_view(
        self, ground_truth: GroundTruth, image_index: int, scale: float, size: Size, canvas: Size
    ) -> AssignedView:
        if canvas not in self.outputs_by_canvas:
            noise = torch.rand(1, 3, *canvas, generator=torch.Generator().manual_seed(0))
            self.outputs_by_canvas[canvas] = self.detector(noise)
        instances = Instances.from_ground_truth(ground_truth.take(np.array([image_index])), np.array([size]))
        instances = instances.take_objects()
        targets = instances.to_targets(1)
        regions, matched_gt_indices, heatmap = self.detector.positives(self.outputs_by_canvas[canvas], targets)
        is_positive = matched_gt_indices[0] >= 0
        return AssignedView(
            scale,
            size,
            canvas,
            instances.boxes,
            instances.labels,
            regions.reshape(-1, 4)[is_positive].numpy(),
            matched_gt_indices[0][is_positive].numpy(),
            None if heatmap is None else heatmap[0].numpy(),
        )
