import json
import shutil

import pytest

import detlab
from detlab.errors import UsageError
from detlab_pipelines.source import Source
from detlab_pipelines.synthetic import write_shapes
from tests.platform.runs import prepare_shards, run_cli, train_locally


def test_evaluate_run_and_its_results_file_match_validation(trained, shards, shapes, tmp_path):
    best, file = trained.read_history().best, tmp_path / "results.json"
    result = detlab.evaluate(trained.name, data=str(shards.folder), out=file)
    from_file = detlab.evaluate(predictions=file, data=shapes)

    assert result.metrics["ap50"] > 0.3
    for evaluation in (result, from_file):
        assert evaluation.images == best.images == 11
        assert evaluation.metrics == pytest.approx(best.metrics, abs=1e-4)
        assert evaluation.per_class == pytest.approx(best.per_class, abs=1e-4)
    assert from_file.thresholds == result.thresholds


def test_evaluate_matches_classes_by_name(trained, shards, shapes, tmp_path):
    subset_shards = prepare_shards(Source(paths=shapes, keep="triangle"), tmp_path / "subset")
    full_result = detlab.evaluate(trained.name, data=str(shards.folder), metric="voc07")
    subset_result = detlab.evaluate(trained.name, data=str(subset_shards.folder), metric="voc07")
    assert subset_result.per_class == pytest.approx({"triangle": full_result.per_class["triangle"]})

    merged_shards = prepare_shards(Source(paths=shapes, merge="disc,diamond,triangle=thing"), tmp_path / "merged")
    with pytest.raises(UsageError, match="none of the classes"):
        detlab.evaluate(trained.name, data=str(merged_shards.folder))


def copy_dataset(source, target, edit_annotations):
    shutil.copytree(source, target)
    for file in (target / "annotations").iterdir():
        edit_annotations(coco := json.loads(file.read_text()), file)
        file.write_text(json.dumps(coco))
    return target


def test_evaluate_ignores_class_name_case_and_reports_unmatched_classes(trained, shapes, tmp_path):
    def rename_classes(coco, _):
        for category in coco["categories"]:
            category["name"] = {"disc": "Disc", "diamond": "rhombus"}.get(category["name"], category["name"])

    result = detlab.evaluate(trained.name, data=copy_dataset(shapes, tmp_path / "data", rename_classes))
    per_class = trained.read_history().best.per_class
    expected = {"Disc": per_class["disc"], "rhombus": 0, "triangle": per_class["triangle"]}
    assert result.per_class == pytest.approx(expected, abs=1e-4)
    assert [note.rpartition(": ")[2] for note in result.notes[-2:]] == ["diamond.", "rhombus."]


def test_evaluate_batch_size_does_not_change_the_metrics(trained):
    for options in ({"batch_size": 1}, {"settings": {"batch_size": 5}}, {"batch_size": 1000}):
        metrics = detlab.evaluate(trained.name, **options).metrics
        assert metrics == pytest.approx(trained.read_history().best.metrics, abs=1e-9)


@pytest.fixture(scope="module")
def holdout_run(tmp_path_factory):
    """Return a run that was trained with --split-seed and --merge, and its data."""
    directory = tmp_path_factory.mktemp("holdout")
    data = write_shapes(directory / "data", train=30, val=1, seed=7)
    (data / "annotations/instances_val.json").unlink()
    shutil.rmtree(data / "val")
    shards = prepare_shards(Source(paths=data, split_seed=1, merge="disc,diamond=round"), directory / "shards")
    return train_locally(shards, "holdout", epochs=4, validate_every=4, **{"detector.score_threshold": 0}), data


def test_evaluate_reuses_the_data_options_of_the_run(holdout_run, tmp_path):
    run, data = holdout_run
    best, checkpoint = run.read_history().best, shutil.copy((run / "best.safetensors").path, tmp_path)
    assert best.metrics["ap50"] > 0
    copy = shutil.copytree(data, tmp_path / "copy")
    for reference, given_data in [(run.name, None), (run.name, data), (checkpoint, None), (checkpoint, copy)]:
        result = detlab.evaluate(reference, data=given_data)
        assert result.per_class.keys() == {"round", "triangle"}
        assert result.metrics == pytest.approx(best.metrics, abs=1e-6)


def test_evaluate_on_other_data_merges_classes_as_the_run_did(holdout_run, shapes, shards):
    run, _ = holdout_run
    expected = detlab.evaluate(run.name, data=Source(paths=shapes, merge="disc,diamond=round"))
    assert expected.per_class["round"] > 0
    for data in (shapes, str(shards.folder)):
        result = detlab.evaluate(run.name, data=data)
        assert result.per_class == pytest.approx(expected.per_class)
        assert result.notes == ["As in the model's training data, diamond is round, disc is round."]


def test_evaluate_on_training_images_is_rejected_except_as_train(holdout_run):
    run, data = holdout_run
    with pytest.raises(UsageError, match=r"was trained on [1-6] of the 6 val images") as error:
        detlab.evaluate(run.name, data=Source(paths=data, split_seed=0))
    assert f"pass --data {run.read_info().data} for the run's own split" in str(error.value)
    assert detlab.evaluate(run.name, split="train").images == 24


