"""Drawing a training batch as the network receives it."""

import io
from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from detlab.inference.visualization import tile_images
from detlab_detectors.tensors import Targets
from detlab_pipelines.batching.train_batcher import TrainBatch
from detlab_pipelines.drawing import draw_boxes
from detlab_pipelines.ground_truth import Category

MAX_IMAGES, NUM_COLUMNS, TILE_SIZE = 16, 4, 400
MAX_CAPTIONED_BOXES = 30  # more captions would hide the image
IGNORE_REGION_COLOR = (255, 255, 255, 90)


def copy_drawn_images(batch: TrainBatch) -> tuple[Tensor, Targets]:
    """Return the first `MAX_IMAGES` of `batch` as (B, H, W, 3) uint8, and their targets, on the CPU."""
    pixels = (batch.images[:MAX_IMAGES] * 255).round_().to(torch.uint8).permute(0, 2, 3, 1).cpu()
    return pixels, Targets(*(tensor[:MAX_IMAGES] for tensor in batch.targets)).to("cpu")


def render_batch_jpeg(pixels: Tensor, targets: Targets, categories: Sequence[Category]) -> bytes:
    """Return a grid of the images from `copy_drawn_images`, with their boxes, and with ignore regions shaded."""
    tiles = []
    for index, is_valid in enumerate(targets.valid):
        tile = ImageOps.contain(Image.fromarray(pixels[index].numpy()), (TILE_SIZE, TILE_SIZE))
        scale, regions = tile.width / pixels.shape[2], targets.ignore_regions[index]
        for region in (regions[regions.any(dim=1)] * scale).tolist():
            ImageDraw.Draw(tile, "RGBA").rectangle(region, fill=IGNORE_REGION_COLOR)
        labels = targets.labels[index, is_valid].tolist()
        captions = [categories[label].name for label in labels] if len(labels) <= MAX_CAPTIONED_BOXES else None
        tiles.append(draw_boxes(tile, (targets.boxes[index, is_valid] * scale).numpy(), labels, captions))
    content = io.BytesIO()
    tile_images(tiles, NUM_COLUMNS).save(content, "JPEG", quality=88)
    return content.getvalue()
