from copy import deepcopy

import pytest
import timm
import torch
from torch import nn

from detlab_detectors.networks.norm_folding import FoldingConv, probe_and_fold


class Branching(nn.Module):
    """Only the output of `exclusive` is read by its batch norm alone."""

    def __init__(self):
        super().__init__()
        self.exclusive, self.reused, self.returned = (nn.Conv2d(3, 3, 1, bias=False) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(3))

    def forward(self, images):
        reused = self.reused(self.norms[0](self.exclusive(images)))
        returned = self.returned(self.norms[1](reused) + reused)
        return [returned, self.norms[2](returned)]


def fold_copy(network):
    for norm in (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.data.uniform_(0.5, 1)
    folded = deepcopy(network.eval())
    probe_and_fold(folded, lambda: folded(torch.zeros(1, 3, 32, 32)))
    return deepcopy(folded)  # as for the EMA


def list_folded_layers(network):
    return [name for name, layer in network.named_modules() if isinstance(layer, FoldingConv)]


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("build_network", [Branching, lambda: timm.create_model("test_resnet", features_only=True)])
def test_folding_keeps_outputs_gradients_and_state_dict(build_network, is_training):
    torch.manual_seed(0)
    network, images = build_network().double(), torch.rand(2, 3, 32, 32).double()
    folded = fold_copy(network.float()).double()
    results = []
    for variant in (folded, network.double()):
        outputs = variant.train(is_training)(images)
        loss = sum(output.square().mean() for output in outputs)
        results.append((outputs, torch.autograd.grad(loss, list(variant.parameters())), variant.state_dict()))
    assert list_folded_layers(folded)
    torch.testing.assert_close(*results)


def test_folding_skips_convolutions_with_other_readers():
    assert list_folded_layers(fold_copy(Branching())) == ["exclusive"]


def test_folding_covers_every_batch_norm_of_a_resnet():
    assert len(list_folded_layers(fold_copy(timm.create_model("resnet18", features_only=True)))) == 20
