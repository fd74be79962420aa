"""The optimizer, with learning rates on the device, and the learning-rate and EMA schedules."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from detlab.config.schema import TrainConfig
from detlab.models.checkpoint import select_by_prefix
from detlab.training.muon import Muon, find_hidden_weights
from detlab_detectors.networks.backbone import PretrainedModule

FINAL_LR_FRACTION = 0.01
EMA_WINDOW_FRACTION, MAX_EMA_WINDOW_STEPS = 0.05, 5000


class Optimizer:
    """Wraps the configured torch optimizer, with state keyed by parameter name and learning rates as tensors."""

    def __init__(self, detector: nn.Module, config: TrainConfig, device: torch.device) -> None:
        self.parameters = {
            name: parameter for name, parameter in detector.named_parameters() if parameter.requires_grad
        }
        pretrained_modules = [
            module for module in detector.modules() if isinstance(module, PretrainedModule) and config.pretrained
        ]
        pretrained = {parameter for module in pretrained_modules for parameter in module.parameters()}
        hidden_weights = find_hidden_weights(detector) if config.optimizer == "muon" else set()
        if not config.muon_backbone:
            hidden_weights -= pretrained
        parameters_by_group = defaultdict(list)
        for parameter in self.parameters.values():
            factor = config.backbone_lr_factor if parameter in pretrained else 1.0
            parameters_by_group[
                factor, config.weight_decay if parameter.ndim > 1 else 0.0, parameter in hidden_weights
            ].append(parameter)
        groups = [
            {"params": parameters, "factor": factor, "weight_decay": decay, "muon": muon}
            | {"lr": torch.zeros((), device=device)}
            for (factor, decay, muon), parameters in parameters_by_group.items()
        ]
        self.inner: torch.optim.Optimizer
        if config.optimizer == "sgd":
            self.inner = torch.optim.SGD(groups, momentum=config.momentum, fused=True)
        else:
            adamw_groups, on_gpu = [group for group in groups if not group["muon"]], device.type == "cuda"
            adamw = torch.optim.AdamW(adamw_groups, betas=(config.momentum, 0.999), fused=True, capturable=on_gpu)
            self.inner = Muon(groups, adamw) if hidden_weights else adamw

    def set_lr(self, lr: float) -> None:
        for group in self.inner.param_groups:
            group["lr"].fill_(lr * group["factor"])

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value
            for name, parameter in self.parameters.items()
            for key, value in self.inner.state.get(parameter, {}).items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            for key, value in select_by_prefix(state, f"{name}/").items():
                # Fused kernels ignore strides, so moments need the channels-last layout of their parameter.
                empty_state = torch.empty((), device=parameter.device) if key == "step" else torch.empty_like(parameter)
                self.inner.state[parameter].setdefault(key, empty_state).copy_(value)


@dataclass(frozen=True)
class Schedule:
    config: TrainConfig
    num_steps: int

    @property
    def warmup_steps(self) -> int:
        return min(500, self.num_steps // 10) if self.config.warmup_steps is None else self.config.warmup_steps

    def get_lr(self, step: int) -> float:
        progress = step / self.num_steps
        if self.config.schedule == "steps":
            decay = 0.1 ** sum(progress >= milestone for milestone in self.config.decay_at)
        else:
            decay = FINAL_LR_FRACTION + (1 - FINAL_LR_FRACTION) * (1 + math.cos(math.pi * progress)) / 2
        return self.config.peak_lr * min(1, (step + 1) / max(1, self.warmup_steps)) * decay

    def get_ema_rate(self, step: int) -> float:
        """Return 1 - decay of the EMA. Its window is a tenth of the completed steps, up to a limit."""
        return 1 / max(1, min(step / 10, EMA_WINDOW_FRACTION * self.num_steps, MAX_EMA_WINDOW_STEPS))
