"""Access to the stored outputs of an independent implementation."""

from pathlib import Path

import numpy as np
import torch

from detlab_detectors.tensors import Targets

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"


class Reference:
    def __init__(self, name):
        with np.load(REFERENCE_DIRECTORY / f"{name}.npz") as file:
            self.arrays = {key: torch.from_numpy(file[key]) for key in file}

    def __getitem__(self, key):
        return self.arrays[key]

    def get_levels(self, name):
        num_levels = sum(key.removeprefix(f"{name}_").isdigit() for key in self.arrays)
        return [self[f"{name}_{level}"] for level in range(num_levels)]

    @property
    def canvas(self):
        return tuple(self["image_hw"].tolist())

    @property
    def sizes(self):
        return self["image_hw"].expand(3, 2)

    @property
    def targets(self):
        in_image = [self["gt_image"] == image for image in range(3)]
        return Targets.pad(
            [self["gt_boxes"][mask] for mask in in_image], [self["gt_labels"][mask] for mask in in_image]
        )

    def assert_close(self, key, actual):
        torch.testing.assert_close(actual.to(self[key].dtype), self[key], rtol=0, atol=1e-4)

    def assert_loss(self, key, actual):
        torch.testing.assert_close(actual.double(), self[key].double(), rtol=1e-4, atol=0)

    def assert_detections(self, detections, prefix="det"):
        """Assert equal sets of detections per image. The order is ignored, since near-equal scores may swap."""
        for image, (boxes, scores, labels) in enumerate(zip(*detections, strict=True)):
            is_detected, is_expected = scores > 0, self[f"{prefix}_image"] == image
            assert is_detected.sum() == is_expected.sum()
            matches = (boxes[is_detected, None] - self[f"{prefix}_boxes"][is_expected]).abs().amax(dim=-1) <= 1e-3
            matches &= (scores[is_detected, None] - self[f"{prefix}_scores"][is_expected]).abs() <= 1e-4
            if f"{prefix}_labels" in self.arrays:
                matches &= labels[is_detected, None] == self[f"{prefix}_labels"][is_expected]
            assert matches.any(dim=0).all()
            assert matches.any(dim=1).all()
