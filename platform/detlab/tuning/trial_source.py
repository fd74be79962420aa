"""Trials, and the generators that supply them to the tuner.

A `TrialSource` is advanced whenever a device is free. It yields a trial to train, or None while it waits for running
trials. Its state is in the run directories, so repeating a killed command resumes it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from detlab.run_store.directory import RunDirectory
from detlab.run_store.events import RunHistory
from detlab.tuning.trial_reports import EpochMetrics


@dataclass(eq=False)
class TrialRun:
    """One run of a search or a study."""

    run: RunDirectory
    config: dict[str, Any]  # by dotted key
    params: dict[str, Any]  # the values that were chosen for this trial
    entry: str | None = None
    history: RunHistory | None = None  # None while the trial is pending or running
    on_validated: Callable[[EpochMetrics], None] = lambda event: None  # may call `run.request_stop`

    @property
    def status(self) -> str:
        return self.history.ended.status if self.history and self.history.ended else "running"

    @property
    def message(self) -> str:
        return self.history.ended.message if self.history and self.history.ended else ""

    @property
    def is_complete(self) -> bool:
        return self.history is not None and self.history.is_complete

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics of the best validation."""
        return self.history.best.metrics if self.history and self.history.best else {}

    @property
    def validation_notes(self) -> list[str]:
        return self.history.best.notes if self.history and self.history.best else []

    def get_score(self, objective: str) -> float:
        return self.metrics[objective] if self.is_complete else 0.0


TrialSource = Iterator[TrialRun | None]


def wait_for_trials(trials: Iterable[TrialRun]) -> TrialSource:
    """Yield None until all `trials` have ended."""
    for trial in trials:
        while trial.history is None:
            yield None


def interleave_sources(sources: Iterable[TrialSource]) -> TrialSource:
    """Yield from the first of `sources` with a trial ready, so that a device reuses one network's compiled code."""
    remaining = list(sources)
    while remaining:
        trial = None
        for source in list(remaining):
            try:
                if trial := next(source):
                    break
            except StopIteration:
                remaining.remove(source)
        if remaining:
            yield trial
