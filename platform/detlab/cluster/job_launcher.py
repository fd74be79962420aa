"""Submitting Ray jobs that run the client's copy of detlab."""

import json
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import detlab
import detlab_detectors
import detlab_pipelines
from detlab.cluster.connection import Connection
from detlab.cluster.job_protocol import REQUEST_FILE, extract_command_output, parse_replies
from detlab.environment import CODE_VERSION_VARIABLE, get_code_version
from detlab.errors import ERROR_PREFIX, UsageError, summarize_error

COMMAND_KEY, CONTROL_JOB_KEY = "detlab.command", "detlab.errand"  # in a job's metadata
CONTROL_JOB_TIMEOUT_SECONDS = 180.0
STOP_TIMEOUT_SECONDS = 120
# Stop jobs with SIGINT, so that a run saves a checkpoint. By default Ray kills a job after three seconds.
GRACEFUL_STOP_ENVIRONMENT = {"RAY_JOB_STOP_SIGNAL": "SIGINT", "RAY_JOB_STOP_WAIT_TIME_S": str(STOP_TIMEOUT_SECONDS)}
FORWARDED_VARIABLES = ("MLFLOW_EXPERIMENT_NAME",)


def validate_env_variables(variables: Mapping[str, str] | None) -> dict[str, str]:
    for name in variables or ():
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise UsageError(f"--env: '{name}' is not a valid variable name. Use NAME=VALUE.")
        if name == "RAY_AUTH_TOKEN":
            raise UsageError("--env RAY_AUTH_TOKEN would put the token in Ray's logs. Jobs inherit it already.")
    return {name: str(value) for name, value in (variables or {}).items()}


@contextmanager
def create_job_directory() -> Iterator[Path]:
    """Yield a temporary directory with a copy of detlab: the job's working directory, and first on its import path."""
    with tempfile.TemporaryDirectory(prefix="detlab-") as directory:
        for package in (detlab, detlab_detectors, detlab_pipelines):
            copy_module(Path(directory), Path(package.__path__[0]))
        yield Path(directory)


def copy_module(directory: Path, module: Path) -> None:
    if module.is_dir():
        ignored = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(module, directory / module.name, ignore=ignored, dirs_exist_ok=True)
    else:
        shutil.copyfile(module, directory / module.name)


def generate_job_id(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex[:6]}"


@dataclass(frozen=True)
class JobFailure:
    kind: Literal["timeout", "input", "environment"]
    message: str


@dataclass(frozen=True)
class JobLauncher:
    connection: Connection
    variables: dict[str, str] = field(default_factory=dict)

    def submit_job(
        self,
        job_id: str,
        directory: Path,
        request: dict[str, Any],
        metadata: dict[str, str],
        py_modules: Sequence[Path] = (),
    ) -> None:
        """Submit a job. `request` has an `entrypoint` task and its arguments; `py_modules` are packages to ship."""
        (directory / REQUEST_FILE).write_text(json.dumps(request))
        forwarded = {name: os.environ[name] for name in FORWARDED_VARIABLES if name in os.environ}
        env_vars = GRACEFUL_STOP_ENVIRONMENT | {CODE_VERSION_VARIABLE: get_code_version()} | forwarded | self.variables
        runtime_env: dict[str, Any] = {"working_dir": str(directory), "env_vars": env_vars}
        if py_modules:
            runtime_env["py_modules"] = list(map(str, py_modules))
        try:
            self.connection.client.submit_job(
                entrypoint="exec python -m detlab.submission.entrypoint",
                submission_id=job_id,
                runtime_env=runtime_env,
                metadata=metadata,
            )
        except RuntimeError as error:
            raise ConnectionError(
                f"The cluster rejected the job: {summarize_error(str(error).splitlines()[-1])}"
            ) from None

    def run_control_job(self, task: str, py_modules: Sequence[Path] = (), **arguments: Any) -> dict[str, Any]:
        """Run `task` as a short job and return its replies. Raise `UsageError` if it fails."""
        replies, failure = self.try_control_job(task, CONTROL_JOB_TIMEOUT_SECONDS, py_modules, **arguments)
        if failure:
            raise UsageError(failure.message)
        return replies

    def try_control_job(
        self, task: str, timeout: float, py_modules: Sequence[Path] = (), **arguments: Any
    ) -> tuple[dict[str, Any], JobFailure | None]:
        """Run `task` for at most `timeout` seconds. Return its replies so far, and its failure if any."""
        client, job_id = self.connection.client, generate_job_id(task)
        with create_job_directory() as directory:
            self.submit_job(
                job_id, directory, {"task": task, "arguments": arguments}, {CONTROL_JOB_KEY: task}, py_modules
            )
        deadline = time.monotonic() + timeout
        try:
            while not (job := client.get_job_info(job_id)).status.is_terminal() and time.monotonic() < deadline:
                time.sleep(0.25)
        finally:
            client.stop_job(job_id)
        log = client.get_job_logs(job_id)
        if job.status == "SUCCEEDED":
            return parse_replies(log), None
        if not job.status.is_terminal():
            return parse_replies(log), JobFailure("timeout", f"The cluster did not finish within {timeout:g} s.")
        cause = (extract_command_output(log).strip() or job.message or "").strip().rpartition("\n")[2]
        if job.driver_exit_code == 2:
            return parse_replies(log), JobFailure("input", f"On the cluster: {cause.removeprefix(ERROR_PREFIX)}")
        hint = "The `python` on its PATH must have detlab's dependencies."
        return parse_replies(log), JobFailure(
            "environment", f"detlab cannot run on the cluster's head ({cause}). {hint}"
        )
