"""Measure what unusual data costs: one very dense image, millions of images, and very large photos.

    python benchmarks/stress.py [dense] [sampler] [photos]

The data is generated. `photos` runs `detlab train` on Ray, and the others run in this process.
"""

import argparse
import io
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from command import measure_training
from PIL import Image

from detlab.config.resolver import resolve_config
from detlab.data import open_dataset
from detlab.distributed import DistributedContext
from detlab.models.dataset_stats import DatasetStats
from detlab.models.hardware import get_default_device
from detlab.models.spec import ModelSpec
from detlab.run_store.events import ProgressEvent
from detlab.run_store.info import build_run_info
from detlab.run_store.storage import get_run_directory, get_storage_root
from detlab.training.worker import TrainJob, run_training
from detlab_pipelines.shards.manifest import ROWS_PER_GROUP
from detlab_pipelines.stream.rows import read_locally
from detlab_pipelines.stream.sampler import BatchSampler, RankInfo
from detlab_pipelines.synthetic import HEIGHT, WIDTH, write_shapes

DENSE_BOXES = 3000
DENSE_SETTINGS = {"backbone": "resnet18", "image_size": WIDTH, "batch_size": 8, "epochs": 1}
PHOTO_SETTINGS = ("backbone=test_resnet", "pretrained=false", "image_size=64", "epochs=1")
PHOTO_COUNTS = {"train": 96, "val": 16}
PHOTO_NOISE = 12  # gray levels, which makes a 48-megapixel JPEG about as large as a camera's


def add_dense_boxes(annotation_file: Path) -> None:
    content, rng = json.loads(annotation_file.read_text()), np.random.default_rng(0)
    for x, y in (rng.random((DENSE_BOXES, 2)) * (WIDTH - 6, HEIGHT - 6)).tolist():
        annotation_id = len(content["annotations"]) + 1
        content["annotations"].append({"id": annotation_id, "image_id": 0, "category_id": 1, "bbox": [x, y, 6, 6]})
    annotation_file.write_text(json.dumps(content))


def time_epoch(detector: str, data: Path) -> tuple[float, float]:
    """Return the seconds of one epoch's steps, and of its validation."""
    root, config = get_storage_root(None), resolve_config(detector, settings=DENSE_SETTINGS)
    stats = DatasetStats.from_dataset(open_dataset(data, root))
    run = get_run_directory(root, name := f"{detector}-{data.name}")
    run.create(build_run_info(name, config, stats.dataset))
    job = TrainJob(ModelSpec.from_dataset(config, stats), stats, run)
    start, *events, validation, _ = run_training(job, DistributedContext(get_default_device()), read_locally)
    last_step = [event for event in events if isinstance(event, ProgressEvent)][-1]
    return last_step.time - start.time, validation.time - last_step.time


def measure_dense_image(directory: Path) -> None:
    plain, dense = write_shapes(directory / "plain"), write_shapes(directory / "dense")
    add_dense_boxes(dense / "annotations/instances_train.json")
    for detector in ("fcos", "faster-rcnn"):
        (steps, validation), (dense_steps, dense_validation) = time_epoch(detector, plain), time_epoch(detector, dense)
        print(
            f"{detector}, without and with one image of {DENSE_BOXES:,} boxes: steps {steps:.1f} s and "
            f"{dense_steps:.1f} s, validation {validation:.1f} s and {dense_validation:.1f} s"
        )


def measure_sampler(_directory: Path) -> None:
    for num_images, num_epochs in ((5000, 400), (2_000_000, 1)):
        sampler = BatchSampler(
            row_group_starts=np.arange(0, num_images, ROWS_PER_GROUP),
            canvas_indices=(np.arange(num_images) % 256 >= 192).astype(np.int64),
            batch_size=16,
            num_epochs=num_epochs,
            seed=0,
            num_val_images=0,
        )
        start = time.perf_counter()
        for window in filter(None, sampler.iter_schedule(0, RankInfo())):
            sampler.get_batches(*window)
        print(
            f"sampler, {num_images:,} images: {(time.perf_counter() - start) / sampler.num_steps * 1e6:.1f} us a step"
        )


def write_photos(directory: Path, width: int, height: int) -> Path:
    """Write a YOLO dataset of one noisy photo. A trailer after the JPEG's end makes the files differ."""
    noise = np.random.default_rng(0).integers(128 - PHOTO_NOISE, 128 + PHOTO_NOISE, (height, width, 3), np.uint8)
    Image.fromarray(noise).save(content := io.BytesIO(), "JPEG", quality=90)
    for split, count in PHOTO_COUNTS.items():
        for kind in ("images", "labels"):
            (directory / kind / split).mkdir(parents=True)
        for name in (f"{split}-{index}" for index in range(count)):
            (directory / "images" / split / f"{name}.jpg").write_bytes(content.getvalue() + name.encode())
            (directory / "labels" / split / f"{name}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    (directory / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [object]\n")
    return directory


def measure_photos(directory: Path) -> None:
    for width, height in ((800, 600), (8000, 6000)):
        data = write_photos(directory / f"photos-{width}", width, height)
        megabytes = open_dataset(data, get_storage_root(None)).estimate_image_bytes("train") / 1e6
        result = measure_training(["fcos", "--data", str(data), *PHOTO_SETTINGS], sampling_fraction=0.3)
        print(
            f"{width}x{height} photos of {megabytes:.1f} MB: {result['peak_gib']:.2f} GiB, "
            f"{result['images_per_second']:.1f} images/s"
        )


MEASUREMENTS = {"dense": measure_dense_image, "sampler": measure_sampler, "photos": measure_photos}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", choices=list(MEASUREMENTS), help="default: all")
    names = parser.parse_args().names or MEASUREMENTS
    with tempfile.TemporaryDirectory() as directory:
        os.environ["DETLAB_HOME"] = f"{directory}/home"
        for name in names:
            MEASUREMENTS[name](Path(directory))


if __name__ == "__main__":
    main()
