"""`detlab.submit`."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from detlab.cluster.connection import connect_cluster
from detlab.cluster.job_launcher import (
    COMMAND_KEY,
    JobLauncher,
    copy_module,
    create_job_directory,
    generate_job_id,
    validate_env_variables,
)
from detlab.cluster.job_status import JobInfo, find_job, follow_job, format_job_hint
from detlab.console import print_status
from detlab.submission.command import Command
from detlab.submission.job_outputs import JobOutputs
from detlab.submission.packager import JobPackager
from detlab.submission.preflight import check_command
from detlab.submission.uploads import Uploader
from detlab_pipelines.credentials import strip_credentials
from detlab_pipelines.storage import StoragePath


def submit(
    *command: object,
    cluster: str | Path | None = None,
    address: str | None = None,
    detach: bool = False,
    env: Mapping[str, str] | None = None,
) -> JobInfo:
    """Run a detlab command on a cluster: `submit("train", "fcos", "--data", "my-dataset", "epochs=24")`.

    `cluster` is the config file of `ray up`, and `address` the URL of any cluster's dashboard. The command is
    validated locally, and the local files that it names are uploaded. Unless `detach`, the job's log is streamed until
    it ends. A failed job raises no error: check its `exit_status`. `env` adds variables to the job's environment.
    """
    argv = [str(argument) for argument in command]
    variables = validate_env_variables(env)
    parsed = Command.parse(argv)
    modules = check_command(parsed)
    outputs = None if detach else JobOutputs.reserve(parsed)
    job_id = generate_job_id(parsed.verb)
    storage = parsed.options.get("storage")
    with connect_cluster(cluster, address) as connection, create_job_directory() as job_directory:
        launcher = JobLauncher(connection, variables)
        for module in modules:
            copy_module(job_directory, module)
        packager = JobPackager(
            job_directory, Uploader(launcher, storage), outputs.list_previous_files() if outputs else ()
        )
        packager.package_command(parsed)
        packager.uploader.upload_files()

        display_argv = [strip_credentials(argument) for argument in argv]
        arguments = {
            "argv": parsed.to_argv(),
            "submitted_argv": display_argv,
            "storage": storage,
            "job_id": job_id,
            "inputs": packager.uploader.inputs,
            "source": packager.source and packager.source.model_dump(mode="json"),
        }
        display_command = shlex.join(display_argv)
        launcher.submit_job(
            job_id, job_directory, {"task": "run_command", "arguments": arguments}, {COMMAND_KEY: display_command}
        )
        if outputs is None:
            print_status(f"Submitted {job_id}. {format_job_hint(connection, job_id)}")
            return JobInfo.from_details(find_job(connection, job_id))
        print_status(f"Submitted {job_id}. Ctrl-C leaves it running.")
        job, replies = follow_job(connection, job_id)
        if job.outputs and packager.uploader.storage.is_accessible:
            outputs.download(StoragePath.from_uri(replies["outputs"]), replies["files"])
            print_status(f"Downloaded the output files from {replies['outputs']}.")
        elif job.outputs:
            print_status(f"Output files are in {replies['outputs']}, on the cluster.")
    return job
