"""A dataset's summary image: class balance, box sizes, and sample images with their boxes."""

import io
from collections.abc import Callable
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter
from PIL import ImageOps

from detlab_pipelines.drawing import draw_boxes
from detlab_pipelines.errors import FileError
from detlab_pipelines.ground_truth import GroundTruth, Split
from detlab_pipelines.images import decode_upright_rgb

_NUM_COLUMNS, _MAX_ROWS = 4, 3
_TILE_SIZE = 420  # pixels
_MAX_BARS = 40
_MAX_POINTS = 5000
_MAX_CAPTIONS = 25


@matplotlib.rc_context({"text.parse_math": False})  # a $ in a class name is literal
def draw_sheet(
    path: Path,
    classes: list[str],
    ground_truths: dict[Split, GroundTruth],
    read_image_bytes: Callable[[Split, int], bytes],
) -> bytes:
    """Return the summary image, encoded for `path`. `read_image_bytes(split, index)` returns an encoded image."""
    ground_truths = {split: item.take_boxes(~item.crowd) for split, item in ground_truths.items()}
    combined = GroundTruth.concatenate(list(ground_truths.values()))
    origins = [(split, index) for split, ground_truth in ground_truths.items() for index in range(len(ground_truth))]
    sample_indices = _select_samples(combined)
    num_rows = -(-len(sample_indices) // _NUM_COLUMNS)
    figure = Figure(figsize=(4.2 * _NUM_COLUMNS, 4.5 + 3.6 * num_rows), dpi=100, layout="constrained")
    grid = figure.add_gridspec(2, 1, height_ratios=(4.5, 3.6 * num_rows))
    charts, tiles = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    balance_axes, size_axes = charts.subplots(1, 2, width_ratios=(3, 1))
    _draw_class_balance(balance_axes, classes, ground_truths)
    _draw_box_sizes(size_axes, combined)

    for position, index in enumerate(sample_indices, 1):
        sample = combined.take(np.array([index]))
        image = decode_upright_rgb(read_image_bytes(*origins[index]), min_side=_TILE_SIZE)
        image = ImageOps.contain(image, (_TILE_SIZE, _TILE_SIZE))
        boxes = sample.boxes * np.tile(image.size / sample.sizes[0, ::-1], 2)
        captions = [classes[label] for label in sample.labels] if len(boxes) <= _MAX_CAPTIONS else None
        axes = tiles.add_subplot(num_rows, _NUM_COLUMNS, position)
        axes.imshow(draw_boxes(image, boxes, sample.labels, captions))
        axes.set_title(f"{origins[index][0]}: {Path(sample.files[0]).name[-40:]}", fontsize=9)
        axes.set_axis_off()
    buffer = io.BytesIO()
    try:
        figure.savefig(buffer, format=path.suffix[1:] or "png")
    except ValueError as error:
        raise FileError(path, f"cannot be written: {error}") from error
    return buffer.getvalue()


def _select_samples(ground_truth: GroundTruth) -> list[int]:
    """Return the index of one image for each of the rarest classes, followed by random indices."""
    rng = np.random.default_rng(0)
    labels, counts = np.unique(ground_truth.labels, return_counts=True)
    rare_labels = labels[np.argsort(counts, kind="stable")][: _NUM_COLUMNS * _MAX_ROWS // 2]
    indices = [rng.choice(ground_truth.image_index[ground_truth.labels == label]) for label in rare_labels] + list(
        rng.permutation(len(ground_truth))
    )
    return list(dict.fromkeys(map(int, indices)))[: _NUM_COLUMNS * _MAX_ROWS]


def _draw_class_balance(axes: Axes, classes: list[str], ground_truths: dict[Split, GroundTruth]) -> None:
    counts = np.array(
        [np.bincount(ground_truth.labels, minlength=len(classes)) for ground_truth in ground_truths.values()]
    )
    shown_labels = np.argsort(-counts.sum(axis=0), kind="stable")
    title = "Boxes per class"
    if len(shown_labels) > _MAX_BARS:
        shown_labels = np.r_[shown_labels[: _MAX_BARS // 2], shown_labels[-_MAX_BARS // 2 :]]
        title = f"Boxes of the {_MAX_BARS // 2} most and least frequent of {len(classes):,} classes"
    width = 0.8 / len(ground_truths)
    for position, (split, row) in enumerate(zip(ground_truths, counts, strict=True)):
        axes.bar(
            np.arange(len(shown_labels)) - 0.4 + position * width, row[shown_labels], width, align="edge", label=split
        )
    axes.set_xticks(range(len(shown_labels)), [classes[label][:24] for label in shown_labels], rotation=45, ha="right")
    if counts.max(initial=0) > 50 * counts.sum(axis=0).min(initial=counts.sum()):
        axes.set_yscale("symlog", linthresh=1)
        axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.set_title(title)
    axes.legend()


def _draw_box_sizes(axes: Axes, ground_truth: GroundTruth) -> None:
    boxes = ground_truth.boxes[np.random.default_rng(0).permutation(len(ground_truth.boxes))[:_MAX_POINTS]]
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    axes.scatter(widths, heights, s=8, alpha=0.8 if len(boxes) < 300 else 0.25, linewidths=0)
    axes.set(title="Box sizes", xlabel="width in pixels", ylabel="height in pixels", xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
