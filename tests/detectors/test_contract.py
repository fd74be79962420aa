"""The contract suite that every detector must pass. `-k NAME` selects one detector."""

import importlib
from functools import cache

import pytest
import torch
from safetensors.torch import load, save
from torch._dynamo.testing import CompileCounterWithBackend

from detlab_detectors import assignment
from detlab_detectors.catalogue import CATALOGUE
from detlab_detectors.settings import Range, Values
from detlab_detectors.tensors import Noise, Targets
from tests.detectors.cases import make_noise, make_random_targets, make_targets


def import_cases(name):
    package, _, module = CATALOGUE[name].partition(":")[0].removeprefix("detlab_detectors.").rpartition(".")
    return importlib.import_module(f"tests.detectors.{package}.test_{module}").CASES


CASES = [case for name in CATALOGUE for case in import_cases(name)]
parametrize_variants = pytest.mark.parametrize("case", CASES, ids=str)
parametrize_detectors = pytest.mark.parametrize("case", [case for case in CASES if case.label == "default"], ids=str)


def make_images(detector, batch_size):
    return torch.rand(batch_size, 3, *detector.setup.canvas, generator=torch.Generator().manual_seed(1))


def make_sizes(detector, batch_size):
    return torch.tensor(detector.setup.canvas).expand(batch_size, 2)


@cache
def run_cached_forward(label):
    """Return the detector of case `label` and its outputs on two images, in eval mode."""
    detector = next(case for case in CASES if str(case) == label).build().eval()
    with torch.no_grad():
        return detector, detector(make_images(detector, 2))


@torch.no_grad()
def compute_terms(detector, outputs, targets, noise=None):
    terms = detector.losses(outputs, targets, noise or make_noise(targets))
    return {name: torch.stack([term.total, term.divisor.float()]) for name, term in terms.items()}


def run_backward(detector, targets, dtype=None):
    detector.zero_grad()
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        terms = detector.losses(detector(make_images(detector, len(targets.boxes))), targets, make_noise(targets))
    assert all(term.total.dtype == torch.float32 and term.total.isfinite() for term in terms.values())
    detector.total_loss(terms).backward()
    for name, parameter in detector.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name
    return terms


@parametrize_variants
def test_losses_empty_batch_gives_zero_box_loss_and_all_gradients(case):
    detector = case.build()
    terms = run_backward(detector, make_random_targets([0, 0], detector.setup.canvas))
    for name in {"box", "box_stride8", "size", "offset", "rpn_box", "pull", "push"} & set(terms):
        assert terms[name].total == 0


@parametrize_variants
def test_losses_single_tiny_and_crowded_boxes_give_finite_gradients(case):
    detector = case.build()
    crowd = make_random_targets([300], detector.setup.canvas)
    boxes = [torch.tensor(case.boxes[:1]), torch.tensor([[40.0, 40, 42, 42]]), crowd.boxes[0]]
    run_backward(detector, Targets.pad(boxes, [torch.tensor([1]), torch.tensor([2]), crowd.labels[0]]))


@parametrize_detectors
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_losses_mixed_precision_are_finite(case, dtype):
    detector = case.build()
    run_backward(detector, make_random_targets([0, 6], detector.setup.canvas), dtype)


@parametrize_variants
def test_losses_padding_and_chunking_leave_terms_unchanged(case, monkeypatch):
    detector, outputs = run_cached_forward(str(case))
    expected = compute_terms(detector, outputs, make_random_targets([3, 9], detector.setup.canvas))
    padded = make_random_targets([3, 9], detector.setup.canvas, max_boxes=20)
    torch.testing.assert_close(compute_terms(detector, outputs, padded), expected, rtol=1e-5, atol=1e-5)
    monkeypatch.setattr(assignment, "PAIR_CHUNK_SIZE", 1)
    torch.testing.assert_close(compute_terms(detector, outputs, padded), expected, rtol=1e-5, atol=1e-5)


