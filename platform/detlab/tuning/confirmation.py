"""Retraining configs on new seeds, and the paired test of a search's best trial against its baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from detlab.tuning.trial_group import TrialGroup
from detlab.tuning.trial_source import TrialRun, TrialSource

CONFIDENCE_LEVEL = 0.95


def iter_seed_trials(
    group: TrialGroup, entry: str, config: dict[str, Any], num_seeds: int, params: dict[str, Any]
) -> TrialSource:
    """Yield the unfinished trials of the flat `config` on the `num_seeds` seeds after `config["seed"]`.

    That seed is skipped because a search selects on it, which makes its score optimistically biased.
    """
    for offset in range(1, num_seeds + 1):
        seed_setting = {"seed": (config["seed"] + offset) % 2**32}
        run = group.get_trial_directory(entry, f"seed{seed_setting['seed']}")
        trial = group.add_trial(run, config | seed_setting, params | seed_setting, entry)
        group.retry_if_failed(trial)
        if trial.history is None:
            yield trial


@dataclass(frozen=True)
class Confirmation:
    """The scores of the best config and of the baseline (`defaults`), paired by seed.

    `delta` is their mean difference. `low` and `high` bound its Student's t confidence interval, which covers seed
    variance only.
    """

    seeds: list[int]
    best: list[float]
    defaults: list[float]
    delta: float | None
    low: float | None
    high: float | None
    better: bool
    verdict: str

    def get_metrics(self) -> dict[str, float]:
        metrics = {"gain": self.delta, "gain_low": self.low, "gain_high": self.high}
        return {name: value for name, value in metrics.items() if value is not None}

    @classmethod
    def from_trials(cls, best: Sequence[TrialRun], defaults: Sequence[TrialRun], objective: str) -> Confirmation:
        """Pair the trials by index. Divergence is due to the config and scores 0; other failures exclude the seed."""
        pairs = [
            pair
            for pair in zip(best, defaults, strict=True)
            if all(trial.is_complete or trial.status == "diverged" for trial in pair)
        ]
        seeds = [pair[0].config["seed"] for pair in pairs]
        best_scores, default_scores = ([pair[index].get_score(objective) for pair in pairs] for index in (0, 1))
        failures = [f" {trial.run.name}: {trial.status}." for trial in (*best, *defaults) if not trial.is_complete]
        return cls.from_scores(seeds, best_scores, default_scores, objective, "".join(failures))

    @classmethod
    def from_scores(
        cls, seeds: list[int], best: list[float], defaults: list[float], objective: str, verdict_suffix: str = ""
    ) -> Confirmation:
        gains = [best_score - default_score for best_score, default_score in zip(best, defaults, strict=True)]
        delta = fmean(gains) if gains else None
        low = high = None
        if delta is None:
            verdict = "The best config is not confirmed: no seed has a score for both it and the baseline."
        elif len(gains) == 1:
            verdict = (
                f"The best config gains {delta:+.3f} {objective} on 1 new seed. A confidence interval needs 2 or more."
            )
        else:
            margin = float(stdtrit(len(gains) - 1, (1 + CONFIDENCE_LEVEL) / 2)) * stdev(gains) / len(gains) ** 0.5
            low, high = delta - margin, delta + margin
            relation = "better" if low > 0 else "worse" if high < 0 else "not significantly better"
            verdict = (
                f"The best config is {relation} than the baseline: {delta:+.3f} {objective} over {len(gains)} new "
                f"seeds ({CONFIDENCE_LEVEL:.0%} confidence interval {low:+.3f} to {high:+.3f})."
            )
        return cls(seeds, best, defaults, delta, low, high, low is not None and low > 0, verdict + verdict_suffix)


DEFAULTS_BEST_CONFIRMATION = Confirmation(
    [], [], [], 0.0, 0.0, 0.0, False, "No trial scored above the baseline, so there is none to confirm."
)
