import shutil

import pytest
import torch

from detlab.config.resolver import resolve_config
from detlab.errors import UsageError
from detlab.models.checkpoint import Checkpoint
from detlab.models.dataset_stats import DatasetStats
from detlab.models.fine_tuning import load_initial_weights
from detlab.models.spec import ModelSpec
from detlab.run_store.directory import BEST_CHECKPOINT_FILE
from detlab.run_store.events import ValidationEvent
from detlab.training.preflight import check_init, resolve_train_config
from detlab_detectors.catalogue import CATALOGUE
from detlab_pipelines.ground_truth import Category
from detlab_pipelines.synthetic import write_shapes
from tests.platform.runs import (
    TINY_CONFIG,
    iter_training_events,
    load_final_weights,
    make_train_job,
    prepare_shards,
    train_locally,
)

SENTINEL = 7  # no layer is initialized to this value


def make_spec(shards, name, classes, **settings):
    spec = ModelSpec.from_dataset(
        resolve_config(name, settings=TINY_CONFIG | {"init": "source"} | settings), DatasetStats.from_dataset(shards)
    )
    return spec.model_copy(update={"categories": [Category(name=class_name, id=class_name) for class_name in classes]})


def find_reinitialized_tensors(source_spec, target_spec):
    """Initialize a detector of `target_spec` from one of `source_spec`. Return the unloaded tensors and the note."""
    source = Checkpoint(
        source_spec,
        {name: torch.full_like(tensor, SENTINEL) for name, tensor in source_spec.build_detector().state_dict().items()},
    )
    detector = target_spec.build_detector()
    note = load_initial_weights(source, target_spec, detector)
    return {name: tensor for name, tensor in detector.state_dict().items() if not (tensor == SENTINEL).all()}, note


@pytest.mark.parametrize("name", CATALOGUE)
def test_load_initial_weights_different_classes_reinitialize_only_class_layers(shards, name):
    source_spec, extended_spec = make_spec(shards, name, "abc"), make_spec(shards, name, "abcde")
    shapes = {key: tensor.shape for key, tensor in source_spec.build_detector().state_dict().items()}
    class_dependent_keys = {
        key for key, tensor in extended_spec.build_detector().state_dict().items() if tensor.shape != shapes[key]
    }

    assert class_dependent_keys
    for target_spec in (extended_spec, make_spec(shards, name, "abx")):
        reinitialized, note = find_reinitialized_tensors(source_spec, target_spec)
        assert reinitialized.keys() == class_dependent_keys | {"images_seen"}
        assert (
            f"{len(shapes) - len(reinitialized):,} of {len(shapes) - 1:,} tensors were loaded. The classes differ"
            in note
        )


def test_load_initial_weights_class_layers_are_kept_only_for_same_class_order(shards):
    source_spec = make_spec(shards, "fcos", "abc")
    assert find_reinitialized_tensors(source_spec, source_spec)[0].keys() == {"images_seen"}
    reinitialized, note = find_reinitialized_tensors(source_spec, make_spec(shards, "fcos", "acb"))
    assert reinitialized.keys() == {"images_seen", "head.classes.weight", "head.classes.bias"}
    assert "head.classes" in note


def test_load_initial_weights_class_names_in_other_case_keep_class_layers(shards):
    source_spec, target_spec = make_spec(shards, "fcos", ["dog", "cat"]), make_spec(shards, "fcos", ["Dog", "CAT"])
    assert find_reinitialized_tensors(source_spec, target_spec)[0].keys() == {"images_seen"}
    assert "head.classes.bias" in find_reinitialized_tensors(source_spec, make_spec(shards, "fcos", ["Dog"]))[0]


@pytest.mark.parametrize("name", ["fcos", "retinanet"])
@pytest.mark.parametrize("classes", ["abc", "wxyz"])
def test_load_initial_weights_smaller_tower_depth_raises(shards, name, classes):
    source_spec = make_spec(shards, name, "abc", **{"detector.tower_depth": 3})
    with pytest.raises(UsageError, match=r"trained with detector\.tower_depth=3"):
        find_reinitialized_tensors(source_spec, make_spec(shards, name, classes, **{"detector.tower_depth": 1}))


def test_check_init_source_trained_on_val_images_raises(trained, shapes, tmp_path):
    directory = write_shapes(tmp_path / "data", train=8, val=4, seed=5)
    for source, target in zip(sorted((shapes / "train").iterdir())[:3], (directory / "val").iterdir(), strict=False):
        shutil.copy(source, target)
    dataset = prepare_shards(directory, tmp_path / "shards")
    spec = make_train_job(dataset, "seen-val", init=trained.name).spec
    with pytest.raises(UsageError, match="init=trained was trained on 3 of the 4 val images"):
        check_init(spec, dataset, None)


def test_fine_tuned_checkpoint_records_training_images_of_source(trained, shards, tmp_path):
    dataset = prepare_shards(write_shapes(tmp_path / "data", train=8, val=4, seed=6), tmp_path / "shards")
    run = train_locally(dataset, "inherited-images", init=trained.name, epochs=1)
    record = Checkpoint.read(run / BEST_CHECKPOINT_FILE).record
    expected = sorted([*shards.read_image_hashes("train"), *dataset.read_image_hashes("train")])
    assert (record.image_hashes.tolist(), record.data.train_image_count) == (expected, 8)


def test_check_init_different_architecture_reports_source_settings(trained, shards):
    for detector, settings, message in [
        ("fcos", {"backbone": "resnet10t"}, "trained with backbone=test_resnet"),
        ("fcos", {"detector.width": 96}, "trained with detector.width=None"),
        ("foveabox", {}, "trained with the detector fcos"),
        ("fcos", {"init": "absent"}, "no run 'absent'"),
    ]:
        config = resolve_config(detector, settings=TINY_CONFIG | {"init": trained.name} | settings)
        with pytest.raises(UsageError, match=message):
            check_init(ModelSpec.from_dataset(config, DatasetStats.from_dataset(shards)), shards, None)


def test_fine_tuning_starts_from_source_and_resumes_without_it(trained, shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(str(trained / BEST_CHECKPOINT_FILE), "source.safetensors")
    settings = {"init": resolve_train_config("fcos", "default", None, {"init": "source.safetensors"}).init, "lr": 1e-5}
    assert settings["init"] == str(tmp_path / "source.safetensors")
    uninterrupted = train_locally(shards, "tuned-uninterrupted", **settings)
    assert uninterrupted.read_history().best.metrics["ap"] == pytest.approx(
        trained.read_history().best.metrics["ap"], abs=0.05
    )

    job = make_train_job(shards, "tuned-resumed", **settings)
    events = iter_training_events(job)
    next(event for event in events if isinstance(event, ValidationEvent))
    next(events)  # the checkpoint is saved before this event
    events.close()
    (tmp_path / "source.safetensors").unlink()
    check_init(job.spec, shards, None)
    started, *_ = iter_training_events(job)

    assert started.step == 8
    assert sum(note.startswith("Started from") for note in started.notes) == 1
    torch.testing.assert_close(load_final_weights(job.run), load_final_weights(uninterrupted))
