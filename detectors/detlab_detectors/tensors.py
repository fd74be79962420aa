"""The fixed-shape inputs and outputs of every detector.

Shape letters throughout: B images, M padded boxes per image, N locations (cells or anchors), C classes, K padded
detections per image. Boxes are x1, y1, x2, y2 in continuous input pixels, and float32 under any autocast dtype.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from detlab_detectors.boxes import side_midpoints


def pick(rows: Tensor, index: Tensor) -> Tensor:
    """Gather `rows` (B, M, ...) at `index` (B, N) per image, giving (B, N, ...). A negative index reads row 0."""
    image_index = torch.arange(rows.shape[0], device=rows.device)[:, None]
    return rows[image_index, index.clamp(min=0)]


class Targets(NamedTuple):
    """Padded ground truth. Entries that are not `valid` are zero, and M is at least 1."""

    boxes: Tensor  # (B, M, 4)
    labels: Tensor  # (B, M) int64
    valid: Tensor  # (B, M) bool
    extremes: Tensor  # (B, M, 4, 2) x, y of the top, left, bottom and right points
    ignore_regions: Tensor  # (B, R, 4) boxes that contain unlabeled objects, padded with zeros; R may be 0

    @classmethod
    def pad(
        cls,
        boxes: Sequence[Tensor],
        labels: Sequence[Tensor],
        extremes: Sequence[Tensor] | None = None,
        slots: int | None = None,
        ignore_regions: Sequence[Tensor] | None = None,
        max_regions: int | None = None,
    ) -> Targets:
        """Pad per-image tensors to M = `slots` and R = `max_regions`, by default the longest of each.

        `extremes` defaults to side midpoints.
        """
        slots = slots or max(1, *map(len, boxes))
        ignore_regions = ignore_regions or [row[:0] for row in boxes]

        def pad_rows(rows: Sequence[Tensor], dtype: torch.dtype, length: int = slots) -> Tensor:
            batch = rows[0].new_zeros(len(rows), length, *rows[0].shape[1:], dtype=dtype)
            for image_index, row in enumerate(rows):
                batch[image_index, : len(row)] = row
            return batch

        return cls(
            pad_rows(boxes, torch.float32),
            pad_rows(labels, torch.int64),
            pad_rows([torch.ones_like(row) for row in labels], torch.bool),
            pad_rows(extremes or [side_midpoints(row) for row in boxes], torch.float32),
            pad_rows(ignore_regions, torch.float32, max_regions or max(map(len, ignore_regions))),
        )

    def slice_boxes(self, start: int, stop: int) -> Targets:
        """Return the boxes from index `start` to `stop` of each image, with all ignore regions."""
        boxes, labels, valid, extremes = (tensor[:, start:stop] for tensor in self[:-1])
        return Targets(boxes, labels, valid, extremes, self.ignore_regions)

    def to(self, device: torch.device | str) -> Targets:
        return Targets(*(tensor.to(device) for tensor in self))


class Detections(NamedTuple):
    """Padded scored boxes. A score of 0 marks padding."""

    boxes: Tensor  # (B, K, 4)
    scores: Tensor  # (B, K)
    labels: Tensor  # (B, K) int64

    @classmethod
    def concatenate(cls, detections: Sequence[Detections]) -> Detections:
        return cls(*(torch.cat(tensors, dim=1) for tensors in zip(*detections, strict=True)))

    def select_top(self, count: int) -> Detections:
        """Return at most `count` detections per image, sorted by descending score."""
        scores, index = self.scores.topk(min(count, self.scores.shape[1]), dim=1)
        return Detections(pick(self.boxes, index), scores, pick(self.labels, index))


class View(NamedTuple):
    """A batch of images at one scale and flip of test-time augmentation (TTA)."""

    images: Tensor  # (B, 3, H, W) in [0, 1]; each image is at the top left
    sizes: Tensor  # (B, 2) height and width of each image without padding
    flipped: bool


class Term(NamedTuple):
    """An unweighted loss term. Both fields are sums over images, so a batch can be split into microbatches."""

    total: Tensor  # scalar
    divisor: Tensor  # scalar normalizer: a count of positives, sampled locations or images. It may be 0.

    def mean(self) -> Tensor:
        return self.total / self.divisor.clamp(min=1)


class Positives(NamedTuple):
    """A detector's positive samples, for visualization."""

    regions: Tensor  # (B, N, 4) or (N, 4): the anchor box or the cell's box
    owner: Tensor  # (B, N) index of the matched ground-truth box; negative if none
    heatmap: Tensor | None = None  # (B, h, w) target heatmap over the canvas, in [0, 1]


class Noise(NamedTuple):
    """Random numbers that depend only on each image's seed, not on the batch, worker or device."""

    seeds: Tensor  # (B,) int64, below 2**32

    def uniform(self, count: int, stream: int = 0) -> Tensor:
        """Return (B, count) in [0, 1). Use a different `stream` for each independent sample."""
        key = _hash_bits(self.seeds + stream * 0x9E3779B1)[:, None]
        bits = _hash_bits(_hash_bits(torch.arange(count, device=key.device) ^ key) + key)
        return (bits >> 8).float() / 2**24


def _hash_bits(bits: Tensor) -> Tensor:
    """Return a 32-bit hash of `bits`. The multiplier is small enough that int64 never overflows."""
    for _ in range(2):
        bits = bits & 0xFFFFFFFF
        bits = (bits ^ (bits >> 16)) * 0x45D9F3B
    bits = bits & 0xFFFFFFFF
    return bits ^ (bits >> 16)
