"""Simulated images and detectors, and tracked runs that store their detections."""

import numpy as np
import pyarrow.parquet as pq

from detlab.comparison.intervals import SeedScores, compute_confidence_interval
from detlab.metrics.bootstrap import compute_resampled_ap, draw_resample_counts
from detlab.metrics.matching import match_detections
from detlab.metrics.predictions import Predictions
from detlab.metrics.scores import compute_scores
from detlab.run_store.directory import (
    GROUND_TRUTH_FILE,
    PREDICTIONS_FILE,
    TEST_GROUND_TRUTH_FILE,
    TEST_PREDICTIONS_FILE,
    TRAINED_ON_COLUMN,
    RunInfo,
)
from detlab.run_store.events import EndEvent, ProgressEvent, StartEvent, ValidationEvent
from detlab.run_store.storage import get_run_directory, get_storage_root
from detlab.tracking.writer import RunWriter
from detlab_pipelines.ground_truth import Category
from tests.platform.metrics.cases import make_ground_truth

SPECIAL_CHARACTER_NAMES = ["<img src=x onerror=alert(1)>", "=1+1", "$x^$", "人 (小)"]
CONFIG = {
    "detector.name": "fcos",
    "detector.max_detections": 100,
    "backbone": "resnet18",
    "pretrained": True,
    "epochs": 2,
    "batch_size": 8,
    "schedule": "cosine",
    "seed": 0,
    "lr": 0.001,
    "optimizer": "muon",
    "feature_norm": True,
    "metric": "coco",
    "augment.flip": 0.5,
    "test.flip": False,
}
METADATA = {
    "family": "dense",
    "parameters": 1_000_000,
    "hardware": "a CPU",
    "workers": 1,
    "precision": "fp32",
    "canvases": "512x512",
    "test_scales": "1",
}


def simulate_ground_truth(rng, images, classes=3, objects_per_image=4):
    """Return random ground truth with a Poisson number of objects in each image."""
    image_index = np.repeat(np.arange(images), rng.poisson(objects_per_image, images))
    sizes = np.exp(rng.uniform(2.5, 5.3, (len(image_index), 1))) * rng.uniform(0.7, 1.4, (len(image_index), 2))
    corners = rng.random((len(image_index), 2)) * (640 - sizes)
    boxes, labels = np.hstack([corners, corners + sizes]), rng.integers(0, classes, len(image_index))
    return make_ground_truth(boxes, image_index, labels, image_ids=range(1, images + 1))


def simulate_detections(rng, ground_truth, skill, per_image=8):
    """Return up to two noisy detections per object, padded to `per_image` with background false positives.

    The localization noise falls with `skill`, and rises with a per-image difficulty that all detectors share.
    """
    difficulty = np.zeros(len(ground_truth))
    difficulty[ground_truth.image_index] = ground_truth.boxes[:, 0] * 1000 % 1
    gt_index = np.tile(np.arange(len(ground_truth.labels)), 2)
    gt_index = gt_index[rng.random(len(gt_index)) < 0.75]
    noise_scale = (
        (0.04 + 0.1 * difficulty[ground_truth.image_index[gt_index]]) / skill * rng.uniform(0.5, 1.5, len(gt_index))
    )
    sizes = ground_truth.boxes[gt_index, 2:] - ground_truth.boxes[gt_index, :2]
    offsets = rng.normal(size=(len(gt_index), 4)).clip(-2, 2) * noise_scale[:, None] * np.tile(sizes, 2)
    object_boxes = ground_truth.boxes[gt_index] + offsets
    fp_images = np.repeat(
        np.arange(len(ground_truth)),
        (per_image - np.bincount(ground_truth.image_index[gt_index], minlength=len(ground_truth))).clip(0),
    )
    corners = rng.uniform(0, 500, (len(fp_images), 2))
    return Predictions(
        np.r_[ground_truth.image_index[gt_index], fp_images],
        np.vstack([object_boxes, np.hstack([corners, corners + rng.uniform(10, 140, (len(fp_images), 2))])]),
        np.r_[rng.uniform(0.4, 1, len(gt_index)) * np.exp(-4 * noise_scale), rng.uniform(0, 0.85, len(fp_images)) ** 4],
        np.r_[ground_truth.labels[gt_index], rng.integers(0, ground_truth.labels.max() + 1, len(fp_images))],
    )


