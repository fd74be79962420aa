"""Uploading local files to the cluster's storage. Keys are content-addressed, so each file is uploaded once."""

import hashlib
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from detlab.cluster.job_launcher import JobLauncher
from detlab.cluster.job_protocol import STORAGE_TOKEN_FILE
from detlab.console import print_status, progress_bar
from detlab.environment import get_home_directory
from detlab.errors import UsageError
from detlab_pipelines.errors import DataError
from detlab_pipelines.preparation.cache import get_cache_name
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.shards.manifest import MANIFEST_FILE
from detlab_pipelines.storage import StoragePath

CHUNK_BYTES = 64 * 2**20  # Ray accepts at most 100 MiB per request
MAX_RELAYED_BYTES = 2 * 2**30  # the head holds all of it in memory for ten minutes
NUM_UPLOAD_THREADS = 8


@dataclass(frozen=True)
class ClusterStorage:
    root: StoragePath  # the path as seen from the cluster
    home: str  # the head's $DETLAB_HOME
    is_accessible: bool  # from this machine

    @property
    def is_disk(self) -> bool:
        return "://" not in self.root.root


@dataclass
class Uploader:
    launcher: JobLauncher
    storage_option: str | None  # the command's --storage
    files: dict[str, StoragePath] = field(default_factory=dict)  # source files by storage key
    inputs: list[str] = field(default_factory=list)  # the keys that the head must copy to its disk

    @cached_property
    def storage(self) -> ClusterStorage:
        replies = self.launcher.run_control_job("describe_storage", storage=self.storage_option)
        root = (
            StoragePath.from_uri(self.storage_option)
            if self.storage_option and "://" in self.storage_option
            else StoragePath(replies["storage"])
        )
        with suppress(OSError, DataError):
            return ClusterStorage(
                root, replies["home"], (root / STORAGE_TOKEN_FILE).read_bytes().decode() == replies["token"]
            )
        return ClusterStorage(root, replies["home"], False)

    @property
    def cache_root(self) -> StoragePath:
        """The root under which to prepare shards. Accessible storage is written directly."""
        return self.storage.root if self.storage.is_accessible else StoragePath.from_uri(get_home_directory())

    def add_dataset(self, dataset: Dataset) -> str:
        """Queue the shards of `dataset`, and return their remote path."""
        prefix = f"shards/{get_cache_name(dataset.manifest)}"
        shards = [shard.file for shard in dataset.manifest.list_shards()]
        self.files |= {f"{prefix}/{name}": dataset.folder / name for name in (*shards, MANIFEST_FILE)}
        return str(self.storage.root / prefix)

    def add_files(self, files: Mapping[str, Path]) -> str:
        """Queue `files` under their relative names. Return a content-addressed directory on a disk the head reads."""
        digest = hashlib.sha256()
        for name, file in sorted(files.items()):
            with file.open("rb") as content:
                digest.update(repr((name, hashlib.file_digest(content, "sha256").digest())).encode())
        prefix = f"uploads/{digest.hexdigest()[:16]}"
        added = {f"{prefix}/{name}": StoragePath.from_uri(file) for name, file in files.items()}
        self.files |= added
        if self.storage.is_disk:
            return str(self.storage.root / prefix)
        self.inputs += added
        return f"{self.storage.home}/{prefix}"

    def add_file(self, file: Path) -> str:
        """Queue `file` and return its remote path."""
        return f"{self.add_files({file.name: file})}/{file.name}"

    def upload_files(self) -> None:
        sizes = {key: self.files[key].get_size() for key in self._list_missing_keys()}
        if not sizes:
            return
        print_status(f"Uploading {sum(sizes.values()) / 1e6:,.1f} MB to {self.storage.root}")
        if self.storage.is_accessible:
            self._upload_directly(sizes)
        else:
            self._upload_through_ray(sizes)

    def _list_missing_keys(self) -> list[str]:
        if not self.files:
            return []
        if not self.storage.is_accessible:
            keys = list(self.files)
            return self.launcher.run_control_job("list_missing_keys", storage=self.storage_option, keys=keys)["keys"]
        with ThreadPoolExecutor(NUM_UPLOAD_THREADS) as pool:
            exists_flags = pool.map(StoragePath.exists, [self.storage.root / key for key in self.files])
            return [key for key, exists in zip(self.files, exists_flags, strict=True) if not exists]

    def _upload_directly(self, sizes: dict[str, int]) -> None:
        def copy_file(key: str) -> int:
            self.files[key].copy_to(self.storage.root / key)
            return sizes[key]

        manifests = [key for key in sizes if key.endswith(MANIFEST_FILE)]  # last: they mark shards as complete
        uploaded_bytes, total_bytes = 0, sum(sizes.values())
        with progress_bar("Uploading", "MB") as update, ThreadPoolExecutor(NUM_UPLOAD_THREADS) as pool:
            for keys in ([key for key in sizes if key not in manifests], manifests):
                for size in pool.map(copy_file, keys):
                    uploaded_bytes += size
                    update(uploaded_bytes >> 20, total_bytes >> 20)

    def _upload_through_ray(self, sizes: dict[str, int]) -> None:
        """Upload through the Jobs API, the only route to a disk inside the cluster."""
        if sum(sizes.values()) > MAX_RELAYED_BYTES:
            raise UsageError(
                f"This machine cannot access the cluster's storage {self.storage.root}, and the upload of "
                f"{sum(sizes.values()) / 2**30:.1f} GiB exceeds the limit of {MAX_RELAYED_BYTES >> 30} GiB through "
                "Ray. Mount that disk or set the bucket's credentials, or copy the data to the cluster and pass its "
                "path there."
            )
        with tempfile.TemporaryDirectory(prefix="detlab-") as temp_directory:
            chunks = []
            for content in _iter_chunks(self.files[key] for key in sizes):
                chunk = Path(temp_directory, f"chunk_{uuid.uuid4().hex}")
                chunks.append(chunk)
                chunk.mkdir()
                (chunk / "content").write_bytes(content)
                (chunk / "__init__.py").write_text(f"# {chunk.name}")  # Ray deduplicates equal directories
            names = [chunk.name for chunk in chunks]
            self.launcher.run_control_job(
                "receive_files", chunks, storage=self.storage_option, sizes=sizes, modules=names
            )


def _iter_chunks(files: Iterable[StoragePath]) -> Iterator[bytes]:
    """Yield the concatenated bytes of `files` in chunks of `CHUNK_BYTES`. The last one is shorter."""
    chunk = bytearray()
    for file in files:
        with file.open() as stream:
            while part := stream.read(CHUNK_BYTES - len(chunk)):
                chunk += part
                if len(chunk) == CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
    yield bytes(chunk)
