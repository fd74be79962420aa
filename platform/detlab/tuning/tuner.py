"""Running the trials of a `TrialSource` on Ray Tune."""

import tempfile
import threading
from collections import Counter
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.search import Searcher

from detlab.console import print_status, progress_bar
from detlab.errors import DiskFullError
from detlab.models.dataset_stats import DatasetStats
from detlab.runtime import ray_compat
from detlab.runtime.resources import Allocation
from detlab.training.initial_weights import WeightUploader
from detlab.training.monitor import INTERRUPTS, POLL_SECONDS, remove_native_sigterm_handler, run_in_background
from detlab.tuning.trainable import INITIAL_WEIGHTS_KEY, RUN_NAME_KEY, TrialTrainable
from detlab.tuning.trial_group import TrialGroup
from detlab.tuning.trial_reports import MessageReport, ValidationReport, decode_report
from detlab.tuning.trial_source import TrialRun, TrialSource

MAX_ATTEMPTS = 3  # per checkpoint, for a trial whose process dies


class _TrialErrorCallback(tune.Callback):
    """Gives access to a trial's error. Tune tells a searcher only that the trial failed."""

    def __init__(self) -> None:
        self.trials: dict[str, TuneTrial] = {}

    def on_trial_start(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any) -> None:
        self.trials[trial.trial_id] = trial

    def get_error_message(self, trial_id: str) -> str:
        return str(self.trials[trial_id].get_error()) if trial_id in self.trials else ""


