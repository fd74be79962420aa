import math
from itertools import product

import pytest
import torch
from torch.nn import functional as F

from detlab_detectors.anchor_based.anchors import boxes_to_deltas
from detlab_detectors.anchor_based.refinedet import RefineDet, RefineDetConfig, RefineDetOutputs
from detlab_detectors.anchor_based.refinedet_maps import STRIDES, TransferConnections
from detlab_detectors.anchor_based.ssd import STD
from detlab_detectors.assignment import NEGATIVE, labels_of
from detlab_detectors.boxes import centers, get_box_sizes
from detlab_detectors.contract import Setup
from detlab_detectors.grid import Grid
from detlab_detectors.losses import prior_logit
from detlab_detectors.tensors import pick
from tests.detectors.anchor_based.test_matching import compute_reference_matches
from tests.detectors.cases import (
    NUM_CLASSES,
    DetectorCase,
    build_small_detector,
    get_recipe_settings,
    make_noise,
    make_random_targets,
)

GRID = Grid(((8, 12), (4, 6), (2, 3), (1, 2)), STRIDES, torch.device("cpu"))
CANVAS = (64, 96)


def make_ideal_outputs(detector, outputs, targets):
    """The ARM moves each positive anchor halfway to its box, and the ODM the rest."""
    anchors, arm_gt_index, _ = detector.positives(outputs, targets)
    arm_deltas = boxes_to_deltas(anchors, pick(targets.boxes, arm_gt_index), STD) * (arm_gt_index >= 0)[..., None] / 2
    outputs = outputs._replace(arm_logits=torch.where(arm_gt_index >= 0, 10.0, -10.0), arm_deltas=arm_deltas)
    refined_anchors, is_filtered = detector.refine_anchors(anchors, outputs)
    odm_gt_index = detector.assign_odm_targets(refined_anchors, is_filtered, targets)
    return outputs._replace(
        logits=20.0 * F.one_hot(labels_of(odm_gt_index, targets) % (NUM_CLASSES + 1), NUM_CLASSES + 1),
        deltas=boxes_to_deltas(refined_anchors, pick(targets.boxes, odm_gt_index), STD),
    )


class FilteringCase(DetectorCase):
    """A case in which `objectness_threshold` has an effect. An untrained ARM's objectness is near 0.5 everywhere."""

    def build(self, **settings):
        detector = super().build(**settings)
        for head in detector.arm_heads:
            head.bias.data[4] = prior_logit(0.02)  # of each cell's first anchor
        return detector


CASES = [FilteringCase("refinedet", make_ideal_outputs)]


def make_random_outputs(batch_size):
    generator, shape = torch.Generator().manual_seed(0), (batch_size, 3 * sum(GRID.level_sizes))
    arm_logits, arm_deltas, logits, deltas = (
        2 * torch.randn(*shape, *channels, generator=generator) for channels in ((), (4,), (NUM_CLASSES + 1,), (4,))
    )
    return RefineDetOutputs(arm_logits - 4, arm_deltas, logits, deltas, GRID)


def make_box(x, y, width, height):
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def get_center_and_size(box):
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1]


def list_reference_anchors():
    return [
        make_box((column + 0.5) * stride, (row + 0.5) * stride, 4 * stride / ratio**0.5, 4 * stride * ratio**0.5)
        for (height, width), stride in zip(GRID.shapes, (8, 16, 32, 64), strict=True)
        for row, column, ratio in product(range(height), range(width), (0.5, 1, 2))
    ]


def decode_reference_boxes(anchors, deltas):
    return [
        make_box(x + 0.1 * dx * width, y + 0.1 * dy * height, width * math.exp(0.2 * dw), height * math.exp(0.2 * dh))
        for (x, y, width, height), (dx, dy, dw, dh) in zip(map(get_center_and_size, anchors), deltas, strict=True)
    ]


