"""The events of a run. `step` is the number of completed optimizer steps."""

import time
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BaseModel, ConfigDict, Field

RunStatus = Literal["finished", "stopped early", "interrupted", "failed", "diverged", "out of memory"]
NoteKind = Literal["approximated_extremes"]


class _Event(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    time: float = Field(default_factory=time.time)


class RunMetadata(TypedDict, total=False):
    """The model and the hardware of a run. It is empty for a search, a study and a decoding trial."""

    family: str
    parameters: int
    hardware: str
    workers: int
    concurrent_runs: int  # the maximum number of trials on the same device, which all timings depend on
    precision: str
    execution: str
    execution_reason: str
    canvases: str  # "512x384, 384x512"
    test_scales: str  # "0.5, 1"


class StartEvent(_Event):
    """Emitted when the run starts, and again after each resume."""

    kind: Literal["started"] = "started"
    step: int
    steps: int
    config: dict[str, Any]  # by dotted key, including the values fitted to the dataset
    resolved: dict[str, Any] = {}  # the values in use of the settings that are None in `config`
    default_recipe: dict[str, Any] = {}  # the `optimizer` and `feature_norm` of the detector's default recipe
    facts: RunMetadata
    classes: list[str] = []  # indexed by label
    notes: list[str]
    note_kinds: list[NoteKind] = []  # machine-readable kinds of the `notes` that code depends on


class ProgressEvent(_Event):
    """Training metrics, averaged since the previous `ProgressEvent`."""

    kind: Literal["progress"] = "progress"
    step: int
    loss: float
    terms: dict[str, float]  # unweighted loss terms
    lr: float
    gradient_norm: float
    images_per_second: float
    data_wait: float  # fraction of the time spent waiting for data


class ValidationEvent(_Event):
    kind: Literal["validated"] = "validated"
    step: int
    epoch: int
    images: int
    metrics: dict[str, float]
    per_class: dict[str, float]
    notes: list[str]
    best: bool  # whether this is the best validation so far
    cost: dict[str, float] = {}  # of inference: gflops, and in release 0.1.0 predicted_per_second


class WarningEvent(_Event):
    """A warning to show to the user immediately."""

    kind: Literal["remark"] = "remark"
    message: str


class EndEvent(_Event):
    kind: Literal["ended"] = "ended"
    status: RunStatus
    message: str = ""
    train_seconds: float | None = None  # from the first step to the last, excluding validation
    images_per_second: float | None = None


Event = Annotated[StartEvent | ProgressEvent | ValidationEvent | WarningEvent | EndEvent, Field(discriminator="kind")]


class RunSummary(BaseModel):
    """The latest start, the best validation and the end of a run."""

    started: StartEvent
    best: ValidationEvent
    ended: EndEvent


@dataclass(frozen=True)
class RunHistory:
    events: list[Event]

    @property
    def started(self) -> StartEvent | None:
        """The latest `StartEvent`."""
        return next((event for event in reversed(self.events) if isinstance(event, StartEvent)), None)

    @property
    def validations(self) -> list[ValidationEvent]:
        """One validation per step, in order of step: the latest, if a resumed run repeated it."""
        by_step = {event.step: event for event in self.events if isinstance(event, ValidationEvent)}
        return [by_step[step] for step in sorted(by_step)]

    @property
    def best(self) -> ValidationEvent | None:
        """The validation of the weights in the best checkpoint."""
        return next(
            (event for event in reversed(self.events) if isinstance(event, ValidationEvent) and event.best), None
        )

    @property
    def ended(self) -> EndEvent | None:
        return self.events[-1] if self.events and isinstance(self.events[-1], EndEvent) else None

    @property
    def resumed_from_step(self) -> int:
        return self.started.step if self.started else 0

    @property
    def summary(self) -> RunSummary | None:
        """The summary, or None unless the run has ended after at least one validation."""
        started, best, ended = self.started, self.best, self.ended
        return RunSummary(started=started, best=best, ended=ended) if started and best and ended else None

    @property
    def is_complete(self) -> bool:
        """Whether the run finished or stopped early, and so has nothing to resume."""
        return self.ended is not None and self.ended.status in ("finished", "stopped early")
