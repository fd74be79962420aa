"""The region proposal network (RPN), and the selection of a fixed number of proposals from its outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlab_detectors.anchor_based.anchors import deltas_to_boxes
from detlab_detectors.boxes import clip_boxes, compute_areas, get_box_sizes
from detlab_detectors.decoding.candidates import best_pairs
from detlab_detectors.grid import flatten_maps
from detlab_detectors.networks.group_norm import GroupNorm
from detlab_detectors.networks.pyramid import build_hidden_conv, head_conv
from detlab_detectors.tensors import Detections, pick

PROPOSAL_NMS_IOU = 0.7
PAIR_CHUNK_SIZE, NMS_BLOCK_SIZE = 2**27, 512
NUM_NMS_ROUNDS = 16  # even, so that an unresolved box is kept


class RpnHead(nn.Module):
    """Predicts objectness logits (B, N) and box deltas (B, N, 4), with weights shared by all levels."""

    def __init__(self, in_channels: int, width: int, anchors_per_cell: int, norm: bool) -> None:
        super().__init__()
        norm_layer = GroupNorm(min(32, width // 8), width) if norm else nn.Identity()
        self.hidden = nn.Sequential(build_hidden_conv(in_channels, width), norm_layer, nn.ReLU(inplace=True))
        self.output = head_conv(width, anchors_per_cell * 5, kernel=1)

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        outputs = flatten_maps([self.output(self.hidden(level)) for level in maps], 5)
        return outputs[..., 0], outputs[..., 1:]


class PreNmsProposals(NamedTuple):
    """Each level's top boxes before NMS, concatenated by level. Padding is zero."""

    boxes: Tensor  # (B, K, 4)
    scores: Tensor  # (B, K)
    level_sizes: tuple[int, ...]


def select_pre_nms_proposals(
    logits: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    level_sizes: list[int],
    sizes: Tensor,
    max_proposals: int,
    min_size: float,
) -> PreNmsProposals:
    """Decode the top `max_proposals` anchors of each level and clip them to `sizes`. The result is detached."""
    locations, _, scores = best_pairs(logits.detach().sigmoid()[..., None], level_sizes, 0.0, max_proposals)
    boxes = clip_boxes(deltas_to_boxes(anchors[locations], pick(deltas.detach(), locations)), sizes)
    is_usable = (get_box_sizes(boxes) > min_size).all(dim=-1)  # also rejects NaN, which must not be an index
    kept_per_level = tuple(min(max_proposals, size) for size in level_sizes)
    return PreNmsProposals(
        torch.where(is_usable[..., None], boxes, 0), torch.where(is_usable, scores, 0), kept_per_level
    )


