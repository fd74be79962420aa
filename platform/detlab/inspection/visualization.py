"""Visualization of assigned targets on their images, and of anchor shapes against ground-truth box sizes."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator
from PIL import Image, ImageDraw, ImageFont, ImageOps

from detlab.inference.visualization import tile_images
from detlab.inspection.assigner import AssignedView
from detlab_pipelines.drawing import draw_boxes, get_label_color
from detlab_pipelines.ground_truth import Category

PANEL_SIZE = 560
NUM_COLUMNS = 3
MISSED_BOX_COLOR = (255, 0, 0)
HEATMAP_COLOR = (255, 220, 60)


def draw_targets(image: Image.Image, views: Sequence[AssignedView], categories: Sequence[Category]) -> Image.Image:
    """Return a grid of panels: the boxes with their positive counts, then each view's positives and heatmap.

    A box and its positives share a color.
    """
    height, width = views[0].size
    resized = image.resize(ImageOps.contain(Image.new("1", (width, height)), (PANEL_SIZE, PANEL_SIZE)).size)
    dimmed = resized.convert("L").point(lambda intensity: intensity // 3).convert("RGB")
    positive_counts = np.sum([view.count_positives() for view in views], axis=0)
    panels = [_draw_ground_truth(resized, views[0], positive_counts, categories)]
    for view in views:
        suffix = f" at scale {view.scale:g}" if len(views) > 1 else ""
        panels.append(_add_title(_draw_positives(dimmed, view), f"{len(view.matched_gt_indices):,} positives{suffix}"))
        if view.heatmap is not None:
            panels.append(_add_title(_draw_heatmap(dimmed, view, view.heatmap), f"target heatmap{suffix}"))
    return tile_images(panels, NUM_COLUMNS)


def plot_anchors(box_sizes: np.ndarray, anchors: np.ndarray) -> Figure:
    """Return a scatter plot of `box_sizes` (G, 2) and `anchors` (A, 2), both widths and heights in input pixels."""
    figure = Figure(figsize=(6, 6), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="width, input pixels", ylabel="height, input pixels")
    axes.scatter(box_sizes[:, 0], box_sizes[:, 1], s=6, alpha=0.3, linewidths=0, label="boxes")
    axes.scatter(anchors[:, 0], anchors[:, 1], s=60, marker="x", color="crimson", label="anchors")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(major_locator=LogLocator(2), major_formatter="{x:g}", minor_locator=NullLocator())
    axes.legend()
    return figure


def _draw_ground_truth(
    image: Image.Image, view: AssignedView, positive_counts: np.ndarray, categories: Sequence[Category]
) -> Image.Image:
    boxes, is_missed = _scale_to_panel(image, view, view.boxes), positive_counts == 0
    order = np.argsort(is_missed, kind="stable")  # missed boxes last, so that their captions stay visible
    captions = [f"{categories[view.labels[index]].name}: {positive_counts[index]}" for index in order]
    panel = draw_boxes(image, boxes[order], order, captions)
    for box in boxes[is_missed].tolist():
        ImageDraw.Draw(panel).rectangle(box, outline=MISSED_BOX_COLOR, width=4)
    return _add_title(panel, f"{len(boxes):,} boxes; {is_missed.sum():,} with no positive, in red")


def _draw_positives(image: Image.Image, view: AssignedView) -> Image.Image:
    panel = image.copy()
    draw = ImageDraw.Draw(panel, "RGBA")
    for box in _scale_to_panel(panel, view, view.boxes).tolist():
        draw.rectangle(box, outline=(255, 255, 255, 110))
    regions = _scale_to_panel(panel, view, view.regions).tolist()
    for (x1, y1, x2, y2), gt_index in zip(regions, view.matched_gt_indices.tolist(), strict=True):
        x, y, color = (x1 + x2) / 2, (y1 + y2) / 2, get_label_color(gt_index)
        draw.rectangle((x1, y1, x2, y2), outline=(*color, 170))
        draw.ellipse((x - 2, y - 2, x + 2, y + 2), fill=color)
    return panel


def _draw_heatmap(image: Image.Image, view: AssignedView, heatmap: np.ndarray) -> Image.Image:
    bottom, right = np.array(heatmap.shape) * view.size / view.canvas
    cells = Image.fromarray((heatmap * 255).astype(np.uint8))
    alpha = cells.resize(image.size, Image.Resampling.NEAREST, (0, 0, right, bottom))
    return Image.composite(Image.new("RGB", image.size, HEATMAP_COLOR), image, alpha)


def _scale_to_panel(panel: Image.Image, view: AssignedView, boxes: np.ndarray) -> np.ndarray:
    """Convert (N, 4) `boxes` from the canvas pixels of `view` to the pixels of `panel`."""
    return boxes * np.tile(np.divide(panel.size, view.size[::-1]), 2)


def _add_title(panel: Image.Image, title: str) -> Image.Image:
    titled = ImageOps.expand(panel, (0, 22, 0, 0), "white")
    ImageDraw.Draw(titled).text((2, 2), title, fill="black", font=ImageFont.load_default(15))
    return titled
