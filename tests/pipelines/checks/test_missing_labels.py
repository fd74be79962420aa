import pytest

from tests.pipelines.datasets import (
    check_paths,
    generate_samples,
    get_expected_objects,
    get_findings,
    get_scanned_objects,
    scan_paths,
    write_dataset,
    write_file,
    write_images,
    write_voc,
)

TRAIN, VAL = generate_samples(32), generate_samples(4, 1, "v")


def write_without_labels(root, unlabeled_samples):
    write_dataset(root, "yolo", TRAIN, VAL)
    for sample in unlabeled_samples:
        next(root.glob(f"labels/*/{sample.stem}.txt")).unlink()
    return root


@pytest.mark.parametrize(
    ("unlabeled_samples", "expected"),
    [
        (TRAIN[3:], "29 of the 32 images in train"),
        (VAL[1:], "3 of the 4 images in val"),
        (VAL, "4 of the 4 images in val"),
    ],
)
def test_check_mostly_missing_labels_is_an_error(tmp_path, unlabeled_samples, expected):
    report = check_paths(write_without_labels(tmp_path, unlabeled_samples))
    assert not report.usable
    assert get_findings(report, "refused")[0][1].startswith(f"{expected} have no label file.")


def test_scan_some_missing_labels_are_background_and_noted(tmp_path):
    scan = scan_paths(write_without_labels(tmp_path, TRAIN[:16]))
    assert (scan.splits["train"].ground_truth.count_boxes() > 0).tolist() == [False] * 16 + [True] * 16
    assert scan.notes == [
        "Images without a label file: 16 (first: img000.jpg: is used as background. See --missing-labels.)"
    ]


def test_scan_declared_background_is_kept_without_a_warning(tmp_path):
    scan = scan_paths(write_without_labels(tmp_path, TRAIN[:29]), missing_labels="background")
    assert (len(scan.splits["train"].ground_truth), scan.notes) == (32, [])


def test_scan_empty_label_files_are_background_without_a_warning(tmp_path):
    write_dataset(tmp_path, "yolo", TRAIN, VAL)
    for sample in TRAIN[:29]:
        write_file(tmp_path / f"labels/train/{sample.stem}.txt", "")
    scan = scan_paths(tmp_path)
    assert (len(scan.splits["train"].ground_truth), scan.notes) == (32, [])


def test_scan_skip_leaves_out_unlabeled_images_and_keeps_the_others_boxes(tmp_path):
    labeled = TRAIN[1::5]
    write_without_labels(tmp_path, [sample for sample in TRAIN if sample not in labeled])
    assert get_scanned_objects(scan_paths(tmp_path, missing_labels="skip"), "train") == get_expected_objects(labeled)


def test_scan_test_split_without_any_label_is_omitted(tmp_path):
    write_images(write_dataset(tmp_path, "yolo", TRAIN, VAL) / "images/test", generate_samples(3, 2, "t"))
    write_file(tmp_path / "data.yaml", (tmp_path / "data.yaml").read_text() + "test: images/test\n")
    scan = scan_paths(tmp_path)
    assert (list(scan.splits), scan.notes) == (["train", "val"], [])


def test_check_voc_directory_with_missing_files_leaves_images_out_or_is_an_error(tmp_path):
    write_voc(tmp_path, tmp_path, TRAIN[:4])
    write_images(tmp_path, TRAIN[4:6])
    report = check_paths(tmp_path, val_fraction=0)
    assert (report.usable, report.splits["train"].images, report.counts["missing_label"]) == (True, 4, 2)
    write_images(tmp_path, TRAIN[6:])
    assert not check_paths(tmp_path).usable
    assert check_paths(tmp_path, val_fraction=0, missing_labels="background").splits["train"].empty_images == 28
