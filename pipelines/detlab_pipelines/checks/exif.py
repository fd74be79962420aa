"""Transformation of boxes from an image's stored pixel frame to its upright frame, by EXIF orientation."""

import numpy as np

from detlab_pipelines.checks.image_scan import ImageInfo
from detlab_pipelines.findings import FindingKind, Findings
from detlab_pipelines.formats.annotation_set import ImageRecord
from detlab_pipelines.source import Source

# For each EXIF orientation, the matrix that maps stored x, y to upright x, y about the image center.
_ORIENTATION_MATRICES = np.array(
    [
        [[1, 0], [0, 1]],
        [[1, 0], [0, 1]],
        [[-1, 0], [0, 1]],
        [[-1, 0], [0, -1]],
        [[1, 0], [0, -1]],
        [[0, 1], [1, 0]],
        [[0, -1], [1, 0]],
        [[0, -1], [-1, 0]],
        [[0, 1], [-1, 0]],
    ]
)
_SIDE_NORMALS = np.array([[0, -1], [-1, 0], [0, 1], [1, 0]])  # top, left, bottom, right


def resolve_box_orientation(
    record: ImageRecord, image_info: ImageInfo | None, source: Source, findings: Findings
) -> int:
    """Return the EXIF orientation to apply to the boxes of `record`: 1 if they were annotated on the upright image."""
    if image_info is None or image_info.orientation == 1:
        return 1
    stored_size = image_info.stored_size
    description = f"has EXIF orientation {image_info.orientation}"
    if stored_size == image_info.size or record.declared_size not in (image_info.size, stored_size):
        other_frame = "stored" if source.exif == "upright" else "upright"
        hint = f"If they were drawn on the {other_frame} image, give --exif {other_frame}."
        findings.add(
            FindingKind.ORIENTATION, image_info.path, f"{description}; its boxes are taken as {source.exif}. {hint}"
        )
        return 1 if source.exif == "upright" else image_info.orientation
    if record.declared_size == image_info.size:
        return 1
    findings.add(FindingKind.TURNED, image_info.path, f"{description}, and was annotated in the stored frame")
    return image_info.orientation


def transform_to_upright(
    boxes: np.ndarray, extremes: np.ndarray, orientation: np.ndarray, stored_size: np.ndarray, oriented_size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `boxes` (G, 4) and `extremes` (G, 4, 2) in the upright frame. Both sizes are (G, 2) width, height."""

    def transform_points(points: np.ndarray) -> np.ndarray:
        return (
            np.einsum("gij,gkj->gki", _ORIENTATION_MATRICES[orientation], points - stored_size[:, None] / 2)
            + oriented_size[:, None] / 2
        )

    corners = transform_points(boxes.reshape(-1, 2, 2))
    # For each upright side, the stored side whose outward normal maps to that side's normal.
    sides = np.einsum("si,gij,tj->gst", _SIDE_NORMALS, _ORIENTATION_MATRICES[orientation], _SIDE_NORMALS).argmax(axis=2)
    points = np.take_along_axis(transform_points(extremes), sides[..., None], axis=1)
    return np.hstack([corners.min(axis=1), corners.max(axis=1)]), points
