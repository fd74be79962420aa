"""One optimizer step: backward passes into a flat buffer, one all-reduce of that buffer, then the update."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from detlab.config.schema import Execution, TrainConfig
from detlab.distributed import DistributedContext
from detlab.models.checkpoint import select_by_prefix
from detlab.models.hardware import enter_autocast, resolve_precision, select_common_precision
from detlab.training.execution import StepExecutor
from detlab.training.optimizer import Optimizer
from detlab_detectors.contract import AnyDetector
from detlab_pipelines.batching.train_batcher import TrainBatch

MAX_LOSS_TERMS = 32
NORMALIZER_UPDATE_RATE = 0.1  # weight of the newest batch in the running mean
ALIGNMENT = 64  # elements; compiled kernels require aligned inputs

LossFunction = Callable[[AnyDetector, TrainBatch, Tensor], tuple[Tensor, Tensor]]


def compute_loss(detector: AnyDetector, batch: TrainBatch, normalizers: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss of `batch` under `normalizers`, and each term's total and divisor as a (2, terms) tensor."""
    terms = detector.losses(detector(batch.images), batch.targets, batch.noise)
    weighted_totals = [detector.get_loss_weight(name) * term.total for name, term in terms.items()]
    term_sums = torch.stack(
        [torch.stack([term.total.detach(), term.divisor.detach().float()]) for term in terms.values()]
    )
    return (torch.stack(weighted_totals) / normalizers[: len(terms)].clamp(min=1)).sum(), term_sums.T


class TrainStep:
    """Runs one optimizer step with gradient accumulation, mixed precision and an EMA of the weights.

    Each loss term is normalized by a running mean of its divisor over global batches. That mean is known before the
    backward pass, so the loss does not depend on how a batch is split among workers and microbatches.
    """

    def __init__(
        self,
        detector: AnyDetector,
        config: TrainConfig,
        dist_context: DistributedContext,
        execution: Execution = "eager",
    ) -> None:
        self.config, self.dist_context, device = config, dist_context, dist_context.device
        self.detector = detector.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.ema_model = deepcopy(detector) if config.ema else detector
        self.ema_sources = _flatten_trainable_state(detector)
        self.ema_targets = _flatten_trainable_state(self.ema_model) if config.ema else []
        self.ema_rate = torch.ones((), device=device)
        self.optimizer = Optimizer(detector, config, device)
        # Gradients are summed over ranks while scaled, so either all ranks use loss scaling or none does.
        self.precision = select_common_precision(dist_context.all_gather(resolve_precision(config.precision, device)))
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.precision == "fp16")

        self.parameters = list(self.optimizer.parameters.values())
        self.reduce_buffer, self.gradients = _allocate_flat_buffer(self.parameters, extra_size=2 * MAX_LOSS_TERMS)
        self.flat_gradient = self.reduce_buffer[: -2 * MAX_LOSS_TERMS]
        self.term_sums = self.reduce_buffer[-2 * MAX_LOSS_TERMS :].view(2, -1)  # each term's total and divisor
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient
        self.term_names: list[str] = []
        self.loss_normalizers = torch.zeros(MAX_LOSS_TERMS, device=device)
        self.report = torch.zeros(2 * MAX_LOSS_TERMS + 1, device=device)

        accumulators, buffers = [self.flat_gradient, *self.term_sums], detector.buffers()
        can_split_batch = not any(isinstance(layer, nn.BatchNorm2d) and layer.training for layer in detector.modules())
        self.executor = StepExecutor(
            execution, compute_loss, self._backward, self._update, accumulators, buffers, can_split_batch
        )

    def __call__(self, batch: TrainBatch, lr: float, ema_rate: float) -> Tensor:
        """Train on `batch`. Return the terms' totals, their divisors and the gradient norm, without a host sync."""
        microbatches = batch.split(self.config.accumulate)
        # On a GPU, reading the box counts would synchronize with the host.
        if batch.images.is_cpu and self.executor.execution == "eager" and self.executor.can_split_batch:
            microbatches = [part for microbatch in microbatches for part in microbatch.separate_dense_images()]
        if not self.term_names:
            self._initialize_loss_normalizers(microbatches)
        self.optimizer.set_lr(lr)
        self.ema_rate.fill_(ema_rate)
        for microbatch in microbatches:
            self.executor.backward(microbatch)
        self.dist_context.all_reduce(self.reduce_buffer)
        self.executor.update()
        return self.report.clone()

    def _backward(self, loss_fn: LossFunction, batch: TrainBatch) -> None:
        with enter_autocast(self.dist_context.device, self.precision, compiled=loss_fn is not compute_loss):
            loss, term_sums = loss_fn(self.detector, batch, self.loss_normalizers)
        gradients = torch.autograd.grad(self.scaler.scale(loss), self.parameters, materialize_grads=True)
        torch._foreach_add_(self.gradients, gradients)
        self.term_sums[:, : term_sums.shape[1]] += term_sums

    @torch.no_grad()
    def _update(self) -> None:
        self.scaler.unscale_(self.optimizer.inner)
        norm = self.flat_gradient.dot(self.flat_gradient).sqrt()
        if self.config.clip_norm:
            self.flat_gradient *= (self.config.clip_norm / norm).clamp(max=1)
        self.scaler.step(self.optimizer.inner)
        self.scaler.update()
        self.detector.images_seen += self.config.batch_size
        if self.ema_targets:
            self.ema_targets[0].lerp_(self.ema_sources[0], self.ema_rate)
            differences = torch._foreach_sub(self.ema_sources[1:], self.ema_targets[1:])
            torch._foreach_add_(self.ema_targets[1:], torch._foreach_mul(differences, self.ema_rate))
        self.loss_normalizers.lerp_(self.term_sums[1], NORMALIZER_UPDATE_RATE)
        self.report.copy_(torch.cat([self.term_sums.flatten(), norm[None]]))
        self.reduce_buffer.zero_()

    @torch.no_grad()
    def _initialize_loss_normalizers(self, microbatches: Sequence[TrainBatch]) -> None:
        """Initialize the running means in `loss_normalizers` with the divisors of the first batch."""
        for batch in microbatches:
            with enter_autocast(self.dist_context.device, self.precision):
                terms = self.detector.losses(self.detector(batch.images), batch.targets, batch.noise)
            self.loss_normalizers[: len(terms)] += torch.stack([term.divisor.float() for term in terms.values()])
        self.term_names = list(terms)
        self.dist_context.all_reduce(self.loss_normalizers)

    def sync_weights(self) -> None:
        """Broadcast parameters and BatchNorm buffers from rank 0. After the first call only the buffers can differ."""
        self.dist_context.broadcast_tensors(self.ema_sources + self.ema_targets)

    def state_dict(self) -> dict[str, Tensor]:
        """Return all state that the next step depends on, except `ema_model` and `term_names`."""
        groups = {
            "optimizer": self.optimizer.state_dict(),
            "scaler": {key: torch.tensor(value) for key, value in self.scaler.state_dict().items()},
            "detector": self.detector.state_dict() if self.config.ema else {},
        }
        prefixed_state = {
            f"{group}/{name}": value for group, tensors in groups.items() for name, value in tensors.items()
        }
        return prefixed_state | {"divisors": self.loss_normalizers}

    def restore(self, ema_weights: Mapping[str, Tensor], state: Mapping[str, Tensor], term_names: list[str]) -> None:
        self.ema_model.load_state_dict(ema_weights)
        self.detector.load_state_dict(select_by_prefix(state, "detector/") or ema_weights)
        self.optimizer.restore(select_by_prefix(state, "optimizer/"))
        if scaler := select_by_prefix(state, "scaler/"):
            self.scaler.load_state_dict({key: value.item() for key, value in scaler.items()})
        self.loss_normalizers.copy_(state["divisors"])
        self.term_names = term_names


