import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image
from pycocotools.coco import COCO
from typer.testing import CliRunner

import detlab
from detlab.api.predict import should_use_ray
from detlab.cli.main import app
from detlab.errors import UsageError
from detlab.inference.inputs import FileImages
from detlab_pipelines.errors import DataError
from tests.platform.inference.cases import IMAGE_SIZES, assert_same_detections, create_validated_run, group_by_image
from tests.platform.runs import run_cli


@pytest.fixture
def run(trained):
    return create_validated_run(trained.name)


def read_detections(result):
    return group_by_image(json.loads(Path(result.results).read_text()))


def test_predict_files_matches_validation(run, tmp_path):
    result = detlab.predict(run.name, run.files[0].parent, out=tmp_path)

    assert all(max(score for _, score, *_ in detections) > 0.2 for detections in run.detections[:3])
    for name, expected in zip(IMAGE_SIZES, run.detections, strict=True):
        assert_same_detections(read_detections(result)[name], expected)
    assert (result.images, result.detections) == (4, sum(map(len, run.detections)))
    index = COCO(result.index)
    assert {id: (image["width"], image["height"]) for id, image in index.imgs.items()} == IMAGE_SIZES
    assert len(index.loadRes(result.results).anns) == result.detections


def test_predict_shards_keeps_image_ids_and_metrics(run, tmp_path):
    result = detlab.predict(run.name, run.shards, out=tmp_path)
    for image_id, expected in enumerate(run.detections):
        assert_same_detections(read_detections(result)[image_id], expected)
    from_file = detlab.evaluate(predictions=result.results, data=run.shards)
    assert from_file.metrics == pytest.approx(detlab.evaluate(run.name, data=run.shards).metrics)


def test_predict_reports_and_skips_unreadable_images(run, tmp_path):
    shutil.copy(run.files[0], tmp_path / "good.jpg")
    (tmp_path / "cut.jpg").write_bytes(run.files[0].read_bytes()[:1500])
    (tmp_path / "text.png").write_text("not an image")

    for _ in range(2):  # the second call must skip the visualizations that the first wrote
        result = detlab.predict(run.name, tmp_path, out=tmp_path / "out", pictures=True)
        assert result.images == 1
    assert [error.split(" (")[0] for error in result.unreadable] == [
        f"{tmp_path}/cut.jpg is damaged",
        f"{tmp_path}/text.png is not an image in a known format",
    ]
    assert_same_detections(read_detections(result)["good"], run.detections[0])
    assert {file.name: Image.open(file).size for file in Path(result.pictures).iterdir()} == {"2-good.jpg": (200, 130)}
    with pytest.raises(DataError, match=r"No image is readable.*text\.png"):
        detlab.predict(run.name, tmp_path / "text.png", out=tmp_path / "out")
    assert read_detections(result).keys() == {"good"}