def suppress_proposals(pre_nms: PreNmsProposals, max_proposals: int) -> Detections:
    """Return each image's top `max_proposals` boxes after per-level NMS, padded."""
    if torch.onnx.is_in_onnx_export():
        scores = _apply_nms_in_onnx(pre_nms)
    elif torch.compiler.is_compiling():
        scores = apply_nms_in_rounds(pre_nms)
    elif pre_nms.scores.is_cpu:
        scores = _apply_nms(pre_nms)
    else:  # in chunks of images, since a block's pairs are materialized
        images_per_chunk = max(1, PAIR_CHUNK_SIZE // (NMS_BLOCK_SIZE * pre_nms.scores.shape[1]))
        chunks = zip(pre_nms.boxes.split(images_per_chunk), pre_nms.scores.split(images_per_chunk), strict=True)
        parts = (PreNmsProposals(*tensors, pre_nms.level_sizes) for tensors in chunks)
        scores = torch.cat([apply_nms_in_rounds(part, block_size=NMS_BLOCK_SIZE) for part in parts])
    return Detections(pre_nms.boxes, scores, torch.zeros_like(scores, dtype=torch.int64)).select_top(max_proposals)


def _apply_nms(pre_nms: PreNmsProposals) -> Tensor:
    """Return the scores (B, K), with 0 for suppressed boxes."""
    import torchvision  # slow to import, and not needed to list or validate settings

    keep_masks = []
    for image in zip(pre_nms.boxes, pre_nms.scores, strict=True):
        for boxes, scores in zip(*(tensors.split(pre_nms.level_sizes) for tensors in image), strict=True):
            (usable,) = scores.nonzero(as_tuple=True)
            kept = usable[torchvision.ops.nms(boxes[usable], scores[usable], PROPOSAL_NMS_IOU)]
            keep_masks.append(torch.zeros_like(scores).index_fill(0, kept, 1))
    return pre_nms.scores * torch.cat(keep_masks).view_as(pre_nms.scores)


def apply_nms_in_rounds(
    pre_nms: PreNmsProposals, num_rounds: int = NUM_NMS_ROUNDS, block_size: int | None = None
) -> Tensor:
    """Compute `_apply_nms` without host synchronization, so that the whole step is one graph.

    Boxes are sorted by score and resolved in blocks of `block_size`, by default all at once. Earlier blocks are final,
    so they suppress in one pass. Within a block, each round keeps the boxes that no box kept by the previous round
    suppresses. That is exact for chains of up to `num_rounds` boxes that each suppress the next. In a longer chain,
    some boxes that NMS would remove are kept. No level may have more boxes than the one before it.
    """
    level_sizes = pre_nms.level_sizes
    max_level_size = level_sizes[0]
    rows = torch.cat([pre_nms.boxes, pre_nms.scores[..., None]], dim=-1).split(list(level_sizes), dim=1)
    levels = torch.stack([F.pad(level, (0, 0, 0, max_level_size - level.shape[1])) for level in rows], dim=1)
    scores, order = levels[..., 4].sort(dim=-1, descending=True, stable=True)
    boxes = levels[..., :4].gather(2, order[..., None].expand(-1, -1, -1, 4))
    kept = scores > 0  # (B, levels, K)
    for start in range(0, max_level_size, block_size or max_level_size):
        stop = min(start + (block_size or max_level_size), max_level_size)
        active = slice(sum(size > start for size in level_sizes))
        block, candidates = boxes[:, active, start:stop], kept[:, active, start:stop].clone()
        if start:
            earlier_boxes = boxes[:, active, :start] * kept[:, active, :start, None]
            candidates &= ~_find_overlaps(block, earlier_boxes).any(dim=-1)
        suppressed_by, block_kept = _find_overlaps(block, block).tril(-1), candidates
        for _ in range(num_rounds):
            block_kept = candidates & ~(suppressed_by & block_kept[..., None, :]).any(dim=-1)
        kept[:, active, start:stop] = block_kept
    kept = torch.zeros_like(kept).scatter(2, order, kept)
    return pre_nms.scores * torch.cat([kept[:, level, :size] for level, size in enumerate(level_sizes)], dim=1)


def _find_overlaps(boxes: Tensor, others: Tensor) -> Tensor:
    """Return (..., K, L): whether the IoU of `boxes` (..., K, 4) and `others` (..., L, 4) exceeds the threshold.

    It needs half the passes over the pairs that computing their IoU would.
    """
    x1, y1, x2, y2 = boxes[..., None, :].unbind(-1)
    left, top, right, bottom = others[..., None, :, :].movedim(-1, 0).contiguous()
    intersections = right.clamp(x1, x2).sub_(left.clamp(x1, x2)).mul_(bottom.clamp(y1, y2).sub_(top.clamp(y1, y2)))
    fraction = PROPOSAL_NMS_IOU / (1 + PROPOSAL_NMS_IOU)  # of the sum of both areas
    return (
        intersections.sub_(fraction * compute_areas(boxes)[..., None]) > fraction * compute_areas(others)[..., None, :]
    )


def _apply_nms_in_onnx(pre_nms: PreNmsProposals) -> Tensor:
    """Compute `_apply_nms` with the ONNX operator, which is batched and so keeps the batch size dynamic."""
    onnx_op = torch.onnx.ops.symbolic
    sizes = list(pre_nms.level_sizes)
    levels = []
    for boxes, scores in zip(
        pre_nms.boxes.split(sizes, dim=1), pre_nms.scores[:, None].split(sizes, dim=2), strict=True
    ):
        num_kept: Any = scores.count_nonzero().item()  # when traced, a data-dependent length
        nms_args = torch.full((1,), boxes.shape[1]), torch.full((1,), PROPOSAL_NMS_IOU)
        kept = onnx_op("NonMaxSuppression", (boxes, scores, *nms_args), dtype=torch.int64, shape=(num_kept, 3))
        kept_scores = onnx_op("GatherND", (scores, kept), dtype=scores.dtype, shape=(num_kept,))
        levels.append(onnx_op("ScatterND", (scores * 0, kept, kept_scores), dtype=scores.dtype, shape=scores.shape))
    return torch.cat(levels, dim=2)[:, 0]
