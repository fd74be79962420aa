"""Winograd F(4x4, 3x3) convolution (Lavin and Gray, 2016) for float32 on CPUs, with a quarter of the multiplications.

PyTorch's direct convolution already runs near the CPU's peak FLOPS. Here each 4x4 output tile is computed from a 6x6
input tile, through 36 matrix products over the channels.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

OUTPUT_TILE, INPUT_TILE = 4, 6
# Below these sizes, transforming the tiles and filters costs more than the saved multiplications.
MIN_CHANNELS, MIN_TILES, CHANNELS_PER_TILE = 128, 48, 4
TILE_CHUNK_SIZE = 320  # keeps a chunk's tiles in the CPU cache


def _build_2d_transform(rows: list[list[float]]) -> Tensor:
    """Return the matrix that applies the 1D transform `rows` to both axes of a flattened tile."""
    return torch.kron(torch.tensor(rows), torch.tensor(rows)).float()


INPUT_TRANSFORM = _build_2d_transform(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
FILTER_TRANSFORM = (
    _build_2d_transform([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24**2
)
OUTPUT_TRANSFORM = _build_2d_transform(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)
FLIPPED_FILTER_TRANSFORM = FILTER_TRANSFORM.flip(1)
BIAS_PRODUCT = INPUT_TILE + 1  # the product that `OUTPUT_TRANSFORM` adds to every output with a weight of 1


class WinogradConvolutions(TorchFunctionMode):
    """Dispatches `conv2d` to the Winograd implementation wherever that is supported and faster."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.conv2d and args[3:] == ((1, 1), (1, 1), (1, 1), 1) and _should_use_winograd(*args[:2]):
            return _WinogradConv2d.apply(*args[:3])
        return function(*args, **(kwargs or {}))


def _should_use_winograd(inputs: Tensor, weight: Tensor) -> bool:
    return (
        (inputs.ndim, inputs.dtype, weight.shape[2:]) == (4, torch.float32, (3, 3))
        and min(weight.shape[:2]) >= MIN_CHANNELS
        and len(inputs) * _count_tiles_per_image(inputs) >= max(MIN_TILES, min(weight.shape[:2]) // CHANNELS_PER_TILE)
    )


class _WinogradConv2d(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        outputs, filters = _allocate_like(inputs, len(weight)), _transform_filters(weight, FILTER_TRANSFORM)
        for chunk, output_chunk in zip(_split_chunks(inputs), _split_chunks(outputs), strict=True):
            _write_output_tiles(_transform_tiles(chunk, INPUT_TILE, INPUT_TRANSFORM) @ filters.mT, output_chunk, bias)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Compute `grad_inputs` as a convolution with the flipped filters, and reuse its tiles for `grad_weight`."""
        inputs, weight = ctx.saved_tensors
        filters = _transform_filters(weight, FLIPPED_FILTER_TRANSFORM)
        grad_inputs, grad_filters = _allocate_like(inputs, inputs.shape[1]), filters.new_empty(filters.shape)
        chunks = zip(_split_chunks(grad_outputs), _split_chunks(inputs), _split_chunks(grad_inputs), strict=True)
        for index, (grad_output_chunk, chunk, grad_input_chunk) in enumerate(chunks):
            tiles = _transform_tiles(grad_output_chunk, INPUT_TILE, INPUT_TRANSFORM)
            _write_output_tiles(tiles @ filters, grad_input_chunk)
            grad_filters.baddbmm_(
                tiles.mT, _transform_tiles(chunk, OUTPUT_TILE, OUTPUT_TRANSFORM.T), beta=min(index, 1)
            )
        grad_taps = FLIPPED_FILTER_TRANSFORM.T.expand(len(weight), -1, -1) @ grad_filters.transpose(0, 1)
        grad_weight = grad_taps.unflatten(1, (3, 3)).permute(0, 3, 1, 2)
        return grad_inputs, grad_weight, grad_outputs.sum(dim=(0, 2, 3)) if ctx.needs_input_grad[2] else None


def _count_tiles_per_image(inputs: Tensor) -> int:
    return -(-inputs.shape[2] // OUTPUT_TILE) * -(-inputs.shape[3] // OUTPUT_TILE)


def _split_chunks(inputs: Tensor) -> tuple[Tensor, ...]:
    """Split `inputs` (B, C, H, W) along the batch into (b, H, W, C) views of about `TILE_CHUNK_SIZE` tiles."""
    return inputs.permute(0, 2, 3, 1).split(max(1, TILE_CHUNK_SIZE // _count_tiles_per_image(inputs)))


def _allocate_like(inputs: Tensor, channels: int) -> Tensor:
    return torch.empty(len(inputs), channels, *inputs.shape[2:], memory_format=torch.channels_last)


def _transform_filters(weight: Tensor, transform: Tensor) -> Tensor:
    """Return the transformed filters, (36, out_channels, in_channels)."""
    taps = weight.permute(0, 2, 3, 1).flatten(1, 2)  # a view of a channels-last weight
    return (transform.expand(len(weight), -1, -1) @ taps).transpose(0, 1)


def _transform_tiles(chunk: Tensor, tile_size: int, transform: Tensor) -> Tensor:
    """Apply `transform` to the `tile_size` square centered on each output tile. Return (36, num_tiles, C)."""
    *shape, channels = chunk.shape
    pixel_indices, padding_indices = _get_tile_indices(*shape, tile_size)
    tiles = chunk.reshape(-1, channels).index_select(0, pixel_indices).index_fill_(0, padding_indices, 0)
    return (transform @ tiles.view(tile_size**2, -1)).view(INPUT_TILE**2, -1, channels)


@lru_cache(maxsize=256)
def _get_tile_indices(batch_size: int, height: int, width: int, tile_size: int) -> tuple[Tensor, Tensor]:
    """Return the pixel at each (tile row, tile column, tile), flattened, and the positions that are padding."""
    pixels, padding = torch.arange(batch_size * height * width).view(-1, height, width), (tile_size - OUTPUT_TILE) // 2
    pads = padding, padding + -width % OUTPUT_TILE, padding, padding + -height % OUTPUT_TILE
    tiles = F.pad(pixels, pads, value=-1).unfold(1, tile_size, OUTPUT_TILE).unfold(2, tile_size, OUTPUT_TILE)
    indices = tiles.permute(3, 4, 0, 1, 2).flatten()
    return indices.clamp(min=0), (indices < 0).nonzero().flatten()


def _write_output_tiles(products: Tensor, chunk: Tensor, bias: Tensor | None = None) -> None:
    """Apply the output transform to `products` (36, num_tiles, C), and write the result to `chunk` (b, H, W, C)."""
    *shape, channels = chunk.shape
    if bias is not None:
        products[BIAS_PRODUCT] += bias
    output_tiles = (OUTPUT_TRANSFORM @ products.flatten(1)).view(-1, channels)
    torch.index_select(output_tiles, 0, _get_output_indices(*shape), out=chunk.view(-1, channels))


@lru_cache(maxsize=256)
def _get_output_indices(batch_size: int, height: int, width: int) -> Tensor:
    """Return each pixel's position in the flattened (tile row, tile column, tile)."""
    shape = OUTPUT_TILE, OUTPUT_TILE, batch_size, -(-height // OUTPUT_TILE), -(-width // OUTPUT_TILE)
    positions = torch.arange(math.prod(shape)).view(shape).permute(2, 3, 0, 4, 1)
    return positions.flatten(3, 4).flatten(1, 2)[:, :height, :width].flatten()
