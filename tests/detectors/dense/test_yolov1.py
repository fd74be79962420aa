import math

import pytest
import torch
from torch import nn

from detlab_detectors.assignment import labels_of
from detlab_detectors.boxes import compute_iou
from detlab_detectors.contract import InputNeeds
from detlab_detectors.dense.yolov1 import YoloV1
from detlab_detectors.losses import one_hot
from detlab_detectors.tensors import pick
from tests.detectors.cases import (
    NUM_CLASSES,
    DetectorCase,
    build_small_detector,
    make_noise,
    make_random_targets,
    make_targets,
)
from tests.detectors.reference_boxes import compute_reference_iou


def make_ideal_outputs(detector, outputs, targets):
    matched_gt_index = detector.assign_targets(outputs, targets)
    encoded = detector.encode_boxes(
        outputs.grid, (pick(targets.boxes, matched_gt_index) / outputs.cell_size)[:, :, None]
    )
    return outputs._replace(
        encoded=encoded.expand_as(outputs.encoded),
        confidence=(matched_gt_index >= 0).float()[..., None].expand_as(outputs.confidence),
        classes=one_hot(labels_of(matched_gt_index, targets), NUM_CLASSES).float(),
    )


CASES = [
    DetectorCase("yolov1", make_ideal_outputs),
    DetectorCase(
        "yolov1", make_ideal_outputs, {"head": "fc", "width": 32, "canvas": (128, 192), "one_per_cell": True}, "fc"
    ),
]


@torch.no_grad()
def run_fc_variant(canvas, batch_size=1, **settings):
    detector = build_small_detector("yolov1", head="fc", width=32, canvas=canvas, **settings)
    return detector, detector(torch.rand(batch_size, 3, *canvas))


