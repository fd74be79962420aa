import json
import os
import shutil

import pytest

from detlab_pipelines.checks.annotations import read_annotations
from detlab_pipelines.errors import DataError
from detlab_pipelines.source import Source
from tests.pipelines.datasets import (
    CLASSES,
    check_paths,
    edit_json,
    generate_samples,
    get_expected_objects,
    get_findings,
    get_scanned_objects,
    scan_paths,
    write_coco,
    write_dataset,
    write_devkit,
    write_file,
    write_images,
    write_voc,
    write_yolo,
)

TRAIN, VAL, TEST = generate_samples(6), generate_samples(3, 1, "v"), generate_samples(2, 2, "t")
SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}
ROBOFLOW_ENTRIES = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"


def write_official_coco(root):
    for split, samples in SPLITS.items():
        file = write_coco(root / f"annotations/instances_{split}2017.json", root / f"{split}2017", samples)
        for task in ("captions", "person_keypoints"):
            shutil.copy(file, file.with_name(f"{task}_{split}2017.json"))
    write_file(root / "annotations/image_info_test-dev2017.json", '{"images": []}')
    write_file(root / "predictions.json", '[{"image_id": 1}]')


def write_official_voc(root):
    write_devkit(root / "VOCdevkit/VOC2007", **SPLITS, trainval=TRAIN + VAL)
    for name in ("train_val", "train_train", "cat_test", "cat_trainval"):
        write_file(root / f"VOCdevkit/VOC2007/ImageSets/Main/{name}.txt", "img000 -1\n")
    write_file(root / "VOCdevkit/VOC2007/ImageSets/Segmentation/train.txt", "img000\n")
    write_file(root / "VOCdevkit/VOC2007/SegmentationClass/img000.png", b"")


def build_roboflow_writer(write):
    def write_layout(root):
        write_file(root / "README.roboflow.txt", "Exported")
        write_file(root / "data.yaml", f"{ROBOFLOW_ENTRIES}names: {list(CLASSES)}")
        for split, samples in zip(("train", "valid", "test"), SPLITS.values(), strict=True):
            write(root / split, samples)

    return write_layout


def write_roboflow_coco(directory, samples):
    file = write_coco(directory / "_annotations.coco.json", directory, samples)
    project = {"id": 0, "name": "pets", "supercategory": "none"}
    edit_json(
        file,
        lambda document: document.update(
            categories=[project, *(category | {"supercategory": "pets"} for category in document["categories"])]
        ),
    )


def write_cvat_coco(root):
    for split, samples in zip(("Train", "Validation", "Test"), SPLITS.values(), strict=True):
        write_coco(root / f"annotations/instances_{split}.json", root / "images" / split, samples)


def write_cvat_yolo(root):
    write_file(root / "obj.names", "\n".join(CLASSES))
    for split, samples in zip(("train", "valid", "test"), SPLITS.values(), strict=True):
        write_yolo(root / f"obj_{split}_data", root / f"obj_{split}_data", samples)
        write_file(root / f"{split}.txt", "".join(f"data/obj_{split}_data/{sample.stem}.jpg\n" for sample in samples))


def write_yolo_with_yaml_splits(root):
    names = "".join(f"  {id}: {name}\n" for id, name in enumerate(CLASSES))
    write_file(root / "pets.yml", f"path: ../pets\ntrain: [images/a]\nval: images/b\ntest: images/c\nnames:\n{names}")
    for directory, samples in zip("abc", SPLITS.values(), strict=True):
        write_yolo(root / "labels" / directory, root / "images" / directory, samples)


LAYOUTS = {
    "official coco": write_official_coco,
    "official voc": write_official_voc,
    "roboflow coco": build_roboflow_writer(write_roboflow_coco),
    "roboflow voc": build_roboflow_writer(lambda directory, samples: write_voc(directory, directory, samples)),
    "roboflow yolo": build_roboflow_writer(
        lambda directory, samples: write_yolo(directory / "labels", directory / "images", samples)
    ),
    "cvat coco": write_cvat_coco,
    "cvat yolo": write_cvat_yolo,
    "yolo named by yaml": write_yolo_with_yaml_splits,
}


def write_label_studio_coco(root):
    write_coco(root / "result.json", root / "images", TRAIN, prefix="/data/local-files/?d=my%20set%5C")


def write_labelimg_yolo(root):
    write_yolo(root, root, TRAIN)
    write_file(root / "classes.txt", "\n".join(CLASSES))


