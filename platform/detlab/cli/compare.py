"""`detlab compare`."""

from typing import TYPE_CHECKING, Annotated

import typer

import detlab
from detlab.cli.options import ClusterOption, JsonOption, MetricOption, StorageOption
from detlab.cli.output import console, print_notes, print_result, print_table
from detlab_pipelines.credentials import strip_credentials

if TYPE_CHECKING:
    from detlab.comparison.results import Comparison

COLUMN_WIDTH = 18  # characters to reserve, in tables with one column per entry


def compare(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN", help="Runs, searches or studies: names, MLflow ids or checkpoint paths."),
    ],
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write the report and log it to MLflow.")] = None,
    csv: Annotated[str | None, typer.Option(metavar="FILE", help="Write the results table.")] = None,
    metric: MetricOption = None,
    storage: StorageOption = None,
    cluster: ClusterOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rank runs, and test which differences are significant."""
    result = detlab.compare(*runs, html=html, csv=csv, metric=metric, storage=storage, cluster=cluster)

    def render() -> None:
        print_comparison(result)
        for file in filter(None, (html, csv)):
            console.print(f"Wrote {strip_credentials(file)}", soft_wrap=True)

    print_result(as_json, result, render)


def print_comparison(result: Comparison) -> None:
    """Print the tables, then the verdict, so that it is on screen when the command exits."""
    from detlab.reports import tables

    entries_per_table = max(2, console.width // COLUMN_WIDTH - 1)
    blocks = [
        result.entries[start : start + entries_per_table] for start in range(0, len(result.entries), entries_per_table)
    ]
    for table in (
        *(tables.build_settings_table(result, block) for block in blocks),
        tables.build_cost_table(result),
        *(tables.build_class_table(result, block) for block in blocks),
        tables.build_accuracy_table(result),
        tables.build_pairs_table(result),
    ):
        if table.rows:
            console.print(table.title, style="bold")
            print_table(table.headers, table.rows)
            console.print(f"{table.caption}\n" if table.caption else "", style="dim")
    print_notes(result.notes)
    console.print(result.verdict[0], style="bold")
    console.print(*result.verdict[1:], sep="\n")
