"""The outputs of a search: its result object, its best config and its plots."""

from dataclasses import dataclass
from typing import Any

import yaml

from detlab.tuning.confirmation import Confirmation
from detlab.tuning.plots import write_search_plots
from detlab.tuning.search import Search
from detlab.tuning.trial_group import TrialResult

BEST_CONFIG_FILE = "best.yaml"


@dataclass(frozen=True)
class TuneResult:
    name: str
    run_id: str | None
    objective: str
    best: TrialResult
    trials: list[TrialResult]  # the baseline is first
    confirmation: Confirmation | None
    confirmation_runs: list[TrialResult]
    best_config: str  # a file for `train --config`; after a decoding search, the settings for `evaluate` and `predict`
    folder: str  # the parent run's directory, which also contains progress.png and importance.png
    notes: list[str]  # about the data, and about the best trial's validation

    @classmethod
    def from_search(cls, search: Search, confirmation: Confirmation | None = None) -> TuneResult:
        group, parent = search.group, search.group.parent
        return cls(
            name=parent.name,
            run_id=group.tracker.get_run_id(parent),
            objective=group.objective,
            best=group.get_result(search.get_best_trial()),
            trials=[group.get_result(trial) for trial in search.trials],
            confirmation=confirmation,
            confirmation_runs=[group.get_result(trial) for trial in group.trials if trial.entry],
            best_config=str(parent / BEST_CONFIG_FILE),
            folder=str(parent.location),
            notes=group.data_notes + search.get_best_trial().validation_notes,
        )


def write_search_artifacts(search: Search, best_settings: dict[str, Any], prefix: str = "") -> None:
    """Write `{prefix}best.yaml` and the plots to the parent run's directory, if this command has changed that run."""
    if search.group.is_active:
        text = yaml.safe_dump(best_settings, sort_keys=False, default_flow_style=False)
        (search.group.parent / f"{prefix}{BEST_CONFIG_FILE}").write_bytes(text.encode())
        write_search_plots(search, prefix)
