import pytest
import torch
from pydantic import ValidationError

from detlab_detectors.anchor_based.anchors import boxes_to_deltas
from detlab_detectors.assignment import IGNORED, NEGATIVE
from detlab_detectors.tensors import Detections, Term, pick
from detlab_detectors.two_stage.cascade_rcnn import STAGE_STDS, CascadeRcnnConfig
from detlab_detectors.two_stage.roi_head import RoiOutputs
from tests.detectors.cases import (
    NUM_CLASSES,
    DetectorCase,
    build_small_detector,
    get_recipe_settings,
    make_noise,
    make_random_targets,
    make_targets,
)
from tests.detectors.reference import Reference
from tests.detectors.two_stage.cases import make_ideal_outputs, make_proposals, register_ideal_output_hook


def make_ideal_cascade_outputs(detector, outputs, targets):
    for head, std in zip(detector.later_roi_heads, STAGE_STDS[1:], strict=True):
        register_ideal_output_hook(head, targets, std)
    return make_ideal_outputs(detector, outputs, targets)


NAME = "cascade-rcnn"
PAPER = get_recipe_settings(NAME, "paper")
CASES = [DetectorCase(NAME, make_ideal_cascade_outputs, {"width": 8})]


def replace_head_outputs(detector, get_outputs):
    """Make the head of each stage return the logits and the class-agnostic deltas of `get_outputs(index, rois)`."""
    for index, head in enumerate(detector.get_roi_heads()):

        def replace_outputs(module, inputs, _, index=index):
            logits, deltas = get_outputs(index, inputs[1])
            return RoiOutputs(logits, deltas[:, :, None].expand(-1, -1, logits.shape[-1] - 1, -1))

        head.register_forward_hook(replace_outputs)


def build_reference_inputs(reference):
    """Return a detector that samples every RoI, its outputs on blank images, and the proposals of `reference`."""
    detector = build_small_detector(NAME, **{**PAPER, "width": 8})
    boxes = reference["proposals"]
    proposals = Detections(boxes, torch.ones(boxes.shape[:2]), torch.zeros(boxes.shape[:2]).long())
    return detector, detector(torch.zeros(len(boxes), 3, *reference.canvas)), proposals


@pytest.mark.reference
@torch.no_grad()
def test_training_stages_match_reference():
    reference = Reference("cascade_rcnn")
    detector, outputs, proposals = build_reference_inputs(reference)
    targets = reference.targets

    def get_outputs(index, rois):
        # Sampling permutes the RoIs, so each is identified by its coordinates.
        distances, rows = torch.cdist(rois, reference["stage_rois"][index], p=torch.inf).min(dim=-1)
        assert distances.max() < 1e-3
        return pick(reference["stage_logits"][index].float(), rows), pick(
            reference["stage_deltas"][index].float(), rows
        )

    replace_head_outputs(detector, get_outputs)
    terms = detector.run_second_stage(outputs, proposals, targets, make_noise(targets))
    for name in ("class", "box"):
        stage_terms = [terms[name], terms[f"{name}_2"], terms[f"{name}_3"]]
        reference.assert_loss(f"loss_{name}", torch.stack([term.mean() for term in stage_terms]))
        assert [term.divisor for term in stage_terms] == (reference["stage_match"] != IGNORED).sum(dim=(1, 2)).tolist()


@pytest.mark.reference
def test_matches_and_delta_targets_match_reference():
    reference = Reference("cascade_rcnn")
    targets, stages = reference.targets, build_small_detector(NAME, **{**PAPER, "width": 8}).build_roi_stages()
    matches, delta_targets = [], []
    for stage, rois in zip(stages, reference["stage_rois"], strict=True):
        matches.append(stage.match_rois(rois, targets))
        delta_targets.append(boxes_to_deltas(rois, pick(targets.boxes, matches[-1]), stage.std))
    is_valid = torch.cat([torch.ones(reference["proposals"].shape[:2], dtype=torch.bool), targets.valid], dim=1)
    matched_gt_index = torch.where(is_valid, torch.stack(matches), IGNORED)
    reference.assert_close("stage_match", matched_gt_index)
    reference.assert_close("stage_delta_targets", torch.stack(delta_targets) * (matched_gt_index >= 0)[..., None])


@pytest.mark.reference
@torch.no_grad()
def test_decoding_matches_reference():
    reference = Reference("cascade_rcnn")
    detector, outputs, proposals = build_reference_inputs(reference)

    def get_outputs(index, rois):
        expected_rois, logits, deltas = (
            reference[f"stage_{name}"][index, :, : rois.shape[1]].float() for name in ("rois", "logits", "deltas")
        )
        torch.testing.assert_close(rois, expected_rois, rtol=0, atol=1e-3)
        return logits, deltas

    replace_head_outputs(detector, get_outputs)
    candidates = detector.decode_proposals(outputs.maps, proposals, reference.sizes)
    reference.assert_detections(detector.suppress_duplicates(candidates))


