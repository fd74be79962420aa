"""The output files of a job, which are downloaded to the paths that a local run of the command would have written."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from detlab.errors import UsageError
from detlab.outputs import OutputDirectory, OutputFile, reserve_output_directory, reserve_output_files
from detlab.submission.command import Command
from detlab.submission.preflight import is_relative_path
from detlab_pipelines.storage import StoragePath

OUTPUT_OPTIONS = ("out", "html", "csv", "sheet", "save_thresholds")


def list_local_outputs(command: Command) -> dict[str, Path]:
    """Return the absolute path of each output option that is relative. Any other path refers to the cluster."""
    paths = {option: str(command.options[option]) for option in OUTPUT_OPTIONS if option in command.options}
    return {option: Path(path).resolve() for option, path in paths.items() if is_relative_path(path)}


@dataclass(frozen=True)
class JobOutputs:
    outputs: dict[str, OutputFile | OutputDirectory]  # by option

    @classmethod
    def reserve(cls, command: Command) -> JobOutputs:
        """Raise `UsageError` unless a local run of `command` could write its outputs."""
        paths = list_local_outputs(command)
        if "out" in paths and (patterns := _list_directory_patterns(command)):
            return cls({"out": reserve_output_directory(command.verb, paths["out"], patterns)})
        writer = "compare" if command.verb == "study" else " ".join(command.verbs)
        files = reserve_output_files(writer, **paths)
        return cls({option: file for option, file in zip(paths, files, strict=True) if file})

    def list_previous_files(self) -> set[Path]:
        """Return the files that the command last wrote to its output directory."""
        output = self.outputs.get("out")
        return output.list_previous_files() if isinstance(output, OutputDirectory) else set()

    def download(self, remote_directory: StoragePath, names: Sequence[str]) -> None:
        """Download the files `names`, which are OPTION/NAME for an output file and OPTION/NAME/PATH otherwise."""
        try:
            for option, output in self.outputs.items():
                files = {
                    PurePosixPath(*parts[2:]): remote_directory / name
                    for name in names
                    if (parts := PurePosixPath(name).parts)[0] == option and ".." not in parts
                }
                if files:
                    _write_output(output, files)
        except UsageError as error:  # a file has appeared while the job ran
            raise UsageError(f"{error} The job's output files are in {remote_directory}.") from error


def _list_directory_patterns(command: Command) -> Sequence[str]:
    """Return the patterns of the files that `command` writes under --out, or none if --out is a file."""
    if command.verb == "predict":
        from detlab.api.predict import list_output_patterns

        return list_output_patterns(command.options.get("pictures", False))
    if command.verb == "inspect":
        from detlab.api.inspect import OUTPUT_PATTERNS

        return OUTPUT_PATTERNS
    return ()


def _write_output(output: OutputFile | OutputDirectory, files: dict[PurePosixPath, StoragePath]) -> None:
    if isinstance(output, OutputFile):
        output.write_bytes(files[PurePosixPath()].read_bytes())
        return
    with output.replace_files() as staging_directory:
        for relative_path, file in files.items():
            file.copy_to(StoragePath.from_uri(staging_directory / relative_path))
