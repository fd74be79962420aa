"""What `compare` joins, excludes and reports."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import detlab
from detlab.errors import UsageError
from detlab.metrics.predictions import Predictions
from detlab.metrics.scores import compute_scores
from detlab.reports.tables import build_accuracy_table, build_cost_table
from detlab.run_store.data_record import DataRecord
from detlab_pipelines.ground_truth import Category, GroundTruth
from detlab_pipelines.source import Source
from tests.platform.comparison.simulated import create_tracked_run, simulate_detections, simulate_ground_truth
from tests.platform.metrics.cases import make_ground_truth
from tests.platform.runs import prepare_shards, train_locally

RNG = np.random.default_rng(0)
CLASSES = ["cat", "dog", "fox"]
VAL = simulate_ground_truth(RNG, 12)
PREDICTIONS = simulate_detections(RNG, VAL, 1)
MUON, ADAMW = {"optimizer": "muon", "feature_norm": True}, {"optimizer": "adamw", "feature_norm": False}


@pytest.fixture
def create_run(tmp_path, monkeypatch):
    """Runs are returned as paths, and are not synced, so each test can reuse the names."""
    monkeypatch.setenv("DETLAB_STORAGE", str(tmp_path))

    def create_stored_run(name, ground_truth=VAL, predictions=PREDICTIONS, classes=CLASSES, **options):
        return create_tracked_run(name, ground_truth, predictions, classes, sync=False, **options).location.path

    return create_stored_run


def make_data_record(digest="a", count=100, class_mapping=None, **options):
    options = {"split_seed": 0, "max_side": None} | options
    return DataRecord(options=options, class_mapping=class_mapping or {}, train_image_count=count, train_digest=digest)


def test_compare_joins_images_by_file_and_classes_ignoring_case(create_run):
    renamed = replace(VAL, image_ids=VAL.image_ids[::-1], files=[f"export/val/{file}" for file in VAL.files])
    result = detlab.compare(create_run("a"), create_run("b", renamed, classes=["Cat", "DOG", "fox", "owl"]))
    assert (result.pairs[0].delta, list(result.objects)) == (0, CLASSES)
    assert "Classes that only some runs have, without objects in the val split: owl." in result.notes


def test_compare_excludes_images_that_any_run_trained_on(create_run):
    is_trained = np.arange(len(VAL)) < 5
    is_memorized = is_trained[VAL.image_index]
    memorized = Predictions(VAL.image_index, VAL.boxes, np.ones(len(VAL.labels)), VAL.labels).take(is_memorized)
    leaked = create_run("leaked", VAL, Predictions.concatenate([PREDICTIONS, memorized]), trained_on=is_trained)
    result = detlab.compare(leaked, create_run("clean", trained_on=np.zeros(len(VAL), bool)))

    unseen = PREDICTIONS.take(PREDICTIONS.image_index >= 5)
    unseen = replace(unseen, image_index=unseen.image_index - 5)
    categories = [Category(name=name, id=name) for name in CLASSES]
    expected_ap = compute_scores(VAL.take(np.arange(5, 12)), unseen, categories, "coco").metrics["ap"]
    assert (result.images, [run.metrics["ap"] for run in result.runs]) == (7, [expected_ap] * 2)
    assert result.verdict[-1] == "5 of the 12 val images were used to train leaked. They are excluded for all runs."
    with pytest.raises(UsageError, match="12 of the 12 val images were used to train all"):
        detlab.compare(create_run("all", trained_on=np.ones(len(VAL), bool)))


@pytest.fixture(scope="module")
def leaky_shards(shapes, tmp_path_factory):
    """`shapes`, with two of its val images also in train."""
    directory = shutil.copytree(shapes, tmp_path_factory.mktemp("leaky") / "source")
    train_file, val_file = (next(directory.glob(f"annotations/*{split}*.json")) for split in ("train", "val"))
    train_images, val_images = (json.loads(file.read_text())["images"] for file in (train_file, val_file))
    for val_image in val_images[:2]:
        size = val_image["width"], val_image["height"]
        train_image = next(image for image in train_images if (image["width"], image["height"]) == size)
        train_images.remove(train_image)
        source = next(directory.glob(f"val*/{val_image['file_name']}"))
        shutil.copy(source, next(directory.glob(f"train*/{train_image['file_name']}")))
    return prepare_shards(Source(paths=directory, keep_leaks=True), directory.with_name("shards"))


def test_compare_trained_run_with_leak_excludes_the_recorded_images(leaky_shards):
    result = detlab.compare(train_locally(leaky_shards, "leaky", epochs=1).location.path)
    assert (result.images, result.verdict[-1].partition(" were")[0]) == (9, "2 of the 11 val images")


def test_compare_legacy_runs_finds_training_images_in_shards(create_run, shards, leaky_shards):
    ground_truth = GroundTruth.from_table(shards.read_ground_truth_table("val"))
    predictions = simulate_detections(np.random.default_rng(0), ground_truth, 1)

    def create_legacy_run(name, dataset, **options):
        location = {"data": str(dataset.folder), "fingerprint": dataset.manifest.fingerprint}
        return create_run(name, ground_truth, predictions, **location | options)

    ancestor = create_legacy_run("ancestor", leaky_shards, notes=["Images that are in two splits, kept: 2"])
    fine_tuned = create_legacy_run("fine-tuned", shards, config={"init": ancestor})
    clean = create_legacy_run("clean", shards)
    assert [detlab.compare(run).images for run in (ancestor, fine_tuned, clean)] == [9, 9, 11]
    shutil.rmtree(ancestor)
    assert detlab.compare(fine_tuned).verdict[-1].startswith("The training images of fine-tuned, or of the checkpoints")


def test_compare_reports_recorded_data_options_and_class_mapping(create_run):
    a = create_run("a", dataset=make_data_record(class_mapping={"wolf": "dog"}))
    b = create_run("b", dataset=make_data_record("b", 80, {"wolf": None}, max_side=640), fingerprint="e" * 32)
    result = detlab.compare(a, b)
    assert result.pairs[0].confounds == [
        "training data: max_side null against 640, different images (100 against 80), different mapping of wolf"
    ]
    assert result.entries[1].settings == {"data.max_side": 640}
    resplit = create_run("c", simulate_ground_truth(RNG, 12), dataset=make_data_record("c", split_seed=1))
    with pytest.raises(UsageError, match="Their data options differ: split_seed 0 against 1"):
        detlab.compare(a, resplit)


@pytest.mark.parametrize(
    ("config", "default_recipe", "expected"),
    [
        ({"detector.name": "cornernet"} | ADAMW, ADAMW, []),
        ({"detector.name": "cornernet"} | MUON, ADAMW, []),
        ({"detector.name": "cornernet"} | ADAMW | {"optimizer": "sgd"}, ADAMW, ["optimizer: muon against sgd"]),
        ({"detector.name": "ssd", "feature_norm": False}, MUON, ["feature normalization: true against false"]),
        (ADAMW, ADAMW, ["optimizer: muon against adamw", "feature normalization: true against false"]),
    ],
)
def test_compare_reports_recipe_settings_unless_they_are_defaults(create_run, config, default_recipe, expected):
    runs = create_run("a", default_recipe=MUON), create_run("b", config=config, default_recipe=default_recipe)
    assert detlab.compare(*runs).pairs[0].confounds == expected


def test_compare_dense_images_are_not_capped_in_scores_or_intervals(create_run, tmp_path):
    corners = np.tile(np.mgrid[:400:20, :300:20].reshape(2, -1).T, (4, 1))
    ground_truth = make_ground_truth(np.hstack([corners, corners + 15]), np.arange(1200) // 300, image_ids=range(4))
    perfect = Predictions(ground_truth.image_index, ground_truth.boxes, np.linspace(1, 0.5, 1200), ground_truth.labels)
    uncapped = create_run("uncapped", ground_truth, perfect, config={"detector.max_detections": 600})
    capped = create_run("capped", ground_truth, perfect.take(np.arange(1200) % 300 < 100))
    result = detlab.compare(uncapped, capped, html=tmp_path / "report.html")

    [pair], capped_ap = result.pairs, 34 / 101  # 34 of COCO's recall thresholds are at most 1/3
    assert (pair.delta, pair.low, pair.high) == pytest.approx([1 - capped_ap] * 3)
    assert pair.confounds == ["detection limit: 600 against 100"]
    assert result.notes == [
        "On dense images, max_detections limits the recall of capped. Increase detector.max_detections."
    ]
    table = build_accuracy_table(result)
    assert (table.headers[2:4], table.rows[0][2:4]) == (["AP", "AP@100"], ["1.000", "0.337"])


def test_compare_omits_timings_that_depend_on_load(create_run, tmp_path):
    runs = [
        create_run("alone", metadata={"concurrent_runs": 1}, kind="trial"),
        create_run("shared", metadata={"concurrent_runs": 4}, kind="trial"),
        create_run("legacy-trial", kind="trial"),
        create_run("legacy-run"),
    ]
    result = detlab.compare(*runs, html=tmp_path / "report.html", csv=tmp_path / "table.csv")
    costs = {"parameters": 1_000_000, "gflops": 3.0}
    assert [run.cost for run in result.runs] == [
        costs | {"train_seconds": 30},
        costs,
        costs,
        costs | {"train_seconds": 30},
    ]
    assert [row[4] for row in build_cost_table(result).rows] == ["30 s", "-", "-", "30 s"]
    assert "images/s" not in (tmp_path / "report.html").read_text()
    assert "per_second" not in (tmp_path / "table.csv").read_text()


def test_compare_omits_training_time_of_concurrent_commands(create_run, tmp_path):
    runs = [create_run(name) for name in ("earlier", "first", "second")]
    segment = sorted((tmp_path / "runs/first/events").iterdir())[-1]
    segment.write_text(
        json.dumps([event | {"time": event["time"] + 1000} for event in json.loads(segment.read_text())])
    )
    assert ["train_seconds" in run.cost for run in detlab.compare(*runs).runs] == [True, False, False]


def test_compare_replaces_only_its_own_outputs_and_hides_stored_credentials(create_run, tmp_path):
    runs = create_run("a"), create_run("b", config={"pretrained": "s3://KEY:SECRET@bucket/net.safetensors"})
    for _ in range(2):
        result = detlab.compare(*runs, html=tmp_path / "report.html", csv=tmp_path / "table.csv")
    assert "s3://bucket/net.safetensors" in (tmp_path / "table.csv").read_text()
    assert "SECRET" not in repr(result) + (tmp_path / "report.html").read_text() + (tmp_path / "table.csv").read_text()
    (labels := tmp_path / "labels.csv").write_text("file,x1")
    for option in ("html", "csv"):
        with pytest.raises(UsageError, match="would overwrite"):
            detlab.compare(*runs, **{option: labels})
    assert labels.read_text() == "file,x1"
