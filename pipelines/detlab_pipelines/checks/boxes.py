"""Conversion of annotated boxes to pixels of the upright image, and removal of invalid and repeated boxes."""

from typing import get_args

import numpy as np

from detlab_pipelines.checks.classes import DROPPED
from detlab_pipelines.checks.declared_sizes import BOUNDARY_TOLERANCE, compute_resize_factors
from detlab_pipelines.checks.exif import resolve_box_orientation, transform_to_upright
from detlab_pipelines.checks.image_scan import ImageInfo
from detlab_pipelines.findings import FindingKind, Findings
from detlab_pipelines.formats.annotation_set import BoxFormat, ImageRecord, RawAnnotations
from detlab_pipelines.formats.discovery import SplitAssignment
from detlab_pipelines.ground_truth import GroundTruth
from detlab_pipelines.source import Source

_MAX_MISFIT_FRACTION = 0.2


def convert_boxes(
    assignment: SplitAssignment,
    annotations: RawAnnotations,
    labels: np.ndarray,
    image_infos: list[ImageInfo | None],
    is_used: np.ndarray,
    source: Source,
    findings: Findings,
) -> tuple[GroundTruth, int]:
    """Return the ground truth of the records selected by `is_used`, and the number of invalid boxes removed."""
    image_orientations = [
        resolve_box_orientation(record, image_info, source, findings)
        for record, image_info in zip(annotations.records, image_infos, strict=True)
    ]
    # Without its file an image's size is unknown: the declared size may be wrong. The last row is for image index -1.
    upright_sizes = np.array(
        [*(info.size[::-1] if info else (np.inf, np.inf) for info in image_infos), (np.inf, np.inf)], float
    )
    size = upright_sizes[annotations.image_index]
    orientation = np.array([*image_orientations, 1])[annotations.image_index]
    frame = np.where(orientation[:, None] >= 5, size[:, ::-1], size)  # width and height of each box's coordinate frame
    scale = np.where(annotations.is_normalized & np.isfinite(frame), frame, 1)
    annotated_boxes = _convert_to_xyxy(_mask_overflow(annotations.coordinates), annotations.box_format)
    scale = scale * (resize_factors := compute_resize_factors(annotations, image_infos, annotated_boxes, findings))
    coordinates = _mask_overflow(_mask_overflow(annotations.coordinates) * np.tile(scale, 2))
    boxes = _convert_to_xyxy(coordinates, annotations.box_format)
    extremes = _mask_overflow(annotations.extremes) * scale[:, None]
    extent = boxes[:, 2:] - boxes[:, :2] if annotations.box_format == "x1 y1 x2 y2" else coordinates[:, 2:]

    is_counted = np.append(is_used, True)[annotations.image_index] & (labels != DROPPED)
    is_valid = is_counted.copy()
    error_masks = {
        "belongs to no listed image": annotations.image_index < 0,
        f"is not four numbers ({annotations.box_format})": np.isnan(boxes).any(axis=1),
        "has no known class": labels < 0,
        "is inverted": (extent < 0).any(axis=1),
        "has no area": (extent == 0).any(axis=1),
        "lies outside the image": ((boxes[:, 2:] <= 0) | (boxes[:, :2] >= frame)).any(axis=1),
    }
    for cause, mask in error_masks.items():
        _report_boxes(FindingKind.BAD_BOX, is_valid & mask, cause, annotations, findings)
        is_valid &= ~mask
    overhangs = is_valid & ~_is_within_image(boxes, frame)
    _report_boxes(FindingKind.OVERHANG, overhangs, "extends past the image boundary", annotations, findings)
    is_parsed = is_counted & ~np.isnan(boxes).any(axis=1)
    if source.max_bad != 1 and (
        diagnosis := _diagnose_box_format(
            annotations, coordinates[is_parsed], annotations.coordinates[is_parsed], frame[is_parsed]
        )
    ):
        hint = "Convert them, or pass --max-bad 1 to accept them unchanged."
        findings.add(FindingKind.BOX_FORMAT, assignment.origin, f"{diagnosis} {hint}")

    is_rotated = is_valid & (orientation != 1)
    boxes[is_rotated], extremes[is_rotated] = transform_to_upright(
        *(values[is_rotated] for values in (boxes, extremes, orientation, frame, size))
    )

    declared_area = _mask_overflow(annotations.area) * resize_factors.prod(axis=1)
    area = np.where(declared_area > 0, declared_area, extent.prod(axis=1))
    # Two masks can share a box, and then their areas tell them apart.
    is_repeat = _find_repeats([annotations.image_index, labels, annotations.crowd, area, *boxes.T], is_valid)
    _report_boxes(
        FindingKind.REPEATED_BOX, is_repeat & ~annotations.crowd, "repeats an earlier box", annotations, findings
    )
    is_kept = is_valid & ~is_repeat
    kept_indices = np.flatnonzero(is_kept)[np.argsort(annotations.image_index[is_kept], kind="stable")]
    ground_truth = GroundTruth(
        image_ids=[record.id for record in annotations.records],
        files=[record.file for record in annotations.records],
        sizes=_resolve_image_sizes(
            annotations.records, image_infos, annotations.image_index[kept_indices], boxes[kept_indices]
        ),
        image_index=annotations.image_index[kept_indices],
        boxes=boxes[kept_indices],
        labels=labels[kept_indices].astype(np.int32),
        crowd=annotations.crowd[kept_indices],
        difficult=annotations.difficult[kept_indices],
        area=area[kept_indices],
        extremes=extremes[kept_indices].astype(np.float32),
    )
    return ground_truth.take(np.flatnonzero(is_used)), int(is_counted.sum() - is_valid.sum())


