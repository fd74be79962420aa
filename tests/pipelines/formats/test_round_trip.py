"""Annotations survive a round trip through every format and text encoding."""

import codecs
import re

import numpy as np
import pytest

from detlab_pipelines.errors import DataError
from tests.pipelines.datasets import (
    check_paths,
    edit_json,
    generate_samples,
    get_expected_objects,
    get_findings,
    get_scanned_objects,
    scan_paths,
    write_coco,
    write_dataset,
    write_file,
    write_voc,
    write_yolo,
)

FORMATS = ["coco", "voc", "yolo"]
TEXT_ENCODERS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "spaces": lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}
TRAIN, VAL = generate_samples(6), generate_samples(3, seed=1, prefix="val")


def list_annotation_files(root):
    return [file for file in root.rglob("*.*") if file.suffix != ".jpg"]


def assert_round_trip(root):
    scan = scan_paths(root)
    assert (get_scanned_objects(scan, "train"), get_scanned_objects(scan, "val")) == (
        get_expected_objects(TRAIN),
        get_expected_objects(VAL),
    )
    assert scan.notes == []


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("seed", range(4))
def test_round_trip_random_dataset_is_equal(tmp_path, format, seed):
    # Both splits use the same file names, where the layout allows it.
    train = generate_samples(10, seed, box_count_range=(0, 7))
    val = generate_samples(5, seed + 100, "val" if format == "voc" else "img", box_count_range=(0, 7))
    scan = scan_paths(write_dataset(tmp_path, format, train, val))
    assert scan.format == format
    assert (get_scanned_objects(scan, "train"), get_scanned_objects(scan, "val")) == (
        get_expected_objects(train),
        get_expected_objects(val),
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("encoding", TEXT_ENCODERS)
def test_round_trip_any_text_encoding_is_equal(tmp_path, format, encoding):
    for file in list_annotation_files(write_dataset(tmp_path, format, TRAIN, VAL)):
        write_file(file, TEXT_ENCODERS[encoding](file.read_text("utf-8")))
    assert_round_trip(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_round_trip_uppercase_suffixes_is_equal(tmp_path, format):
    for file in list(write_dataset(tmp_path, format, TRAIN, VAL).rglob("*.*")):
        file.rename(file.with_suffix(file.suffix.upper()))
    assert_round_trip(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_scan_legacy_encoding_raises(tmp_path, format):
    for file in list_annotation_files(write_dataset(tmp_path, format, TRAIN, VAL)):
        write_file(file, file.read_text("utf-8").encode("cp1252"))
    with pytest.raises(DataError, match="encoding"):
        scan_paths(tmp_path)


def test_voc_declared_encoding_is_used(tmp_path):
    samples = generate_samples(3, classes=["猫"])
    write_voc(tmp_path, tmp_path, samples)
    for file in tmp_path.glob("*.xml"):
        write_file(file, ('<?xml version="1.0" encoding="GBK"?>' + file.read_text("utf-8")).encode("gbk"))
    assert get_scanned_objects(scan_paths(tmp_path, val_fraction=0), "train") == get_expected_objects(samples)


def test_coco_nonstandard_fields_are_read(tmp_path):
    def make_nonstandard(document):
        for image in document["images"]:
            image["file_name"] = f" C:\\Users\\me\\{image['file_name'].upper()} "
            del image["height"], image["width"]
        for annotation in document["annotations"]:
            annotation.update(
                image_id=str(annotation["image_id"]), category_id=float(annotation["category_id"]), area=float("nan")
            )
            annotation.update(bbox=[str(value) for value in annotation["bbox"]], segmentation=None)
            del annotation["iscrowd"], annotation["id"]
        for category in document["categories"]:
            category["name"] += " "

    for file in list_annotation_files(write_dataset(tmp_path, "coco", TRAIN, VAL)):
        edit_json(file, make_nonstandard)
    assert_round_trip(tmp_path)


def test_voc_nonstandard_fields_are_read(tmp_path):
    part_xml = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>3</xmax><ymax>3</ymax></bndbox></part>"
    for file in write_dataset(tmp_path, "voc", TRAIN, VAL).rglob("*.xml"):
        text = re.sub(r"<size>.*</size>", "<size><width>0</width><height/></size>", file.read_text("utf-8"))
        text = re.sub(r"<filename>.*</filename>", "<filename>img000.jpg</filename><!-- renamed -->", text)
        text = re.sub(r"<(xmax|ymax)>(\d+)<", r"<\1> \2,0 <", text)
        write_file(
            file,
            text.replace("<object>", f"<object>{part_xml}").replace("bndbox", "BndBox").replace("<name>", "<name>\n "),
        )
    assert_round_trip(tmp_path)


def test_yolo_nonstandard_separators_are_read(tmp_path):
    for file in write_dataset(tmp_path, "yolo", TRAIN, VAL).rglob("*.txt"):
        write_file(file, file.read_text().replace(" ", "\t").replace(".", ",").replace("\n", "\t0,9\n"))
    assert_round_trip(tmp_path)


def test_scan_wrong_declared_size_is_reported_and_ignored(tmp_path):
    file = write_coco(tmp_path / "train.json", tmp_path, TRAIN)
    edit_json(file, lambda document: document["images"][2].update(height=5, width=7))
    assert get_scanned_objects(scan_paths(tmp_path, val_fraction=0), "train") == get_expected_objects(TRAIN)
    actual = f"{TRAIN[2].width} x {TRAIN[2].height}"
    assert get_findings(check_paths(tmp_path), "wrong_size") == [
        ("train.json", f"declares img002.jpg as 7 x 5, but it is {actual}")
    ]


@pytest.mark.parametrize("factors", [(2, 2), (1.5, 3), (0.5, 0.5), (0.75, 0.6)])
@pytest.mark.parametrize("is_resized", [True, False])
def test_scan_scales_boxes_only_if_images_were_resized_after_labeling(tmp_path, factors, is_resized):
    samples = generate_samples(20, box_count_range=(3, 4))
    file = write_coco(tmp_path / "train.json", tmp_path, samples)
    expected = scan_paths(tmp_path, val_fraction=0).splits["train"].ground_truth

    def scale_annotations(document):
        factors_by_id = {}
        for image in document["images"]:
            size = np.array([image["width"], image["height"]])
            image["width"], image["height"] = declared_size = np.rint(size * factors).astype(int).tolist()
            factors_by_id[image["id"]] = declared_size / size
        for annotation in document["annotations"] if is_resized else ():
            annotation["bbox"] = (np.tile(factors_by_id[annotation["image_id"]], 2) * annotation["bbox"]).tolist()
            annotation["area"] = annotation["bbox"][2] * annotation["bbox"][3]

    edit_json(file, scale_annotations)
    actual = scan_paths(tmp_path, val_fraction=0).splits["train"].ground_truth
    np.testing.assert_allclose(actual.boxes, expected.boxes)
    np.testing.assert_allclose(actual.area, expected.area)
    messages = [message for _, message in get_findings(check_paths(tmp_path), "wrong_size")]
    assert [message.endswith("its boxes are scaled") for message in messages] == [is_resized] * 20


def test_voc_difficult_defaults_to_false(tmp_path):
    write_voc(tmp_path, tmp_path, generate_samples(1, box_count_range=(4, 5)))
    text = (tmp_path / "img000.xml").read_text("utf-8")
    for value in ("1", "Unspecified", "True"):
        text = text.replace("<object>\n", f"<object><difficult>{value}</difficult>", 1)
    write_file(tmp_path / "img000.xml", text)
    assert scan_paths(tmp_path).splits["train"].ground_truth.difficult.tolist() == [True, False, True, False]


def test_coco_preserves_crowds_areas_masks_and_ids(tmp_path):
    def edit(document):
        document["images"][0]["id"] = "7"
        base = {"image_id": "7", "category_id": 1}
        height, width = document["images"][0]["height"], document["images"][0]["width"]
        runs = [2 * height + 3, 4, height - 4, 4, height * (width - 3) - 7]  # columns 2 and 3, rows 3 to 6
        document["annotations"] = [
            base | {"bbox": [0, 0, 500, 10], "iscrowd": True, "area": 12.5},
            base | {"segmentation": [[5, 0, 10, 6, 4, 12, 0, 7]]},
            base | {"bbox": [2, 3, 2, 4], "segmentation": {"size": [height, width], "counts": runs}},
            base | {"bbox": [1, 1, 2, 2], "segmentation": [[1, 1, 2]]},
        ]

    edit_json(write_coco(tmp_path / "val.json", tmp_path, generate_samples(1)), edit)
    ground_truth = scan_paths(tmp_path).splits["val"].ground_truth
    assert ground_truth.image_ids == ["7"]
    assert ground_truth.boxes.tolist() == [[0, 0, 500, 10], [0, 0, 10, 12], [2, 3, 4, 7], [1, 1, 3, 3]]
    assert ground_truth.crowd.tolist() == [True, False, False, False]
    assert ground_truth.area.tolist() == [12.5, 120, 8, 4]
    assert ground_truth.extremes[1:3].tolist() == [[[5, 0], [0, 7], [4, 12], [10, 6]], [[3, 3], [2, 5], [3, 7], [4, 5]]]
    assert np.isnan(ground_truth.extremes[[0, 3]]).all()
    assert check_paths(tmp_path).counts["bad_mask"] == 1


def test_yolo_polygon_gives_box_and_extremes(tmp_path):
    (sample,) = generate_samples(1)
    write_yolo(tmp_path, tmp_path, [sample])
    write_file(tmp_path / "img000.txt", "0 0.5 0.25 0.75 0.5 0.5 1 0.25 0.5")
    ground_truth, size = scan_paths(tmp_path).splits["train"].ground_truth, np.array([sample.width, sample.height])
    np.testing.assert_allclose(ground_truth.boxes[0], np.tile(size, 2) * [0.25, 0.25, 0.75, 1])
    np.testing.assert_allclose(ground_truth.extremes[0], size * [[0.5, 0.25], [0.25, 0.5], [0.5, 1], [0.75, 0.5]])


def test_scan_crowded_image_keeps_all_boxes(tmp_path):
    crowded = generate_samples(1, box_count_range=(1290, 1291))
    crowded[0].objects = list(dict.fromkeys(crowded[0].objects))
    write_coco(tmp_path / "train.json", tmp_path, crowded)
    assert get_scanned_objects(scan_paths(tmp_path), "train") == get_expected_objects(crowded)


def test_yolo_yaml_no_break_spaces_are_whitespace(tmp_path):
    samples = generate_samples(4)
    root = write_dataset(tmp_path, "yolo", samples, generate_samples(2, 1, "v"))
    write_file(root / "data.yaml", (root / "data.yaml").read_bytes().replace(b": ", ":\N{NO-BREAK SPACE}".encode()))
    assert get_scanned_objects(scan_paths(root), "train") == get_expected_objects(samples)
