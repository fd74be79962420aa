import pytest
import torch

from detlab_detectors.anchor_based.anchors import build_anchor_shapes
from detlab_detectors.assignment import IGNORED
from detlab_detectors.errors import SettingError
from detlab_detectors.grid import Grid
from detlab_detectors.two_stage.base import ANCHOR_RATIOS
from detlab_detectors.two_stage.rpn import select_pre_nms_proposals
from tests.detectors.cases import DetectorCase, build_small_detector, get_recipe_settings, make_targets
from tests.detectors.reference import Reference
from tests.detectors.two_stage.cases import assert_rpn_matches, make_ideal_outputs

NAME = "faster-rcnn-c4"
PAPER = get_recipe_settings(NAME, "paper")
CASES = [
    DetectorCase(NAME, make_ideal_outputs, {"roi_head": "both"}),
    DetectorCase(NAME, make_ideal_outputs, {**PAPER, "rois": 16, "train_shortlist": 300}, "paper"),
    DetectorCase(NAME, make_ideal_outputs, {"roi_features": "pool", "roi_head": "linear"}, "linear"),
]


def build_on_meta(**settings):
    with torch.device("meta"):
        return build_small_detector(NAME, **PAPER, canvas=(640, 1000), anchors=[(8, 8)] * 9, num_classes=20, **settings)


@pytest.mark.reference
def test_rpn_matches_reference():
    settings = {**PAPER, "smallest_proposal": 0, "anchors": build_anchor_shapes([32, 64, 128], ANCHOR_RATIOS)}
    assert_rpn_matches(build_small_detector(NAME, **settings), Reference("rpn_single"))


def test_assignment_border_anchors_are_ignored():
    detector = build_small_detector(NAME, **PAPER, canvas=(640, 1000))
    grid = Grid(((40, 60),), (16,), torch.device("cpu"))
    anchors = detector.generate_anchors(grid)
    assert len(anchors) == 21600
    assert (detector.assign_targets(anchors, grid, make_targets([]), (640, 960)) != IGNORED).sum() == 8268


def test_pre_nms_proposals_small_after_clipping_are_dropped():
    anchors = torch.tensor([[0.0, 0, 40, 40], [0, 0, 40, 12], [90, 0, 130, 40]])
    pre_nms = select_pre_nms_proposals(
        torch.zeros(1, 3), torch.zeros(1, 3, 4), anchors, [3], torch.tensor([[100, 100]]), 3, 16
    )
    assert pre_nms.boxes[pre_nms.scores > 0].tolist() == [[0, 0, 40, 40]]


@pytest.mark.parametrize(("backbone", "channels", "width"), [("vgg16", 512, 4096), ("resnet50", 1024, 2048)])
def test_paper_variants_have_published_shapes(backbone, channels, width):
    detector = build_on_meta(backbone=backbone)
    outputs, rois = detector(torch.empty(1, 3, 640, 960, device="meta")), torch.empty(1, 128, 4, device="meta")
    assert (outputs.logits.shape, outputs.deltas.shape) == ((1, 40 * 60 * 9), (1, 40 * 60 * 9, 4))
    assert detector.rpn.output.weight.shape == (9 + 36, 512, 1, 1)
    features = detector.pool_roi_features(outputs.maps, rois)
    assert features.shape == (128, 7, 7, channels)
    assert detector.roi_head.hidden(features).shape == (128, width)
    assert [tensor.shape for tensor in detector.roi_head(features, rois)] == [(1, 128, 21), (1, 128, 20, 4)]


def test_rpn_on_vgg_has_228_pixel_receptive_field():
    detector, receptive_field, stride = build_on_meta(backbone="vgg16"), 1, 1
    for layer in [*detector.backbone.modules(), *detector.rpn.modules()]:
        if isinstance(layer, torch.nn.Conv2d):
            receptive_field += (layer.kernel_size[0] - 1) * stride
        elif isinstance(layer, torch.nn.MaxPool2d):
            receptive_field, stride = receptive_field + (layer.kernel_size - 1) * stride, stride * layer.stride
    assert (receptive_field, stride) == (228, 16)


def test_roi_head_unsupported_by_backbone_raises():
    with pytest.raises(SettingError, match="roi_head=linear"):
        build_small_detector(NAME, backbone="test_convnext")
    with pytest.raises(SettingError, match="roi_size=7"):
        build_on_meta(backbone="vgg16", roi_size=5)


def test_roi_head_both_concatenates_the_pretrained_and_the_new_features():
    detector = build_small_detector(NAME, roi_head="both").eval()
    pretrained_layers, new_layers = detector.roi_head.hidden
    features = torch.rand(5, detector.roi_size, detector.roi_size, detector.backbone.channels[-1])
    actual = detector.roi_head.hidden(features).tensor_split([pretrained_layers.width], dim=1)
    torch.testing.assert_close(actual, (pretrained_layers(features), new_layers(features)))
    assert detector.roi_head.classes.in_features == pretrained_layers.width + 4 * detector.backbone.head_width