def test_predict_predicts_or_lists_every_file_and_frame(run, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    first = Image.open(run.files[0])
    second = first.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    for name in ("b.avif", "c.jp2"):
        first.save(photos / name)
    for name in ("clip.gif", "pages.tif", "animation.png"):
        second.copy().save(photos / name, save_all=True, append_images=[first.copy()])
    first.convert("L").save(photos / "bands.tif", save_all=True, append_images=[second.convert("L")])
    shutil.copy(run.files[0], photos / "no_suffix")
    for name in ("video.mp4", "phone.heic", "report.pdf", "labels.txt"):
        (photos / name).write_text("other content")
    result = detlab.predict(run.name, photos, out=tmp_path / "out", pictures=True)

    index = json.loads(Path(result.index).read_text())
    assert {image["id"]: image.get("frame") for image in index["images"]} == {
        **dict.fromkeys(["b", "c", "bands", "no_suffix"]),
        **dict.fromkeys(["clip", "pages", "animation"], 0),
        **dict.fromkeys(["clip#1", "pages#1", "animation#1"], 1),
    }
    for image_id in ("c", "no_suffix", "pages#1", "animation#1"):
        assert_same_detections(read_detections(result)[image_id], run.detections[0])
    assert result.images == len(list(Path(result.pictures).iterdir())) == 10
    causes = dict(message.removeprefix(f"{photos}/").split(" ", 1) for message in result.unreadable)
    assert causes.keys() == {"video.mp4", "phone.heic", "report.pdf"}
    assert causes["video.mp4"].startswith("is a video")
    assert index["ignored"] == [str(photos / "labels.txt")]
    assert index["converted"] == [f"{photos}/bands.tif has 2 grayscale pages, read as one image's channels"]
    assert any("bands.tif has 2 grayscale pages" in note for note in result.notes)


def test_predict_into_its_input_directory_replaces_only_its_own_output(run, tmp_path):
    (tmp_path / "pictures").mkdir()
    shutil.copy(run.files[0], tmp_path / "pictures/a.png")
    shutil.copy(run.files[1], tmp_path / "b.jpg")
    (tmp_path / "images.json").write_text("labels")
    with pytest.raises(UsageError, match=r"would overwrite .*images\.json"):
        detlab.predict("not-loaded", tmp_path, out=tmp_path)
    assert (tmp_path / "images.json").read_text() == "labels"

    (tmp_path / "images.json").unlink()
    assert detlab.predict(run.name, tmp_path, out=tmp_path, pictures=True).images == 2
    with pytest.raises(UsageError, match="is an earlier output"):
        detlab.predict(run.name, tmp_path / "pictures/1-b.jpg", out=tmp_path)
    result = detlab.predict(run.name, tmp_path, out=tmp_path)
    assert (result.images, result.unreadable) == (2, [])
    assert [file.name for file in (tmp_path / "pictures").iterdir()] == ["a.png"]


def test_predict_files_with_other_images_ids_as_stems_scores_like_the_run(trained, shapes, tmp_path):
    data = Path(shutil.copytree(shapes, tmp_path / "data"))
    coco = json.loads((file := data / "annotations/instances_val.json").read_text())
    for image in coco["images"]:
        name = f"{(image['id'] + 1) % len(coco['images'])}.jpg"
        (data / "val" / image["file_name"]).rename(data / "val" / name)
        image["file_name"] = name
    file.write_text(json.dumps(coco))
    results = detlab.predict(trained.name, data / "val", out=tmp_path / "out", batch_size=3).results

    for path in (results, shutil.copy(results, tmp_path / "without-index.json")):
        metrics = detlab.evaluate(predictions=path, data=data).metrics
        assert metrics == pytest.approx(trained.read_history().best.metrics, abs=1e-4)


def test_predict_with_best_threshold_applies_the_thresholds_of_validation(trained, shards, tmp_path):
    best = detlab.evaluate(trained.name, data=str(shards.folder)).thresholds
    unfiltered = detlab.predict(trained.name, str(shards.folder), out=tmp_path / "all")
    filtered = detlab.predict(trained.name, str(shards.folder), out=tmp_path / "best", threshold="best")

    assert unfiltered.thresholds == pytest.approx({name: point.threshold for name, point in best.items()}, abs=1e-4)
    entries = json.loads(Path(unfiltered.results).read_text())
    expected = [entry for entry in entries if entry["score"] >= unfiltered.thresholds[entry["category_name"]]]
    assert json.loads(Path(filtered.results).read_text()) == expected
    assert 0 < len(expected) < len(entries)


def test_predict_command_advises_the_stored_thresholds(trained, shards, tmp_path):
    result = CliRunner().invoke(app, ["predict", trained.name, str(shards.folder), "--out", str(tmp_path)])
    scores = [point.threshold for point in detlab.evaluate(trained.name).thresholds.values()]
    advice = re.search(r"--threshold best: .*\(([\d.]+) to ([\d.]+)\)", " ".join(result.stdout.split()))
    assert list(map(float, advice.groups())) == pytest.approx([min(scores), max(scores)], abs=1e-3)


def test_predict_reports_images_whose_confident_detections_reach_the_limit(trained, shards, tmp_path):
    options = {"images": str(shards.folder), "out": tmp_path}
    assert detlab.predict(trained.name, **options, threshold=0).notes == []
    result = detlab.predict(trained.name, **options, threshold="best", settings={"detector.max_detections": 1})
    assert result.notes[-1].startswith(f"{result.detections} of 11 images reach max_detections=1 ")


def test_predict_with_saved_thresholds_matches_best_f1_counts(trained, shards, tmp_path):
    data, file = str(shards.folder), tmp_path / "thresholds.json"
    best = detlab.evaluate(trained.name, data=data, save_thresholds=file).thresholds
    result = detlab.predict(trained.name, data, out=tmp_path, threshold=file)

    labels = sum(shards.read_ground_truth_table("val")["labels"].to_pylist(), [])  # noqa: RUF017
    for label, category in enumerate(shards.manifest.categories):
        point = best[category.name]
        assert result.per_class[category.name] == round(labels.count(label) * point.recall / point.precision)


@pytest.mark.parametrize(
    ("files", "expected_ids"),
    [
        (["/a/007.jpg", "/a/12.png"], [7, 12]),
        (["/a/007.jpg", "/a/7.jpg"], ["007", "7"]),
        (["/a/1.jpg", "/a/x.jpg"], ["1", "x"]),
        (["/a/1.jpg", "/b/1.jpg"], ["/a/1.jpg", "/b/1.jpg"]),
    ],
)
def test_file_images_ids_are_unique(files, expected_ids):
    assert FileImages(files).get_ids_and_files()[0] == expected_ids


def test_predict_invalid_input_is_rejected(run, tmp_path):
    for images, options, message in [
        (tmp_path, {}, "no images in"),
        (tmp_path / "absent", {}, "does not exist"),
        ([run.shards, run.files[0]], {}, "cannot be mixed"),
        (run.shards, {"split": "test"}, "no 'test' split"),
        (run.files, {"split": "val"}, "--split val requires a shard directory"),
        (run.files, {"threshold": "50"}, "from 0 to 1, not 50"),
        (run.files, {"threshold": {"dsic": 0.5}}, "thresholds for .*dsic"),
        (run.files, {"threshold": "absent.json"}, "absent.json is neither a score"),
    ]:
        with pytest.raises((UsageError, DataError), match=message):
            detlab.predict(run.name, images, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("num_images", "num_gpus", "address", "expected"),
    [(5000, 1, "", False), (5000, 0, "local", False), (5000, 2, "", True), (5000, 0, "auto", True), (99, 8, "", False)],
)
def test_should_use_ray_requires_many_images_and_devices(num_images, num_gpus, address, expected, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address)
    monkeypatch.setattr("torch.cuda.device_count", lambda: num_gpus)
    assert should_use_ray(num_images) == expected


@pytest.mark.slow
@pytest.mark.ray
def test_predict_command_on_ray_matches_validation(run, tmp_path):
    for image_id in range(300):
        shutil.copy(run.files[image_id % 4], tmp_path / f"{image_id}.jpg")
    (tmp_path / "150.jpg").write_bytes(b"")
    process = run_cli(
        "predict", run.name, tmp_path, "precision=fp32", "--out", tmp_path / "o", "--workers", 2, "--json"
    )

    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert (result["images"], len(result["unreadable"])) == (299, 1)
    detections = group_by_image(json.loads(Path(result["results"]).read_text()))
    for image_id in range(300):
        assert_same_detections(detections[image_id], [] if image_id == 150 else run.detections[image_id % 4])
