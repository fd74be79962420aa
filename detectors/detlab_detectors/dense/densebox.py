"""DenseBox (Huang et al., 2015): a single-scale fully convolutional detector, run over an image pyramid."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import torch
from pydantic import PositiveFloat, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from detlab_detectors.assignment import best_box, find_ignored_points, labels_of, select_topk
from detlab_detectors.boxes import boxes_to_distances, centers, compute_areas, distances_to_boxes
from detlab_detectors.contract import Detector, InputNeeds, Patch, Setup
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.losses import masked_sum, one_hot
from detlab_detectors.networks.backbone import Backbone
from detlab_detectors.networks.dense_head import select_dense_candidates
from detlab_detectors.networks.layers import upsample_like
from detlab_detectors.networks.pyramid import compute_level_scale, head_conv
from detlab_detectors.recipes import DEFAULT_TRAINING, PAPER_TRAINING
from detlab_detectors.settings import DetectorConfig, Range, SearchSpace, decoding, shape, value, weight
from detlab_detectors.tensors import Detections, Noise, Positives, Targets, Term, pick

STRIDE, SIZE_MULTIPLE = 4, 16
PAPER_SIZE, PAPER_SIDE = 50, 240
MIN_OBJECT_SIZE = 16  # a smaller object has almost no positive cell
MAX_SCALE, MAX_VIEW_SIDE = 2**1.2, 2048
MAX_IGNORE_WIDTH = 3
NUM_LANDMARKS = 4
CANDIDATES_PER_DETECTION = 30  # one object activates tens of cells


class DenseBoxConfig(DetectorConfig):
    """An object's size is the square root of its area."""

    width: int | None = shape(None, "hidden channels of each head; follows the backbone", ge=1)
    context: bool = shape(True, "the heads use the stride-16 map in addition to strides 4 and 8")
    dropout: float = shape(0.0, "dropout probability in the heads", ge=0, lt=1)
    landmarks: bool = shape(False, "also predict the four extreme points, and refine the scores with them")
    object_size: float | None = shape(
        None, "object size that the network is trained on; follows the input and data", ge=8
    )
    max_object_size: float | None = shape(None, "upper bound of a fitted `object_size`; follows the input", ge=8)
    undersized_share: float = shape(
        0.1, "fraction of boxes that may stay too small for a fitted `object_size` at the largest scale", ge=0, le=1
    )
    patch_ratio: float = shape(PAPER_SIDE / PAPER_SIZE, "a fitted `patch_side`, in object sizes", ge=2)
    patch_side: int | None = shape(
        None, "side of training patches; follows `object_size`", ge=32, multiple_of=SIZE_MULTIPLE
    )
    random_share: float = shape(0.5, "fraction of patches cropped at random, not around an object", ge=0, le=1)
    pyramid_step: float = shape(2**0.5, "ratio between consecutive fitted `test_scales`", ge=1.05)
    test_scales: tuple[PositiveFloat, ...] | None = decoding(
        None, "image pyramid, as factors of the input size; follows the data", min_length=1
    )
    size_tolerance: float = value(1.25, "objects beyond this ratio to `object_size`, either way, are background", gt=1)
    center_radius: float = value(0.3, "radius of the positive region, as a fraction of the object's size", gt=0)
    grey_width: float = value(2.0, "width of the ignored zone around positives, in cells", ge=0, le=MAX_IGNORE_WIDTH)
    negative_ratio: float = value(1.0, "negatives sampled per positive", gt=0)
    min_negatives: int = value(16, "minimum negatives sampled per patch", ge=0)
    hard_share: float = value(0.01, "half of the sampled negatives come from this hardest fraction", ge=0, le=1)
    class_weight: float = weight()
    box_weight: float = weight(3.0)
    landmark_weight: float = weight(0.5)
    refine_weight: float = weight()

    @model_validator(mode="after")
    def _validate_scale_coverage(self) -> Self:
        if self.size_tolerance**2 < self.pyramid_step:
            raise ValueError(
                f"size_tolerance={self.size_tolerance} squared must be at least pyramid_step={self.pyramid_step:g}, "
                "or some object sizes are detected at no scale"
            )
        return self