@pytest.mark.parametrize(("duplicate_count", "is_rejected"), [(1, False), (8, True)])
def test_evaluate_tolerates_only_a_few_duplicates_in_published_splits(
    trained, shapes, tmp_path, duplicate_count, is_rejected
):
    data = shutil.copytree(shapes, tmp_path / "data")
    for index in range(duplicate_count):
        shutil.copy(data / f"train/train_{index}.jpg", data / f"val/val_{index}.jpg")
    message = f"was trained on {duplicate_count} of the 11 val images"
    if is_rejected:
        with pytest.raises(UsageError, match=message):
            detlab.evaluate(trained.name, data=data)
    else:
        assert message in detlab.evaluate(trained.name, data=data).notes[-1]


def test_evaluate_on_denser_data_raises_the_detection_limit(trained, shapes, tmp_path):
    def add_objects(coco, _):
        boxes = [[6 * (index % 20), 6 * (index // 20), 5, 5] for index in range(150)]
        coco["annotations"] += [
            {"id": 10_000 + index, "image_id": 0, "category_id": 1, "bbox": box} for index, box in enumerate(boxes)
        ]

    data, file = copy_dataset(shapes, tmp_path / "data", add_objects), tmp_path / "results.json"
    result = detlab.evaluate(trained.name, data=data, out=file, settings={"detector.score_threshold": 0})
    assert sum(entry["image_id"] == 0 for entry in json.loads(file.read_text())) > 100
    assert result.metrics.keys() >= {"ap_at_100", "ar100", "ar300"}
    assert detlab.evaluate(predictions=file, data=data).metrics["ap"] == pytest.approx(result.metrics["ap"])


def test_evaluate_reports_data_findings_for_a_run_and_for_a_results_file(trained, shapes, tmp_path):
    def damage_box(coco, file):
        if "val" in file.name:
            coco["annotations"][0]["bbox"][2] = -5

    data, file = copy_dataset(shapes, tmp_path / "data", damage_box), tmp_path / "results.json"
    (note,) = detlab.evaluate(trained.name, data=data, out=file).notes
    assert note.startswith("Bad boxes, left out: 1")
    assert detlab.evaluate(predictions=file, data=data).notes == [note]


@pytest.mark.parametrize("option", ["out", "save_thresholds"])
def test_evaluate_output_on_the_ground_truth_is_rejected_before_loading(shapes, option):
    with pytest.raises(UsageError, match=r"would overwrite .*instances_val\.json"):
        detlab.evaluate("not-loaded", data=shapes, **{option: shapes / "annotations/instances_val.json"})


def test_evaluate_thresholds_maximize_f1(tmp_path):
    def make_box(category_id, x, **fields):
        return {"image_id": 1, "category_id": category_id, "bbox": [x, 0, 10, 10], **fields}

    annotations = [
        make_box(1, 0),
        make_box(1, 20),
        make_box(1, 40),
        make_box(2, 60),
        make_box(3, 80),
        make_box(1, 100, iscrowd=1),
    ]
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 50, "width": 200}],
        "annotations": [{"id": id, **annotation} for id, annotation in enumerate(annotations, 1)],
        "categories": [{"id": id, "name": name} for id, name in enumerate(["人 (小)", "=1+1", "undetected"], 1)],
    }
    # TP, FP, ignored (crowd), TP; then a TP whose score ties with three FPs.
    class_1_detections = [(0, 0.9), (150, 0.8), (100, 0.75), (20, 0.7), (40, 0.3), (160, 0.3), (170, 0.3), (180, 0.3)]
    detections = [make_box(1, x, score=score) for x, score in class_1_detections]
    detections += [make_box(2, 60, score=0.1), make_box(3, 0, score=0.9)]
    (tmp_path / "val.json").write_text(json.dumps(content))
    (tmp_path / "detections.json").write_text(json.dumps(detections))
    arguments = ["--predictions", "detections.json", "--data", "val.json", "--save-thresholds", "thresholds.json"]
    result = json.loads(run_cli("evaluate", *arguments, "--json", cwd=tmp_path).stdout)

    assert result["thresholds"] == {
        "人 (小)": pytest.approx({"threshold": 0.7, "f1": 2 / 3, "precision": 2 / 3, "recall": 2 / 3}),
        "=1+1": {"threshold": 0.1, "f1": 1, "precision": 1, "recall": 1},
    }
    assert json.loads((tmp_path / "thresholds.json").read_bytes()) == {"人 (小)": 0.7, "=1+1": 0.1}
    lines = [line.split() for line in run_cli("evaluate", *arguments, cwd=tmp_path).stdout.splitlines()]
    assert ["=1+1", "1.000", "0.100", "1.000", "1.000", "1.000"] in lines


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a run or"),
        ({"run": "a", "predictions": "b"}, "either a run or"),
        ({"run": "a", "metric": "f1"}, "choose from coco"),
        ({"predictions": "b", "settings": {"test.flip": True}}, "only setting"),
    ],
)
def test_evaluate_invalid_options_are_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        detlab.evaluate(data="unread", **options)
