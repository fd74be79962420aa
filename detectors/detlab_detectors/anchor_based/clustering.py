"""Anchor shapes fitted to a dataset's boxes by k-means."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from detlab_detectors.anchor_based.anchors import AnchorConfig, Shape
from detlab_detectors.boxes import compute_shape_iou
from detlab_detectors.errors import SettingError

MAX_BOXES = 10_000
NUM_RESTARTS = 4
MAX_ITERATIONS = 100
Similarity = Callable[[Tensor, Tensor], Tensor]  # 1 minus the distance between two (width, height) shapes


def fit_anchors[ConfigT: AnchorConfig](
    config: ConfigT, paper_groups: Sequence[Sequence[Shape]], box_sizes: Tensor
) -> ConfigT:
    """Return `config` with `anchors` set. `paper_groups` has the paper's shapes: a group per level, or one in all.

    Each of `box_sizes` (G, 2) is clustered in the group nearest in area, which keeps a level's anchors proportional to
    its stride. A group with too few distinct boxes keeps the paper's shapes.
    """
    if config.anchors is not None:
        if len(config.anchors) != (num_anchors := sum(map(len, paper_groups))):
            raise SettingError(
                f"detector.anchors has {len(config.anchors)} shapes, but this detector requires {num_anchors}."
            )
        return config
    groups = [torch.tensor(group, dtype=torch.float32) for group in paper_groups]
    if config.anchor_source == "kmeans":
        box_sizes = box_sizes[(box_sizes > 0).all(dim=1)]
        log_areas = torch.stack([group.prod(dim=1).log().mean() for group in groups])
        group_index = (box_sizes.prod(dim=1).log()[:, None] - log_areas).abs().argmin(dim=1)
        for index, group in enumerate(groups):
            members = box_sizes[group_index == index].float()
            if len(sample_boxes(members).unique(dim=0)) >= len(group):
                groups[index] = cluster_box_sizes(members, len(group), use_median=config.anchor_average == "median")
    return replace_anchors(config, torch.cat(groups))


def replace_anchors[ConfigT: AnchorConfig](config: ConfigT, shapes: Tensor) -> ConfigT:
    """Return `config` with the rounded `shapes` (A, 2) as its `anchors`."""
    anchors = tuple((round(width, 4), round(height, 4)) for width, height in shapes.tolist())
    return config.model_copy(update={"anchors": anchors})


def cluster_box_sizes(
    box_sizes: Tensor,
    num_anchors: int,
    use_median: bool = False,
    similarity: Similarity = compute_shape_iou,
    num_restarts: int = NUM_RESTARTS,
) -> Tensor:
    """Return (num_anchors, 2) sizes by ascending area, from deterministic k-means on the distance 1 - `similarity`."""
    sizes = sample_boxes(box_sizes)
    rng = torch.Generator().manual_seed(0)
    solutions = [
        _refine_centroids(sizes, _initialize_centroids(sizes, num_anchors, rng, similarity), use_median, similarity)
        for _ in range(num_restarts)
    ]
    return sort_by_area(max(solutions, key=lambda shapes: similarity(sizes[:, None], shapes).amax(dim=1).mean().item()))


def sort_by_area(shapes: Tensor) -> Tensor:
    return shapes[shapes.prod(dim=1).argsort()]


def compute_mean_best_iou(box_sizes: Tensor, shapes: Tensor) -> float:
    return compute_shape_iou(box_sizes[:, None], shapes).amax(dim=1).mean().item()


def sample_boxes(sizes: Tensor) -> Tensor:
    return sizes[torch.randperm(len(sizes), generator=torch.Generator().manual_seed(0))[:MAX_BOXES]]


def _initialize_centroids(sizes: Tensor, num_anchors: int, rng: torch.Generator, similarity: Similarity) -> Tensor:
    """Sample initial centroids as in k-means++, favoring boxes far from the centroids so far."""
    shapes, min_distance = [], torch.ones(len(sizes))
    for index in range(num_anchors):
        shapes.append(sizes[torch.multinomial(min_distance.square() + 1e-12, 1, generator=rng)])
        distance = 1 - similarity(sizes, shapes[-1])
        min_distance = torch.minimum(min_distance, distance) if index else distance
    return torch.cat(shapes)


def _refine_centroids(sizes: Tensor, shapes: Tensor, use_median: bool, similarity: Similarity) -> Tensor:
    previous_cluster = None
    for _ in range(MAX_ITERATIONS):
        best_similarity, cluster = similarity(sizes[:, None], shapes).max(dim=1)
        if previous_cluster is not None and cluster.equal(previous_cluster):
            break
        members = (sizes[cluster == index] for index in range(len(shapes)))
        nonempty = [
            cluster_sizes if len(cluster_sizes) else sizes[best_similarity.argmin()][None] for cluster_sizes in members
        ]
        shapes = torch.stack(
            [
                cluster_sizes.median(dim=0).values if use_median else cluster_sizes.mean(dim=0)
                for cluster_sizes in nonempty
            ]
        )
        previous_cluster = cluster
    return shapes
