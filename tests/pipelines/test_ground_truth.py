import dataclasses

import numpy as np
import pytest

from detlab_pipelines.ground_truth import GROUND_TRUTH_SCHEMA, GroundTruth


def generate_ground_truth(counts):
    rng, num_boxes = np.random.default_rng(0), sum(counts)
    return GroundTruth(
        image_ids=[7, "7", "é"][: len(counts)],
        files=[f"{image_index}.jpg" for image_index in range(len(counts))],
        sizes=rng.integers(1, 99, (len(counts), 2), np.int32),
        image_index=np.repeat(np.arange(len(counts)), counts),
        boxes=rng.random((num_boxes, 4)),
        labels=rng.integers(0, 5, num_boxes, np.int32),
        crowd=rng.random(num_boxes) < 0.5,
        difficult=rng.random(num_boxes) < 0.5,
        area=rng.random(num_boxes),
        extremes=rng.random((num_boxes, 4, 2), np.float32),
    )


@pytest.mark.parametrize("counts", [[3], [0], [2, 2, 2], [0, 0], [1, 0, 4]])
def test_to_table_any_box_counts_round_trips(counts):
    ground_truth = generate_ground_truth(counts)
    table = ground_truth.to_table()
    assert table.schema == GROUND_TRUTH_SCHEMA
    np.testing.assert_equal(dataclasses.asdict(GroundTruth.from_table(table)), dataclasses.asdict(ground_truth))


def test_take_and_concatenate_keep_boxes_with_images():
    ground_truth = generate_ground_truth([1, 0, 4])
    joined = GroundTruth.concatenate([ground_truth.take(np.array([2, 1])), ground_truth.take(np.array([0]))])
    assert joined.to_table() == ground_truth.to_table().take([2, 1, 0])
