"""Time parsing, shard preparation and cache lookup on large generated datasets.

python benchmarks/data.py [annotations] [prepare] [cache] [--scale 0.1]
"""

import argparse
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from detlab_pipelines.checks.splits import read_splits
from detlab_pipelines.findings import Findings
from detlab_pipelines.formats.discovery import assign_splits
from detlab_pipelines.formats.listing import list_source_files
from detlab_pipelines.preparation.cache import open_or_prepare
from detlab_pipelines.source import Source
from detlab_pipelines.storage import StoragePath
from detlab_pipelines.threads import count_usable_cpus

COCO_IMAGES, COCO_POLYGONS = 118_000, 860_000
PREPARED_IMAGES = 20_000
VOC_IMAGES = 9_963
HEIGHT, WIDTH = 480, 640


def time_annotations(directory: Path, scale: float) -> None:
    """Time a file like COCO's train2017, through parsing, extreme points and box checks."""
    file = directory / "instances_train.json"
    write_coco(file, round(COCO_IMAGES * scale), round(COCO_POLYGONS * scale))
    boxes, seconds, cpu_seconds, peak = run_in_process(read_annotations, file)
    size = file.stat().st_size / 1e6
    print(f"{boxes:,} polygons, {size:.0f} MB: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), peak {peak:.2f} GB")


def read_annotations(file: Path) -> tuple[int, float, float, float]:
    start, cpu_start = time.perf_counter(), time.process_time()
    source, findings = Source.from_data(file), Findings()
    _, assignments = assign_splits(source, list_source_files(source), findings)
    _, splits = read_splits(source, assignments, findings, decode=False, with_extremes=True)
    boxes = int(np.isfinite(splits["train"].ground_truth.extremes).all(axis=(1, 2)).sum())
    return boxes, time.perf_counter() - start, time.process_time() - cpu_start, get_peak_gigabytes()


def time_preparation(directory: Path, scale: float) -> None:
    """Time preparation against plain decoding on the same cores, at two dataset sizes a factor of ten apart."""
    times = []
    for count in (round(PREPARED_IMAGES * scale / 10), round(PREPARED_IMAGES * scale)):
        root = directory / str(count)
        files = write_images(root, count)
        write_coco(root / "train.json", count, 7 * count)
        os.sync()  # otherwise the disk would still be busy with the inputs
        with ProcessPoolExecutor(count_usable_cpus(), get_context("fork")) as pool:  # so that no start-up is timed
            start = time.perf_counter()
            decoding_cpu = sum(pool.map(time_decoding, files, chunksize=64))
            decoding = time.perf_counter() - start
        preparing, cpu_seconds, peak = run_in_process(run_preparation, root, directory / "cache")
        print(
            f"{count:,} images, {sum(file.stat().st_size for file in files) / 1e9:.2f} GB: "
            f"prepared in {preparing:.1f} s ({cpu_seconds:.1f} s of CPU), peak {peak:.2f} GB. "
            f"Decoded in {decoding:.1f} s ({decoding_cpu:.1f} s of CPU), "
            f"so preparing runs at {decoding / preparing:.0%} of that rate."
        )
        times.append((decoding, preparing))
    added_decoding, added_preparing = np.diff(times, axis=0)[0]
    print(f"Without the fixed costs, on the added images alone: {added_decoding / added_preparing:.0%}")


def run_preparation(root: Path, cache_directory: Path) -> tuple[float, float, float]:
    start, cpu_start = time.perf_counter(), time.process_time()
    open_or_prepare(Source.from_data(root), StoragePath.from_uri(cache_directory))
    return time.perf_counter() - start, time.process_time() - cpu_start, get_peak_gigabytes()


def time_cache_hit(directory: Path, scale: float) -> None:
    """Time a new process that finds the cached shards of a dataset like VOC2007, imports included."""
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    files = write_images(directory / "voc", round(VOC_IMAGES * scale))
    for file in files:
        file.with_suffix(".xml").write_text(f"<annotation><object><name>a</name>{box}</object></annotation>")
    run_in_process(run_preparation, directory / "voc", directory / "cache")
    script = (
        "from detlab_pipelines.preparation.cache import open_or_prepare;"
        "from detlab_pipelines.source import Source; from detlab_pipelines.storage import StoragePath;"
        "open_or_prepare(Source.from_data('voc'), StoragePath.from_uri('cache'))"
    )
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", script], cwd=directory, check=True)
    print(f"{len(files):,} images and XML files: shards found in {time.perf_counter() - start:.2f} s")


def write_images(directory: Path, count: int) -> list[Path]:
    """Write JPEGs of about the size of COCO's. Bytes after the end marker make each file different."""
    rng, encoded = np.random.default_rng(0), []
    for _ in range(50):
        smooth = Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).resize((WIDTH, HEIGHT))
        noisy = (np.asarray(smooth) + rng.normal(0, 9, (HEIGHT, WIDTH, 1))).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(content := io.BytesIO(), "JPEG", quality=92, subsampling=0)
        encoded.append(content.getvalue())
    directory.mkdir()
    files = [directory / f"{image:012}.jpg" for image in range(count)]
    for image, file in enumerate(files):
        file.write_bytes(encoded[image % len(encoded)] + str(image).encode())
    return files


def write_coco(file: Path, images: int, polygons: int) -> None:
    records = [{"id": id, "file_name": f"{id:012}.jpg", "height": HEIGHT, "width": WIDTH} for id in range(images)]
    categories = [{"id": id, "name": f"class {id}"} for id in range(80)]
    with file.open("w") as out:
        out.write(f'{{"images": {json.dumps(records)}, "categories": {json.dumps(categories)}, "annotations": [')
        out.writelines(
            ("," if id else "") + json.dumps(item) for id, item in enumerate(iter_polygons(images, polygons))
        )
        out.write("]}")


def iter_polygons(images: int, count: int) -> Iterator[dict[str, Any]]:
    rng, shapes = np.random.default_rng(0), []
    for vertices in rng.integers(6, 50, 1000):
        angles = np.sort(rng.uniform(0, 2 * np.pi, vertices))
        points = (rng.uniform(120, 360, 2) + rng.uniform(10, 100, 2) * np.c_[np.cos(angles), np.sin(angles)]).round(2)
        bbox = np.r_[points.min(axis=0), np.ptp(points, axis=0)].round(2).tolist()
        shapes.append({"segmentation": [points.ravel().tolist()], "area": bbox[2] * bbox[3], "bbox": bbox})
    for id, (image, shape) in enumerate(rng.integers(0, [images, len(shapes)], (count, 2)).tolist()):
        yield shapes[shape] | {"id": id, "image_id": image, "category_id": id % 80, "iscrowd": 0}


def time_decoding(file: Path) -> float:
    """Return the CPU seconds that decoding `file` takes."""
    start = time.process_time()
    with Image.open(file) as image:
        image.load()
    return time.process_time() - start


def run_in_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def get_peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


if __name__ == "__main__":
    benchmarks = {"annotations": time_annotations, "prepare": time_preparation, "cache": time_cache_hit}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(benchmarks), metavar="|".join(benchmarks))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of the inputs")
    options = parser.parse_args()
    for name in options.names:
        with tempfile.TemporaryDirectory() as scratch:
            benchmarks[name](Path(scratch), options.scale)
