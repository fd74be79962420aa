"""Resumable download of public benchmark datasets."""

import hashlib
import posixpath
import re
import shutil
import tarfile
import zipfile
from http import HTTPStatus
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock

from detlab_pipelines.errors import DataError
from detlab_pipelines.progress import ProgressCallback


class Archive(NamedTuple):
    url: str
    expected_md5: str


class DownloadError(OSError):
    """A network or server failure. Received bytes are kept, so the download can resume."""


_VOC = "https://thor.robots.ox.ac.uk/pascal/VOC"
_COCO = "https://s3.amazonaws.com/images.cocodataset.org"  # the bucket's custom domain has no valid certificate
DATASETS = {
    "voc2007": (
        Archive(f"{_VOC}/voc2007/VOCtrainval_06-Nov-2007.tar", "c52e279531787c972589f7e41ab4ae64"),
        Archive(f"{_VOC}/voc2007/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f"),
    ),
    "voc2012": (Archive(f"{_VOC}/voc2012/VOCtrainval_11-May-2012.tar", "6cd6e144f989b92b3379bac3b3de84fd"),),
    "coco2017": (
        Archive(f"{_COCO}/annotations/annotations_trainval2017.zip", "f4bbac642086de4f52a3fdda2de5fa2c"),
        Archive(f"{_COCO}/zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80"),
        Archive(f"{_COCO}/zips/train2017.zip", "cced6f7f71b7629ddf16f17bbcfab6b2"),
    ),
}
_MAX_ATTEMPTS_WITHOUT_PROGRESS = 3
_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 2**20


def download_dataset(
    name: str, parent_directory: Path, mirror: str | None = None, on_progress: ProgressCallback | None = None
) -> Path:
    """Download and extract dataset `name`, and return `parent_directory/name`, which is created atomically.

    `mirror` is a base URL that serves the archives by file name. Progress is in bytes of the current archive.
    """
    if name not in DATASETS:
        raise DataError(f"Unknown dataset '{name}'. Choose from: {', '.join(DATASETS)}.")
    if mirror and not mirror.startswith(("http://", "https://")):
        raise DataError("mirror must start with http:// or https://.")
    if mirror and re.search("[@?#]", mirror):  # urllib cannot use them, and its errors would print them
        raise DataError("mirror must be a base URL without a user name, password or query.")
    directory, staging_directory = parent_directory / name, parent_directory / f".{name}.partial"
    parent_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(parent_directory / f".{name}.lock"):
        if directory.is_dir() and any(directory.iterdir()):
            return directory
        staging_directory.mkdir(exist_ok=True)
        files = [staging_directory / posixpath.basename(archive.url) for archive in DATASETS[name]]
        for archive, file in zip(DATASETS[name], files, strict=True):
            _fetch_archive(
                f"{mirror.rstrip('/')}/{file.name}" if mirror else archive.url, file, archive.expected_md5, on_progress
            )
        for file in files:
            _extract_archive(file, staging_directory / name)
        (staging_directory / name).replace(directory)
        shutil.rmtree(staging_directory)
    return directory


def _fetch_archive(url: str, file: Path, expected_md5: str, on_progress: ProgressCallback | None) -> None:
    if file.exists():  # the file is renamed only after its checksum is verified
        return
    partial_file = file.with_name(f"{file.name}.partial")
    partial_file.touch()
    num_failures, max_size = 0, partial_file.stat().st_size
    while True:
        try:
            _append_remaining_bytes(url, partial_file, on_progress)
            break
        except (OSError, HTTPException) as error:
            num_failures = 0 if partial_file.stat().st_size > max_size else num_failures + 1
            max_size = max(max_size, partial_file.stat().st_size)
            if num_failures == _MAX_ATTEMPTS_WITHOUT_PROGRESS:
                hint = "Run the command again to resume, or select another server with --mirror."
                raise DownloadError(f"Failed to download {url} ({error}). {hint}") from error
    with partial_file.open("rb") as content:
        actual_md5 = hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if actual_md5 != expected_md5:
        partial_file.unlink()
        raise DownloadError(
            f"{url} has MD5 checksum {actual_md5}, expected {expected_md5}. Run the command again to retry."
        )
    partial_file.replace(file)


def _append_remaining_bytes(url: str, file: Path, on_progress: ProgressCallback | None) -> None:
    try:
        response = urlopen(Request(url, headers={"Range": f"bytes={file.stat().st_size}-"}), timeout=_TIMEOUT_SECONDS)
    except HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # the file is already complete
            return
        raise
    with response, file.open("ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb") as output:
        total = output.tell() + (response.length or 0)
        while chunk := response.read1(_CHUNK_BYTES):
            output.write(chunk)
            if on_progress:
                on_progress(output.tell(), max(total, output.tell()))
        if output.tell() < total:
            raise IncompleteRead(b"", total - output.tell())


def _extract_archive(file: Path, directory: Path) -> None:
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as zip_file:
            zip_file.extractall(directory)
    else:
        with tarfile.open(file) as tar:
            tar.extractall(directory, filter="data")
