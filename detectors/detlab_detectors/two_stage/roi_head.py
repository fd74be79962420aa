"""The layers that predict a class and box deltas from the pooled features of each RoI."""

from typing import NamedTuple

from torch import Tensor, nn

from detlab_detectors.networks.layers import OutputLinear

MEAN_DAMPING = 0.85


class RoiOutputs(NamedTuple):
    logits: Tensor  # (B, R, C + 1) background last
    deltas: Tensor  # (B, R, C, 4) in units of the stage's `std`


class RoiHead(nn.Module):
    """Predicts classes and box deltas. `hidden` maps each RoI's (size, size, channels) to `width` features."""

    def __init__(self, hidden: nn.Module, width: int, num_classes: int, class_agnostic: bool) -> None:
        super().__init__()
        self.hidden = hidden
        self.classes = OutputLinear(width, num_classes + 1)
        self.boxes = OutputLinear(width, 4 if class_agnostic else num_classes * 4)
        for layer, std in ((self.classes, 0.01), (self.boxes, 0.001)):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor, rois: Tensor) -> RoiOutputs:
        hidden = self.hidden(features).unflatten(0, rois.shape[:2])
        logits, deltas = self.classes(hidden).float(), self.boxes(hidden).float().unflatten(-1, (-1, 4))
        return RoiOutputs(logits, deltas.expand(-1, -1, logits.shape[-1] - 1, -1))


class TwoFcHead(nn.Module):
    """Two fully connected layers. `norm` damps the input's mean over the bins, and adds layer norm to each.

    That mean is similar for all RoIs and reaches a unit through every bin, so under Adam it dominates the differences
    between RoIs. Damping is linear and invertible, so it does not limit what the layers can represent.
    """

    def __init__(self, in_features: int, width: int, norm: bool) -> None:
        super().__init__()
        self.norm = norm
        self.layers = nn.Sequential()
        for layer_inputs in (in_features, width):
            linear = nn.Linear(layer_inputs, width)
            nn.init.kaiming_uniform_(linear.weight, a=1)
            nn.init.zeros_(linear.bias)
            self.layers.extend([linear, nn.LayerNorm(width) if norm else nn.Identity(), nn.ReLU(inplace=True)])

    def forward(self, features: Tensor) -> Tensor:
        if self.norm:
            features = features - MEAN_DAMPING * features.mean(dim=(1, 2), keepdim=True)
        return self.layers(features.flatten(1))
