"""A comparison as one self-contained HTML page, without scripts or external resources."""

import hashlib
from dataclasses import dataclass

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from detlab.comparison.results import ComparedRun, Comparison
from detlab.comparison.run_data import ComparisonData, RunData
from detlab.comparison.sources import RunSource
from detlab.console import print_status
from detlab.errors import UsageError
from detlab.metrics.error_analysis import ERROR_TYPES, ErrorAnalysis, analyze_errors
from detlab.metrics.matching import match_detections
from detlab.metrics.scores import PRIMARY_METRIC
from detlab.outputs import OutputFile
from detlab.reports import plots, tables
from detlab.reports.examples import select_worst_images
from detlab.tracking.queries import log_text_artifact
from detlab_pipelines.findings import format_names

MAX_DETAILED_ENTRIES = 3  # entries that get a confusion matrix and example images
MAX_CURVE_CLASSES = 11
MAX_CONFUSION_CLASSES = 20


@dataclass(frozen=True)
class ConfusionMatrix:
    names: list[str]
    counts: list[list[int]]
    fractions: list[list[float]]  # `counts`, normalized by row


def publish_html_report(
    result: Comparison, data: ComparisonData, named_runs: list[RunSource], file: OutputFile
) -> None:
    """Write the report to `file`, and log it to the MLflow run of each of `named_runs`.

    The artifact's name is a hash of the runs and the metric, so repeating a comparison overwrites only its report.
    """
    page = render_page(result, data, format_names((run.name for run in named_runs), 4))
    file.write_bytes(page.encode())
    key = hashlib.sha256(repr((sorted(run.id for run in named_runs), result.metric)).encode()).hexdigest()[:8]
    if unsynced := [run.name for run in named_runs if run.run_id is None]:
        print_status(
            f"Wrote {file.path}, but it is not logged to {format_names(unsynced)}: not found in MLflow.", "yellow"
        )
    try:
        for run_id in filter(None, (run.run_id for run in named_runs)):
            log_text_artifact(run_id, f"comparison-{key}.html", page)
    except (UsageError, OSError) as error:
        print_status(f"Wrote {file.path}, but logging it to MLflow failed. {error}", "yellow")


def render_page(result: Comparison, data: ComparisonData, title: str) -> str:
    run_data_by_key = {run_data.source.key: run_data for run_data in data.runs}
    top_entries = result.entries[: len(plots.COLORS)]
    runs_by_entry = [[run for run in result.runs if run.entry == entry.name] for entry in top_entries]
    median_runs = [_select_median_run(runs, result.headline) for runs in runs_by_entry]
    analyses = [_analyze_run(result, data, run_data_by_key[run.key], run) for run in median_runs]
    frequent_classes = sorted(result.objects, key=lambda name: -result.objects[name])
    pairs = tables.select_displayed_pairs(result)
    detailed_analyses = analyses[:MAX_DETAILED_ENTRIES]

    environment = Environment(
        loader=PackageLoader("detlab.reports"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template("page.html").render(
        title=title,
        result=result,
        colors={entry.name: color for entry, color in zip(top_entries, plots.COLORS, strict=False)},
        has_clear_winner=bool(pairs) and all(pair.significant for pair in pairs if pair.a == top_entries[0].name),
        accuracy_table=tables.build_accuracy_table(result),
        pairs_table=tables.build_pairs_table(result),
        pairs=pairs,
        max_abs_bound=max((max(-pair.low, pair.high) for pair in pairs), default=0) or 1,
        cost_table=tables.build_cost_table(result),
        class_table=tables.build_class_table(result, result.entries),
        settings_table=tables.build_settings_table(result, result.entries),
        compute_plot=plots.plot_accuracy_vs_compute(result),
        learning_plot=plots.plot_learning_curves(
            [[_read_learning_curve(run_data_by_key[run.key]) for run in runs] for runs in runs_by_entry],
            " or ".join(sorted({PRIMARY_METRIC[run_data.config["metric"]].upper() for run_data in data.runs})),
        ),
        mean_curve=plots.plot_precision_recall(
            [np.mean(list(analysis.precision.values()), axis=0) for analysis in analyses]
        ),
        class_curves={
            name: plots.plot_precision_recall([analysis.precision[data.classes.index(name)] for analysis in analyses])
            for name in (frequent_classes[:MAX_CURVE_CLASSES] if len(frequent_classes) > 1 else ())
        },
        median_runs=median_runs,
        error_types=list(ERROR_TYPES.values()),
        delta_aps=[analysis.delta_ap for analysis in analyses],
        max_delta_ap=max(max(analysis.delta_ap.values()) for analysis in analyses) or 1,
        confusion_matrices=[
            _build_confusion_matrix(analysis.confusion, data.classes, frequent_classes)
            for analysis in detailed_analyses
        ],
        examples=select_worst_images(data, detailed_analyses),
    )


def _select_median_run(runs: list[ComparedRun], primary_metric: str) -> ComparedRun:
    return sorted(runs, key=lambda run: run.metrics[primary_metric])[(len(runs) - 1) // 2]


def _analyze_run(result: Comparison, data: ComparisonData, run_data: RunData, run: ComparedRun) -> ErrorAnalysis:
    matches = match_detections(data.ground_truth, run_data.load_predictions(), result.metric)
    return analyze_errors(data.ground_truth, matches, len(data.classes), run.metrics["threshold"])


def _read_learning_curve(run_data: RunData) -> dict[float, float]:
    return run_data.source.read_validation_curve(PRIMARY_METRIC[run_data.config["metric"]])


def _build_confusion_matrix(matrix: np.ndarray, classes: list[str], frequent_classes: list[str]) -> ConfusionMatrix:
    """Reduce `matrix` to the most frequent classes, all other classes merged, and the background."""
    displayed = frequent_classes[:MAX_CONFUSION_CLASSES]
    names = [*displayed, "(others)", "(background)"] if len(classes) > len(displayed) else [*displayed, "(background)"]
    indices = [displayed.index(name) if name in displayed else len(displayed) for name in classes] + [len(names) - 1]
    counts = np.zeros((len(names), len(names)), np.int64)
    np.add.at(counts, np.ix_(indices, indices), matrix)
    return ConfusionMatrix(names, counts.tolist(), (counts / counts.sum(axis=1, keepdims=True).clip(min=1)).tolist())