class _TrialSourceSearcher(Searcher):
    """Adapts a `TrialSource` to Tune, which requests each trial from it and reports each result to it."""

    def __init__(self, source: TrialSource, group: TrialGroup) -> None:
        super().__init__()
        self.source, self.group, self.error_callback = source, group, _TrialErrorCallback()
        self.running_trials: dict[str, TrialRun] = {}  # by Tune's trial id
        self.retry_stack: list[TrialRun] = []
        self.failed_attempts: Counter[tuple[TrialRun, int]] = Counter()  # by trial and starting step
        self.upload_weights = WeightUploader(group.parent.root)
        self.stop_cause: BaseException | None = None
        self.lock = threading.RLock()  # Ctrl-C is handled on another thread

    def suggest(self, trial_id: str) -> Any:
        with self.lock:
            try:
                if not self.stop_cause and (trial := self._pop_next_trial()):
                    initial_weights = asdict(self.upload_weights(trial.config))
                    self.running_trials[trial_id] = trial
                    return {RUN_NAME_KEY: trial.run.name, INITIAL_WEIGHTS_KEY: initial_weights, **trial.config}
            except Exception as error:  # if it propagated, Tune would kill the running trials
                self.stop_trials(error)
            return None if self.running_trials else Searcher.FINISHED

    def _pop_next_trial(self) -> TrialRun | None:
        return self.retry_stack.pop() if self.retry_stack else next(self.source, None)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        with self.lock:
            trial = self.running_trials[trial_id]
            match decode_report(result):
                case ValidationReport() as report:
                    self.group.on_validated(trial, report)
                case MessageReport("warning", message):
                    print_status(f"{trial.run.name}: {message}", "yellow")
                case MessageReport("disk_full", message):
                    self.stop_trials(DiskFullError(message))
                case MessageReport("error", message) if not trial.run.read_history().ended:
                    trial.run.record_end("failed", message)  # the trial's node may be unable to record it

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        with self.lock:
            trial = self.running_trials.pop(trial_id)
            history = trial.run.read_history()
            if history.ended is None or history.ended.status == "interrupted":
                if self._record_failed_attempt(trial, history.resumed_from_step):
                    self.retry_stack.append(trial)
                    return
                if ray_compat.is_out_of_memory(self.error_callback.get_error_message(trial_id)):
                    trial.run.record_end(
                        "out of memory", "The node ran out of memory (OOM). Reduce --parallel or batch_size."
                    )
                else:
                    trial.run.record_end(
                        "failed", f"The trial's process died {MAX_ATTEMPTS} times, possibly out of memory (OOM)."
                    )
            self.group.on_ended(trial)

    def _record_failed_attempt(self, trial: TrialRun, start_step: int) -> bool:
        """Count an attempt of `trial` from `start_step` that did not end, and return whether to retry the trial."""
        if self.stop_cause:  # the next command resumes it
            return True
        self.failed_attempts[trial, start_step] += 1
        if self.failed_attempts[trial, start_step] >= MAX_ATTEMPTS:
            return False
        print_status(f"{trial.run.name} lost its worker. Resuming from its last checkpoint.", "yellow")
        return True

    def stop_trials(self, cause: BaseException) -> None:
        """Stop suggesting trials, and request the running ones to checkpoint and exit."""
        with self.lock:
            self.stop_cause = cause
            for trial in self.running_trials.values():
                with suppress(OSError):  # on a full disk the trials stop without a request
                    if not trial.run.read_stop_request():
                        trial.run.request_stop("interrupted")

    def save(self, checkpoint_path: str) -> None:
        """Save nothing: the run directories contain all the state that is needed to resume."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Searcher, ()


def run_trials(
    source: TrialSource,
    group: TrialGroup,
    stats: DatasetStats,
    allocation: Allocation,
    max_trials: int,
    trials_per_graph: int,
) -> None:
    """Train all trials of `source`, and return when they have ended.

    `max_trials` is the progress bar's total. `trials_per_graph` consecutive trials have the same network, which
    amortizes its compilation.
    """
    if (first_trial := next(source, None)) is None:
        return
    _warn_if_cluster_busy(allocation)
    searcher = _TrialSourceSearcher(chain([first_trial], source), group)
    # Trials report no checkpoints to Tune, so only this process uses Tune's storage directory.
    tune_directory = tempfile.TemporaryDirectory(prefix="detlab-", ignore_cleanup_errors=True)
    repeats = max(1, trials_per_graph // allocation.runs) if allocation.workers == 1 else 1
    trainable = tune.with_parameters(
        TrialTrainable, parent=group.parent, stats=stats, allocation=allocation, repeats=repeats
    )
    # The actor of a multi-worker trial only waits for its workers, so it reserves no CPU or GPU.
    resources = allocation.per_worker if allocation.workers == 1 else {"CPU": 0.0, "memory": 1.0}
    tuner = tune.Tuner(
        tune.with_resources(trainable, tune.PlacementGroupFactory([resources])),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            num_samples=-1,
            max_concurrent_trials=allocation.runs,
            reuse_actors=True,
            trial_dirname_creator=lambda tune_trial: tune_trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=tune_directory.name,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            callbacks=[searcher.error_callback],
            verbose=0,
        ),
    )
    remove_native_sigterm_handler()
    future = run_in_background(tuner.fit)
    with tune_directory, progress_bar(group.parent.name, "runs") as update_progress:
        while not future.done():
            try:
                wait([future], POLL_SECONDS)
                update_progress(sum(trial.history is not None for trial in group.trials), max_trials)
            except INTERRUPTS as interrupt:
                if isinstance(searcher.stop_cause, INTERRUPTS):
                    raise
                searcher.stop_trials(interrupt)
                print_status("Checkpointing the running trials. Press Ctrl-C again to exit immediately.")
    future.result()
    if searcher.stop_cause:
        raise searcher.stop_cause


def _warn_if_cluster_busy(allocation: Allocation) -> None:
    available = ray.available_resources()
    for resource, amount in allocation.per_worker.items():
        if available.get(resource, 0) < (required := amount * allocation.workers):
            print_status(
                f"Waiting for resources: a trial needs {required:g} {resource}, "
                f"and {available.get(resource, 0):g} is available.",
                "yellow",
            )