def compute_seed_scores(ground_truth, runs, counts):
    counts = np.hstack([np.ones((len(ground_truth), 1), np.float32), counts])  # column 0 is the original sample
    run_matches = [match_detections(ground_truth, run, "coco") for run in runs]
    aps = np.array([compute_resampled_ap(ground_truth, matches, counts, "coco") for matches in run_matches])
    return SeedScores(aps[:, 0].tolist(), aps[:, 1:])


def measure_coverage(trials, images, seeds, seed_noise, resamples, skills=(1.15, 1.0), population=4000):
    """Return the fraction of intervals that contain the AP difference on `population` images, averaged over seeds."""
    rng = np.random.default_rng(0)
    population_gt = simulate_ground_truth(rng, population, classes=2)
    no_resamples = np.zeros((population, 0), np.float32)
    # These six points have the first five moments of a normal distribution.
    skill_factors = np.exp(seed_noise * np.sqrt(3) * np.array([-1, 0, 0, 0, 0, 1]))
    population_runs = [
        [simulate_detections(np.random.default_rng(1), population_gt, skill * factor) for factor in skill_factors]
        for skill in skills
    ]
    true_delta = -np.diff(
        [np.mean(compute_seed_scores(population_gt, runs, no_resamples).scores) for runs in population_runs]
    )[0]
    num_covered = 0
    for trial in range(trials):
        ground_truth = simulate_ground_truth(rng, images, classes=2)
        counts = draw_resample_counts(images, resamples, trial)
        entries = [
            [simulate_detections(rng, ground_truth, skill * rng.lognormal(0, seed_noise)) for _ in range(seeds)]
            for skill in skills
        ]
        _, low, high = compute_confidence_interval(
            *(compute_seed_scores(ground_truth, runs, counts) for runs in entries), len(set(ground_truth.image_index))
        )
        num_covered += low <= true_delta <= high
    return num_covered / trials


def create_tracked_run(
    name,
    ground_truth,
    predictions,
    classes=SPECIAL_CHARACTER_NAMES,
    config=None,
    status="finished",
    test=None,
    notes=(),
    note_kinds=(),
    metadata=None,
    default_recipe=None,
    trained_on=None,
    sync=True,
    **info,
):
    """Create a run with `predictions` on val, and sync it to MLflow. `test` is (ground truth, predictions) or None.

    `trained_on` is the mask of the val images that the run was trained on, or None to record nothing, like 0.1.0.
    """
    run, config = get_run_directory(get_storage_root(None), name), CONFIG | (config or {})
    run.create(RunInfo(name=name, config=config, **{"data": "/gone", "fingerprint": "f" * 32, "code": "1"} | info))
    event_log = run.open_writer()
    fields = {"notes": list(notes), "note_kinds": list(note_kinds), "default_recipe": default_recipe or {}}
    event_log.append(
        StartEvent(step=0, steps=2, config=config, facts=METADATA | (metadata or {}), classes=classes, **fields)
    )
    if predictions is not None:
        categories = [Category(name=name, id=name) for name in classes]
        scores = compute_scores(ground_truth, predictions, categories, config["metric"])
        cost = {"gflops": 3.0, "predicted_per_second": 40.0 + len(name)}  # release 0.1.0 recorded a throughput
        event_log.append(
            ProgressEvent(step=2, loss=1, terms={}, lr=0, gradient_norm=0, images_per_second=9, data_wait=0)
        )
        event_log.append(
            ValidationEvent(step=2, epoch=2, images=len(ground_truth), best=True, cost=cost, **vars(scores))
        )
        files = {GROUND_TRUTH_FILE: ground_truth, PREDICTIONS_FILE: predictions}
        files |= dict(zip((TEST_GROUND_TRUTH_FILE, TEST_PREDICTIONS_FILE), test or (), strict=False))
        for file, content in files.items():
            table = content.to_table()
            if file == GROUND_TRUTH_FILE and trained_on is not None:
                table = table.append_column(TRAINED_ON_COLUMN, [trained_on])
            pq.write_table(table, (run / file).path, write_page_checksum=True)
    event_log.append(EndEvent(status=status, train_seconds=30.0))
    event_log.flush()
    if sync:
        RunWriter(run).sync_run()
    return run
