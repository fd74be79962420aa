"""Matching of anchors to ground-truth boxes by IoU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from detlab_detectors.assignment import IGNORED, NEGATIVE, apply_ignore_regions, best_box, split_box_chunks
from detlab_detectors.boxes import centers, compute_areas, compute_iou
from detlab_detectors.grid import Grid
from detlab_detectors.tensors import Targets, pick

# A small box lies entirely inside many anchors of equal area. Rounding error must not break that tie.
TIE_TOLERANCE = 1e-5


class IouThresholds(NamedTuple):
    positive: Tensor | float  # an anchor matches the box of highest IoU if that is at least this
    negative: Tensor | float  # it is negative below this, and ignored between the two
    low_quality: Tensor | float = 0.0  # the minimum IoU of a low-quality match, between a box and its best anchors


class AxisOverlaps(NamedTuple):
    """The overlaps of M boxes with one level's anchors, of A shapes at H x W cells, factored by axis.

    The product of `rows` and `columns` is the intersection divided by the sum of both areas, or IoU / (1 + IoU).
    """

    rows: Tensor  # (B, M, A, H)
    columns: Tensor  # (B, M, A, W)


def match_boxes(
    boxes: Tensor, targets: Targets, thresholds: IouThresholds, *, single_low_quality_match: bool = False
) -> Tensor:
    """Return (B, N): the index of the ground-truth box of each of `boxes` (B, N, 4), or `NEGATIVE`, or `IGNORED`.

    With `single_low_quality_match`, each ground-truth box also matches the first of its best `boxes`; later
    ground-truth boxes override earlier ones.
    """
    boxes = boxes.mT.contiguous().mT  # each coordinate is then contiguous, so the passes over all pairs vectorize
    best_iou, best_gt_index = best_box(
        lambda chunk: compute_iou(chunk.boxes[:, :, None], boxes[:, None]), targets, boxes.shape[1]
    )
    matched_gt_index = _apply_thresholds(best_iou, best_gt_index, thresholds)
    if single_low_quality_match:
        low_quality_match = _match_first_boxes(boxes, targets, thresholds.low_quality)
        matched_gt_index = torch.where(low_quality_match >= 0, low_quality_match, matched_gt_index)
    return apply_ignore_regions(matched_gt_index, centers(boxes), targets)


def match_anchors(
    anchors: Tensor,
    grid: Grid,
    anchors_per_cell: Sequence[int],
    targets: Targets,
    thresholds: IouThresholds,
    *,
    single_low_quality_match: bool = False,
    canvas: tuple[int, int] | None = None,
) -> Tensor:
    """Return `match_boxes` of `anchors` (N, 4), which has `anchors_per_cell` shapes at the cells of each `grid` level.

    Each box then also matches its best anchors (only the first with `single_low_quality_match`); later boxes override
    earlier ones. With `canvas`, anchors that cross its border are ignored.
    """
    shapes = [(*shape, count) for shape, count in zip(grid.shapes, anchors_per_cell, strict=True)]
    levels = anchors.split([height * width * count for height, width, count in shapes])
    overlaps = [
        _compute_axis_overlaps(level.view(*shape, 4), targets, canvas)
        for level, shape in zip(levels, shapes, strict=True)
    ]
    best_gt_index = torch.cat([_reduce_over_boxes(level, targets)[1] for level in overlaps], dim=1)
    best_iou = compute_iou(anchors, pick(targets.boxes, best_gt_index)) * pick(targets.valid, best_gt_index)
    matched_gt_index = _apply_thresholds(best_iou, best_gt_index, thresholds)

    best_anchors = _find_best_anchors(overlaps, thresholds.low_quality)
    low_quality_match = (
        _match_first_anchors(best_anchors) if single_low_quality_match else _match_all_anchors(best_anchors, targets)
    )
    matched_gt_index = torch.where(low_quality_match >= 0, low_quality_match, matched_gt_index)
    if canvas:
        is_inside = _is_inside(anchors[:, 0::2], canvas[1]) & _is_inside(anchors[:, 1::2], canvas[0])
        matched_gt_index = torch.where(is_inside, matched_gt_index, IGNORED)
    return apply_ignore_regions(matched_gt_index, centers(anchors), targets)


def _apply_thresholds(best_iou: Tensor, best_gt_index: Tensor, thresholds: IouThresholds) -> Tensor:
    unmatched = torch.where(best_iou < thresholds.negative, NEGATIVE, IGNORED)
    return torch.where(best_iou >= thresholds.positive, best_gt_index, unmatched)


def _is_tied(values: Tensor, maximum: Tensor) -> Tensor:
    return values >= maximum * (1 - TIE_TOLERANCE)


def _is_inside(intervals: Tensor, length: int) -> Tensor:
    return (intervals[..., 0] >= 0) & (intervals[..., 1] < length)


def _compute_axis_overlaps(anchors: Tensor, targets: Targets, canvas: tuple[int, int] | None) -> AxisOverlaps:
    """Return the overlaps with `anchors` (H, W, A, 4). They are 0 for padding, and for anchors that cross `canvas`."""
    boxes = targets.boxes[:, :, None, None]

    def intersect(intervals: Tensor, box_intervals: Tensor, length: int | None) -> Tensor:
        starts, stops = intervals.permute(2, 1, 0).contiguous()
        lengths = (stops.minimum(box_intervals[..., 1]) - starts.maximum(box_intervals[..., 0])).relu()
        return lengths if length is None else lengths * _is_inside(intervals, length).T

    height, width = canvas or (None, None)
    weights = targets.valid[..., None, None] / (compute_areas(boxes) + compute_areas(anchors[0, 0])[:, None])
    return AxisOverlaps(
        intersect(anchors[:, 0, :, 1::2], boxes[..., 1::2], height) * weights,
        intersect(anchors[0, :, :, 0::2], boxes[..., 0::2], width),
    )


def _reduce_over_boxes(overlaps: AxisOverlaps, targets: Targets) -> tuple[Tensor, Tensor]:
    """Return the maximum over the boxes of `rows` times `columns`, and the first box that has it, both (B, H W A)."""
    rows, columns = overlaps
    maxima = indices = None
    for start, chunk in split_box_chunks(targets, rows[0, 0].numel() * columns.shape[-1]):
        boxes = slice(start, start + chunk.valid.shape[1])
        chunk_maxima, chunk_indices = (rows[:, boxes, :, :, None] * columns[:, boxes, :, None]).max(dim=1)
        if maxima is None or indices is None:
            maxima, indices = chunk_maxima, chunk_indices
        else:
            maxima, indices = maxima.maximum(chunk_maxima), indices.where(maxima >= chunk_maxima, chunk_indices + start)
    assert maxima is not None
    assert indices is not None
    return maxima.permute(0, 2, 3, 1).flatten(1), indices.permute(0, 2, 3, 1).flatten(1)


def _find_best_anchors(overlaps: list[AxisOverlaps], min_iou: Tensor | float) -> list[AxisOverlaps]:
    """Return masks whose product marks the anchors of highest IoU with each box, if that is at least `min_iou`."""
    maxima = [(rows.amax(dim=-1, keepdim=True), columns.amax(dim=-1, keepdim=True)) for rows, columns in overlaps]
    best = torch.cat([row_max * column_max for row_max, column_max in maxima], dim=2).amax(dim=2, keepdim=True)
    is_matchable = (best > 0) & (best / (1 - best) >= min_iou)
    return [
        AxisOverlaps(
            _is_tied(rows, row_max) & (_is_tied(row_max * column_max, best) & is_matchable),
            _is_tied(columns, column_max),
        )
        for (rows, columns), (row_max, column_max) in zip(overlaps, maxima, strict=True)
    ]


def _match_all_anchors(best_anchors: list[AxisOverlaps], targets: Targets) -> Tensor:
    """Return (B, N): the last box that has each anchor among its `best_anchors`, or `NEGATIVE`."""
    max_boxes = targets.valid.shape[1]
    dtype = torch.int16 if max_boxes < 2**15 else torch.int32
    numbers = torch.arange(1, max_boxes + 1, dtype=dtype, device=targets.valid.device)[:, None, None]
    levels = [AxisOverlaps(rows * numbers, columns.to(dtype)) for rows, columns in best_anchors]
    return torch.cat([_reduce_over_boxes(level, targets)[0] for level in levels], dim=1).long() - 1


def _match_first_anchors(best_anchors: list[AxisOverlaps]) -> Tensor:
    """Return (B, N): the last box that has each anchor as the first of its `best_anchors`, or `NEGATIVE`."""
    num_anchors = sum(rows[0, 0].numel() * columns.shape[-1] for rows, columns in best_anchors)
    start, first_anchors = 0, []
    for rows, columns in best_anchors:
        num_shapes, height, width = *rows.shape[2:], columns.shape[-1]
        cells = rows.byte().argmax(dim=-1) * width + columns.byte().argmax(dim=-1)
        indices = start + cells * num_shapes + torch.arange(num_shapes, device=rows.device)
        first_anchors.append(torch.where(rows.any(dim=-1), indices, num_anchors))
        start += height * width * num_shapes
    return _scatter_matches(torch.cat(first_anchors, dim=2).amin(dim=2), num_anchors)


def _match_first_boxes(boxes: Tensor, targets: Targets, min_iou: Tensor | float) -> Tensor:
    """Return (B, N): the last ground-truth box whose first best match is each of `boxes` (B, N, 4), or `NEGATIVE`."""
    num_boxes, first_boxes = boxes.shape[1], []
    for _, chunk in split_box_chunks(targets, num_boxes):
        ious = compute_iou(chunk.boxes[:, :, None], boxes[:, None])
        best_iou = ious.amax(dim=2)
        first_box = _is_tied(ious, best_iou[..., None]).byte().argmax(dim=2)
        first_boxes.append(torch.where(chunk.valid & (best_iou > 0) & (best_iou >= min_iou), first_box, num_boxes))
    return _scatter_matches(torch.cat(first_boxes, dim=1), num_boxes)


def _scatter_matches(anchor_index: Tensor, num_anchors: int) -> Tensor:
    """Return (B, N): the last box whose `anchor_index` (B, M) is each anchor, or `NEGATIVE`."""
    gt_indices = torch.arange(anchor_index.shape[1], device=anchor_index.device).expand_as(anchor_index)
    # Boxes without a match have the index `num_anchors`, an extra last column that is discarded.
    matches = anchor_index.new_full((len(anchor_index), num_anchors + 1), NEGATIVE)
    return matches.scatter_reduce(1, anchor_index, gt_indices, "amax")[:, :-1]
