"""Muon (Jordan et al., 2024): momentum whose singular values are all brought near 1 before it is applied.

`torch.optim.Muon` does not suit `TrainStep`. It reads the learning rate on the host, which a CUDA graph cannot; it
cannot skip an fp16 overflow on the device; and it computes in bfloat16, which most CPUs emulate.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from detlab_detectors.networks.layers import OutputLayer

MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5
UPDATE_RMS = 0.2  # matches a typical AdamW update, so both use one learning rate (Liu et al., 2025)
MAX_BLOCK_ROWS = 128
MIN_CHANNELS = 8  # excludes stems and depthwise filters, whose rows share no inputs or too few


def find_hidden_weights(network: nn.Module) -> set[Tensor]:
    """Return the matrices and filter banks of `network` that are not in an `OutputLayer`."""
    return {
        parameter
        for module in network.modules()
        for parameter in module.parameters(recurse=False)
        if not isinstance(module, OutputLayer) and parameter.ndim > 1 and min(parameter.shape[:2]) >= MIN_CHANNELS
    }


@contextmanager
def require_float32_matmul() -> Iterator[None]:
    """Turn off TF32 and bfloat16 for float32 matrix products, even if the caller's code has enabled them."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    precisions = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision


@require_float32_matmul()
def orthogonalize(matrices: Tensor) -> Tensor:
    """Return (K, rows, columns) `matrices` with their singular values equalized, at an RMS of about `UPDATE_RMS`.

    The shorter side is split into blocks of at most `MAX_BLOCK_ROWS`, so the cost is linear in the matrix's size.
    """
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalize(matrices.mT).mT
    block_rows = next(count for count in range(MAX_BLOCK_ROWS, 0, -1) if rows % count == 0)
    blocks = matrices.reshape(-1, block_rows, columns)
    gram = blocks @ blocks.mT
    squared_norms = gram.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None].clamp(min=1e-30)
    gram = gram / squared_norms
    # Each Newton-Schulz step multiplies a block by a polynomial of its Gram matrix. Iterating on that small matrix
    # takes two products with the block itself instead of ten. It needs float32.
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    identity = torch.eye(block_rows, device=matrices.device)
    product = identity
    for step in range(NEWTON_SCHULZ_STEPS):
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic).add_(identity, alpha=linear)
        product = polynomial @ product if step else polynomial
        if step + 1 < NEWTON_SCHULZ_STEPS:
            gram = polynomial @ gram @ polynomial
    return ((product * (UPDATE_RMS * columns**0.5 * squared_norms.rsqrt())) @ blocks).view_as(matrices)


def view_as_matrix(tensor: Tensor) -> Tensor:
    """Return a view with a row for each output channel, and its columns in memory order."""
    columns = tensor[0].numel()
    return tensor.as_strided((len(tensor), columns), (columns, 1))


class Muon(torch.optim.Optimizer):
    """Updates the parameter groups whose `muon` is true, and leaves the others to `adamw`.

    A group's `lr` is a tensor, and each gradient has its parameter's strides. Nothing is read on the host.
    """

    _step_supports_amp_scaling = True  # GradScaler then sets `found_inf` instead of reading it

    def __init__(self, groups: Sequence[dict[str, Any]], adamw: torch.optim.Optimizer) -> None:
        super().__init__(groups, {})
        self.adamw, self.state = adamw, adamw.state
        self.stacks: list[tuple[dict[str, Any], list[Tensor], Tensor]] = []  # per shape: group, weights, momenta
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"] if group["muon"] else ():
                by_shape[view_as_matrix(weight).shape].append(weight)
            for shape, weights in by_shape.items():
                momenta = weights[0].new_zeros(len(weights), *shape)
                self.stacks.append((group, weights, momenta))
                for weight, momentum in zip(weights, momenta, strict=True):
                    self.state[weight]["momentum"] = momentum.as_strided(weight.shape, weight.stride())

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Apply the already unscaled gradients. If any gradient overflowed, skip the update."""
        found_inf = self.adamw.found_inf = getattr(self, "found_inf", None)  # type: ignore[attr-defined]
        self.adamw.step()
        is_applied = 1.0 if found_inf is None else (found_inf == 0).float()
        for group, weights, momenta in self.stacks:
            gradients = torch.stack([view_as_matrix(weight.grad) for weight in weights])  # type: ignore[arg-type]
            if found_inf is not None:
                gradients = torch.where(found_inf == 0, gradients, momenta)
            momenta.lerp_(gradients, 1 - MOMENTUM)
            updates = orthogonalize(gradients.lerp_(momenta, MOMENTUM)).contiguous()  # Nesterov momentum
            matrices = [view_as_matrix(weight) for weight in weights]
            torch._foreach_add_(list(updates), matrices, alpha=group["weight_decay"])
            torch._foreach_sub_(matrices, list(updates.mul_(group["lr"] * is_applied)))
