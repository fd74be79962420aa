import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from detlab_detectors.contract import Setup
from detlab_detectors.errors import SettingError
from detlab_detectors.networks.backbone import Backbone
from detlab_detectors.networks.darknet import Darknet
from tests.detectors.cases import build_small_detector


def build_backbone(name="test_resnet", pretrained=False, strides=(8, 16, 32), **settings):
    pretrained = pretrained if isinstance(pretrained, bool) else str(pretrained)
    return Backbone(Setup(num_classes=1, backbone=name, pretrained=pretrained, **settings), strides)


@pytest.fixture(scope="module")
def state():
    return timm.create_model("test_resnet").state_dict()


@pytest.fixture
def weights(state, tmp_path):
    save_file(state, tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


@pytest.mark.parametrize(
    ("name", "channels"),
    [
        ("resnet18", [128, 256, 512]),
        ("vgg11", [512, 512, 512]),
        ("convnext_atto", [80, 160, 320]),
        ("test_efficientnet", [32, 48, 64]),
        ("dla34", [128, 256, 512]),
        ("darknet53", [256, 512, 1024]),
        ("darknet19", [256, 512, 1024]),
        ("yolov1", [512, 1024, 1024]),
    ],
)
def test_backbone_gives_expected_shapes_and_all_gradients(name, channels):
    with torch.device("meta"):
        network = build_backbone(name)
        maps = network(torch.empty(2, 3, 64, 96))
    assert network.channels == channels
    assert [level.shape for level in maps] == [
        (2, c, 64 // s, 96 // s) for c, s in zip(channels, (8, 16, 32), strict=True)
    ]
    sum(level.sum() for level in maps).backward()
    assert all(tensor.grad is not None for tensor in network.parameters() if tensor.requires_grad)
    assert next(network.parameters()).requires_grad


@pytest.mark.parametrize(("name", "convolutions"), [("darknet19", 18), ("yolov1", 20)])
def test_darknet_in_detector_has_published_depth(name, convolutions):
    with torch.device("meta"):
        detector = build_small_detector("fcos", backbone=name)
    (network,) = (layer for layer in detector.modules() if isinstance(layer, Backbone))
    assert sum(isinstance(layer, nn.Conv2d) for layer in network.modules()) == convolutions
    assert network.head_width == 256


def test_backbone_omits_stages_beyond_largest_stride():
    assert [name for name, _ in build_backbone(strides=[4, 8]).body.named_children()][-1] == "layer2"
    assert len(build_backbone("darknet19", strides=[4]).body.stages) == 3


@pytest.mark.parametrize(
    ("stages", "trainable"),
    [(-1, "conv1 layer1 layer2 layer3 layer4"), (0, "layer1 layer2 layer3 layer4"), (2, "layer3 layer4"), (4, "")],
)
def test_frozen_stages_disable_gradients_of_early_layers(weights, stages, trainable):
    body = build_backbone(pretrained=weights, frozen_stages=stages).body
    assert {name.split(".")[0] for name, tensor in body.named_parameters() if tensor.requires_grad} == set(
        trainable.split()
    )


@pytest.mark.parametrize(("frozen_norm", "updated_stages"), [(True, set()), (False, {"layer3", "layer4"})])
def test_frozen_norm_keeps_running_statistics(weights, state, frozen_norm, updated_stages):
    network = build_backbone(pretrained=weights, frozen_stages=2, frozen_norm=frozen_norm)
    network(torch.rand(2, 3, 64, 64))
    network.eval().train()(torch.rand(2, 3, 64, 64))
    after = network.body.state_dict()
    assert {key.split(".")[0] for key in after if not after[key].equal(state[key])} == updated_stages
    assert network.body.layer4[0].bn1.weight.requires_grad != frozen_norm


def test_backbone_without_pretrained_weights_freezes_nothing():
    network = build_backbone(frozen_stages=2, frozen_norm=True)
    assert all(tensor.requires_grad for tensor in network.parameters())
    assert all(layer.training for layer in network.modules())


def test_weights_file_without_classifier_or_batch_counts_loads(state, tmp_path):
    kept = {key: tensor for key, tensor in state.items() if not key.startswith("fc.") and tensor.is_floating_point()}
    torch.save({"state_dict": {f"module.{key}": tensor for key, tensor in kept.items()}}, tmp_path / "old.pth")
    network = build_backbone(pretrained=tmp_path / "old.pth")
    torch.testing.assert_close(network.body.state_dict(), {key: state[key] for key in network.body.state_dict()})
    assert not any(layer._load_state_dict_pre_hooks for layer in network.modules())


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "darknet19"])
def test_weights_file_missing_one_tensor_raises(name, tmp_path):
    state_dict = (Darknet(name, max_stride=8) if name == "darknet19" else timm.create_model(name)).state_dict()
    first_key = next(iter(state_dict))
    save_file(state_dict, tmp_path / "whole.safetensors")
    assert next(build_backbone(name, tmp_path / "whole.safetensors", [8]).parameters()).equal(state_dict.pop(first_key))
    save_file(state_dict, tmp_path / "part.safetensors")
    with pytest.raises(SettingError, match=rf"part\.safetensors does not hold weights for .*{name}.*lacks 1 of"):
        build_backbone(name, tmp_path / "part.safetensors", [8])


def test_weights_file_invalid_raises_with_cause(weights, state, tmp_path):
    save_file({f"backbone.{key}": tensor for key, tensor in state.items()}, tmp_path / "renamed.safetensors")
    save_file(state | {"layer1.0.conv1.weight": torch.zeros(3)}, tmp_path / "resized.safetensors")
    (tmp_path / "empty.pth").touch()
    (tmp_path / "page.safetensors").write_text("<html>")
    for file, cause in [
        ("renamed.safetensors", "lacks"),
        ("resized.safetensors", "size mismatch"),
        ("empty.pth", "it is empty"),
        ("page.safetensors", "header"),
    ]:
        with pytest.raises(SettingError, match=f"{file} does not hold weights.*{cause}"):
            build_backbone(pretrained=tmp_path / file)
    with pytest.raises(SettingError, match=r"for the backbone 'darknet19'.*lacks"):
        build_backbone("darknet19", weights, [8])
    with pytest.raises(SettingError, match="no such file"):
        build_backbone(pretrained=tmp_path / "absent.pth")


@pytest.mark.parametrize(
    ("name", "pretrained", "message"),
    [
        ("resnet_18", False, "Did you mean 'resnet18'"),
        ("darknet_19", False, "Did you mean 'darknet19'"),
        ("resnet18.tv_in1", False, "Did you mean 'resnet18.tv_in1k'"),
        ("???", False, "named as in timm"),
        ("test_vit", False, r"has no feature maps at strides \[8, 16, 32\]"),
        ("darknet19", True, "No pretrained weights are published.*pretrained=false"),
        ("yolov1", True, "No pretrained weights are published.*pretrained=FILE"),
    ],
)
def test_backbone_invalid_name_raises_with_hint(name, pretrained, message):
    with pytest.raises(SettingError, match=message):
        build_backbone(name, pretrained)
