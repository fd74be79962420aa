import numpy as np
from PIL import Image, ImageDraw

from detlab_pipelines.formats.extremes import compute_mask_extremes, compute_polygon_extremes


def compute_reference_extremes(rings):
    """Compute the extreme points from their definition, vertex by vertex."""
    rings = [np.reshape(ring, (-1, 2)) for ring in rings]
    vertices = np.vstack(rings)
    points = []
    for axis, sign in ((1, 1), (0, 1), (1, -1), (0, -1)):
        low = (sign * vertices[:, axis]).min()
        ring = next(ring for ring in rings if (sign * ring[:, axis]).min() == low)
        extreme_index = (sign * ring[:, axis]).argmin()
        run = []
        for step in (1, -1):
            for vertex in ring[(extreme_index + step * np.arange(len(ring))) % len(ring)]:
                if sign * vertex[axis] > low + 0.02 * np.ptp(vertices[:, axis]):
                    break
                run.append(vertex[1 - axis])
        midpoint = (min(run) + max(run)) / 2
        points.append((midpoint, sign * low) if axis else (sign * low, midpoint))
    return points


def test_polygon_extremes_rectangle_gives_midpoints_and_diamond_vertices():
    rectangle, diamond = [2, 4, 12, 4, 12, 10, 2, 10], [5, 0, 10, 6, 4, 12, 0, 7]
    assert compute_polygon_extremes([[rectangle], [diamond]]).tolist() == [
        [[7, 4], [2, 7], [7, 10], [12, 7]],
        [[5, 0], [0, 7], [4, 12], [10, 6]],
    ]


def test_polygon_extremes_random_polygons_match_reference():
    rng = np.random.default_rng(0)
    # Clipping creates flat sides, several of them at the same coordinate.
    objects = [
        [
            (rng.normal(50, 60, 2 * num_vertices).clip(0, 100) + rng.integers(0, 4, 2 * num_vertices)).tolist()
            for num_vertices in rng.integers(1, 12, num_rings)
        ]
        for num_rings in rng.integers(1, 4, 200)
    ]
    np.testing.assert_allclose(
        compute_polygon_extremes(objects), [compute_reference_extremes(rings) for rings in objects]
    )


def test_mask_extremes_two_flat_sides_uses_first():
    mask = Image.new("1", (100, 100), 1)
    ImageDraw.Draw(mask).rectangle((20, 0, 79, 50), fill=0)  # a U
    assert compute_mask_extremes(np.array(mask)).tolist() == [[10, 0], [0, 50], [50, 100], [100, 50]]
