"""The detector interface that training, the data pipeline and inference depend on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from detlab_detectors.decoding.suppression import suppress_duplicates
from detlab_detectors.settings import DetectorConfig, SearchSpace, Values
from detlab_detectors.tensors import Detections, Noise, Positives, Targets, Term

DetectorFamily = Literal["two-stage", "anchor-based", "dense", "keypoint"]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The settings that come from the dataset and the backbone, not from a detector's config."""

    num_classes: int
    canvas: tuple[int, int] = (512, 512)  # height, width of a typical input
    backbone: str = "resnet50"
    pretrained: bool | str = True  # a string is the path of a weights file
    frozen_stages: int = 1  # the stem and this many stages; -1 freezes none. Only pretrained layers are frozen.
    frozen_norm: bool = True
    feature_norm: bool = False  # normalize the backbone's outputs with statistics from `Backbone.calibrate_norms`


@dataclass(frozen=True, kw_only=True)
class Patch:
    """A crop policy: train on square patches, scaled so that one object has sqrt(area) = `object_size`."""

    side: int
    object_size: float
    random_share: float = 0.5  # fraction of patches cropped at a random position, at any of the dataset's scales


@dataclass(frozen=True, kw_only=True)
class InputNeeds:
    """A detector's preprocessing requirements. Inputs are always RGB in [0, 1]; the backbone normalizes them."""

    resize: Literal["letterbox", "warp"] = "letterbox"
    multiple: int = 32
    fixed_size: bool = False  # the network takes `Setup.canvas` and no other size
    patch: Patch | None = None
    test_scales: tuple[float, ...] = (1.0,)
    extreme_points: bool = False  # training reads `Targets.extremes`


class Detector[ConfigT: DetectorConfig, OutputsT](nn.Module, ABC):
    """A network with its target assignment, losses and decoding.

    `forward` and `losses` use static shapes and never synchronize with the host, so a step can be compiled and replayed
    as a CUDA graph. They read `value` settings from `self.values`, and all others from `self.config`.
    """

    Config: ClassVar[type[DetectorConfig]] = DetectorConfig
    family: ClassVar[DetectorFamily] = "dense"
    memory_follows_pixels: ClassVar[bool] = True  # False if inference has a large cost per image of any size
    search: ClassVar[SearchSpace] = {}  # over `value` settings, for training
    decoding_search: ClassVar[SearchSpace] = {}  # over `decoding` settings, for a trained run
    recipes: ClassVar[dict[str, dict[str, Any]]] = {}  # training settings by dotted key: "default", "paper", ...
    images_seen: Tensor  # updated by the training loop, for losses that depend on progress

    def __init__(self, config: ConfigT, setup: Setup) -> None:
        super().__init__()
        self.config = config
        self.setup = setup
        self.values = Values(config)
        self.resolved_settings: dict[str, Any] = {}
        self.register_buffer("images_seen", torch.zeros(()))

    @classmethod
    def needs(cls, config: ConfigT, backbone: str) -> InputNeeds:
        """Return the preprocessing requirements. Called before `fit` to choose the canvas, and again after it."""
        return InputNeeds()

    @classmethod
    def fit(cls, config: ConfigT, setup: Setup, box_sizes: Tensor) -> ConfigT:
        """Return `config` with its None settings derived from `setup` and `box_sizes`.

        `box_sizes` (G, 2) are the ground-truth widths and heights in input pixels, and G may be 0. A fitted `config` is
        returned unchanged.
        """
        return config

    @abstractmethod
    def forward(self, images: Tensor) -> OutputsT:
        """Run the network on `images` (B, 3, H, W)."""

    @abstractmethod
    def losses(self, outputs: OutputsT, targets: Targets, noise: Noise) -> dict[str, Term]:
        """Return the unweighted loss terms by name."""

    @abstractmethod
    def candidates(self, outputs: OutputsT, sizes: Tensor) -> Detections:
        """Return scored boxes before NMS. Each image fills `sizes` (B, 2: height, width) from the top left."""

    def positives(self, outputs: OutputsT, targets: Targets) -> Positives:
        """Return the target assignment of `losses`, before sampling. Only `detlab inspect` needs it."""
        raise NotImplementedError

    def suppress_duplicates(self, candidates: Detections, is_multi_view: bool = False) -> Detections:
        """Apply the configured NMS to `candidates`. `is_multi_view` means that they come from several TTA views."""
        method = self.config.suppression
        if is_multi_view and method == "none":  # every TTA view detects the same object
            method = "soft"
        return suppress_duplicates(candidates, method, self.config.nms_iou, self.config.detection_limit)

    def decode(self, outputs: OutputsT, sizes: Tensor) -> Detections:
        """Return the final detections, sorted by descending score."""
        return self.suppress_duplicates(self.candidates(outputs, sizes))

    def get_resolved_settings(self) -> dict[str, Any]:
        """Return the values in use of the settings that `fit` leaves None because they follow the backbone."""
        return {name: used for name, used in self.resolved_settings.items() if getattr(self.config, name) is None}

    def get_loss_weight(self, term: str) -> Tensor | float:
        return getattr(self.values, f"{term}_weight", 1.0)

    def total_loss(self, terms: dict[str, Term]) -> Tensor:
        """Return the weighted sum of `terms`, normalized within this batch, for use outside the platform."""
        weighted = [self.get_loss_weight(name) * term.mean() for name, term in terms.items()]
        return sum(weighted[1:], weighted[0])


AnyDetector = Detector[Any, Any]
