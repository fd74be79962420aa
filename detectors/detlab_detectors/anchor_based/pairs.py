"""Assignments as padded lists of (location, box) pairs, and YOLOv5's matching by size ratio."""

from typing import NamedTuple

import torch
from torch import Tensor

from detlab_detectors.assignment import NEGATIVE, assign_smallest_box
from detlab_detectors.boxes import centers, compute_size_ratio, get_box_sizes
from detlab_detectors.grid import Grid
from detlab_detectors.tensors import Targets, pick


class Pairs(NamedTuple):
    """P padded pairs per image. A location can be in several pairs, and so can a box."""

    locations: Tensor  # (B, P) index into N
    gt_index: Tensor  # (B, P) index into M; `NEGATIVE` for padding

    @classmethod
    def from_mask(cls, locations: Tensor, mask: Tensor) -> Pairs:
        """Return the pairs of each box with its `locations` (B, M, A) where `mask` (B, M, A) is True."""
        gt_index = torch.arange(mask.shape[1], device=mask.device)[:, None]
        return cls(locations.flatten(1), torch.where(mask, gt_index, NEGATIVE).flatten(1))

    @property
    def valid(self) -> Tensor:
        return self.gt_index >= 0

    def reduce_max(self, values: Tensor, num_locations: int, fill: float) -> Tensor:
        """Return (B, N): the maximum of `fill` and the `values` (B, P) of each location's pairs."""
        initial = values.new_full((len(values), num_locations), fill)
        return initial.scatter_reduce(1, self.locations, torch.where(self.valid, values, fill), "amax")

    def assign_smallest_box(self, targets: Targets, num_locations: int) -> Tensor:
        """Return (B, N): the index of the smallest box that is paired with each location, or `NEGATIVE`."""
        pair_targets = targets._replace(boxes=pick(targets.boxes, self.gt_index), valid=self.valid)
        pair_index = assign_smallest_box(self.locations, pair_targets, num_locations)
        return torch.where(pair_index >= 0, pick(self.gt_index, pair_index), NEGATIVE)


def locate_anchors(cells: Tensor, anchors_per_cell: int) -> Tensor:
    """Return (..., `anchors_per_cell`): the locations of the anchors of `cells` (...)."""
    return cells[..., None] * anchors_per_cell + torch.arange(anchors_per_cell, device=cells.device)


def match_by_ratio(grid: Grid, shapes: Tensor, targets: Targets, max_ratio: Tensor | float) -> Pairs:
    """Pair each box with the `shapes` (A, 2) whose sides differ from its own by a factor below `max_ratio`.

    A shape is paired in three cells of its level: that of the box's center, and the nearer neighbor on each axis.
    """
    num_levels, points = len(grid.strides), centers(targets.boxes)[:, :, None]
    is_match = compute_size_ratio(get_box_sizes(targets.boxes)[:, :, None], shapes) < max_ratio
    is_match = (is_match & targets.valid[..., None]).unflatten(2, (num_levels, 1, -1))
    axes = torch.eye(3, device=points.device)[:, 1:]  # no step, a step in x and a step in y
    level_cells = []
    for level, stride in enumerate(grid.strides):
        cell_centers = ((points / stride).floor() + 0.5) * stride
        steps = (points - cell_centers).sign() * axes * stride
        level_cells.append(grid.find_cell_indices(cell_centers + steps)[..., level])
    cells = torch.stack(level_cells, dim=2)  # (B, M, levels, 3)
    # A neighbor is the cell itself if it is outside the map, or if the center is equally far from both neighbors.
    is_distinct = (cells != cells[..., :1]) | (axes.sum(dim=1) == 0)
    locations = locate_anchors(cells, len(shapes) // num_levels)
    return Pairs.from_mask(locations.flatten(2), (is_match & is_distinct[..., None]).flatten(2))
