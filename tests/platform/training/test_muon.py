from copy import deepcopy

import pytest
import torch

from detlab.models.checkpoint import copy_to_cpu
from detlab.models.cuda_graphs import HostSyncGuard
from detlab.training import muon
from detlab.training.muon import find_hidden_weights, orthogonalize
from detlab_detectors.catalogue import CATALOGUE
from tests.detectors.cases import build_small_detector
from tests.platform.training.test_step import make_batch, make_train_step


def compute_reference_update(matrix):
    """Apply the Newton-Schulz polynomial to the singular values, in float64."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return ((left * values) @ right * 0.2 * max(matrix.shape) ** 0.5).float()


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("shape", [(32, 288), (128, 128), (200, 48), (128, 6272)], ids=str)
@pytest.mark.parametrize("rank", [3, 128])
@pytest.mark.parametrize("scale", [1e-8, 1e4])
def test_orthogonalize_matches_the_svd_at_any_rank_and_scale(shape, rank, scale):
    torch.manual_seed(0)
    matrix = scale * (torch.randn(shape[0], rank) * torch.logspace(0, -3, rank)) @ torch.randn(rank, shape[1])
    assert compute_relative_error(orthogonalize(matrix[None])[0], compute_reference_update(matrix)) < 0.01


@pytest.mark.parametrize(("rows", "block_rows"), [(256, 128), (192, 96)])
def test_orthogonalize_splits_a_large_matrix_into_blocks(rows, block_rows):
    matrix = torch.randn(rows, 400, generator=torch.Generator().manual_seed(0))
    expected = torch.cat([compute_reference_update(block) for block in matrix.split(block_rows)])
    assert compute_relative_error(orthogonalize(matrix[None])[0], expected) < 1e-3
    assert compute_relative_error(orthogonalize(matrix.T[None])[0], expected.T) < 1e-3


def test_orthogonalize_keeps_a_zero_gradient_zero():
    assert orthogonalize(torch.zeros(2, 16, 32)).equal(torch.zeros(2, 16, 32))


def test_muon_three_updates_match_torch_muon_and_adamw():
    step = make_train_step(optimizer="muon")
    parameters, hidden = step.optimizer.parameters, find_hidden_weights(step.detector)
    clones = {
        name: (parameter.flatten(1) if parameter in hidden else parameter).detach().clone()
        for name, parameter in parameters.items()
    }
    initial = deepcopy(clones)
    matrices = [clones[name] for name, parameter in parameters.items() if parameter in hidden]
    others = [
        {"params": [clones[name]], "weight_decay": 0.01 * (parameter.ndim > 1)}
        for name, parameter in parameters.items()
        if parameter not in hidden
    ]
    references = [
        torch.optim.Muon(matrices, 0.01, weight_decay=0.01, momentum=muon.MOMENTUM, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 0.01, betas=step.optimizer.inner.adamw.defaults["betas"]),
    ]
    step.optimizer.set_lr(0.01)
    for _ in range(3):
        for name, parameter in parameters.items():
            clones[name].grad = parameter.grad.normal_().reshape(clones[name].shape).clone()
        for optimizer in (step.optimizer.inner, *references):
            optimizer.step()
    for name, parameter in parameters.items():
        change = parameter.detach().reshape(clones[name].shape) - initial[name]
        tolerance = 0.05 if parameter in hidden else 1e-4  # torch's Muon computes in bfloat16
        assert compute_relative_error(change, clones[name] - initial[name]) < tolerance, name


@pytest.mark.parametrize("name", CATALOGUE)
def test_find_hidden_weights_excludes_class_prediction_layers(name):
    detector, wider = (build_small_detector(name, num_classes=num_classes) for num_classes in (32, 64))
    hidden, wider_parameters = find_hidden_weights(detector), dict(wider.named_parameters())
    resized = {weight for key, weight in detector.named_parameters() if weight.shape != wider_parameters[key].shape}
    assert resized
    assert not resized & hidden


def test_muon_updates_new_hidden_layers_but_not_pretrained_backbone():
    detector = build_small_detector("fcos", tower_depth=1)
    optimizer = make_train_step(detector=detector, optimizer="muon", muon_backbone=False, pretrained=True).optimizer
    layers = {name.removesuffix(".weight/momentum") for name in optimizer.state_dict()}
    pyramid = {f"{kind}.{index}" for kind in ("lateral", "smooth") for index in range(3)} | {"extra.0", "extra.1"}
    assert layers == {"towers.for_class.0", "towers.for_box.0", *(f"towers.pyramid.{name}" for name in pyramid)}


def test_muon_restored_step_continues_exactly():
    first, resumed = make_train_step(optimizer="muon"), make_train_step(optimizer="muon")
    for seed in range(2):
        first(make_batch(seed), 0.01, 0.5)
    resumed.restore(copy_to_cpu(first.ema_model.state_dict()), copy_to_cpu(first.state_dict()), first.term_names)
    for step in (first, resumed):
        step(make_batch(2), 0.01, 0.5)
    torch.testing.assert_close(resumed.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_muon_accumulation_does_not_change_update():
    initial = make_train_step(optimizer="muon").ema_sources[0]
    single_pass, accumulated = make_train_step(optimizer="muon"), make_train_step(optimizer="muon", accumulate=4)
    for step in (single_pass, accumulated):
        step(make_batch(), 0.01, 0.5)
    assert compute_relative_error(accumulated.ema_sources[0] - initial, single_pass.ema_sources[0] - initial) < 0.01


def test_muon_fp16_overflow_keeps_weights_and_momentum():
    step = make_train_step(optimizer="muon", precision="fp16")
    step.scaler.load_state_dict(step.scaler.state_dict() | {"scale": 1.0})
    step(make_batch(box_counts=(2,)), 0.1, 1)
    weights, state = step.ema_sources[0].clone(), copy_to_cpu(step.optimizer.state_dict())
    assert all(value.any() for name, value in state.items() if name.endswith("for_class.0.weight/momentum"))
    step.scaler.load_state_dict(step.scaler.state_dict() | {"scale": 2.0**60})
    step(make_batch(box_counts=(2,)), 0.1, 1)
    assert step.ema_sources[0].equal(weights)
    torch.testing.assert_close(step.optimizer.state_dict(), state, rtol=0, atol=0)


def test_muon_step_needs_no_host_sync():
    weight = torch.nn.Parameter(torch.empty(32, 16, 3, 3, device="meta"))
    weight.grad = torch.empty_like(weight)
    group = {"params": [weight], "muon": True, "lr": torch.zeros((), device="meta"), "weight_decay": 0.1}
    optimizer = muon.Muon([group], torch.optim.AdamW([torch.nn.Parameter(torch.zeros(1))]))
    optimizer.found_inf = torch.zeros((), device="meta")
    with HostSyncGuard():
        optimizer.step()
    assert optimizer.state[weight]["momentum"].shape == weight.shape


def test_float32_matmul_is_required_inside_the_context_and_restored_after():
    backend = torch.backends.cuda.matmul
    default, backend.fp32_precision = backend.fp32_precision, "tf32"
    try:
        with muon.require_float32_matmul():
            assert backend.fp32_precision == "ieee"
        assert backend.fp32_precision == "tf32"
    finally:
        backend.fp32_precision = default


@pytest.mark.parametrize("muon_backbone", [False, True])
def test_muon_backbone_selects_pretrained_hidden_layers_at_their_own_rate(muon_backbone):
    step = make_train_step(optimizer="muon", pretrained=True, muon_backbone=muon_backbone, backbone_lr_factor=0.25)
    weight = step.detector.towers.pyramid.backbone.body.layer4[0].conv2.weight
    (group,) = (group for group in step.optimizer.inner.param_groups if any(item is weight for item in group["params"]))
    assert (group["muon"], group["factor"]) == (muon_backbone, 0.25)
