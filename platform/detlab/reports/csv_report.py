"""A comparison as CSV: one row per entry."""

import csv
import io
import json
from typing import Any

from detlab.comparison.results import Comparison, ComparisonEntry
from detlab.reports.tables import list_differing_keys

# The difference between the best entry and the entry of the row.
PAIR_COLUMNS = ("delta", "low", "high", "significant", "covers", "confounds")


def render_csv(result: Comparison) -> bytes:
    """Return `result` as UTF-8 CSV, with the byte order mark that Excel needs."""
    rows = [_build_row(result, entry) for entry in result.entries]
    buffer = io.StringIO()
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.DictWriter(buffer, columns, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({key: _format_cell(value) for key, value in row.items()} for row in rows)
    return buffer.getvalue().encode("utf-8-sig")


def _build_row(result: Comparison, entry: ComparisonEntry) -> dict[str, Any]:
    pair_cells: dict[str, Any] = dict.fromkeys(PAIR_COLUMNS)
    for pair in result.pairs:
        if (pair.a, pair.b) == (result.entries[0].name, entry.name):
            pair_cells = {key: getattr(pair, key) for key in PAIR_COLUMNS} | {"confounds": "; ".join(pair.confounds)}
    return {
        "name": entry.name,
        "detector": entry.detector,
        "family": entry.family,
        "runs": " ".join(entry.runs),
        "split": result.split,
        "seeds": len(entry.runs),
        "spread": entry.spread,
        **entry.metrics,
        **pair_cells,
        **entry.cost,
        "hardware": entry.hardware,
        **{f"class/{name}": value for name, value in entry.per_class.items()},
        **{f"setting/{key}": entry.settings.get(key) for key in list_differing_keys(result)},
    }


def _format_cell(value: Any) -> Any:
    """Serialize lists and booleans, and escape strings that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return json.dumps(value) if isinstance(value, list | bool) else value
