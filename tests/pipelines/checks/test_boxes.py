from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from detlab_pipelines.errors import DataError
from detlab_pipelines.images import decode_upright_rgb
from tests.pipelines.datasets import (
    Sample,
    check_paths,
    edit_json,
    encode_image,
    generate_samples,
    get_expected_objects,
    get_findings,
    get_scanned_objects,
    scan_paths,
    write_coco,
    write_file,
    write_voc,
    write_yolo,
)

SAMPLES = generate_samples(20)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bbox": [5, 5, 0, 9]}, "has no area"),
        ({"bbox": [9, 9, -3, 4]}, "is inverted"),
        ({"bbox": [500, 5, 10, 10]}, "lies outside the image"),
        ({"bbox": [-20, 5, 20, 10]}, "lies outside the image"),
        ({"bbox": [1, 2, float("nan"), 4]}, "is not four numbers"),
        ({"bbox": [1, 2, 3]}, "is not four numbers"),
        ({"bbox": None}, "is not four numbers"),
        ({"category_id": 99}, "has no known class"),
        ({"image_id": 99}, "belongs to no listed image"),
    ],
)
def test_scan_one_bad_box_is_skipped_and_reported(tmp_path, change, cause):
    file = write_coco(tmp_path / "val.json", tmp_path, SAMPLES)
    edit_json(
        file, lambda document: document["annotations"].insert(3, document["annotations"][0] | {"id": 777} | change)
    )
    scan = scan_paths(tmp_path)
    assert get_scanned_objects(scan, "val") == get_expected_objects(SAMPLES)
    (note,) = scan.notes
    assert note.startswith("Bad boxes, left out: 1 (first: val.json: annotation 777")
    assert cause in note
    with pytest.raises(DataError, match=r"1 of the \d+ boxes in \w+ cannot be used"):
        scan_paths(tmp_path, max_bad=0)


def test_scan_voc_point_box_has_no_area(tmp_path):
    write_voc(tmp_path, tmp_path, [*SAMPLES, replace(SAMPLES[0], stem="click", objects=[("cat", 4, 4, 5, 5)])])
    assert get_findings(check_paths(tmp_path), "bad_box") == [
        ("click.xml", "object 1 ('cat', 5 5 5 5) has no area, in click.jpg")
    ]


def test_scan_many_bad_boxes_raises(tmp_path):
    file = write_coco(tmp_path / "val.json", tmp_path, SAMPLES)
    edit_json(file, lambda document: [sample.update(category_id=0) for sample in document["annotations"][:10]])
    with pytest.raises(DataError, match=r"val.json: 10 of the \d+ boxes in \w+ cannot be used.*--max-bad"):
        scan_paths(tmp_path)
    assert check_paths(tmp_path, max_bad=0.5).usable


def test_scan_coco_boxes_are_never_read_as_corners(tmp_path):
    sample = Sample("a", 400, 100, [("cat", 53, 89, 60, 315)], encode_image(Image.new("RGB", (100, 400))))
    file = write_coco(tmp_path / "val.json", tmp_path, [sample])
    assert "".join(file.read_text("utf-8").split()).count("[53,89,7,226]") == 1
    assert get_scanned_objects(scan_paths(tmp_path), "val") == get_expected_objects([sample])


def transform_samples(change):
    return [
        replace(sample, objects=[(name, *change(sample, *box)) for name, *box in sample.objects]) for sample in SAMPLES
    ]


def write_flat_coco(root, samples):
    write_coco(root / "all.json", root, samples)


def write_flat_voc(root, samples):
    write_voc(root, root, samples)


def write_flat_yolo(root, samples):
    write_yolo(root, root, samples)


@pytest.mark.parametrize(
    ("write", "change", "hint"),
    [
        (write_flat_coco, lambda sample, x1, y1, x2, y2: (x1, y1, x1 + x2, y1 + y2), "look like x1 y1 x2 y2"),
        (
            write_flat_coco,
            lambda sample, *box: np.divide(box, [sample.width, sample.height] * 2).tolist(),
            "must be in pixels",
        ),
        (write_flat_voc, lambda sample, x1, y1, x2, y2: (x1, y1, x2 - x1, y2 - y1), "look like x y width height"),
        (
            write_flat_yolo,
            lambda sample, *box: np.multiply(box, [sample.width, sample.height] * 2).tolist(),
            "look like pixels",
        ),
    ],
)
def test_scan_wrong_box_format_raises_with_hint(tmp_path, write, change, hint):
    write(tmp_path, transform_samples(change))
    with pytest.raises(DataError, match=hint):
        scan_paths(tmp_path)


