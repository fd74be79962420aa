"""Drawing of boxes and captions on images."""

import colorsys
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

_GOLDEN_RATIO = 0.618034  # as a hue step, it gives consecutive labels distinct colors


def draw_boxes(
    image: Image.Image, boxes_xyxy: ArrayLike, labels: ArrayLike, captions: Sequence[str] | None = None
) -> Image.Image:
    """Return an RGB copy of `image` with `boxes_xyxy` (N, 4) outlined in the colors of `labels`, below `captions`."""
    annotated = image.convert("RGB")
    draw = ImageDraw.Draw(annotated)
    line_width = max(1, round(max(annotated.size) / 250))
    font = ImageFont.load_default(max(10, round(max(annotated.size) / 45)))
    boxes = np.asarray(boxes_xyxy, dtype=float).reshape(-1, 4).clip(0, np.tile(annotated.size, 2) - 1).tolist()
    colors = [get_label_color(label) for label in np.asarray(labels).tolist()]
    for (x1, y1, x2, y2), color in zip(boxes, colors, strict=True):
        draw.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=color, width=line_width)
    for (x, y, _, _), color, caption in zip(boxes, colors, captions or (), strict=False):
        _, _, width, height = draw.textbbox((2, 0), caption, font=font)
        x, y = max(0, min(x, annotated.width - width - 2)), max(0, y - height - 1)
        draw.rectangle((x, y, x + width + 1, y + height + 1), fill=color)
        draw.text((x + 2, y), caption, fill="black", font=font)
    return annotated


def get_label_color(label: int) -> tuple[int, int, int]:
    red, green, blue = (
        round(255 * channel) for channel in colorsys.hsv_to_rgb((0.3 + label * _GOLDEN_RATIO) % 1, 0.65, 1)
    )
    return red, green, blue
