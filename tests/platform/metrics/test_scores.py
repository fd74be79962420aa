import numpy as np
import pytest

from detlab.metrics.predictions import Predictions
from detlab.metrics.scores import PRIMARY_METRIC, compute_scores
from tests.platform.metrics.cases import CATEGORIES, make_ground_truth, make_predictions, make_random_case

pytestmark = pytest.mark.parametrize("metric", PRIMARY_METRIC)

REGULAR, LARGE, INSIDE_LARGE = [0, 0, 50, 50], [100, 100, 300, 300], [120, 120, 150, 150]


def compute_primary_ap(ground_truth, boxes, metric):
    return compute_scores(ground_truth, make_predictions(boxes), CATEGORIES, metric).metrics[PRIMARY_METRIC[metric]]


def test_scores_without_detections_are_zero_and_print_nothing(metric, capfd):
    scores = compute_scores(make_random_case(0)[0], Predictions.concatenate([]), CATEGORIES, metric)
    assert list(scores.metrics.values()) == [0] * (12 if metric == "coco" else 1)
    assert scores.per_class == {"ant": 0, "bee": 0, "cat": 0}
    assert capfd.readouterr() == ("", "")


def test_primary_metric_is_the_mean_over_classes(metric, capfd):
    scores = compute_scores(*make_random_case(1, difficult_fraction=0.2), CATEGORIES, metric, max_detections=50)
    assert scores.metrics[PRIMARY_METRIC[metric]] == pytest.approx(np.mean(list(scores.per_class.values())))
    assert scores.notes == []
    assert capfd.readouterr() == ("", "")


def test_scores_are_independent_of_image_order(metric):
    ground_truth, predictions = make_random_case(2)
    reordered = predictions.take(np.argsort(-predictions.image_index, kind="stable"))
    expected = compute_scores(ground_truth, predictions, CATEGORIES, metric)
    assert compute_scores(ground_truth, reordered, CATEGORIES, metric) == expected


def test_scores_with_difficult_object_ignore_only_matching_detections(metric):
    ground_truth = make_ground_truth([REGULAR, LARGE], difficult=[False, True])
    assert compute_primary_ap(ground_truth, [REGULAR], metric) == pytest.approx(1)
    assert compute_primary_ap(ground_truth, [LARGE, LARGE, REGULAR], metric) == pytest.approx(1)
    assert compute_primary_ap(ground_truth, [INSIDE_LARGE, REGULAR], metric) == pytest.approx(0.5)


def test_scores_with_crowd_region_ignore_all_detections_inside_it(metric):
    ground_truth = make_ground_truth([REGULAR, LARGE], crowd=[False, True])
    assert compute_primary_ap(ground_truth, [INSIDE_LARGE, INSIDE_LARGE, REGULAR], metric) == pytest.approx(1)


@pytest.mark.parametrize(
    "ground_truth", [make_ground_truth([]), make_ground_truth([REGULAR, LARGE], crowd=[1, 0], difficult=[0, 1])]
)
def test_scores_without_evaluated_objects_are_empty(ground_truth, metric):
    scores = compute_scores(ground_truth, make_predictions([REGULAR]), CATEGORIES, metric)
    assert (scores.metrics, scores.per_class) == ({}, {})
    assert "no ground-truth objects" in scores.notes[0]


def test_scores_with_more_objects_than_max_detections_add_a_note(metric):
    ground_truth = make_ground_truth([REGULAR] * 5, image=[0, 0, 0, 1, 1], image_ids=[1, "b"])
    (note,) = compute_scores(ground_truth, make_predictions([REGULAR]), CATEGORIES, metric, max_detections=2).notes
    assert note.startswith("1 of 2 images have more objects (up to 3) than max_detections=2,")


@pytest.mark.parametrize(("found_count", "note_count"), [(7, 1), (2, 0)])
def test_scores_of_a_full_image_add_a_note_if_its_last_detections_find_objects(metric, found_count, note_count):
    objects = [[20 * n, 0, 20 * n + 10, 10] for n in range(8)]
    boxes = [LARGE] * 3 + objects[:found_count] + [LARGE] * (7 - found_count)
    notes = compute_scores(make_ground_truth(objects), make_predictions(boxes), CATEGORIES, metric, 10).notes
    assert [note.split(" while")[0] for note in notes] == ["1 of 1 images reach max_detections=10"] * note_count


def test_scores_exclude_non_finite_detections_and_add_a_note(metric):
    predictions = make_predictions([[0, 0, np.inf, 9], LARGE, REGULAR], scores=[0.9, np.nan, 0.5])
    scores = compute_scores(make_ground_truth([REGULAR]), predictions, CATEGORIES, metric)
    assert scores.per_class == pytest.approx({"ant": 1})
    assert scores.notes[0].startswith("2 of 3 detections")