UNSPLIT_LAYOUTS = {
    "label studio coco": write_label_studio_coco,
    "label studio voc": lambda root: write_voc(root / "Annotations", root / "images", TRAIN),
    "cvat voc": lambda root: write_devkit(root, default=TRAIN),
    "labelimg voc": lambda root: write_voc(root, root, TRAIN),
    "labelimg yolo": write_labelimg_yolo,
    "one directory per class": lambda root: [
        write_voc(root / sample.stem, root / sample.stem, [sample]) for sample in TRAIN
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_discovery_layout_with_splits_is_read(tmp_path, layout):
    LAYOUTS[layout](tmp_path)
    write_file(tmp_path / "__MACOSX/train/._img000.xml", b"\0")
    scan = scan_paths(tmp_path)
    assert [category.name for category in scan.categories] == list(CLASSES)
    assert {split: get_scanned_objects(scan, split) for split in scan.splits} == {
        split: get_expected_objects(samples) for split, samples in SPLITS.items()
    }
    assert scan.notes == []


@pytest.mark.parametrize("layout", UNSPLIT_LAYOUTS)
def test_discovery_layout_without_splits_is_read(tmp_path, layout):
    UNSPLIT_LAYOUTS[layout](tmp_path)
    scan = scan_paths(tmp_path)
    assert sorted(get_scanned_objects(scan, "train") + get_scanned_objects(scan, "val")) == get_expected_objects(TRAIN)


def test_discovery_trainval_as_train_excludes_val(tmp_path):
    write_devkit(tmp_path, trainval=TRAIN + VAL, val=VAL)
    assert get_scanned_objects(scan_paths(tmp_path), "train") == get_expected_objects(TRAIN)


def test_discovery_voc_07_plus_12_is_combined(tmp_path):
    voc2012 = generate_samples(4, 3, "2012_")
    write_devkit(tmp_path / "VOC2007", **SPLITS, trainval=TRAIN + VAL)
    write_devkit(tmp_path / "VOC2012", train=voc2012[:3], val=voc2012[3:], trainval=voc2012)
    write_file(tmp_path / "VOC2012/ImageSets/Main/test.txt", "unlabeled\n")
    for paths in ([tmp_path], [tmp_path / "VOC2007", tmp_path / "VOC2012"]):
        assert get_scanned_objects(scan_paths(*paths), "train") == get_expected_objects(TRAIN + voc2012[:3])
        scan = scan_paths(*paths, use=["train=trainval", "val=VOC2007/test"])
        assert get_scanned_objects(scan, "train") == get_expected_objects(TRAIN + VAL + voc2012)
        assert get_scanned_objects(scan, "val") == get_expected_objects(TEST)
        assert list(scan.splits) == ["train", "val"]


def test_discovery_multiple_sources_get_unique_image_ids(tmp_path):
    datasets = [(generate_samples(3, seed), generate_samples(2, seed + 50, "v")) for seed in range(3)]
    roots = [
        write_dataset(tmp_path / name, format, *splits)
        for name, format, splits in zip("abc", ("coco", "coco", "yolo"), datasets, strict=True)
    ]
    scan = scan_paths(*roots)
    assert scan.format == "coco+yolo"
    assert get_scanned_objects(scan, "train") == get_expected_objects(
        [sample for train, _ in datasets for sample in train]
    )
    assert len(set(scan.splits["train"].ground_truth.image_ids)) == 9


def test_discovery_root_named_for_split_is_that_split(tmp_path):
    write_voc(tmp_path / "train", tmp_path / "train", TRAIN)
    write_voc(tmp_path / "valid", tmp_path / "valid", VAL)
    assert get_scanned_objects(scan_paths(tmp_path / "train", tmp_path / "valid"), "val") == get_expected_objects(VAL)


def test_discovery_json_with_separate_images_requires_option(tmp_path):
    write_official_coco(tmp_path)
    file = tmp_path / "annotations/instances_val2017.json"
    with pytest.raises(DataError, match=r"3 of the 3 images in \w+ cannot be used.*--images"):
        scan_paths(file)
    assert get_scanned_objects(scan_paths(file, images=[tmp_path / "val2017"]), "val") == get_expected_objects(VAL)


def test_discovery_two_formats_require_format_option(tmp_path):
    write_voc(tmp_path, tmp_path, TRAIN)
    write_coco(tmp_path / "all.json", tmp_path, TRAIN[:2])
    with pytest.raises(DataError, match=r"several formats: coco \(all.json\); voc.*--format"):
        scan_paths(tmp_path)
    assert get_scanned_objects(scan_paths(tmp_path, format="coco", val_fraction=0), "train") == get_expected_objects(
        TRAIN[:2]
    )


def test_discovery_two_candidate_sets_require_use_option(tmp_path):
    write_coco(tmp_path / "first.json", tmp_path, TRAIN)
    write_coco(tmp_path / "second.json", tmp_path, VAL)
    with pytest.raises(DataError, match=r"first.json, second.json, and each could be the train split.*--use train="):
        scan_paths(tmp_path)
    assert get_scanned_objects(
        scan_paths(tmp_path, use=["train=first.json", "val=second"]), "val"
    ) == get_expected_objects(VAL)
    with pytest.raises(DataError, match=r"no annotation set that matches --use val=third.*second.json"):
        scan_paths(tmp_path, use=["val=third"])


def test_discovery_unknown_split_name_raises(tmp_path):
    write_voc(tmp_path / "train", tmp_path / "train", TRAIN)
    write_voc(tmp_path / "holdout", tmp_path / "holdout", VAL)
    with pytest.raises(DataError, match="the name of holdout does not identify a split"):
        scan_paths(tmp_path)


def test_discovery_yaml_path_selects_its_classes(tmp_path):
    root = write_dataset(tmp_path, "yolo", TRAIN, VAL)
    write_file(root / "french.yaml", "names: [chat, dessert, chien]")
    write_coco(root / "converted/train.json", None, TRAIN)
    assert get_scanned_objects(scan_paths(root / "data.yaml"), "val") == get_expected_objects(VAL)
    assert check_paths(root / "french.yaml").classes == ["chat", "chien", "dessert"]
    assert len(read_annotations(Source.from_data(root / "data.yaml")).ground_truth) == len(VAL)
    with pytest.raises(DataError, match=r"set\.zip: is not a directory.*extract"):
        scan_paths(write_file(tmp_path / "set.zip", b"PK"))


def test_discovery_without_annotations_raises(tmp_path):
    write_images(tmp_path, TRAIN)
    with pytest.raises(DataError, match=r"no COCO, VOC, YOLO, .* annotations, only 6 images"):
        scan_paths(tmp_path)
    with pytest.raises(DataError, match="nowhere: does not exist"):
        scan_paths(tmp_path / "nowhere")


@pytest.mark.parametrize("num_bytes", [0, 300])
def test_discovery_truncated_json_raises(tmp_path, num_bytes):
    write_coco(tmp_path / "train.json", tmp_path, TRAIN)
    file = write_coco(tmp_path / "val.json", tmp_path, VAL)
    write_file(file, file.read_bytes()[:num_bytes])
    with pytest.raises(DataError, match=r"val.json: is not valid JSON.*line \d+"):
        scan_paths(tmp_path)


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_image_index_missing_image_ignores_same_name_in_other_split(tmp_path, format):
    val = generate_samples(4, 1)
    write_dataset(tmp_path, format, TRAIN, val)
    next(file for file in tmp_path.rglob("img001.jpg") if "val" in file.parent.name).unlink()
    assert get_scanned_objects(scan_paths(tmp_path), "val") == get_expected_objects([val[0], *val[2:]])


def test_image_index_val_matches_images_in_train_directory(tmp_path):
    write_coco(tmp_path / "annotations/instances_train.json", tmp_path / "train2017", TRAIN)
    write_coco(tmp_path / "annotations/instances_val.json", tmp_path / "train2017", VAL)
    assert get_scanned_objects(scan_paths(tmp_path), "val") == get_expected_objects(VAL)


def test_image_index_ambiguous_name_is_reported(tmp_path):
    write_coco(tmp_path / "all.json", tmp_path / "day", TRAIN)
    write_images(tmp_path / "night", generate_samples(6, 9))
    (_, message), *_ = get_findings(check_paths(tmp_path), "missing_image")
    assert message == "the image img000.jpg could be any of day/img000.jpg, night/img000.jpg"


def test_yolo_unlabeled_image_is_background(tmp_path):
    write_dataset(tmp_path, "yolo", TRAIN, VAL)
    (tmp_path / "labels/train/img002.txt").unlink()
    report = check_paths(tmp_path)
    assert (report.splits["train"].images, report.splits["train"].empty_images) == (6, 1)
    assert get_findings(report, "missing_label") == [("img002.jpg", "is used as background. See --missing-labels.")]


def test_listing_non_utf8_names_are_escaped(tmp_path):
    write_voc(tmp_path, tmp_path, TRAIN)
    for file in list(tmp_path.glob("img000.*")):
        file.rename(tmp_path / (os.fsdecode(b"caf\xe9") + file.suffix))
    ground_truth = scan_paths(tmp_path, val_fraction=0).splits["train"].ground_truth
    assert ground_truth.to_table()["file"][0].as_py() == "caf%E9.jpg"
    assert json.loads(check_paths(tmp_path).model_dump_json())["usable"]


def test_yolo_class_lists_apply_per_directory(tmp_path):
    write_labelimg_yolo(tmp_path / "train")
    write_yolo(tmp_path / "val", tmp_path / "val", generate_samples(1, box_count_range=(1, 2)))
    write_file(tmp_path / "val/classes.txt", "\r\ndog\r\r\ncat")
    scan = scan_paths(tmp_path)
    assert scan.categories[scan.splits["val"].ground_truth.labels[0]].name == "dog"
    write_file(tmp_path / "val/obj.names", "cat\ndog")
    with pytest.raises(DataError, match=r"class lists that disagree: val/classes.txt, val/obj.names"):
        scan_paths(tmp_path)
