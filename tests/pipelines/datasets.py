"""Small generated datasets, written in each format and read back."""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

from detlab_pipelines.checks.dataset_scan import scan_dataset
from detlab_pipelines.checks.report import check_dataset
from detlab_pipelines.findings import Findings
from detlab_pipelines.formats.listing import list_source_files
from detlab_pipelines.source import Source

CLASSES = ("cat", "crème brûlée", "dog")


@dataclass
class Sample:
    stem: str
    height: int
    width: int
    objects: list  # class name, x1, y1, x2, y2
    content: bytes


def encode_image(image, format="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def generate_image(rng, height, width):
    return Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((width, height), Image.Resampling.BICUBIC)


def generate_samples(num_samples, seed=0, prefix="img", box_count_range=(1, 4), classes=CLASSES):
    rng = np.random.default_rng(seed)
    samples = []
    for index in range(num_samples):
        height, width = rng.integers(40, 90, 2).tolist()
        objects = []
        for offset in range(rng.integers(*box_count_range)):
            x1, y1 = rng.integers(0, [width - 4, height - 4]).tolist()
            x2, y2 = rng.integers([x1 + 2, y1 + 2], [width + 1, height + 1]).tolist()
            objects.append((classes[(index + offset) % len(classes)], x1, y1, x2, y2))
        samples.append(
            Sample(f"{prefix}{index:03}", height, width, objects, encode_image(generate_image(rng, height, width)))
        )
    return samples


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_images(directory, samples):
    for sample in samples:
        write_file(directory / f"{sample.stem}.jpg", sample.content)


def write_coco(file, image_directory, samples, ids=None, prefix=""):
    ids = ids or {name: 10 * index + 1 for index, name in enumerate(CLASSES)}
    if image_directory:
        write_images(image_directory, samples)
    objects = [(image_id, *annotation) for image_id, sample in enumerate(samples, 1) for annotation in sample.objects]
    document = {
        "images": [
            {"id": image_id, "file_name": f"{prefix}{sample.stem}.jpg", "height": sample.height, "width": sample.width}
            for image_id, sample in enumerate(samples, 1)
        ],
        "annotations": [
            {"id": id, "image_id": image_id, "category_id": ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": 0}
            for id, (image_id, name, x1, y1, x2, y2) in enumerate(objects, 1)
        ],
        "categories": [{"id": id, "name": name} for name, id in ids.items()],
    }
    return write_file(file, json.dumps(document, indent=1, ensure_ascii=False))


def edit_json(file, edit):
    document = json.loads(file.read_bytes())
    edit(document)
    write_file(file, json.dumps(document))


def write_voc(xml_directory, image_directory, samples):
    write_images(image_directory, samples)
    for sample in samples:
        objects = "".join(
            f"<object>\n<name>{escape(name)}</name>\n<bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
            f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>\n</object>\n"
            for name, x1, y1, x2, y2 in sample.objects
        )
        size = f"<size><width>{sample.width}</width><height>{sample.height}</height></size>"
        text = f"<annotation>\n<filename>{Path(sample.stem).name}.jpg</filename>\n{size}\n{objects}</annotation>\n"
        write_file(xml_directory / f"{sample.stem}.xml", text)


def write_devkit(directory, **image_sets):
    for name, samples in image_sets.items():
        write_voc(directory / "Annotations", directory / "JPEGImages", samples)
        write_file(directory / "ImageSets/Main" / f"{name}.txt", "".join(f"{sample.stem}\n" for sample in samples))


def write_yolo(label_directory, image_directory, samples):
    write_images(image_directory, samples)
    for sample in samples:
        width, height = sample.width, sample.height
        rows = [
            f"{CLASSES.index(name)} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} "
            f"{(x2 - x1) / width} {(y2 - y1) / height}\n"
            for name, x1, y1, x2, y2 in sample.objects
        ]
        write_file(label_directory / f"{sample.stem}.txt", "".join(rows))


def write_dataset(root, format, train, val):
    """Write `train` and `val` to `root` in the official layout of `format`, and return `root`."""
    if format == "voc":
        write_devkit(root, train=train, val=val)
    for split, samples in (("train", train), ("val", val)):
        if format == "coco":
            write_coco(root / f"annotations/instances_{split}2017.json", root / f"{split}2017", samples)
        elif format == "yolo":
            write_yolo(root / "labels" / split, root / "images" / split, samples)
            write_file(root / "data.yaml", f"train: images/train\nval: images/val\nnames: [{', '.join(CLASSES)}]\n")
    return root


def scan_paths(*paths, **options):
    source, findings = Source(paths=paths, **options), Findings()
    scan = scan_dataset(source, list_source_files(source), findings)
    findings.raise_for_errors()
    return scan


def check_paths(*paths, **options):
    return check_dataset(Source(paths=paths, **options))


def get_findings(report, kind):
    return [(Path(finding.file).name, finding.message) for finding in report.findings if finding.kind == kind]


def get_scanned_objects(scan, split):
    """Return the images and objects of `split`, in the form of `get_expected_objects`."""
    ground_truth = scan.splits[split].ground_truth
    objects = {index: [] for index in range(len(ground_truth))}
    for index, label, box in zip(
        ground_truth.image_index, ground_truth.labels, ground_truth.boxes.round(6).tolist(), strict=True
    ):
        objects[index].append((scan.categories[label].name, *box))
    return sorted(
        (Path(file).stem, *ground_truth.sizes[index].tolist(), objects[index])
        for index, file in enumerate(ground_truth.files)
    )


def get_expected_objects(samples):
    return sorted((Path(sample.stem).name, sample.height, sample.width, sample.objects) for sample in samples)
