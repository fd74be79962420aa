"""The fields of COCO, VOC, CVAT, LabelMe and CSV annotations that change a box's meaning."""

import json
from dataclasses import replace

import numpy as np
import pytest

from detlab_pipelines.checks.annotations import read_annotations
from detlab_pipelines.errors import DataError
from detlab_pipelines.source import Source
from tests.pipelines.datasets import (
    Sample,
    check_paths,
    edit_json,
    encode_image,
    generate_image,
    generate_samples,
    get_findings,
    get_scanned_objects,
    scan_paths,
    write_coco,
    write_devkit,
    write_file,
    write_images,
    write_voc,
)
from tests.pipelines.formats.writers import assert_splits, format_cvat_document, write_csv, write_cvat, write_labelme

TRAIN, VAL = generate_samples(5), generate_samples(3, 1, "v")
SQUARE = Sample("a", 64, 64, [], encode_image(generate_image(np.random.default_rng(0), 64, 64)))


def scan_file(root, name, text):
    """Return the ground truth of one 64 x 64 image, a.jpg, whose annotation file has `text`."""
    write_images(root, [SQUARE])
    write_file(root / name, text)
    return scan_paths(root, val_fraction=0).splits["train"].ground_truth


def format_bndbox(*corners):
    return "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(*corners)


@pytest.mark.parametrize(
    ("fields", "box", "crowd"),
    [
        ({"attributes": {"occluded": False, "rotation": 90.0}}, [28, 12, 36, 52], False),
        ({"attributes": {"rotation": -45}}, [32 - 12 * 2**0.5] * 2 + [32 + 12 * 2**0.5] * 2, False),
        ({"attributes": {"rotation": 0.0}, "ignore": 0}, [12, 28, 52, 36], False),
        ({"attributes": ["parked"]}, [12, 28, 52, 36], False),
        ({"ignore": 1}, [12, 28, 52, 36], True),
        ({"attributes": {"ignore": "true"}}, [12, 28, 52, 36], True),
        ({"bbox": [12, 28, 52, 36], "bbox_mode": 0}, [12, 28, 52, 36], False),
    ],
)
def test_coco_rotation_ignore_and_mode_are_applied(tmp_path, fields, box, crowd):
    file = write_coco(
        tmp_path / "train.json", tmp_path, [replace(SQUARE, objects=[("cat", 12, 28, 52, 36), ("dog", 1, 1, 5, 5)])]
    )
    edit_json(file, lambda document: document["annotations"][0].update(fields))
    ground_truth = scan_paths(tmp_path).splits["train"].ground_truth
    np.testing.assert_allclose(ground_truth.boxes[0], box)
    assert ground_truth.crowd.tolist() == [crowd, False]


def test_voc_several_boxes_rotation_and_ignore_are_applied(tmp_path):
    rotation = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    objects = [
        format_bndbox(5, 5, 20, 20) + format_bndbox(25, 25, 40, 40) + format_bndbox(45, 45, 60, 60),
        format_bndbox(13, 29, 52, 36) + rotation,
        format_bndbox(1, 1, 9, 9) + "<ignore>1</ignore>",
        f"<robndbox><cx>30</cx><cy>30</cy><w>20</w><h>10</h><angle>{np.pi / 2}</angle></robndbox>",
    ]
    text = "".join(f"<object><name>cat</name>{item}</object>" for item in objects)
    ground_truth = scan_file(tmp_path, "a.xml", f"<annotation>{text}</annotation>")
    assert ground_truth.boxes.tolist() == [
        [4, 4, 20, 20],
        [24, 24, 40, 40],
        [44, 44, 60, 60],
        [28, 12, 36, 52],
        [0, 0, 9, 9],
        [25, 20, 35, 40],
    ]
    assert ground_truth.crowd.tolist() == [False, False, False, False, True, False]


def test_voc_files_outside_image_sets_are_reported(tmp_path):
    write_devkit(tmp_path, train=TRAIN, val=VAL)
    write_voc(tmp_path / "Annotations", tmp_path / "JPEGImages", [SQUARE])
    assert ("Annotations", "has files that no split uses: a.xml") in get_findings(check_paths(tmp_path), "unused")


def test_voc_images_in_directory_named_mask_are_read(tmp_path):
    write_voc(tmp_path / "Annotations", tmp_path / "photos/mask", TRAIN[:3])
    write_voc(tmp_path / "Annotations", tmp_path / "photos/bare", TRAIN[3:])
    assert_splits(scan_paths(tmp_path, val_fraction=0), train=TRAIN)


@pytest.mark.parametrize("write", [write_voc, write_labelme])
def test_scan_image_without_label_file_is_left_out_or_background(tmp_path, write):
    write(tmp_path, tmp_path, TRAIN)
    write_images(tmp_path, [SQUARE])
    assert_splits(scan_paths(tmp_path, val_fraction=0), train=TRAIN)
    assert [file for file, _ in get_findings(check_paths(tmp_path), "missing_label")] == ["a.jpg"]
    assert_splits(scan_paths(tmp_path, val_fraction=0, missing_labels="background"), train=[*TRAIN, SQUARE])


