"""Checking, preparing and downloading datasets."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from detlab.console import progress_bar
from detlab.environment import get_home_directory
from detlab.errors import UsageError
from detlab.outputs import reserve_output_files
from detlab_pipelines.download import download_dataset
from detlab_pipelines.preparation.cache import copy_into, open_or_prepare, prepare_into
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.source import Source
from detlab_pipelines.storage import StoragePath

if TYPE_CHECKING:
    from detlab_pipelines.checks.report import DatasetReport

Data = str | Path | Sequence[str | Path] | Source


def check(data: Data, *, sheet: str | Path | None = None) -> "DatasetReport":  # noqa: UP037 (or `inspect` would fail)
    """Validate `data` and return its statistics and findings. `sheet` is the path of a summary image to write."""
    from detlab_pipelines.checks import report  # imports SciPy, which commands on cached shards do not need

    if "://" in str(sheet):
        raise UsageError("--sheet must be a local file, not a URI.")
    (sheet_file,) = reserve_output_files("data check", sheet=sheet)
    sheet_output = report.SheetOutput(Path(sheet), sheet_file.write_bytes) if sheet and sheet_file else None
    with progress_bar("Checking", "images") as update:
        return report.check_dataset(Source.from_data(data), sheet_output, update)


def prepare(data: Data, *, out: str | Path) -> Dataset:
    """Validate `data` and write its shards to `out`, a directory or URI that any command accepts as `data`."""
    with progress_bar("Preparing", "images") as update:
        return prepare_into(Source.from_data(data), StoragePath.from_uri(out), update)


def download(name: str, *, out: str | Path | None = None, mirror: str | None = None) -> Path:
    """Download `name` (voc2007, voc2012 or coco2017) to the directory `out`/`name`, and return that path."""
    parent = Path(out).expanduser() if out else get_home_directory() / "datasets"
    with progress_bar(f"Downloading {name}", "MB") as update:
        return download_dataset(name, parent, mirror, lambda done, total: update(done >> 20, total >> 20))


def open_dataset(data: Data, root: StoragePath) -> Dataset:
    """Return the shards of `data`, preparing them under `root`/shards unless they are cached."""
    with progress_bar("Preparing data", "images") as update:
        return open_or_prepare(Source.from_data(data), root / "shards", update)


def upload_dataset(dataset: Dataset, root: StoragePath) -> Dataset:
    """Return the copy of `dataset` under `root`/shards, uploading it if it is missing."""
    with progress_bar("Uploading data", "shards") as update:
        return copy_into(dataset, root / "shards", update)
