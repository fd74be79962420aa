"""Evaluation of every run under one protocol, and the ranking and pairwise differences of the entries."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import chain, combinations
from statistics import fmean, stdev
from typing import Any, get_args

import numpy as np

from detlab.comparison.confounds import find_confounds, find_differing_settings
from detlab.comparison.costs import collect_costs
from detlab.comparison.entries import get_entry_key
from detlab.comparison.intervals import SeedScores, compute_confidence_interval
from detlab.comparison.results import ComparedRun, Comparison, ComparisonEntry, IntervalCoverage, PairwiseDifference
from detlab.comparison.run_data import ComparisonData, RunData
from detlab.comparison.verdict import format_verdict
from detlab.console import progress_bar
from detlab.metrics.bootstrap import compute_resampled_ap, draw_resample_counts
from detlab.metrics.detection_limits import LIMIT_HINT, describe_limited_images
from detlab.metrics.matching import find_operating_point, match_detections
from detlab.metrics.scores import PRIMARY_METRIC, Metric, compute_scores
from detlab.run_store.events import RunMetadata
from detlab_pipelines.findings import format_names
from detlab_pipelines.ground_truth import Category
from detlab_pipelines.threads import count_usable_cpus

MAX_THREADS = 4  # each thread holds several copies of one run's detections


@dataclass(frozen=True)
class _EvaluatedRun:
    result: ComparedRun
    resampled_ap: np.ndarray  # (R,)
    notes: list[str]
    is_limited: bool  # whether its `max_detections` limits its recall


def rank_entries(data: ComparisonData, groups: dict[str, list[RunData]], metric: Metric) -> Comparison:
    """Evaluate the runs of `groups` (by entry name) under `metric`, and rank the entries."""
    ground_truth, primary_metric = data.ground_truth, PRIMARY_METRIC[metric]
    evaluated, settings = _evaluate_runs(data, groups, metric), find_differing_settings(groups)
    entries = [
        _build_entry(groups[name][0], [run.result for run in evaluated[name]], primary_metric, settings[name])
        for name in groups
    ]
    entries.sort(key=lambda entry: -entry.metrics[primary_metric])

    seed_scores = {entry.name: _collect_seed_scores(evaluated[entry.name], primary_metric) for entry in entries}
    num_images = len(np.unique(ground_truth.image_index[ground_truth.is_evaluated]))
    limited_entries = {name for name, runs in evaluated.items() if any(run.is_limited for run in runs)}
    pairs = _compare_pairs(seed_scores, groups, limited_entries, num_images)

    notes = _collect_notes(data, entries, metric)
    if names := format_names(entry.name for entry in entries if entry.name in limited_entries):
        notes.append(f"On dense images, max_detections limits the recall of {names}. {LIMIT_HINT}")
    notes += [note for runs in evaluated.values() for run in runs for note in run.notes]
    object_counts = np.bincount(ground_truth.labels[ground_truth.is_evaluated], minlength=len(data.classes)).tolist()
    return Comparison(
        verdict=format_verdict(entries, pairs, primary_metric, data.split) + data.omissions,
        split=data.split,
        images=len(ground_truth),
        objects={name: count for name, count in zip(data.classes, object_counts, strict=True) if count},
        metric=metric,
        headline=primary_metric,
        entries=entries,
        runs=[run.result for entry in entries for run in evaluated[entry.name]],
        pairs=pairs,
        notes=list(dict.fromkeys(notes)),
    )


def _evaluate_runs(
    data: ComparisonData, groups: dict[str, list[RunData]], metric: Metric
) -> dict[str, list[_EvaluatedRun]]:
    ground_truth, resample_counts = data.ground_truth, draw_resample_counts(len(data.ground_truth))
    categories = [Category(name=name, id=label) for label, name in enumerate(data.classes)]
    # The bootstrap matches all detections, so the scores must not truncate any run's either.
    max_detections = max(run.max_detections for run in data.runs)

    def evaluate_run(entry_name: str, run: RunData) -> _EvaluatedRun:
        predictions, summary = run.load_predictions(), run.summary
        scores = coco_scores = compute_scores(ground_truth, predictions, categories, "coco", max_detections)
        if metric != "coco":
            scores = compute_scores(ground_truth, predictions, categories, metric)
        matches = match_detections(ground_truth, predictions, metric)
        result = ComparedRun(
            name=run.source.name,
            run_id=run.source.run_id,
            key=run.source.key,
            entry=entry_name,
            seed=run.config["seed"],
            metrics=coco_scores.metrics | scores.metrics | asdict(find_operating_point(ground_truth, matches)),
            per_class=scores.per_class,
            cost=collect_costs(run, data.runs),
            hardware=_format_hardware(run.metadata),
        )
        resampled_ap = compute_resampled_ap(ground_truth, matches, resample_counts, metric)
        is_limited = bool(describe_limited_images(ground_truth, predictions, run.config["detector.max_detections"]))
        notes = summary.started.notes + [note for note in scores.notes if LIMIT_HINT not in note]
        return _EvaluatedRun(result, resampled_ap, notes, is_limited)

    jobs = [(name, run) for name, runs in groups.items() for run in runs]
    evaluated: dict[str, list[_EvaluatedRun]] = {name: [] for name in groups}
    num_threads = min(MAX_THREADS, count_usable_cpus())
    with ThreadPoolExecutor(num_threads) as pool, progress_bar("Evaluating", "runs") as update_progress:
        for num_done, evaluated_run in enumerate(pool.map(lambda job: evaluate_run(*job), jobs), 1):
            evaluated[evaluated_run.result.entry].append(evaluated_run)
            update_progress(num_done, len(jobs))
    return evaluated


def _collect_seed_scores(runs: list[_EvaluatedRun], primary_metric: str) -> SeedScores:
    scores = [run.result.metrics[primary_metric] for run in runs]
    return SeedScores(scores, np.array([run.resampled_ap for run in runs]))


def _compare_pairs(
    seed_scores: dict[str, SeedScores], groups: dict[str, list[RunData]], limited_entries: set[str], num_images: int
) -> list[PairwiseDifference]:
    """Return the difference of each pair of entries. `seed_scores` must be sorted best first."""
    name_pairs, pairs = list(combinations(seed_scores, 2)), []
    for a, b in name_pairs:
        delta, low, high = compute_confidence_interval(seed_scores[a], seed_scores[b], num_images, len(name_pairs))
        num_multi_seed_entries = sum(len(groups[name]) > 1 for name in (a, b))
        coverage = get_args(IntervalCoverage)[num_multi_seed_entries]
        confounds = find_confounds(groups[a][0], groups[b][0], is_limited=bool({a, b} & limited_entries))
        kinds = [confound.kind for confound in confounds]
        pairs.append(PairwiseDifference(a, b, delta, low, high, low > 0, coverage, list(map(str, confounds)), kinds))
    return pairs


def _format_hardware(metadata: RunMetadata) -> str:
    workers = f", {metadata['workers']} workers" if metadata["workers"] > 1 else ""
    return f"{metadata['hardware']}, {metadata['precision']}{workers}"


def _build_entry(
    first_run: RunData, runs: list[ComparedRun], primary_metric: str, settings: dict[str, Any]
) -> ComparisonEntry:
    return ComparisonEntry(
        name=runs[0].entry,
        detector=first_run.config["detector.name"],
        family=first_run.metadata["family"],
        runs=[run.name for run in runs],
        spread=stdev(run.metrics[primary_metric] for run in runs) if len(runs) > 1 else None,
        metrics=_average_by_key([run.metrics for run in runs]),
        per_class=_average_by_key([run.per_class for run in runs]),
        cost=_average_by_key([run.cost for run in runs]),
        hardware=" and ".join(dict.fromkeys(run.hardware for run in runs)),
        settings=settings,
    )


def _average_by_key(rows: list[dict[str, float]]) -> dict[str, float]:
    return {key: fmean(row[key] for row in rows if key in row) for key in dict.fromkeys(chain(*rows))}


def _collect_notes(data: ComparisonData, entries: list[ComparisonEntry], metric: Metric) -> list[str]:
    runs, notes = data.runs, []
    shared_labels = set.intersection(*(set(run.label_map.tolist()) for run in runs))
    if names := format_names(name for label, name in enumerate(data.classes) if label not in shared_labels):
        notes.append(f"Classes that only some runs have, without objects in the {data.split} split: {names}.")
    if metric != "coco":
        notes.append(f"AP50 and the per-class AP follow the {metric} protocol. The other metrics follow COCO's.")
    if any(run.config["metric"] != metric for run in runs):
        notes.append(f"Some runs selected their checkpoint by another metric. All are ranked by {metric}.")
    if len({entry.hardware for entry in entries}) > 1:
        notes.append("The hardware differs, so training times are not comparable.")
    if len(runs) > 1 and len(set(map(get_entry_key, runs))) == 1:
        notes.append("These runs share one config, so their differences are training variance.")
    return notes
