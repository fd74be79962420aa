import pytest
import torch

from detlab_detectors.contract import Setup
from detlab_detectors.networks.backbone import Backbone
from tests.detectors.cases import build_small_detector


def build_backbone(feature_norm):
    torch.manual_seed(0)
    return Backbone(Setup(num_classes=1, backbone="test_resnet", pretrained=False, feature_norm=feature_norm), (8, 32))


def test_calibrate_norms_standardizes_channels_over_all_batches():
    backbone, unnormalized, images = build_backbone(True).eval(), build_backbone(False).eval(), torch.rand(5, 3, 64, 96)
    backbone.calibrate_norms(images.split(3))
    for actual, raw in zip(backbone(images), unnormalized(images), strict=True):
        variance, mean = torch.var_mean(raw, dim=(0, 2, 3), correction=0, keepdim=True)
        expected = (raw - mean) / (variance + 0.1 * variance.mean() + 1e-5).sqrt()
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_feature_norm_training_mode_ignores_batch_statistics():
    norm = build_backbone(True).train().feature_norms[0]
    features = torch.rand(4, len(norm.mean), 5, 5) + 3
    torch.testing.assert_close(norm(features), features, rtol=1e-4, atol=0)
    assert not norm.mean.any()


@pytest.mark.parametrize(("roi_head", "norm_count"), [("backbone", 0), ("linear", 2)])
def test_feature_norm_is_disabled_for_pretrained_roi_head(roi_head, norm_count):
    detector = build_small_detector("faster-rcnn-c4", feature_norm=True, roi_head=roi_head)
    assert len(detector.backbone.feature_norms) == norm_count