@parametrize_variants
@torch.no_grad()
def test_losses_split_batch_terms_sum_to_full_batch(case):
    detector, outputs = run_cached_forward(str(case))
    images, targets = make_images(detector, 2), make_random_targets([4, 7], detector.setup.canvas)
    seeds = make_noise(targets).seeds
    first, second = (
        compute_terms(
            detector,
            detector(images[image_slice]),
            Targets(*(tensor[image_slice] for tensor in targets)),
            Noise(seeds[image_slice]),
        )
        for image_slice in (slice(0, 1), slice(1, 2))
    )
    summed = {name: first[name] + second[name] for name in first}
    torch.testing.assert_close(summed, compute_terms(detector, outputs, targets), rtol=1e-3, atol=1e-3)


@parametrize_variants
@torch.no_grad()
def test_decode_ideal_outputs_returns_ground_truth(case):
    detector = run_cached_forward(str(case))[0]
    targets = make_targets(case.boxes, [0, 2])
    outputs = case.make_ideal_outputs(detector, detector(make_images(detector, 1)), targets)
    boxes, scores, labels = (tensor[0] for tensor in detector.decode(outputs, make_sizes(detector, 1)))
    assert (scores.diff() <= 0).all()
    confident = scores > 0.25
    order = labels[confident].argsort()
    assert labels[confident][order].tolist() == [0, 2]
    torch.testing.assert_close(boxes[confident][order], targets.boxes[0], rtol=0, atol=0.05)


@parametrize_variants
def test_losses_ignore_region_over_empty_image_gives_no_loss(case):
    detector, outputs = run_cached_forward(str(case))
    targets = make_random_targets([0, 0], detector.setup.canvas)
    # It extends beyond the image, since the cells of coarse levels do.
    regions = torch.tensor([-1.0, -1, 1000, 1000]).expand(2, 1, 4)
    terms = compute_terms(detector, outputs, targets._replace(ignore_regions=regions))
    terms.pop("anchor", None)  # YOLOv2's prior on box shapes is not a background loss
    assert {name: total.item() for name, (total, _) in terms.items()} == dict.fromkeys(terms, 0)


@parametrize_variants
def test_losses_ignore_regions_keep_positives_and_padding_has_no_effect(case, monkeypatch):
    detector, outputs = run_cached_forward(str(case))
    targets = make_random_targets([3, 9], detector.setup.canvas, min_size=16)
    expected = compute_terms(detector, outputs, targets)
    padded = compute_terms(detector, outputs, targets._replace(ignore_regions=torch.zeros(2, 3, 4)))
    torch.testing.assert_close(padded, expected, rtol=0, atol=0)

    monkeypatch.setattr(assignment, "PAIR_CHUNK_SIZE", 1)
    regions = torch.tensor([[0.0, 0, 70, 1000], [60, 0, 1000, 1000]]).expand(2, 2, 4)
    ignored = compute_terms(detector, outputs, targets._replace(ignore_regions=regions))
    box_term = next(name for name in ("rpn_box", "box", "box_stride8", "size", "offset") if name in expected)
    assert ignored[box_term][0].item() == pytest.approx(expected[box_term][0].item(), rel=1e-5)
    assert sum(total for total, _ in ignored.values()) < sum(total for total, _ in expected.values())


@pytest.mark.parametrize("name", ["faster-rcnn", "retinanet", "fcos", "foveabox", "centernet"])
@torch.no_grad()
def test_decode_dense_image_with_fitted_limits_returns_every_object(name):
    case = next(case for case in CASES if str(case) == f"{name}-default")
    corners = torch.cartesian_prod(torch.arange(20.0), torch.arange(16.0)) * 40 + 5
    targets = make_targets(torch.cat([corners, corners + 30], dim=1).tolist())
    detector = case.build(canvas=(640, 800)).eval()
    detector.config = detector.config.model_copy(update={"max_detections": None}).fit_max_detections(320)
    outputs = case.make_ideal_outputs(detector, detector(make_images(detector, 1)), targets)
    boxes, scores, _ = (tensor[0] for tensor in detector.decode(outputs, make_sizes(detector, 1)))
    assert (scores > 0.25).sum() == 320
    assert torch.cdist(targets.boxes[0], boxes[scores > 0.25], p=torch.inf).amin(dim=1).max() < 0.05


@parametrize_variants
def test_resolved_settings_give_the_same_network(case):
    detector = run_cached_forward(str(case))[0]
    resolved = detector.get_resolved_settings()
    explicit = case.build(**resolved)
    assert explicit.get_resolved_settings() == {}
    torch.testing.assert_close(explicit.state_dict(), detector.state_dict(), rtol=0, atol=0)
    unused = {"anchors"} if case.name == "fsaf" else {"stride"} if case.name == "yolov1" else set()
    assert {name for name, setting in explicit.config if setting is None} <= unused