def compute_reference_box_loss(anchor, deltas, box):
    (x, y, width, height), (gt_x, gt_y, gt_width, gt_height) = get_center_and_size(anchor), get_center_and_size(box)
    shifts = (gt_x - x) / width / 0.1, (gt_y - y) / height / 0.1
    log_scales = math.log(gt_width / width) / 0.2, math.log(gt_height / height) / 0.2
    errors = [abs(delta - target) for delta, target in zip(deltas, shifts + log_scales, strict=True)]
    return sum(error**2 / 2 if error < 1 else error - 0.5 for error in errors)


def compute_reference_stage(anchors, logits, deltas, is_minable, boxes, labels, min_iou):
    """Return the class loss, the box loss and the number of positives of one image. Background is the last logit."""
    matches = compute_reference_matches(anchors, boxes, [True] * len(anchors), min_iou, min_iou, 0, True)
    class_losses, box_losses, negative_losses = [], [], []
    for index, match in enumerate(matches):
        log_partition = math.log(sum(map(math.exp, logits[index])))
        if match != NEGATIVE:
            class_losses.append(log_partition - logits[index][labels[match]])
            box_losses.append(compute_reference_box_loss(anchors[index], deltas[index], boxes[match]))
        elif is_minable[index]:
            negative_losses.append(log_partition - logits[index][-1])
    hard_losses = sorted(negative_losses, reverse=True)[: 3 * len(box_losses)]
    return torch.tensor([sum(class_losses) + sum(hard_losses), sum(box_losses), len(box_losses)])


@pytest.mark.parametrize(("threshold", "positive_iou"), [(0.01, 0.5), (0.5, 0.6)])  # 0.5 leaves too few negatives
def test_losses_match_reference_loop(threshold, positive_iou):
    detector = build_small_detector("refinedet", objectness_threshold=threshold, positive_iou=positive_iou)
    targets, outputs, anchors = make_random_targets([9, 0, 2], CANVAS), make_random_outputs(3), list_reference_anchors()
    arm_sums, odm_sums = torch.zeros(3), torch.zeros(3)
    for image, valid in enumerate(targets.valid):
        boxes, labels = targets.boxes[image, valid].tolist(), targets.labels[image].tolist()
        arm_logits, arm_deltas, logits, deltas = (tensor[image].tolist() for tensor in outputs[:4])
        two_way_logits = [[logit, 0] for logit in arm_logits]
        arm_sums += compute_reference_stage(
            anchors, two_way_logits, arm_deltas, [True] * len(anchors), boxes, [0] * len(boxes), 0.5
        )
        is_minable = [1 / (1 + math.exp(-logit)) >= threshold for logit in arm_logits]
        refined_anchors = decode_reference_boxes(anchors, arm_deltas)
        odm_sums += compute_reference_stage(refined_anchors, logits, deltas, is_minable, boxes, labels, positive_iou)

    terms = detector.losses(outputs, targets, make_noise(targets))
    for prefix, (class_total, box_total, num_positives) in {"arm_": arm_sums.tolist(), "": odm_sums.tolist()}.items():
        for name, total in {"class": class_total, "box": box_total}.items():
            assert [field.item() for field in terms[prefix + name]] == pytest.approx([total, num_positives], rel=1e-5)


def test_odm_losses_give_no_gradient_to_arm_outputs():
    outputs, targets = make_random_outputs(1), make_random_targets([9], CANVAS)
    for tensor in outputs[:4]:
        tensor.requires_grad_()
    terms = build_small_detector("refinedet").losses(outputs, targets, make_noise(targets))
    (terms["class"].total + terms["box"].total).backward()
    assert [tensor.grad is None for tensor in outputs[:4]] == [True, True, False, False]


def test_candidates_match_reference_loop():
    outputs, expected = make_random_outputs(1), []
    arm_logits, arm_deltas, logits, deltas = (tensor[0].tolist() for tensor in outputs[:4])
    decoded_boxes = decode_reference_boxes(decode_reference_boxes(list_reference_anchors(), arm_deltas), deltas)
    for arm_logit, anchor_logits, box in zip(arm_logits, logits, decoded_boxes, strict=True):
        x1, y1, x2, y2 = (min(max(0, side), limit) for side, limit in zip(box, (96, 64, 96, 64), strict=True))
        for label in range(NUM_CLASSES):
            score = math.exp(anchor_logits[label]) / sum(map(math.exp, anchor_logits))
            if 1 / (1 + math.exp(-arm_logit)) >= 0.01 and score > 0.01 and x1 < x2 and y1 < y2:
                expected.append([score, label, x1, y1, x2, y2])

    candidates = build_small_detector("refinedet").candidates(outputs, torch.tensor([CANVAS]))
    boxes, scores, labels = (tensor[candidates.scores > 0] for tensor in candidates)
    actual = torch.column_stack([scores, labels, boxes])[scores.argsort()]
    torch.testing.assert_close(actual, torch.tensor(sorted(expected)), rtol=1e-5, atol=1e-3)


