"""RoIAlign and RoIPool: fixed-size features for regions of interest (RoIs). R is the number of RoIs per image."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from detlab_detectors.boxes import compute_areas
from detlab_detectors.grid import Grid, flatten_maps

SAMPLING_RATIO = 2  # samples per side of a bin


def assign_roi_levels(rois: Tensor, size_on_p4: Tensor | float) -> Tensor:
    """Return (B, R): 0 to 3 for P2 to P5. Each doubling of a RoI's size moves it up one level."""
    side = compute_areas(rois).sqrt()
    return torch.stack([side >= size_on_p4 * factor for factor in (0.5, 1.0, 2.0)]).sum(dim=0)


def roi_align(maps: Sequence[Tensor], strides: Sequence[int], rois: Tensor, levels: Tensor, output_size: int) -> Tensor:
    """Return (B * R, output_size, output_size, C): RoIAlign of `rois` (B, R, 4), each on its map in `levels` (B, R).

    All cells of all `maps` are the rows of one table, and a bin is a weighted sum of 16 rows. So RoIs need no sorting
    by level, and no shape depends on the data.
    """
    grid = Grid.of(maps, strides)
    table = flatten_maps(maps, maps[0].shape[1])

    def select_by_level(level_values: Sequence[int]) -> Tensor:
        return torch.stack([(levels == level) * value for level, value in enumerate(level_values)]).sum(dim=0)[
            ..., None
        ]

    heights, widths = (select_by_level(counts) for counts in zip(*grid.shapes, strict=True))
    rois_in_cells = rois / select_by_level(strides) - 0.5
    columns, column_weights = _compute_taps(rois_in_cells[..., 0::2], widths, output_size)
    rows, row_weights = _compute_taps(rois_in_cells[..., 1::2], heights, output_size)
    image_start = torch.arange(table.shape[0], device=table.device)[:, None, None] * table.shape[1]
    start = image_start + select_by_level([0, *accumulate(grid.level_sizes[:-1])])
    row_starts = start[..., None] + rows * widths[..., None]

    taps_per_bin = (2 * SAMPLING_RATIO) ** 2
    index = (row_starts[..., :, None, :, None] + columns[..., None, :, None, :]).reshape(-1, taps_per_bin)
    weights = (row_weights[..., :, None, :, None] * column_weights[..., None, :, None, :]).reshape(-1, taps_per_bin)
    if torch.compiler.is_compiling():  # fuses into one kernel, and exports to ONNX
        bins = (table.flatten(0, 1)[index] * weights[..., None]).sum(dim=1)
    else:  # does not materialize the gathered rows
        bins = F.embedding_bag(index, table.flatten(0, 1), per_sample_weights=weights, mode="sum")
    return bins.unflatten(0, (-1, output_size, output_size))


def _compute_taps(intervals: Tensor, num_cells: Tensor, output_size: int) -> tuple[Tensor, Tensor]:
    """Return each bin's cell indices and weights along one axis, both (B, R, output_size, 2 * SAMPLING_RATIO)."""
    fractions = (torch.arange(output_size * SAMPLING_RATIO, device=intervals.device) + 0.5) / (
        output_size * SAMPLING_RATIO
    )
    positions = (
        (intervals[..., :1] + fractions * (intervals[..., 1:] - intervals[..., :1])).clamp(min=0).minimum(num_cells - 1)
    )
    lower_index = positions.long()
    index = torch.stack([lower_index, (lower_index + 1).minimum(num_cells - 1)], dim=-1)
    weights = torch.stack([1 - (positions - lower_index), positions - lower_index], dim=-1) / SAMPLING_RATIO
    return index.reshape(*intervals.shape[:2], output_size, -1), weights.reshape(*intervals.shape[:2], output_size, -1)


def roi_pool(features: Tensor, stride: int, rois: Tensor, output_size: int) -> Tensor:
    """Return (B * R, output_size, output_size, C): the maximum per bin, with `rois` and bins rounded to whole cells."""
    import torchvision  # slow to import

    image_index = torch.arange(rois.shape[0], device=rois.device, dtype=rois.dtype)[:, None, None]
    indexed_rois = torch.cat([image_index.expand(*rois.shape[:2], 1), rois], dim=-1).flatten(0, 1)
    if torch.onnx.is_in_onnx_export():  # the exporter fails on torchvision's operator, so emit ONNX's
        options: dict[str, Any] = {"pooled_shape": [output_size, output_size], "spatial_scale": 1 / stride}
        shape = (indexed_rois.shape[0], features.shape[1], output_size, output_size)
        bins = torch.onnx.ops.symbolic(
            "MaxRoiPool", (features, indexed_rois), options, dtype=features.dtype, shape=shape
        )
    else:
        bins = torchvision.ops.roi_pool(features.float(), indexed_rois, [output_size, output_size], 1 / stride)
    return bins.permute(0, 2, 3, 1)
