"""Reading a job's status and log, and following the log until the job ends."""

import re
import time
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from detlab.cluster.connection import Connection
from detlab.cluster.job_launcher import COMMAND_KEY
from detlab.cluster.job_protocol import extract_command_output, parse_replies
from detlab.console import print_status
from detlab.errors import ERROR_PREFIX, UsageError, summarize_error
from detlab.runtime import ray_compat
from detlab_pipelines.credentials import strip_credentials

if TYPE_CHECKING:
    from ray.job_submission import JobDetails

POLL_SECONDS = 1.0


@dataclass(frozen=True)
class JobInfo:
    id: str
    status: str  # pending, running, succeeded, failed or stopped
    command: str
    started: datetime
    exit_status: int | None  # None until the job ends
    log: str | None = None
    result: Any = None  # the JSON output of a command run with --json
    outputs: str | None = None  # the storage directory with the files written to relative paths

    @classmethod
    def from_details(cls, details: JobDetails) -> JobInfo:
        status, exit_code = details.status.value.lower(), details.driver_exit_code
        # A job that was killed, or never started, has no exit code to propagate.
        failure_status = exit_code if exit_code and exit_code > 0 else 1
        exit_status = {"succeeded": 0, "stopped": 130, "failed": failure_status}.get(status)
        command = (details.metadata or {}).get(COMMAND_KEY, details.entrypoint)
        started = datetime.fromtimestamp((details.start_time or 0) / 1000).astimezone()
        return cls(str(details.submission_id), status, strip_credentials(command), started, exit_status)


def find_job(connection: Connection, job_id: str) -> JobDetails:
    if re.fullmatch(r"\w[\w.-]*", job_id):  # the id becomes part of a URL
        try:
            return connection.client.get_job_info(job_id)
        except RuntimeError as error:
            if not ray_compat.is_job_not_found(error):
                raise ConnectionError(f"The cluster's dashboard failed: {summarize_error(error)}") from None
    raise UsageError(f"There is no job '{job_id}'. `detlab jobs list {connection.option}` lists them.")


def read_job(connection: Connection, job_id: str) -> tuple[JobInfo, dict[str, Any]]:
    """Return the job with its current log, and its replies."""
    details = find_job(connection, job_id)  # before the log, so that a finished job's log is complete
    job, log = JobInfo.from_details(details), connection.client.get_job_logs(job_id)
    if job.exit_status is not None and log and not log.endswith("\n"):
        log += "\n"
    text, replies = extract_command_output(log), parse_replies(log)
    if job.status == "failed" and (details.driver_exit_code or -1) < 0:
        cause = ray_compat.strip_job_logs(details.message or "The job failed.")
        text += f"{ERROR_PREFIX}{cause}\n"
    return replace(
        job, log=strip_credentials(text), result=replies.get("result"), outputs=replies.get("outputs")
    ), replies


def follow_job(connection: Connection, job_id: str) -> tuple[JobInfo, dict[str, Any]]:
    """Stream the job's log until it ends, and return as `read_job` does. Ctrl-C leaves the job running."""
    printed_length = 0
    try:
        while True:
            job, replies = read_job(connection, job_id)
            print((job.log or "")[printed_length:], end="", flush=True)
            printed_length = max(printed_length, len(job.log or ""))
            if job.exit_status is not None:
                return job, replies
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        print_status(f"\n{job_id} is still running. {format_job_hint(connection, job_id)}")
        raise


def format_job_hint(connection: Connection, job_id: str) -> str:
    job = f"{job_id} {connection.option}"
    return f"`detlab jobs logs --follow {job}` streams its log, and `detlab jobs stop {job}` stops it."
