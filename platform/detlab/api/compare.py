"""`detlab.compare`: ranking runs, with confidence intervals for their differences."""

import tempfile
from pathlib import Path
from typing import get_args

from detlab.arguments import RunReference
from detlab.cluster.remote_tracking import use_cluster_tracking
from detlab.comparison.entries import group_entries
from detlab.comparison.ranking import rank_entries
from detlab.comparison.results import Comparison as Comparison
from detlab.comparison.run_data import ComparisonData
from detlab.comparison.selection import SourceFinder, select_runs
from detlab.errors import UsageError
from detlab.metrics.scores import Metric
from detlab.outputs import reserve_output_files
from detlab.reports.csv_report import render_csv


def compare(
    *runs: RunReference,
    html: str | Path | None = None,
    csv: str | Path | None = None,
    metric: Metric | None = None,
    storage: str | Path | None = None,
    cluster: str | Path | None = None,
) -> Comparison:
    """Rank runs, and test which differences between them are statistically significant.

    Args:
        *runs: Runs, searches or studies, each given by its name, MLflow id, checkpoint path or result.
        html: Output path of the HTML report, which is also logged to MLflow.
        csv: Output path of the table as CSV.
        metric: Evaluation protocol. Defaults to the one that all runs were validated with, otherwise `coco`.
        storage: Root directory or URI of shards and runs. Defaults to `$DETLAB_STORAGE`, then `$DETLAB_HOME`.
        cluster: Cluster file for `ray up`. If given, the runs are read from that cluster's MLflow.

    Returns:
        The ranked entries, their pairwise differences with confidence intervals and confounds, and the verdict.
    """
    if metric not in (None, *get_args(Metric)):
        raise UsageError(f"--metric {metric}: choose from {', '.join(get_args(Metric))}.")
    html_file, csv_file = reserve_output_files("compare", html=html, csv=csv)
    finder = SourceFinder(storage, use_storage=cluster is None or storage is not None)
    with use_cluster_tracking(cluster), tempfile.TemporaryDirectory() as temporary_directory:
        selection = select_runs(runs, finder)
        comparison_data = ComparisonData.fetch(selection, finder, Path(temporary_directory))
        groups = group_entries(comparison_data.runs, {run.id: run.name for run in selection.named})
        validation_metrics = {run.config["metric"] for run in comparison_data.runs}
        metric = metric or (validation_metrics.pop() if len(validation_metrics) == 1 else "coco")
        result = rank_entries(comparison_data, groups, metric)
        if csv_file:
            csv_file.write_bytes(render_csv(result))
        if html_file:
            from detlab.reports.html_report import publish_html_report  # Matplotlib is slow to import

            publish_html_report(result, comparison_data, selection.named, html_file)
    return result
