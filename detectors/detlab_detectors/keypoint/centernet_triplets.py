"""CenterNet, "Keypoint Triplets" (Duan et al., 2019): a corner pair is kept only if it encloses a center keypoint."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from detlab_detectors.boxes import centers, compute_areas, compute_margins, scale_boxes
from detlab_detectors.keypoint.base import KEYPOINT_TRAINING, KeypointBranch, KeypointOutputs, build_paper_recipe
from detlab_detectors.keypoint.cornernet import PAPER_GROUPING, CornerNet, CornerNetConfig
from detlab_detectors.keypoint.heatmaps import Peaks
from detlab_detectors.keypoint.pooling import CascadePool, LinePool, PoolingBlock, Side
from detlab_detectors.settings import Choice, Range, SearchSpace, decoding, shape, value
from detlab_detectors.tensors import Detections, Targets


class TripletsConfig(CornerNetConfig):
    cascade_pooling: bool = shape(True, "corner pooling also pools inward from the edges")
    center_pooling: bool = shape(True, "pool the row and column maxima for center keypoints")
    center_sigmas: float = value(5.0, "side of a center's Gaussian in standard deviations; a corner's is 6", gt=0)
    size_boundary: float = decoding(150.0, "maximum sqrt(area) of a small box, in pixels", gt=0)
    small_divisions: int = decoding(3, "a small box's central region is 1/n of its width and height", ge=1)
    large_divisions: int = decoding(5, "a large box's central region is 1/n of its width and height", ge=1)
    peaks: int = 70


class CenterNetTriplets(CornerNet[TripletsConfig]):
    Config = TripletsConfig
    decoding_search: ClassVar[SearchSpace] = {
        **CornerNet.decoding_search,
        "size_boundary": Range(75.0, 200.0),
        "small_divisions": Choice((3, 5, 7)),
    }
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "default": KEYPOINT_TRAINING,
        "paper": {
            **build_paper_recipe("hourglass104", 2.5e-4, 48, 195, 183),
            **PAPER_GROUPING,
            "detector.radius": "legacy",
            "test.flip": True,
        },
    }

    def build_corner_pools(self, first: Side, second: Side) -> list[nn.Module]:
        if not self.config.cascade_pooling:
            return super().build_corner_pools(first, second)
        return [CascadePool(self.trunk.width, self.norm, *sides) for sides in [(first, second), (second, first)]]

    def build_branches(self) -> dict[str, KeypointBranch]:
        width, norm = self.trunk.width, self.norm
        pooling = None
        if self.config.center_pooling:
            pooling = PoolingBlock(width, norm, LinePool(width, norm, dim=-1), LinePool(width, norm, dim=-2))
        return {**super().build_branches(), "center": self.build_branch(pooling, offset=2)}

    def get_keypoints(self, targets: Targets) -> dict[str, Tensor]:
        return {**super().get_keypoints(targets), "center": centers(targets.boxes)}

    def get_gaussian_sigmas(self, kind: str) -> Tensor | float:
        return self.values.center_sigmas if kind == "center" else super().get_gaussian_sigmas(kind)

    def get_central_regions(self, boxes: Tensor) -> Tensor:
        """Return the central regions of `boxes`.

        They are relatively larger for small boxes, to keep recall, and smaller for large boxes, which contain many
        other centers.
        """
        is_small = compute_areas(boxes) <= self.config.size_boundary**2
        divisions = torch.where(is_small, self.config.small_divisions, self.config.large_divisions)
        return scale_boxes(boxes, 1 / divisions[..., None])

    def filter_by_center(self, pairs: Detections, center_peaks: Peaks) -> Detections:
        """Keep the `pairs` whose central region contains one of `center_peaks` of their class.

        The best such peak contributes a third of the score.
        """
        is_inside = compute_margins(center_peaks.points[:, None], self.get_central_regions(pairs.boxes)[:, :, None]) > 0
        is_match = is_inside & (pairs.labels[:, :, None] == center_peaks.labels[:, None])
        center_score = torch.where(is_match, center_peaks.scores[:, None], 0).amax(dim=-1)
        return pairs._replace(
            scores=torch.where((pairs.scores > 0) & (center_score > 0), (2 * pairs.scores + center_score) / 3, 0)
        )

    def group_keypoints(self, outputs: KeypointOutputs, sizes: Tensor) -> Detections:
        return self.filter_by_center(
            super().group_keypoints(outputs, sizes).select_top(self.config.max_candidates),
            self.find_peaks(outputs, sizes, "center"),
        )
