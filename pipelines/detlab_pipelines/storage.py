"""Paths on any pyarrow file system."""

import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import fs

from detlab_pipelines.credentials import Uri, register_credentials, strip_credentials
from detlab_pipelines.errors import FileError

# Keyed by scheme and bucket, so a path's text is safe in messages and records, and this process can still open it.
_CREDENTIALS: dict[str, Uri] = {}


@dataclass(frozen=True)
class StoragePath:
    """A local or remote file or directory. It pickles without its connection, so each worker opens a new one."""

    root: str  # never with credentials
    parts: tuple[str, ...] = ()

    @classmethod
    def from_uri(cls, uri: str | Path | StoragePath) -> StoragePath:
        if isinstance(uri, StoragePath):
            return uri
        if "://" not in str(uri):
            return cls(str(Path(uri).expanduser().resolve()))
        parsed = Uri.parse(str(uri))
        if (public := parsed.without_credentials()) == parsed:
            return cls(str(uri))
        register_credentials(str(uri))
        _CREDENTIALS[_get_bucket(str(public))] = parsed
        return cls(str(public))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_path, (self.root, self.parts, _CREDENTIALS.get(_get_bucket(self.root)))

    def __truediv__(self, name: str) -> StoragePath:
        return StoragePath(self.root, (*self.parts, name))

    def __str__(self) -> str:
        base, separator, options = self.root.partition("?") if "://" in self.root else (self.root, "", "")
        return posixpath.join(base, *self.parts) + separator + options

    @property
    def filesystem(self) -> fs.FileSystem:
        return _connect(self.root)[0]

    @property
    def path(self) -> str:
        """The path within `filesystem`."""
        return posixpath.join(_connect(self.root)[1], *self.parts)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> StoragePath:
        if self.parts:
            return StoragePath(self.root, self.parts[:-1])
        path, separator, query = self.root.partition("?") if "://" in self.root else (self.root, "", "")
        return StoragePath(posixpath.dirname(path.rstrip("/")) + separator + query)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def exists(self) -> bool:
        return self.filesystem.get_file_info(self.path).type != fs.FileType.NotFound

    def get_size(self) -> int:
        return self.filesystem.get_file_info(self.path).size or 0

    def list_children(self) -> list[StoragePath]:
        file_infos = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return [self / name for name in sorted(file_info.base_name for file_info in file_infos)]

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    @contextmanager
    def open_atomic_writer(self) -> Iterator[pa.NativeFile]:
        """Yield an output stream whose content atomically replaces this file on success."""
        partial_path = f"{self.path}.{uuid.uuid4().hex[:8]}.partial"
        if self.is_local:
            self.filesystem.create_dir(posixpath.dirname(self.path))
        try:
            with self.filesystem.open_output_stream(partial_path, compression=None) as stream:
                yield stream
            if self.is_local:
                with Path(partial_path).open("rb") as written:
                    os.fsync(written.fileno())
            self.filesystem.move(partial_path, self.path)
        except BaseException:
            with suppress(OSError):
                self.filesystem.delete_file(partial_path)
            raise

    def write_bytes(self, content: bytes) -> None:
        with self.open_atomic_writer() as stream:
            stream.write(content)

    def copy_to(self, target: StoragePath) -> None:
        with self.open() as source, target.open_atomic_writer() as stream:
            source.download(stream, buffer_size=8 * 2**20)

    def remove(self) -> None:
        file_type = self.filesystem.get_file_info(self.path).type
        if file_type == fs.FileType.Directory:
            self.filesystem.delete_dir(self.path)
        elif file_type == fs.FileType.File:
            self.filesystem.delete_file(self.path)


def _unpickle_path(root: str, parts: tuple[str, ...], credentials: Uri | None) -> StoragePath:
    if credentials:
        register_credentials(str(credentials))
        _CREDENTIALS[_get_bucket(root)] = credentials
    return StoragePath(root, parts)


def _get_bucket(root: str) -> str:
    return re.split(r"(?<![:/])[/?]", root, maxsplit=1)[0]


def _connect(root: str) -> tuple[fs.FileSystem, str]:
    if "://" not in root:
        return fs.LocalFileSystem(), root
    return _connect_remote(root, _CREDENTIALS.get(_get_bucket(root)))


@cache
def _connect_remote(root: str, credentials: Uri | None) -> tuple[fs.FileSystem, str]:
    uri = str(Uri.parse(root).with_credentials(credentials)) if credentials else root
    try:
        filesystem, path = fs.FileSystem.from_uri(uri)
    except (OSError, ValueError, NotImplementedError) as error:
        raise FileError(root, f"cannot be opened ({strip_credentials(str(error))})") from None
    return filesystem, path.rstrip("/")
