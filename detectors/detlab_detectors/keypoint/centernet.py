"""CenterNet, "Objects as Points" (Zhou et al., 2019): an object is a center heatmap peak with a regressed size."""

from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from detlab_detectors.boxes import centers, centers_to_boxes, get_box_sizes
from detlab_detectors.contract import Setup
from detlab_detectors.keypoint.base import (
    KEYPOINT_TRAINING,
    KeypointBranch,
    KeypointConfig,
    KeypointDetector,
    KeypointOutputs,
    build_paper_recipe,
    sum_offset_losses,
    sum_regression_losses,
)
from detlab_detectors.keypoint.heatmaps import compute_heatmap_scores, find_peaks, gather_cells
from detlab_detectors.losses import giou_loss, masked_sum
from detlab_detectors.settings import Choice, Range, SearchSpace, Suppression, shape, value, weight
from detlab_detectors.tensors import Detections, Noise, Targets, Term

MAX_LOG_SIZE = 8.0
SAMPLE_SPACING = 0.12  # between the 3 x 3 points that regress a box under the GIoU loss, as a fraction of its size
OFFSET_UNIT = 0.25  # of those points' offsets, as a fraction of the predicted size
GIOU_SCALE = 30.0  # gives the magnitude of the L1 loss in cells, so that `size_weight` suits both
PAPER_SETTINGS = {"detector.sizes": "linear", "detector.radius": "legacy", "detector.suppression": "none"}


class CenterNetConfig(KeypointConfig):
    sizes: Literal["exp", "linear"] = shape("exp", "a size is exp(output) times `typical_size`, or the output in cells")
    box_loss: Literal["l1", "giou"] = shape("l1", "L1 at the center's cell, or GIoU at 3 x 3 cells around it")
    typical_size: float | None = value(None, "typical box side in input pixels; follows the data", gt=0)
    size_weight: float = weight(0.1)
    suppression: Suppression = "none"

    @model_validator(mode="after")
    def _validate_box_loss(self) -> Self:
        if self.box_loss == "giou" and self.sizes == "linear":
            raise ValueError("sizes=linear can be negative, which GIoU cannot correct. Also set detector.box_loss=l1")
        return self


def compute_region_terms(outputs: KeypointOutputs, targets: Targets) -> dict[str, Term]:
    """Return the losses of the boxes that 3 x 3 cells around each center predict, since a peak may be at any of them.

    "size" is their GIoU loss, and "offset" the L1 error of their centers as a fraction of the object's size.
    """
    maps, grid, gt_boxes = outputs.maps["center"], outputs.grid, targets.boxes[:, :, None]
    steps = torch.arange(-1, 2, device=gt_boxes.device) * SAMPLE_SPACING
    samples = centers(gt_boxes) + get_box_sizes(gt_boxes) * torch.cartesian_prod(steps, steps)
    cells = grid.locate_points(samples.flatten(1, 2))[0]
    points, sizes = (  # (S, B, M, 9, 2)
        grid.to_pixels(values).unflatten(2, samples.shape[1:3])
        for values in (cells + gather_cells(maps["offset"], cells), gather_cells(maps["size"], cells))
    )
    box_losses = GIOU_SCALE * giou_loss(centers_to_boxes(points, sizes), gt_boxes).mean(dim=(0, 3))
    offset_losses = ((points - centers(gt_boxes)) / get_box_sizes(gt_boxes).clamp(min=1)).abs().mean(dim=(0, 3, 4))
    return {
        "size": Term(masked_sum(box_losses, targets.valid), targets.valid.sum()),
        "offset": Term(masked_sum(offset_losses, targets.valid), targets.valid.sum()),
    }


class CenterNet(KeypointDetector[CenterNetConfig]):
    Config = CenterNetConfig
    rounds_sizes_up = False
    search: ClassVar[SearchSpace] = {
        "overlap": Range(0.1, 0.7),
        "size_weight": Range(0.05, 0.3, log=True),
        "offset_weight": Range(0.5, 2.0, log=True),
    }
    decoding_search: ClassVar[SearchSpace] = {"suppression": Choice(("none", "nms", "soft"))}
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {**KEYPOINT_TRAINING, "detector.box_loss": "giou", "detector.suppression": "nms"},
        "paper": {
            **build_paper_recipe("resnet18", 1.25e-4, 32, 140, 90, 120),
            **PAPER_SETTINGS,
            "detector.upsampling": "transposed",
            "detector.deformable": True,
            "detector.width": 64,
        },
        "paper-dla34": {
            **build_paper_recipe("dla34", 1.25e-4, 32, 230, 180, 210),
            **PAPER_SETTINGS,
            "detector.upsampling": "aggregation",
            "detector.deformable": True,
            "detector.head_width": 256,
        },
        "paper-hourglass": {**build_paper_recipe("hourglass104", 2.5e-4, 24, 50, 40), **PAPER_SETTINGS},
    }

    @classmethod
    def fit(cls, config: CenterNetConfig, setup: Setup, box_sizes: Tensor) -> CenterNetConfig:
        typical_size = max(1.0, round(box_sizes.median().item(), 1)) if len(box_sizes) else max(setup.canvas) / 8
        config = super().fit(config, setup, box_sizes)
        return config.model_copy(update={"typical_size": config.typical_size or typical_size})

    def build_branches(self) -> dict[str, KeypointBranch]:
        return {"center": self.build_branch(size=2, offset=2)}

    def forward(self, images: Tensor) -> KeypointOutputs:
        outputs = super().forward(images)
        maps = outputs.maps["center"]
        if self.config.sizes == "exp":
            # A linear output needs much of a short run to reach the magnitude of the object sizes.
            typical_size = outputs.grid.to_cells(self.values.typical_size.expand(2))
            maps["size"] = maps["size"].clamp(max=MAX_LOG_SIZE).exp() * typical_size[:, None, None]
        if self.config.box_loss == "giou":
            maps["offset"] = 0.5 + (maps["offset"] - 0.5) * maps["size"] * OFFSET_UNIT
        return outputs

    def get_keypoints(self, targets: Targets) -> dict[str, Tensor]:
        return {"center": centers(targets.boxes)}

    def losses(self, outputs: KeypointOutputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        assigned = self.assign_targets(outputs.grid, targets)
        terms = {"heat": self.compute_heatmap_term(outputs, assigned, targets)}
        if self.config.box_loss == "giou":
            return terms | compute_region_terms(outputs, targets)
        sizes = outputs.grid.to_cells(get_box_sizes(targets.boxes))
        size_loss = sum_regression_losses(
            outputs.maps["center"]["size"], assigned["center"].cells, sizes, targets.valid, beta=0
        )
        num_coordinates = 2 * targets.valid.sum()
        return terms | {
            "size": Term(size_loss, num_coordinates),
            "offset": Term(sum_offset_losses(outputs, assigned, targets.valid, beta=0), num_coordinates),
        }

    def group_keypoints(self, outputs: KeypointOutputs, sizes: Tensor) -> Detections:
        maps, grid = outputs.maps["center"], outputs.grid
        heatmap = compute_heatmap_scores(maps["heat"][-1], sizes, grid)
        peaks = find_peaks(heatmap, maps["offset"][-1], self.config.detection_limit, grid)
        boxes = centers_to_boxes(peaks.points, grid.to_pixels(gather_cells(maps["size"][-1], peaks.cells)))
        return Detections(boxes, peaks.scores, peaks.labels)
