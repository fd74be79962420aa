from dataclasses import asdict

import numpy as np
import pyarrow.parquet as pq
import pytest

from detlab.metrics.predictions import Predictions
from tests.platform.metrics.cases import make_random_case


def test_concatenate_preserves_order():
    predictions = make_random_case(0)[1]
    parts = [predictions.take(rows) for rows in np.split(np.arange(len(predictions)), [10, 10, 50])]
    np.testing.assert_equal(asdict(Predictions.concatenate(parts)), asdict(predictions))


@pytest.mark.parametrize(
    "predictions",
    [
        make_random_case(0)[1],
        Predictions.concatenate([]),
        Predictions(np.int32([1]), np.float32([[0.1, 2, 3, 4]]), np.float32([0.3]), np.int32([2])),
    ],
)
def test_parquet_round_trip_preserves_predictions(predictions, tmp_path):
    pq.write_table(predictions.to_table(), tmp_path / "p.parquet", row_group_size=64)
    restored = Predictions.from_table(pq.read_table(tmp_path / "p.parquet"))
    np.testing.assert_equal(asdict(restored), asdict(predictions))
    assert restored.boxes.shape == (len(predictions), 4)
