import pytest
import torch

from detlab_detectors.contract import Setup
from detlab_detectors.errors import SettingError
from detlab_detectors.networks.hourglass import HourglassNeck, ResidualBlock


@pytest.mark.parametrize(("name", "num_stacks", "num_blocks"), [("hourglass52", 1, 35), ("hourglass104", 2, 70)])
def test_hourglass_each_stack_outputs_256_channels_at_stride_4(name, num_stacks, num_blocks):
    with torch.device("meta"):
        neck = HourglassNeck(Setup(num_classes=1, backbone=name, pretrained=False), None)
        assert [maps.shape for maps in neck(torch.zeros(2, 3, 511, 384))] == [(2, 256, 128, 96)] * num_stacks
    assert sum(isinstance(layer, ResidualBlock) for layer in neck.modules()) == num_blocks


def test_hourglass_pretrained_raises_with_hint():
    with pytest.raises(SettingError, match=r"'hourglass52' has no pretrained weights.*pretrained=false"):
        HourglassNeck(Setup(num_classes=1, backbone="hourglass52"), None)
