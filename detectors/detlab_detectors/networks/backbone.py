"""Feature maps at requested strides, from any convolutional timm network or a YOLO backbone."""

from collections.abc import Iterable, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from detlab_detectors.contract import Setup
from detlab_detectors.errors import SettingError
from detlab_detectors.networks.feature_norm import FeatureNorm, sum_moments
from detlab_detectors.networks.norm_folding import count_consumers, probe_and_fold
from detlab_detectors.networks.weights import create_network
from detlab_detectors.networks.yolo_backbones import YOLO_BACKBONES

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PROBE_SIZE = 64


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class PretrainedModule(nn.Module):
    """A wrapper for layers that may have pretrained weights.

    If they do, their batch norm can be frozen, and the optimizer gives them the backbone's learning rate.
    """

    def __init__(self, body: nn.Module, setup: Setup) -> None:
        super().__init__()
        self.body = body
        self.frozen_norm = bool(setup.pretrained) and setup.frozen_norm
        for norm in self._list_frozen_norms():
            norm.requires_grad_(False)
        self.train()

    def forward(self, inputs: Tensor) -> Any:
        return self.body(inputs)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self._list_frozen_norms():
            norm.eval()
        return self

    def _list_frozen_norms(self) -> list[nn.Module]:
        """Return the frozen batch norm layers. Those of frozen stages are included even without `frozen_norm`."""
        norms = [layer for layer in self.body.modules() if isinstance(layer, nn.BatchNorm2d)]
        return [norm for norm in norms if self.frozen_norm or (norm.affine and not norm.weight.requires_grad)]


class Backbone(PretrainedModule):
    """Maps RGB images in [0, 1] to one feature map for each of `strides`, with `channels` channels.

    `yolo_options` are passed to `build_yolo_backbone`, and do not apply to a timm network.
    """

    def __init__(self, setup: Setup, strides: Sequence[int], **yolo_options: int) -> None:
        body, map_strides = _build_feature_network(setup, strides, yolo_options)
        super().__init__(body, setup)
        pretrained_config = getattr(body, "pretrained_cfg", {})
        self.normalize = Normalize(
            pretrained_config.get("mean", IMAGENET_MEAN), pretrained_config.get("std", IMAGENET_STD)
        )
        self.strides = tuple(strides)
        self.output_indices = [
            max(index for index, map_stride in enumerate(map_strides) if map_stride == stride) for stride in strides
        ]

        maps = probe_and_fold(body, self._probe_maps)
        self.channels = [maps[index].shape[1] for index in self.output_indices]
        self.feature_norms = nn.ModuleList(map(FeatureNorm, self.channels if setup.feature_norm else ()))
        frozen_stride = 2 ** (setup.frozen_stages + 1) if setup.pretrained else 0
        frozen = _find_upstream_parameters(
            [level for level, map_stride in zip(maps, map_strides, strict=True) if map_stride <= frozen_stride]
        )
        trainable = _find_upstream_parameters([maps[index] for index in self.output_indices]) - frozen
        for parameter in body.parameters():
            parameter.requires_grad_(parameter in trainable)
        self.train()

    @property
    def head_width(self) -> int:
        """A head width proportional to the backbone's: 256 on ResNet-50, 128 on ResNet-18."""
        return min(256, max(32, self.channels[-1] * 32 // self.strides[-1] // 128 * 32))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self._extract_maps(images)
        if not self.feature_norms:
            return maps
        return [norm(level) for norm, level in zip(self.feature_norms, maps, strict=True)]

    @torch.no_grad()
    def calibrate_norms(self, batches: Iterable[Tensor]) -> None:
        """Set the statistics of `Setup.feature_norm` from `batches` of (B, 3, H, W) images."""
        moments = [[sum_moments(level) for level in self._extract_maps(images)] for images in batches]
        for level, norm in enumerate(self.feature_norms):
            cast(FeatureNorm, norm).set_moments([batch[level] for batch in moments])

    def _extract_maps(self, images: Tensor) -> list[Tensor]:
        maps = self.body(self.normalize(images))
        return [maps[index] for index in self.output_indices]

    def _probe_maps(self) -> list[Tensor]:
        self.eval()
        with torch.enable_grad():
            return self.body(torch.zeros(1, 3, PROBE_SIZE, PROBE_SIZE))


def _build_feature_network(
    setup: Setup, strides: Sequence[int], yolo_options: dict[str, int]
) -> tuple[nn.Module, list[int]]:
    """Return a network that outputs its maps up to the largest of `strides`, and the stride of each map."""
    error_message = (
        f"The backbone '{setup.backbone}' has no feature maps at strides {list(strides)}. Try a ResNet or ConvNeXt."
    )
    is_yolo = setup.backbone in YOLO_BACKBONES
    options: dict[str, Any] = {"max_stride": max(strides), **yolo_options} if is_yolo else {"features_only": True}
    try:
        body: Any = create_network(setup, **options)
    except RuntimeError as error:
        raise SettingError(error_message) from error
    map_strides = body.strides if is_yolo else body.feature_info.reduction()
    if not set(strides) <= set(map_strides) or getattr(body, "output_fmt", "NCHW") != "NCHW":
        raise SettingError(error_message)
    needed_strides = [stride for stride in map_strides if stride <= max(strides)]
    if needed_strides != map_strides:
        body = create_network(
            setup, features_only=True, out_indices=body.feature_info.out_indices[: len(needed_strides)]
        )
    return body, needed_strides


def _find_upstream_parameters(maps: list[Tensor]) -> set[Tensor]:
    """Return the parameters that `maps` depend on, from the autograd graph, since layer names vary by network."""
    return {node.variable for node in count_consumers(maps) if hasattr(node, "variable")}
