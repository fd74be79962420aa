"""Text labels: which files are labels, and what their columns mean."""

from dataclasses import replace

import numpy as np
import pytest

from detlab_pipelines.checks.annotations import read_annotations
from detlab_pipelines.errors import DataError
from detlab_pipelines.source import Source
from tests.pipelines.datasets import (
    CLASSES,
    Sample,
    check_paths,
    encode_image,
    generate_image,
    generate_samples,
    get_findings,
    scan_paths,
    write_dataset,
    write_devkit,
    write_file,
    write_images,
    write_yolo,
)
from tests.pipelines.formats.writers import VISDRONE_CLASSES, assert_splits, write_text_rows

TRAIN, VAL = generate_samples(5), generate_samples(3, 1, "v")
SQUARE = Sample("a", 100, 100, [], encode_image(generate_image(np.random.default_rng(0), 100, 100)))


def write_yolo_dataset(root, train, val, is_declared):
    write_dataset(root, "yolo", train, val)
    if not is_declared:
        (root / "data.yaml").unlink()
        write_file(root / "classes.txt", "\n".join(CLASSES))


def scan_rows(root, rows, declaration=None, **options):
    """Return the ground truth of one 100 x 100 image whose label file has `rows`."""
    write_images(root / "images", [SQUARE])
    write_file(root / "labels/a.txt", rows)
    if declaration is not None:
        write_file(root / "data.yaml", f"train: images\nnames: [cat]\n{declaration}")
    return scan_paths(root, val_fraction=0, **options).splits["train"].ground_truth


@pytest.mark.parametrize("is_declared", [True, False])
def test_yolo_labels_with_names_of_other_files_are_read(tmp_path, is_declared):
    stems = ["license_plate_1", "notes", "README", "classes", "train"]
    train = [replace(sample, stem=stem) for sample, stem in zip(TRAIN, stems, strict=True)]
    write_yolo_dataset(tmp_path, train, VAL, is_declared)
    write_file(tmp_path / "labels/val/about.txt", "Labeled in 2024")
    write_file(tmp_path / "labels/val/.old.txt", "0 0.5 0.5 0.1 0.1")
    assert_splits(scan_paths(tmp_path), train=train, val=VAL)
    assert get_findings(check_paths(tmp_path), "unused") == [
        (".old.txt", "is hidden"),
        ("val", "has files that no split uses: about.txt"),
    ]


@pytest.mark.parametrize("is_declared", [True, False])
def test_yolo_labels_that_keep_image_suffix_are_read(tmp_path, is_declared):
    write_yolo_dataset(tmp_path, TRAIN, VAL, is_declared)
    for file in list(tmp_path.glob("labels/*/*.txt")):
        file.rename(file.with_suffix(".jpg.txt"))
    assert_splits(scan_paths(tmp_path), train=TRAIN, val=VAL)


@pytest.mark.parametrize(("format", "suffix"), [("AVIF", ".avif"), ("JPEG2000", ".jp2")])
def test_yolo_image_of_any_decodable_format_is_read(tmp_path, format, suffix):
    write_dataset(tmp_path, "yolo", TRAIN, VAL)
    (tmp_path / "images/val/v000.jpg").unlink()
    image = generate_image(np.random.default_rng(0), VAL[0].height, VAL[0].width)
    write_file(tmp_path / f"images/val/v000{suffix}", encode_image(image, format))
    assert_splits(scan_paths(tmp_path), train=TRAIN, val=VAL)


@pytest.mark.parametrize("directory", ["runs/detect/val/labels", "runs/detect/predict/labels", "predictions/val"])
def test_yolo_saved_predictions_without_declaration_are_unused(tmp_path, directory):
    write_yolo_dataset(tmp_path, TRAIN, VAL, is_declared=False)
    for sample in VAL:
        write_file(tmp_path / directory / f"{sample.stem}.txt", "0 0.5 0.5 0.2 0.2\n")
    assert_splits(scan_paths(tmp_path), train=TRAIN, val=VAL)
    assert len(get_findings(check_paths(tmp_path), "unused")) == 1


def test_yolo_two_label_directories_for_same_images_raise(tmp_path):
    for name in ("first", "second"):
        write_yolo(tmp_path / name, tmp_path / "images", TRAIN)
    with pytest.raises(DataError, match="first, second, and each could be the train split"):
        scan_paths(tmp_path)


def test_yolo_list_beside_directory_without_declaration_reads_both(tmp_path):
    write_yolo_dataset(tmp_path, TRAIN, VAL, is_declared=False)
    write_file(tmp_path / "train.txt", "".join(f"./images/train/{sample.stem}.jpg\n" for sample in TRAIN[:3]))
    assert_splits(scan_paths(tmp_path), train=TRAIN[:3], val=VAL)


def test_yolo_labels_in_voc_layout_follow_image_sets(tmp_path):
    write_devkit(tmp_path, train=TRAIN, val=VAL)
    write_yolo(tmp_path / "labels", tmp_path / "JPEGImages", TRAIN + VAL)
    write_file(tmp_path / "classes.txt", "\n".join(CLASSES))
    assert_splits(scan_paths(tmp_path, format="yolo"), train=TRAIN, val=VAL)


@pytest.mark.parametrize(
    ("keypoints", "declaration"),
    [
        ("0.4 0.45 0.55 0.5", "kpt_shape: [2, 2]"),
        ("0.4 0.45 1 0 0 0", "kpt_shape: [2, 3]"),
        ("0.4 0.45 2 0 0 0", None),
        ("0.4 0.45 2 0 0 0", ""),
        ("0.4 0.45 1", None),
    ],
)
def test_yolo_pose_rows_give_their_box(tmp_path, keypoints, declaration):
    ground_truth = scan_rows(tmp_path, f"0 0.5 0.5 0.4 0.2 {keypoints}", declaration)
    np.testing.assert_allclose(ground_truth.boxes, [[30, 40, 70, 60]])
    assert np.isnan(ground_truth.extremes).all()


