"""CornerNet (Law and Deng, 2018): top-left and bottom-right corner heatmaps, grouped by associative embeddings."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from detlab_detectors.boxes import get_box_sizes
from detlab_detectors.keypoint.base import (
    KEYPOINT_TRAINING,
    KeypointBranch,
    KeypointConfig,
    KeypointDetector,
    KeypointOutputs,
    build_paper_recipe,
    sum_offset_losses,
)
from detlab_detectors.keypoint.heatmaps import Peaks, compute_heatmap_scores, find_peaks, gather_cells
from detlab_detectors.keypoint.pooling import EdgePool, PoolingBlock, Side
from detlab_detectors.losses import masked_sum
from detlab_detectors.settings import Range, SearchSpace, Suppression, decoding, shape, weight
from detlab_detectors.tensors import Detections, Noise, Targets, Term

CORNERS: dict[str, tuple[Side, Side]] = {"top_left": ("top", "left"), "bottom_right": ("bottom", "right")}
# The authors sum the pull and push losses over a device's images, so their weights assume this many.
IMAGES_PER_DEVICE = 5
PAPER_GROUPING = {"detector.pull_weight": 0.1, "detector.push_weight": 0.1, "detector.embedding_limit": 0.5}


class CornerNetConfig(KeypointConfig):
    """Embeddings converge slowly, so the defaults have higher loss weights and a looser limit than `paper`."""

    corner_pooling: bool = shape(True, "pool the maxima along each corner's two edges")
    pull_weight: float = weight(0.25)
    push_weight: float = weight(0.25)
    peaks: int = decoding(100, "top keypoints of each kind that are grouped; grows with max_detections", ge=1)
    embedding_limit: float = decoding(0.7, "maximum embedding distance of a corner pair", gt=0)
    suppression: Suppression = "soft"

    def get_object_limits(self) -> dict[str, int]:
        return super().get_object_limits() | {"peaks": self.scale_limit("peaks", per_detection=0.7)}


def compute_pull_push_losses(top_left: Tensor, bottom_right: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pull and push losses of the corner embeddings (..., B, M): per-image means, summed."""
    num_objects = valid.sum(dim=1)[:, None]
    pull = (top_left - bottom_right).square() / 2 / num_objects.clamp(min=1)
    means = (top_left + bottom_right) / 2
    indices = torch.arange(valid.shape[1], device=valid.device)
    hinge = (1 - (means[..., None] - means[..., None, :]).abs()).relu()
    is_distinct_pair = valid[:, :, None] & valid[:, None] & (indices[:, None] != indices)
    push = hinge / (num_objects * (num_objects - 1)).clamp(min=1)[..., None]
    return masked_sum(pull, valid), masked_sum(push, is_distinct_pair)


class CornerNet[ConfigT: CornerNetConfig](KeypointDetector[ConfigT]):
    Config = CornerNetConfig
    search: ClassVar[SearchSpace] = {
        "overlap": Range(0.1, 0.7),
        "pull_weight": Range(0.05, 1.0, log=True),
        "push_weight": Range(0.05, 1.0, log=True),
    }
    decoding_search: ClassVar[SearchSpace] = {"embedding_limit": Range(0.3, 1.0), "peaks": Range(40, 100)}
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "default": KEYPOINT_TRAINING,
        "paper": {**build_paper_recipe("hourglass104", 2.5e-4, 49, 207, 186), **PAPER_GROUPING, "test.flip": True},
    }

    def build_corner_pools(self, first: Side, second: Side) -> list[nn.Module]:
        return [EdgePool(self.trunk.width, self.norm, side) for side in (first, second)]

    def build_branches(self) -> dict[str, KeypointBranch]:
        def build_pooling(sides: tuple[Side, Side]) -> nn.Module | None:
            if not self.config.corner_pooling:
                return None
            return PoolingBlock(self.trunk.width, self.norm, *self.build_corner_pools(*sides))

        return {kind: self.build_branch(build_pooling(sides), embedding=1, offset=2) for kind, sides in CORNERS.items()}

    def get_keypoints(self, targets: Targets) -> dict[str, Tensor]:
        return {"top_left": targets.boxes[..., :2], "bottom_right": targets.boxes[..., 2:]}

    def losses(self, outputs: KeypointOutputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        assigned = self.assign_targets(outputs.grid, targets)
        top_left, bottom_right = (
            gather_cells(outputs.maps[kind]["embedding"], assigned[kind].cells)[..., 0] for kind in CORNERS
        )
        pull, push = compute_pull_push_losses(top_left, bottom_right, targets.valid)
        scale = IMAGES_PER_DEVICE / len(top_left)  # averages over stacks
        batch_size = pull.new_full((), len(targets.valid))
        return {
            "heat": self.compute_heatmap_term(outputs, assigned, targets),
            "offset": Term(sum_offset_losses(outputs, assigned, targets.valid, beta=1), targets.valid.sum()),
            "pull": Term(pull * scale, batch_size),
            "push": Term(push * scale, batch_size),
        }

    def find_peaks(self, outputs: KeypointOutputs, sizes: Tensor, kind: str) -> Peaks:
        maps = outputs.maps[kind]
        heatmap = compute_heatmap_scores(maps["heat"][-1], sizes, outputs.grid, with_edge=kind == "bottom_right")
        return find_peaks(heatmap, maps["offset"][-1], self.config.get_object_limits()["peaks"], outputs.grid)

    def group_keypoints(self, outputs: KeypointOutputs, sizes: Tensor) -> Detections:
        """Return every pair of a top-left and a bottom-right peak, with score 0 unless it forms a valid box."""
        top_left, bottom_right = (self.find_peaks(outputs, sizes, kind) for kind in CORNERS)
        top_left_embeddings = gather_cells(outputs.maps["top_left"]["embedding"][-1], top_left.cells)
        bottom_right_embeddings = gather_cells(outputs.maps["bottom_right"]["embedding"][-1], bottom_right.cells)
        boxes = torch.cat(torch.broadcast_tensors(top_left.points[:, :, None], bottom_right.points[:, None]), dim=-1)
        labels = top_left.labels[:, :, None].expand(boxes.shape[:-1])
        is_pair = (
            (labels == bottom_right.labels[:, None])
            & ((top_left_embeddings - bottom_right_embeddings.transpose(1, 2)).abs() <= self.config.embedding_limit)
            & (get_box_sizes(boxes) > 0).all(dim=-1)
            & (top_left.scores[:, :, None] > 0)
            & (bottom_right.scores[:, None] > 0)
        )
        scores = torch.where(is_pair, (top_left.scores[:, :, None] + bottom_right.scores[:, None]) / 2, 0)
        return Detections(boxes.flatten(1, 2), scores.flatten(1), labels.flatten(1))
