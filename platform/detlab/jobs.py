"""List, read and stop a cluster's jobs. `cluster` or `address` selects the cluster, as in `submit`."""

import builtins
import time
from pathlib import Path

from detlab.cluster.connection import connect_cluster
from detlab.cluster.job_launcher import CONTROL_JOB_KEY, STOP_TIMEOUT_SECONDS
from detlab.cluster.job_status import POLL_SECONDS, find_job, follow_job, read_job
from detlab.cluster.job_status import JobInfo as JobInfo
from detlab.console import print_status


def list(*, cluster: str | Path | None = None, address: str | None = None) -> builtins.list[JobInfo]:
    """Return the jobs submitted since the cluster started, oldest first."""
    with connect_cluster(cluster, address) as connection:
        job_details = connection.client.list_jobs()
    jobs = [
        JobInfo.from_details(job)
        for job in job_details
        if job.submission_id and CONTROL_JOB_KEY not in (job.metadata or {})
    ]
    return sorted(jobs, key=lambda job: job.started)


def logs(job: str, *, cluster: str | Path | None = None, address: str | None = None, follow: bool = False) -> JobInfo:
    """Return `job` with its `log`. With `follow`, stream the log until the job ends."""
    with connect_cluster(cluster, address) as connection:
        return (follow_job if follow else read_job)(connection, job)[0]


def stop(job: str, *, cluster: str | Path | None = None, address: str | None = None) -> JobInfo:
    """Interrupt `job` as Ctrl-C would, and wait for it to exit. Resubmitting its command resumes it."""
    with connect_cluster(cluster, address) as connection:
        if not find_job(connection, job).status.is_terminal():
            print_status(f"Stopping {job}, which has up to {STOP_TIMEOUT_SECONDS} s to save a checkpoint.")
            connection.client.stop_job(job)
        deadline = time.monotonic() + 2 * STOP_TIMEOUT_SECONDS
        while (job_info := JobInfo.from_details(find_job(connection, job))).exit_status is None:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Job {job} is still {job_info.status} {2 * STOP_TIMEOUT_SECONDS} s after the stop request."
                )
            time.sleep(POLL_SECONDS)
        return job_info
