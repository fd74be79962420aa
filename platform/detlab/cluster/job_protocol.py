"""The protocol between a client and a job: a request in a file, and replies in the job's log.

A file keeps user arguments out of the shell that Ray starts a job with, and credentials out of Ray's job list.
"""

import json
from typing import Any

from detlab.runtime import ray_compat

REQUEST_FILE = "request.json"
STORAGE_TOKEN_FILE = "uploads/mark"
OUTPUTS_DIRECTORY = "outputs"  # under both the job's working directory and the storage root
REPLY_PREFIX = "detlab replies: "


def send_reply(**fields: Any) -> None:
    print(f"{REPLY_PREFIX}{json.dumps(fields)}", flush=True)


def parse_replies(log: str) -> dict[str, Any]:
    """Return the merged fields of all replies in `log`. The last value of a repeated field wins."""
    lines = (line.removeprefix(REPLY_PREFIX) for line in _split_complete_lines(log) if line.startswith(REPLY_PREFIX))
    return {name: value for line in lines for name, value in json.loads(line).items()}


def extract_command_output(log: str) -> str:
    """Return the lines of `log` that the command printed. The result is append-only as `log` grows."""
    job_lines = [line for line in _split_complete_lines(log) if not ray_compat.is_job_manager_line(line)]
    return "".join(f"{line}\n" for line in job_lines if not line.startswith(REPLY_PREFIX))


def _split_complete_lines(log: str) -> list[str]:
    return log.split("\n")[:-1]
