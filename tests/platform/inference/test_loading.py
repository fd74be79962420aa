import sys
from dataclasses import replace

import pytest
import torch

from detlab.errors import UsageError
from detlab.inference.loading import load_model
from detlab.models.checkpoint import Checkpoint
from detlab.run_store.directory import BEST_CHECKPOINT_FILE
from detlab_pipelines.storage import StoragePath
from tests.platform.runs import train_locally

CPU = torch.device("cpu")


def test_load_model_by_name_id_directory_or_file_restores_weights(trained):
    weights, run_id = Checkpoint.read(trained / BEST_CHECKPOINT_FILE).weights, load_model(trained.name, CPU).run_id
    for run in (trained.name, run_id, str(trained.location), str(trained / BEST_CHECKPOINT_FILE)):
        detector = load_model(run, CPU).detector
        assert not detector.training
        torch.testing.assert_close(dict(detector.state_dict()), weights, rtol=0, atol=0)


def test_load_model_overrides_only_inference_settings(trained):
    model = load_model(trained.name, CPU, {"test.flip": True, "detector": {"nms_iou": 0.3}})
    assert (model.spec.config.test.flip, model.detector.config.nms_iou) == (True, 0.3)
    for key in ("image_size", "detector.width"):
        with pytest.raises(UsageError, match=f"'{key}' cannot change after training.*detector.nms_iou"):
            load_model(trained.name, CPU, {key: 64})


def test_load_model_invalid_reference_reports_cause(trained, tmp_path):
    checkpoint = Checkpoint.read(trained / BEST_CHECKPOINT_FILE)
    removed_key = min(name for name in checkpoint.weights if name.endswith(".weight"))  # tensor order is arbitrary
    partial_weights = {name: tensor for name, tensor in checkpoint.weights.items() if name != removed_key}
    replace(checkpoint, weights=partial_weights).write(StoragePath.from_uri(tmp_path / "partial"))
    (tmp_path / "truncated").write_bytes((trained / BEST_CHECKPOINT_FILE).read_bytes()[:-10])
    torch.save({}, tmp_path / "pickled.pt")
    for run, message in [
        ("trainde", "Did you mean 'trained'"),
        (tmp_path / "missing", "no checkpoint at"),
        (tmp_path / "truncated", "corrupt"),
        (tmp_path / "pickled.pt", "not a detlab checkpoint"),
        (tmp_path / "partial", "does not match .* Missing key"),
        ("models:/no version", "must be models:/NAME@ALIAS"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_model(run, CPU)


def test_load_model_untrusted_checkpoint_does_not_import_module(trained, shards, tmp_path, monkeypatch):
    (tmp_path / "untrusted.py").write_text("from detlab_detectors.dense.fcos import Fcos")
    monkeypatch.syspath_prepend(tmp_path)
    original, file = Checkpoint.read(trained / BEST_CHECKPOINT_FILE), tmp_path / "untrusted.safetensors"
    config = original.spec.config.model_copy(
        update={"detector": original.spec.config.detector | {"name": "untrusted:Fcos"}}
    )
    replace(original, spec=original.spec.model_copy(update={"config": config})).write(StoragePath.from_uri(file))

    for settings in ({}, {"detector.name": "fcos"}):
        with pytest.raises(UsageError, match=r"If you trust that code, add detector\.name=untrusted:Fcos"):
            load_model(file, CPU, settings)
    with pytest.raises(UsageError, match="trained with the detector untrusted:Fcos"):
        train_locally(shards, "from-untrusted", init=str(file))
    assert "untrusted" not in sys.modules
    load_model(file, CPU, {"detector.name": "untrusted:Fcos"})
    assert sys.modules.pop("untrusted")
