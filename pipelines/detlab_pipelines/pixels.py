"""Conversion of decoded samples, of any depth and number of bands, to 8-bit RGB or grayscale."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

_NARROW_SPAN_FRACTION = 1 / 16  # values that span no more of their range would map to at most 16 gray levels
_FILL_MARGIN_FRACTION = 1 / 6  # of the measured span; it keeps fill values distinct from the measured extremes
_MIN_MEASURED_LEVELS = 8  # fewer distinct values are a drawing or a mask, whose 0 is not a fill value
_MAX_TRANSLUCENT_FRACTION = 0.25  # of the visible pixels of a cutout: its edges and shadows


class ConvertedImage(NamedTuple):
    image: Image.Image  # RGB or L
    losses: tuple[str, ...] = ()  # what was dropped or merged, as predicates of the file
    is_recovered: bool = False  # the pixels differ from those in format-1 shards, which lost contrast or bands


def convert_image(image: Image.Image) -> ConvertedImage:
    """Convert the loaded `image`, of any mode."""
    if image.mode.startswith("I") or image.mode in ("F", "LA", "RGBA"):
        return convert_samples(np.asarray(image))
    if image.has_transparency_data:  # a transparent color or palette entry, or premultiplied alpha
        return ConvertedImage(_composite_on_white(image))
    return ConvertedImage(image if image.mode in ("RGB", "L") else image.convert("RGB"))


def convert_samples(samples: np.ndarray) -> ConvertedImage:
    """Convert (H, W) or (H, W, C) `samples`: gray or RGB, optionally followed by one channel that may be opacity."""
    samples = np.atleast_3d(samples)
    has_extra_channel = samples.shape[2] in (2, 4)
    color, is_recovered = _scale_to_uint8(samples[..., :-1] if has_extra_channel else samples)
    image = Image.fromarray(color[..., 0] if color.shape[2] == 1 else color)
    if not has_extra_channel:
        return ConvertedImage(image, (), is_recovered)
    alpha = _quantize(samples[..., -1], 0, _get_full_scale(samples))
    if not _is_opacity(alpha, color):
        return ConvertedImage(image, (f"has data other than opacity in channel {samples.shape[2]}, dropped",), True)
    return ConvertedImage(_composite_on_white(Image.fromarray(np.dstack([color, alpha]))), (), is_recovered)


def merge_bands(bands: Sequence[np.ndarray]) -> ConvertedImage:
    """Return two or more (H, W) `bands` as RGB. Each is scaled alone, since their units may differ."""
    thirds = np.array_split(np.arange(len(bands)), 3)
    groups = [third.tolist() for third in thirds] if len(bands) > 2 else [[0], [1], [0, 1]]
    scaled_bands = [_scale_to_uint8(band)[0] for band in bands]
    channels = [np.mean([scaled_bands[index] for index in group], axis=0, dtype=np.float32).round() for group in groups]
    ranges = ", ".join(
        f"{group[0] + 1} to {group[-1] + 1}" if len(group) > 1 else str(group[0] + 1) for group in groups
    )
    losses = (f"has {len(bands):,} bands, averaged into three channels: bands {ranges}",) if len(bands) > 3 else ()
    return ConvertedImage(Image.fromarray(np.dstack(channels).astype(np.uint8)), losses, True)


def _is_opacity(alpha: np.ndarray, color: np.ndarray) -> bool:
    """Return whether `alpha` cuts shapes out of `color`, or draws them in one color. Depth or infrared does neither."""
    visible_count = np.count_nonzero(alpha)
    translucent_count = visible_count - np.count_nonzero(alpha == 255)
    if visible_count and translucent_count <= _MAX_TRANSLUCENT_FRACTION * visible_count:
        return True
    return bool((color == color[0, 0]).all())


def _composite_on_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _get_full_scale(samples: np.ndarray) -> int:
    if samples.dtype.kind in "fb":
        return 1
    return 255 if samples.dtype == np.uint8 else 65535


def _scale_to_uint8(samples: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return `samples` as uint8, and `ConvertedImage.is_recovered`. All channels share one range, to keep the hue."""
    if samples.dtype == np.uint8:
        return samples, False
    with np.errstate(over="ignore"):  # a float64 fill value becomes infinite
        values = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high, full_scale = float(values.min()), float(values.max()), _get_full_scale(samples)
    # Thermal and 12-bit cameras use a small fraction of the range, which would map to one gray level.
    is_stretched = low < high and (low < 0 or high > full_scale or high - low <= full_scale * _NARROW_SPAN_FRACTION)
    if not is_stretched:
        low, high = 0, full_scale
    if measured_range := _find_measured_range(values, high - low):
        return _quantize(values, *measured_range), True
    return _quantize(values, low, high), is_stretched and samples.shape[2:] == (3,)


def _find_measured_range(values: np.ndarray, span: float) -> tuple[float, float] | None:
    """Return the range without fill values (no data, dead or saturated pixels), if they take up most of `span`."""
    is_fill = (values == 0) | (values == 65535) | (values == -9999) | (values <= -32767) | (values >= 1e30)
    if not is_fill.any() or is_fill.all():
        return None
    measured = values[~is_fill]
    low, high = float(measured.min()), float(measured.max())
    if high - low > span * _NARROW_SPAN_FRACTION or len(np.unique(measured)) < _MIN_MEASURED_LEVELS:
        return None
    margin = (high - low) * _FILL_MARGIN_FRACTION
    return max(low - margin, float(values.min())), min(high + margin, float(values.max()))


def _quantize(values: np.ndarray, low: float, high: float) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    return ((np.nan_to_num(values).clip(low, high) - low) * (255 / (high - low))).round().astype(np.uint8)
