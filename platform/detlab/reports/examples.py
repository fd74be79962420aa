"""The images on which the top entries have the most false positives (FP) and false negatives (FN)."""

import base64
import io
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from detlab.comparison.run_data import ComparisonData
from detlab.metrics.error_analysis import ErrorAnalysis
from detlab.run_store.storage import get_storage_root
from detlab_pipelines.errors import DataError
from detlab_pipelines.images import decode_upright_rgb

NUM_EXAMPLES = 4
MAX_IMAGE_SIDE = 480  # pixels
MAX_BOXES = 300  # per kind and panel


@dataclass(frozen=True)
class OverlayBox:
    kind: str  # the CSS class: gt, ignored, tp, fp or fn
    corners: list[float]  # x1, y1, x2, y2 in pixels of the resized image
    class_name: str
    score: float | None = None


@dataclass(frozen=True)
class ExamplePanel:
    caption: str
    boxes: list[OverlayBox]


@dataclass(frozen=True)
class ExampleImage:
    file: str
    width: float
    height: float
    jpeg: str | None  # base64
    panels: list[ExamplePanel]  # the ground truth, then each entry


def select_worst_images(data: ComparisonData, analyses: list[ErrorAnalysis]) -> list[ExampleImage]:
    """Return up to `NUM_EXAMPLES` images with the most FP and FN, summed over `analyses`."""
    ground_truth = data.ground_truth
    error_images = np.concatenate(
        [
            np.r_[analysis.false_positives.image_index, ground_truth.image_index[analysis.is_false_negative]]
            for analysis in analyses
        ]
    )
    error_counts = np.bincount(error_images, minlength=len(ground_truth))
    worst = [index for index in np.argsort(-error_counts, kind="stable")[:NUM_EXAMPLES].tolist() if error_counts[index]]
    thumbnails = _load_thumbnails(data, worst) if worst else None
    return [
        _build_example(data, analyses, image_index, thumbnails[rank] if thumbnails else None)
        for rank, image_index in enumerate(worst)
    ]


def _build_example(
    data: ComparisonData, analyses: list[ErrorAnalysis], image_index: int, jpeg: str | None
) -> ExampleImage:
    ground_truth, in_image = data.ground_truth, data.ground_truth.image_index == image_index
    scale = MAX_IMAGE_SIDE / ground_truth.sizes[image_index].max()

    def make_boxes(
        kind: str, boxes: np.ndarray, labels: np.ndarray, scores: np.ndarray | None = None
    ) -> list[OverlayBox]:
        return [
            OverlayBox(kind, box.round(1).tolist(), data.classes[label], None if scores is None else scores[row])
            for row, (box, label) in enumerate(zip(boxes[:MAX_BOXES] * scale, labels, strict=False))
        ]

    def make_gt_boxes(kind: str, mask: np.ndarray) -> list[OverlayBox]:
        return make_boxes(kind, ground_truth.boxes[in_image & mask], ground_truth.labels[in_image & mask])

    gt_boxes = make_gt_boxes("ignored", ~ground_truth.is_evaluated) + make_gt_boxes("gt", ground_truth.is_evaluated)
    panels = [ExamplePanel(f"{(in_image & ground_truth.is_evaluated).sum():,} in the ground truth", gt_boxes)]
    for analysis in analyses:
        tp, fp = (
            detections.take(detections.image_index == image_index)
            for detections in (analysis.true_positives, analysis.false_positives)
        )
        overlay = make_boxes("tp", tp.boxes, tp.labels, tp.scores) + make_gt_boxes("fn", analysis.is_false_negative)
        caption = f"{len(tp):,} TP, {len(fp):,} FP, {(in_image & analysis.is_false_negative).sum():,} FN"
        panels.append(ExamplePanel(caption, overlay + make_boxes("fp", fp.boxes, fp.labels, fp.scores)))
    height, width = (ground_truth.sizes[image_index] * scale).round(1).tolist()
    return ExampleImage(ground_truth.files[image_index], width, height, jpeg, panels)


def _load_thumbnails(data: ComparisonData, image_indices: list[int]) -> list[str] | None:
    """Return base64 JPEGs from any run's shards that are readable and still have that run's fingerprint, or None."""
    get_storage_root(None)  # its URI may contain the credentials, which the runs' tags omit
    runs_by_uri = {run.source.data: run for run in data.runs}
    for run in runs_by_uri.values():
        with suppress(DataError, OSError, pa.ArrowException):
            rows = np.array([run.image_map.tolist().index(image_index) for image_index in image_indices])
            images = run.source.open_shards().read(data.split, rows)["image"]
            return [_encode_thumbnail(content) for content in images.to_pylist()]
    return None


def _encode_thumbnail(content: bytes) -> str:
    image, buffer = decode_upright_rgb(content, min_side=MAX_IMAGE_SIDE), io.BytesIO()
    image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    image.save(buffer, "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()
