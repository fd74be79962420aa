"""The base of the keypoint detectors: a neck to stride 4, and a heatmap and offset branch per keypoint kind.

Maps have a leading dimension S for the neck's stacks. All stacks are supervised, and the last is decoded.
"""

from abc import abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from detlab_detectors.assignment import NEGATIVE, assign_smallest_box, find_ignored_points
from detlab_detectors.boxes import get_box_sizes
from detlab_detectors.contract import Detector, InputNeeds, Setup
from detlab_detectors.decoding.candidates import within_image
from detlab_detectors.keypoint.heatmaps import (
    HeatmapGrid,
    compute_exact_radius,
    compute_legacy_radius,
    gather_cells,
    heatmap_focal_loss,
    heatmap_quality_loss,
    render_heatmap,
)
from detlab_detectors.losses import masked_sum, prior_logit, smooth_l1_loss
from detlab_detectors.networks.hourglass import HOURGLASS_STACKS, HOURGLASS_STRIDE, HourglassNeck
from detlab_detectors.networks.layers import Norm
from detlab_detectors.networks.pyramid import head_conv
from detlab_detectors.networks.upsampling import AggregationNeck, LateralNeck, ResidualNeck, TransposedNeck
from detlab_detectors.recipes import DEFAULT_TRAINING, PAPER_TRAINING
from detlab_detectors.settings import DetectorConfig, shape, value, weight
from detlab_detectors.tensors import Detections, Positives, Targets, Term

DEFAULT_OVERLAPS = {"exact": 0.3, "legacy": 0.7}  # these give similar radii
HEAT_PRIORS = {"focal": 0.1, "quality": 0.01}
# One positive cell per object is too weak a signal to learn many classes in a short run.
KEYPOINT_TRAINING: dict[str, Any] = {
    **DEFAULT_TRAINING,
    "detector.upsampling": "residual",
    "detector.heat_loss": "quality",
    "detector.overlap": 0.1,
}


class KeypointConfig(DetectorConfig):
    upsampling: Literal["residual", "lateral", "transposed", "aggregation"] = shape(
        "lateral", "neck that upsamples the backbone's maps to stride 4; unused with an hourglass"
    )
    deformable: bool = shape(False, "use deformable 3x3 convolutions in the neck")
    norm: Norm | None = shape(
        None, "normalization in the neck and pooling; group if the backbone's is frozen, else batch"
    )
    width: int | None = shape(None, "channels at stride 4; follows the backbone", ge=16, multiple_of=16)
    head_width: int | None = shape(None, "hidden channels of each head; follows `width`", ge=1)
    radius: Literal["exact", "legacy"] = shape("exact", "formula for the radius of a keypoint's Gaussian")
    overlap: float | None = value(None, "IoU that sets the radius: 0.3 if exact, 0.7 if legacy", gt=0, lt=1)
    heat_loss: Literal["focal", "quality"] = shape("focal", "only a keypoint's cell is positive, or its whole Gaussian")
    heat_weight: float = weight()
    offset_weight: float = weight()
    score_threshold: float = 0.0


def build_paper_recipe(backbone: str, lr: float, batch_size: int, epochs: int, *decay_epochs: int) -> dict[str, Any]:
    """Return the COCO recipe of all four papers: Adam on every layer, with strong scale and color jitter."""
    return {
        **PAPER_TRAINING,
        "backbone": backbone,
        "pretrained": backbone not in HOURGLASS_STACKS,
        "frozen_stages": -1,
        "frozen_norm": False,
        "image_size": "512x512",
        "epochs": epochs,
        "batch_size": batch_size,
        "optimizer": "adamw",
        "base_lr": lr * (16 / batch_size) ** 0.5,
        "weight_decay": 0.0,
        "warmup_steps": 0,
        "decay_at": tuple(epoch / epochs for epoch in decay_epochs),
        "augment.scale": (0.6, 1.3),
        "augment.color": 0.4,
    }


class KeypointOutputs(NamedTuple):
    maps: dict[str, dict[str, Tensor]]  # (S, B, channels, h, w) by keypoint kind, then head; "heat" is logits
    grid: HeatmapGrid


class PointTargets(NamedTuple):
    cells: Tensor  # (B, M, 2) column, row
    offsets: Tensor  # (B, M, 2) in cells
    heatmap: Tensor  # (B, C, h, w)


