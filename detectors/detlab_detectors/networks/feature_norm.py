"""Normalization of a backbone's output by fixed statistics."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Fraction of the mean variance added to each channel's: one that is zero in the sample may be active elsewhere.
VARIANCE_FLOOR = 0.1


class FeatureNorm(nn.Module):
    """Normalizes each channel to zero mean and about unit variance. It is the identity until `set_moments`.

    A backbone's outputs follow a ReLU, so their means are large. The first updates of the new layers would otherwise
    move all weights of a filter in the same direction, which hides the differences between cells.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("variance", torch.ones(channels))

    def forward(self, features: Tensor) -> Tensor:
        return F.batch_norm(features, self.mean, self.variance)

    def set_moments(self, moments: Sequence[Tensor]) -> None:
        """Set the mean and variance from `moments`, the `sum_moments` of one or more batches."""
        count, total, squares = torch.stack(list(moments)).sum(dim=0)
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        self.mean.copy_(mean)
        self.variance.copy_(variance + VARIANCE_FLOOR * variance.mean())


def sum_moments(features: Tensor) -> Tensor:
    """Return (3, C) for `features` (B, C, h, w): each channel's count, sum and sum of squares."""
    values = features.double().transpose(0, 1).flatten(1)
    return torch.stack([values.new_full(values.shape[:1], values.shape[1]), values.sum(1), values.square().sum(1)])
