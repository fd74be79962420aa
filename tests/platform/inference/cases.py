"""A run with wide, tall, square and empty validation images, and its validation detections as a reference."""

import json
import shutil
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from detlab.environment import get_home_directory
from detlab.run_store.directory import COCO_RESULTS_FILE
from detlab_pipelines.synthetic import write_shapes
from tests.platform.runs import prepare_shards, train_locally

IMAGE_SIZES = {"wide": (200, 130), "tall": (110, 190), "square": (150, 150), "empty": (128, 96)}


class ValidatedRun(NamedTuple):
    name: str
    shards: str
    files: list[Path]
    detections: list[list[tuple]]  # for each file, (category id, score, x1, y1, x2, y2)


@cache
def create_validated_run(source):
    """Fine-tune the run named `source`, which is trained on the shapes dataset, for a few steps."""
    directory = write_shapes(get_home_directory() / "odd-sizes", train=16, val=len(IMAGE_SIZES), seed=1)
    annotation_file = directory / "annotations" / "instances_val.json"
    coco = json.loads(annotation_file.read_text())
    coco["annotations"] = [annotation for annotation in coco["annotations"] if annotation["image_id"] != 3]
    for image, (name, size) in zip(coco["images"], IMAGE_SIZES.items(), strict=True):
        file = Path(shutil.move(directory / "val" / image["file_name"], directory / "val" / f"{name}.jpg"))
        (Image.new("RGB", size, (50, 50, 50)) if name == "empty" else Image.open(file).resize(size)).save(file)
        image |= {"file_name": file.name, "width": size[0], "height": size[1]}
        for annotation in coco["annotations"]:
            if annotation["image_id"] == image["id"]:
                annotation["bbox"] = (annotation["bbox"] * np.tile(np.divide(size, (128, 96)), 2)).tolist()
                del annotation["segmentation"]
    annotation_file.write_text(json.dumps(coco))
    shards = prepare_shards(directory, get_home_directory() / "odd-shards")
    run = train_locally(shards, "odd-sizes", track=True, init=source, epochs=1, lr=1e-5)
    detections = group_by_image(json.loads((run / COCO_RESULTS_FILE).read_bytes()))
    files = [directory / "val" / f"{name}.jpg" for name in IMAGE_SIZES]
    return ValidatedRun(run.name, str(shards.folder), files, [detections[index] for index in range(len(files))])


def group_by_image(results):
    rows = defaultdict(list)
    for result in results:
        x, y, width, height = result["bbox"]
        rows[result["image_id"]].append((result["category_id"], result["score"], x, y, x + width, y + height))
    return rows


def make_detection_rows(category_ids, scores, boxes):
    return [(category_id, score, *box) for category_id, score, box in zip(category_ids, scores, boxes, strict=True)]


def assert_same_detections(actual, expected):
    """Assert that the rows match in any order, within 0.5 pixels and 0.001 in score."""
    assert len(actual) == len(expected)
    if expected:
        errors = np.abs(np.array(actual)[:, None] - np.array(expected))
        is_close = (errors <= (0, 0.001, 0.5, 0.5, 0.5, 0.5)).all(axis=-1)
        assert is_close.any(axis=0).all()
        assert is_close.any(axis=1).all()
