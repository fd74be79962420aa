"""Rewriting a command's local paths to the paths at which the job will find the files."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from detlab.cluster.job_protocol import OUTPUTS_DIRECTORY
from detlab.config.files import read_yaml
from detlab.config.overrides import is_override
from detlab.console import print_status
from detlab.data import open_dataset
from detlab.errors import UsageError
from detlab.run_store.directory import BEST_CHECKPOINT_FILE
from detlab.submission.command import Command
from detlab.submission.job_outputs import list_local_outputs
from detlab.submission.preflight import DATA_OPTIONS, get_local_source, is_local_path
from detlab.submission.uploads import Uploader
from detlab.tracking.run_resolver import is_checkpoint_path
from detlab_pipelines.findings import format_names
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.source import Source

WEIGHT_KEYS = ("pretrained", "init")
COMMANDS_WITH_RUN_ARGUMENT = ("evaluate", "predict", "export", "register")


@dataclass
class JobPackager:
    """Copies config files to `job_directory`, and queues data, weights and images for upload to persistent storage."""

    job_directory: Path
    uploader: Uploader
    previous_outputs: Collection[Path] = ()  # of the command, which are not its inputs
    source: Source | None = None  # the paths and options of the packaged --data

    def package_command(self, command: Command) -> None:
        options, targets = command.options, command.targets
        run = targets[0] if command.verb == "evaluate" and targets else options.get("run")
        overrides = [self._package_override(argument) for argument in command.positional if is_override(argument)]
        if command.verb == "study":
            targets = [
                self._package_config_file(argument) if Path(argument).expanduser().is_file() else argument
                for argument in targets
            ]
        elif command.verb in COMMANDS_WITH_RUN_ARGUMENT and targets:
            remaining = self._package_images(targets[1:], options) if command.verb == "predict" else targets[1:]
            targets = [self._package_run(targets[0]), *remaining]
        command.positional = targets + overrides

        for name in options.keys() & {"config", "space"}:
            options[name] = self._package_config_file(options[name])
        if "run" in options:
            options["run"] = self._package_run(options["run"])
        if (file := Path(options.get("threshold", "")).expanduser()).is_file():
            options["threshold"] = self._write_job_file(file, file.read_bytes())
        if command.verb == "export" and "images" in options:
            options["images"] = self._package_images(options["images"], {})
        for name, path in list_local_outputs(command).items():
            options[name] = f"{OUTPUTS_DIRECTORY}/{name}/{path.name}"
        if source := get_local_source(command):
            dataset = self._open_dataset(source, run)
            options["data"], self.source = [self.uploader.add_dataset(dataset)], dataset.manifest.source
            for name in DATA_OPTIONS:
                options.pop(name, None)

    def _open_dataset(self, source: Source, run: str | None) -> Dataset:
        """Prepare the shards that a local command would read. One that scores `run` applies its recorded options."""
        if run is None:
            return open_dataset(source, self.uploader.cache_root)
        from detlab.inference.recorded_data import open_with_recorded_options  # imports torch
        from detlab.submission.run_record import fetch_training_record

        reference = _find_local_checkpoint(run) or run
        record = fetch_training_record(reference, self.uploader.launcher, self.uploader.storage_option)
        return open_with_recorded_options(record, source, self.uploader.cache_root)

    def _package_override(self, argument: str) -> str:
        key, _, text = argument.partition("=")
        value = yaml.safe_load(text) if key in WEIGHT_KEYS else None
        remote_value = self._package_weights(key, value)
        return argument if remote_value == value else f"{key}={remote_value}"

    def _package_weights(self, key: str, value: Any) -> Any:
        """Queue the local weights in `value` and return it with remote paths. In a search space it is nested."""
        if isinstance(value, dict):
            return {space_key: self._package_weights(key, item) for space_key, item in value.items()}
        if isinstance(value, list):
            return [self._package_weights(key, item) for item in value]
        if not isinstance(value, str):
            return value
        if key == "init":
            return self._package_run(value)
        return self.uploader.add_file(Path(value).expanduser()) if is_local_path(value) else value

    def _package_run(self, run: str) -> str:
        """Queue a local checkpoint and return its remote path. A run name refers to the cluster, and is unchanged."""
        return self.uploader.add_file(file) if (file := _find_local_checkpoint(run)) else run

    def _package_config_file(self, name: str | Path) -> str:
        file = Path(name).expanduser()
        settings = read_yaml(file)
        settings |= {key: self._package_weights(key, settings[key]) for key in WEIGHT_KEYS if key in settings}
        return self._write_job_file(file, yaml.safe_dump(settings, sort_keys=False).encode())

    def _write_job_file(self, file: Path, content: bytes) -> str:
        """Return the relative path of the copy. It keeps the file and parent names, which name a study's entries."""
        index = len(list(self.job_directory.glob("settings/*")))
        destination = self.job_directory / "settings" / str(index) / file.resolve().parent.name / file.name
        destination.parent.mkdir(parents=True)
        destination.write_bytes(content)
        return destination.relative_to(self.job_directory).as_posix()

    def _package_images(self, names: list[str], options: dict[str, Any]) -> list[str]:
        local_names = [name for name in names if is_local_path(name)]
        remote_names = [name for name in names if name not in local_names]
        return remote_names + ([self._package_local_images(local_names, options)] if local_names else [])

    def _package_local_images(self, names: list[str], options: dict[str, Any]) -> str:
        from detlab.api.predict import MIN_IMAGES_FOR_RAY
        from detlab.inference.inputs import ShardImages, open_images

        images = open_images(names, options.get("split"), self.previous_outputs, options.get("follow_links", False))
        if isinstance(images, ShardImages):
            return self.uploader.add_dataset(images.dataset)
        if not (storage := self.uploader.storage).is_disk and (
            "workers" in options or len(images) >= MIN_IMAGES_FOR_RAY
        ):
            raise UsageError(
                f"Workers read image files only from a disk, not from {storage.root}. Pass shards instead."
            )
        if images.skipped:
            print_status(f"Not uploaded: {format_names(images.skipped)}.", "yellow")
        common_directory = os.path.commonpath([Path(path).parent for path in images.paths])
        return self.uploader.add_files(
            {Path(path).relative_to(common_directory).as_posix(): Path(path) for path in images.paths}
        )


def _find_local_checkpoint(run: str) -> Path | None:
    """Return the checkpoint file that `run` denotes on this machine, or None if `run` refers to the cluster."""
    if not (is_checkpoint_path(run) and is_local_path(run)):
        return None
    path = Path(run).expanduser()
    if not (file := path / BEST_CHECKPOINT_FILE if path.is_dir() else path).is_file():
        raise UsageError(f"There is no checkpoint at {run}.")
    return file