@parametrize_variants
@torch.no_grad()
def test_positives_cover_every_learnable_box(case):
    detector = run_cached_forward(str(case))[0]
    positives = detector.positives(detector(make_images(detector, 1)), make_targets(case.boxes, [0, 2]))
    assert positives.regions.shape[-2:] == (positives.owner.shape[1], 4)
    assert positives.owner[positives.owner >= 0].unique().tolist() == [0, 1]


@parametrize_detectors
@torch.no_grad()
def test_state_dict_and_config_round_trip_gives_same_losses(case):
    detector, outputs = run_cached_forward(str(case))
    torch.manual_seed(99)
    config = detector.Config.model_validate_json(detector.config.model_dump_json())
    assert detector.fit(config, detector.setup, torch.rand(50, 2) * 90 + 4) == detector.config
    loaded = type(detector)(config, detector.setup).eval()
    loaded.load_state_dict(load(save(detector.state_dict())))
    targets = make_random_targets([3, 9], detector.setup.canvas)
    loaded_terms = compute_terms(loaded, loaded(make_images(detector, 2)), targets)
    torch.testing.assert_close(loaded_terms, compute_terms(detector, outputs, targets), rtol=0, atol=0)


@parametrize_detectors
def test_training_step_runs_on_meta_tensors(case):
    detector = case.build().to("meta")
    targets = make_random_targets([3, 9], detector.setup.canvas).to("meta")
    terms = detector.losses(detector(make_images(detector, 2).to("meta")), targets, make_noise(targets))
    detector.total_loss(terms).backward()
    assert all(parameter.grad.is_meta for parameter in detector.parameters() if parameter.requires_grad)


def get_endpoints(choices):
    return (choices.low, choices.high) if isinstance(choices, Range) else choices.options


@parametrize_detectors
@torch.no_grad()
def test_search_space_each_setting_changes_loss(case):
    detector = case.build().eval()
    images, targets = make_images(detector, 2), make_random_targets([25, 40], detector.setup.canvas, min_size=12)

    def compute_loss(**overrides):
        # Only the tensors change, so a setting that the step reads from the config fails here.
        detector.values = Values(detector.Config(**{**dict(detector.config), **overrides}))
        return detector.total_loss(detector.losses(detector(images), targets, make_noise(targets))).item()

    assert detector.search
    for key, choices in detector.search.items():
        assert detector.config.get_kind(key) == "value"
        assert len({compute_loss(**{key: endpoint}) for endpoint in get_endpoints(choices)}) > 1, key


@parametrize_detectors
@torch.no_grad()
def test_decoding_search_each_setting_changes_detections(case):
    detector = case.build(score_threshold=0.0, max_detections=300).eval()
    outputs, config = detector(make_images(detector, 2)), detector.config
    outputs = case.make_varied_outputs(detector, outputs) if case.make_varied_outputs else outputs

    def decode_scores(**overrides):
        detector.config = detector.Config(**{**dict(config), **overrides})
        return tuple(detector.decode(outputs, make_sizes(detector, 2)).scores.flatten().tolist())

    assert detector.decoding_search
    for key, choices in detector.decoding_search.items():
        assert config.get_kind(key) == "decoding"
        assert len({decode_scores(**{key: endpoint}) for endpoint in get_endpoints(choices)}) > 1, key


@pytest.mark.slow
@parametrize_detectors
def test_training_step_compiles_one_graph_for_all_searched_values(case):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")

    def run_step(detector, images, targets, noise):
        return detector.total_loss(detector.losses(detector(images), targets, noise))

    compiled = torch.compile(run_step, backend=counter, fullgraph=True, dynamic=False)
    first = case.build()
    other = case.build(**{key: get_endpoints(choices)[0] for key, choices in first.search.items()})
    targets = make_random_targets([3, 9], first.setup.canvas)
    for detector in (first.eval(), other.eval()):
        inputs = detector, make_images(detector, 2), targets, make_noise(targets)
        torch.testing.assert_close(compiled(*inputs), run_step(*inputs), rtol=1e-4, atol=1e-5)
    assert counter.frame_count == 1
