"""Random datasets, with random file and directory names, read back with the same splits and boxes."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from detlab_pipelines.formats.annotation_set import infer_split
from tests.pipelines.datasets import (
    CLASSES,
    generate_samples,
    scan_paths,
    write_coco,
    write_devkit,
    write_file,
    write_voc,
    write_yolo,
)
from tests.pipelines.formats.writers import (
    VISDRONE_CLASSES,
    assert_splits,
    format_cvat_document,
    format_cvat_images,
    write_csv,
    write_cvat,
    write_cvat_video,
    write_labelme,
    write_text_rows,
)

# Names that a reader could mistake for something else.
SPECIAL_NAMES = "license notes README classes labels images train val test data obj annotations masks a.png 0 %41 #1"
NAMES = st.sampled_from(SPECIAL_NAMES.split()) | st.text("abZé猫019 ._-()[]#%'+,=", min_size=1, max_size=8).filter(
    lambda name: name == name.strip() and name[0] != "."
)
NEUTRAL_NAMES = NAMES.filter(lambda name: not infer_split(name))
SPLIT_NAMES = {"train": ["train", "Training", "train2017"], "val": ["val", "valid", "Validation"], "test": ["test"]}


@dataclass
class RandomDataset:
    splits: dict  # samples by split
    split_names: dict  # a name that identifies each split
    free_names: dict  # a name for each split that only a declaration connects to it, or that names another split
    neutral_name: str  # names no split

    def iter_named(self):
        return ((self.split_names[split], samples) for split, samples in self.splits.items())

    def iter_free(self):
        return ((split, self.free_names[split], samples) for split, samples in self.splits.items())


@st.composite
def generate_dataset(draw, classes, has_shared_stems):
    splits = ["train", "val", "test"][: draw(st.integers(2, 3))]
    stems = draw(st.lists(NAMES, min_size=9, max_size=9, unique_by=str.casefold))
    samples_by_split = {}
    for index, split in enumerate(splits):
        samples = generate_samples(draw(st.integers(1, 3)), draw(st.integers(0, 999)) * 3 + index, classes=classes)
        for sample, stem in zip(samples, stems[0 if has_shared_stems else 3 * index :], strict=False):
            sample.stem, sample.objects = stem, list(dict.fromkeys(sample.objects))
        for sample in samples[1:]:
            sample.objects = sample.objects[: draw(st.integers(0, 3))]
        samples_by_split[split] = samples
    free_names = draw(st.lists(NAMES, min_size=3, max_size=3, unique_by=str.casefold))
    split_names = {split: draw(st.sampled_from(SPLIT_NAMES[split])) for split in splits}
    return RandomDataset(
        samples_by_split, split_names, dict(zip(splits, free_names, strict=False)), draw(NEUTRAL_NAMES)
    )


def write_yaml(file, entries, **fields):
    return write_file(file, json.dumps({**fields, **entries, "names": CLASSES}, ensure_ascii=False))


def write_list(file, prefix, samples):
    write_file(file, "".join(f"{prefix}{sample.stem}.jpg\n" for sample in samples))


def write_declared_directories(root, dataset):
    for _, name, samples in dataset.iter_free():
        write_yolo(root / name / "labels", root / name / "images", samples)
    write_yaml(root / "data.yaml", {split: f"{name}/images" for split, name in dataset.free_names.items()})


def write_declared_roboflow(root, dataset):
    write_declared_directories(root / "export", dataset)
    write_yaml(root / "export/data.yaml", {split: f"../{name}/images" for split, name in dataset.free_names.items()})


def write_declared_elsewhere(root, dataset):
    for _, name, samples in dataset.iter_free():
        write_yolo(root / f"set/labels/d{name}", root / f"set/images/d{name}", samples)
    entries = {split: f"images/d{name}" for split, name in dataset.free_names.items()}
    return write_yaml(root / f"config/{dataset.neutral_name}.yml", entries, path="../set")


def write_declared_mixture(root, dataset):
    """Declare each split as a directory with its first image, and a list with the others."""
    entries = {}
    for split, name, samples in dataset.iter_free():
        write_yolo(root / f"labels/d{name}", root / f"images/d{name}", samples[:1])
        write_yolo(root / f"labels/e{name}", root / f"images/e{name}", samples[1:])
        write_list(root / f"{name}.txt", f"./images/e{name}/", samples[1:])
        entries[split] = [f"images/d{name}", f"{name}.txt"][: len(samples)]
    write_yaml(root / f"{dataset.neutral_name}.yaml", entries, path="/content/stale")


def write_darknet(root, dataset):
    lines = ["classes = 3", "names = darknet/obj.names"]
    for split, name, samples in dataset.iter_free():
        write_yolo(root / name, root / name, samples)
        write_list(root / f"{name}.txt", f"darknet/{name}/", samples)
        lines.append(f"{'valid' if split == 'val' else split} = darknet/{name}.txt")
    write_file(root / "obj.names", "\n".join(CLASSES))
    write_file(root / "obj.data", "\n".join(lines))


def write_yolo_lists(root, dataset):
    write_file(root / "obj.names", "\n".join(CLASSES))
    for name, samples in dataset.iter_named():
        write_yolo(root / "labels", root / "images", samples)
        write_list(root / f"{name}.txt", "/content/data/images/", samples)


def write_yolo_directories(root, dataset):
    write_file(root / "classes.txt", "\n".join(CLASSES))
    for name, samples in dataset.iter_named():
        write_yolo(root / "labels" / name, root / "images" / name, samples)


def write_cvat_project(root, dataset):
    for name, samples in dataset.iter_named():
        write_cvat(root / "annotations.xml", root / "images" / name, samples)
    images = "".join(format_cvat_images(samples, name) for name, samples in dataset.iter_named())
    write_file(root / "annotations.xml", format_cvat_document(images))


def write_kitti(root, dataset):
    for name, samples in dataset.iter_named():
        write_text_rows(root / "training/label_2", root / "training/image_2", samples, "kitti")
        write_file(root / f"ImageSets/{name}.txt", "".join(f"{sample.stem}\n" for sample in samples))
        for sample in samples:
            write_file(root / f"training/calib/{sample.stem}.txt", "P0: 7.07e+02 0 6.04e+02 0\n")


def build_writer(write_split):
    """Return a layout writer that calls `write_split(root, split_name, neutral_name, samples)` for each split."""

    def write_layout(root, dataset):
        for name, samples in dataset.iter_named():
            write_split(root, name, dataset.neutral_name, samples)

    return write_layout


LAYOUTS = {
    "yolo declared directories": write_declared_directories,
    "yolo declared by roboflow": write_declared_roboflow,
    "yolo declared elsewhere": write_declared_elsewhere,
    "yolo declared mixture": write_declared_mixture,
    "yolo darknet": write_darknet,
    "yolo lists": write_yolo_lists,
    "yolo directories": write_yolo_directories,
    "coco official": build_writer(
        lambda root, name, _, samples: write_coco(root / f"annotations/instances_{name}.json", root / name, samples)
    ),
    "coco beside images": build_writer(
        lambda root, name, other, samples: write_coco(root / name / f"{other}.json", root / name, samples)
    ),
    "coco shared images": build_writer(
        lambda root, name, other, samples: write_coco(root / f"{name}.json", root / other, samples)
    ),
    "voc devkit": build_writer(lambda root, name, other, samples: write_devkit(root / other, **{name: samples})),
    "voc beside images": build_writer(
        lambda root, name, other, samples: write_voc(root / name / other, root / name / other, samples)
    ),
    "cvat project": write_cvat_project,
    "cvat tasks": build_writer(
        lambda root, name, other, samples: write_cvat(root / name / f"{other}.xml", root / name / "images", samples)
    ),
    "cvat video": build_writer(lambda root, name, other, samples: write_cvat_video(root / name / other, samples)),
    "labelme beside images": build_writer(
        lambda root, name, other, samples: write_labelme(root / other / name, root / other / name, samples)
    ),
    "labelme separate": build_writer(
        lambda root, name, _, samples: write_labelme(root / "labels" / name, root / "images" / name, samples)
    ),
    "csv tensorflow": build_writer(
        lambda root, name, other, samples: write_csv(root / f"{name}_labels.csv", root / other, samples)
    ),
    "csv roboflow": build_writer(
        lambda root, name, _, samples: write_csv(root / name / "_annotations.csv", root / name, samples)
    ),
    "csv retinanet": build_writer(
        lambda root, name, other, samples: write_csv(root / name / f"{other}.csv", root / name, samples, False)
    ),
    "visdrone official": build_writer(
        lambda root, name, _, samples: write_text_rows(
            root / f"VisDrone2019-DET-{name}/annotations", root / f"VisDrone2019-DET-{name}/images", samples, "visdrone"
        )
    ),
    "kitti official": write_kitti,
    "xywh beside images": build_writer(
        lambda root, name, _, samples: write_text_rows(root / name, root / name, samples, "xywh")
    ),
    "xyxy separate": build_writer(
        lambda root, name, _, samples: write_text_rows(root / name / "Label", root / name, samples, "xyxy")
    ),
}
SHARED_IMAGE_DIRECTORY = ("yolo lists", "coco shared images", "voc devkit", "csv tensorflow", "kitti official")


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(
    max_examples=10,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)  # shrinking a failure takes minutes
@given(data=st.data())
def test_scan_random_dataset_has_same_splits_and_boxes(layout, data):
    format = layout.split()[0]
    has_shared_stems = layout not in SHARED_IMAGE_DIRECTORY and data.draw(st.booleans())
    dataset = data.draw(generate_dataset(VISDRONE_CLASSES if format == "visdrone" else CLASSES, has_shared_stems))
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory) / data.draw(NAMES) / data.draw(NAMES)
        source = LAYOUTS[layout](root, dataset) or root
        scan = scan_paths(source, format=format if format in ("xywh", "xyxy") else None)
    assert scan.format == format
    assert_splits(scan, **dataset.splits)
