"""The run reference, an argument that several commands share."""

from pathlib import Path
from typing import Protocol

from detlab.errors import UsageError


class NamedResult(Protocol):
    """The result of `train`, `tune` or `study`, or of one of their trials."""

    @property
    def name(self) -> str: ...


RunReference = str | Path | NamedResult


def format_run_reference(run: RunReference) -> str:
    if isinstance(run, str | Path):
        return str(run)
    if not hasattr(run, "name"):
        raise UsageError(f"run must be a name, an id, a path or a training result, not a {type(run).__name__}.")
    return run.name
