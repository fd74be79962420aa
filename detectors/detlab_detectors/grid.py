"""The positions of feature map cells in input pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from detlab_detectors.boxes import centers_to_boxes


@dataclass(frozen=True)
class Grid:
    """The cells of several feature maps, ordered by level, row and column. A cell's point is its center."""

    shapes: tuple[tuple[int, int], ...]
    strides: tuple[float, ...]
    device: torch.device

    @classmethod
    def of(cls, maps: Sequence[Tensor], strides: Sequence[float]) -> Grid:
        """Return the grid of `maps` (..., h, w) at `strides`."""
        return cls(tuple((level.shape[-2], level.shape[-1]) for level in maps), tuple(strides), maps[0].device)

    @property
    def level_sizes(self) -> list[int]:
        return [height * width for height, width in self.shapes]

    def points(self) -> Tensor:
        """Return (N, 2): x, y of each cell's center."""
        levels = []
        for (height, width), stride in zip(self.shapes, self.strides, strict=True):
            xs, ys = (torch.arange(count, device=self.device) + 0.5 for count in (width, height))
            levels.append(torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1).flatten(0, 1) * stride)
        return torch.cat(levels)

    def expand_per_level(self, per_level: Sequence[float]) -> Tensor:
        """Return (N,): each level's value in `per_level`, repeated for all of its cells."""
        pairs = zip(self.level_sizes, per_level, strict=True)
        return torch.cat([torch.full((size,), float(level_value), device=self.device) for size, level_value in pairs])

    def find_cell_indices(self, points: Tensor) -> Tensor:
        """Return (..., levels): the flat index of the cell nearest to each of `points` (..., 2), on each level."""
        levels, start = [], 0
        for (height, width), stride in zip(self.shapes, self.strides, strict=True):
            column, row = (points / stride).floor().long().unbind(-1)
            levels.append(start + row.clamp(0, height - 1) * width + column.clamp(0, width - 1))
            start += height * width
        return torch.stack(levels, dim=-1)

    def cells(self) -> Tensor:
        """Return (N, 4): each cell's stride x stride box."""
        return centers_to_boxes(self.points(), self.expand_per_level(self.strides)[:, None])


def flatten_maps(maps: Sequence[Tensor], width: int) -> Tensor:
    """Flatten `maps` (B, A * width, h, w) to float32 (B, N, width), ordered by level, row, column and anchor."""
    return torch.cat([level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, width) for level in maps], dim=1).float()


def keep_local_maxima(heatmap: Tensor) -> Tensor:
    """Return the nonnegative `heatmap` (B, C, h, w) with 0 in every cell that is not a 3x3 local maximum.

    Of equal neighbors only the first is kept: ties are common in half precision, and would give duplicates.
    """
    padded = F.pad(heatmap, (1, 1, 1, 1))
    left, right = padded[..., :-2], padded[..., 2:]
    row_max = left.maximum(right).maximum(padded[..., 1:-1])
    preceding_max = row_max[..., :-2, :].maximum(left[..., 1:-1, :])  # the row above, and the cell to the left
    following_max = row_max[..., 2:, :].maximum(right[..., 1:-1, :])
    return torch.where((heatmap > preceding_max) & (heatmap >= following_max), heatmap, 0)
