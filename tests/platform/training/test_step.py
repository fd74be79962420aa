from copy import deepcopy

import pytest
import torch

from detlab.config.resolver import resolve_config
from detlab.distributed import DistributedContext
from detlab.errors import UsageError
from detlab.training.execution import choose_execution, list_box_capacities
from detlab.training.step import TrainStep, compute_loss
from detlab_pipelines.batching.train_batcher import TrainBatch
from tests.detectors.cases import build_small_detector, make_noise, make_random_targets

CPU = torch.device("cpu")
SGD_CONFIG = {"optimizer": "sgd", "batch_size": 4, "precision": "fp32", "pretrained": False, "weight_decay": 0.01}


def make_batch(seed=0, box_counts=(3, 0, 9, 1), device="cpu"):
    targets = make_random_targets(box_counts, (64, 96), seed, max_boxes=12, min_size=12).to(device)
    images = torch.rand(len(box_counts), 64, 96, 3, generator=torch.Generator().manual_seed(seed)).permute(0, 3, 1, 2)
    return TrainBatch(images.to(device), targets, make_noise(targets))


def make_frozen_norm_detector(name="fcos", **settings):
    detector = build_small_detector(name, canvas=(64, 96), **settings)
    for module in detector.modules():
        if hasattr(module, "frozen_norm"):
            module.frozen_norm = True
    return detector.train()


def make_train_step(name="fcos", execution="eager", device=CPU, detector=None, dist_context=None, **settings):
    config = resolve_config(name, settings=SGD_CONFIG | settings)
    return TrainStep(
        detector or make_frozen_norm_detector(name), config, dist_context or DistributedContext(device), execution
    )


def test_first_step_matches_clipped_sgd_on_total_loss():
    reference = make_frozen_norm_detector(box_weight=2.0)
    step, (images, targets, noise) = make_train_step(detector=deepcopy(reference), clip_norm=0.5), make_batch()
    report = step(make_batch(), lr=0.1, ema_rate=0.25)

    reference.total_loss(reference.losses(reference(images), targets, noise)).backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
    assert norm > 0.5
    torch.testing.assert_close(report[-1], norm, rtol=1e-3, atol=0)
    for (name, initial), updated, averaged in zip(
        reference.named_parameters(), step.detector.parameters(), step.ema_model.parameters(), strict=True
    ):
        change = 0 if initial.grad is None else -0.1 * (initial.grad + 0.01 * initial * (initial.ndim > 1))
        torch.testing.assert_close(updated, initial + change, rtol=1e-4, atol=1e-6, msg=name)
        torch.testing.assert_close(averaged, initial + 0.25 * change, rtol=1e-4, atol=1e-6, msg=name)
    assert step.detector.images_seen == 4


@pytest.mark.parametrize("name", ["fcos", "faster-rcnn"])
def test_gradient_accumulation_matches_single_pass(name):
    single_pass, accumulated = make_train_step(name), make_train_step(name, accumulate=3)
    for seed in range(2):
        torch.testing.assert_close(
            accumulated(make_batch(seed), 0.001, 0.5), single_pass(make_batch(seed), 0.001, 0.5), rtol=2e-3, atol=1e-4
        )
    torch.testing.assert_close(
        accumulated.detector.state_dict(), single_pass.detector.state_dict(), rtol=1e-3, atol=1e-5
    )


def test_loss_normalizers_are_running_means_of_divisors():
    step = make_train_step()
    num_positives = step(make_batch(), 0, 1)[32]
    assert step.loss_normalizers[0] == num_positives > 0
    step(make_batch(box_counts=(0, 0, 0, 0)), 0, 1)
    assert step.loss_normalizers[0].item() == pytest.approx(0.9 * num_positives.item())


def test_ema_includes_batch_norm_statistics():
    step = make_train_step(detector=build_small_detector("fcos"))
    name = next(name for name in step.detector.state_dict() if name.endswith("running_mean"))
    step(make_batch(), 0.01, 0.25)
    torch.testing.assert_close(step.ema_model.state_dict()[name], 0.25 * step.detector.state_dict()[name])


