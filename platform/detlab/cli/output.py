"""Printing a command's result, as text or as JSON."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from detlab.api.evaluate import EvaluationResult
    from detlab.api.train import TrainResult

STANDARD_OUTPUT = sys.stdout
# Names of classes, runs and files are plain text, never Rich markup. In a pipe, nothing is wrapped.
console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 240)


def print_result(as_json: bool, document: object, render: Callable[[], None]) -> None:
    if as_json:
        from pydantic_core import to_json

        print(to_json(document, indent=2, inf_nan_mode="null").decode(), file=STANDARD_OUTPUT)
    else:
        render()


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(_format_cell(value) for value in row))
    console.print(table)


def print_metrics(
    title: str, result: TrainResult | EvaluationResult, extra_columns: dict[str, dict] | None = None
) -> None:
    """Print the metrics and per-class AP of `result`. `extra_columns` maps a class name to more columns."""
    console.print(f"{title}, on {result.images:,} images:\n")
    recalls = {name: value for name, value in result.metrics.items() if name.startswith("ar")}
    precisions = {name: value for name, value in result.metrics.items() if name not in recalls}
    for metrics in (precisions, recalls):
        if metrics:
            print_table(list(metrics), [list(metrics.values())])
            console.print()
    extra_columns = extra_columns or {}
    rows = [(name, ap, *extra_columns.get(name, {}).values()) for name, ap in result.per_class.items()]
    print_table(["class", "ap" if "ap" in result.metrics else "ap50", *next(iter(extra_columns.values()), ())], rows)
    console.print()
    print_notes(result.notes)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        console.print(f"Note: {note}", style="yellow")


def format_setting_value(value: object) -> str:
    """Format a config `value` as it would follow KEY= on the command line."""
    return value if isinstance(value, str) else json.dumps(value)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "" if value is None else str(value)
