"""A job's entrypoint. It runs the requested task on the cluster's head, in the uploaded working directory."""

import io
import json
import os
import signal
import sys
import uuid
from importlib import import_module
from pathlib import Path
from typing import Any

from detlab.cli import output
from detlab.cli.main import exit_on_error
from detlab.cli.main import main as run_cli
from detlab.cluster.job_protocol import OUTPUTS_DIRECTORY, REQUEST_FILE, STORAGE_TOKEN_FILE, send_reply
from detlab.environment import get_home_directory
from detlab.outputs import RECORDS_DIRECTORY
from detlab.run_store.command_line import CLI_ARGUMENTS
from detlab.run_store.data_record import SUBMITTED_SOURCE
from detlab.run_store.storage import get_storage_root
from detlab_pipelines.source import Source
from detlab_pipelines.storage import StoragePath


def run_command(
    argv: list[str],
    submitted_argv: list[str],
    storage: str | None,
    job_id: str,
    inputs: list[str],
    source: dict[str, Any] | None,
) -> None:
    """Run the CLI with `argv`, which is `submitted_argv` with the cluster's paths.

    `inputs` are storage keys of files that the command expects under $DETLAB_HOME. `source` has the paths and the
    options of the client's data, if it was uploaded as shards.
    """
    root = get_storage_root(storage)  # first, because its URI may hold the credentials for URIs in `argv`
    for key in inputs:
        if not (get_home_directory() / key).exists():
            (root / key).copy_to(StoragePath.from_uri(get_home_directory() / key))
    sys.argv = ["detlab", *argv]
    CLI_ARGUMENTS.set(["submit", "--", *submitted_argv])
    SUBMITTED_SOURCE.set(Source.model_validate(source) if source else None)
    json_output = output.STANDARD_OUTPUT = io.StringIO()
    try:
        run_cli()
    finally:
        output_files = {
            file.relative_to(OUTPUTS_DIRECTORY).as_posix(): file
            for file in Path(OUTPUTS_DIRECTORY).rglob("*")
            if file.is_file() and RECORDS_DIRECTORY not in file.parts
        }
        output_directory = root / OUTPUTS_DIRECTORY / job_id  # Ray deletes the working directory when the job ends
        for name, file in output_files.items():
            StoragePath.from_uri(file).copy_to(output_directory / name)
        if output_files:
            send_reply(outputs=str(output_directory), files=list(output_files))
        if json_output.getvalue():
            send_reply(result=json.loads(json_output.getvalue()))


def describe_storage(storage: str | None) -> None:
    """Reply with the storage root, $DETLAB_HOME and a token that the client reads to verify shared storage."""
    root = get_storage_root(storage)
    if not (root / STORAGE_TOKEN_FILE).exists():
        (root / STORAGE_TOKEN_FILE).write_bytes(uuid.uuid4().hex.encode())
    send_reply(
        storage=str(root), home=str(get_home_directory()), token=(root / STORAGE_TOKEN_FILE).read_bytes().decode()
    )


def describe_run(run: str, storage: str | None) -> None:
    from detlab.submission.run_record import send_training_record  # imports torch

    send_training_record(run, storage)


def list_missing_keys(storage: str | None, keys: list[str]) -> None:
    send_reply(keys=[key for key in keys if not (get_storage_root(storage) / key).exists()])


def receive_files(storage: str | None, sizes: dict[str, int], modules: list[str]) -> None:
    """Concatenate the chunks shipped as `modules`, and split them into files. `sizes` has the bytes per storage key."""
    chunks = (Path(import_module(name).__path__[0], "content").read_bytes() for name in modules)
    chunk = memoryview(b"")
    for key, remaining_bytes in sizes.items():
        with (get_storage_root(storage) / key).open_atomic_writer() as stream:
            while remaining_bytes:
                chunk = chunk or memoryview(next(chunks))
                part, chunk = chunk[:remaining_bytes], chunk[remaining_bytes:]
                stream.write(part)
                remaining_bytes -= len(part)


def reconcile_runs(storage: str | None) -> None:
    from detlab.tracking import reconciliation

    reconciliation.reconcile_runs(storage)


def run_probes(storage: str | None, workers: int | None, packages: list[str]) -> None:
    from detlab.cluster.probes import probe_cluster

    probe_cluster(get_storage_root(storage), workers, packages, send_reply)


def main() -> None:
    os.environ.setdefault("DETLAB_HOME", str(Path.home() / ".detlab"))  # Ray deletes the working directory
    # A Ray that was started in the background ignores SIGINT, and its jobs inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    request = json.loads(Path(REQUEST_FILE).read_bytes())
    # Clients select a task by its function name.
    functions = (
        run_command,
        describe_storage,
        describe_run,
        list_missing_keys,
        receive_files,
        reconcile_runs,
        run_probes,
    )
    tasks = {function.__name__: function for function in functions}
    with exit_on_error():
        tasks[request["task"]](**request["arguments"])


if __name__ == "__main__":
    main()
