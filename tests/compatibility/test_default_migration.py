"""Runs, checkpoints and config files of release 0.1.0 keep their settings under the current default recipes."""

import json
import shutil
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import yaml

import detlab
from detlab.config.migration import get_legacy_recipes
from detlab.config.resolver import resolve_config
from detlab.errors import UsageError
from detlab.models.checkpoint import Checkpoint
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE
from detlab.run_store.info import build_run_info, get_run_name_prefix
from detlab.training.preflight import prepare_run, resolve_train_config
from detlab.training.run_request import RunRequest
from detlab_detectors.catalogue import get_detector_class
from tests.compatibility.release import RELEASE_DIRECTORY, iter_training_events, open_run, read_json

SHARDS = str(RELEASE_DIRECTORY / "shards")
LEGACY_CHECKPOINT = str(RELEASE_DIRECTORY / "runs/finished" / BEST_CHECKPOINT_FILE)
LEGACY_CONFIG = read_json("runs/interrupted/run.json")["config"]
RECIPE_SETTINGS = read_json("snapshots/recipe_settings.json")
# The overrides that the stored runs were trained with.
SETTINGS = {"backbone": "test_efficientnet", "pretrained": False, "image_size": 64, "batch_size": 4}
SETTINGS |= {"validate_every": 4, "precision": "fp32", "detector.width": 16}
SHORT_SETTINGS = SETTINGS | {"epochs": 1, "batch_size": 16}


def copy_run(source_name, storage, name):
    directory = shutil.copytree(RELEASE_DIRECTORY / "runs" / source_name, storage / "runs" / name)
    info = json.loads((directory / "run.json").read_text())
    (directory / "run.json").write_text(json.dumps(info | {"name": name}))
    return open_run(storage, name)


def select_config(storage, settings, detector="fcos", recipe="default", data=SHARDS):
    """Return the config that an unnamed `detlab train` would use, after all of its checks."""
    resolve_config = partial(resolve_train_config, detector, recipe, None, settings)
    name_prefix = get_run_name_prefix(config := resolve_config())
    request = RunRequest(
        None,
        name_prefix,
        [config],
        lambda get_recipes: [resolve_config(get_recipes)],
        lambda inputs: build_run_info(name_prefix, inputs.configs[0], inputs.stats.dataset),
    )
    with ExitStack() as stack:
        return prepare_run(request, data, None, storage, stack).configs[0]


def get_architecture(config):
    return config.feature_norm, config.detector["tower_depth"]


def interrupt_as_legacy(command, run_directory, detectors):
    """Interrupt `command` before its first trial under the recipes of 0.1.0, and store it as 0.1.0 did."""

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        for name in detectors:
            patch.setattr(get_detector_class(name), "recipes", {"default": {"detector.max_detections": 100}})
        patch.setattr("detlab.tuning.tuner.run_trials", interrupt)
        with pytest.raises(KeyboardInterrupt):
            command()
    info = json.loads((run_directory / "run.json").read_text())
    added_keys = ("feature_norm", "ignore_crowd", "muon_backbone")
    info["config"] = {key: value for key, value in info["config"].items() if not key.endswith(added_keys)}
    (run_directory / "run.json").write_text(json.dumps(info))


def assert_trained_as_legacy(run):
    config = Checkpoint.read(run / BEST_CHECKPOINT_FILE).spec.config
    assert (config.optimizer, config.base_lr, config.backbone_lr_factor) == ("adamw", 1e-3, 0.2)
    assert (config.feature_norm, config.detector.get("tower_depth", 4)) == (False, 4)


@pytest.mark.parametrize("case", RECIPE_SETTINGS)
def test_legacy_recipes_resolve_to_released_settings(case):
    expected = RECIPE_SETTINGS[case] | {"feature_norm": False, "ignore_crowd": False}
    actual = resolve_config(*case.split("/"), get_recipes=get_legacy_recipes).to_flat_dict()
    assert {key: actual[key] for key in expected} == expected


def test_legacy_recipes_apply_to_subclass_of_builtin_detector():
    assert get_legacy_recipes("tests.platform.tuning.faulty:Faulty")["default"] == {
        "feature_norm": False,
        "ignore_crowd": False,
        "detector.max_detections": 100,
    }


def test_train_unnamed_resumes_legacy_run_then_uses_current_defaults(local_ray, tmp_path):
    run = copy_run("interrupted", tmp_path, "fcos-1")
    result = detlab.train("fcos", SHARDS, workers=1, storage=tmp_path, settings=SETTINGS)
    assert (result.name, result.resumed_from_step, result.status) == ("fcos-1", 92, "finished")
    assert_trained_as_legacy(run)
    expected = Checkpoint.read(open_run(RELEASE_DIRECTORY, "finished") / LAST_CHECKPOINT_FILE).weights
    torch.testing.assert_close(Checkpoint.read(run / LAST_CHECKPOINT_FILE).weights, expected, rtol=1e-3, atol=1e-4)

    assert detlab.train("fcos", SHARDS, name="fcos-1", storage=tmp_path, settings=SETTINGS) == result
    assert select_config(tmp_path, SETTINGS) == resolve_config("fcos", settings=SETTINGS)


