"""Reports from a trial to the driver, and their encoding as flat Ray Tune results."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from detlab.run_store.events import ValidationEvent

METRIC_PREFIX = "val/"  # separates the metrics from the keys that Tune adds


@dataclass(frozen=True)
class ValidationReport:
    epoch: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class MessageReport:
    kind: Literal["warning", "disk_full", "error"]
    message: str


TrialReport = ValidationReport | MessageReport
EpochMetrics = ValidationReport | ValidationEvent  # from a running trial, or from a run's event log


def encode_report(report: TrialReport) -> dict[str, Any]:
    if isinstance(report, MessageReport):
        return asdict(report)
    return {"epoch": report.epoch} | {METRIC_PREFIX + name: value for name, value in report.metrics.items()}


def decode_report(result: Mapping[str, Any]) -> TrialReport | None:
    """Return the report in Tune's `result`, or None for the result that ends a trial."""
    if "kind" in result:
        return MessageReport(result["kind"], result["message"])
    if "epoch" not in result:
        return None
    metrics = {key.removeprefix(METRIC_PREFIX): value for key, value in result.items() if key.startswith(METRIC_PREFIX)}
    return ValidationReport(result["epoch"], metrics)
