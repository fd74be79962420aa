import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detlab.metrics.coco_results import encode_results
from detlab.metrics.results_join import read_results
from detlab.metrics.scores import compute_scores
from detlab_pipelines.ground_truth import Category
from tests.platform.metrics.cases import CATEGORIES, make_ground_truth, make_predictions, make_random_case

METRIC_NAMES = ["ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"]
METRIC_NAMES += ["ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"]


def evaluate_with_pycocotools(ground_truth, predictions, max_detections):
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": id} for id in ground_truth.image_ids],
        "categories": [{"id": category.id} for category in CATEGORIES],
        "annotations": [
            {
                "id": row + 1,
                "image_id": ground_truth.image_ids[ground_truth.image_index[row]],
                "category_id": CATEGORIES[ground_truth.labels[row]].id,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": ground_truth.area[row],
                "iscrowd": int(ground_truth.crowd[row]),
            }
            for row, (x1, y1, x2, y2) in enumerate(ground_truth.boxes)
        ],
    }
    coco.createIndex()
    results = json.loads(encode_results(predictions, ground_truth.image_ids, CATEGORIES))
    evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluation.params.maxDets = [1, 10, max_detections]
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation


@pytest.mark.parametrize("seed", range(5))
def test_coco_metrics_match_pycocotools(seed):
    ground_truth, predictions = make_random_case(seed)
    expected = evaluate_with_pycocotools(ground_truth, predictions, 100)
    scores = compute_scores(ground_truth, predictions, CATEGORIES, "coco")
    assert scores.metrics == pytest.approx(dict(zip(METRIC_NAMES, expected.stats, strict=True)), abs=1e-12)
    by_class = expected.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    assert scores.per_class == pytest.approx(dict(zip(["ant", "bee", "cat"], by_class[:3], strict=True)), abs=1e-12)


@pytest.mark.parametrize("max_detections", [20, 300])
def test_coco_metrics_with_other_max_detections_match_pycocotools(max_detections):
    ground_truth, predictions = make_random_case(0, num_images=2, num_detections=600)
    expected = evaluate_with_pycocotools(ground_truth, predictions, max_detections)
    expected.stats[0] = expected.eval["precision"][:, :, :3, 0, -1].mean()  # summarize() assumes maxDets=100
    names = [name.replace("100", str(max_detections)) for name in METRIC_NAMES]
    expected_metrics = dict(zip(names, expected.stats, strict=True))
    if max_detections > 100:
        standard_stats = evaluate_with_pycocotools(ground_truth, predictions, 100).stats
        expected_metrics |= {"ap_at_100": standard_stats[0], "ar100": standard_stats[8]}
    metrics = compute_scores(ground_truth, predictions, CATEGORIES, "coco", max_detections).metrics
    assert metrics == pytest.approx(expected_metrics, abs=1e-12)


def test_coco_metrics_without_a_limit_score_all_objects_of_a_dense_image():
    boxes = [[20 * n, 0, 20 * n + 10, 10] for n in range(400)]
    scores = compute_scores(make_ground_truth(boxes), make_predictions(boxes), CATEGORIES, "coco")
    expected = {"ap": 1, "ar400": 1, "ap_at_100": 26 / 101, "ar100": 0.25}
    assert {name: scores.metrics[name] for name in expected} == pytest.approx(expected)
    assert scores.notes == []


def test_coco_metrics_with_a_limit_report_the_excluded_detections():
    boxes = [[20 * n, 0, 20 * n + 10, 10] for n in range(8)]
    scores = compute_scores(make_ground_truth(boxes[-1]), make_predictions(boxes), CATEGORIES, "coco", 5)
    assert (scores.metrics["ap"], scores.notes) == (0, ["3 detections exceed max_detections=5 and were excluded."])


def test_coco_metrics_with_small_max_detections_omit_ar10_and_empty_area_ranges():
    boxes = [[20 * n, 0, 20 * n + 10, 10] for n in range(8)]
    metrics = compute_scores(make_ground_truth(boxes), make_predictions(boxes), CATEGORIES, "coco", 4).metrics
    ap = 51 / 101
    expected = {"ap": ap, "ap50": ap, "ap75": ap, "ap_small": ap, "ar1": 1 / 8, "ar4": 0.5, "ar_small": 0.5}
    assert metrics == pytest.approx(expected)


def test_coco_metrics_on_real_data_match_published_values(real_data):
    directory = real_data / "metrics/coco-100"
    document = json.loads((directory / "truth.json").read_text())
    image_ids = [image["id"] for image in document["images"]]
    category_ids = [category["id"] for category in document["categories"]]
    annotations = sorted(document["annotations"], key=lambda annotation: image_ids.index(annotation["image_id"]))
    boxes = np.array([annotation["bbox"] for annotation in annotations])
    ground_truth = make_ground_truth(
        np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
        image=[image_ids.index(annotation["image_id"]) for annotation in annotations],
        labels=[category_ids.index(annotation["category_id"]) for annotation in annotations],
        crowd=[annotation["iscrowd"] for annotation in annotations],
        area=[annotation["area"] for annotation in annotations],
        image_ids=image_ids,
    )
    categories = [Category(name=category["name"], id=category["id"]) for category in document["categories"]]
    predictions = read_results(directory / "detections.json", ground_truth, categories).predictions
    metrics = compute_scores(ground_truth, predictions, categories, "coco").metrics
    published = [0.503647, 0.696973, 0.571667, 0.593252, 0.557991, 0.489363]
    published += [0.386813, 0.593680, 0.595353, 0.654764, 0.603130, 0.553744]
    assert metrics == pytest.approx(dict(zip(METRIC_NAMES, published, strict=True)), abs=1e-6)
