"""The top, left, bottom and right extreme points of an object's contour, as defined by ExtremeNet."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

Polygon = Sequence[float]  # x, y, x, y, ...

_BAND_FRACTION = 0.02  # points within this fraction of the object's extent belong to one flat side
_SIDES = ((1, 1), (0, 1), (1, -1), (0, -1))  # each side's axis, and +1 for the minimum or -1 for the maximum


def compute_polygon_extremes(objects: Sequence[Sequence[Polygon]]) -> np.ndarray:
    """Return (G, 4, 2) extreme points for G objects of one or more polygons each. A flat side yields its midpoint."""
    rings = list(chain.from_iterable(objects))
    if not rings:
        return np.empty((0, 4, 2))
    lengths = np.array([len(ring) // 2 for ring in rings])
    points = np.fromiter(chain.from_iterable(rings), float, 2 * lengths.sum()).reshape(-1, 2).T.copy()
    last = np.cumsum(lengths) - 1
    first = last - lengths + 1
    starts = first[np.cumsum([0, *map(len, objects)])[:-1]]
    sizes = np.diff(starts, append=points.shape[1])

    extremes = np.empty((len(objects), 4, 2))
    for side, (axis, sign) in enumerate(_SIDES):
        depth, position = sign * points[axis], points[1 - axis]
        low, high = np.minimum.reduceat(depth, starts), np.maximum.reduceat(depth, starts)
        in_band = depth <= np.repeat(low + _BAND_FRACTION * (high - low), sizes)
        # Number the runs of consecutive vertices in the band. A ring's last run may wrap around into its first.
        breaks = ~in_band
        breaks[first] = True
        run = np.cumsum(breaks)
        merged_runs = np.arange(run[-1] + 1)
        wraps = in_band[first] & in_band[last]
        merged_runs[run[last[wraps]]] = run[first[wraps]]
        run = merged_runs[run]
        extreme_vertices = np.flatnonzero(depth == np.repeat(low, sizes))
        members = np.flatnonzero(
            in_band & (run == np.repeat(run[extreme_vertices[np.searchsorted(extreme_vertices, starts)]], sizes))
        )
        groups, member_positions = np.searchsorted(members, starts), position[members]
        extremes[:, side, axis] = sign * low
        extremes[:, side, 1 - axis] = (
            np.minimum.reduceat(member_positions, groups) + np.maximum.reduceat(member_positions, groups)
        ) / 2
    return extremes


def compute_mask_extremes(mask: np.ndarray) -> np.ndarray:
    """Return the (4, 2) extreme points of `mask`, which is cropped to its object. They lie on outer pixel edges."""
    extremes = np.empty((4, 2))
    for side, (axis, sign) in enumerate(_SIDES):
        rows = (mask if axis == 1 else mask.T)[::sign]
        gaps = np.flatnonzero(~np.r_[False, rows[: int(_BAND_FRACTION * len(rows)) + 1].any(axis=0), False])
        gap_index = np.searchsorted(gaps, rows[0].argmax() + 1)
        extremes[side, axis] = 0 if sign == 1 else len(rows)
        extremes[side, 1 - axis] = (gaps[gap_index - 1] + gaps[gap_index] - 1) / 2
    return extremes