def _find_repeats(columns: list[np.ndarray], is_valid: np.ndarray) -> np.ndarray:
    """Return the (G,) mask of the valid rows that equal an earlier valid row in all `columns`."""
    # Sorting whole rows is slow, so only those that share a weighted sum are compared.
    sums = np.sum([column[is_valid] * np.pi**power for power, column in enumerate(columns)], axis=0)
    _, inverse, counts = np.unique(sums, return_inverse=True, return_counts=True)
    candidates = np.flatnonzero(is_valid)[counts[inverse] > 1]
    _, first_indices = np.unique(np.column_stack([column[candidates] for column in columns]), axis=0, return_index=True)
    is_repeat = np.zeros(len(is_valid), bool)
    is_repeat[np.delete(candidates, first_indices)] = True
    return is_repeat


def _mask_overflow(values: np.ndarray) -> np.ndarray:
    """Replace values too large for any image with NaN, so that they cannot overflow later."""
    return np.where(np.abs(values) < 1e9, values, np.nan)


def _convert_to_xyxy(coordinates: np.ndarray, box_format: BoxFormat) -> np.ndarray:
    first, second = coordinates[:, :2], coordinates[:, 2:]
    if box_format == "x1 y1 x2 y2":
        return coordinates.copy()
    if box_format == "x y width height":
        return np.hstack([first, first + second])
    return np.hstack([first - second / 2, first + second / 2])


def _is_within_image(boxes: np.ndarray, frame: np.ndarray) -> np.ndarray:
    low, high = boxes[:, :2], boxes[:, 2:]
    return ((low >= -BOUNDARY_TOLERANCE) & (high >= low) & (high <= frame + BOUNDARY_TOLERANCE)).all(axis=1)


def _diagnose_box_format(
    annotations: RawAnnotations, pixel_coordinates: np.ndarray, raw_coordinates: np.ndarray, frame: np.ndarray
) -> str | None:
    """Return a message if many boxes do not fit their images but nearly all would in another format."""
    if not len(pixel_coordinates):
        return None
    if not annotations.is_normalized and raw_coordinates.max() <= 1 and (raw_coordinates % 1).any():
        return "has no box coordinate above 1. They look normalized, but must be in pixels."
    num_misfits = int((~_is_within_image(_convert_to_xyxy(pixel_coordinates, annotations.box_format), frame)).sum())
    if num_misfits <= max(_MAX_MISFIT_FRACTION * len(pixel_coordinates), 2):
        return None
    if annotations.is_normalized and np.median(raw_coordinates) > 1:
        return "has box coordinates above 1. They look like pixels, but must be normalized to the image size."
    interpretations = {name: _convert_to_xyxy(pixel_coordinates, name) for name in get_args(BoxFormat)}
    interpretations["y before x"] = _convert_to_xyxy(pixel_coordinates[:, [1, 0, 3, 2]], annotations.box_format)
    likely_formats = [name for name, boxes in interpretations.items() if _is_within_image(boxes, frame).mean() >= 0.98]
    if not likely_formats:
        return None
    return (
        f"has {num_misfits:,} of {len(pixel_coordinates):,} boxes inverted or past the image boundary. "
        f"Its box format is {annotations.box_format}, but they look like {' or '.join(likely_formats)}."
    )


def _resolve_image_sizes(
    records: list[ImageRecord], image_infos: list[ImageInfo | None], image_index: np.ndarray, boxes: np.ndarray
) -> np.ndarray:
    """Return each image's actual size, else its declared size, else the smallest size that contains its boxes."""
    known_sizes = [
        info.size if info else record.declared_size or (0, 0) for record, info in zip(records, image_infos, strict=True)
    ]
    sizes = np.array(known_sizes, np.int32).reshape(-1, 2)
    min_sizes = np.ones_like(sizes)
    np.maximum.at(min_sizes, image_index, np.ceil(boxes[:, [3, 2]]).astype(np.int32))
    return np.where(sizes > 0, sizes, min_sizes)


def _report_boxes(
    kind: FindingKind, mask: np.ndarray, cause: str, annotations: RawAnnotations, findings: Findings
) -> None:
    for box_index in np.flatnonzero(mask).tolist():
        file, description = annotations.describe_box(box_index)
        image_index = annotations.image_index[box_index]
        image_file = annotations.records[image_index].file if image_index >= 0 else None
        findings.add(kind, file, f"{description} {cause}" + (f", in {image_file}" if image_file else ""))
