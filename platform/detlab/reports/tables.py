"""A comparison's tables as formatted text, shared by the terminal output and the HTML report."""

import json
from dataclasses import dataclass, field
from typing import Any

from detlab.comparison.results import Comparison, ComparisonEntry, PairwiseDifference
from detlab.console import format_duration

MAX_PAIRS = 15  # above this, only the best entry's pairs are displayed
MAX_SETTING_LENGTH = 60
MISSING_VALUE = "-"
METRIC_COLUMNS = {
    "AP": "ap",
    "AP50": "ap50",
    "AP75": "ap75",
    "small": "ap_small",
    "medium": "ap_medium",
    "large": "ap_large",
    "recall": "recall",
    "FP/image": "false_per_image",
}


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    caption: str = ""
    numeric_columns: range = range(0)
    best_cells: set[tuple[int, int]] = field(default_factory=set)  # (row, column) of each best value


def build_accuracy_table(result: Comparison) -> Table:
    columns, rows = METRIC_COLUMNS, []
    if has_dense_images := any(
        entry.metrics.get("ap_at_100", entry.metrics["ap"]) != entry.metrics["ap"] for entry in result.entries
    ):
        columns = {"AP": "ap", "AP@100": "ap_at_100"} | METRIC_COLUMNS
    for entry in result.entries:
        cells = {
            key: _format_number(entry.metrics.get(key), 2 if key == "false_per_image" else 3)
            for key in columns.values()
        }
        cells[result.headline] += "" if entry.spread is None else f" ± {entry.spread:.3f}"
        rows.append([entry.name, str(len(entry.runs)), *cells.values()])
    caption = (
        "Small, medium and large are AP by object size. "
        "Recall and false positives (FP) are at IoU 0.5 and each run's best-F1 confidence threshold."
    )
    if has_dense_images:
        caption += " AP counts all detections, and AP@100 only COCO's 100 per image and class."
    if len(result.runs) > len(result.entries):
        caption += " Metrics are means over seeds; ± is their standard deviation."
    best_cells = {
        (row, column)
        for column, key in enumerate(columns.values(), 2)
        if key.startswith("ap")
        for row in _find_max_indices([entry.metrics.get(key) for entry in result.entries])
    }
    return Table("Accuracy", ["", "seeds", *columns], rows, caption, range(1, len(columns) + 2), best_cells)


def select_displayed_pairs(result: Comparison) -> list[PairwiseDifference]:
    return result.pairs if len(result.pairs) <= MAX_PAIRS else result.pairs[: len(result.entries) - 1]


def build_pairs_table(result: Comparison) -> Table:
    pairs = select_displayed_pairs(result)
    rows = [
        [
            f"{pair.a} vs {pair.b}",
            f"{pair.delta:+.3f}",
            f"{pair.low:+.3f} to {pair.high:+.3f}",
            "significant" if pair.significant else "not significant",
            pair.covers,
            "\n".join(pair.confounds) or "none",
        ]
        for pair in pairs
    ]
    caption = ""
    if len(result.pairs) > 1:
        caption = f"The {len(result.pairs):,} confidence intervals (CI) hold simultaneously at 95% (Bonferroni)."
    if len(pairs) < len(result.pairs):
        caption += " Only the best entry's pairs are shown; --json has all."
    headers = ["", result.headline.upper(), "95% CI", "result", "covers", "confounds"]
    return Table("Differences", headers, rows, caption, range(1, 3))


def build_cost_table(result: Comparison) -> Table:
    rows = [
        [
            entry.name,
            entry.family,
            f"{entry.cost['parameters'] / 1e6:,.2f} M",
            _format_number(entry.cost.get("gflops"), 2),
            format_duration(entry.cost["train_seconds"]) if "train_seconds" in entry.cost else MISSING_VALUE,
            entry.hardware,
        ]
        for entry in result.entries
    ]
    headers = ["", "family", "parameters", "GFLOPs", "training", "hardware"]
    caption = "GFLOPs are for inference on one image."
    if any("train_seconds" not in entry.cost for entry in result.entries):
        caption += " Training time is omitted for runs that may have shared a device."
    if len({entry.hardware for entry in result.entries}) == 1:
        caption += f" Hardware: {result.entries[0].hardware}."
        headers, rows = headers[:-1], [row[:-1] for row in rows]
    return Table("Cost", headers, rows, caption, range(2, 5))


def build_class_table(result: Comparison, entries: list[ComparisonEntry]) -> Table:
    rows, best_cells = [], set()
    for row, (name, num_objects) in enumerate(result.objects.items()):
        rows.append([name, f"{num_objects:,}", *(_format_number(entry.per_class[name]) for entry in entries)])
        best_cells |= {(row, 2 + column) for column in _find_max_indices([entry.per_class[name] for entry in entries])}
    headers = ["", "objects", *(entry.name for entry in entries)]
    return Table(f"{result.headline.upper()} by class", headers, rows, "", range(1, len(headers)), best_cells)


def build_settings_table(result: Comparison, entries: list[ComparisonEntry]) -> Table:
    rows = [
        [key, *(_format_setting(entry.settings[key]) if key in entry.settings else MISSING_VALUE for entry in entries)]
        for key in list_differing_keys(result)
    ]
    return Table("Settings that differ", ["", *(entry.name for entry in entries)], rows)


def list_differing_keys(result: Comparison) -> list[str]:
    return list(dict.fromkeys(key for entry in result.entries for key in entry.settings))


def _find_max_indices(values: list[float | None]) -> list[int]:
    """Return the indices of the maximum of `values`, or no indices if all values are equal."""
    distinct_values = {value for value in values if value is not None}
    return [index for index, value in enumerate(values) if len(distinct_values) > 1 and value == max(distinct_values)]


def _format_number(value: float | None, decimals: int = 3) -> str:
    return MISSING_VALUE if value is None else f"{value:,.{decimals}f}"


def _format_setting(value: Any) -> str:
    if isinstance(value, str):
        return value
    text = json.dumps(json.loads(json.dumps(value), parse_float=lambda number: float(f"{float(number):.4g}")))
    return text if len(text) <= MAX_SETTING_LENGTH else f"{text[: MAX_SETTING_LENGTH - 1]}…"