@pytest.mark.parametrize(
    ("row", "declaration", "box"),
    [
        ("0 0.5 0.5 0.4 0.2 0.4 0.45 0.55 0.5", "", [40, 20, 55, 50]),
        ("0 0.5 0.4 0.6 0.5 0.5 0.6 0.4 0.5", None, [40, 40, 60, 60]),
    ],
)
def test_yolo_declared_polygon_or_oriented_box_gives_its_bounds(tmp_path, row, declaration, box):
    np.testing.assert_allclose(scan_rows(tmp_path, row, declaration).boxes, [box])


@pytest.mark.parametrize(
    ("row", "declaration", "error"),
    [
        ("0 0.5 0.5 0.4 0.2 0.4 0.45 0.55 0.5", None, "a polygon of 4 points, or as a box and 2 keypoints"),
        ("0 0.5 0.5 0.4 0.2 45", "", "a box and a track id, or a box and a rotation angle"),
        ("0 0.98 0.5 0.5 0.4 0.2", "", "a box and then a confidence, or a confidence and then a box"),
        ("0 0.5 0.5 0.4 0.2 0.4 0.45", "kpt_shape: [17, 3]", "with 7 columns where kpt_shape requires 56"),
    ],
)
def test_yolo_row_with_two_readings_raises(tmp_path, row, declaration, error):
    with pytest.raises(DataError, match=rf"a.txt: line 1 .*{error}"):
        scan_rows(tmp_path, row, declaration)


def test_visdrone_ignore_regions_are_crowd_boxes_of_every_class(tmp_path):
    rows = "10,20,30,40,1,4,0,0\n0,0,50,10,0,0,0,0,\n60,60,5,5,0,11,0,0\n70,70,9,9,0,1,0,0\n5,5,0,9,0,0,0,0\n"
    ground_truth = scan_rows(tmp_path, rows)
    assert ground_truth.boxes.tolist() == [
        [10, 20, 40, 60],
        [70, 70, 79, 79],
        *[[0, 0, 50, 10]] * 10,
        *[[60, 60, 65, 65]] * 10,
    ]
    assert ground_truth.crowd.tolist() == [False] + [True] * 21
    assert sorted(ground_truth.labels[2:12]) == list(range(10))
    kept = scan_paths(tmp_path, val_fraction=0, merge=["car,van=car"], keep=["car"]).splits["train"].ground_truth
    assert kept.boxes.tolist() == [[10, 20, 40, 60], [0, 0, 50, 10], [60, 60, 65, 65]]


def test_visdrone_directories_as_separate_sources_keep_their_splits(tmp_path):
    splits = {name: generate_samples(3, seed, classes=VISDRONE_CLASSES) for seed, name in enumerate(["train", "val"])}
    for name, samples in splits.items():
        directory = tmp_path / f"VisDrone2019-DET-{name}"
        write_text_rows(directory / "annotations", directory / "images", samples, "visdrone")
    assert_splits(scan_paths(*tmp_path.iterdir()), **splits)
    assert_splits(scan_paths(tmp_path / "VisDrone2019-DET-val"), val=splits["val"])


def test_kitti_dont_care_covers_classes_of_other_splits_and_test_is_unused(tmp_path):
    val = generate_samples(1, 1, "v", box_count_range=(1, 2))
    write_text_rows(tmp_path / "training/label_2", tmp_path / "training/image_2", TRAIN + val, "kitti")
    write_images(tmp_path / "testing/image_2", generate_samples(5, 7))
    for name, samples in (("train", TRAIN), ("val", val), ("trainval", TRAIN + val), ("test", TRAIN)):
        write_file(tmp_path / f"ImageSets/{name}.txt", "\n".join(sample.stem for sample in samples))
    with (tmp_path / "training/label_2/v000.txt").open("a") as file:
        file.write("DontCare -1 -1 -10 1.50 2.00 9.00 8.00 -1 -1 -1 -1000 -1000 -1000 -10\n")
    scan = scan_paths(tmp_path)
    val[0].objects += [(name, 1.5, 2, 9, 8) for name in CLASSES]
    assert_splits(scan, train=TRAIN, val=val)
    assert scan.splits["val"].ground_truth.crowd.tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    ("row", "format", "box"),
    [
        ("red fox 50 60 20 30", None, [50, 60, 70, 90]),
        ("red fox 50 60 90 95", None, [50, 60, 90, 95]),
        ("red fox 10 20 30 40", "xywh", [10, 20, 40, 60]),
        ("red fox 10 20 30 40", "xyxy", [10, 20, 30, 40]),
    ],
)
def test_named_rows_take_the_only_possible_or_requested_box_format(tmp_path, row, format, box):
    assert scan_rows(tmp_path, row, format=format).boxes.tolist() == [box]


def test_named_rows_with_two_readings_raise(tmp_path):
    with pytest.raises(DataError, match="`class x y width height` or as `class x1 y1 x2 y2`"):
        scan_rows(tmp_path, "fox 10 20 30 40")


def test_named_rows_beside_detections_without_images_are_the_ground_truth(tmp_path):
    write_file(tmp_path / "gts/1.txt", "fox 50 60 20 30\n")
    write_file(tmp_path / "dets/1.txt", "fox .88 5 67 31 48\n")
    assert read_annotations(Source.from_data(tmp_path)).ground_truth.boxes.tolist() == [[50, 60, 70, 90]]
