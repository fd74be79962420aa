import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from detlab.errors import UsageError
from detlab.models import checkpoint
from detlab.models.checkpoint import Checkpoint, CorruptCheckpointError
from detlab.models.training_record import TrainingRecord
from detlab.run_store.directory import BEST_CHECKPOINT_FILE
from detlab_pipelines.storage import StoragePath
from tests.compatibility.release import RELEASE_DIRECTORY


def test_checkpoint_alone_restores_detector(trained):
    stored = Checkpoint.read(trained / BEST_CHECKPOINT_FILE)
    assert [category.name for category in stored.spec.categories] == ["diamond", "disc", "triangle"]
    assert stored.spec.layout.canvases == ((96, 128),)
    assert stored.spec.config.detector["range_scale"] == 0.5
    detector = stored.spec.build_detector(for_training=False)
    detector.load_state_dict(stored.weights)
    torch.testing.assert_close(detector.state_dict(), stored.weights, rtol=0, atol=0)


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_checkpoint_read_rejects_pickle_or_truncated_file_without_executing_it(trained, tmp_path):
    for content in (
        pickle.dumps(TouchOnUnpickle(tmp_path / "executed")),
        (trained / BEST_CHECKPOINT_FILE).read_bytes()[:-10],
        b"",
    ):
        (tmp_path / "model.safetensors").write_bytes(content)
        with pytest.raises(UsageError, match=r"model\.safetensors is not a detlab checkpoint"):
            Checkpoint.read(StoragePath.from_uri(tmp_path / "model.safetensors"))
    assert not (tmp_path / "executed").exists()


def test_checkpoint_read_changed_byte_raises_and_names_file(trained, tmp_path):
    stored, file = Checkpoint.read(trained / BEST_CHECKPOINT_FILE), tmp_path / "model.safetensors"
    replace(stored, weights={"weight": torch.arange(64.0)}).write(StoragePath.from_uri(file))
    content = file.read_bytes()
    version_index = re.search(rb"version.{4}2", content).end() - 1
    for index in [*range(0, len(content), 13), version_index, len(content) - 1]:
        file.write_bytes(content[:index] + bytes([content[index] ^ 3]) + content[index + 1 :])  # version 2 becomes 1
        with pytest.raises(CorruptCheckpointError, match=r"model\.safetensors"):
            Checkpoint.read(StoragePath(str(file)))


def test_checkpoint_read_half_zeroed_file_reports_checksum(trained, tmp_path):
    content = (trained / BEST_CHECKPOINT_FILE).read_bytes()
    (file := tmp_path / "zeroed.safetensors").write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(UsageError, match=r"zeroed\.safetensors .* does not match its checksum"):
        Checkpoint.read(StoragePath.from_uri(file))


def test_checkpoint_with_million_images_stores_eight_bytes_each(trained, tmp_path):
    stored, file = Checkpoint.read(trained / BEST_CHECKPOINT_FILE), StoragePath.from_uri(tmp_path / "large")
    image_hashes = np.random.default_rng(0).integers(2**64, size=1_001_000, dtype=np.uint64)
    record = replace(stored.record, image_hashes=np.sort(image_hashes[:1_000_000]), command='"checksum":"')
    replace(stored, record=record).write(file)

    assert file.get_size() - (trained / BEST_CHECKPOINT_FILE).get_size() < 8_010_000
    assert (restored := Checkpoint.read(file).record) == record
    assert restored.find_training_images(image_hashes[999_000:]).tolist() == [True] * 1000 + [False] * 1000


def test_checkpoint_of_release_0_1_has_empty_record():
    stored = Checkpoint.read(StoragePath.from_uri(RELEASE_DIRECTORY / "runs/finished/best.safetensors"))
    assert (stored.record, stored.validation) == (TrainingRecord(), None)
    assert stored.record.find_training_images(np.arange(3, dtype=np.uint64)).tolist() == [False] * 3


def test_checkpoint_read_rejects_newer_format(trained, monkeypatch):
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 0)
    with pytest.raises(UsageError, match="format 2, newer than the supported format 0"):
        Checkpoint.read(trained / BEST_CHECKPOINT_FILE)
