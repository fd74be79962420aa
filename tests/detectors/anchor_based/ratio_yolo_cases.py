"""Helpers for the YOLOv5 and YOLOv7 tests."""

import torch

from detlab_detectors.boxes import centers, compute_size_ratio, get_box_sizes
from detlab_detectors.losses import one_hot
from tests.detectors.cases import NUM_CLASSES, build_small_detector, make_noise
from tests.detectors.reference import Reference


def make_ideal_outputs(detector, outputs, targets):
    """Predict each box from the nearest anchor among those of the most similar shape."""
    anchors, strides = detector.generate_anchors(outputs.grid)
    raw = torch.full_like(outputs.raw, -10)
    for box, label in zip(targets.boxes[0], targets.labels[0], strict=True):
        shifts, ratios = (centers(box) - centers(anchors)) / strides, get_box_sizes(box) / get_box_sizes(anchors)
        index = (100 * compute_size_ratio(ratios, torch.ones(2)) + shifts.norm(dim=1)).argmin()
        raw[0, index, :4] = torch.cat([shifts[index] / 2 + 0.5, ratios[index].sqrt() / 2]).logit()
        raw[0, index, 4] = 10
        raw[0, index, 5:] = torch.where(one_hot(label, NUM_CLASSES), 10.0, -10.0)
    return outputs._replace(raw=raw)


def load_reference(name, **settings):
    """Return the stored reference of `name`, a detector with its anchors, and its outputs."""
    reference = Reference(name)
    detector = build_small_detector(
        name, anchors=reference["anchor_sizes"].flatten(0, 1).tolist(), width=64, **settings
    )
    return reference, detector, detector.flatten_outputs(reference.get_levels("raw"))


def assert_losses_match_reference(reference, detector, outputs):
    terms = detector.losses(outputs, reference.targets, make_noise(reference.targets))
    for name in ("box", "class"):
        reference.assert_loss(f"loss_{name}", sum(terms[f"{name}_stride{stride}"].mean() for stride in (8, 16, 32)))
    reference.assert_loss("loss_objectness", terms["object"].mean())
