"""Image decoding on the CPU or GPU."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import cache

import torch
from PIL import Image
from torch import Tensor
from torchcodec.decoders import decode_image, decode_jpeg

from detlab_pipelines.batching.exif import JPEG_START, strip_exif

FallbackCallback = Callable[[str], None]


def decode_images(
    encoded: Sequence[bytes], device: torch.device, on_fallback: FallbackCallback = warnings.warn
) -> list[Tensor]:
    """Decode results of `standardize_image` to (3, H, W) uint8 tensors, valid on the current stream.

    On a GPU, a JPEG that nvJPEG rejects is decoded on the CPU, and `on_fallback` is called with the cause.
    """
    buffers = [_to_tensor(strip_exif(content)) for content in encoded]
    jpeg_buffers = {index: buffers[index] for index, content in enumerate(encoded) if content.startswith(JPEG_START)}
    gpu_images = decode_with_nvjpeg(jpeg_buffers, device, on_fallback) if device.type == "cuda" and jpeg_buffers else {}
    return [
        gpu_images[index] if index in gpu_images else decode_image(buffer, mode="RGB").to(device)
        for index, buffer in enumerate(buffers)
    ]


def decode_with_nvjpeg(
    buffers: dict[int, Tensor], device: torch.device, on_fallback: FallbackCallback
) -> dict[int, Tensor]:
    """Return the decoded images that nvJPEG accepts, under their keys in `buffers`.

    nvJPEG's hardware engine ignores stream order. TorchCodec synchronizes the current stream before and after it runs.
    """
    try:
        return dict(zip(buffers, decode_jpeg(list(buffers.values()), mode="RGB", device=device), strict=True))
    except RuntimeError:
        if cause := probe_nvjpeg(device):
            on_fallback(f"nvJPEG is unavailable, so all JPEGs are decoded on the CPU, which is slower: {cause}")
            return {}
    # The error does not identify the file. Bisection would fail more often, and each failure destroys the decoder.
    images = {}
    for index, buffer in buffers.items():
        try:
            (images[index],) = decode_jpeg([buffer], mode="RGB", device=device)
        except RuntimeError as error:
            on_fallback(f"JPEGs that nvJPEG rejects are decoded on the CPU, which is slower: {_format_error(error)}")
    return images


@cache
def probe_nvjpeg(device: torch.device) -> str | None:
    """Return the error from decoding a baseline JPEG on `device`, or None if nvJPEG works."""
    content = io.BytesIO()
    Image.new("RGB", (64, 64)).save(content, "JPEG")
    try:
        decode_jpeg([_to_tensor(content.getvalue())], mode="RGB", device=device)
    except RuntimeError as error:
        return _format_error(error)
    return None


def _to_tensor(content: bytes) -> Tensor:
    """Wrap `content`. Given bytes, TorchCodec would change the process's warning filters, which is not thread-safe."""
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _format_error(error: RuntimeError) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