def _flatten_trainable_state(detector: AnyDetector) -> list[Tensor]:
    """Move the trainable parameters into one flat buffer. Return it, followed by the running statistics."""
    state_keys = detector.state_dict().keys()
    statistics = [
        buffer
        for prefix, module in detector.named_modules()
        for name, buffer in module.named_buffers(prefix, recurse=False)
        if module.training and name in state_keys and buffer.is_floating_point()
    ]
    return [
        _flatten_in_place([parameter for parameter in detector.parameters() if parameter.requires_grad]),
        *statistics,
    ]


def _allocate_flat_buffer(tensors: Sequence[Tensor], extra_size: int = 0) -> tuple[Tensor, list[Tensor]]:
    """Return a zeroed buffer with `extra_size` trailing elements, and views of it shaped and strided like `tensors`."""
    offsets = [0]
    for tensor in tensors:
        offsets.append(offsets[-1] + math.ceil(tensor.numel() / ALIGNMENT) * ALIGNMENT)
    buffer = torch.zeros(offsets[-1] + extra_size, device=tensors[0].device)
    return buffer, [
        buffer.as_strided(tensor.shape, tensor.stride(), offset)
        for tensor, offset in zip(tensors, offsets, strict=False)
    ]


def _flatten_in_place(tensors: Sequence[Tensor]) -> Tensor:
    """Move `tensors` into one buffer in place, and return the buffer."""
    buffer, views = _allocate_flat_buffer(tensors)
    for tensor, view in zip(tensors, views, strict=True):
        tensor.data = view.copy_(tensor.data)
    return buffer
