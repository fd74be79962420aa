"""Evaluation batches, with one view for each test-time scale and flip."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from detlab_detectors.tensors import View
from detlab_pipelines.batching.canvas import CanvasSpec, Size
from detlab_pipelines.batching.decoding import FallbackCallback
from detlab_pipelines.batching.large_images import decode_for_scales
from detlab_pipelines.batching.transforms import ResizeTransform
from detlab_pipelines.ground_truth import get_image_sizes


class EvalBatch(NamedTuple):
    indices: list[int]
    original_sizes: Tensor  # (B, 2)
    views: list[View]


@dataclass(frozen=True, kw_only=True)
class EvalBatcher:
    canvas_spec: CanvasSpec
    batch_size: int
    device: torch.device
    scales: Sequence[float] = (1.0,)
    flip: bool = False
    on_fallback: FallbackCallback = warnings.warn

    def __call__(self, table: pa.Table) -> Iterator[EvalBatch]:
        """Yield batches of images that share a canvas. `table` needs `index`, `image`, `height` and `width`."""
        sizes = get_image_sizes(table)
        by_canvas: dict[Size, list[int]] = defaultdict(list)
        for row, size in enumerate(sizes):
            by_canvas[self.canvas_spec.compute_eval_sizes(size)[1]].append(row)
        for rows in by_canvas.values():
            for start in range(0, len(rows), self.batch_size):
                batch_rows = rows[start : start + self.batch_size]
                yield self._build_batch(table.take(batch_rows), sizes[batch_rows])

    def _build_batch(self, table: pa.Table, sizes: np.ndarray) -> EvalBatch:
        max_scales = self.canvas_spec.compute_scales(sizes) * max(self.scales)
        images = decode_for_scales(table["image"].to_pylist(), sizes, max_scales, self.device, self.on_fallback)
        flips = (False, True) if self.flip else (False,)
        views = [self._build_view(images, sizes, scale, flip) for scale in self.scales for flip in flips]
        return EvalBatch(table["index"].to_pylist(), torch.tensor(sizes, device=self.device), views)

    def _build_view(self, images: list[Tensor], sizes: np.ndarray, scale: float, flip: bool) -> View:
        resized_sizes, canvases = zip(
            *(self.canvas_spec.compute_eval_sizes(size, scale) for size in sizes), strict=True
        )
        source = np.array([[(0, 0), (image.shape[2], image.shape[1])] for image in images])
        target = np.array([[(0, 0), (width, height)] for height, width in resized_sizes])
        resize = ResizeTransform(source, target, target, np.tile((flip, False), (len(images), 1)))
        pixels = resize.warp_images(images, canvases[0], range(len(images)))
        return View((pixels / 255).permute(0, 3, 1, 2), torch.tensor(resized_sizes, device=self.device), flip)
