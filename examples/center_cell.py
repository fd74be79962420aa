"""A custom detector in one file: the cells near a box's center predict its class and its four sides.

Run from this directory:

    detlab train center_cell:CenterCell --data PATH
    detlab tune center_cell:CenterCell --data PATH --trials 8
"""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from detlab_detectors.assignment import IGNORED, apply_ignore_regions, best_box, labels_of
from detlab_detectors.boxes import centers, distances_to_boxes
from detlab_detectors.contract import Detector, Setup
from detlab_detectors.decoding.candidates import best_pairs, within_image
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.losses import focal, giou_loss, masked_sum, one_hot, prior_logit
from detlab_detectors.networks.pyramid import FeaturePyramid, Tower, head_conv
from detlab_detectors.settings import DetectorConfig, Range, SearchSpace, value, weight
from detlab_detectors.tensors import Detections, Noise, Positives, Targets, Term, pick

STRIDE = 16


class CenterCellConfig(DetectorConfig):
    reach: float = value(1.0, "radius of the positive region around a box's center, in strides", gt=0)
    box_weight: float = weight(2.0)


class Outputs(NamedTuple):
    logits: Tensor  # (B, N, C)
    boxes: Tensor  # (B, N, 4)
    grid: Grid


class CenterCell(Detector[CenterCellConfig, Outputs]):
    Config = CenterCellConfig
    search: ClassVar[SearchSpace] = {"reach": Range(0.75, 2.0), "box_weight": Range(1.0, 4.0, log=True)}

    def __init__(self, config: CenterCellConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.pyramid = FeaturePyramid(setup, [STRIDE])
        self.tower = Tower(self.pyramid.width, depth=2, group_norm=True)
        self.classes = head_conv(self.pyramid.width, setup.num_classes, bias=prior_logit(0.01))
        self.sides = head_conv(self.pyramid.width, 4)

    def forward(self, images: Tensor) -> Outputs:
        features = self.tower(self.pyramid(images)[0])
        grid = Grid.of([features], [STRIDE])
        distances = flatten_maps([self.sides(features)], 4).clamp(max=8).exp() * STRIDE
        logits = flatten_maps([self.classes(features)], self.setup.num_classes)
        return Outputs(logits, distances_to_boxes(grid.points(), distances), grid)

    def positives(self, outputs: Outputs, targets: Targets) -> Positives:
        points = outputs.grid.points()

        def compute_match_quality(chunk: Targets) -> Tensor:
            distance = (centers(chunk.boxes)[:, :, None] - points).norm(dim=-1)
            # A tuned setting is read from `self.values`, as a tensor, so that trials share one compiled step.
            return torch.where(distance < self.values.reach * STRIDE, -distance, -torch.inf)

        matched_gt_index = best_box(compute_match_quality, targets, len(points))[1]
        return Positives(outputs.grid.cells(), apply_ignore_regions(matched_gt_index, points, targets))

    def losses(self, outputs: Outputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        matched_gt_index = self.positives(outputs, targets).owner
        positive = matched_gt_index >= 0
        classes = one_hot(labels_of(matched_gt_index, targets), self.setup.num_classes)
        class_losses = focal(outputs.logits, classes, alpha=0.25, gamma=2.0).sum(dim=-1)
        # Compute the box loss at every cell and mask it, since selecting rows would make the shapes dynamic.
        box_losses = giou_loss(outputs.boxes, pick(targets.boxes, matched_gt_index))
        return {
            "class": Term(masked_sum(class_losses, matched_gt_index != IGNORED), positive.sum()),
            "box": Term(masked_sum(box_losses, positive), positive.sum()),
        }

    def candidates(self, outputs: Outputs, sizes: Tensor) -> Detections:
        cells, labels, scores = best_pairs(
            outputs.logits.sigmoid(), outputs.grid.level_sizes, self.config.score_threshold, self.config.max_candidates
        )
        return within_image(Detections(pick(outputs.boxes, cells), scores, labels), sizes)
