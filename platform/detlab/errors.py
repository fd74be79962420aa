"""Errors that the CLI reports as a message instead of a traceback."""

from typing import Literal

from detlab_detectors.errors import SettingError
from detlab_pipelines.credentials import strip_credentials
from detlab_pipelines.errors import DataError


class _RedactedError(Exception):
    def __str__(self) -> str:
        return strip_credentials(super().__str__())


class UsageError(_RedactedError, ValueError):
    """A command received invalid input. The message gives the cause and the fix."""


class DamagedRunError(UsageError):
    """A file of one run is missing or unreadable. The message names the run and the file."""


class TrainingError(_RedactedError, RuntimeError):
    """Training failed with an error that a retry would reproduce."""

    status: Literal["failed", "diverged", "out of memory", "interrupted"] = "failed"


class DivergedError(TrainingError):
    status = "diverged"


class OutOfMemoryError(TrainingError):
    status = "out of memory"


class DiskFullError(TrainingError):
    status = "interrupted"  # unrelated to the run's config, and the run can resume


class LeaseLostError(TrainingError):
    """Another process holds the lease on the run directory, so this process must not write to it."""


class WorkerLostError(RuntimeError):
    """Another worker stopped responding. The run can resume from its last checkpoint."""


INPUT_ERRORS = (UsageError, SettingError, DataError)
ERROR_PREFIX = "Error: "  # of an error that the CLI prints


def summarize_error(error: object) -> str:
    """Return the first line of `error` without credentials, truncated to 300 characters."""
    return strip_credentials(str(error).strip() or type(error).__name__).splitlines()[0][:300]
