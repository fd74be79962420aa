import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import detlab
from detlab.config.resolver import resolve_config
from detlab.errors import UsageError
from detlab.models.dataset_stats import DatasetStats
from detlab.models.spec import ModelSpec
from detlab_detectors.catalogue import CATALOGUE
from detlab_detectors.contract import Detector
from detlab_detectors.dense.fcos import Fcos
from detlab_detectors.tensors import Targets
from tests.platform.runs import TINY_ARGUMENTS, TINY_CONFIG, prepare_shards, run_cli

# Two small boxes between the stride-8 cell centers (4, 12, ...), one on a center, and a large one.
BOXES = [("dot", [6, 6, 4, 4]), ("dot", [22, 6, 4, 4]), ("dot", [42, 10, 4, 4]), ("[b]人", [40, 40, 40, 40])]


class WithoutPositives(Fcos):
    positives = Detector.positives


@pytest.fixture(scope="module")
def box_shards(tmp_path_factory):
    """Shards whose images are twice the input size. Each image has `BOXES` and a crowd region."""
    directory, names = tmp_path_factory.mktemp("boxes"), ["dot", "[b]人"]
    (directory / "annotations").mkdir()
    for seed, (split, num_images) in enumerate({"train": 3, "val": 1}.items()):
        (directory / split).mkdir()
        images, annotations = [], []
        for image_id in range(num_images):
            pixels = np.random.default_rng([seed, image_id]).integers(0, 256, (6, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((256, 192)).save(directory / split / f"{split}{image_id}.jpg")
            images.append({"id": image_id, "file_name": f"{split}{image_id}.jpg", "height": 192, "width": 256})
            for box_index, (name, box) in enumerate([("dot", [90, 10, 30, 20]), *BOXES]):
                fields = {"category_id": names.index(name), "bbox": [2 * side for side in box]}
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": image_id, "iscrowd": int(box_index == 0), **fields}
                )
        categories = [{"id": label, "name": name} for label, name in enumerate(names)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (directory / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
    return str(prepare_shards(directory, tmp_path_factory.mktemp("box-shards")).folder)


def test_inspect_counts_missed_boxes_by_size_and_class(box_shards, tmp_path):
    result = detlab.inspect("foveabox", box_shards, out=tmp_path, pictures=1, **TINY_CONFIG)

    assert (result.images, result.coverage.boxes, result.coverage.missed) == (3, 12, 6)
    assert {name: (coverage.boxes, coverage.missed) for name, coverage in result.by_size.items()} == {
        "under 8": (9, 6),
        "32 to 64": (3, 0),
    }
    assert {name: coverage.missed_share for name, coverage in result.by_class.items()} == {"dot": 2 / 3, "[b]人": 0}
    image = Image.open(result.pictures[0].file)
    outline_colors = [
        image.getpixel((round(3 + x * 560 / 128), round(24 + (y + 3) * 560 / 128))) for _, (x, y, *_) in BOXES
    ]
    assert [color == (255, 0, 0) for color in outline_colors] == [True, True, False, False]


def test_inspect_reports_anchors_after_scaling(box_shards, tmp_path):
    settings = {"detector.anchors": [[2, 2], [10, 20]], "detector.anchor_scale": 2}
    result = detlab.inspect("yolov2", box_shards, out=tmp_path, pictures=0, sample=2, settings=settings, **TINY_CONFIG)

    assert (result.images, result.of_images) == (2, 3)
    assert result.anchors.shapes == [[4, 4], [20, 40]]
    assert result.anchors.mean_best_iou == pytest.approx((3 * 1 + 0.5) / 4)
    assert sorted(file.name for file in tmp_path.iterdir()) == [".detlab-outputs", "anchors.png"]


def test_inspect_replaces_its_own_pictures_and_keeps_the_users(box_shards, tmp_path):
    for picture_count in (2, 1):
        detlab.inspect("fcos", box_shards, out=tmp_path, pictures=picture_count, sample=2, **TINY_CONFIG)
    assert [file.name for file in tmp_path.glob("*.png")] == ["targets-1.png"]
    (tmp_path / "anchors.png").write_text("user")
    with pytest.raises(ValueError, match=r"would overwrite .*anchors\.png"):
        detlab.inspect("yolov2", box_shards, out=tmp_path, **TINY_CONFIG)


def test_inspect_ssd_applies_finest_scale_to_first_level(box_shards, tmp_path):
    def get_shapes(scale):
        settings = {"detector.anchor_source": "paper", "detector.finest_scale": scale}
        return detlab.inspect(
            "ssd", box_shards, out=tmp_path, pictures=0, settings=settings, **TINY_CONFIG
        ).anchors.shapes

    ratios = np.divide(get_shapes(0.5), get_shapes(1))
    assert ratios[:4] == pytest.approx(0.5, abs=0.01)
    assert ratios[4:] == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("centernet", [0, 1, 0, 0, 1]), ("cornernet", [2, 2, 2, 0, 2]), ("extremenet", [4, 5, 5, 0, 5])],
)
def test_positives_keypoints_in_same_cell_match_smaller_box(name, counts, shards):
    """The first three boxes share a center, and the third has another class. The last two share every keypoint cell."""
    boxes = np.array([[13, 13, 55, 55], [21, 21, 47, 47], [5, 5, 63, 63], [81, 81, 115, 115], [82, 82, 114, 114]])
    labels = torch.tensor([0, 0, 1, 0, 0])
    config = resolve_config(name, "default", None, TINY_CONFIG)
    detector = ModelSpec.from_dataset(config, DatasetStats.from_dataset(shards)).build_detector().eval()
    targets = Targets.pad([torch.tensor(boxes, dtype=torch.float32)], [labels])
    gt_indices = detector.positives(detector(torch.zeros(1, 3, 128, 128)), targets).owner
    assert gt_indices[gt_indices >= 0].bincount().tolist() == counts


@pytest.mark.parametrize(("scales", "num_missed"), [([1], 12), ([0.5], 9), ([0.5, 5], 0)])
def test_inspect_patch_detector_sums_positives_over_pyramid(box_shards, tmp_path, scales, num_missed):
    settings = {"detector.object_size": 20, "detector.test_scales": scales}
    result = detlab.inspect("densebox", box_shards, out=tmp_path, pictures=0, settings=settings, **TINY_CONFIG)
    assert (result.scales, result.coverage.missed) == (scales, num_missed)


@pytest.mark.parametrize("name", CATALOGUE)
def test_inspect_each_detector_has_low_missed_fraction(name, shards, tmp_path):
    result = detlab.inspect(name, str(shards.folder), out=tmp_path, sample=6, pictures=1, **TINY_CONFIG)
    assert result.coverage.missed_share < 0.4
    assert sum(coverage.boxes for coverage in result.by_size.values()) == result.coverage.boxes
    assert Image.open(result.pictures[0].file).width > 1000


def test_inspect_detector_without_positives_is_rejected(box_shards):
    with pytest.raises(UsageError, match=r"WithoutPositives does not expose .* `positives\(outputs, targets\)`"):
        detlab.inspect(f"{__name__}:WithoutPositives", box_shards, **TINY_CONFIG)


@pytest.mark.slow
def test_inspect_command_prints_tables_or_json(box_shards, tmp_path):
    arguments = ["inspect", "foveabox", "--data", box_shards, "--out", tmp_path, *TINY_ARGUMENTS]
    assert json.loads(run_cli(*arguments, "--json").stdout)["by_class"]["dot"]["missed"] == 6
    text = run_cli(*arguments, "--sample", "2").stdout
    assert "a random 2 of the 3 training images" in text
    assert "4 of 8 boxes (50.0%)" in text
    assert "[b]人" in text


def test_inspect_augmented_draws_first_batches_of_training(trained, shards, tmp_path):
    settings = {key: value for key, value in trained.read_info().config.items() if key != "detector.name"}
    result = detlab.inspect(
        "fcos", str(shards.folder), out=tmp_path, sample=1, pictures=2, augmented=True, settings=settings
    )
    assert result.batches == [str(tmp_path / "batch-1.jpg"), str(tmp_path / "batch-2.jpg")]
    first, second = (Path(file).read_bytes() for file in result.batches)
    assert first == (trained / "first-batch.jpg").read_bytes() != second


def test_inspect_command_augmented_stops_at_last_step(box_shards, tmp_path):
    arguments = ["inspect", "fcos", "--data", box_shards, "--out", str(tmp_path), "--augmented", "--json"]
    result = json.loads(run_cli(*arguments, *TINY_ARGUMENTS, "epochs=2", "augment.mosaic=1").stdout)
    assert [Path(file).name for file in result["batches"]] == ["batch-1.jpg", "batch-2.jpg"]