def test_stage_targets_double_in_second_stage_and_are_negative_in_third():
    targets, rois = make_targets([0, 0, 100, 65]), torch.tensor([[[0.0, 0, 100, 100]]])
    stages = build_small_detector(NAME, width=8).build_roi_stages()
    assert [stage.match_rois(rois, targets).item() for stage in stages] == [0, 0, NEGATIVE]
    for stage, factor in zip(stages[:2], (1, 2), strict=True):
        deltas = factor * torch.tensor([0, -1.75, 0, -2.15391]).expand(1, 1, NUM_CLASSES, 4)
        outputs = RoiOutputs(torch.zeros(1, 1, NUM_CLASSES + 1), deltas)
        terms = stage.compute_losses(outputs, rois, stage.match_rois(rois, targets), targets)
        assert terms["box"].total.item() == pytest.approx(0, abs=2e-5)


def test_stage_thresholds_follow_settings_and_noise_streams_differ():
    stages = build_small_detector(NAME, width=8, positive_iou=0.4, iou_increment=0.12).build_roi_stages()
    assert [stage.positive_iou.item() for stage in stages] == pytest.approx([0.4, 0.52, 0.64])
    assert [stage.noise_stream for stage in stages] == [1, 2, 3]  # the RPN uses 0


def test_config_last_threshold_above_one_raises():
    with pytest.raises(ValidationError, match=r"positive_iou=0\.7 and iou_increment=0\.2 .* threshold of 1\.1,"):
        CascadeRcnnConfig(positive_iou=0.7, iou_increment=0.2)


@torch.no_grad()
def test_decode_proposals_averages_logits_not_probabilities():
    detector = build_small_detector(NAME, width=8, num_classes=1)
    logits = torch.tensor([[2.0, 0], [0, 0], [1, 0]])
    replace_head_outputs(detector, lambda index, rois: (logits[index].view(1, 1, 2), torch.zeros_like(rois)))
    maps, proposals = detector(torch.rand(1, 3, 64, 64)).maps, make_proposals([[10, 10, 50, 30]], [1.0])
    candidates = detector.decode_proposals(maps, proposals, torch.tensor([[64, 64]]))
    assert candidates.scores.item() == pytest.approx(0.73106, abs=1e-5)


def test_total_loss_halves_weights_with_each_stage():
    detector = build_small_detector(NAME, width=8, box_weight=3, rpn_box_weight=5)
    expected = {"rpn_class": 1, "rpn_box": 5, "class": 1, "class_2": 0.5, "class_3": 0.25}
    expected |= {"box": 3, "box_2": 1.5, "box_3": 0.75}
    unit_term = Term(torch.ones(()), torch.ones(()))
    assert {name: detector.total_loss({name: unit_term}).item() for name in expected} == expected


@pytest.mark.parametrize("class_agnostic", [True, False])
def test_last_stage_losses_give_no_gradient_to_earlier_heads(class_agnostic):
    detector = build_small_detector(NAME, width=8, rois=16, class_agnostic=class_agnostic)
    targets = make_random_targets([3], (64, 64))
    terms = detector.losses(detector(torch.rand(1, 3, 64, 64)), targets, make_noise(targets))
    (terms["class_3"].total + terms["box_3"].total).backward()
    has_gradients = [{weight.grad is not None for weight in head.parameters()} for head in detector.get_roi_heads()]
    assert has_gradients == [{False}, {False}, {True}]


@torch.no_grad()
def test_losses_nan_deltas_leave_only_ground_truth_for_next_stage():
    detector, targets = build_small_detector(NAME, width=8, rois=16), make_targets([10, 10, 50, 50])
    detector.roi_head.boxes.bias.fill_(torch.nan)
    terms = detector.losses(detector(torch.rand(1, 3, 64, 64)), targets, make_noise(targets))
    assert terms["box"].total.isnan()
    assert [terms[name].divisor for name in ("class", "class_2", "class_3")] == [16, 1, 1]


def test_paper_variant_has_published_shapes_and_separate_heads():
    with torch.device("meta"):
        detector = build_small_detector(NAME, **PAPER, backbone="resnet50", num_classes=80, anchors=[(8, 8)] * 15)
    shapes = [weight.shape for name, weight in detector.named_parameters() if "roi_head" in name and weight.ndim == 2]
    assert shapes == [(1024, 12544), (1024, 1024), (81, 1024), (4, 1024)] * 3
