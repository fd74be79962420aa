import json
import math
import re
from dataclasses import asdict

import numpy as np
import pytest

from detlab.metrics.coco_results import assign_integer_ids, encode_results
from detlab.metrics.results_join import read_results
from detlab.metrics.scores import compute_scores
from detlab_pipelines.errors import DataError
from detlab_pipelines.ground_truth import Category
from tests.platform.metrics.cases import CATEGORIES, make_ground_truth, make_predictions, make_random_case

ENTRY = {"image_id": 1, "category_id": 7, "bbox": [10, 20, 30, 40], "score": 0.5}


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, image_ids=(1,), encoding="utf-8"):
        path = tmp_path / "results.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return read_results(path, make_ground_truth([], image_ids=image_ids), CATEGORIES).predictions

    return read_content


def test_encode_results_uses_source_ids_and_drops_nan():
    predictions = make_predictions([[10, 20, 40, 60]] * 2, image=1, labels=1, scores=[0.5, np.nan])
    assert json.loads(encode_results(predictions, [5, "000007"], CATEGORIES, ["a.jpg", "b.jpg"])) == [
        ENTRY | {"image_id": "000007", "category_name": "bee", "file_name": "b.jpg"}
    ]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [(["cat", "dog"], [1, 2]), ([0, "cat", 7], [0, 8, 7]), (["3", "03", "1", 1], [3, 4, 5, 1])],
)
def test_assign_integer_ids_keeps_integers_and_numbers_the_others(ids, expected):
    assert assign_integer_ids([Category(name=str(index), id=id) for index, id in enumerate(ids)]) == expected


def test_results_round_trip_preserves_predictions(read_content):
    ground_truth, predictions = make_random_case(0)
    restored = read_content(
        encode_results(predictions, ground_truth.image_ids, CATEGORIES).decode(), ground_truth.image_ids
    )
    np.testing.assert_equal(asdict(restored), asdict(predictions))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_results_ignores_encoding_and_extra_fields(read_content, encoding):
    predictions = read_content([ENTRY | {"segmentation": {"counts": "NaN"}}], encoding=encoding)
    expected = make_predictions([[10, 20, 40, 60]], labels=1, scores=[0.5])
    np.testing.assert_equal(asdict(predictions), asdict(expected))


def test_read_results_with_empty_list_gives_zero_ap(read_content):
    assert compute_scores(make_ground_truth([[0, 0, 9, 9]]), read_content([]), CATEGORIES, "coco").metrics["ap"] == 0


@pytest.mark.parametrize(
    ("image_id", "known_ids"),
    [("7", [1, 7]), (7, [1, "7"]), (7.0, ["a", "000007"]), ("007", [70, 7]), (0, ["", "000"]), ("7", [7, "7"])],
)
def test_read_results_matches_numerically_equal_ids(read_content, image_id, known_ids):
    predictions = read_content([ENTRY | {"image_id": image_id, "category_id": "20"}], known_ids)
    assert (predictions.image_index.tolist(), predictions.labels.tolist()) == ([1], [2])


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (ENTRY | {"image_id": 2}, "image_id 2, which is not in the split"),
        (ENTRY | {"image_id": 7}, "image_id 7, which is ambiguous between ['07', '007']"),
        (ENTRY | {"category_id": 0}, "category_id 0, which is not in the split (its first ids are [3, 7, 20, 21])"),
        ({"image_id": 1, "category_id": 7, "bbox": [1, 2, 3, 4]}, "missing required field `score`"),
        (ENTRY | {"bbox": [1, 2, 3]}, "length 4"),
        (ENTRY | {"score": None}, "got `null`"),
        (ENTRY | {"score": math.nan}, "not finite"),
        (ENTRY | {"bbox": [1, 2, math.inf, 4]}, "not finite"),
    ],
)
def test_read_results_with_invalid_entry_reports_its_json_path(read_content, entry, cause):
    with pytest.raises(DataError, match=re.escape(cause)) as error:
        read_content([ENTRY, ENTRY, entry], [1, "07", "007"])
    assert "results.json" in str(error.value)
    assert "$[2]" in str(error.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "not valid JSON"), ('[{"image_id": 1', "not valid JSON"), ('{"images": []}', "not a COCO results file")],
)
def test_read_results_rejects_other_file_formats(read_content, content, cause):
    with pytest.raises(DataError, match=rf"results\.json: is {cause}"):
        read_content(content)
