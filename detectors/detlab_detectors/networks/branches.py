"""Containers that merge the outputs of several layers."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Concat(nn.Module):
    """Concatenates the channels of `branches`, which all read the input."""

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([branch(features) for branch in self.branches], dim=1)


class Sum(nn.Module):
    """Adds the outputs of `branches`, which all read the input."""

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, features: Tensor) -> Tensor:
        outputs = [branch(features) for branch in self.branches]
        return sum(outputs[1:], outputs[0])


class Chain(nn.Module):
    """Applies `layers` in sequence, and concatenates the input with the output of each."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, features: Tensor) -> Tensor:
        maps = [features]
        for layer in self.layers:
            maps.append(layer(maps[-1]))
        return torch.cat(maps, dim=1)
