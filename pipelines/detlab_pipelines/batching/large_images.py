"""Decoding of photos that are much larger than the network's input, in bounded memory."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import simplejpeg
import torch
from torch import Tensor

from detlab_pipelines.batching.decoding import FallbackCallback, decode_images
from detlab_pipelines.batching.exif import JPEG_START
from detlab_pipelines.batching.transforms import resize_image

MIN_LARGE_PIXELS = 2**21
OVERSAMPLING = 2  # a reduced image keeps this multiple of the resolution in use, so that the last resize antialiases


def decode_for_scales(
    encoded: Sequence[bytes], sizes: np.ndarray, scales: np.ndarray, device: torch.device, on_fallback: FallbackCallback
) -> list[Tensor]:
    """Return `decode_images` of images of original `sizes` (N, 2), which will be resized by at most `scales` (N, 2).

    Large images are reduced one at a time, so that only one is in memory at full size.
    """
    reduced_sizes = np.ceil(sizes * scales * OVERSAMPLING).astype(int)
    is_large = (sizes.prod(axis=1) > MIN_LARGE_PIXELS) & (2 * reduced_sizes <= sizes).all(axis=1)
    others = iter(decode_images(list(compress(encoded, ~is_large)), device, on_fallback))
    return [
        _decode_reduced(content, size, device, on_fallback) if large else next(others)
        for content, size, large in zip(encoded, reduced_sizes.tolist(), is_large, strict=True)
    ]


def _decode_reduced(content: bytes, size: list[int], device: torch.device, on_fallback: FallbackCallback) -> Tensor:
    """Return an image of between once and twice `size` (height, width), unless it is stored smaller."""
    if device.type == "cpu" and content.startswith(JPEG_START):  # libjpeg scales within its inverse DCT
        pixels = simplejpeg.decode_jpeg(content, min_height=size[0], min_width=size[1], min_factor=2, strict=False)
        image = torch.from_numpy(pixels).permute(2, 0, 1)
    else:
        (image,) = decode_images([content], device, on_fallback)
    return resize_image(image, size) if image.shape[1] >= 2 * size[0] else image
