"""The result classes of a comparison. AP, AR, precision and recall range from 0 to 1."""

from dataclasses import dataclass
from typing import Any, Literal

from detlab.metrics.scores import Metric
from detlab_pipelines.ground_truth import Split

IntervalCoverage = Literal["images", "images and one side's seeds", "images and seeds"]


@dataclass(frozen=True)
class ComparedRun:
    name: str
    run_id: str | None  # None if the run is not in MLflow
    key: str  # unique, unlike `name`: the tag `detlab.key`
    entry: str
    seed: int
    metrics: dict[str, float]  # AP and AR, and at the best-F1 `threshold`: precision, recall, false_per_image
    per_class: dict[str, float]
    cost: dict[str, float]  # parameters, gflops, and train_seconds unless the run may have shared its device
    hardware: str


@dataclass(frozen=True)
class ComparisonEntry:
    """One config. Its metrics and costs are means over its seeds."""

    name: str
    detector: str
    family: str
    runs: list[str]
    spread: float | None  # the standard deviation of the primary metric over seeds
    metrics: dict[str, float]
    per_class: dict[str, float]
    cost: dict[str, float]
    hardware: str
    settings: dict[str, Any]  # only those that differ between entries


@dataclass(frozen=True)
class PairwiseDifference:
    a: str  # the entry that scores higher
    b: str
    delta: float  # a - b
    low: float
    high: float
    significant: bool  # the confidence interval [low, high] excludes 0
    covers: IntervalCoverage  # the sources of variance in the interval
    confounds: list[str]
    confound_kinds: list[str]  # one for each of `confounds`


@dataclass(frozen=True)
class Comparison:
    verdict: list[str]  # the conclusion, then its caveats
    split: Split
    images: int
    objects: dict[str, int]  # by class
    metric: Metric
    headline: str  # the primary metric: the key in `metrics` that ranks the entries
    entries: list[ComparisonEntry]  # best first
    runs: list[ComparedRun]
    pairs: list[PairwiseDifference]
    notes: list[str]
