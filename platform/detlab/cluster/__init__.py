"""Checking a Ray cluster, and connecting to its Jobs API and MLflow server."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detlab.cluster.diagnostics import check as check


def __getattr__(name: str) -> Any:
    if name != "check":
        raise AttributeError(f"module 'detlab.cluster' has no attribute '{name}'")
    from detlab.cluster.diagnostics import check

    return check
