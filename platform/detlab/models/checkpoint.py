"""Checkpoints: a self-contained safetensors file with no executable content."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from detlab.errors import UsageError
from detlab.models.spec import ModelSpec
from detlab.models.training_record import TrainingRecord
from detlab.run_store.checkpoint_header import read_header
from detlab.run_store.data_record import DataRecord
from detlab.run_store.events import ValidationEvent
from detlab_pipelines.storage import StoragePath

FORMAT_VERSION = 2  # format 1 has no checksum, record or validation
IMAGE_HASHES_TENSOR = "record/image_hashes"
# The metadata entry `checksum` is the hash of all other bytes of the file. It is serialized as this prefix and digits.
CHECKSUM_PREFIX, CHECKSUM_LENGTH = b'"checksum":"', 32


class CorruptCheckpointError(UsageError):
    """A file is readable, but its content is not an intact checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    weights: Mapping[str, Tensor]  # for inference
    progress: dict[str, Any] = field(default_factory=dict)  # state of the training loop
    training: Mapping[str, Tensor] = field(default_factory=dict)  # other tensors needed to resume; empty at the end
    record: TrainingRecord = field(default_factory=TrainingRecord)
    validation: ValidationEvent | None = None  # of `weights`, in a run's best checkpoint

    def write(self, file: StoragePath) -> None:
        groups, record = {"weights": self.weights, "training": self.training}, self.record
        tensors = {
            f"{prefix}/{name}": value.contiguous() for prefix, group in groups.items() for name, value in group.items()
        }
        tensors[IMAGE_HASHES_TENSOR] = torch.tensor(record.image_hashes.view(np.int64))
        header = {
            "version": FORMAT_VERSION,
            "spec": self.spec.model_dump(mode="json"),
            "progress": self.progress,
            "data": record.data and record.data.model_dump(mode="json"),
            "command": record.command,
            "thresholds": record.thresholds,
            "overall_threshold": record.overall_threshold,
            "validation": self.validation and self.validation.model_dump(),
        }
        content = save(tensors, {"detlab": json.dumps(header), "checksum": "0" * CHECKSUM_LENGTH})
        before, _, after = _split_at_checksum(content)
        with file.open_atomic_writer() as stream:
            for part in (before, _compute_checksum(before, after), after):
                stream.write(part)

    @classmethod
    def read(cls, file: StoragePath) -> Checkpoint:
        try:
            content = file.read_bytes()
        except OSError as error:
            raise UsageError(f"The checkpoint {file} cannot be read ({error}).") from error
        try:
            header = read_header(io.BytesIO(content))
            if header["version"] <= FORMAT_VERSION:
                return cls._parse_content(content, header)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise CorruptCheckpointError(f"{file} is not a detlab checkpoint, or is corrupt ({error}).") from error
        raise UsageError(
            f"{file} has checkpoint format {header['version']}, newer than the supported format {FORMAT_VERSION}. "
            "Upgrade detlab."
        )

    @classmethod
    def _parse_content(cls, content: bytes, header: dict[str, Any]) -> Checkpoint:
        has_record = "thresholds" in header or header["version"] > 1  # one damaged byte must not disable the check
        if has_record:
            before, checksum, after = _split_at_checksum(content)
            if checksum != _compute_checksum(before, after):
                raise ValueError("its content does not match its checksum")
        tensors = load(content)
        weights, training = select_by_prefix(tensors, "weights/"), select_by_prefix(tensors, "training/")
        spec = ModelSpec.model_validate(header["spec"])
        if not has_record:
            return cls(spec, weights, header["progress"], training)
        record = TrainingRecord(
            data=header["data"] and DataRecord.model_validate(header["data"]),
            command=header["command"],
            thresholds=header["thresholds"],
            overall_threshold=header["overall_threshold"],
            image_hashes=tensors[IMAGE_HASHES_TENSOR].numpy().view(np.uint64),
        )
        validation = header["validation"] and ValidationEvent.model_validate(header["validation"])
        return cls(spec, weights, header["progress"], training, record, validation)


def _split_at_checksum(content: bytes) -> tuple[memoryview, memoryview, memoryview]:
    """Return views of the bytes before the checksum's digits, of the digits, and of the bytes after them."""
    if (index := content.find(CHECKSUM_PREFIX)) < 0:
        raise ValueError("it has no checksum")
    view, start = memoryview(content), index + len(CHECKSUM_PREFIX)
    return view[:start], view[start : start + CHECKSUM_LENGTH], view[start + CHECKSUM_LENGTH :]


def _compute_checksum(before: memoryview, after: memoryview) -> bytes:
    hasher = xxhash.xxh3_128(before)
    hasher.update(after)
    return hasher.hexdigest().encode()


def select_by_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def copy_to_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return CPU copies of `tensors`, which later training steps cannot modify."""
    copies = {name: value.detach().to("cpu", non_blocking=True, copy=True) for name, value in tensors.items()}
    if any(value.is_cuda for value in tensors.values()):  # one synchronization for all copies to pinned memory
        torch.cuda.current_stream().synchronize()
    return copies
