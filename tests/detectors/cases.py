"""Small detectors and boxes for tests."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from detlab_detectors.catalogue import build, get_detector_class
from detlab_detectors.tensors import Noise, Targets

NUM_CLASSES = 3


def build_small_detector(name, **settings):
    torch.manual_seed(0)
    defaults = {"num_classes": NUM_CLASSES, "canvas": (128, 160), "backbone": "test_resnet", "pretrained": False}
    return build(name, **{**defaults, **settings})


def get_recipe_settings(name, recipe, **overrides):
    """Return the `detector.*` settings of `recipe`, without the prefix and with `overrides`."""
    pairs = get_detector_class(name).recipes[recipe].items()
    return {key.removeprefix("detector."): setting for key, setting in pairs if key.startswith("detector.")} | overrides


@dataclass(frozen=True)
class DetectorCase:
    """A detector variant for the contract suite. Each detector's test module lists its variants in `CASES`."""

    name: str
    # (detector, outputs, targets) -> the outputs of a network that has learned those targets
    make_ideal_outputs: Callable
    settings: dict = field(default_factory=dict)
    label: str = "default"
    # two objects that this variant can learn, within its canvas
    boxes: tuple = ((18.0, 22.0, 62.0, 78.0), (70.0, 58.0, 124.0, 104.0))
    # (detector, outputs) -> outputs that are sensitive to decoding settings, if an untrained network's are not
    make_varied_outputs: Callable | None = None

    def __str__(self):
        return f"{self.name}-{self.label}"

    def build(self, **settings):
        return build_small_detector(self.name, **{**self.settings, **settings})


def make_random_targets(box_counts, canvas=(128, 160), seed=0, max_boxes=None, min_size=4.0):
    """Return `box_counts[i]` random boxes in image i, of all sizes and inside `canvas`."""
    rng, canvas_size = np.random.default_rng(seed), np.array(canvas[::-1])
    boxes, labels = [], []
    for num_boxes in box_counts:
        side = np.exp(rng.uniform(np.log(min_size), np.log(canvas_size.min()), (num_boxes, 1)))
        sizes = np.minimum(side * rng.uniform(0.6, 1.6, (num_boxes, 2)), canvas_size)
        corners = rng.uniform(0, 1, (num_boxes, 2)) * (canvas_size - sizes)
        boxes.append(torch.tensor(np.hstack([corners, corners + sizes]), dtype=torch.float32))
        labels.append(torch.tensor(rng.integers(0, NUM_CLASSES, num_boxes)))
    return Targets.pad(boxes, labels, slots=max_boxes)


def make_targets(boxes, labels=None):
    """Return the targets of one image with `boxes` and `labels`."""
    boxes = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    return Targets.pad([boxes], [torch.tensor(labels or [0] * len(boxes), dtype=torch.int64)])


def make_noise(targets):
    return Noise(torch.arange(len(targets.boxes), device=targets.boxes.device) + 7)