class DenseBoxOutputs(NamedTuple):
    scores: Tensor  # (B, N, C) linear, trained toward 0 and 1
    distances: Tensor  # (B, N, 4) left, top, right, bottom, in units of `object_size`
    grid: Grid
    landmarks: Tensor | None = None  # (B, N, 4) scores of the top, left, bottom and right points
    refined: Tensor | None = None  # (B, N, C)


def compute_pyramid_scales(min_scale: float, max_scale: float, step: float) -> tuple[float, ...]:
    """Return the fewest scales of ratio `step` that cover `min_scale` to `max_scale` to within half a step."""
    num_scales = max(1, math.ceil(math.log(max_scale / min_scale, step)))
    return tuple(
        round(math.sqrt(min_scale * max_scale) * step ** (index - (num_scales - 1) / 2), 4)
        for index in range(num_scales)
    )


def compute_squared_distances(points: Tensor, others: Tensor) -> Tensor:
    """Return (B, m, N) for `points` (N, 2) and `others` (B, m, 2)."""
    return (points[:, 0] - others[..., :1]).square() + (points[:, 1] - others[..., 1:]).square()


class DenseBox(Detector[DenseBoxConfig, DenseBoxOutputs]):
    Config = DenseBoxConfig
    family = "dense"
    search: ClassVar[SearchSpace] = {
        "center_radius": Range(0.2, 0.4),
        "grey_width": Range(0, MAX_IGNORE_WIDTH),
        "hard_share": Range(0.005, 0.05, log=True),
        "negative_ratio": Range(1.0, 3.0),
        "size_tolerance": Range(1.2, 1.5),
        "box_weight": Range(1.0, 10.0, log=True),
    }
    decoding_search: ClassVar[SearchSpace] = {"nms_iou": Range(0.3, 0.75)}
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        # A ResNet can barely classify an object of 25 pixels. Much tighter patches hold too few objects of dense data.
        "default": {
            **DEFAULT_TRAINING,
            "detector.width": 256,
            "detector.max_object_size": 40.0,
            "detector.undersized_share": 0.25,
            "detector.patch_ratio": 4.0,
            "detector.random_share": 0.2,
            "detector.size_tolerance": 1.35,
            "detector.negative_ratio": 3.0,
        },
        "paper": {
            **PAPER_TRAINING,
            "backbone": "vgg19",
            "frozen_stages": -1,
            "batch_size": 10,
            "lr": 0.001,
            "weight_decay": 5e-4,
            "augment.scale": (0.8, 1.25),
            "detector.width": 512,
            "detector.context": False,
            "detector.dropout": 0.5,
            "detector.landmarks": True,
            "detector.object_size": PAPER_SIZE,
            "detector.test_scales": tuple(round(2 ** (tenths / 10), 4) for tenths in range(-30, 13, 3)),
        },
    }

    @classmethod
    def needs(cls, config: DenseBoxConfig, backbone: str) -> InputNeeds:
        patch = None
        if config.patch_side and config.object_size:
            patch = Patch(side=config.patch_side, object_size=config.object_size, random_share=config.random_share)
        scales = config.test_scales or (1.0,)
        return InputNeeds(multiple=SIZE_MULTIPLE, patch=patch, test_scales=scales, extreme_points=config.landmarks)

    @classmethod
    def fit(cls, config: DenseBoxConfig, setup: Setup, box_sizes: Tensor) -> DenseBoxConfig:
        default_size = config.max_object_size or PAPER_SIZE * compute_level_scale(setup.canvas)
        sizes = (
            box_sizes.float().prod(dim=1).sqrt() if len(box_sizes) else torch.tensor([default_size, min(setup.canvas)])
        )
        fractions = torch.tensor([0.01, config.undersized_share, 0.99])
        min_size, small_size, max_size = sizes.clamp(min=1).quantile(fractions).tolist()
        scale_limit = min(MAX_SCALE, max(1, MAX_VIEW_SIDE / max(setup.canvas)))
        # If many objects are too small even at the maximum scale, train on a smaller object size.
        reachable_size = small_size * scale_limit * config.size_tolerance
        size = config.object_size or round(min(default_size, max(MIN_OBJECT_SIZE, reachable_size)))
        side = config.patch_side or math.ceil(size * config.patch_ratio / SIZE_MULTIPLE) * SIZE_MULTIPLE
        min_scale, max_scale = min(size / max_size, scale_limit), min(size / min_size, scale_limit)
        scales = config.test_scales or compute_pyramid_scales(min_scale, max_scale, config.pyramid_step)
        return config.model_copy(update={"object_size": float(size), "patch_side": side, "test_scales": scales})

    def __init__(self, config: DenseBoxConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        assert config.object_size is not None
        self.object_size = self.resolved_settings["max_object_size"] = config.object_size
        self.backbone = Backbone(setup, (4, 8, 16) if config.context else (4, 8))
        self.score_head = self._build_head(setup.num_classes)
        self.box_head = self._build_head(4, bias=0.5)
        if config.landmarks:
            self.landmark_head = self._build_head(NUM_LANDMARKS)
            self.refiner = nn.Sequential(
                nn.MaxPool2d(2, ceil_mode=True),
                nn.Conv2d(setup.num_classes + NUM_LANDMARKS, 64, 3, padding=1),
                nn.ReLU(inplace=True),
                nn.Conv2d(64, 64, 5, padding=2),
                nn.ReLU(inplace=True),
                head_conv(64, setup.num_classes, kernel=1),  # commutes with upsampling, and is cheaper before it
            )

    def _build_head(self, out_channels: int, bias: float = 0.0) -> nn.Sequential:
        width = self.resolved_settings["width"] = self.config.width or self.backbone.head_width
        hidden = nn.Conv2d(sum(self.backbone.channels), width, 1)
        nn.init.xavier_uniform_(hidden.weight)
        output_layer = head_conv(width, out_channels, kernel=1, bias=bias)
        return nn.Sequential(hidden, nn.ReLU(inplace=True), nn.Dropout(self.config.dropout), output_layer)

    def forward(self, images: Tensor) -> DenseBoxOutputs:
        finest, *coarser = self.backbone(images)
        features = torch.cat([finest, *(upsample_like(maps, finest, "bilinear") for maps in coarser)], dim=1)
        scores = self.score_head(features)
        outputs = DenseBoxOutputs(
            flatten_maps([scores], self.setup.num_classes),
            flatten_maps([self.box_head(features)], 4),
            Grid.of([finest], [STRIDE]),
        )
        if not self.config.landmarks:
            return outputs
        landmarks = self.landmark_head(features)
        refined = upsample_like(self.refiner(torch.cat([scores, landmarks], dim=1)), scores, "bilinear")
        return outputs._replace(
            landmarks=flatten_maps([landmarks], NUM_LANDMARKS), refined=flatten_maps([refined], self.setup.num_classes)
        )

    def filter_by_size(self, targets: Targets) -> Targets:
        """Return `targets` with `valid` restricted to objects within `size_tolerance` of `object_size`."""
        ratio = compute_areas(targets.boxes).sqrt() / self.object_size
        tolerance = self.values.size_tolerance
        return targets._replace(valid=targets.valid & (ratio >= 1 / tolerance) & (ratio <= tolerance))

    def assign_targets(self, grid: Grid, targets: Targets) -> Tensor:
        """Return (B, N): the index of the nearest object of valid size whose central disk contains each cell."""
        points = grid.points()

        def compute_match_quality(chunk: Targets) -> Tensor:
            squared_distances = compute_squared_distances(points, centers(chunk.boxes))
            is_in_disk = squared_distances <= compute_areas(chunk.boxes)[..., None] * self.values.center_radius.square()
            return torch.where(is_in_disk, -squared_distances, -torch.inf)

        return best_box(compute_match_quality, self.filter_by_size(targets), len(points))[1]

    def find_landmark_cells(self, grid: Grid, targets: Targets, landmark: int) -> Tensor:
        """Return a (B, N) mask of the cells within one stride of extreme point `landmark` of a valid-size object."""
        points = grid.points()

        def compute_match_quality(chunk: Targets) -> Tensor:
            return -compute_squared_distances(points, chunk.extremes[:, :, landmark])

        return best_box(compute_match_quality, self.filter_by_size(targets), len(points))[0] >= -(STRIDE**2)

    def find_negatives(self, grid: Grid, positive: Tensor) -> Tensor:
        """Return a (B, N) mask of the cells outside `positive` and the ignored zone around it."""
        steps = torch.arange(-MAX_IGNORE_WIDTH, MAX_IGNORE_WIDTH + 1, device=grid.device).square()
        disk = steps[:, None] + steps <= self.values.grey_width.square()
        maps = positive.float().reshape(-1, 1, *grid.shapes[0])
        return F.conv2d(maps, disk.float()[None, None], padding=MAX_IGNORE_WIDTH).flatten(1) < 0.5

    def mine_negatives(self, errors: Tensor, positive: Tensor, negative: Tensor, random_priority: Tensor) -> Tensor:
        """Return a (B, N) mask that samples `negative`, up to half of it from the cells of highest `errors`."""
        values = self.values
        max_count = (positive.sum(dim=1, keepdim=True) * values.negative_ratio).round().maximum(values.min_negatives)
        hard_pool = select_topk(errors, negative, (negative.sum(dim=1, keepdim=True) * values.hard_share).round())
        hard_negatives = select_topk(random_priority, hard_pool, (max_count / 2).floor())
        return hard_negatives | select_topk(
            random_priority, negative & ~hard_pool, max_count - hard_negatives.sum(dim=1, keepdim=True)
        )

    def compute_score_term(
        self, scores: Tensor, target_scores: Tensor, grid: Grid, is_ignored: Tensor, random_priority: Tensor
    ) -> Term:
        """Return the squared error of `scores` to `target_scores`, both (B, N, k), on positives and mined negatives."""
        errors = (scores - target_scores.float()).square().sum(dim=-1)
        positive = target_scores.any(dim=-1)
        negative = self.find_negatives(grid, positive) & ~is_ignored
        selected = positive | self.mine_negatives(errors.detach(), positive, negative, random_priority)
        return Term(masked_sum(errors, selected), selected.sum())

    def losses(self, outputs: DenseBoxOutputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        grid = outputs.grid
        matched_gt_index = self.assign_targets(grid, targets)
        classes = one_hot(labels_of(matched_gt_index, targets), self.setup.num_classes)
        residuals = (
            outputs.distances
            - boxes_to_distances(grid.points(), pick(targets.boxes, matched_gt_index)) / self.object_size
        )
        is_ignored = find_ignored_points(grid.points(), targets)

        def compute_term(scores: Tensor, target_scores: Tensor, stream: int) -> Term:
            random_priority = noise.uniform(scores.shape[1], stream)
            return self.compute_score_term(scores, target_scores, grid, is_ignored, random_priority)

        terms = {"class": compute_term(outputs.scores, classes, stream=0)}
        terms["box"] = Term(masked_sum(residuals.square().sum(dim=-1), matched_gt_index >= 0), terms["class"].divisor)
        if outputs.landmarks is not None and outputs.refined is not None:
            landmark_terms = [
                compute_term(scores, self.find_landmark_cells(grid, targets, index)[..., None], stream=2 + index)
                for index, scores in enumerate(outputs.landmarks.split(1, dim=-1))
            ]
            terms["landmark"] = Term(*(torch.stack(parts).sum() for parts in zip(*landmark_terms, strict=True)))
            terms["refine"] = compute_term(outputs.refined, classes, stream=1)
        return terms

    def candidates(self, outputs: DenseBoxOutputs, sizes: Tensor) -> Detections:
        raw_scores = outputs.scores if outputs.refined is None else outputs.refined
        scores = 1 - F.softplus(1 - raw_scores, beta=10)  # below 1 and, unlike a clamp, strictly monotonic
        boxes = distances_to_boxes(outputs.grid.points(), outputs.distances * self.object_size)
        max_per_level = CANDIDATES_PER_DETECTION * self.config.detection_limit
        return select_dense_candidates(
            scores, boxes, outputs.grid.level_sizes, sizes, self.config, max_per_level=max_per_level
        )

    def positives(self, outputs: DenseBoxOutputs, targets: Targets) -> Positives:
        return Positives(outputs.grid.cells(), self.assign_targets(outputs.grid, targets))
