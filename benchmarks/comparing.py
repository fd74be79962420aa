"""Time `detlab compare` and `detlab evaluate` on COCO-sized results, or measure the confidence intervals' coverage.

python -m benchmarks.comparing [speed | coverage]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from detlab.metrics.coco_results import encode_results
from detlab.metrics.geometry import xyxy_to_xywh
from detlab.metrics.predictions import Predictions
from detlab_pipelines.ground_truth import Category, GroundTruth
from tests.platform.comparison.simulated import (
    create_tracked_run,
    measure_coverage,
    simulate_detections,
    simulate_ground_truth,
)

NUM_IMAGES, NUM_CLASSES, OBJECTS_PER_IMAGE, DETECTIONS_PER_IMAGE, NUM_RUNS = 5000, 80, 7.4, 100, 5
DETLAB = str(Path(sys.executable).with_name("detlab"))
PYCOCOTOOLS = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[1])
evaluation = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
print(evaluation.stats[0])
"""


def time_command(label: str, *command: object) -> tuple[str, np.ndarray]:
    """Run `command`, and return its output and its wall and CPU seconds, startup included."""
    start = time.perf_counter(), sum(os.times()[2:4])
    output = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds = np.subtract((time.perf_counter(), sum(os.times()[2:4])), start)
    print(f"{label:<34}{seconds[0]:6.1f} s wall {seconds[1]:6.1f} s CPU", flush=True)
    return output, seconds


def write_coco(
    directory: Path, ground_truth: GroundTruth, detections: Predictions, categories: list[Category]
) -> tuple[Path, Path]:
    rows = zip(
        ground_truth.image_index.tolist(),
        ground_truth.labels.tolist(),
        xyxy_to_xywh(ground_truth.boxes).tolist(),
        strict=True,
    )
    document = {
        "info": {},
        "images": [{"id": id, "file_name": f"{id}.jpg", "height": 640, "width": 640} for id in ground_truth.image_ids],
        "categories": [{"id": category.id, "name": category.name} for category in categories],
        "annotations": [
            {
                "id": id,
                "image_id": image + 1,
                "category_id": label + 1,
                "bbox": box,
                "area": box[2] * box[3],
                "iscrowd": 0,
            }
            for id, (image, label, box) in enumerate(rows, 1)
        ],
    }
    (annotations := directory / "instances_val.json").write_text(json.dumps(document))
    (results := directory / "results.json").write_bytes(encode_results(detections, ground_truth.image_ids, categories))
    return annotations, results


def measure_speed(directory: Path) -> None:
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ["DETLAB_HOME"] = str(directory / "home")
    rng = np.random.default_rng(0)
    ground_truth, names = (
        simulate_ground_truth(rng, NUM_IMAGES, NUM_CLASSES, OBJECTS_PER_IMAGE),
        [f"run-{index}" for index in range(NUM_RUNS)],
    )
    categories = [Category(name=f"class {label}", id=label + 1) for label in range(NUM_CLASSES)]
    for index, name in enumerate(names):
        detections = simulate_detections(rng, ground_truth, 1 + index / 20, DETECTIONS_PER_IMAGE)
        create_tracked_run(name, ground_truth, detections, [category.name for category in categories], {"lr": index})
    print(f"{NUM_IMAGES:,} images, {len(ground_truth.labels):,} objects, {len(detections):,} detections per run")
    time_command(f"compare, {NUM_RUNS} runs", DETLAB, "compare", *names, "--json")
    time_command(
        f"compare, {NUM_RUNS} runs, with the report", DETLAB, "compare", *names, "--html", directory / "report.html"
    )

    annotations, results = write_coco(directory, ground_truth, detections, categories)
    detlab_output, detlab_seconds = time_command(
        "evaluate", DETLAB, "evaluate", "--predictions", results, "--data", annotations, "--json"
    )
    reference_output, reference_seconds = time_command(
        "pycocotools", sys.executable, "-c", PYCOCOTOOLS, annotations, results
    )
    print(
        "evaluate is {:.1f} times as fast by wall time, and {:.1f} by CPU time".format(
            *reference_seconds / detlab_seconds
        )
    )
    print(f"AP {json.loads(detlab_output)['metrics']['ap']:.9f} against {float(reference_output.split()[-1]):.9f}")


def print_coverage() -> None:
    for images, seeds, noise in [(30, 1, 0), (200, 1, 0), (60, 3, 0), (60, 2, 0.1), (60, 3, 0.1), (60, 1, 0.1)]:
        coverage = measure_coverage(500, images, seeds, noise, resamples=200, population=10_000)
        print(f"{images} images, {seeds} seeds a side, seed noise {noise}: {coverage:.1%} coverage of 500", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["coverage"]:
        print_coverage()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            measure_speed(Path(scratch))