def test_cvat_every_shape_with_an_extent_gives_a_box(tmp_path):
    shapes = """
        <box label="cat" xtl="12" ytl="28" xbr="52" ybr="36" rotation="90.00"/>
        <box label="cat" xtl="1" ytl="1" xbr="9" ybr="9"><attribute name="ignore">true</attribute></box>
        <polygon label="dog" points="5,0;10,6;4,12" group_id="1"/>
        <polygon label="dog" points="20,20;30,21;25,40" group_id="1"/>
        <ellipse label="cat" cx="30" cy="30" rx="10" ry="5" rotation="90"/>
        <mask label="cat" rle="0, 6" left="2" top="3" width="2" height="3"/>
        <polyline label="cat" points="1,1;5,5"/>
        <tag label="day"/>"""
    ground_truth = scan_file(tmp_path, "annotations.xml", format_cvat_document(f'<image name="a.jpg">{shapes}</image>'))
    expected = [[28, 12, 36, 52], [1, 1, 9, 9], [4, 0, 30, 40], [25, 20, 35, 40], [2, 3, 4, 6]]
    np.testing.assert_allclose(ground_truth.boxes, expected)
    assert ground_truth.crowd.tolist() == [False, True, False, False, False]
    assert ground_truth.extremes[2].tolist() == [[5, 0], [4, 12], [25, 40], [30, 21]]
    assert get_findings(check_paths(tmp_path), "unsupported_shape") == [
        ("annotations.xml", "shape 7 of a.jpg ('cat', polyline) has no box")
    ]


def test_cvat_track_is_interpolated_and_ends_outside(tmp_path):
    track = """<track id="0" label="cat">
        <box frame="1" outside="0" xtl="0" ytl="0" xbr="10" ybr="10"/>
        <box frame="3" outside="0" xtl="10" ytl="4" xbr="30" ybr="20"/>
        <box frame="4" outside="1" xtl="10" ytl="4" xbr="30" ybr="20"/></track>"""
    meta = "<start_frame>0</start_frame><stop_frame>4</stop_frame>"
    write_file(tmp_path / "annotations.xml", format_cvat_document(track, meta))
    with pytest.raises(DataError, match=r"frame_000001 was not found.*'Save images'"):
        scan_paths(tmp_path)
    write_images(tmp_path / "images", [replace(SQUARE, stem=f"frame_{frame:06}") for frame in range(6)])
    objects = [item[3] for item in get_scanned_objects(scan_paths(tmp_path, val_fraction=0), "train")]
    assert objects == [[], [("cat", 0, 0, 10, 10)], [("cat", 5, 2, 20, 15)], [("cat", 10, 4, 30, 20)], []]


def test_labelme_every_shape_with_an_extent_gives_a_box(tmp_path):
    shapes = [
        {"label": "cat", "shape_type": "rectangle", "points": [[20, 5], [10, 15]]},
        {"label": "cat", "shape_type": "rectangle", "points": [[1, 1], [9, 1], [9, 7], [1, 7]], "difficult": True},
        {"label": "dog", "points": [[5, 0], [10, 6], [4, 12]], "group_id": 0},
        {"label": "dog", "shape_type": "polygon", "points": [[20, 20], [30, 21], [25, 40]], "group_id": 0},
        {"label": "cat", "shape_type": "circle", "points": [[30, 30], [33, 34]], "group_id": 0},
        {"label": "cat", "shape_type": "mask", "points": [[2, 3], [3, 5]]},
        {"label": "nose", "shape_type": "point", "points": [[2, 3]]},
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[50, 50], [60, 60]]},
    ]
    ground_truth = scan_file(tmp_path, "a.json", json.dumps({"shapes": shapes, "imagePath": "..\\old\\a.jpg"}))
    expected = [[10, 5, 20, 15], [1, 1, 9, 7], [4, 0, 30, 40], [25, 25, 35, 35], [2, 3, 4, 6], *[[50, 50, 60, 60]] * 2]
    assert ground_truth.boxes.tolist() == expected
    assert np.flatnonzero(ground_truth.crowd).tolist() == [5, 6]
    assert np.flatnonzero(ground_truth.difficult).tolist() == [1]
    assert get_findings(check_paths(tmp_path), "unsupported_shape") == [
        ("a.json", "shape 7 ('nose', point) has no box")
    ]


