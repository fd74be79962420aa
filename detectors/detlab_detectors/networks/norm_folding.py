"""Folding a batch norm with fixed statistics into the weights of the convolution before it.

That saves a pass over the activations, and another in the backward pass. The `state_dict` does not change.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node


class FoldableNorm(nn.BatchNorm2d):
    """The batch norm after a `FoldingConv`. While `is_folded`, that convolution has already applied it."""

    @property
    def is_folded(self) -> bool:
        return not (self.training or torch.compiler.is_exporting())  # an exporter folds constants itself

    def forward(self, features: Tensor) -> Tensor:
        return features if self.is_folded else super().forward(features)


class FoldingConv(nn.Conv2d):
    norm: FoldableNorm

    def forward(self, features: Tensor) -> Tensor:
        norm = self.norm
        if not norm.is_folded:
            return super().forward(features)
        assert norm.running_mean is not None
        assert norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        bias = norm.bias.addcmul(norm.running_mean, scale, value=-1)
        return self._conv_forward(features, self.weight * scale[:, None, None, None], bias)


def count_consumers(outputs: Sequence[Tensor]) -> Counter[Node]:
    """Return each node of the autograd graph of `outputs`, with the number of operations and outputs that read it."""
    counts: Counter[Node] = Counter()
    pending = [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None:
            counts[node] += 1
            if counts[node] == 1:
                pending.extend(parent for parent, _ in node.next_functions)
    return counts


def probe_and_fold(network: nn.Module, run_network: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Return `run_network()`, and pair each batch norm of `network` with the convolution whose output only it reads.

    The pairs come from the autograd graph, since layer names and their order vary by network.
    """
    calls: list[tuple[nn.Module, Node | None]] = []
    with ExitStack() as hooks:
        for layer in network.modules():
            if type(layer) is nn.Conv2d and layer.bias is None:
                hook = layer.register_forward_hook(lambda conv, _, output: calls.append((conv, output.grad_fn)))
                hooks.enter_context(hook)
            elif type(layer) is nn.BatchNorm2d and layer.affine and layer.track_running_stats:
                hook = layer.register_forward_pre_hook(lambda norm, inputs: calls.append((norm, inputs[0].grad_fn)))
                hooks.enter_context(hook)
        outputs = run_network()
    num_consumers, num_calls = count_consumers(outputs), Counter(layer for layer, _ in calls)
    exclusive = [(layer, node) for layer, node in calls if node and num_consumers[node] == num_calls[layer] == 1]
    convs = {node: layer for layer, node in exclusive if isinstance(layer, nn.Conv2d)}
    for norm, node in exclusive:
        if isinstance(norm, nn.BatchNorm2d) and node in convs:
            convs[node].__class__, norm.__class__ = FoldingConv, FoldableNorm
            vars(convs[node])["norm"] = norm  # not as a submodule, which would repeat it in the `state_dict`
    return outputs
