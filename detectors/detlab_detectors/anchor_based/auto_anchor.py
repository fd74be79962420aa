"""YOLOv5's auto-anchor: replacing anchor shapes that leave too many boxes without a match by size ratio.

Throughout, `box_sizes` (G, 2) and `shapes` (A, 2) are widths and heights in input pixels.
"""

import torch
from torch import Tensor

from detlab_detectors.anchor_based.clustering import cluster_box_sizes, sample_boxes, sort_by_area
from detlab_detectors.boxes import compute_size_ratio

SUFFICIENT_RECALL = 0.98
MIN_SIDE = 2.0  # pixels
NUM_RESTARTS = 30
NUM_GENERATIONS = 1000
MUTATION_PROBABILITY, MUTATION_STD, MUTATION_LIMITS = 0.9, 0.1, (0.3, 3.0)


def improve_anchors(box_sizes: Tensor, shapes: Tensor, max_ratio: float) -> Tensor:
    """Return new shapes by ascending area, or `shapes` if their recall is sufficient or cannot be raised."""
    box_sizes = box_sizes[(box_sizes > 0).all(dim=1)].float()
    sizes = sample_boxes(box_sizes[(box_sizes >= MIN_SIDE).any(dim=1)])
    if not len(sizes) or (recall := compute_recall(box_sizes, shapes, max_ratio)) > SUFFICIENT_RECALL:
        return shapes
    evolved = sort_by_area(evolve_anchors(sizes, cluster_standardized_sizes(sizes, len(shapes)), max_ratio))
    return evolved if compute_recall(box_sizes, evolved, max_ratio) > recall else shapes


def compute_match_scores(box_sizes: Tensor, shapes: Tensor) -> Tensor:
    """Return (G,): the reciprocal of each box's smallest size ratio to `shapes`."""
    return compute_size_ratio(box_sizes[:, None], shapes).amin(dim=1).reciprocal()


def compute_recall(box_sizes: Tensor, shapes: Tensor, max_ratio: float) -> float:
    """Return the best possible recall: the fraction of boxes that match at least one of `shapes`."""
    return (compute_match_scores(box_sizes, shapes) > 1 / max_ratio).float().mean().item()


def compute_fitness(box_sizes: Tensor, shapes: Tensor, max_ratio: float) -> float:
    """Return the mean match score, in which a box without a match counts as 0."""
    scores = compute_match_scores(box_sizes, shapes)
    return (scores * (scores > 1 / max_ratio)).mean().item()


def cluster_standardized_sizes(box_sizes: Tensor, num_anchors: int) -> Tensor:
    """Return the centroids of Euclidean k-means on sides of unit variance. Degenerate data is clustered by IoU."""
    if len(box_sizes.unique(dim=0)) < num_anchors or not (std := box_sizes.std(dim=0, correction=0)).all():
        return cluster_box_sizes(box_sizes, num_anchors)
    return std * cluster_box_sizes(
        box_sizes / std, num_anchors, similarity=lambda a, b: 1 - (a - b).norm(dim=-1), num_restarts=NUM_RESTARTS
    )


def evolve_anchors(box_sizes: Tensor, shapes: Tensor, max_ratio: float) -> Tensor:
    """Return `shapes` after a seeded random search, which keeps each mutation that raises the fitness."""
    rng = torch.Generator().manual_seed(0)
    fitness = compute_fitness(box_sizes, shapes, max_ratio)
    for _ in range(NUM_GENERATIONS):
        noise = MUTATION_STD * torch.rand((), generator=rng) * torch.randn(shapes.shape, generator=rng)
        is_mutated = torch.rand(shapes.shape, generator=rng) < MUTATION_PROBABILITY
        mutated = (shapes * (1 + noise * is_mutated).clamp(*MUTATION_LIMITS)).clamp(min=MIN_SIDE)
        if (mutated_fitness := compute_fitness(box_sizes, mutated, max_ratio)) > fitness:
            shapes, fitness = mutated, mutated_fitness
    return shapes
