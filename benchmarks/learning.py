"""Check that every detector learns real data with its default recipe, and print the tables of docs/detectors.md.

    python benchmarks/learning.py [--voc VOC2007_DIRECTORY] [--bccd BCCD_DIRECTORY] [DETECTOR ...]

On VOC2007 each detector trains on `train` and is scored once on `val`. On BCCD it first overfits 8 images, then trains
on all of them. The runs are named and kept under $DETLAB_HOME, so the same command resumes and repeats nothing.
"""

import argparse
import shutil
from pathlib import Path

import detlab
from detlab.environment import get_home_directory
from detlab.runtime.session import open_ray_session
from detlab_detectors.catalogue import CATALOGUE

VOC_SETTINGS = {"backbone": "resnet18", "image_size": 160, "epochs": 3, "validate_every": 3, "metric": "voc07"}
BCCD_SETTINGS = {"backbone": "resnet18", "image_size": 256, "batch_size": 8}
BCCD_SCHEDULE = {"epochs": 12, "validate_every": 4, "metric": "voc07"}
OVERFIT_SCHEDULE = {"epochs": 150, "validate_every": 150, "augment": {"flip": 0, "scale": (1, 1), "color": 0}}
# These need more steps to learn a rare class. DenseBox sees one patch of an image per step, and needs scale jitter to
# cover its image pyramid.
OVERFIT_OVERRIDES = {
    name: {"epochs": 200, "validate_every": 200, "batch_size": 2}
    for name in ("fcos", "centernet", "cornernet", "centernet-triplets", "extremenet")
} | {"densebox": {"epochs": 400, "validate_every": 400, "augment.scale": (0.8, 1.25)}}

WEAKER_DETECTORS = ("yolov1", "densebox", "unitbox", "cornernet", "centernet-triplets", "extremenet")
OVERFIT_TARGET = 0.9
BCCD_TARGETS = dict.fromkeys(CATALOGUE, 0.75) | dict.fromkeys(WEAKER_DETECTORS, 0.55)
VOC_TARGETS = (
    dict.fromkeys(CATALOGUE, 0.28)
    | dict.fromkeys(WEAKER_DETECTORS, 0.18)
    | dict.fromkeys(("fcos", "retinanet", "faster-rcnn"), 0.4)
)


def write_overfit_dataset(bccd: Path) -> Path:
    """Write a VOC directory whose train and val splits are both BCCD's first 8 training images."""
    directory = get_home_directory() / "bccd-8"
    names = (bccd / "ImageSets/Main/train.txt").read_text().split()[:8]
    for subdirectory in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    for file in (*(f"JPEGImages/{name}.jpg" for name in names), *(f"Annotations/{name}.xml" for name in names)):
        shutil.copyfile(bccd / file, directory / file)
    for split in ("train", "val"):
        (directory / f"ImageSets/Main/{split}.txt").write_text("\n".join(names))
    return directory


def train_and_format(detector: str, data: Path, name: str, settings: dict[str, object], target: float) -> str:
    """Train or resume the run `name`, and return its AP50 as a table cell."""
    ap50 = detlab.train(detector, data, name=name, settings=settings).metrics["ap50"]
    return f"{ap50:.3f}" + ("" if ap50 >= target else f" (short of {target})")


def build_voc_table(voc: Path, detectors: list[str], label: str) -> list[str]:
    rows = ["| Detector | VOC07 mAP on VOC2007 val |", "|---|---|"]
    for name in detectors:
        cell = train_and_format(name, voc, f"{label}-voc-{name}", VOC_SETTINGS, VOC_TARGETS[name])
        rows.append(f"| `{name}` | {cell} |")
    return rows


def build_bccd_table(bccd: Path, detectors: list[str], label: str) -> list[str]:
    rows = ["| Detector | AP50 on its 8 images | VOC07 mAP on BCCD val |", "|---|---|---|"]
    subset = write_overfit_dataset(bccd)
    for name in detectors:
        overfit_settings = BCCD_SETTINGS | OVERFIT_SCHEDULE | OVERFIT_OVERRIDES.get(name, {})
        overfit = train_and_format(name, subset, f"{label}-{name}-8", overfit_settings, OVERFIT_TARGET)
        full = train_and_format(name, bccd, f"{label}-{name}", BCCD_SETTINGS | BCCD_SCHEDULE, BCCD_TARGETS[name])
        rows.append(f"| `{name}` | {overfit} | {full} |")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("detectors", nargs="*", choices=list(CATALOGUE), metavar="DETECTOR", help="default: all")
    parser.add_argument("--voc", type=Path, help="the directory of VOC2007")
    parser.add_argument("--bccd", type=Path, help="the directory of BCCD")
    parser.add_argument("--label", default="learning", help="prefix of the run names; give another to start again")
    options = parser.parse_args()
    if not (options.voc or options.bccd):
        parser.error("give --voc, --bccd or both")

    with open_ray_session():
        for build_table, data in ((build_voc_table, options.voc), (build_bccd_table, options.bccd)):
            if data:
                print(*build_table(data, options.detectors or list(CATALOGUE), options.label), "", sep="\n")


if __name__ == "__main__":
    main()
