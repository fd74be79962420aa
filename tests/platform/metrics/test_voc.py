import numpy as np
import pytest

from detlab.metrics import geometry
from detlab.metrics.voc import compute_voc_ap
from tests.platform.metrics.cases import make_ground_truth, make_predictions, make_random_case


def compute_overlap(box, other, crowd):
    width, height = (max(min(box[n + 2], other[n + 2]) - max(box[n], other[n]), 0) for n in (0, 1))
    area, other_area = ((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (box, other))
    return width * height / (area if crowd else area + other_area - width * height)


def compute_reference_ap(ground_truth, predictions, label, eleven_point, threshold):
    num_objects = int(((ground_truth.labels == label) & ~ground_truth.crowd & ~ground_truth.difficult).sum())
    matched, num_fp, curve = set(), 0, []
    rows = np.flatnonzero(predictions.labels == label)
    for row in sorted(rows, key=lambda row: (-predictions.scores[row], predictions.image_index[row])):
        candidates = np.flatnonzero(
            (ground_truth.labels == label) & (ground_truth.image_index == predictions.image_index[row])
        )
        overlaps = {
            n: compute_overlap(predictions.boxes[row], ground_truth.boxes[n], ground_truth.crowd[n]) for n in candidates
        }
        best = max(
            (n for n in candidates if not ground_truth.crowd[n] and overlaps[n] >= threshold),
            key=overlaps.get,
            default=None,
        )
        if best is not None and ground_truth.difficult[best]:
            continue
        if best is not None and best not in matched:
            matched.add(best)
        elif any(ground_truth.crowd[n] and overlaps[n] >= threshold for n in candidates):
            continue
        else:
            num_fp += 1
        curve.append((len(matched) / num_objects, len(matched) / (len(matched) + num_fp)))
    levels = [n * 0.1 for n in range(11)] if eleven_point else [(n + 1) / num_objects for n in range(num_objects)]
    return np.mean([max((precision for recall, precision in curve if recall >= level), default=0) for level in levels])


@pytest.mark.parametrize("eleven_point", [True, False])
@pytest.mark.parametrize(("seed", "threshold"), [(0, 0.5), (1, 0.5), (2, 0.2), (3, 0.75)])
def test_voc_ap_matches_reference_loop(seed, threshold, eleven_point, monkeypatch):
    monkeypatch.setattr(geometry, "_PAIR_CHUNK_SIZE", 97)
    ground_truth, predictions = make_random_case(seed, difficult_fraction=0.2)
    expected = {
        label: compute_reference_ap(ground_truth, predictions, label, eleven_point, threshold) for label in range(3)
    }
    assert compute_voc_ap(ground_truth, predictions, eleven_point, threshold) == pytest.approx(expected, abs=1e-12)


def test_voc_ap_duplicate_detection_does_not_match_another_object():
    ground_truth = make_ground_truth([[0, 0, 10, 10], [2, 0, 12, 10]])
    predictions = make_predictions([[0, 0, 10, 10], [0.5, 0, 10.5, 10]])
    assert compute_voc_ap(ground_truth, predictions, eleven_point=False) == {0: 0.5}


def test_voc_ap_with_iou_equal_to_threshold_counts_a_true_positive():
    ground_truth, predictions = make_ground_truth([[0, 0, 10, 10]]), make_predictions([[0, 0, 10, 5]])
    assert compute_voc_ap(ground_truth, predictions, eleven_point=True) == {0: 1}


def read_box_files(directory):
    """Return each line's image index and values, with the last four converted from pixel-inclusive xywh to xyxy."""
    files = [np.loadtxt(path, dtype=str, ndmin=2)[:, 1:].astype(float) for path in sorted(directory.glob("*.txt"))]
    values = np.vstack(files)
    values[:, -2:] += values[:, -4:-2] + 1
    return np.repeat(np.arange(len(files)), [len(file) for file in files]), values


@pytest.mark.parametrize(
    ("eleven_point", "published"),
    [(True, [0.333333, 0.268398, 0.030303, 0]), (False, [0.337198, 0.245687, 0.022222, 0])],
)
def test_voc_ap_on_real_data_matches_published_values(real_data, eleven_point, published):
    image_index, boxes = read_box_files(real_data / "metrics/voc-7/gts")
    ground_truth = make_ground_truth(boxes, image_index, image_ids=range(7))
    image_index, values = read_box_files(real_data / "metrics/voc-7/dets")
    predictions = make_predictions(values[:, 1:], image_index, scores=values[:, 0])
    aps = [compute_voc_ap(ground_truth, predictions, eleven_point, threshold)[0] for threshold in (0.1, 0.3, 0.5, 0.75)]
    assert aps == pytest.approx(published, abs=1e-6)
