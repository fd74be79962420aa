import pickle
import re
import shutil
from dataclasses import replace

import pytest
import torch

from detlab.config.resolver import resolve_config
from detlab.distributed import DistributedContext
from detlab.models import dataset_stats
from detlab.models.dataset_stats import DatasetStats
from detlab.models.spec import ModelSpec
from detlab.training.data_loader import iter_batches
from detlab_pipelines.stream.rows import read_locally
from tests.pipelines.datasets import edit_json, generate_samples, write_dataset
from tests.platform.runs import TINY_CONFIG, make_train_job, prepare_shards


def prepare_dense_shards(directory, num_boxes):
    """Write shards and delete their source. The last image has `num_boxes` + 129 boxes, the others `num_boxes`."""
    train = generate_samples(7, box_count_range=(num_boxes, num_boxes + 1))
    train += generate_samples(1, 1, "full", (num_boxes + 129, num_boxes + 130))
    source = write_dataset(directory / "source", "coco", train, generate_samples(2, 2, "v"))
    dataset = prepare_shards(source, directory / "shards")
    shutil.rmtree(source)
    # A few of the random boxes repeat, which is noted.
    return replace(dataset, manifest=dataset.manifest.model_copy(update={"notes": []}))


def test_dataset_stats_pickle_size_is_independent_of_box_count(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_stats, "MAX_SAMPLED_BOXES", 100)
    sparse_pickle, dense_pickle = (
        pickle.dumps(DatasetStats.from_dataset(prepare_dense_shards(tmp_path / str(num_boxes), num_boxes)))
        for num_boxes in (200, 900)
    )
    assert len(dense_pickle) == len(sparse_pickle) < 5000


def test_iter_batches_fixed_shapes_keep_all_boxes_of_densest_image(tmp_path):
    job = make_train_job(
        prepare_dense_shards(tmp_path, 0), "crowded", **{"augment.scale": (1, 1), "image_size": "128x128"}
    )
    spec = ModelSpec.from_dataset(job.config, job.data)
    batch = next(iter_batches(spec, job.data, DistributedContext(torch.device("cpu")), 0, read_locally, "replayed"))
    assert sorted(batch.targets.valid.sum(dim=1).tolist()) == [0] * 7 + [129]


@pytest.mark.parametrize(("recipe", "region_count"), [("default", 1), ("paper", 0)])
def test_iter_batches_crowd_box_is_an_ignore_region_except_in_paper_recipe(tmp_path, recipe, region_count):
    source = write_dataset(tmp_path / "source", "coco", generate_samples(8), generate_samples(2, 2, "v"))
    edit_json(source / "annotations/instances_train2017.json", lambda coco: coco["annotations"][0].update(iscrowd=1))
    stats = DatasetStats.from_dataset(prepare_shards(source, tmp_path / "shards"))
    spec = ModelSpec.from_dataset(
        resolve_config("fcos", recipe, settings=TINY_CONFIG | {"augment.scale": (1, 1)}), stats
    )
    batch = next(iter_batches(spec, stats, DistributedContext(torch.device("cpu")), 0, read_locally, "eager"))
    regions = batch.targets.ignore_regions
    assert (regions[..., 2] > regions[..., 0]).sum() == region_count


@pytest.mark.parametrize(
    ("max_objects", "settings", "max_detections", "limiting_settings"),
    [
        (100, {}, 100, []),
        (101, {}, 200, []),
        (1418, {}, 2200, []),
        (1418, {"detector.max_detections": 300}, 300, ["max_detections", "test_proposals"]),
        (1418, {"detector.test_proposals": 500}, 2200, ["test_proposals"]),
    ],
)
def test_spec_limits_follow_data_unless_set(tmp_path, max_objects, settings, max_detections, limiting_settings):
    stats = replace(DatasetStats.from_dataset(prepare_dense_shards(tmp_path, 0)), max_objects=max_objects)
    spec = ModelSpec.from_dataset(resolve_config("faster-rcnn", settings=settings), stats)
    assert spec.config.detector["max_detections"] == max_detections
    assert [re.search(r"detector\.(\w+)", note)[1] for note in spec.notes] == limiting_settings


def test_dataset_stats_max_objects_includes_val_split(tmp_path):
    train, val = generate_samples(3, box_count_range=(2, 3)), generate_samples(2, 2, "v", (150, 151))
    stats = DatasetStats.from_dataset(prepare_shards(write_dataset(tmp_path / "a", "coco", train, val), tmp_path / "b"))
    assert (stats.max_boxes, stats.max_objects, stats.max_regions) == (2, 150, 0)
