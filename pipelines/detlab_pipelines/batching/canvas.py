"""Canvas sizes, and the scales at which images are resized onto them."""

import math
from typing import Literal

import numpy as np
from pydantic import BaseModel

Size = tuple[int, int]  # height, width
COVERAGE_QUANTILE = 0.9  # fraction of images that fit their training canvas; the rest are cropped to it
SECOND_CANVAS_MIN_SAVING = 0.15  # fraction of pixels saved that justifies a second compilation
SECOND_CANVAS_MIN_IMAGES = 128


class CanvasSpec(BaseModel, frozen=True):
    resize: Literal["letterbox", "warp"]
    multiple: int
    canvases: tuple[Size, ...]  # for training: one, or one landscape and one portrait
    longer_side: int | None = None  # of a resized image; None fits the image to its canvas

    @classmethod
    def from_sizes(
        cls,
        sizes: np.ndarray,
        image_size: int | Size,
        resize: Literal["letterbox", "warp"],
        multiple: int,
        fixed_size: bool,
    ) -> CanvasSpec:
        """Return the spec that minimizes padding for images of `sizes` (N, 2)."""
        max_size = round_up_size((image_size, image_size) if isinstance(image_size, int) else image_size, multiple)
        if fixed_size or resize == "warp":
            return cls(resize=resize, multiple=multiple, canvases=(max_size,))
        if isinstance(image_size, int):
            canvases = _compute_covering_canvases(sizes, max_size[0], multiple)
            return cls(resize=resize, multiple=multiple, canvases=canvases, longer_side=max_size[0])
        short_side, long_side = sorted(max_size)
        canvases = (
            ((short_side, long_side), (long_side, short_side))
            if short_side != long_side and _has_both_orientations(sizes)
            else (max_size,)
        )
        return cls(resize=resize, multiple=multiple, canvases=canvases)

    def get_canvas_indices(self, sizes: np.ndarray) -> np.ndarray:
        """Return the index into `canvases` for each of `sizes` (..., 2)."""
        return (_is_portrait(sizes) & (len(self.canvases) == 2)).astype(np.int64)

    def compute_scales(self, sizes: np.ndarray, max_sizes: np.ndarray | Size | None = None) -> np.ndarray:
        """Return (..., 2) height and width scales that fit `sizes` in `max_sizes`.

        By default they are the scales of both training and evaluation.
        """
        if max_sizes is None and self.longer_side:
            max_sizes = self.longer_side, self.longer_side
        elif max_sizes is None:
            max_sizes = np.array(self.canvases)[self.get_canvas_indices(sizes)]
        factors = np.asarray(max_sizes) / sizes
        return factors if self.resize == "warp" else factors.min(axis=-1, keepdims=True).repeat(2, axis=-1)

    def compute_eval_sizes(self, size: np.ndarray, scale: float = 1.0) -> tuple[Size, Size]:
        """Return the resized size and the canvas size for evaluating an image of `size`, independent of its batch."""
        side = self.longer_side
        scaled = np.rint(size * self.compute_scales(size))
        candidates = [self.canvases[self.get_canvas_indices(size)]]
        if side:
            candidates += [candidates[0][::-1], (side, side)]
        canvas = next(candidate for candidate in candidates if (scaled <= candidate).all())
        height, width = np.rint(scaled * scale).clip(min=1).astype(int).tolist()
        return (height, width), round_up_size(np.rint(np.array(canvas) * scale), self.multiple)


def _is_portrait(sizes: np.ndarray) -> np.ndarray:
    return sizes[..., 0] > sizes[..., 1]


def _has_both_orientations(sizes: np.ndarray) -> bool:
    num_portrait = int(_is_portrait(sizes).sum())
    return min(num_portrait, len(sizes) - num_portrait) >= SECOND_CANVAS_MIN_IMAGES


def _compute_covering_canvases(sizes: np.ndarray, longer_side: int, multiple: int) -> tuple[Size, ...]:
    def compute_canvas(image_sizes: np.ndarray) -> Size:
        scaled = np.rint(image_sizes * longer_side / image_sizes.max(axis=1, keepdims=True))
        return round_up_size(np.quantile(scaled, COVERAGE_QUANTILE, axis=0, method="higher"), multiple)

    single = compute_canvas(sizes)
    if not _has_both_orientations(sizes):
        return (single,)
    is_portrait = _is_portrait(sizes)
    pair = compute_canvas(sizes[~is_portrait]), compute_canvas(sizes[is_portrait])
    mean_pixels = np.where(is_portrait, math.prod(pair[1]), math.prod(pair[0])).mean()
    return pair if mean_pixels <= (1 - SECOND_CANVAS_MIN_SAVING) * math.prod(single) else (single,)


def round_up_size(size: np.ndarray | Size, multiple: int) -> Size:
    height, width = (max(1, math.ceil(side / multiple)) * multiple for side in size)
    return height, width
