"""Keypoint heatmaps: cell coordinates, Gaussian targets, their losses and peak extraction."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from detlab_detectors.assignment import split_box_chunks
from detlab_detectors.grid import Grid, keep_local_maxima
from detlab_detectors.losses import bce_loss
from detlab_detectors.tensors import Targets, pick

QUALITY_LOSS_SCALE = 0.3  # gives about the magnitude of the focal loss, so that the loss weights suit both


class HeatmapGrid(NamedTuple):
    """The mapping between input pixels and heatmap cells. A cell is 4 pixels wide, or 511/128 at input size 511."""

    canvas: tuple[int, int]  # height, width in pixels
    shape: tuple[int, int]  # height, width in cells

    def to_cells(self, points: Tensor) -> Tensor:
        return _rescale_points(points, self.canvas, self.shape)

    def to_pixels(self, points: Tensor) -> Tensor:
        return _rescale_points(points, self.shape, self.canvas)

    def get_cell_centers(self, device: torch.device) -> Tensor:
        """Return (h * w, 2): x, y of each cell's center in pixels, row by row."""
        return self.to_pixels(Grid((self.shape,), (1,), device).points())

    def locate_points(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cell (column, row) of `points` (x, y in pixels), and the offset from its top left, in cells."""
        positions = self.to_cells(points)
        x, y = positions.unbind(-1)
        cells = torch.stack([x.clamp(0, self.shape[1] - 1), y.clamp(0, self.shape[0] - 1)], dim=-1).long()
        return cells, positions - cells


def _rescale_points(points: Tensor, source_shape: tuple[int, int], target_shape: tuple[int, int]) -> Tensor:
    return torch.stack(
        [points[..., 0] * (target_shape[1] / source_shape[1]), points[..., 1] * (target_shape[0] / source_shape[0])],
        dim=-1,
    )


def gather_cells(maps: Tensor, cells: Tensor) -> Tensor:
    """Gather `maps` (..., B, D, h, w) at `cells` (B, M, 2: column, row), giving (..., B, M, D)."""
    index = cells[..., 1] * maps.shape[-1] + cells[..., 0]
    return maps.flatten(-2).gather(-1, index[:, None].expand(*maps.shape[:-2], -1)).transpose(-1, -2)


def compute_exact_radius(sizes: Tensor, overlap: Tensor | float) -> Tensor:
    """Return the largest per-axis shift of both corners that keeps IoU >= `overlap`, for `sizes` (..., 2).

    Of inward, outward and parallel shifts, inward lowers the IoU fastest: (w - 2r)(h - 2r) = overlap w h.
    """
    width, height = sizes.unbind(-1)
    return (width + height - ((width - height).square() + 4 * overlap * width * height).sqrt()) / 4


def compute_legacy_radius(sizes: Tensor, overlap: Tensor | float) -> Tensor:
    """Return the radius that most published models were trained with.

    It solves its quadratics incorrectly, so it guarantees no IoU. The smallest of its three roots is always the one for
    an outward shift.
    """
    width, height = sizes.unbind(-1)
    scaled_sum = overlap * (width + height)
    return (scaled_sum.square() + 4 * overlap * (1 - overlap) * width * height).sqrt() - scaled_sum


def render_heatmap(
    cells: Tensor, radii: Tensor, targets: Targets, num_classes: int, grid: HeatmapGrid, sigmas: Tensor | float = 6.0
) -> Tensor:
    """Return (B, C, h, w): a Gaussian at each of `cells` (B, M, 2) in its class's channel, combined by maximum.

    A Gaussian covers a square of side 2r + 1 cells, which is `sigmas` standard deviations. It is the outer product of
    two full-length profiles, so no shape depends on `radii` and the cost does not depend on `num_classes`.
    """
    height, width = grid.shape
    radii = radii[..., None]

    def compute_profile(peak: Tensor, length: int) -> Tensor:
        distances = (torch.arange(length, device=peak.device) - peak[..., None]).abs()
        gaussian = (-0.5 * (distances * sigmas / (2 * radii + 1)).square()).exp()
        return torch.where((distances <= radii) & targets.valid[..., None], gaussian, 0)

    x_profile, y_profile = compute_profile(cells[..., 0], width), compute_profile(cells[..., 1], height)
    heatmap = x_profile.new_zeros(len(cells), num_classes, height * width)
    for start, chunk in split_box_chunks(targets, height * width):
        chunk_slice = slice(start, start + chunk.valid.shape[1])
        gaussians = (y_profile[:, chunk_slice, :, None] * x_profile[:, chunk_slice, None, :]).flatten(2)
        heatmap.scatter_reduce_(1, chunk.labels[..., None].expand_as(gaussians), gaussians, "amax")
    return heatmap.unflatten(2, (height, width))


def heatmap_focal_loss(logits: Tensor, heatmap: Tensor) -> Tensor:
    """Return the penalty-reduced focal loss: positives have `heatmap` = 1, and negatives near them weigh less."""
    positive = heatmap == 1
    signed_logits = torch.where(positive, -logits, logits)
    return (
        torch.where(positive, 1, (1 - heatmap).square().square())
        * signed_logits.sigmoid().square()
        * F.softplus(signed_logits)
    )


def heatmap_quality_loss(logits: Tensor, heatmap: Tensor) -> Tensor:
    """Return the quality focal loss (Li et al., 2020), in which every cell of a Gaussian is a soft positive."""
    return QUALITY_LOSS_SCALE * (logits.sigmoid() - heatmap).square() * bce_loss(logits, heatmap.expand_as(logits))


class Peaks(NamedTuple):
    scores: Tensor  # (B, K), 0 for padding
    labels: Tensor  # (B, K)
    cells: Tensor  # (B, K, 2) column, row
    points: Tensor  # (B, K, 2) x, y in pixels

    def gather(self, index: Tensor) -> Peaks:
        return Peaks(*(pick(tensor, index) for tensor in self))


def compute_heatmap_scores(logits: Tensor, sizes: Tensor, grid: HeatmapGrid, with_edge: bool = False) -> Tensor:
    """Return probabilities (B, C, h, w), with 0 in the cells that start outside `sizes` (B, 2: height, width).

    `with_edge` keeps the cells that start exactly on the right or bottom edge, where a box's corner can lie.
    """
    limits = grid.to_cells(sizes.flip(-1) + (0.5 if with_edge else 0))[:, None, None, None]
    rows, columns = (torch.arange(length, device=logits.device) for length in grid.shape)
    return logits.sigmoid() * ((columns < limits[..., 0]) & (rows[:, None] < limits[..., 1]))


def find_peaks(heatmap: Tensor, offsets: Tensor, num_peaks: int, grid: HeatmapGrid) -> Peaks:
    """Return the top `num_peaks` 3x3 local maxima of `heatmap` (B, C, h, w), over all classes."""
    height, width = grid.shape
    peaks = keep_local_maxima(heatmap).flatten(1)
    scores, index = peaks.topk(min(num_peaks, peaks.shape[1]), dim=1)
    cells = torch.stack([index % width, index // width % height], dim=-1)
    return Peaks(scores, index // (height * width), cells, grid.to_pixels(cells + gather_cells(offsets, cells)))
