"""Images whose declared size is not their actual size: either the declaration is wrong, or the image was resized."""

import numpy as np

from detlab_pipelines.checks.image_scan import ImageInfo
from detlab_pipelines.findings import FindingKind, Findings
from detlab_pipelines.formats.annotation_set import RawAnnotations

BOUNDARY_TOLERANCE = 2  # pixels past the boundary that rounding and 0- or 1-based indexing explain
_MIN_FIT_FRACTION = 0.98
_MIN_OVERFLOW_COUNT = 3  # of the boxes that exceed a downscaled image
_MIN_MISSING_COUNT = 10  # of the boxes that an upscaled image would be expected to have beyond the declared size
_MIN_EMPTY_FRACTION = 0.35  # of an upscaled image. A narrower margin may be empty because objects are central.


def compute_resize_factors(
    annotations: RawAnnotations, image_infos: list[ImageInfo | None], boxes: np.ndarray, findings: Findings
) -> np.ndarray:
    """Report each wrong declared size, and return the (G, 2) x and y factors from the (G, 4) `boxes` to actual pixels.

    A factor is 1 unless the boxes show that the images were resized after they were annotated.
    """
    declared_sizes, actual_sizes = np.ones((2, len(image_infos) + 1, 2))  # width, height; the last row is for index -1
    is_scalable = np.zeros(len(declared_sizes), bool)
    mismatched_indices = []
    for index, (record, info) in enumerate(zip(annotations.records, image_infos, strict=True)):
        if info and record.declared_size and record.declared_size not in (info.size, info.stored_size):
            declared_sizes[index], actual_sizes[index] = record.declared_size[::-1], info.size[::-1]
            is_scalable[index] = info.orientation == 1 and not annotations.is_normalized
            mismatched_indices.append(index)
    image_index = annotations.image_index
    is_candidate = is_scalable[image_index] & ~np.isnan(boxes).any(axis=1)
    is_scaled = is_scalable & _are_in_declared_frame(
        boxes[is_candidate, 2:], declared_sizes[image_index[is_candidate]], actual_sizes[image_index[is_candidate]]
    )
    for index in mismatched_indices:
        record = annotations.records[index]
        declared, actual = ("{:.0f} x {:.0f}".format(*sizes[index]) for sizes in (declared_sizes, actual_sizes))
        outcome = "; it was resized, so its boxes are scaled" if is_scaled[index] else ""
        message = f"declares {record.file} as {declared}, but it is {actual}{outcome}"
        findings.add(FindingKind.WRONG_SIZE, record.annotation_path, message)
    return np.where(is_scaled[:, None], actual_sizes / declared_sizes, 1)[image_index]


def _are_in_declared_frame(corners: np.ndarray, declared_sizes: np.ndarray, actual_sizes: np.ndarray) -> bool:
    """Return whether the bottom right `corners` (G, 2) fit the declared sizes, and contradict the actual ones."""
    if not len(corners) or (corners <= declared_sizes + BOUNDARY_TOLERANCE).all(axis=1).mean() < _MIN_FIT_FRACTION:
        return False
    common_areas = np.minimum(declared_sizes, actual_sizes).prod(axis=1)
    overflow_count = (corners > actual_sizes + BOUNDARY_TOLERANCE).any(axis=1).sum()
    expected_overflow_count = (1 - common_areas / declared_sizes.prod(axis=1)).sum()
    empty_fractions = 1 - common_areas / actual_sizes.prod(axis=1)
    is_downscaled = overflow_count >= max(_MIN_OVERFLOW_COUNT, expected_overflow_count / 2)
    is_upscaled = empty_fractions.sum() >= _MIN_MISSING_COUNT and empty_fractions.mean() >= _MIN_EMPTY_FRACTION
    return bool(is_downscaled or is_upscaled)
