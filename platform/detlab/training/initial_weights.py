"""Passing a run's initial weights to workers that can access neither the model hub nor the driver's disk."""

import os
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from detlab.config.schema import TrainConfig
from detlab.errors import UsageError
from detlab.inference.loading import find_checkpoint
from detlab.models.checkpoint import Checkpoint
from detlab_detectors.networks.weights import find_local_weights
from detlab_pipelines.storage import StoragePath

WEIGHTS_DIRECTORY = "weights"


def is_local_cluster() -> bool:
    """Return whether the current or future Ray cluster is only this machine, so workers share the driver's files."""
    ray = sys.modules.get("ray")
    has_other_nodes = ray is not None and ray.is_initialized() and len(ray.nodes()) > 1
    return os.environ.get("RAY_ADDRESS", "") in ("", "local") and not has_other_nodes


@dataclass(frozen=True)
class InitialWeights:
    """Names of uploaded files in the storage. For None, a worker uses the config key of the same name."""

    pretrained: str | None = None
    init: str | None = None

    def resolve_pretrained(self, config: TrainConfig, root: StoragePath) -> bool | str:
        return str(_fetch_to_node(root / WEIGHTS_DIRECTORY / self.pretrained)) if self.pretrained else config.pretrained

    def load_init_checkpoint(self, init: str, root: StoragePath) -> Checkpoint:
        if self.init:
            return Checkpoint.read(StoragePath.from_uri(_fetch_to_node(root / WEIGHTS_DIRECTORY / self.init)))
        return find_checkpoint(init, str(root)).checkpoint


@dataclass
class WeightUploader:
    """Uploads weights from the driver. Files are named by content hash, so each is uploaded once for all runs."""

    root: StoragePath
    uploaded_names: dict[Path | str, str | None] = field(default_factory=dict)

    def __call__(self, config: Mapping[str, Any]) -> InitialWeights:
        """Upload the `pretrained` and `init` weights of the flat `config`, unless the cluster is local."""
        if is_local_cluster():
            return InitialWeights()
        file, init = find_local_weights(config["backbone"], config["pretrained"]), config["init"]
        if file and file not in self.uploaded_names:
            self.uploaded_names[file] = self._upload(file)
        if init and init not in self.uploaded_names:
            self.uploaded_names[init] = self._upload_checkpoint(init)
        return InitialWeights(self.uploaded_names[file] if file else None, self.uploaded_names.get(init))

    def _upload_checkpoint(self, init: str) -> str | None:
        # The checkpoint may have been deleted. A resumed run does not need it.
        with suppress(UsageError), tempfile.TemporaryDirectory() as temporary_directory:
            file = Path(temporary_directory, "init.safetensors")
            replace(find_checkpoint(init, str(self.root)).checkpoint, training={}).write(StoragePath.from_uri(file))
            return self._upload(file)
        return None

    def _upload(self, file: Path) -> str:
        target = self.root / WEIGHTS_DIRECTORY / f"{xxhash.xxh3_128_hexdigest(file.read_bytes())}{file.suffix}"
        if not target.exists():
            StoragePath.from_uri(file).copy_to(target)
        return target.name


def _fetch_to_node(file: StoragePath) -> Path:
    """Return a local path to `file`. A remote file is downloaded once per node, for all workers and trials."""
    if file.is_local:
        return Path(file.path)
    cached_path = Path.home() / ".cache/detlab" / WEIGHTS_DIRECTORY / file.name
    with FileLock(f"{cached_path}.lock"):
        if not cached_path.exists():
            file.copy_to(StoragePath.from_uri(cached_path))
    return cached_path
