import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import detlab
from detlab.config.resolver import apply_overrides, resolve_config
from detlab.data import open_dataset
from detlab.errors import UsageError
from detlab.inference.dataset import predict_shards
from detlab.inference.loading import TrainedModel, restore_detector
from detlab.models.dataset_stats import DatasetStats
from detlab.models.spec import ModelSpec
from detlab.run_store.storage import get_storage_root
from detlab.tuning.decoding import predict_with_specs
from detlab.tuning.space import ParameterSpace, get_decoding_parameters
from detlab_detectors.dense.fcos import Fcos
from detlab_pipelines.source import Source
from detlab_pipelines.synthetic import write_shapes
from tests.platform.runs import TINY_CONFIG, train_locally


@pytest.fixture
def forward_batch_sizes(monkeypatch):
    """The number of images in each call of `Fcos.forward`."""
    sizes, forward = [], Fcos.forward
    monkeypatch.setattr(Fcos, "forward", lambda self, images: sizes.append(len(images)) or forward(self, images))
    return sizes


def test_tune_decoding_matches_evaluate_with_one_forward_pass(trained, shards, forward_batch_sizes):
    data = str(shards.folder)
    result = detlab.tune(None, data, run=trained.name, trials=5)
    assert sum(forward_batch_sizes) == 11
    assert result.trials[0].metrics == detlab.evaluate(trained.name, data=data).metrics
    for trial in result.trials[1:]:
        assert trial.metrics == detlab.evaluate(trained.name, data=data, settings=trial.params).metrics
    assert len({trial.metrics["ap"] for trial in result.trials}) > 1
    assert result.best.metrics["ap"] == max(trial.metrics["ap"] for trial in result.trials)
    assert yaml.safe_load(Path(result.best_config).read_text()) == result.best.params


def test_tune_decoding_runs_one_pass_per_tta_setting(trained, shards, forward_batch_sizes):
    space = {"test.flip": {"grid": [False, True]}, "detector.suppression": {"grid": ["nms", "soft"]}}
    result = detlab.tune(None, str(shards.folder), run=trained.name, space=space)
    assert (len(result.trials), sum(forward_batch_sizes)) == (4, 11 + 22)
    last_trial = result.trials[-1]
    assert (
        last_trial.metrics == detlab.evaluate(trained.name, data=str(shards.folder), settings=last_trial.params).metrics
    )


def test_tune_decoding_reuses_data_options_and_rejects_training_images(trained, tmp_path):
    directory = write_shapes(tmp_path, train=40, val=1, seed=9)
    shutil.rmtree(directory / "val")
    (directory / "annotations/instances_val.json").unlink()
    dataset = open_dataset(Source(paths=directory, split_seed=1), get_storage_root(None))
    run = train_locally(dataset, "own-holdout", init=trained.name, epochs=1, lr=1e-5)

    baseline = detlab.tune(None, directory, run=run.name, trials=1).best
    assert baseline.metrics["ap"] > 0
    assert baseline.metrics == pytest.approx(run.read_history().best.metrics)
    with pytest.raises(UsageError, match=r"own-holdout was trained on \d of the 8 val images"):
        detlab.tune(None, Source(paths=directory, split_seed=2), run=run.name, trials=1)


def test_tune_decoding_rejects_training_key(trained, shards):
    with pytest.raises(UsageError, match="'lr' cannot change after training"):
        detlab.tune(None, str(shards.folder), run=trained.name, trials=3, space={"lr": {"low": 0.1, "high": 1}})


@pytest.mark.parametrize("name", ["centernet-triplets", "faster-rcnn", "yolov2"])
def test_predict_with_specs_matches_separately_loaded_model(name, shards):
    config = resolve_config(name, settings=TINY_CONFIG | {"image_size": 64, "detector.score_threshold": 0.001})
    if name == "faster-rcnn":
        config = apply_overrides(config, {"detector.test_proposals": 20})
    spec = ModelSpec.from_dataset(config, DatasetStats.from_dataset(shards))
    torch.manual_seed(0)
    weights = spec.build_detector().state_dict()
    space = ParameterSpace.from_widened_parameters(get_decoding_parameters(config), spec.config.to_flat_dict())
    corners = [{key: options[index] for key, options in space.as_grid().grids.items()} for index in (-1, 0)]
    specs = [spec.model_copy(update={"config": apply_overrides(spec.config, settings)}) for settings in corners]
    models = [TrainedModel(name, None, spec, restore_detector(spec, weights, torch.device("cpu"))) for spec in specs]
    expected = predict_shards(models[1], shards, "val")
    actual = predict_with_specs(models[0], specs, shards)[1]
    assert len(expected)
    assert np.array_equal(actual.boxes, expected.boxes)
    assert np.array_equal(actual.scores, expected.scores)
