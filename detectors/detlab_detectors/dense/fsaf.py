"""FSAF (Zhu et al., 2019): online feature selection assigns each box to the FPN level with the lowest loss."""

from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from detlab_detectors.anchor_based.retinanet import (
    AnchorOutputs,
    RetinaNetConfig,
    assign_anchors,
    build_anchor_head,
    compute_anchor_losses,
    decode_anchor_candidates,
)
from detlab_detectors.assignment import NEGATIVE, best_box, find_ignored_points, labels_of, split_box_chunks
from detlab_detectors.boxes import (
    compute_areas,
    compute_intersections,
    compute_margins,
    distances_to_boxes,
    scale_boxes,
)
from detlab_detectors.contract import Detector, Setup
from detlab_detectors.grid import Grid
from detlab_detectors.losses import focal, iou_loss, one_hot
from detlab_detectors.networks.dense_head import (
    STRIDES,
    TOWER_TRAINING,
    DenseHead,
    LevelRangeConfig,
    Towers,
    select_dense_candidates,
)
from detlab_detectors.recipes import COCO_1X
from detlab_detectors.settings import Range, SearchSpace, shape, value, weight
from detlab_detectors.tensors import Detections, Noise, Positives, Targets, Term, pick

NUM_LEVELS = len(STRIDES)
MIN_CELL_OVERLAP = 0.01  # fraction of a cell's area
MIN_DISTANCE = 4e-4  # in strides, so that a predicted box always has an area
FINEST_LEVEL_SIZE = 224 / 4  # the heuristic gives ImageNet's 224 pixels to stride 32

FULL_SIZE_RECIPE: dict[str, Any] = {**COCO_1X, "clip_norm": 10.0, "detector.width": 256, "detector.norm": "none"}


class FsafConfig(RetinaNetConfig, LevelRangeConfig):
    """The anchor settings apply only with `joint`, and `range_scale` only with heuristic selection."""

    joint: bool = shape(False, "also train and decode RetinaNet's anchor branch, on the same towers")
    selection: Literal["online", "heuristic"] = shape("online", "select a box's level by lowest loss, or by its size")
    ignoring: Literal["all_levels", "paper"] = shape(
        "all_levels",
        "levels where a box's ring is ignored; paper: only its level and the adjacent ones",
    )
    effective: float = value(0.2, "fraction of a box's width and height whose cells may be positive", gt=0, le=1)
    ring: float = value(0.3, "additional fraction whose cells are ignored for the box's class", ge=0, le=1)
    free_weight: float = value(0.5, "when joint, multiplies the weights of the anchor-free `class` and `box`", ge=0)
    anchor_class_weight: float = weight()
    anchor_box_weight: float = weight()


class FsafOutputs(NamedTuple):
    logits: Tensor  # (B, N, C)
    distances: Tensor  # (B, N, 4) left, top, right, bottom in pixels
    grid: Grid
    anchor_outputs: AnchorOutputs | None = None


class LevelSelection(NamedTuple):
    level: Tensor  # (B, M) each box's level; negative if it has no candidate on any
    matched_gt_index: Tensor  # (B, N) negative for a cell that is not positive
    ignored: Tensor  # (B, N, C) bool


def find_overlapping_cells(grid: Grid, regions: Tensor) -> Tensor:
    """Return a (B, m, N) mask of the cells that overlap each of `regions` (B, m, 4)."""
    cells = grid.cells()
    return compute_intersections(cells, regions[:, :, None]) > MIN_CELL_OVERLAP * compute_areas(cells)


def get_cell_levels(grid: Grid) -> Tensor:
    return grid.expand_per_level(range(NUM_LEVELS)).long()


