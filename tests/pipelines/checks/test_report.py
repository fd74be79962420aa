from dataclasses import replace

import pytest
from PIL import Image

from detlab_pipelines.checks.report import SheetOutput, check_dataset
from detlab_pipelines.source import Source
from tests.pipelines.datasets import (
    Sample,
    check_paths,
    edit_json,
    encode_image,
    generate_samples,
    get_findings,
    write_coco,
    write_dataset,
    write_file,
    write_voc,
)

REAL_DATASETS = {
    "bccd": ("voc", 3, {"train": (205, 2804), "val": (87, 1137), "test": (72, 945)}),
    "coco-tiny": ("coco", 80, {"train": (80, 705), "val": (80, 815)}),
    "exports/datumaro-coco": ("coco", 3, {"train": (1, 1), "val": (1, 2)}),
    "exports/datumaro-voc": ("voc", 2, {"train": (1, 2)}),
    "exports/label-studio-coco": ("coco", 2, {"train": (25, 26)}),
    "exports/label-studio-yolo": ("yolo", 1, {"train": (20, 10)}),
    "exports/roboflow-coco": ("coco", 2, {"train": (2, 2), "val": (1, 2)}),
    "exports/roboflow-voc": ("voc", 2, {"train": (2, 2), "val": (1, 2)}),
    "exports/roboflow-yolo": ("yolo", 2, {"train": (2, 2), "val": (1, 2)}),
}


@pytest.mark.parametrize("name", REAL_DATASETS)
def test_check_real_dataset_has_expected_counts(real_data, name):
    report = check_paths(real_data / name, val_fraction=0)
    counts = {split: (summary.images, summary.boxes) for split, summary in report.splits.items()}
    assert report.usable
    assert (report.format, len(report.classes), counts) == REAL_DATASETS[name]


def test_check_counts_classes_and_box_sizes(tmp_path):
    objects = [("cat", 0, 0, 10, 10), ("cat", 0, 0, 32, 32), ("dog", 0, 0, 100, 100)]
    sample = Sample("a", 100, 100, objects, encode_image(Image.new("RGB", (100, 100))))
    write_coco(tmp_path / "val.json", tmp_path, [sample, replace(sample, stem="b", objects=[])])
    assert check_paths(tmp_path).splits["val"].model_dump() == {
        "images": 2,
        "boxes": 3,
        "crowd_boxes": 0,
        "empty_images": 1,
        "most_boxes": 3,
        "per_class": {"cat": 2, "crème brûlée": 0, "dog": 1},
        "box_sizes": {"small": 1, "medium": 1, "large": 1},
    }


def mark_as_crowd(file, category_ids):
    def edit(document):
        for annotation in document["annotations"]:
            annotation["iscrowd"] = int(annotation["category_id"] in category_ids)

    edit_json(file, edit)


def test_check_class_with_only_crowd_regions_has_no_trainable_box(tmp_path):
    train, val = generate_samples(6, box_count_range=(1, 2)), generate_samples(3, 1, "v", box_count_range=(1, 2))
    mark_as_crowd(write_dataset(tmp_path, "coco", train, val) / "annotations/instances_train2017.json", {21})
    report = check_paths(tmp_path)
    summary = report.splits["train"]
    assert summary.per_class == {"cat": 2, "crème brûlée": 2, "dog": 0}
    assert (summary.boxes, summary.crowd_boxes, summary.empty_images, sum(summary.box_sizes.values())) == (6, 2, 2, 4)
    assert get_findings(report, "untrained_class") == [(tmp_path.name, "'dog' has no box in train, only crowd regions")]


def test_check_train_split_with_only_crowd_regions_is_unusable(tmp_path):
    write_dataset(tmp_path, "coco", generate_samples(3), generate_samples(3, 1, "v"))
    mark_as_crowd(tmp_path / "annotations/instances_train2017.json", {1, 11, 21})
    assert get_findings(check_paths(tmp_path), "refused") == [
        (tmp_path.name, "has no boxes in train, only crowd regions")
    ]


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_check_repeated_boxes_are_counted_once_and_noted(tmp_path, format):
    box = ("cat", 4, 4, 20, 30)
    distinct = [box, ("dog", *box[1:]), ("cat", 4, 4, 20, 31)]
    train = [replace(sample, objects=distinct) for sample in generate_samples(2)]
    val = [replace(generate_samples(1, 1, "v")[0], objects=[*distinct, box, box])]
    report = check_paths(write_dataset(tmp_path, format, train, val), max_bad=0)
    assert (report.usable, report.splits["train"].boxes, report.splits["val"].boxes) == (True, 6, 3)
    assert report.notes[0].startswith("Repeated boxes, counted once: 2 (first: ")
    assert check_paths(tmp_path, merge=["dog=cat"]).splits["val"].boxes == 2


def test_check_masks_that_share_a_box_are_both_kept(tmp_path):
    sample = replace(generate_samples(1)[0], objects=[("cat", 4, 4, 20, 30)] * 2)
    file = write_coco(tmp_path / "val.json", tmp_path, [sample])
    edit_json(file, lambda document: [item.update(area=100 + item["id"]) for item in document["annotations"]])
    assert check_paths(tmp_path).splits["val"].boxes == 2


def test_check_dropped_channels_and_frames_are_noted(tmp_path):
    samples = generate_samples(3)
    first, second = (Image.new("RGB", (90, 90), color) for color in ("red", "blue"))
    with_depth = Image.merge("RGBA", [Image.linear_gradient("L")] * 3 + [Image.new("L", (256, 256), 5)])
    samples[0].content = encode_image(first, "GIF", save_all=True, append_images=[second])
    samples[1].content = encode_image(with_depth, "PNG")
    report = check_paths(write_dataset(tmp_path, "yolo", samples, generate_samples(3, 1, "v")))
    assert get_findings(report, "pixel_loss") == [
        ("img000.jpg", "has 2 frames, of which only the first is used"),
        ("img001.jpg", "has data other than opacity in channel 4, dropped"),
    ]
    assert any(note.startswith("Images with more channels or frames than are stored: 2") for note in report.notes)


def test_check_empty_split_is_omitted(tmp_path):
    write_dataset(tmp_path, "voc", generate_samples(3), generate_samples(2, 1, "v"))
    write_file(tmp_path / "ImageSets/Main/test.txt", "")
    assert list(check_paths(tmp_path).splits) == ["train", "val"]


def test_check_without_boxes_is_unusable(tmp_path):
    write_voc(tmp_path, tmp_path, generate_samples(3, box_count_range=(0, 1)))
    report = check_paths(tmp_path)
    assert (report.usable, report.findings[0].message) == (False, "has no usable image with a box")


def test_check_unreadable_file_is_an_error_finding(tmp_path):
    file = write_file(tmp_path / "instances_train.json", '{"images": [{"file_name": "a.jpg"}]}')
    (finding,) = check_paths(tmp_path).findings
    assert (finding.level, finding.file) == ("error", str(file))
    assert "missing required field `id` - at `$.images[0]`" in finding.message


def test_check_with_sheet_writes_image(tmp_path):
    write_voc(tmp_path / "set", tmp_path / "set", generate_samples(3, classes=[r"$\frac$", "dog"]))
    path = tmp_path / "sheet.png"
    report = check_dataset(Source.from_data(tmp_path / "set"), SheetOutput(path, path.write_bytes))
    with Image.open(report.sheet) as sheet:
        assert sheet.size == (1680, 810)  # the charts and one row of samples
