import math

import pytest
import torch
from torchvision.ops import batched_nms

from detlab_detectors.decoding.suppression import suppress_duplicates
from detlab_detectors.tensors import Detections
from tests.detectors.cases import make_random_targets
from tests.detectors.reference_boxes import compute_reference_iou


def make_random_candidates(seed):
    """Return images with no, few and many candidates. Padding has nonzero boxes too."""
    boxes, labels, *_ = make_random_targets([120] * 3, seed=seed, min_size=30)
    scores = torch.rand(3, 120, generator=torch.Generator().manual_seed(seed))
    return Detections(boxes, scores * (scores > torch.tensor([[1], [0.9], [0]])), labels)


def assert_kept(result, candidates, image, indices, scores):
    is_detected = result.scores[image] > 0
    assert result.boxes[image, is_detected].equal(candidates.boxes[image, indices])
    assert result.labels[image, is_detected].equal(candidates.labels[image, indices])
    assert result.scores[image, : len(scores)].tolist() == pytest.approx(scores, rel=1e-4)


@pytest.mark.parametrize(
    ("shift", "label", "method", "iou_threshold", "expected"),
    [
        (5, 0, "nms", 0.4, 0.8),
        (5, 0, "soft", 0.4, 0.64059),
        (5, 0, "soft_linear", 0.5, 0.8),
        (1, 0, "nms", 0.4, 0),
        (1, 1, "nms", 0.4, 0.8),
        (1, 0, "soft", 0.4, 0.20972),
        (1, 0, "soft_linear", 0.5, 0.8 * 2 / 11),
        (1, 0, "none", 0.4, 0.8),
        (6, 0, "nms", 0.25, 0.8),  # exactly at the threshold
    ],
)
def test_suppression_two_boxes_gives_expected_scores(shift, label, method, iou_threshold, expected):
    boxes = torch.tensor([[[shift, 0.0, shift + 10, 10], [0, 0, 10, 10]]])
    candidates = Detections(boxes, torch.tensor([[0.8, 0.9]]), torch.tensor([[label, 0]]))
    assert suppress_duplicates(candidates, method, iou_threshold, 100).scores[0].tolist() == pytest.approx(
        [0.9, expected], abs=1e-5
    )


@pytest.mark.parametrize(
    ("seed", "iou_threshold", "max_detections"), [(0, 0.3, 200), (1, 0.5, 20), (2, 0.7, 100), (3, 0.0, 7), (4, 0.05, 5)]
)
def test_nms_matches_torchvision(seed, iou_threshold, max_detections):
    candidates = make_random_candidates(seed)
    result = suppress_duplicates(candidates, "nms", iou_threshold, max_detections)
    for image, (boxes, scores, labels) in enumerate(zip(*candidates, strict=True)):
        indices = batched_nms(boxes, scores, labels, iou_threshold)
        indices = indices[scores[indices] > 0][:max_detections]
        assert_kept(result, candidates, image, indices, scores[indices].tolist())


@pytest.mark.parametrize("max_detections", [15, 200])
@pytest.mark.parametrize(
    ("method", "factor"),
    [("soft", lambda iou: math.exp(-(iou**2) / 0.5)), ("soft_linear", lambda iou: 1 - iou if iou > 0.5 else 1)],
)
def test_soft_nms_matches_reference_loop(method, factor, max_detections):
    candidates = make_random_candidates(3)
    result = suppress_duplicates(candidates, method, 0.5, max_detections)
    for image, (boxes, scores, labels) in enumerate(zip(*(tensor.tolist() for tensor in candidates), strict=True)):
        remaining, kept = dict(enumerate(scores)), {}
        while (
            remaining and len(kept) < max_detections and remaining[best := max(remaining, key=remaining.get)] >= 0.001
        ):
            kept[best] = remaining.pop(best)
            for index in remaining:
                remaining[index] *= (
                    factor(compute_reference_iou(boxes[index], boxes[best])) if labels[index] == labels[best] else 1
                )
        assert_kept(result, candidates, image, list(kept), list(kept.values()))


def test_nms_no_candidates_returns_no_detections():
    candidates = Detections(*(tensor[:1] for tensor in make_random_candidates(0)))
    assert suppress_duplicates(candidates, "nms", 0.5, 100).scores.count_nonzero() == 0


@pytest.mark.parametrize(
    ("method", "iou_threshold", "expected_count"),
    [("nms", 0.5, 1), ("diou", 0.5, 2), ("diou", 0.4083, 2), ("diou", 0.4082, 1)],
)
def test_diou_subtracts_distance_penalty_from_overlap(method, iou_threshold, expected_count):
    # The IoU is 0.53846, and 0.40824 after the penalty. Unlike soft-NMS, DIoU-NMS keeps scores below 0.001.
    boxes, scores = torch.tensor([[[0.0, 0, 10, 10], [3, 0, 13, 10]]]), [0.9, 0.0005]
    candidates = Detections(boxes, torch.tensor([scores]), torch.zeros(1, 2, dtype=torch.int64))
    result = suppress_duplicates(candidates, method, iou_threshold, 2)
    assert_kept(result, candidates, 0, list(range(expected_count)), scores[:expected_count])
