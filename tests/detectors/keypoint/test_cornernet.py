import pytest
import torch

from detlab_detectors.keypoint.cornernet import CORNERS, CornerNet, compute_pull_push_losses
from tests.detectors.cases import DetectorCase, build_small_detector, make_noise, make_targets
from tests.detectors.keypoint.cases import (
    get_detector_settings,
    make_ideal_outputs,
    make_keypoint_outputs,
    make_varied_outputs,
    scatter_to_maps,
)
from tests.detectors.reference import Reference

CASES = [
    DetectorCase("cornernet", make_ideal_outputs, {"width": 16}, make_varied_outputs=make_varied_outputs),
    DetectorCase(
        "cornernet", make_ideal_outputs, {"width": 16, "corner_pooling": False, "norm": "group"}, "no-pooling"
    ),
]


@pytest.fixture(scope="module")
def detector():
    return build_small_detector("cornernet", width=16, **get_detector_settings(CornerNet.recipes["paper"])).eval()


@pytest.mark.reference
def test_cornernet_matches_reference(detector):
    reference = Reference("cornernet")
    targets, prefixes = reference.targets, dict(zip(CORNERS, ("tl", "br"), strict=True))
    heads = {"heat": "heat", "offset": "offset", "embedding": "emb"}
    maps = {
        kind: {head: reference[f"{prefix}_{key}"] for head, key in heads.items()} for kind, prefix in prefixes.items()
    }
    outputs = make_keypoint_outputs(reference.canvas, **maps)

    assigned = detector.assign_targets(outputs.grid, targets)
    reference.assert_close(
        "corner_cells", torch.cat([point_targets.cells for point_targets in assigned.values()], dim=-1)[targets.valid]
    )
    for kind, (cells, offsets, heatmap) in assigned.items():
        reference.assert_close(f"{prefixes[kind]}_heat_target", heatmap)
        reference.assert_close(
            f"{prefixes[kind]}_offset_target", scatter_to_maps(offsets, cells, targets.valid, outputs.grid)
        )

    for name, term in detector.losses(outputs, targets, make_noise(targets)).items():
        scale = 3 / 5 if name in ("pull", "push") else 1  # the reference sums over its three images
        reference.assert_loss(f"loss_{name}", detector.get_loss_weight(name) * term.mean() * scale)

    pairs = detector.group_keypoints(outputs, reference.sizes)
    reference.assert_detections(pairs._replace(boxes=pairs.boxes.clamp(min=0)), "pair")  # clipped on two sides only


def test_pull_push_losses_two_objects_give_expected_values():
    first, second = torch.tensor([[1.2, 1.5, 0]]), torch.tensor([[1.3, 1.7, 9]])
    for num_objects, expected in {2: [0.0125, 0.65], 1: [0.005, 0]}.items():
        terms = compute_pull_push_losses(first, second, torch.arange(3)[None] < num_objects)
        assert torch.stack(terms).tolist() == pytest.approx(expected, abs=1e-6)


@torch.no_grad()
@pytest.mark.parametrize(("embedding", "num_boxes"), [(1.3, 1), (2.3, 0)])
def test_decode_pairs_only_corners_with_close_embeddings(detector, embedding, num_boxes):
    outputs = make_ideal_outputs(detector, detector(torch.zeros(1, 3, 64, 64)), make_targets([10, 10, 50, 40]))
    for kind, corner_embedding in zip(CORNERS, (1.2, embedding), strict=True):
        outputs.maps[kind]["embedding"].fill_(corner_embedding)
    assert (detector.decode(outputs, torch.tensor([[64, 64]])).scores > 0.9).sum() == num_boxes


@torch.no_grad()
def test_decode_keeps_corner_on_image_edge_and_drops_corner_in_padding(detector):
    targets = make_targets([[10, 10, 48, 40], [20, 20, 53, 30], [4, 20, 30, 45]])
    outputs = make_ideal_outputs(detector, detector(torch.zeros(1, 3, 64, 64)), targets)
    boxes, scores, _ = detector.decode(outputs, torch.tensor([[40, 48]]))
    assert boxes[scores > 0.25].tolist() == [[10, 10, 48, 40]]


def test_paper_variant_at_511_outputs_128_cells():
    with torch.device("meta"):
        detector = build_small_detector("cornernet", backbone="hourglass104", num_classes=80)
        outputs = detector(torch.zeros(2, 3, 511, 511))
    assert outputs.maps["top_left"]["heat"].shape == (2, 2, 80, 128, 128)
    assert round(sum(parameter.numel() for parameter in detector.parameters()) / 1e6) == 201
