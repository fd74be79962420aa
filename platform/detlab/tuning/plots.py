"""Plots of a search's progress and of its hyperparameters' importance."""

import io
import math
from itertools import accumulate

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from detlab.tuning.sampling import compute_importances
from detlab.tuning.search import Search
from detlab_detectors.settings import Choice

STYLE_BY_STATUS = {"finished": ("o", "tab:blue"), "stopped early": ("v", "tab:gray")}  # marker and color
FAILURE_STYLE = ("x", "tab:red")
NUM_COLUMNS = 4


def write_search_plots(search: Search, prefix: str = "") -> None:
    """Write `{prefix}progress.png` and `{prefix}importance.png` to the parent run's directory."""
    for name, plot in {"progress": _plot_progress, "importance": _plot_importance}.items():
        buffer = io.BytesIO()
        plot(search).savefig(buffer, format="png", dpi=110)
        (search.group.parent / f"{prefix}{name}.png").write_bytes(buffer.getvalue())


def _plot_progress(search: Search) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes, trial_indices = figure.subplots(), list(range(len(search.trials)))
    scores = [trial.get_score(search.group.objective) for trial in search.trials]
    axes.step(trial_indices, list(accumulate(scores, max)), where="post", color="tab:green", label="best so far")
    axes.axhline(scores[0], color="black", linestyle=":", label="baseline")
    _scatter_scores(axes, search, trial_indices)
    axes.set(xlabel="trial", ylabel=f"best validation {search.group.objective}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _plot_importance(search: Search) -> Figure:
    space = search.plan.space
    importances = compute_importances(space, search.get_observations())
    keys = list(importances or space.parameters)
    num_rows = math.ceil(len(keys) / NUM_COLUMNS)
    heights = [1 + 0.3 * len(keys), 2.2 * num_rows]
    figure = Figure((10, sum(heights)), layout="constrained")
    gridspec = figure.add_gridspec(2, 1, height_ratios=heights)
    top, bottom = figure.add_subfigure(gridspec[0]), figure.add_subfigure(gridspec[1])
    bar_axes = top.subplots()
    bar_axes.barh(keys[::-1], [importances.get(key, 0) for key in keys[::-1]])
    title = f"Hyperparameter importance (PED-ANOVA) from {len(search.trials)} trials"
    bar_axes.set(xlim=(0, 1), title=title if importances else "Too few distinct scores to estimate importance")
    for index, key in enumerate(keys, 1):
        axes, domain = bottom.add_subplot(num_rows, NUM_COLUMNS, index), space.parameters[key]
        values = [trial.params[key] for trial in search.trials]
        if isinstance(domain, Choice):
            values = [str(value)[:20].replace("$", r"\$") for value in values]
        else:
            values = [value if isinstance(value, int | float) else None for value in values]
            if domain.log:
                axes.set_xscale("log")
                axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
                axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if domain.high < 20 * domain.low else (1,)))
        _scatter_scores(axes, search, values)
        axes.set(xlabel=key, ylabel=search.group.objective if index % NUM_COLUMNS == 1 else None)
    return figure


def _scatter_scores(axes: Axes, search: Search, x_values: list) -> None:
    """Plot each trial's best score at its entry of `x_values`, with one marker style per status."""
    for status in dict.fromkeys(trial.status for trial in search.trials):
        points = [(x, trial) for x, trial in zip(x_values, search.trials, strict=True) if trial.status == status]
        marker, color = STYLE_BY_STATUS.get(status, FAILURE_STYLE)
        scores = [search.best_scores.get(trial, 0.0) for _, trial in points]
        axes.scatter([x for x, _ in points], scores, marker=marker, color=color, label=status, zorder=3)
