"""Group normalization that is fast on channels-last feature maps."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def is_compiling_kernels() -> bool:
    return torch.compiler.is_compiling() and not torch.compiler.is_exporting()


class GroupNorm(nn.GroupNorm):
    def forward(self, features: Tensor) -> Tensor:
        if is_compiling_kernels():
            return self.normalize_by_moments(features)
        if features.is_cpu and self.training:
            return _FastCpuGroupNorm.apply(features, self.weight, self.bias, self.num_groups, self.eps)
        if not features.is_cuda:
            return super().forward(features)
        with torch.autocast("cuda", enabled=False):  # autocast would copy the map to float32 and back
            weight, bias = self.weight.to(features.dtype), self.bias.to(features.dtype)
            return F.group_norm(features, self.num_groups, weight, bias, self.eps)

    def normalize_by_moments(self, features: Tensor, offset: Tensor | float = 0.0) -> Tensor:
        """Normalize `features` plus a per-channel `offset`, in a form that the compiler fuses well.

        The map is read once in memory order for the per-channel moments, and once more to scale and shift it. Grouping
        and `offset` involve only (B, C) values, in the backward pass too.
        """
        float_features = features.float()
        means, mean_squares = float_features.mean(dim=(2, 3)), float_features.square().mean(dim=(2, 3))
        mean_deviations = means + offset - _compute_group_means(means + offset, self.num_groups)
        variances = _compute_group_means(
            (mean_squares - means.square()).relu() + mean_deviations.square(), self.num_groups
        )
        scale = self.weight * (variances + self.eps).rsqrt()
        shift = self.bias + (mean_deviations - means) * scale
        return (float_features * scale[..., None, None] + shift[..., None, None]).to(features.dtype)


class _FastCpuGroupNorm(torch.autograd.Function):
    """Group norm with a faster CPU backward pass. PyTorch's vectorizes over a group's channels, which are too few."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float) -> Tensor:
        features = features.contiguous(memory_format=torch.channels_last)
        batch_size, channels, height, width = features.shape
        outputs, *moments = torch.native_group_norm(
            features, weight, bias, batch_size, channels, height * width, num_groups, eps
        )
        ctx.num_groups = num_groups
        ctx.save_for_backward(
            features, weight, *(moment.repeat_interleave(channels // num_groups, 1) for moment in moments)
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        features, weight, means, inverse_std = ctx.saved_tensors
        grad_bias = grad_output.sum(dim=(2, 3), dtype=weight.dtype)
        grad_weight = ((grad_output * features).sum(dim=(2, 3), dtype=weight.dtype) - means * grad_bias) * inverse_std

        def backpropagate_moment(grad_parameter: Tensor) -> Tensor:
            return -_compute_group_means(weight * grad_parameter, ctx.num_groups) * inverse_std / features[0, 0].numel()

        slope = backpropagate_moment(grad_weight) * inverse_std
        factors = weight * inverse_std, slope, backpropagate_moment(grad_bias) - slope * means
        scale, slope, shift = (factor[..., None, None].to(features.dtype) for factor in factors)
        grad_features = torch.addcmul(shift, features, slope).addcmul_(grad_output, scale)
        return grad_features, grad_weight.sum(dim=0), grad_bias.sum(dim=0), None, None


def _compute_group_means(channel_values: Tensor, num_groups: int) -> Tensor:
    grouped = channel_values.unflatten(1, (num_groups, -1))
    return grouped.mean(dim=2, keepdim=True).expand_as(grouped).flatten(1)
