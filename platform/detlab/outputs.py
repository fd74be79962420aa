"""The guard for output paths: a command replaces only its own unmodified output.

The checksums of each output are recorded in a hidden directory next to it, so they move with it.
"""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash
from pyarrow import fs

from detlab.errors import UsageError
from detlab_pipelines.storage import StoragePath

RECORDS_DIRECTORY = ".detlab-outputs"
_READ_SIZE = 8 * 2**20


@dataclass(frozen=True)
class OutputFile:
    """A local or remote output file, from `reserve_output_files`."""

    path: StoragePath
    record: _OutputRecord

    def write_bytes(self, content: bytes) -> None:
        """Replace the file atomically."""
        with self.record.update({self.path.name: xxhash.xxh3_128_hexdigest(content)}):
            self.path.write_bytes(content)


@dataclass(frozen=True)
class OutputDirectory:
    """A local output directory, from `reserve_output_directory`. It may also contain the user's files."""

    path: Path
    record: _OutputRecord

    def list_previous_files(self) -> set[Path]:
        """Return the paths that the command wrote the last time."""
        return {self.path / name for name in self.record.read_checksums()}

    @contextmanager
    def replace_files(self) -> Iterator[Path]:
        """Yield an empty staging directory. On success, its files replace all of the previous output."""
        (self.path / RECORDS_DIRECTORY).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", dir=self.path / RECORDS_DIRECTORY) as directory_name:
            yield (staging_directory := Path(directory_name))
            checksums = {
                file.relative_to(staging_directory).as_posix(): _compute_checksum(StoragePath(str(file)))
                for file in staging_directory.rglob("*")
                if file.is_file()
            }
            previous_checksums = self.record.read_checksums()
            with self.record.update(checksums):
                for name in checksums:
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                    (staging_directory / name).replace(self.path / name)
                self._remove_stale_files(
                    {name: values for name, values in previous_checksums.items() if name not in checksums}
                )

    def _remove_stale_files(self, checksums: Mapping[str, list[str]]) -> None:
        """Remove the unmodified files of `checksums`, and the subdirectories that become empty."""
        for name, values in checksums.items():
            if (file := self.path / name).is_file() and _compute_checksum(StoragePath(str(file))) in values:
                file.unlink()
        for directory in {(self.path / name).parent for name in checksums} - {self.path}:
            with suppress(OSError):
                directory.rmdir()


def reserve_output_files(command: str, **paths_by_option: str | Path | None) -> list[OutputFile | None]:
    """Raise UsageError unless `command` may write each path. Nothing is written yet.

    Each keyword is the name of a CLI option. The result has one item per keyword, which is None for a path of None.
    """
    outputs: dict[str, OutputFile] = {}
    for option, path in paths_by_option.items():
        if not path:
            continue
        flag, file = f"--{option.replace('_', '-')}", StoragePath.from_uri(path)
        if any(file == output.path for output in outputs.values()):
            raise UsageError(f"{flag} {file} is also the path of another output. Specify a different file.")
        record = _OutputRecord(file.parent, f"{command} {flag}", file.name)
        record.check_replaceable([file.name])
        outputs[option] = OutputFile(file, record)
    return [outputs.get(option) for option in paths_by_option]


def reserve_output_directory(command: str, out: str | Path, patterns: Sequence[str]) -> OutputDirectory:
    """Raise UsageError unless `command` may write the files that match the glob `patterns` in the directory `out`."""
    directory = Path(out).expanduser().absolute()
    if "://" in str(out) or directory.is_file():
        raise UsageError(f"--out {out} must be a local directory.")
    record = _OutputRecord(StoragePath.from_uri(directory), f"{command} --out")
    for pattern in patterns:
        _check_writable((directory / pattern).parent, record.writer)
    record.check_replaceable(
        [file.relative_to(directory).as_posix() for pattern in patterns for file in sorted(directory.glob(pattern))]
    )
    return OutputDirectory(directory, record)


@dataclass(frozen=True)
class _OutputRecord:
    """The checksums of one output's files, by their paths relative to `directory`."""

    directory: StoragePath
    writer: str  # the command and its option
    file_name: str = ""  # empty for an output directory

    @property
    def file(self) -> StoragePath:
        key = xxhash.xxh3_64_hexdigest(os.fsencode(f"{self.writer} {self.file_name}"))
        return self.directory / RECORDS_DIRECTORY / f"{key}.json"

    def read_checksums(self) -> dict[str, list[str]]:
        """Return the valid checksums of each file. A missing or damaged record has none."""
        try:
            checksums = json.loads(self.file.read_bytes())["checksums"]
            return {name: list(values) for name, values in checksums.items() if _is_inside_directory(name)}
        except OSError, ValueError, KeyError, TypeError, AttributeError:
            return {}

    def check_replaceable(self, names: Sequence[str]) -> None:
        """Raise UsageError unless each of `names` is absent, empty, or as this writer left it."""
        if self.directory.is_local:
            _check_writable(Path(self.directory.path), self.writer)
        checksums = self.read_checksums()
        for name in names:
            file = self.directory / name
            file_info = file.filesystem.get_file_info(file.path)
            if file_info.type == fs.FileType.NotFound:
                continue
            if file_info.type != fs.FileType.File:
                kind = "a directory" if file_info.type == fs.FileType.Directory else "not a regular file"
                raise UsageError(f"`detlab {self.writer}` cannot write {file}, which is {kind}. Specify another path.")
            if file_info.size and not (name in checksums and _compute_checksum(file) in checksums[name]):
                cause = "was modified after it was written" if name in checksums else "is not its own output"
                raise UsageError(
                    f"`detlab {self.writer}` would overwrite {file}, which {cause}. "
                    "Specify another path, or delete the file."
                )

    @contextmanager
    def update(self, checksums: Mapping[str, str]) -> Iterator[None]:
        """Record the files that the block writes. If it is interrupted, both versions of each file are valid."""
        self.check_replaceable(list(checksums))  # a file may have appeared since the output was reserved
        previous_checksums = self.read_checksums()
        self._write_checksums(
            previous_checksums | {name: [*previous_checksums.get(name, ()), value] for name, value in checksums.items()}
        )
        yield
        self._write_checksums({name: [value] for name, value in checksums.items()})

    def _write_checksums(self, checksums: Mapping[str, list[str]]) -> None:
        self.file.write_bytes(json.dumps({"writer": f"detlab {self.writer}", "checksums": checksums}).encode())


def _check_writable(directory: Path, writer: str) -> None:
    existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UsageError(f"`detlab {writer}` cannot write to {existing}, which is not a writable directory.")


def _is_inside_directory(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _compute_checksum(file: StoragePath) -> str:
    checksum = xxhash.xxh3_128()
    with file.open() as stream:
        while chunk := stream.read(_READ_SIZE):
            checksum.update(chunk)
    return checksum.hexdigest()
