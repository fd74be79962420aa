import pytest
import torch

from detlab_detectors.boxes import get_box_sizes
from detlab_detectors.contract import Setup
from detlab_detectors.keypoint.centernet import CenterNet
from detlab_detectors.keypoint.heatmaps import HeatmapGrid
from tests.detectors.cases import DetectorCase, build_small_detector, make_noise, make_random_targets, make_targets
from tests.detectors.keypoint.cases import (
    TINY_HOURGLASS,
    get_detector_settings,
    make_ideal_outputs,
    make_keypoint_outputs,
    scatter_to_maps,
)
from tests.detectors.reference import Reference

SMALL_SETTINGS = {"width": 16, "head_width": 16, "canvas": (64, 64)}
SMALL_BOXES = ((5.0, 7.0, 30.0, 41.0), (33.0, 29.0, 62.0, 52.0))

CASES = [
    DetectorCase("centernet", make_ideal_outputs),
    DetectorCase(
        "centernet",
        make_ideal_outputs,
        get_detector_settings(CenterNet.recipes["paper"]) | SMALL_SETTINGS,
        "paper",
        SMALL_BOXES,
    ),
    DetectorCase(
        "centernet", make_ideal_outputs, {"upsampling": "aggregation", **SMALL_SETTINGS}, "aggregation", SMALL_BOXES
    ),
    DetectorCase("centernet", make_ideal_outputs, get_detector_settings(CenterNet.recipes["default"]), "recipe"),
    DetectorCase("centernet", make_ideal_outputs, TINY_HOURGLASS, "hourglass"),
]


@pytest.fixture(scope="module")
def detector():
    return build_small_detector("centernet").eval()


@pytest.mark.reference
def test_centernet_matches_reference(detector):
    reference = Reference("centernet")
    targets = reference.targets
    outputs = make_keypoint_outputs(
        reference.canvas, center={head: reference[head] for head in ("heat", "size", "offset")}
    )

    cells, offsets, heatmap = detector.assign_targets(outputs.grid, targets)["center"]
    reference.assert_close("heat_target", heatmap)
    reference.assert_close("mask", (heatmap == 1).any(dim=1))
    reference.assert_close("offset_target", scatter_to_maps(offsets, cells, targets.valid, outputs.grid))
    reference.assert_close(
        "size_target", scatter_to_maps(get_box_sizes(targets.boxes) / 4, cells, targets.valid, outputs.grid)
    )

    for name, term in detector.losses(outputs, targets, make_noise(targets)).items():
        reference.assert_loss(f"loss_{name}", detector.get_loss_weight(name) * term.mean())
    reference.assert_detections(detector.group_keypoints(outputs, reference.sizes))  # which are not clipped


def test_assignment_encodes_center_as_cell_and_offset(detector):
    cells, offsets, _ = detector.assign_targets(HeatmapGrid((128, 160), (32, 40)), make_targets([115, 53, 135, 73]))[
        "center"
    ]
    assert cells.tolist() == [[[31, 15]]]
    assert offsets.tolist() == [[[0.25, 0.75]]]


def test_losses_objects_in_one_cell_share_peak_and_keep_sizes(detector):
    targets = make_targets([[10, 10, 30, 30], [1, 1, 41, 41]])
    zeros = {head: torch.zeros(1, channels, 32, 40) for head, channels in {"heat": 3, "size": 2, "offset": 2}.items()}
    terms = detector.losses(make_keypoint_outputs((128, 160), center=zeros), targets, make_noise(targets))
    assert terms["heat"].divisor == 1
    assert (terms["size"].total, terms["size"].divisor) == (5 + 5 + 10 + 10, 4)


