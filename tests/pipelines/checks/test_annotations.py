import shutil
from dataclasses import replace

import pytest

from detlab_pipelines.checks.annotations import read_annotations
from detlab_pipelines.errors import DataError
from detlab_pipelines.source import Source
from tests.pipelines.datasets import generate_samples, scan_paths, write_coco, write_dataset, write_voc

TRAIN, VAL = generate_samples(10), generate_samples(3, 1, "v")
VAL_BOXES = [list(annotation[1:]) for sample in VAL for annotation in sample.objects]


@pytest.mark.parametrize(("format", "ids"), [("coco", [1, 2, 3]), ("voc", ["v000", "v001", "v002"])])
def test_read_annotations_without_images_returns_val(tmp_path, format, ids):
    for image in list(write_dataset(tmp_path, format, TRAIN, VAL).rglob("*.jpg")):
        image.unlink()
    _, ground_truth, *_ = read_annotations(Source.from_data(tmp_path), None)
    assert (ground_truth.image_ids, ground_truth.boxes.tolist()) == (ids, VAL_BOXES)
    assert ground_truth.sizes.tolist() == [[sample.height, sample.width] for sample in VAL]


def test_read_annotations_yolo_requires_images(tmp_path):
    source = Source.from_data(write_dataset(tmp_path, "yolo", TRAIN, VAL))
    assert read_annotations(source, "val").ground_truth.boxes.round(6).tolist() == VAL_BOXES
    shutil.rmtree(tmp_path / "images")
    with pytest.raises(DataError, match="images/val` does not exist"):
        read_annotations(source, "val")


def test_read_annotations_json_file_is_read_in_full(tmp_path):
    categories, ground_truth, *_ = read_annotations(
        Source.from_data(write_coco(tmp_path / "truth.json", tmp_path, VAL)), None
    )
    assert ([category.id for category in categories], ground_truth.boxes.tolist()) == ([1, 11, 21], VAL_BOXES)


def test_read_annotations_holdout_matches_training(tmp_path):
    write_voc(tmp_path, tmp_path, TRAIN)
    _, ground_truth, *_ = read_annotations(Source.from_data(tmp_path), None)
    assert len(ground_truth) == 2
    assert ground_truth.image_ids == scan_paths(tmp_path).splits["val"].ground_truth.image_ids


@pytest.mark.parametrize("val", [VAL, []], ids=["own val", "holdout"])
def test_read_annotations_returns_the_notes_of_training(tmp_path, val):
    train = [replace(TRAIN[0], objects=[*TRAIN[0].objects, ("cat", 500, 500, 600, 600)]), *TRAIN[1:]]
    annotations = read_annotations(Source(paths=[write_dataset(tmp_path, "voc", train, val)], merge=["cat=dog"]))
    assert annotations.notes == scan_paths(tmp_path, merge=["cat=dog"]).notes
    assert annotations.notes[-1].startswith("Bad boxes, left out: 1 (first: img000.xml")
    assert annotations.class_mapping == {"cat": "dog", "crème brûlée": "crème brûlée", "dog": "dog"}


def test_read_annotations_absent_split_raises(tmp_path):
    with pytest.raises(DataError, match=r"no 'test' split. Available splits: train, val"):
        read_annotations(Source.from_data(write_dataset(tmp_path, "coco", TRAIN, VAL)), "test")


def test_read_annotations_empty_val_list_generates_holdout(tmp_path):
    assert len(read_annotations(Source.from_data(write_dataset(tmp_path, "voc", TRAIN, [])), None).ground_truth) == 2