class KeypointBranch(nn.Module):
    """The `heads` of one keypoint kind, after optional `pooling`."""

    def __init__(self, heads: dict[str, nn.Module], pooling: nn.Module | None) -> None:
        super().__init__()
        self.pooling = pooling or nn.Identity()
        self.heads = nn.ModuleDict(heads)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        features = self.pooling(features)
        return {name: head(features).float().contiguous() for name, head in self.heads.items()}


def build_neck(config: KeypointConfig, setup: Setup, norm: Norm) -> Any:
    if setup.backbone in HOURGLASS_STACKS:
        return HourglassNeck(setup, config.width)
    necks = {
        "residual": ResidualNeck,
        "lateral": LateralNeck,
        "transposed": TransposedNeck,
        "aggregation": AggregationNeck,
    }
    return necks[config.upsampling](setup, config.width, norm, config.deformable)


class KeypointDetector[ConfigT: KeypointConfig](Detector[ConfigT, KeypointOutputs]):
    family = "keypoint"
    memory_follows_pixels = False
    rounds_sizes_up: ClassVar[bool] = True  # round box sizes up to whole cells before computing the radius

    @classmethod
    def needs(cls, config: ConfigT, backbone: str) -> InputNeeds:
        return InputNeeds(multiple=HOURGLASS_STRIDE) if backbone in HOURGLASS_STACKS else InputNeeds()

    @classmethod
    def fit(cls, config: ConfigT, setup: Setup, box_sizes: Tensor) -> ConfigT:
        # Batch norm converges faster from scratch, but would restore the batch dependence that freezing removes.
        norm = config.norm or ("group" if setup.pretrained and setup.frozen_norm else "batch")
        return config.model_copy(update={"norm": norm, "overlap": config.overlap or DEFAULT_OVERLAPS[config.radius]})

    def __init__(self, config: ConfigT, setup: Setup) -> None:
        super().__init__(config, setup)
        assert config.norm is not None, "the config must be fitted"
        self.norm = config.norm
        self.trunk = build_neck(config, setup, self.norm)
        self.resolved_settings |= {"width": self.trunk.width, "head_width": self.trunk.width}
        self.stacks: Any = nn.ModuleList(nn.ModuleDict(self.build_branches()) for _ in range(self.trunk.num_stacks))

    @abstractmethod
    def build_branches(self) -> dict[str, KeypointBranch]:
        """Return new branches for one stack, by keypoint kind."""

    @abstractmethod
    def get_keypoints(self, targets: Targets) -> dict[str, Tensor]:
        """Return (B, M, 2) x, y in pixels, by keypoint kind."""

    @abstractmethod
    def group_keypoints(self, outputs: KeypointOutputs, sizes: Tensor) -> Detections:
        """Group the peaks within the image `sizes` into boxes, without clipping or thresholding."""

    def build_branch(self, pooling: nn.Module | None = None, **channels: int) -> KeypointBranch:
        """Return a branch with a heatmap head and one head for each entry of `channels`."""
        hidden_width = self.config.head_width or self.trunk.width
        biases = {"heat": prior_logit(HEAT_PRIORS[self.config.heat_loss]), "offset": 0.5}

        def build_head(name: str, out_channels: int) -> nn.Module:
            output_layer = head_conv(hidden_width, out_channels, kernel=1, bias=biases.get(name, 0.0))
            return nn.Sequential(
                nn.Conv2d(self.trunk.width, hidden_width, 3, padding=1), nn.ReLU(inplace=True), output_layer
            )

        channels = {"heat": self.setup.num_classes, **channels}
        return KeypointBranch(
            {name: build_head(name, out_channels) for name, out_channels in channels.items()}, pooling
        )

    def forward(self, images: Tensor) -> KeypointOutputs:
        features = self.trunk(images)
        stacks = range(len(features)) if self.training else [-1]
        maps = {}
        for kind in self.stacks[0]:
            stack_outputs = [self.stacks[stack][kind](features[stack]) for stack in stacks]
            maps[kind] = {head: torch.stack([heads[head] for heads in stack_outputs]) for head in stack_outputs[0]}
        return KeypointOutputs(maps, HeatmapGrid((images.shape[2], images.shape[3]), tuple(features[0].shape[2:])))

    def get_gaussian_sigmas(self, kind: str) -> Tensor | float:
        """Return the side of the Gaussian kernel of `kind`, in standard deviations."""
        return 6.0

    def assign_targets(self, grid: HeatmapGrid, targets: Targets) -> dict[str, PointTargets]:
        sizes = grid.to_cells(get_box_sizes(targets.boxes))
        compute_radius = compute_exact_radius if self.config.radius == "exact" else compute_legacy_radius
        radii = (
            compute_radius(sizes.ceil() if self.rounds_sizes_up else sizes, self.values.overlap).floor().clamp(min=0)
        )
        assigned = {}
        for kind, points in self.get_keypoints(targets).items():
            cells, offsets = grid.locate_points(points)
            heatmap = render_heatmap(
                cells, radii, targets, self.setup.num_classes, grid, self.get_gaussian_sigmas(kind)
            )
            assigned[kind] = PointTargets(cells, offsets, heatmap)
        return assigned

    def compute_heatmap_term(
        self, outputs: KeypointOutputs, assigned: dict[str, PointTargets], targets: Targets
    ) -> Term:
        """Return the heatmap loss summed over keypoint kinds, normalized by the mean number of peaks per kind."""
        compute_loss = heatmap_focal_loss if self.config.heat_loss == "focal" else heatmap_quality_loss
        grid, totals = outputs.grid, []
        for kind, (_, _, heatmap) in assigned.items():
            losses = compute_loss(outputs.maps[kind]["heat"], heatmap)
            if targets.ignore_regions.shape[1]:
                is_ignored = find_ignored_points(grid.get_cell_centers(heatmap.device), targets)
                losses = torch.where(is_ignored.view(-1, 1, *grid.shape) & (heatmap == 0), 0, losses)
            totals.append(losses.flatten(1).sum(dim=1))
        num_peaks = [(point_targets.heatmap == 1).sum() for point_targets in assigned.values()]
        return Term(torch.stack(totals).sum(dim=0).mean(), torch.stack(num_peaks).float().mean())

    def candidates(self, outputs: KeypointOutputs, sizes: Tensor) -> Detections:
        groups = self.group_keypoints(outputs, sizes)
        boxes, scores, labels = groups.select_top(self.config.max_candidates)
        scores = torch.where(scores > self.config.score_threshold, scores, 0)
        return within_image(Detections(boxes, scores, labels), sizes)

    def positives(self, outputs: KeypointOutputs, targets: Targets) -> Positives:
        """Return the keypoints' cells. A cell has one positive per class, or one in all if it predicts a size."""
        grid = outputs.grid
        assigned = self.assign_targets(grid, targets)
        cells = torch.cat([point_targets.cells for point_targets in assigned.values()], dim=1)
        matches = [
            _match_keypoints(
                point_targets.cells, targets, point_targets.heatmap.shape, by_class="size" not in outputs.maps[kind]
            )
            for kind, point_targets in assigned.items()
        ]
        return Positives(
            torch.cat([grid.to_pixels(cells), grid.to_pixels(cells + 1)], dim=-1),
            torch.cat(matches, dim=1),
            torch.stack([point_targets.heatmap.amax(dim=1) for point_targets in assigned.values()]).amax(dim=0),
        )


