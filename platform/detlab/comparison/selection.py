"""Selection of the trained runs to compare, from references to runs, searches and studies."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from detlab.arguments import RunReference
from detlab.comparison.sources import DirectorySource, MlflowSource, RunSource
from detlab.errors import DamagedRunError, UsageError
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE
from detlab.tracking.queries import find_run
from detlab.tracking.run_resolver import resolve_run
from detlab_pipelines.findings import format_names

COMPLETED_STATUSES = ("finished", "stopped early")


@dataclass(frozen=True)
class SourceFinder:
    storage: str | Path | None
    use_storage: bool  # if False, names and ids are looked up in MLflow only

    def find_source(self, reference: RunReference) -> RunSource:
        run = resolve_run(reference, self.storage, self.use_storage)
        if run.directory:
            return DirectorySource(run.directory)
        if run.tracked:
            return MlflowSource(run.tracked)
        if run.file and run.file.name == LAST_CHECKPOINT_FILE:
            raise UsageError(
                f"A run stores the detections of {BEST_CHECKPOINT_FILE} only, so {run.name} cannot be compared."
            )
        raise UsageError(
            f"{run.name} is neither a run directory nor the {BEST_CHECKPOINT_FILE} in one. Pass the run's name instead."
        )


@dataclass(frozen=True)
class RunSelection:
    named: list[RunSource]  # the referenced runs, searches and studies
    runs: list[RunSource]  # without duplicates
    omissions: list[str]  # for the verdict: excluding a diverged seed biases its entry optimistically
    damage: list[DamagedRunError]  # one for each run that is excluded because it is damaged


def select_runs(references: tuple[RunReference, ...], finder: SourceFinder) -> RunSelection:
    """Resolve `references`, expanding each search and study to its completed runs."""
    if not references:
        raise UsageError("Specify the runs, the search or the study to compare. `detlab runs` lists them.")
    named: dict[str, RunSource] = {}
    runs: dict[str, RunSource] = {}
    omissions, damage = [], []
    for reference in references:
        try:
            source = finder.find_source(reference)
            named[source.key] = source
        except DamagedRunError as error:
            damage.append(error)
    for run in named.values():
        members, member_damage = _list_members(run) if run.kind in ("search", "study") else ([run], [])
        completed = {member.key: member for member in members if member.status in COMPLETED_STATUSES}
        if not (completed or member_damage):
            raise UsageError(f"'{run.name}' ({run.status}) has no finished training to compare.")
        if excluded := [f"{member.name} ({member.status})" for member in members if member.key not in completed]:
            omissions.append(f"Excluded from {run.name}: {format_names(excluded)}.")
        runs |= completed
        damage += member_damage
    if not runs:
        raise damage[0]
    return RunSelection(list(named.values()), list(runs.values()), omissions, damage)


def _list_members(parent: RunSource) -> tuple[list[RunSource], list[DamagedRunError]]:
    """Return the runs that represent a search or a study, and the errors of its damaged runs."""
    children, errors_by_name = parent.list_children()
    if isinstance(parent, DirectorySource) and parent.run_id:
        with suppress(UsageError):  # MLflow may be down. It has the runs whose directories are deleted or damaged
            tracked_children, _ = MlflowSource(find_run(parent.run_id)).list_children()
            by_key = {child.key: child for child in (*tracked_children, *children)}
            children = sorted(by_key.values(), key=lambda child: child.created_ms)
    names = {child.name for child in children}
    damage = [error for name, error in errors_by_name.items() if name not in names]
    entry_runs = [child for child in children if child.entry is not None]
    if entry_runs or parent.kind == "study":
        return entry_runs, damage
    return [child for child in children if child.status == "finished"] or children, damage  # all may have stopped early
