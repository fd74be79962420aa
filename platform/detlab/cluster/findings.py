"""The result types of `cluster check`."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class ClusterFinding:
    level: Literal["error", "warning"]
    message: str


@dataclass(frozen=True)
class NodeReport:
    address: str
    cpus: float
    gpus: int
    versions: dict[str, str | None]  # of Python and of each dependency; None if it is not installed
    storage: str  # "ok", or the error message
    mlflow: str  # likewise, or "not used" if there is no server


@dataclass(frozen=True)
class AllReduceReport:
    workers: int
    nodes: int
    devices: list[str]
    megabytes: float
    seconds: float


@dataclass
class ClusterCheck:
    """The result of `cluster check`. Fields other than `findings` are set only for a live cluster."""

    findings: list[ClusterFinding] = field(default_factory=list)
    storage: str | None = None
    mlflow: str | None = None
    nodes: list[NodeReport] = field(default_factory=list)
    all_reduce: AllReduceReport | None = None

    @property
    def usable(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)
