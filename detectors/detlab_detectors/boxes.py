"""Box operations. A box is x1, y1, x2, y2 in the last dimension; all other dimensions broadcast."""

import math

import torch
from torch import Tensor

EPSILON = 1e-9  # avoids division by zero for the empty boxes of padding
CIOU_EPSILON = 1e-7


def centers(boxes: Tensor) -> Tensor:
    """Return (..., 2): x, y of the centers of `boxes`."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def get_box_sizes(boxes: Tensor) -> Tensor:
    """Return (..., 2): width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def compute_areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def centers_to_boxes(points: Tensor, sizes: Tensor) -> Tensor:
    """Return boxes (..., 4) centered on `points` (..., 2), with the widths and heights in `sizes`."""
    return torch.cat([points - sizes / 2, points + sizes / 2], dim=-1)


def scale_boxes(boxes: Tensor, factor: Tensor | float) -> Tensor:
    """Multiply the width and height of `boxes` by `factor`, keeping their centers."""
    return centers_to_boxes(centers(boxes), get_box_sizes(boxes) * factor)


def compute_intersections(a: Tensor, b: Tensor) -> Tensor:
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])
    return width.clamp(min=0) * height.clamp(min=0)


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    intersection = compute_intersections(a, b)
    return intersection / (compute_areas(a) + compute_areas(b) - intersection).clamp(min=EPSILON)


def compute_enclosing_boxes(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([torch.minimum(a, b)[..., :2], torch.maximum(a, b)[..., 2:]], dim=-1)


def compute_giou(a: Tensor, b: Tensor) -> Tensor:
    intersection = compute_intersections(a, b)
    union = (compute_areas(a) + compute_areas(b) - intersection).clamp(min=EPSILON)
    enclosing_area = compute_areas(compute_enclosing_boxes(a, b)).clamp(min=EPSILON)
    return intersection / union - (enclosing_area - union) / enclosing_area


def compute_distance_penalty(a: Tensor, b: Tensor) -> Tensor:
    """Return the squared distance between the centers of `a` and `b`, over their enclosing box's squared diagonal."""
    squared_diagonal = get_box_sizes(compute_enclosing_boxes(a, b)).square().sum(dim=-1)
    return (centers(a) - centers(b)).square().sum(dim=-1) / (squared_diagonal + CIOU_EPSILON)


def compute_ciou(a: Tensor, b: Tensor) -> Tensor:
    """Return the complete IoU (Zheng et al., 2020): IoU minus penalties on center distance and aspect ratio."""
    iou = compute_iou(a, b)
    angle_a, angle_b = ((size[..., 0] / (size[..., 1] + CIOU_EPSILON)).atan() for size in map(get_box_sizes, (a, b)))
    aspect_penalty = 4 / math.pi**2 * (angle_a - angle_b).square()
    aspect_weight = (aspect_penalty / (1 - iou + aspect_penalty + CIOU_EPSILON)).detach()
    return iou - compute_distance_penalty(a, b) - aspect_weight * aspect_penalty


def compute_size_ratio(a: Tensor, b: Tensor) -> Tensor:
    """Return the largest factor, at least 1, by which a side differs between the (width, height) `a` and `b`."""
    return torch.maximum(a / b, b / a).amax(dim=-1)


def compute_shape_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU of the (width, height) shapes `a` and `b` when their centers coincide."""
    intersection = torch.minimum(a[..., 0], b[..., 0]) * torch.minimum(a[..., 1], b[..., 1])
    return intersection / (a[..., 0] * a[..., 1] + b[..., 0] * b[..., 1] - intersection).clamp(min=EPSILON)


def boxes_to_distances(points: Tensor, boxes: Tensor) -> Tensor:
    """Return the left, top, right and bottom distances from `points` to `boxes`; all are positive inside a box."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], dim=-1)


def distances_to_boxes(points: Tensor, distances: Tensor) -> Tensor:
    """Return boxes (..., 4) from `points` (..., 2) and left, top, right and bottom `distances` (..., 4)."""
    return torch.cat([points - distances[..., :2], points + distances[..., 2:]], dim=-1)


def compute_margins(points: Tensor, boxes: Tensor) -> Tensor:
    """Return the distance from `points` to the nearest side of `boxes`: positive inside, negative outside."""
    x, y = points.unbind(-1)
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.minimum(torch.minimum(x - x1, x2 - x), torch.minimum(y - y1, y2 - y))


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip `boxes` (B, K, 4) to each image's height and width in `sizes` (B, 2)."""
    return torch.minimum(boxes.clamp(min=0), sizes.flip(-1).repeat(1, 2)[:, None].to(boxes.dtype))


def side_midpoints(boxes: Tensor) -> Tensor:
    """Return (..., 4, 2): x, y of the midpoints of the top, left, bottom and right sides."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    x, y = centers(boxes).unbind(-1)
    return torch.stack([x, y1, x1, y, x, y2, x2, y], dim=-1).unflatten(-1, (4, 2))
