"""Stopping criteria for a trial and for a whole search."""

import math
import time
from collections.abc import Sequence
from statistics import median

from detlab.tuning.trial_source import TrialRun
from detlab_pipelines.storage import StoragePath

RUNGS = (0.25, 0.5)  # fractions of a trial's epochs. Earlier rungs would rank trials by their initial convergence.
# By status: if this many of the first trials all end for one reason, the cause is not the sampled hyperparameters.
ABORT_THRESHOLDS = {"failed": 3, "out of memory": 3, "diverged": 8}


class HalvingPruner:
    """Asynchronous successive halving (ASHA): a trial is pruned at a rung if it scores below the median so far."""

    def __init__(self) -> None:
        self.scores_by_rung: dict[float, dict[str, float]] = {rung: {} for rung in RUNGS}

    def should_prune(self, trial_name: str, epoch_fraction: float, best_score: float) -> bool:
        """Record `best_score` at each newly reached rung, and return whether it is below the median at any of them."""
        is_below_median = False
        for rung, scores in self.scores_by_rung.items():
            if epoch_fraction >= rung and trial_name not in scores:
                scores[trial_name] = best_score
                is_below_median |= best_score < median(scores.values())
        return is_below_median

    def count_passed_rungs(self, trial_name: str) -> int:
        return sum(trial_name in scores for scores in self.scores_by_rung.values())


class TimeBudget:
    """A search's time limit. The elapsed seconds are stored in `file`, so they accumulate across resumes."""

    def __init__(self, minutes: float, file: StoragePath) -> None:
        self.limit_seconds, self.file = 60 * minutes, file
        self.elapsed_seconds = float(file.read_bytes()) if file.exists() else 0.0
        self.start_time = time.monotonic() - self.elapsed_seconds

    def is_exhausted(self) -> bool:
        if self.elapsed_seconds < self.limit_seconds:
            self.elapsed_seconds = time.monotonic() - self.start_time
            self.file.write_bytes(str(self.elapsed_seconds).encode())
        return self.elapsed_seconds >= self.limit_seconds


def should_abort(trials: Sequence[TrialRun]) -> bool:
    """Return whether the ended `trials` include the baseline, reach `ABORT_THRESHOLDS`, and all have one cause."""
    ended = [trial for trial in trials if trial.history]
    # A divergence message names the step and the images, which differ between trials.
    causes = {(trial.status, "" if trial.status == "diverged" else trial.message) for trial in ended}
    return len(causes) == 1 and ended[0] is trials[0] and len(ended) >= ABORT_THRESHOLDS.get(ended[0].status, math.inf)