def test_step_fp16_overflow_skips_update_and_lowers_scale():
    step = make_train_step(precision="fp16")
    step.scaler.load_state_dict(step.scaler.state_dict() | {"scale": 2.0**60})
    initial_weights = step.ema_sources[0].clone()
    step(make_batch(box_counts=(2,)), 0.1, 1)
    assert step.ema_sources[0].equal(initial_weights)
    assert step.scaler.get_scale() == 2.0**59


@pytest.mark.parametrize("name", ["fcos", "centernet"])
def test_compute_loss_and_gradients_run_on_meta_tensors(name):
    detector = build_small_detector(name).to("meta")
    loss, term_sums = compute_loss(detector, make_batch(device="meta"), torch.ones(32, device="meta"))
    trainable = [parameter for parameter in detector.parameters() if parameter.requires_grad]
    assert [gradient.shape for gradient in torch.autograd.grad(loss, trainable)] == [
        parameter.shape for parameter in trainable
    ]
    assert term_sums.shape == (2, 3)


def test_choose_execution_depends_on_device_and_step_count():
    modes = [choose_execution("auto", torch.device("cuda"), num_steps)[0] for num_steps in (20, 1872, 88_000)]
    assert modes == ["eager", "replayed", "captured"]
    assert choose_execution("auto", CPU, 10**6)[0] == "eager"
    assert choose_execution("compiled", CPU, 1) == ("compiled", "as requested")
    with pytest.raises(UsageError, match="needs a GPU"):
        choose_execution("captured", CPU, 1)


@pytest.mark.slow
def test_compiled_step_matches_eager_and_next_trial_does_not_recompile():
    torch.compiler.reset()
    for trial_index, overlap in enumerate([0.3, 0.6]):
        eager, compiled = (
            make_train_step("centernet", mode, detector=build_small_detector("centernet", overlap=overlap))
            for mode in ("eager", "compiled")
        )
        with torch.compiler.set_stance("fail_on_recompile" if trial_index else "default"):
            for seed in range(3):
                reports = [step(make_batch(seed), 0.001 * (1 + seed), 0.5) for step in (compiled, eager)]
                torch.testing.assert_close(*reports, rtol=5e-3, atol=1e-4)
        assert (compiled.executor.execution, compiled.executor.warnings) == ("compiled", [])


@pytest.mark.slow
def test_compiled_step_without_compiler_falls_back_to_eager(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch._inductor.config, "force_disable_caches", True)
    monkeypatch.setattr(torch._inductor.config.cpp, "cxx", ("no-such-compiler",))
    eager, fallback_step = (make_train_step("yolov1", mode) for mode in ("eager", "compiled"))
    assert fallback_step(make_batch(), 0.01, 1).equal(eager(make_batch(), 0.01, 1))
    assert fallback_step.executor.warnings[0].startswith(
        "Falling back from execution=compiled to eager: compilation failed"
    )


@pytest.mark.parametrize("name", ["fcos", "faster-rcnn"])
def test_step_dense_image_runs_separately_with_same_update(name):
    targets = make_random_targets((3, 300, 0, 9), (64, 96))
    batch = make_batch()._replace(targets=targets)
    assert [part.targets.valid.shape for part in batch.separate_dense_images()] == [(3, 9), (1, 300)]
    separated, whole = make_train_step(name), make_train_step(name)
    whole.executor.can_split_batch = False
    torch.testing.assert_close(separated(batch, 0.01, 1), whole(batch, 0.01, 1), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(separated.ema_sources[0], whole.ema_sources[0], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("execution", "max_boxes", "expected"),
    [
        ("replayed", 9, (9,)),
        ("replayed", 93, (16, 93)),
        ("replayed", 3000, (16, 64, 256, 1024, 3000)),
        ("captured", 93, (93,)),
        ("compiled", 3000, (128, 1024, 3000)),
    ],
)
def test_box_capacities_grow_geometrically_to_fullest_image(execution, max_boxes, expected):
    assert list_box_capacities(execution, max_boxes) == expected
