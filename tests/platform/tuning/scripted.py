"""Simulated trials, whose scores come from a function instead of training. Run directories and event logs are real."""

from detlab.config.resolver import resolve_config
from detlab.run_store.directory import RunInfo
from detlab.run_store.events import EndEvent, ValidationEvent
from detlab.run_store.storage import get_run_directory
from detlab.tracking.tracker import Tracker
from detlab.tuning.trial_group import TrialGroup
from detlab_pipelines.storage import StoragePath

CONFIG = resolve_config("fcos", settings={"epochs": 4, "lr": 0.001})


def make_trial_group(directory):
    """Return a group stored in `directory`. A second call with the same `directory` resumes it."""
    parent = get_run_directory(StoragePath.from_uri(directory), "parent")
    if not parent.exists():
        parent.create(RunInfo(name="parent", kind="search", config={}, data="", fingerprint="", code=""))
    return TrialGroup(parent, "ap", Tracker(), {})


def simulate_trial(group, trial, outcome):
    """Write the events of `trial`. `outcome` is its final score, reached linearly, or the `EndEvent` of a failure."""
    writer, end_event, epochs = trial.run.open_writer(), EndEvent(status="finished"), trial.config["epochs"]
    for epoch in range(1, epochs + 1) if not isinstance(outcome, EndEvent) else ():
        metrics = {"ap": outcome * epoch / epochs}
        event = ValidationEvent(step=epoch, epoch=epoch, images=1, metrics=metrics, per_class={}, notes=[], best=True)
        writer.append(event)
        group.on_validated(trial, event)
        if stop_request := trial.run.read_stop_request():
            end_event = stop_request
            break
    writer.append(outcome if isinstance(outcome, EndEvent) else end_event)
    group.on_ended(trial)


def simulate_trials(group, source, get_outcome):
    """Simulate each trial of `source` with `get_outcome(config)`, and return their names without the parent's."""
    names = []
    for trial in source:
        simulate_trial(group, trial, get_outcome(trial.config))
        names.append(trial.run.name.removeprefix("parent--"))
    return names
