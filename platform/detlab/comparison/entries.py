"""Grouping of runs into entries. An entry is one config, repeated over seeds."""

import json
from collections import Counter

from detlab.comparison.run_data import RunData


def group_entries(runs: list[RunData], parent_names: dict[str, str]) -> dict[str, list[RunData]]:
    """Return `runs` grouped by entry name. `parent_names` maps the ids of searches and studies to their names.

    A repeated seed gives no information about seed variance, so it starts another entry. If all runs would form one
    entry, each becomes a separate entry, since the caller asked to compare them.
    """
    groups_by_key: dict[tuple[str, int], list[RunData]] = {}
    seed_counts: Counter[tuple[str, int]] = Counter()
    for run in runs:
        key, seed = get_entry_key(run), run.config["seed"]
        groups_by_key.setdefault((key, seed_counts[key, seed]), []).append(run)
        seed_counts[key, seed] += 1
    groups = list(groups_by_key.values()) if len(groups_by_key) > 1 else [[run] for run in runs]

    candidates = [_list_candidate_names(group, parent_names) for group in groups]
    name_counts = Counter(name for names in candidates for name in set(names))
    return {
        next(name for name in names if name_counts[name] == 1): group
        for names, group in zip(candidates, groups, strict=True)
    }


def get_entry_key(run: RunData) -> str:
    """Return a key that is equal for runs that differ only in their seed."""
    source = run.source
    if source.entry is not None:
        return json.dumps([source.parent_id, source.entry])
    return json.dumps([run.config | {"seed": None}, source.fingerprint, source.code], sort_keys=True)


def _list_candidate_names(group: list[RunData], parent_names: dict[str, str]) -> list[str]:
    """Return possible names for the entry `group`, shortest first. The last is always unique."""
    source, suffix = group[0].source, f" +{len(group) - 1}" if len(group) > 1 else ""
    names = [f"{source.name}{suffix}", f"{source.name} ({source.id[:8]}){suffix}"]
    if (label := source.entry) and source.parent_id in parent_names:
        return [label, f"{parent_names[source.parent_id]}/{label}", *names]
    return [group[0].config["detector.name"], *names] if suffix else names
