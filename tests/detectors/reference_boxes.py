"""Scalar box operations, for the reference loops that batched code is compared with."""

import math


def compute_reference_iou(a, b):
    intersection = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return intersection / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection)


def compute_reference_ciou(a, b):
    iou = compute_reference_iou(a, b)
    distance = math.dist(*(((x1 + x2) / 2, (y1 + y2) / 2) for x1, y1, x2, y2 in (a, b)))
    diagonal = math.dist((min(a[0], b[0]), min(a[1], b[1])), (max(a[2], b[2]), max(a[3], b[3])))
    angle_a, angle_b = (math.atan((x2 - x1) / (y2 - y1)) for x1, y1, x2, y2 in (a, b))
    aspect_penalty = 4 / math.pi**2 * (angle_a - angle_b) ** 2
    return iou - (distance / diagonal) ** 2 - aspect_penalty**2 / (1 - iou + aspect_penalty + 1e-7)