def test_decoding_worked_example_applies_both_deltas():
    detector, outputs = build_small_detector("refinedet"), make_random_outputs(1)
    outputs.arm_logits.zero_()
    outputs.logits[..., -1] = 100
    index = 3 * (2 * 12 + 2) + 1  # the square anchor at (20, 20), 4 pixels from (0, 0, 32, 32) on each axis
    outputs.logits[0, index, 0] = 200
    outputs.arm_deltas[0, index], outputs.deltas[0, index] = torch.tensor([1, 0, 1, 0]), torch.tensor([-1, 0, 0, 0])
    refined_anchor = detector.refine_anchors(torch.tensor([0.0, 0, 32, 32]), outputs)[0][0, index]
    assert centers(refined_anchor).tolist() == pytest.approx([19.2, 16], abs=1e-4)
    assert get_box_sizes(refined_anchor).tolist() == pytest.approx([39.0849, 32], abs=1e-4)
    box = detector.decode(outputs, torch.tensor([CANVAS])).boxes[0, 0]
    assert box.tolist() == pytest.approx([0, 4, 4 + 15.2915 + 39.0849 / 2, 36], abs=1e-4)  # clipped on the left


@pytest.mark.parametrize(("side", "num_anchors"), [(320, 6375), (512, 16320)])
def test_paper_recipe_has_published_network(side, num_anchors):
    setup = Setup(num_classes=20, canvas=(side, side), backbone="vgg16", pretrained=False)
    config = RefineDet.fit(RefineDetConfig(**get_recipe_settings("refinedet", "paper")), setup, torch.zeros(0, 2))
    with torch.device("meta"):
        detector = RefineDet(config, setup)
        outputs = detector(torch.empty(1, 3, side, side))
    assert outputs.grid.shapes == tuple((side // stride,) * 2 for stride in (8, 16, 32, 64))
    assert outputs.logits.shape == (1, num_anchors, 21)
    assert outputs.arm_deltas.shape[1:] == detector.generate_anchors(outputs.grid).shape == (num_anchors, 4)

    sources = (512, 512, 1024, 512)
    convolutions = [  # input channels, output channels, kernel
        *[(512, 1024, 3), (1024, 1024, 1), (1024, 256, 1), (256, 512, 3)],
        *[(channels, out_channels, 3) for channels in sources for out_channels in (3 * 5, 256)],
        *[(256, 256, 3), (256, 256, 3), (256, 3 * 25, 3)] * 4,
        *[(256, 256, 2)] * 3,
    ]
    num_new = 2 * 512 + sum((inputs * kernel**2 + 1) * outputs for inputs, outputs, kernel in convolutions)
    assert sum(map(torch.numel, detector.parameters())) == 14_714_688 + num_new


@torch.no_grad()
def test_transfer_connections_match_formula_on_odd_sizes():
    transfer = TransferConnections([4, 6], width=8, group_norm=False)
    fine, coarse = torch.randn(1, 4, 3, 5), torch.randn(1, 6, 2, 3)

    def apply_block(level, source, top_down):
        (first, _, second), (_, third, _) = transfer.lateral[level], transfer.smooth[level]
        return third((second(first(source).relu()) + top_down).relu()).relu()

    coarse_output = apply_block(1, coarse, 0)
    fine_output = apply_block(0, fine, F.interpolate(coarse_output, scale_factor=2)[..., :3, :5])
    torch.testing.assert_close(transfer([fine, coarse]), [fine_output, coarse_output])
