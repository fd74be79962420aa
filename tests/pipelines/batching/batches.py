"""Generated shard rows, and batches of them."""

import json

import numpy as np
import pyarrow as pa
import torch
from PIL import Image, ImageDraw

from detlab_pipelines.batching.augment import AugmentConfig
from detlab_pipelines.batching.canvas import CanvasSpec
from detlab_pipelines.batching.instances import TargetCapacity
from detlab_pipelines.batching.train_batcher import TrainBatcher
from detlab_pipelines.shards.manifest import SHARD_SCHEMA
from detlab_pipelines.stream.rows import TrainRows
from detlab_pipelines.stream.sampler import BatchSampler
from tests.pipelines.datasets import encode_image

CPU = torch.device("cpu")
LETTERBOX = CanvasSpec(resize="letterbox", multiple=32, canvases=((160, 192),), longer_side=192)


def build_row(index, boxes, size=(120, 200), downscale=1, extremes=None, crowd=False, color="red", label=1):
    """Return a row of `color` boxes on black. The stored image is `downscale` times smaller than the original."""
    image = Image.new("RGB", size[::-1])
    for x1, y1, x2, y2 in boxes:
        ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), color)
    per_box = {"labels": label, "crowd": crowd, "difficult": False, "area": 1.0, "extremes": extremes or [np.nan] * 8}
    return {key: [value] * len(boxes) for key, value in per_box.items()} | {
        "index": index,
        "image_id": json.dumps(index),
        "file": f"{index}.png",
        "height": size[0] * downscale,
        "width": size[1] * downscale,
        "boxes": (np.array(boxes, float) * downscale).tolist(),
        "image": encode_image(image, "PNG"),
    }


def build_table(rows):
    return pa.Table.from_pylist(rows, SHARD_SCHEMA.append(pa.field("index", pa.int64())))


def build_batch(
    rows, canvas_spec=LETTERBOX, epoch=0, patches=None, device=CPU, box_counts=(), ignore_crowd=True, **augment
):
    batcher = TrainBatcher(
        canvas_spec=canvas_spec,
        augment=AugmentConfig(**augment),
        num_classes=4,
        seed=0,
        device=device,
        patches=patches,
        ignore_crowd=ignore_crowd,
        capacity=TargetCapacity(box_counts),
    )
    sampler = BatchSampler(
        row_group_starts=np.zeros(1, int),
        canvas_indices=np.zeros(len(rows), int),
        batch_size=len(rows),
        num_epochs=epoch + 1,
        seed=0,
        num_val_images=1,
        num_mixed_epochs=epoch + 1,
    )
    groups = {column: sampler.get_mixing_group(column, epoch) for column in range(len(rows))}
    return batcher(TrainRows(epoch, build_table(rows), [row["index"] for row in rows], groups))


def measure_red_box(image):
    """Return the red region's box with subpixel precision, from its row and column intensity profiles."""
    red = (image[0] - image[1]).clamp(min=0).double()
    centers, sides = [], []
    for profile in (red.amax(dim=0), red.amax(dim=1)):
        centers.append((profile * (torch.arange(len(profile)) + 0.5)).sum() / profile.sum())
        sides.append(profile.sum())
    center, side = torch.stack(centers), torch.stack(sides)
    return torch.cat([center - side / 2, center + side / 2]).float()
