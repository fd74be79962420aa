"""Test-time augmentation (TTA) by horizontal flip and multiple scales, for any detector."""

from collections.abc import Sequence

import torch
from torch import Tensor

from detlab_detectors.contract import AnyDetector
from detlab_detectors.decoding.candidates import within_image
from detlab_detectors.tensors import Detections, View


def predict_with_tta(detector: AnyDetector, views: Sequence[View], original_sizes: Tensor) -> Detections:
    """Rescale the candidates of all `views` to `original_sizes` (B, 2: height, width), and apply NMS once."""
    candidates = []
    for images, sizes, flipped in views:
        boxes, scores, labels = detector.candidates(detector(images), sizes)
        if flipped:
            x1, y1, x2, y2 = boxes.unbind(-1)
            boxes = torch.stack([sizes[:, 1:] - x2, y1, sizes[:, 1:] - x1, y2], dim=-1)
        boxes = boxes * (original_sizes / sizes).flip(-1).repeat(1, 2)[:, None]
        candidates.append(within_image(Detections(boxes, scores, labels), original_sizes))
    return detector.suppress_duplicates(Detections.concatenate(candidates), is_multi_view=len(views) > 1)
