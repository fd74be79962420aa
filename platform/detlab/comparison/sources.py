"""A run to compare, read from its run directory or from MLflow."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from detlab.errors import DamagedRunError, UsageError
from detlab.run_store.directory import RunDirectory, RunInfo
from detlab.run_store.events import RunSummary
from detlab.run_store.lease import CHILD_NAME_SEPARATOR
from detlab.tracking.queries import (
    TrackedRun,
    download_artifact,
    get_metric_history,
    list_artifact_names,
    list_child_runs,
)
from detlab.tracking.sync_state import SyncState
from detlab_pipelines.errors import FileError
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.storage import StoragePath

Children = tuple[list["RunSource"], dict[str, DamagedRunError]]  # the intact runs, and the errors by run name


@dataclass
class RunSource(ABC):
    name: str
    id: str  # `run_id`, or `key` if that is None
    run_id: str | None  # None until the run is synced to the MLflow store in use
    key: str  # the hash of run.json, which is also the tag `detlab.key`
    parent_id: str | None  # the parent's `id`
    kind: str
    status: str
    created_ms: int
    entry: str | None
    code: str
    data: str  # the current URI of the shards
    fingerprint: str

    @cached_property
    def file_names(self) -> set[str]:
        return self._list_files()

    def fetch_file(self, name: str, download_directory: Path) -> Path:
        """Return a local path of the run's file `name`. A remote file is downloaded under `download_directory`."""
        if name not in self.file_names:
            raise DamagedRunError(f"The run '{self.name}' is damaged: {name} is missing.")
        (run_directory := download_directory / self.id).mkdir(exist_ok=True)
        return self._fetch_file(name, run_directory)

    def open_shards(self) -> Dataset:
        """Return the shards that the run was trained on. Raise `DataError` if they are gone or were replaced."""
        if (dataset := Dataset.open(self.data)).manifest.fingerprint != self.fingerprint:
            raise FileError(self.data, f"no longer contains the data of the run '{self.name}'")
        return dataset

    @abstractmethod
    def list_children(self) -> Children:
        """Return the runs of a search or a study, oldest first."""

    @abstractmethod
    def _list_files(self) -> set[str]: ...

    @abstractmethod
    def _fetch_file(self, name: str, output_directory: Path) -> Path: ...

    @abstractmethod
    def read_info(self, download_directory: Path) -> RunInfo: ...

    @abstractmethod
    def read_summary(self, download_directory: Path) -> RunSummary: ...

    @abstractmethod
    def read_validation_curve(self, metric: str) -> dict[float, float]:
        """Return the values of `metric` on val, by epoch."""


class MlflowSource(RunSource):
    def __init__(self, run: TrackedRun) -> None:
        self.run = run
        super().__init__(
            name=run.name,
            id=run.run_id,
            run_id=run.run_id,
            key=run.facts["key"],
            parent_id=run.parent_id,
            kind=run.kind,
            status=run.status,
            created_ms=round(run.started.timestamp() * 1000),
            entry=run.facts.get("entry"),
            code=run.facts["code"],
            data=run.facts["data"],
            fingerprint=run.facts["fingerprint"],
        )

    def list_children(self) -> Children:
        return [MlflowSource(child) for child in list_child_runs(self.run)], {}

    def _list_files(self) -> set[str]:
        return list_artifact_names(self.run)

    def _fetch_file(self, name: str, output_directory: Path) -> Path:
        return download_artifact(self.run, name, output_directory)

    def read_info(self, download_directory: Path) -> RunInfo:
        return self._read_model(RunInfo, "run.json", download_directory)

    def read_summary(self, download_directory: Path) -> RunSummary:
        return self._read_model(RunSummary, "summary.json", download_directory)

    def _read_model[Model: BaseModel](self, model: type[Model], name: str, download_directory: Path) -> Model:
        content = self.fetch_file(name, download_directory).read_bytes()
        try:
            return model.model_validate_json(content)
        except ValueError:
            raise DamagedRunError(f"The run '{self.name}' is damaged: its {name} in MLflow is corrupt.") from None

    def read_validation_curve(self, metric: str) -> dict[float, float]:
        epochs = get_metric_history(self.run, "epoch")
        return {epochs[step]: value for step, value in get_metric_history(self.run, f"val/{metric}").items()}


class DirectorySource(RunSource):
    def __init__(self, directory: RunDirectory) -> None:
        info, history, sync_state = directory.read_info(), directory.read_history(), SyncState.from_run(directory)
        self.directory, self.info, self.summary, self.validations = (
            directory,
            info,
            history.summary,
            history.validations,
        )
        super().__init__(
            name=info.name,
            id=sync_state.run_id if sync_state else info.key,
            run_id=sync_state.run_id if sync_state else None,
            key=info.key,
            parent_id=_get_parent_id(directory, info),
            kind=info.kind,
            status=history.ended.status if history.ended else "running",
            created_ms=int(info.created * 1000),
            entry=info.entry,
            code=info.code,
            data=directory.locate_shards(info.data),
            fingerprint=info.fingerprint,
        )

    def list_children(self) -> Children:
        children: list[RunSource] = []
        errors_by_name = {}
        for run in map(RunDirectory, self.directory.location.parent.list_children()):
            try:
                # Filtering by name first saves a request for each unrelated run on remote storage.
                if run.name.startswith(self.name) and run.exists() and run.read_info().parent == self.name:
                    children.append(DirectorySource(run))
            except DamagedRunError as error:
                if run.name.startswith(self.name + CHILD_NAME_SEPARATOR):
                    errors_by_name[run.name] = error
        # An older directory belongs to a deleted parent of the same name.
        children = [child for child in children if child.created_ms >= self.created_ms]
        return sorted(children, key=lambda child: child.created_ms), errors_by_name

    def _list_files(self) -> set[str]:
        return {file.name for file in self.directory.location.list_children()}

    def _fetch_file(self, name: str, output_directory: Path) -> Path:
        if (file := self.directory / name).is_local:
            return Path(file.path)
        file.copy_to(StoragePath.from_uri(output_directory / name))
        return output_directory / name

    def read_info(self, download_directory: Path) -> RunInfo:
        return self.info

    def read_summary(self, download_directory: Path) -> RunSummary:
        if self.summary is None:
            raise UsageError(f"The run '{self.name}' ({self.status}) has no validation result.")
        return self.summary

    def read_validation_curve(self, metric: str) -> dict[float, float]:
        return {event.epoch: event.metrics[metric] for event in self.validations if metric in event.metrics}


def _get_parent_id(directory: RunDirectory, info: RunInfo) -> str | None:
    """Return the `id` of the run's parent, or its name if the parent's directory is missing or damaged."""
    if info.parent:
        parent = RunDirectory(directory.location.parent / info.parent)
        with suppress(DamagedRunError):
            sync_state = SyncState.from_run(parent)
            return sync_state.run_id if sync_state else parent.read_info().key
    return info.parent
