"""A parent run and its trials: their run directories, MLflow runs and statuses."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from detlab.console import print_status
from detlab.environment import get_code_version
from detlab.errors import UsageError
from detlab.run_store.directory import LAST_CHECKPOINT_FILE, RunDirectory, RunInfo
from detlab.run_store.events import StartEvent, ValidationEvent
from detlab.run_store.lease import CHILD_NAME_SEPARATOR, acquire_run
from detlab.tracking.tracker import Tracker
from detlab.tuning.trial_reports import EpochMetrics
from detlab.tuning.trial_source import TrialRun
from detlab_pipelines.storage import StoragePath

# Unlike divergence, these may be caused by the machine, or fixed by a setting that can change on resume.
RETRYABLE_STATUSES = ("failed", "out of memory")
PROGRESS_INTERVAL_SECONDS = 60.0


@dataclass(frozen=True)
class TrialResult:
    name: str
    run_id: str | None  # None while MLflow is unreachable
    status: str
    message: str
    entry: str | None  # set if the run retrains a config on a new seed
    params: dict[str, Any]
    metrics: dict[str, float]  # of the best validation


class TrialGroup:
    def __init__(self, parent: RunDirectory, objective: str, tracker: Tracker, params: dict[str, Any]) -> None:
        self.parent, self.objective, self.tracker, self.params = parent, objective, tracker, params
        self.info = parent.read_info()
        self.data_notes = self.info.dataset.notes if self.info.dataset else []
        self.trials: list[TrialRun] = []
        self.was_complete = parent.read_history().is_complete
        self.is_active = False  # whether this command has written to the parent run
        self.last_output_time = time.monotonic()

    def get_trial_directory(self, *labels: str) -> RunDirectory:
        return self.parent.get_sibling(CHILD_NAME_SEPARATOR.join([self.parent.name, *labels]))

    def add_trial(
        self, run: RunDirectory, config: dict[str, Any], params: dict[str, Any], entry: str | None = None
    ) -> TrialRun:
        """Create `run`, or load its state from an earlier command, and return it as a tracked trial."""
        if not run.exists():
            fields = {"name": run.name, "kind": "trial", "parent": self.parent.name, "entry": entry, "varied": params}
            run.create(
                self.info.model_copy(
                    update=fields | {"config": config, "code": get_code_version(), "created": time.time()}
                )
            )
        elif run.read_info().created < self.info.created:
            raise UsageError(f"{run.location} belongs to an earlier run '{self.parent.name}'. Use another --name.")
        history = run.read_history()
        has_ended = history.ended is not None and history.ended.status != "interrupted"
        trial = TrialRun(run, config, params, entry, history if has_ended else None)
        if trial.history is None:
            self._mark_pending(trial)
        self.trials.append(trial)
        self.tracker.watch(run)
        return trial

    def get_entry_trials(self, entry: str) -> list[TrialRun]:
        return [trial for trial in self.trials if trial.entry == entry]

    def retry_if_failed(self, trial: TrialRun) -> None:
        """Mark `trial` as pending if its status is retryable, unless the parent run was already complete."""
        if trial.status in RETRYABLE_STATUSES and not self.was_complete:
            self._mark_pending(trial)

    def _mark_pending(self, trial: TrialRun) -> None:
        trial.history = None
        if (stop_request := trial.run.read_stop_request()) and stop_request.status == "interrupted":
            trial.run.clear_stop_request()
        self.activate()

    def activate(self) -> None:
        """Append the parent's start event, once. A complete parent is activated only if it gets a pending trial."""
        if not self.is_active:
            self.is_active = True
            self.parent.open_writer().append(
                StartEvent(step=0, steps=0, config=self.params, facts={}, notes=self.data_notes)
            )
            for note in self.data_notes:
                print_status(f"Note: {note}", "yellow")

    def on_validated(self, trial: TrialRun, event: EpochMetrics) -> None:
        """Pass `event` to `trial`. Print it only after `PROGRESS_INTERVAL_SECONDS` without output, to limit noise."""
        trial.on_validated(event)
        epochs, score = trial.config["epochs"], event.metrics.get(self.objective)
        if (
            score is not None
            and event.epoch < epochs
            and time.monotonic() - self.last_output_time >= PROGRESS_INTERVAL_SECONDS
        ):
            self._print_progress(f"{trial.run.name}  {self.objective} {score:.3f}  at epoch {event.epoch}/{epochs}")

    def on_ended(self, trial: TrialRun) -> None:
        trial.history = trial.run.read_history()
        if trial.is_complete:
            (trial.run / LAST_CHECKPOINT_FILE).remove()  # it is only needed to resume, and a search has many trials
        score = f"  {self.objective} {trial.metrics[self.objective]:.3f}" if self.objective in trial.metrics else ""
        self._print_progress(f"{trial.run.name}{score}  {trial.status}. {trial.message}".rstrip(". "))

    def _print_progress(self, line: str) -> None:
        print_status(line)
        self.last_output_time = time.monotonic()

    def finish(self, best: TrialRun, message: str = "", **extra_metrics: float) -> None:
        """End the parent run with the scores of `best` and `extra_metrics`. The tracker then uploads its files."""
        assert best.history and best.history.best  # noqa: PT018
        if self.is_active:
            fields = best.history.best.model_dump(exclude={"time"}) | {"metrics": best.metrics | extra_metrics}
            self.parent.open_writer().append(ValidationEvent(**fields | {"step": len(self.trials)}))
            self.parent.record_end("finished", message)

    def get_result(self, trial: TrialRun) -> TrialResult:
        """Return the result of `trial`. Call this after the group is closed, when MLflow has assigned the run ids."""
        run_id = self.tracker.get_run_id(trial.run)
        return TrialResult(
            trial.run.name, run_id, trial.status, trial.message, trial.entry, trial.params, trial.metrics
        )


@contextmanager
def open_trial_group(
    root: StoragePath, requested: RunInfo, is_named: bool, objective: str, params: dict[str, Any]
) -> Iterator[TrialGroup]:
    """Create or resume a parent run and yield its group. On exit, unfinished trials are recorded as interrupted.

    `requested.config` selects the run to resume, and `params` are its MLflow parameters.
    """
    with acquire_run(root, requested, is_named) as parent, Tracker() as tracker:
        tracker.watch(parent)
        group = TrialGroup(parent, objective, tracker, params)
        if not group.was_complete:
            group.activate()
        try:
            with parent.record_failure():
                yield group
        finally:
            for trial in group.trials:
                if trial.history is None and not trial.run.read_history().ended:
                    with suppress(OSError):  # the storage may be the cause of the failure
                        trial.run.record_end("interrupted")