def compute_reference_terms(outputs, image, objects, height, width, side):
    sums, num_disjoint = dict.fromkeys(["box", "object", "background", "class"], 0.0), 0
    for cell in range(side * side):
        row, column = divmod(cell, side)
        cell_objects = [
            ((x2 - x1) * (y2 - y1), (x1, y1, x2, y2), label)
            for (x1, y1, x2, y2), label in objects
            if (int((y1 + y2) / 2 / height * side), int((x1 + x2) / 2 / width * side)) == (row, column)
        ]
        predictions, confidences = outputs.encoded[image, cell].tolist(), outputs.confidence[image, cell].tolist()
        best_predictor = None
        if cell_objects:
            _, (x1, y1, x2, y2), label = min(cell_objects)
            gt_box = ((x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height)
            boxes = [
                ((column + x) / side, (row + y) / side, u * u, setting * setting) for x, y, u, setting in predictions
            ]
            gt_corners, *corners = [(x - w / 2, y - h / 2, x + w / 2, y + h / 2) for x, y, w, h in [gt_box, *boxes]]
            overlaps = [compute_reference_iou(box, gt_corners) for box in corners]
            best_predictor = overlaps.index(max(overlaps))
            if max(overlaps) == 0:
                best_predictor, num_disjoint = (
                    boxes.index(min(boxes, key=lambda box: math.dist(box, gt_box))),
                    num_disjoint + 1,
                )
            expected = (gt_box[0] * side - column, gt_box[1] * side - row, math.sqrt(gt_box[2]), math.sqrt(gt_box[3]))
            sums["box"] += 5 * math.dist(predictions[best_predictor], expected) ** 2
            sums["object"] += (confidences[best_predictor] - overlaps[best_predictor]) ** 2
            sums["class"] += (
                math.dist(outputs.classes[image, cell].tolist(), [n == label for n in range(NUM_CLASSES)]) ** 2
            )
        sums["background"] += sum(
            0.5 * confidence**2 for n, confidence in enumerate(confidences) if n != best_predictor
        )
    return sums, num_disjoint


def test_losses_match_reference_loop():
    detector, outputs = run_fc_variant((128, 192), batch_size=3, cells=5, predictors=3)
    outputs = outputs._replace(encoded=torch.randn_like(outputs.encoded) * 0.5, confidence=torch.randn(3, 25, 3))
    targets = make_random_targets([0, 5, 40], (128, 192))
    objects = [
        [(b.tolist(), c.item()) for b, c, valid in zip(*image_targets, strict=True) if valid]
        for image_targets in zip(*targets[:3], strict=True)
    ]
    reference_terms, num_disjoint = zip(
        *(compute_reference_terms(outputs, image, objects[image], 128, 192, 5) for image in range(3)), strict=True
    )
    assert sum(num_disjoint) > 0
    terms = detector.losses(outputs, targets, make_noise(targets))
    weighted = {name: (detector.get_loss_weight(name) * term.mean()).item() for name, term in terms.items()}
    assert weighted == pytest.approx(
        {name: sum(sums[name] for sums in reference_terms) / 3 for name in reference_terms[0]}, rel=1e-4
    )


def test_object_loss_has_no_gradient_to_boxes():
    detector, outputs = run_fc_variant((64, 64))
    encoded, confidence = outputs.encoded.clone().requires_grad_(), outputs.confidence.clone().requires_grad_()
    targets = make_targets([10, 10, 40, 40])
    terms = detector.losses(outputs._replace(encoded=encoded, confidence=confidence), targets, make_noise(targets))
    terms["object"].total.backward()
    assert encoded.grad is None
    assert confidence.grad.count_nonzero() == 1


def test_paper_variant_has_24_convolutions_and_7x7x30_output():
    paper = {
        key.removeprefix("detector."): setting for key, setting in YoloV1.recipes["paper"].items() if "detector." in key
    }
    with torch.device("meta"):
        detector = build_small_detector("yolov1", backbone="yolov1", num_classes=20, canvas=(448, 448), **paper)
        outputs = detector(torch.empty(1, 3, 448, 448))
    assert sum(isinstance(layer, nn.Conv2d) for layer in detector.neck.modules()) == 24
    assert detector.neck.layers[5].weight.shape == (4096, 7 * 7 * 1024)
    assert detector.head.out_channels == 7 * 7 * 30
    assert (outputs.encoded.shape, outputs.classes.shape) == ((1, 49, 2, 4), (1, 49, 20))
    assert YoloV1.needs(detector.config, "yolov1") == InputNeeds(resize="warp", multiple=64, fixed_size=True)


def test_assignment_selects_cell_containing_center():
    detector, outputs = run_fc_variant((448, 448))
    targets = make_targets([168, 86, 280, 114])  # center (224, 100)
    assert (detector.assign_targets(outputs, targets)[0] == 0).nonzero().tolist() == [[1 * 7 + 3]]
    assert make_ideal_outputs(detector, outputs, targets).encoded[0, 10, 0].tolist() == pytest.approx(
        [0.5, 0.5625, 0.5, 0.25]
    )


@pytest.mark.parametrize(("size", "overlap", "error"), [((800, 600), 0.944, 0.2874), ((30, 40), 0.4, 4.5607)])
def test_sqrt_encoding_penalizes_equal_error_more_on_small_box(size, overlap, error):
    detector, outputs = run_fc_variant((64, 64), cells=1)
    box, expanded = torch.tensor([[0.0, 0, *size], [-10, -10, size[0] + 10, size[1] + 10]])
    assert compute_iou(box, expanded).item() == pytest.approx(overlap, abs=1e-3)
    residuals = detector.encode_boxes(outputs.grid, expanded[None, None, None]) - detector.encode_boxes(
        outputs.grid, box[None, None, None]
    )
    assert residuals.square().sum().item() == pytest.approx(error, abs=1e-3)


@pytest.mark.parametrize(("one_per_cell", "scores"), [(False, [0.48, 0.24, 0.16, 0.08]), (True, [0.48])])
def test_candidates_score_is_confidence_times_class_score(one_per_cell, scores):
    detector, outputs = run_fc_variant((64, 64), cells=1, predictors=3, one_per_cell=one_per_cell)
    outputs = outputs._replace(confidence=torch.tensor([[[0.4, 0.8, -1]]]), classes=torch.tensor([[[0.2, 0.6, -1]]]))
    detected_scores = detector.candidates(outputs, torch.tensor([[64, 64]])).select_top(9).scores[0]
    assert detected_scores[detected_scores > 0].tolist() == pytest.approx(scores)


@torch.no_grad()
def test_conv_head_decodes_same_box_on_any_canvas():
    detector = build_small_detector("yolov1")
    detector.head.weight.zero_()
    canvas_outputs = [detector(torch.rand(1, 3, *canvas)) for canvas in [(64, 96), (160, 64)]]
    first_cells = [
        detector.decode_boxes(outputs.grid, outputs.encoded)[0, 0] * outputs.cell_size for outputs in canvas_outputs
    ]
    torch.testing.assert_close(*first_cells)