def _match_keypoints(cells: Tensor, targets: Targets, heat_shape: torch.Size, by_class: bool) -> Tensor:
    """Return (B, M): each box's index, or `NEGATIVE` if a smaller box has the same entry in `cells`."""
    _, num_classes, height, width = heat_shape
    channel = targets.labels if by_class else 0
    flat_index = (channel * height + cells[..., 1]) * width + cells[..., 0]
    smallest_gt_index = assign_smallest_box(flat_index, targets, num_classes * height * width).gather(1, flat_index)
    return torch.where(
        smallest_gt_index == torch.arange(cells.shape[1], device=cells.device), smallest_gt_index, NEGATIVE
    )


def sum_regression_losses(maps: Tensor, cells: Tensor, target_values: Tensor, valid: Tensor, beta: float) -> Tensor:
    """Return the summed smooth L1 loss of `maps` at `cells` to `target_values` (B, M, D), averaged over stacks."""
    return masked_sum(smooth_l1_loss(gather_cells(maps, cells) - target_values, beta), valid[..., None]) / len(maps)


def sum_offset_losses(
    outputs: KeypointOutputs, assigned: dict[str, PointTargets], valid: Tensor, beta: float
) -> Tensor:
    totals = [
        sum_regression_losses(outputs.maps[kind]["offset"], point_targets.cells, point_targets.offsets, valid, beta)
        for kind, point_targets in assigned.items()
        if "offset" in outputs.maps[kind]
    ]
    return torch.stack(totals).sum()
