"""Synthetic outputs and reference loops for the keypoint detectors."""

import torch

from detlab_detectors.keypoint.base import KeypointOutputs
from detlab_detectors.keypoint.heatmaps import HeatmapGrid

TINY_HOURGLASS = {"backbone": "hourglass104", "width": 16, "canvas": (128, 128)}


def make_keypoint_outputs(canvas, **kinds):
    """Return one stack of outputs from (B, channels, h, w) maps by keypoint kind and head."""
    maps = {kind: {head: head_maps[None] for head, head_maps in heads.items()} for kind, heads in kinds.items()}
    return KeypointOutputs(maps, HeatmapGrid(canvas, tuple(next(iter(kinds.values()))["heat"].shape[2:])))


def scatter_to_maps(values, cells, valid, grid):
    """Return (B, D, h, w) maps with `values` (B, M, D) at `cells`, and 0 elsewhere."""
    maps = torch.zeros(len(cells), values.shape[-1], *grid.shape)
    for image, gt_index in valid.nonzero().tolist():
        column, row = cells[image, gt_index]
        maps[image, :, row, column] = values[image, gt_index]
    return maps


def make_ideal_outputs(detector, outputs, targets):
    grid, kinds = outputs.grid, {}
    for kind, point_targets in detector.assign_targets(grid, targets).items():
        values = {
            "offset": point_targets.offsets,
            "size": grid.to_cells(targets.boxes[..., 2:] - targets.boxes[..., :2]),
            "embedding": 2.0 * targets.valid.cumsum(dim=1)[..., None],
        }
        kinds[kind] = {
            head: point_targets.heatmap.logit(1e-6)
            if head == "heat"
            else scatter_to_maps(values[head], point_targets.cells, targets.valid, grid)
            for head in outputs.maps[kind]
        }
    return make_keypoint_outputs(grid.canvas, **kinds)


def get_detector_settings(recipe):
    return {key.removeprefix("detector."): setting for key, setting in recipe.items() if key.startswith("detector.")}


def make_varied_outputs(detector, outputs):
    """Return `outputs` with many distinct peaks, whose scores are on both sides of the default thresholds."""
    rng = torch.Generator().manual_seed(3)

    def randomize_head(head, maps):
        noise = torch.randn(maps.shape, generator=rng)
        return {"heat": 1.2 * noise - 4.5, "embedding": 0.4 * noise}.get(head, maps)

    maps = {
        kind: {head: randomize_head(head, head_maps) for head, head_maps in heads.items()}
        for kind, heads in outputs.maps.items()
    }
    if "center" in maps:
        maps["center"]["heat"] += 2
    return outputs._replace(maps=maps)


def find_reference_peaks(heatmap, offsets, num_peaks):
    """Return the score, class, column, row, x and y of one image's top `num_peaks` peaks, at stride 4."""
    maxima = (heatmap == torch.nn.functional.max_pool2d(heatmap, 3, stride=1, padding=1)).nonzero().tolist()
    peaks = [
        (heatmap[label, y, x].item(), label, x, y, 4 * (x + offsets[0, y, x].item()), 4 * (y + offsets[1, y, x].item()))
        for label, y, x in maxima
    ]
    return sorted(peaks, reverse=True)[:num_peaks]


def assert_same_boxes(detections, image, expected):
    """Assert that the detections of `image` equal `expected`, rows of score, class and box, in any order."""
    boxes, scores, labels = (tensor[image] for tensor in detections)
    actual = torch.cat([scores[:, None], labels[:, None], boxes], dim=1)[scores > 0]
    assert len(actual) == len(expected) > 0
    matches = (actual[:, None] - torch.tensor(expected)).abs().amax(dim=-1) < 1e-4
    assert matches.any(dim=0).all()
    assert matches.any(dim=1).all()