def test_stacks_are_averaged_in_loss_and_last_is_decoded():
    detector, targets = build_small_detector("centernet", **TINY_HOURGLASS), make_random_targets([3, 5], (128, 128))
    outputs, sizes = detector(torch.rand(2, 3, 128, 128)), torch.full((2, 2), 128)
    stack_outputs = [
        make_keypoint_outputs((128, 128), center={k: v[stack] for k, v in outputs.maps["center"].items()})
        for stack in (0, 1)
    ]

    def compute_loss(outputs):
        return detector.total_loss(detector.losses(outputs, targets, make_noise(targets)))

    torch.testing.assert_close(
        compute_loss(outputs), (compute_loss(stack_outputs[0]) + compute_loss(stack_outputs[1])) / 2
    )
    torch.testing.assert_close(detector.decode(outputs, sizes), detector.decode(stack_outputs[1], sizes))


@torch.no_grad()
def test_decode_peak_in_padding_gives_no_detection(detector):
    targets = make_targets([[10, 10, 50, 50], [60, 10, 140, 50], [10, 60, 50, 120]])
    outputs = make_ideal_outputs(detector, detector(torch.zeros(1, 3, 128, 160)), targets)
    boxes, scores, _ = detector.decode(outputs, torch.tensor([[88, 100]]))
    assert boxes[scores > 0.5].tolist() == [[10, 10, 50, 50]]


@torch.no_grad()
def test_forward_initial_sizes_equal_typical_size():
    detector = build_small_detector("centernet", box_sizes=torch.tensor([[10.0, 12], [40, 40], [90, 70]])).eval()
    assert detector.config.typical_size == 40
    sizes = detector(torch.rand(1, 3, 128, 160)).maps["center"]["size"]
    assert sizes.mean().item() == pytest.approx(10, rel=0.1)


def test_overlap_follows_radius_formula_unless_set():
    def get_overlap(**settings):
        return build_small_detector("centernet", **settings).config.overlap

    assert (get_overlap(), get_overlap(radius="legacy"), get_overlap(radius="legacy", overlap=0.5)) == (0.3, 0.7, 0.5)


@pytest.mark.parametrize(
    ("setup", "norm"), [({}, "group"), ({"frozen_norm": False}, "batch"), ({"pretrained": False}, "batch")]
)
def test_fit_selects_batch_norm_only_if_backbone_norm_trains(setup, norm):
    assert CenterNet.fit(CenterNet.Config(), Setup(num_classes=1, **setup), torch.zeros(0, 2)).norm == norm


@pytest.mark.parametrize(("recipe", "num_stacks"), [("paper", 1), ("paper-dla34", 1), ("paper-hourglass", 2)])
def test_paper_variants_at_512_output_128_cells(recipe, num_stacks):
    settings = {"backbone": CenterNet.recipes[recipe]["backbone"], **get_detector_settings(CenterNet.recipes[recipe])}
    with torch.device("meta"):
        outputs = build_small_detector("centernet", num_classes=80, **settings)(torch.zeros(2, 3, 512, 512))
    shapes = {head: maps.shape for head, maps in outputs.maps["center"].items()}
    assert shapes == {
        head: (num_stacks, 2, channels, 128, 128) for head, channels in {"heat": 80, "size": 2, "offset": 2}.items()
    }


def test_losses_giou_averages_nine_cells_around_center():
    detector, targets = build_small_detector("centernet", box_loss="giou"), make_targets([42, 22, 82, 62])
    maps = {"heat": torch.zeros(1, 3, 32, 40), "size": torch.full((1, 2, 32, 40), 10.0)}
    outputs = make_keypoint_outputs((128, 160), center=maps | {"offset": torch.full((1, 2, 32, 40), 0.5)})
    terms = detector.losses(outputs, targets, make_noise(targets))
    # Each cell predicts the right size around itself: one is exact, four are off by 4 pixels, and four in both axes.
    straight, diagonal = 1 - 36 / 44, 1 - 36**2 / (3200 - 36**2) + (44**2 - (3200 - 36**2)) / 44**2
    assert terms["size"].mean().item() == pytest.approx(30 * 4 * (straight + diagonal) / 9, rel=1e-5)
    assert terms["offset"].mean().item() == pytest.approx(6 / 9 * 4 / 40, rel=1e-5)


def test_config_linear_sizes_with_giou_raises():
    with pytest.raises(ValueError, match=r"sizes=linear .* detector\.box_loss=l1"):
        CenterNet.Config(sizes="linear", box_loss="giou")
