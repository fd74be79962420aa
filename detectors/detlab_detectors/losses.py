"""Elementwise losses on float32 logits. Detectors mask and sum them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from detlab_detectors.boxes import compute_giou, compute_iou


def prior_logit(probability: float) -> float:
    """Return the logit of `probability`, for use as an output layer's initial bias."""
    return math.log(probability / (1 - probability))


def one_hot(labels: Tensor, num_classes: int) -> Tensor:
    """Return (..., C) bool. A negative label is background, and gives False for every class."""
    return labels[..., None] == torch.arange(num_classes, device=labels.device)


def masked_sum(losses: Tensor, mask: Tensor) -> Tensor:
    """Sum `losses` where `mask` is True. Masked-out elements must be finite too, or the gradient is NaN."""
    return torch.where(mask, losses, 0).sum()


def bce_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")


def background_last_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy of `logits` (..., C + 1). A negative label is background, the last class."""
    classes = torch.where(labels >= 0, labels, logits.shape[-1] - 1)
    return -logits.log_softmax(dim=-1).gather(-1, classes[..., None])[..., 0]


def focal(logits: Tensor, positive: Tensor, alpha: Tensor | float, gamma: Tensor | float) -> Tensor:
    """Return the sigmoid focal loss of `logits` against the boolean targets `positive`, of the same shape."""
    signed_logits = torch.where(positive, logits, -logits)
    log_pt = F.logsigmoid(signed_logits)
    # Compute (1 - p) ** gamma in log space, so that the gradient stays finite where p rounds to 1.
    return -torch.where(positive, alpha, 1 - alpha) * (gamma * (log_pt - signed_logits)).exp() * log_pt


def sum_focal_losses(logits: Tensor, labels: Tensor, alpha: Tensor, gamma: Tensor) -> Tensor:
    """Return (B, N): `focal` of `logits` (B, N, C), summed over the classes. A negative label is background."""
    if torch.compiler.is_compiling():  # which fuses the passes itself
        return focal(logits, one_hot(labels, logits.shape[-1]), alpha, gamma).sum(dim=-1)
    return _SummedFocalLoss.apply(logits, labels, alpha, gamma)


class _SummedFocalLoss(torch.autograd.Function):
    """Treats all entries as negatives, then replaces each location's positive: a third of autograd's passes."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, alpha: Tensor, gamma: Tensor) -> Tensor:
        def compute_negative_loss(logits: Tensor) -> tuple[Tensor, Tensor]:
            """Return the loss and its derivative, without alpha."""
            probabilities = logits.sigmoid()
            modulation = probabilities.pow(gamma)
            losses = F.softplus(logits).mul_(modulation)
            return losses, (losses * gamma).lerp_(modulation, probabilities)

        losses, derivatives = compute_negative_loss(logits)
        index, is_positive = labels.clamp(min=0)[..., None], (labels >= 0)[..., None]
        # A positive's loss is that of a negative with the opposite logit.
        positive_losses, positive_derivatives = compute_negative_loss(-logits.gather(-1, index))
        ratio = alpha / (1 - alpha)
        for values, positive_values in ((losses, positive_losses), (derivatives, -positive_derivatives)):
            values.scatter_(-1, index, torch.where(is_positive, positive_values * ratio, values.gather(-1, index)))
        ctx.save_for_backward(derivatives, alpha)
        return losses.sum(dim=-1) * (1 - alpha)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        derivatives, alpha = ctx.saved_tensors
        return derivatives * (grad_output * (1 - alpha))[..., None], None, None, None


def smooth_l1_loss(residuals: Tensor, beta: float) -> Tensor:
    """Return the smooth L1 loss of `residuals`, which is L1 at `beta` = 0."""
    return F.smooth_l1_loss(residuals, torch.zeros_like(residuals), beta=beta, reduction="none")


def iou_loss(pred_boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """Return -log IoU of `pred_boxes` and `gt_boxes`, both (..., 4)."""
    return -compute_iou(pred_boxes, gt_boxes).clamp(min=1e-6).log()


def giou_loss(pred_boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """Return 1 - GIoU of `pred_boxes` and `gt_boxes`, both (..., 4)."""
    return 1 - compute_giou(pred_boxes, gt_boxes)
