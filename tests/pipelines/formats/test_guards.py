"""Size limits, path confinement and malformed annotations."""

import os
import re
import struct
import zlib

import numpy as np
import pytest

from detlab_pipelines.errors import DataError
from detlab_pipelines.limits import MAX_BOXES_PER_IMAGE, MAX_JSON_BYTES, MAX_TEXT_BYTES
from tests.pipelines.datasets import (
    check_paths,
    edit_json,
    generate_samples,
    get_findings,
    scan_paths,
    write_coco,
    write_dataset,
    write_file,
    write_images,
    write_voc,
)

SAMPLES = generate_samples(6)


@pytest.mark.parametrize("prefix", ["../private/", "..\\private\\", "{tmp}/private/", "file://{tmp}/private/"])
def test_scan_annotation_paths_stay_inside_source(tmp_path, prefix):
    write_coco(tmp_path / "set/train.json", tmp_path / "private", SAMPLES, prefix=prefix.format(tmp=tmp_path))
    report = check_paths(tmp_path / "set")
    assert (report.usable, report.splits, report.counts["missing_image"]) == (False, {}, 6)


def test_scan_external_links_require_follow_links(tmp_path):
    write_coco(tmp_path / "set/train.json", tmp_path / "elsewhere", SAMPLES)
    (tmp_path / "set/images").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/loop").symlink_to(tmp_path / "set")
    with pytest.raises(DataError, match=r"images: leads out of the given directories.*--follow-links"):
        scan_paths(tmp_path / "set")
    assert len(scan_paths(tmp_path / "set", follow_links=True, val_fraction=0).splits["train"].ground_truth) == 6


@pytest.mark.parametrize("entity", ['SYSTEM "file://{tmp}/note.md"', '"inner"'])
def test_scan_xml_entities_are_not_expanded(tmp_path, entity):
    write_file(tmp_path / "note.md", "inner")
    write_voc(tmp_path / "set", tmp_path / "set", SAMPLES)
    file = tmp_path / "set/img000.xml"
    doctype = f"<!DOCTYPE annotation [<!ENTITY e {entity.format(tmp=tmp_path)}>]>"
    write_file(file, doctype + file.read_text("utf-8").replace("<name>", "<name>&e;"))
    report = check_paths(tmp_path / "set")
    assert "inner" not in report.model_dump_json()
    assert get_findings(report, "bad_annotation") == [
        ("img000.xml", "uses XML entities, which are never expanded. Write their text out.")
    ]


def test_scan_too_many_pixels_raises(tmp_path):
    def build_png_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    write_voc(tmp_path, tmp_path, SAMPLES)
    header = struct.pack(">IIBBBBB", 30_000, 30_000, 8, 2, 0, 0, 0)
    write_file(
        tmp_path / "img003.jpg", b"\x89PNG\r\n\x1a\n" + build_png_chunk(b"IHDR", header) + build_png_chunk(b"IDAT", b"")
    )
    with pytest.raises(DataError, match=r"img003.jpg: exceeds the limit of 400,000,000 pixels"):
        scan_paths(tmp_path)


def test_scan_too_many_boxes_raises(tmp_path):
    write_images(tmp_path, SAMPLES)
    file = write_coco(tmp_path / "train.json", None, SAMPLES)
    edit_json(
        file, lambda document: document.update(annotations=document["annotations"][:1] * (MAX_BOXES_PER_IMAGE + 1))
    )
    with pytest.raises(DataError, match=r"train.json: has 20,001 boxes for img000.jpg; the limit is 20,000"):
        scan_paths(tmp_path)


@pytest.mark.parametrize(
    ("format", "name", "limit"),
    [
        ("coco", "annotations/instances_val2017.json", MAX_JSON_BYTES),
        ("voc", "Annotations/img001.xml", MAX_TEXT_BYTES),
        ("yolo", "labels/train/img001.txt", MAX_TEXT_BYTES),
    ],
)
def test_scan_oversized_annotation_file_raises(tmp_path, format, name, limit):
    file = write_dataset(tmp_path, format, SAMPLES, generate_samples(2, 1, "v")) / name
    os.truncate(file, limit + 1)  # sparse, so it uses no disk space
    with pytest.raises(DataError, match=f"{name}: exceeds the limit"):
        scan_paths(tmp_path)
    file.unlink()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_check_fuzzed_annotations_never_crashes(tmp_path, format):
    invalid_tokens = [
        "",
        "null",
        "-1",
        "0",
        "1e999",
        "1e300",
        "9" * 30,
        "NaN",
        "true",
        '""',
        '"x"',
        "[]",
        "[[]]",
        "{}",
        "[1]",
        "\0",
    ]
    write_dataset(tmp_path, format, SAMPLES[:2], generate_samples(1, 1, "v"))
    if format == "coco":
        masks = [[[1, 1, 5, 1, 3, 4]], {"size": [4, 4], "counts": [5, 2, 9]}, {"size": [4, 4], "counts": "529"}]
        for file in tmp_path.rglob("*.json"):
            edit_json(
                file,
                lambda document: [
                    annotation.update(segmentation=mask, area=3)
                    for annotation, mask in zip(document["annotations"], masks, strict=False)
                ],
            )
    files = sorted(file for file in tmp_path.rglob("*.*") if file.suffix != ".jpg")
    rng = np.random.default_rng(0)
    for _ in range(60):
        file = files[rng.integers(len(files))]
        text = file.read_text("utf-8")
        token = rng.choice(list(re.finditer(r'"[^"]*"|[\w.]+' + rng.choice(["", r"|\[[^][]*\]"]), text)))
        write_file(
            file, text[: token.start()] + invalid_tokens[rng.integers(len(invalid_tokens))] + text[token.end() :]
        )
        report = check_paths(tmp_path)
        assert report.usable != any(finding.level == "error" for finding in report.findings)
        if report.usable:
            for split_data in scan_paths(tmp_path).splits.values():
                boxes = split_data.ground_truth.boxes
                assert np.isfinite(split_data.ground_truth.area).all()
                assert (boxes[:, 2:] > boxes[:, :2]).all()
        write_file(file, text)
