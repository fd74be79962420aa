"""ExtremeNet (Zhou et al., 2019): four extreme points form a box if the center heatmap is high at their center."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from detlab_detectors.contract import InputNeeds
from detlab_detectors.keypoint.base import (
    KEYPOINT_TRAINING,
    KeypointBranch,
    KeypointConfig,
    KeypointDetector,
    KeypointOutputs,
    build_paper_recipe,
    sum_offset_losses,
)
from detlab_detectors.keypoint.heatmaps import Peaks, compute_heatmap_scores, find_peaks
from detlab_detectors.keypoint.pooling import Side, get_pooling_axis, pool_cummax
from detlab_detectors.settings import Range, SearchSpace, Suppression, decoding
from detlab_detectors.tensors import Detections, Noise, Targets, Term, pick

SIDES: tuple[Side, ...] = ("top", "left", "bottom", "right")  # as in `Targets.extremes`
TOP_CHUNK_SIZE = 8  # bounds the table of quadruples: 2 MB per image at 40 peaks
MAX_PEAKS = 100  # grouping takes time proportional to its fourth power
GHOST_MIN_SCORE = 0.2


class ExtremeNetConfig(KeypointConfig):
    aggregation: float = decoding(0.1, "weight of edge aggregation in an extreme point's score", ge=0)
    peaks: int = decoding(
        40, "top extreme points of each side that are grouped; grows with max_detections", ge=1, le=MAX_PEAKS
    )
    peak_threshold: float = decoding(0.1, "minimum heatmap score of an extreme point", gt=0, le=1)
    center_threshold: float = decoding(0.1, "minimum heatmap score at the center of four points", gt=0, le=1)
    center_votes: int = decoding(2, "weight of the center in a box's mean score", ge=1)
    ghost_ratio: float = decoding(3.0, "halve a box's score if the boxes inside it sum to this multiple of it", gt=1)
    suppression: Suppression = "soft"

    def get_object_limits(self) -> dict[str, int]:
        return super().get_object_limits() | {"peaks": min(MAX_PEAKS, self.scale_limit("peaks", per_detection=0.4))}


def aggregate_edges(heatmap: Tensor, side: Side, weight: float) -> Tensor:
    """Add to each cell `weight` times the sum of `heatmap` both ways along edge `side`, while it does not increase."""

    def sum_monotonic_run(direction: Side) -> Tensor:
        # The sum since the last decrease is a difference of two values of one cumulative sum.
        dim, is_reversed = get_pooling_axis(direction)
        exclusive_sum = (heatmap.flip(dim).cumsum(dim).flip(dim) if is_reversed else heatmap.cumsum(dim)) - heatmap
        has_decreased = heatmap < heatmap.roll(-1 if is_reversed else 1, dim)
        return exclusive_sum - pool_cummax(torch.where(has_decreased, exclusive_sum, 0), direction)

    edge_sum = (
        sum_monotonic_run("left") + sum_monotonic_run("right")
        if side in ("top", "bottom")
        else sum_monotonic_run("top") + sum_monotonic_run("bottom")
    )
    return heatmap + weight * edge_sum


def select_quadruples(peaks: list[Peaks], center_scores: Tensor, max_groups: int) -> tuple[Tensor, list[Peaks]]:
    """Return the top `max_groups` quadruples of top, left, bottom and right `peaks`, as scores and four `Peaks`.

    A score is the sum of the four peak scores and of `center_scores` (B, C, h, w) at their center; -inf, in the inputs
    or the result, marks an invalid group. Every constraint involves the top, the bottom and one other point, so
    constraints are evaluated on triples, and the table of quadruples costs one gather and two additions.
    """
    top, left, bottom, right = peaks
    batch_size, k = top.scores.shape
    columns = ((left.cells[:, :, None, 0] + right.cells[:, None, :, 0]) // 2).view(batch_size, 1, k * k)
    center_rows = center_scores.flatten(1, 2)  # (B, C * h, w)
    bottom_x, bottom_y = bottom.cells[:, None, :, None].unbind(-1)
    scores, flat_indices = [], []
    for start in range(0, k, TOP_CHUNK_SIZE):
        tops = Peaks(*(tensor[:, start : start + TOP_CHUNK_SIZE, None, None] for tensor in top))
        top_x, top_y = tops.cells.unbind(-1)
        same_class = tops.labels == bottom.labels[:, None, :, None]
        vertical_scores = torch.where(same_class, tops.scores + bottom.scores[:, None, :, None], -torch.inf)
        side_scores = []  # (B, tops, bottoms, lefts), then (B, tops, bottoms, rights)
        for side_peaks, is_outside in [(left, torch.le), (right, torch.ge)]:
            x, y = side_peaks.cells[:, None, None].unbind(-1)
            is_valid = (side_peaks.labels[:, None, None] == tops.labels) & (top_y <= y) & (y <= bottom_y)
            is_valid = is_valid & is_outside(x, top_x) & is_outside(x, bottom_x)
            side_scores.append(torch.where(is_valid, side_peaks.scores[:, None, None], -torch.inf))
        rows = pick(center_rows, (tops.labels * center_scores.shape[2] + (top_y + bottom_y) // 2).flatten(1))
        table = rows.gather(2, columns.expand(-1, rows.shape[1], -1)).view(batch_size, -1, k, k, k)
        # (B, tops, bottoms, lefts, rights), summed in place to save memory.
        table = table.add_((vertical_scores + side_scores[0])[..., None]).add_(side_scores[1][..., None, :]).flatten(1)
        top_scores, flat_index = table.topk(min(max_groups, table.shape[1]), dim=1, sorted=False)
        scores.append(top_scores)
        flat_indices.append(flat_index + start * k**3)
    top_scores, order = torch.cat(scores, dim=1).topk(min(max_groups, k**4), dim=1)
    flat_index = torch.cat(flat_indices, dim=1).gather(1, order)
    return top_scores, [
        top.gather(flat_index // k**3),
        left.gather(flat_index // k % k),
        bottom.gather(flat_index // k**2 % k),
        right.gather(flat_index % k),
    ]


def suppress_ghosts(detections: Detections, ratio: float) -> Detections:
    """Halve the score of each box whose contained boxes of the same class sum to over `ratio` times its score.

    Three similar collinear objects also produce a ghost box around all three, with the middle one's center.
    """
    boxes, scores, labels = detections
    outer, inner = boxes[:, :, None], boxes[:, None]
    contains = ((outer[..., :2] <= inner[..., :2]) & (inner[..., 2:] <= outer[..., 2:])).all(dim=-1)
    contained_score = torch.where(contains & (labels[:, :, None] == labels[:, None]), scores[:, None], 0).sum(dim=-1)
    is_ghost = (scores > GHOST_MIN_SCORE) & (contained_score > ratio * scores)
    return Detections(boxes, torch.where(is_ghost, scores / 2, scores), labels).select_top(scores.shape[1])


class ExtremeNet(KeypointDetector[ExtremeNetConfig]):
    Config = ExtremeNetConfig
    search: ClassVar[SearchSpace] = {"overlap": Range(0.1, 0.7), "offset_weight": Range(0.5, 2.0, log=True)}
    decoding_search: ClassVar[SearchSpace] = {
        "peak_threshold": Range(0.03, 0.3, log=True),
        "center_threshold": Range(0.03, 0.3, log=True),
        "aggregation": Range(0.0, 0.2),
        "peaks": Range(20, 60),
        "ghost_ratio": Range(2.0, 4.0),
    }
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        # Soft heatmaps already respond along a whole edge, so aggregating it would saturate the scores.
        "default": {**KEYPOINT_TRAINING, "detector.aggregation": 0.0},
        "paper": {
            **build_paper_recipe("hourglass104", 2.5e-4, 24, 50, 40),
            "detector.radius": "legacy",
            "test.flip": True,
        },
    }

    @classmethod
    def needs(cls, config: ExtremeNetConfig, backbone: str) -> InputNeeds:
        return replace(super().needs(config, backbone), extreme_points=True)

    def build_branches(self) -> dict[str, KeypointBranch]:
        return {"center": self.build_branch()} | {str(side): self.build_branch(offset=2) for side in SIDES}

    def get_keypoints(self, targets: Targets) -> dict[str, Tensor]:
        top, left, bottom, right = targets.extremes.unbind(-2)
        center = torch.stack([(left + right)[..., 0], (top + bottom)[..., 1]], dim=-1) / 2
        return {"top": top, "left": left, "bottom": bottom, "right": right, "center": center}

    def losses(self, outputs: KeypointOutputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        assigned = self.assign_targets(outputs.grid, targets)
        return {
            "heat": self.compute_heatmap_term(outputs, assigned, targets),
            "offset": Term(sum_offset_losses(outputs, assigned, targets.valid, beta=1), targets.valid.sum()),
        }

    def find_quadruples(self, outputs: KeypointOutputs, sizes: Tensor) -> tuple[Tensor, list[Peaks]]:
        """Return scores (B, K), with 0 for padding, and the top, left, bottom and right peaks of each group."""
        config, grid = self.config, outputs.grid
        peaks = []
        for side in SIDES:
            heatmap = compute_heatmap_scores(outputs.maps[side]["heat"][-1], sizes, grid, with_edge=True)
            heatmap = aggregate_edges(heatmap, side, config.aggregation)
            side_peaks = find_peaks(
                heatmap, outputs.maps[side]["offset"][-1], config.get_object_limits()["peaks"], grid
            )
            is_confident = side_peaks.scores >= config.peak_threshold
            peaks.append(
                side_peaks._replace(scores=torch.where(is_confident, side_peaks.scores.clamp(max=1), -torch.inf))
            )
        center = compute_heatmap_scores(outputs.maps["center"]["heat"][-1], sizes, grid)
        center = torch.where(center >= config.center_threshold, config.center_votes * center, -torch.inf)
        sums, members = select_quadruples(peaks, center, config.max_candidates)
        return sums.clamp(min=0) / (len(SIDES) + config.center_votes), members

    def group_keypoints(self, outputs: KeypointOutputs, sizes: Tensor) -> Detections:
        scores, (top, left, bottom, right) = self.find_quadruples(outputs, sizes)
        sides = [left.points[..., 0], top.points[..., 1], right.points[..., 0], bottom.points[..., 1]]
        return Detections(torch.stack(sides, dim=-1), scores, top.labels)

    def suppress_duplicates(self, candidates: Detections, is_multi_view: bool = False) -> Detections:
        return suppress_ghosts(super().suppress_duplicates(candidates, is_multi_view), self.config.ghost_ratio)