def test_labelme_empty_file_is_reported(tmp_path):
    write_labelme(tmp_path, tmp_path, TRAIN)
    write_file(tmp_path / "img000.json", "")
    assert_splits(scan_paths(tmp_path, val_fraction=0), train=TRAIN[1:])
    assert [file for file, _ in get_findings(check_paths(tmp_path), "bad_annotation")] == ["img000.json"]


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\n\na.jpg,64,64,cat,1.5,2,30,40\n",
        ",Label,X_Min,X_Max,Y_Min,Y_Max,Image Name\r\n0,cat,1.5,30,2,40,C:\\set\\a.jpg\r\n",
        "My labels\nfilename;class;xmin;ymin;xmax;ymax\na.jpg;cat;1,5;2;30;40\n;;;;;\n",
        "image_id\tclass\tx1\ty1\tx2\ty2\na\tcat\t1.5\t2\t30\t40",
        "a.jpg,1.5,2,30,40,cat\n",
        "a.jpg,1.5,2,30,40,cat,\n",
    ],
)
def test_csv_columns_are_found_by_name(tmp_path, text):
    assert scan_file(tmp_path, "boxes.csv", text).boxes.tolist() == [[1.5, 2, 30, 40]]


def test_csv_split_column_decides_and_detections_are_unused(tmp_path):
    header, *rows = write_csv(tmp_path / "all.csv", tmp_path, TRAIN + VAL).read_text("utf-8").splitlines()
    text = "".join(f"{row},{'valid' if row[0] == 'v' else 'train'}\n" for row in rows)
    write_file(tmp_path / "all.csv", f"{header},split\n{text}")
    write_file(tmp_path / "test.csv", f"{header},score\n{rows[0]},0.9\n")
    assert_splits(scan_paths(tmp_path), train=TRAIN, val=VAL)


def test_csv_angle_column_raises(tmp_path):
    with pytest.raises(DataError, match=r"a.csv: has a rotation or angle column.*rows 2"):
        scan_file(tmp_path, "a.csv", "file,class,x1,y1,x2,y2,angle\na.jpg,cat,1,2,30,40,1.2")


@pytest.mark.parametrize(("write", "suffix"), [(write_csv, ".csv"), (write_cvat, ".xml")])
def test_scan_single_file_is_read_and_damaged_val_raises(tmp_path, write, suffix):
    write(tmp_path / f"train{suffix}", tmp_path / "images", TRAIN)
    file = write(tmp_path / f"val{suffix}", tmp_path / "images", VAL)
    assert_splits(scan_paths(file), val=VAL)
    write_file(file, "")
    with pytest.raises(DataError, match=f"val{suffix}: is empty"):
        scan_paths(tmp_path)
    write_file(file, "404 Not Found")
    with pytest.raises(DataError, match=f"val{suffix}: is not in the format of train{suffix}"):
        scan_paths(tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "text"),
    [
        ("DOTA", "labelTxt/a.txt", "imagesource:GoogleEarth\ngsd:0.1\n1 1 9 1 9 9 1 9 plane 0\n"),
        ("DOTA", "labels/a.txt", "1 1 9 1 9 9 1 9 small-vehicle 0\n"),
        ("MOT or VisDrone video tracks", "gt/gt.txt", "1,1,912,484,97,109,0,7,0.5\n"),
        ("Keras YOLO text", "_annotations.txt", "a.jpg 1,2,30,40,0 5,5,9,9,1\n"),
        ("TFRecord", "train.tfrecord", "\x01\0\0"),
        ("CreateML JSON", "train.json", '[{"image": "a.jpg", "annotations": [{"coordinates": {"x": 1}}]}]'),
        ("Label Studio JSON", "p.json", '[{"annotations": [{"result": [{"original_width": 64}]}]}]'),
        ("VIA JSON", "via.json", '{"a.jpg1": {"regions": [{"shape_attributes": {"name": "rect"}}]}}'),
        ("Supervisely JSON", "ann/a.jpg.json", '{"objects": [{"classTitle": "cat"}]}'),
        ("Open Images CSV", "b.csv", "ImageID,LabelName,XMin,XMax,YMin,YMax\na,/m/01,0,1,0,1\n"),
        ("LabelMe XML", "a.xml", "<annotation><object><polygon><pt><x>1</x></pt></polygon></object></annotation>"),
    ],
)
def test_scan_unsupported_format_is_named(tmp_path, name, file, text):
    with pytest.raises(DataError, match=rf"has {name} \(.*\), which cannot be read as annotations"):
        scan_file(tmp_path, file, text)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("coco-pose", {"train": (40, 42), "val": (20, 28)}),
        ("kitti-tiny", {"train": (24, 180), "val": (10, 73)}),
        ("visdrone-tiny", {"train": (160, 8557), "val": (50, 3472)}),
        ("metrics/coco-100", {None: (100, 830)}),
        ("metrics/voc-7", {None: (7, 15)}),
    ],
)
def test_read_annotations_real_dataset_has_expected_counts(real_data, name, expected):
    for split, counts in expected.items():
        ground_truth = read_annotations(Source.from_data(real_data / name), split).ground_truth
        assert (len(ground_truth), (~ground_truth.crowd).sum()) == counts