def test_scan_overhanging_boxes_are_kept_unclipped(tmp_path):
    samples = transform_samples(
        lambda sample, x1, y1, x2, y2: (x1, y1, x2, sample.height + 30) if x1 % 2 else (-9, y1, x2, y2)
    )
    write_flat_coco(tmp_path, samples)
    assert get_scanned_objects(scan_paths(tmp_path, val_fraction=0), "train") == get_expected_objects(samples)


def encode_marked_image(orientation):
    """Return a PNG that is stored 60 wide and 40 high, with a white rectangle."""
    stored = Image.new("RGB", (60, 40))
    stored.paste("white", (8, 4, 24, 12))
    return encode_image(stored, "PNG", orientation=orientation)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_scan_stored_frame_boxes_follow_exif_orientation(tmp_path, orientation):
    content = encode_marked_image(orientation)
    file = write_coco(tmp_path / "val.json", tmp_path, [Sample("a", 40, 60, [("cat", 8, 4, 24, 12)], content)])
    edit_json(file, lambda document: document["annotations"][0].update(segmentation=[[10, 4, 24, 5, 20, 12, 8, 9]]))
    is_resolved_by_size = orientation >= 5
    ground_truth = scan_paths(tmp_path, exif="upright" if is_resolved_by_size else "stored").splits["val"].ground_truth
    upright = decode_upright_rgb(content)
    assert ground_truth.sizes.tolist() == [[upright.height, upright.width]]
    assert tuple(ground_truth.boxes[0]) == upright.getbbox()
    top, left, bottom, right = ground_truth.extremes[0]
    assert (left[0], top[1], right[0], bottom[1]) == upright.getbbox()
    assert ("orientation" in check_paths(tmp_path).counts) != is_resolved_by_size


def test_scan_upright_frame_boxes_are_unchanged(tmp_path):
    box = decode_upright_rgb(encode_marked_image(6)).getbbox()
    write_flat_voc(tmp_path, [Sample("a", 60, 40, [("cat", *box)], encode_marked_image(6))])
    scan = scan_paths(tmp_path)
    assert (tuple(scan.splits["train"].ground_truth.boxes[0]), scan.notes) == (box, [])


def test_scan_yolo_rotated_image_warns(tmp_path):
    box = decode_upright_rgb(encode_marked_image(6)).getbbox()
    write_flat_yolo(tmp_path, [Sample("a", 60, 40, [("cat", *box)], encode_marked_image(6))])
    np.testing.assert_allclose(scan_paths(tmp_path).splits["train"].ground_truth.boxes[0], box)
    ((file, message),) = get_findings(check_paths(tmp_path), "orientation")
    assert file == "a.jpg"
    assert "--exif stored" in message


def test_scan_few_bad_files_are_skipped_and_unmodified(tmp_path):
    write_flat_voc(tmp_path, SAMPLES)
    write_file(tmp_path / "img000.jpg", SAMPLES[0].content[:-40])
    (tmp_path / "img001.jpg").unlink()
    write_file(tmp_path / "img002.xml", "<annotation><object>")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    report = check_paths(tmp_path)
    reported_files = [get_findings(report, kind)[0][0] for kind in ("damaged_image", "missing_image", "bad_annotation")]
    assert (report.usable, reported_files) == (True, ["img000.jpg", "img001.xml", "img002.xml"])
    assert get_scanned_objects(scan_paths(tmp_path, val_fraction=0), "train") == get_expected_objects(SAMPLES[3:])
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    with pytest.raises(DataError, match=r"(?s)3 of the 20 images in \w+ cannot be used.*img000.jpg: is damaged"):
        scan_paths(tmp_path, max_bad=0)


def test_scan_bad_fraction_is_counted_per_split(tmp_path):
    for sample in SAMPLES:
        write_flat_voc(tmp_path / sample.stem, [sample])
    write_file(tmp_path / "img004/img004.jpg", b"")
    assert check_paths(tmp_path).usable
