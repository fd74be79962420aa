"""Shards, run directories and checkpoints that release 0.1.0 wrote are still usable."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import detlab
from tests.compatibility.release import (
    MIN_LOSS_TOLERANCE,
    RELEASE_DIRECTORY,
    iter_training_events,
    open_run,
    open_shards,
    read_json,
)

DETECTIONS = read_json("detections.json")


@pytest.fixture
def storage(tmp_path):
    shutil.copytree(RELEASE_DIRECTORY / "runs", tmp_path / "runs")
    return tmp_path


def read_raw_events(run_directory):
    return [event for path in sorted(run_directory.glob("events/*.json")) for event in json.loads(path.read_bytes())]


def get_losses(raw_events):
    return {event["step"]: event["loss"] for event in raw_events if event["kind"] == "progress"}


def assert_contains_fields(model, expected):
    actual = json.loads(model.model_dump_json())
    assert {key: actual[key] for key in expected} == expected


def assert_detections_match(predictor, expected_detections):
    dataset = open_shards()
    results = predictor([dataset.read_image_bytes("val", index) for index in range(4)])
    for actual, expected in zip(results, expected_detections, strict=True):
        np.testing.assert_allclose(actual.scores[:5], expected["scores"], atol=1e-4)
        # Detections with nearly equal scores may swap, so each is matched by its box and label.
        for box, score, label in zip(expected["boxes"], expected["scores"], expected["labels"], strict=True):
            is_match = (np.abs(actual.boxes - box).max(axis=1) < 0.01) & (actual.labels == label)
            assert actual.scores[is_match].tolist() == pytest.approx([score], abs=1e-4)


@pytest.mark.parametrize(("split", "image_count"), [("train", 32), ("val", 4)])
def test_released_shards_return_every_row(split, image_count):
    dataset = open_shards()
    dataset.verify()
    assert_contains_fields(dataset.manifest, read_json("shards/manifest.json"))
    expected = pq.read_table(next(RELEASE_DIRECTORY.glob(f"shards/{split}-*.parquet")))
    actual = dataset.read(split, np.arange(image_count))
    assert actual.select(expected.column_names).to_pylist() == expected.to_pylist()


def test_data_check_on_released_shards_reports_their_content():
    report = detlab.data.check(RELEASE_DIRECTORY / "shards")
    assert report.usable
    assert report.classes == ["diamond", "disc", "triangle"]
    expected = {name: (s["images"], s["boxes"]) for name, s in read_json("shards/manifest.json")["splits"].items()}
    assert {name: (split.images, split.boxes) for name, split in report.splits.items()} == expected


@pytest.mark.parametrize(("name", "is_complete"), [("finished", True), ("interrupted", False)])
def test_released_run_loads_with_every_stored_field(storage, name, is_complete):
    run = open_run(storage, name)
    assert_contains_fields(run.read_info(), read_json(f"runs/{name}/run.json"))
    history = run.read_history()
    for event, expected in zip(history.events, read_raw_events(storage / "runs" / name), strict=True):
        assert_contains_fields(event, expected)
    assert (history.ended.status, history.is_complete) == (name, is_complete)


def test_released_run_loaded_by_name_gives_stored_detections(storage):
    assert_detections_match(
        detlab.load("finished", storage=storage, device="cpu"), DETECTIONS["runs/finished/best.safetensors"]
    )


@pytest.mark.parametrize("checkpoint_path", DETECTIONS)
def test_released_checkpoint_gives_stored_detections(checkpoint_path):
    predictor = detlab.load(str(RELEASE_DIRECTORY / checkpoint_path), device="cpu")
    assert_detections_match(predictor, DETECTIONS[checkpoint_path])


def test_released_interrupted_run_resumes_with_uninterrupted_losses(storage):
    run = open_run(storage, "interrupted")
    assert run.read_stop_request().status == "interrupted"
    run.clear_stop_request()
    events = list(iter_training_events(run, read_json("runs/interrupted/run.json")["config"]))
    assert (events[0].step, events[-1].status) == (92, "finished")
    actual, expected = (read_raw_events(storage / "runs" / name) for name in ("interrupted", "finished"))
    assert get_losses(actual) == pytest.approx(get_losses(expected), rel=max(1e-4, MIN_LOSS_TOLERANCE))
    assert actual[-2]["metrics"] == pytest.approx(expected[-2]["metrics"], abs=max(0.01, MIN_LOSS_TOLERANCE))