@pytest.mark.parametrize("source_name", ["finished", "interrupted"])
@pytest.mark.parametrize(
    ("setting", "difference"),
    [
        ({"optimizer": "muon"}, r"optimizer=adamw \(now muon\)"),
        ({"feature_norm": True}, r"feature_norm=False \(now True\)"),
        ({"seed": 1}, r"seed=0 \(now 1\)"),
    ],
)
def test_train_named_legacy_run_rejects_only_the_changed_setting(tmp_path, source_name, setting, difference):
    copy_run(source_name, tmp_path, "old")
    with pytest.raises(UsageError, match=rf"exists with {difference}\."):
        detlab.train("fcos", SHARDS, name="old", storage=tmp_path, settings=SETTINGS | setting)


@pytest.mark.parametrize("setting", [{"seed": 1}, {"feature_norm": True}])
def test_train_unnamed_with_other_setting_uses_current_defaults(tmp_path, setting):
    copy_run("interrupted", tmp_path, "fcos-1")
    assert select_config(tmp_path, SETTINGS | setting) == resolve_config("fcos", settings=SETTINGS | setting)


def test_train_unnamed_with_other_data_uses_current_defaults(tmp_path):
    run = copy_run("interrupted", tmp_path, "fcos-1")
    assert select_config(tmp_path, SETTINGS).optimizer == "adamw"
    run.create(run.read_info().model_copy(update={"fingerprint": "other"}))
    assert select_config(tmp_path, SETTINGS) == resolve_config("fcos", settings=SETTINGS)


def test_tune_unnamed_resumes_legacy_search_with_legacy_trials(local_ray, tmp_path):
    options = {"trials": 2, "confirm": 0, "parallel": 1, "storage": tmp_path, "settings": SHORT_SETTINGS}
    command = partial(detlab.tune, "fcos", SHARDS, **options)
    interrupt_as_legacy(command, tmp_path / "runs/fcos-search-1", ["fcos"])
    result = command()
    assert (result.name, len(result.trials), result.trials[0].params["lr"]) == ("fcos-search-1", 2, 1e-3)
    for trial in result.trials:
        assert_trained_as_legacy(open_run(tmp_path, trial.name))
    assert command(name="fcos-search-1") == result


@pytest.mark.slow
def test_study_named_resumes_legacy_study_with_legacy_runs(local_ray, tmp_path):
    options = {"seeds": 1, "parallel": 1, "name": "legacy-study", "storage": tmp_path, "settings": SHORT_SETTINGS}
    command = partial(detlab.study, "fcos", "centernet", data=SHARDS, **options)
    interrupt_as_legacy(command, tmp_path / "runs/legacy-study", ["fcos", "centernet"])
    with pytest.raises(UsageError, match=r"exists with fcos: feature_norm=False \(now True\); centernet: feature_norm"):
        command(feature_norm=True)
    result = command()
    assert len(result.trials) == 2
    for trial in result.trials:
        assert_trained_as_legacy(open_run(tmp_path, trial.name))


def test_init_from_legacy_checkpoint_adopts_architecture_but_not_optimizer(tmp_path):
    source = shutil.copy(LEGACY_CHECKPOINT, tmp_path / "source.safetensors")
    settings = SHORT_SETTINGS | {"init": source}
    config = select_config(tmp_path, settings)
    assert config == resolve_config("fcos", settings=settings | {"feature_norm": False, "detector.tower_depth": 4})
    assert config.optimizer == "muon"

    started, *_ = iter_training_events(open_run(tmp_path, "fine-tuned"), config.to_flat_dict())
    tensor_count = len(Checkpoint.read(open_run(RELEASE_DIRECTORY, "finished") / BEST_CHECKPOINT_FILE).weights) - 1
    assert any(f"{tensor_count} of {tensor_count} tensors were loaded" in note for note in started.notes)
    source.unlink()
    assert select_config(tmp_path, settings) == config


def test_init_keeps_given_shape_setting(tmp_path):
    with pytest.raises(UsageError, match=r"trained with detector\.tower_depth=4"):
        select_config(tmp_path, SETTINGS | {"init": LEGACY_CHECKPOINT, "detector.tower_depth": 3})


def test_init_without_feature_norm_rejects_config_with_it(tmp_path):
    with pytest.raises(UsageError, match="trained with feature_norm=False"):
        select_config(tmp_path, SETTINGS | {"init": LEGACY_CHECKPOINT, "feature_norm": True})


def test_init_with_feature_norm_rejects_config_without_it(tmp_path):
    source_config = resolve_config("fcos", settings=SHORT_SETTINGS)
    list(iter_training_events(open_run(tmp_path, "source"), source_config.to_flat_dict()))
    settings = SHORT_SETTINGS | {"init": "source"}
    assert select_config(tmp_path, settings) == resolve_config("fcos", settings=settings)
    with pytest.raises(UsageError, match=r"trained with feature_norm=True\."):
        select_config(tmp_path, settings | {"feature_norm": False})
    with pytest.raises(UsageError, match="trained with feature_norm=True"):
        select_config(tmp_path, settings, recipe="paper")


def test_config_file_saved_by_legacy_release_reproduces_its_run(tmp_path):
    (file := tmp_path / "best.yaml").write_text(yaml.safe_dump(LEGACY_CONFIG))
    expected, actual = LEGACY_CONFIG | {"feature_norm": False}, resolve_config(None, file=file).to_flat_dict()
    assert {key: actual[key] for key in expected} == expected
    assert resolve_config(None, file=file, settings={"feature_norm": True}).feature_norm


def test_partial_config_file_uses_current_defaults(tmp_path):
    (file := tmp_path / "partial.yaml").write_text("detector.name: fcos\noptimizer: adamw\n")
    assert resolve_config(None, file=file) == resolve_config("fcos", settings={"optimizer": "adamw"})
