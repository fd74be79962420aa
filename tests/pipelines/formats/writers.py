"""Writers for the formats beyond COCO, VOC and YOLO, and assertions on what is read back."""

import csv
import io
import json
from pathlib import Path
from xml.sax.saxutils import quoteattr

from tests.pipelines.datasets import CLASSES, get_expected_objects, get_scanned_objects, write_file, write_images

VISDRONE_CLASSES = ("pedestrian", "car", "motor")
_VISDRONE_IDS = {"pedestrian": 1, "car": 4, "motor": 10}


def assert_splits(scan, **splits):
    assert {split: get_scanned_objects(scan, split) for split in scan.splits} == {
        split: get_expected_objects(samples) for split, samples in splits.items()
    }


def format_cvat_document(body, meta=""):
    labels = "".join(f"<label><name>{name}</name></label>\n" for name in CLASSES)
    task = f"<task>{meta}<labels>{labels}</labels></task>"
    return f"<annotations>\n<version>1.1</version>\n<meta>{task}</meta>\n{body}</annotations>\n"


def format_cvat_images(samples, subset=None):
    subset_attribute = f" subset={quoteattr(subset)}" if subset else ""
    return "".join(
        f'<image id="{id}" name={quoteattr(sample.stem + ".jpg")}{subset_attribute} width="{sample.width}" '
        f'height="{sample.height}">\n'
        + "".join(
            f'<box label="{name}" occluded="0" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>\n'
            for name, x1, y1, x2, y2 in sample.objects
        )
        + "</image>\n"
        for id, sample in enumerate(samples)
    )


def write_cvat(file, image_directory, samples):
    write_images(image_directory, samples)
    return write_file(file, format_cvat_document(format_cvat_images(samples)))


def write_cvat_video(directory, samples):
    """Write `samples` as consecutive frames with one track per object, and rename them accordingly."""
    tracks = ""
    for frame, sample in enumerate(samples):
        sample.stem = f"frame_{frame:06}"
        for name, x1, y1, x2, y2 in sample.objects:
            box = f'xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"'
            tracks += f'<track label="{name}"><box frame="{frame}" outside="0" {box}/>'
            tracks += f'<box frame="{frame + 1}" outside="1" {box}/></track>\n'
    write_images(directory / "images", samples)
    write_file(directory / "annotations.xml", format_cvat_document(tracks))


def write_labelme(label_directory, image_directory, samples):
    write_images(image_directory, samples)
    for sample in samples:
        shapes = [
            {"label": name, "points": [[x2, y1], [x1, y2]], "group_id": None, "shape_type": "rectangle", "flags": {}}
            for name, x1, y1, x2, y2 in sample.objects
        ]
        document = {"version": "5.4.1", "shapes": shapes, "imagePath": f"{Path(sample.stem).name}.jpg"}
        document |= {"imageData": None, "imageHeight": sample.height, "imageWidth": sample.width}
        write_file(label_directory / f"{sample.stem}.json", json.dumps(document, indent=1, ensure_ascii=False))


def write_csv(file, image_directory, samples, has_header=True):
    write_images(image_directory, samples)
    rows = [["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]] if has_header else []
    for sample in samples:
        for name, *box in sample.objects or [("",) * 5]:
            values = [sample.width, sample.height, name, *box] if has_header else [*box, name]
            rows.append([f"{sample.stem}.jpg", *values])
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return write_file(file, text.getvalue())


def write_text_rows(label_directory, image_directory, samples, format):
    write_images(image_directory, samples)
    for sample in samples:
        rows = [_format_row(format, *item) + "\n" for item in sample.objects]
        write_file(label_directory / f"{sample.stem}.txt", "".join(rows))


def _format_row(format, name, x1, y1, x2, y2):
    match format:
        case "visdrone":
            return f"{x1},{y1},{x2 - x1},{y2 - y1},1,{_VISDRONE_IDS[name]},0,0"
        case "kitti":
            return f"{name} 0.00 0 -1.57 {x1}.00 {y1}.00 {x2}.00 {y2}.00 1.6 1.8 3.6 -16.5 2.3 58.4 1.57"
        case "xywh":
            return f"{name} {x1} {y1} {x2 - x1} {y2 - y1}"
    return f"{name} {x1} {y1} {x2} {y2}"
