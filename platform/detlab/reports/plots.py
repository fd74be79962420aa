"""Plots as inline SVG. Text is not converted to paths, so the browser's fonts render any writing system."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import wraps

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from detlab.comparison.results import Comparison
from detlab.metrics.error_analysis import RECALL_GRID

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # colorblind-safe
GRAY = "#8a919c"
PLOT_WIDTH_IN_CHARACTERS = 50  # approximate
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "detlab",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b6bcc6",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "xtick.color": "#5b6370",
    "ytick.color": "#5b6370",
    "figure.constrained_layout.use": True,
}


def _render_as_svg[**Arguments](draw: Callable[Arguments, Axes]) -> Callable[Arguments, Markup]:
    @wraps(draw)
    def render(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Markup:
        buffer = io.StringIO()
        with mpl.rc_context(mpl.rcParamsDefault | STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = draw(*args, **kwargs).figure
            assert isinstance(figure, Figure)
            figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return Markup(buffer.getvalue()[buffer.getvalue().index("<svg") :])

    return render


def _create_axes(x_label: str, y_label: str, size: tuple[float, float] = (5, 3.2)) -> Axes:
    return Figure(size).add_subplot(xlabel=x_label, ylabel=y_label)


@_render_as_svg
def plot_accuracy_vs_compute(result: Comparison) -> Axes:
    axes = _create_axes("inference GFLOPs per image", result.headline.upper())
    gflops_by_entry = [entry.cost.get("gflops", np.nan) for entry in result.entries]
    x_max = 1.3 * np.nanmax([*gflops_by_entry, 0.001])
    for index, (entry, gflops) in enumerate(zip(result.entries, gflops_by_entry, strict=True)):
        color = COLORS[index] if index < len(COLORS) else GRAY
        point = gflops, entry.metrics[result.headline]
        axes.errorbar(*point, yerr=entry.spread, fmt="o", color=color, markersize=7, capsize=3, zorder=99 - index)
        if index < len(COLORS):
            direction = -1 if gflops / x_max + len(entry.name) / PLOT_WIDTH_IN_CHARACTERS > 1 else 1
            label = axes.annotate(entry.name, point, (8 * direction, 0), textcoords="offset points", color=color)
            label.set(ha="right" if direction < 0 else "left", va="center_baseline", in_layout=False)
    axes.margins(y=0.15)
    axes.set_xlim(0, x_max)
    return axes


@_render_as_svg
def plot_learning_curves(curves: Sequence[Sequence[dict[float, float]]], metric_name: str) -> Axes:
    """Plot `curves`, indexed by entry and seed. Each maps an epoch to the value of `metric_name` on val."""
    axes = _create_axes("epoch", f"{metric_name} on val")
    for color, seed_curves in zip(COLORS, curves, strict=False):
        for curve in seed_curves:
            axes.plot(list(curve), list(curve.values()), color=color, lw=1.4, marker="." if len(curve) < 30 else "")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_ylim(bottom=0)
    return axes


@_render_as_svg
def plot_precision_recall(precisions: Sequence[np.ndarray]) -> Axes:
    axes = _create_axes("recall", "precision", (2.6, 2.2))
    for color, precision in reversed(list(zip(COLORS, precisions, strict=False))):
        axes.plot(RECALL_GRID, precision, color=color, lw=1.4)
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
    return axes
