from dataclasses import replace

import numpy as np
import pytest

from detlab.metrics.bootstrap import compute_resampled_ap, draw_resample_counts
from detlab.metrics.error_analysis import analyze_errors
from detlab.metrics.matching import OperatingPoint, find_operating_point, match_detections
from detlab.metrics.predictions import Predictions
from detlab.metrics.scores import PRIMARY_METRIC, compute_scores
from tests.platform.metrics.cases import CATEGORIES, make_ground_truth, make_predictions, make_random_case

A, B, C, FAR = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [100, 100, 110, 110]


def materialize_resample(ground_truth, predictions, counts):
    """Return the ground truth and predictions with each image repeated `counts` times."""
    images = np.repeat(np.arange(len(ground_truth)), counts.astype(int))
    parts = [predictions.take(predictions.image_index == image) for image in images]
    parts = [replace(part, image_index=np.full(len(part), index)) for index, part in enumerate(parts)]
    return replace(ground_truth.take(images), image_ids=list(range(len(images)))), Predictions.concatenate(parts)


def is_off_recall_grid(ground_truth):
    """Return whether no recall between 0 and 1 is a whole percentage, where the reference AP depends on rounding."""
    object_counts = np.bincount(ground_truth.labels[ground_truth.is_evaluated])
    return (np.gcd(object_counts[object_counts > 0], 10) == 1).all()


@pytest.mark.parametrize("metric", PRIMARY_METRIC)
def test_resampled_ap_with_unit_counts_equals_primary_metric(metric):
    cases = [make_random_case(seed, difficult_fraction=0.15) for seed in range(120)]
    cases = [case for case in cases if is_off_recall_grid(case[0])]
    assert len(cases) >= 5
    for ground_truth, predictions in cases:
        counts = np.ones((len(ground_truth), 1), np.float32)
        ap = compute_resampled_ap(ground_truth, match_detections(ground_truth, predictions, metric), counts, metric)
        expected = compute_scores(ground_truth, predictions, CATEGORIES, metric).metrics[PRIMARY_METRIC[metric]]
        assert ap[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("metric", PRIMARY_METRIC)
def test_resampled_ap_equals_ap_of_repeated_images(metric):
    ground_truth, predictions = make_random_case(1, difficult_fraction=0.15)
    predictions = replace(predictions, scores=np.random.default_rng(0).random(len(predictions)))
    counts = draw_resample_counts(len(ground_truth), 100)
    assert (counts.sum(axis=0) == len(ground_truth)).all()
    resampled_ap = compute_resampled_ap(
        ground_truth, match_detections(ground_truth, predictions, metric), counts, metric
    )
    num_checked = 0
    for ap, column in zip(resampled_ap, counts.T, strict=True):
        if is_off_recall_grid((resample := materialize_resample(ground_truth, predictions, column))[0]):
            expected = compute_scores(*resample, CATEGORIES, metric).metrics[PRIMARY_METRIC[metric]]
            assert ap == pytest.approx(expected, abs=1e-6)
            num_checked += 1
    assert num_checked >= 3


def test_resampled_ap_is_independent_of_chunking():
    ground_truth, predictions = make_random_case(2, num_images=200, num_objects=3000, num_detections=12_000)
    matches, counts = match_detections(ground_truth, predictions, "coco"), draw_resample_counts(len(ground_truth), 300)
    chunked_ap = compute_resampled_ap(ground_truth, matches, counts, "coco")
    np.testing.assert_allclose(
        chunked_ap[-3:], compute_resampled_ap(ground_truth, matches, counts[:, -3:], "coco"), atol=1e-6
    )


def test_resampled_ap_excludes_classes_without_objects():
    ground_truth = make_ground_truth([A, B], image=[0, 1], labels=[0, 1], image_ids=(1, 2, 3))
    counts = np.array([[1, 3, 0, 0], [1, 0, 3, 0], [1, 0, 0, 3]], np.float32)
    ap = compute_resampled_ap(
        ground_truth, match_detections(ground_truth, make_predictions([A]), "coco"), counts, "coco"
    )
    np.testing.assert_allclose(ap, [0.5, 1, 0, np.nan], atol=1e-6)


def test_operating_point_maximizes_f1_without_splitting_tied_scores():
    ground_truth = make_ground_truth([A, B, C], image_ids=(1, 2))
    predictions = make_predictions([A, B, FAR, FAR, FAR, FAR, C], scores=[0.9, 0.7, 0.7, 0.4, 0.3, 0.2, 0.1])
    point = find_operating_point(ground_truth, match_detections(ground_truth, predictions, "coco"))
    assert point == OperatingPoint(0.7, 2 / 3, 2 / 3, 0.5)


@pytest.mark.parametrize("metric", ["coco", "voc07"])
def test_matching_without_detections_gives_zero_recall_and_ap(metric):
    ground_truth = make_ground_truth([A])
    matches = match_detections(ground_truth, Predictions.concatenate([]), metric)
    assert find_operating_point(ground_truth, matches).recall == 0
    assert compute_resampled_ap(ground_truth, matches, draw_resample_counts(1, 2), metric).tolist() == [0, 0]
    assert analyze_errors(ground_truth, matches, 1, 1.0).confusion.tolist() == [[0, 1], [0, 0]]


def test_analyze_errors_excludes_difficult_objects_and_low_scores():
    ground_truth = make_ground_truth([A, B, C, FAR], labels=[0, 0, 1, 1], difficult=[False, False, True, True])
    predictions = make_predictions(
        [[60, 60, 70, 70], A, B, C, A], labels=[0, 0, 1, 1, 0], scores=[0.9, 0.8, 0.5, 0.5, 0.1]
    )
    analysis = analyze_errors(ground_truth, match_detections(ground_truth, predictions, "coco"), 2, 0.5)
    assert analysis.confusion.tolist() == [[1, 1, 0], [0, 0, 0], [1, 0, 0]]
    assert (len(analysis.true_positives), len(analysis.false_positives)) == (1, 2)
    assert analysis.is_false_negative.tolist() == [False, True, False, False]
    assert analysis.precision[0].tolist() == [0.5] * 51 + [0] * 50
    expected = {"classification": 2 / 3 - 25.5 / 101, "background": 25.5 / 101}
    assert analysis.delta_ap == pytest.approx(dict.fromkeys(analysis.delta_ap, 0) | expected)