class Fsaf(Detector[FsafConfig, FsafOutputs]):
    Config = FsafConfig
    family = "dense"
    search: ClassVar[SearchSpace] = {
        "effective": Range(0.15, 0.4),
        "ring": Range(0.0, 0.3),
        "box_weight": Range(0.5, 2.0, log=True),
    }
    decoding_search: ClassVar[SearchSpace] = {"nms_iou": Range(0.4, 0.7)}
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "default": TOWER_TRAINING,
        "joint": {**TOWER_TRAINING, "detector.joint": True},
        "paper": {
            **FULL_SIZE_RECIPE,
            "detector.joint": True,
            "detector.ignoring": "paper",
            "detector.anchor_source": "paper",
            "detector.delta_loss": "smooth_l1",
            "detector.balance": 0.0,
            "detector.range_scale": 1.0,
        },
        "no-ring": {**FULL_SIZE_RECIPE, "detector.ring": 0.0},
    }

    @classmethod
    def fit(cls, config: FsafConfig, setup: Setup, box_sizes: Tensor) -> FsafConfig:
        config = config.fit_range_scale(setup.canvas)
        return config.fit_anchors(box_sizes, setup.canvas) if config.joint else config

    def __init__(self, config: FsafConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.towers = Towers(config, setup)
        self.resolved_settings["width"] = self.towers.width
        # The paper's output unit is 4 strides. Normalized features are much larger, and at that gain one optimizer
        # step can permanently deactivate the ReLU of a side.
        self.unit = 4.0 if config.norm == "none" else 1.0
        self.head = DenseHead(self.towers.width, setup.num_classes, box_bias=1 / self.unit)
        self.anchor_head = build_anchor_head(self.towers.width, config, setup) if config.joint else None

    def forward(self, images: Tensor) -> FsafOutputs:
        features = self.towers(images)
        grid = features.grid
        logits, raw = self.head(features)
        anchor_outputs = None
        if self.anchor_head is not None:
            anchor_logits, deltas = self.anchor_head(features)
            anchor_outputs = AnchorOutputs(anchor_logits, deltas, grid)
        return FsafOutputs(logits, self.to_pixels(raw, grid), grid, anchor_outputs)

    def to_pixels(self, raw: Tensor, grid: Grid) -> Tensor:
        return raw.relu() * self.unit * grid.expand_per_level(STRIDES)[:, None]

    def assign_effective_regions(self, grid: Grid, targets: Targets) -> Tensor:
        """Return (B, N): the smallest box that contains each cell and overlaps it with its effective region."""
        points = grid.points()

        def compute_match_quality(chunk: Targets) -> Tensor:
            boxes = chunk.boxes[:, :, None]
            regions = scale_boxes(chunk.boxes, self.values.effective)
            effective = find_overlapping_cells(grid, regions) & (compute_margins(points, boxes) > 0)
            return torch.where(effective, -compute_areas(boxes), -torch.inf)

        return best_box(compute_match_quality, targets, len(points))[1]

    def compute_ignore_mask(
        self, grid: Grid, targets: Targets, matched_gt_index: Tensor, level: Tensor | None = None
    ) -> Tensor:
        """Return a (B, N, C) mask of the classes of other boxes whose effective region or ring overlaps each cell.

        A cell's box in `matched_gt_index` is excluded. With `level` (B, M), a box affects only that level and adjacent
        ones.
        """
        batch_size, num_cells = matched_gt_index.shape
        counts = targets.boxes.new_zeros(batch_size, self.setup.num_classes, num_cells)
        for start, chunk in split_box_chunks(targets, num_cells):
            stop = start + chunk.valid.shape[1]
            mask = find_overlapping_cells(grid, scale_boxes(chunk.boxes, self.values.effective + self.values.ring))
            mask = mask & (matched_gt_index[:, None] != torch.arange(start, stop, device=grid.device)[:, None])
            if level is not None:
                box_level = level[:, start:stop, None]
                mask = (
                    mask
                    & (box_level >= 0)
                    & (get_cell_levels(grid) >= box_level - 1)
                    & (get_cell_levels(grid) <= box_level + 1)
                )
            counts = counts.scatter_add(1, chunk.labels[..., None].expand_as(mask), mask.float())
        return (counts > 0).transpose(1, 2)

    def assign_candidates(self, grid: Grid, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return each cell's candidate box index (B, N) and the ignore mask (B, N, C), before level selection."""
        candidate_index = self.assign_effective_regions(grid, targets)
        classes = one_hot(labels_of(candidate_index, targets), self.setup.num_classes)
        if self.config.ignoring == "paper":
            return candidate_index, torch.zeros_like(classes)
        ignored = self.compute_ignore_mask(grid, targets, candidate_index)
        return torch.where((classes & ignored).any(dim=-1), NEGATIVE, candidate_index), ignored

    def compute_cell_losses(
        self, outputs: FsafOutputs, targets: Targets, matched_gt_index: Tensor, ignored: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each cell's class loss and box loss, both (B, N), as a positive of its `matched_gt_index`."""
        classes = one_hot(labels_of(matched_gt_index, targets), self.setup.num_classes)
        class_losses = torch.where(ignored, 0, focal(outputs.logits, classes, self.values.alpha, self.values.gamma))
        distances = outputs.distances.maximum(outputs.grid.expand_per_level(STRIDES)[:, None] * MIN_DISTANCE)
        box_losses = iou_loss(
            distances_to_boxes(outputs.grid.points(), distances), pick(targets.boxes, matched_gt_index)
        )
        return class_losses.sum(dim=-1), torch.where(matched_gt_index >= 0, box_losses, 0)

    @torch.no_grad()
    def compute_level_losses(
        self, outputs: FsafOutputs, targets: Targets, candidate_index: Tensor, ignored: Tensor
    ) -> Tensor:
        """Return (B, M, levels): the mean loss of each box's candidates per level, or inf where it has none."""
        class_losses, box_losses = self.compute_cell_losses(outputs, targets, candidate_index, ignored)
        # Non-candidate cells accumulate in an extra first row, which is discarded.
        bins = (candidate_index + 1) * NUM_LEVELS + get_cell_levels(outputs.grid)
        empty = class_losses.new_zeros(len(bins), (targets.valid.shape[1] + 1) * NUM_LEVELS)
        totals = empty.scatter_add(1, bins, class_losses + box_losses)
        counts = empty.scatter_add(1, bins, torch.ones_like(class_losses))
        return torch.where(counts > 0, totals / counts, torch.inf)[:, NUM_LEVELS:].unflatten(1, (-1, NUM_LEVELS))

    def assign_targets(self, outputs: FsafOutputs, targets: Targets) -> LevelSelection:
        grid = outputs.grid
        candidate_index, ignored = self.assign_candidates(grid, targets)
        if self.config.selection == "online":
            min_loss, level = self.compute_level_losses(outputs, targets, candidate_index, ignored).min(dim=-1)
            level = torch.where(min_loss < torch.inf, level, NEGATIVE)
        else:
            octaves = (compute_areas(targets.boxes).sqrt() / (FINEST_LEVEL_SIZE * self.values.range_scale)).log2()
            level = octaves.clamp(0, NUM_LEVELS - 1).long()
        matched_gt_index = torch.where(pick(level, candidate_index) == get_cell_levels(grid), candidate_index, NEGATIVE)
        if self.config.ignoring == "paper":
            ignored = self.compute_ignore_mask(grid, targets, matched_gt_index, level)
        else:
            ignored = ignored | one_hot(labels_of(candidate_index, targets), self.setup.num_classes)
        ignored = ignored | (find_ignored_points(grid.points(), targets) & (matched_gt_index < 0))[..., None]
        positive_classes = one_hot(labels_of(matched_gt_index, targets), self.setup.num_classes)
        return LevelSelection(level, matched_gt_index, ignored & ~positive_classes)

    def losses(self, outputs: FsafOutputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        _, matched_gt_index, ignored = self.assign_targets(outputs, targets)
        class_losses, box_losses = self.compute_cell_losses(outputs, targets, matched_gt_index, ignored)
        num_positives = (matched_gt_index >= 0).sum()
        terms = {"class": Term(class_losses.sum(), num_positives), "box": Term(box_losses.sum(), num_positives)}
        if outputs.anchor_outputs is not None:
            for name, term in compute_anchor_losses(outputs.anchor_outputs, targets, self.config, self.values).items():
                terms[f"anchor_{name}"] = term
        return terms

    def get_loss_weight(self, term: str) -> Tensor | float:
        term_weight = super().get_loss_weight(term)
        return term_weight * self.values.free_weight if self.config.joint and term in ("class", "box") else term_weight

    def candidates(self, outputs: FsafOutputs, sizes: Tensor) -> Detections:
        logits, distances, grid, anchor_outputs = outputs
        boxes = distances_to_boxes(grid.points(), distances)
        anchor_free = select_dense_candidates(logits.sigmoid(), boxes, grid.level_sizes, sizes, self.config)
        if anchor_outputs is None:
            return anchor_free
        return Detections.concatenate(
            [anchor_free, decode_anchor_candidates(anchor_outputs, sizes, self.config, self.values)]
        )

    def positives(self, outputs: FsafOutputs, targets: Targets) -> Positives:
        cells, matched_gt_index = outputs.grid.cells(), self.assign_targets(outputs, targets).matched_gt_index
        if outputs.anchor_outputs is None:
            return Positives(cells, matched_gt_index)
        anchors, anchor_gt_index, _ = assign_anchors(outputs.grid, targets, self.values)
        return Positives(torch.cat([cells, anchors]), torch.cat([matched_gt_index, anchor_gt_index], dim=1))
