"""Backbone construction by name, with weights from the model hub's cache or from a file."""

import difflib
import textwrap
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from detlab_detectors.contract import Setup
from detlab_detectors.errors import SettingError
from detlab_detectors.networks.yolo_backbones import YOLO_BACKBONES, build_yolo_backbone

HUB_FILE = "model.safetensors"
# timm defaults to newer weights for these. Published detectors and their learning rates assume torchvision's.
CLASSIC_WEIGHTS = {name: f"{name}.tv_in1k" for name in ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")}


def create_network(setup: Setup, **options: Any) -> nn.Module:
    """Return the network `setup.backbone`. `options` go to `timm.create_model` or `build_yolo_backbone`."""
    import timm  # slow to import, and not needed to list or validate settings

    name = _resolve_backbone_name(setup.backbone)
    if not setup.pretrained:
        return build_yolo_backbone(name, **options) if name in YOLO_BACKBONES else timm.create_model(name, **options)
    path = fetch_weights_file(setup.backbone, setup.pretrained)

    def load_network() -> nn.Module:
        if not path.stat().st_size:  # which timm would report as an unsafe pickle
            raise ValueError("it is empty")
        if name not in YOLO_BACKBONES:
            return timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": str(path)}, **options)
        network = build_yolo_backbone(name, **options)
        timm.models.load_checkpoint(network, str(path), strict=False)
        return network

    try:
        return _load_strictly(load_network)
    except Exception as error:
        cause = textwrap.shorten(str(error) or type(error).__name__, 240)
        raise SettingError(f"{path} does not hold weights for the backbone '{setup.backbone}': {cause}") from error


def fetch_weights_file(backbone: str, pretrained: bool | str) -> Path:
    """Return the path of the weights of `backbone`, downloading them only if they are not cached."""
    from huggingface_hub import hf_hub_download

    if path := find_local_weights(backbone, pretrained):
        return path
    if isinstance(pretrained, str):
        raise SettingError(f"pretrained={pretrained}: there is no such file. Give true, false or a weights file.")
    hint = "Set pretrained=FILE to use weights that you have, or pretrained=false to train from scratch."
    if not (repository := _get_hub_repository(backbone)):
        raise SettingError(f"No pretrained weights are published for the backbone '{backbone}'. {hint}")
    try:
        return Path(hf_hub_download(repository, HUB_FILE))
    except Exception as error:
        cause = type(error).__name__
        raise SettingError(f"Cannot download {repository} from the model hub ({cause}). {hint}") from error


def find_local_weights(backbone: str, pretrained: bool | str) -> Path | None:
    """Return the path of the weights of `backbone` if they are on this machine, or None."""
    from huggingface_hub import try_to_load_from_cache

    if isinstance(pretrained, str):
        return Path(pretrained) if Path(pretrained).is_file() else None
    with suppress(SettingError):  # a custom detector may use a backbone that timm lacks
        if pretrained and (repository := _get_hub_repository(backbone)):
            cached = try_to_load_from_cache(repository, HUB_FILE)
            return Path(cached) if isinstance(cached, str) else None
    return None


def _get_hub_repository(backbone: str) -> str | None:
    import timm

    pretrained_config = timm.models.get_pretrained_cfg(_resolve_backbone_name(backbone))
    return pretrained_config.hf_hub_id if pretrained_config else None


def _load_strictly(load_network: Callable[[], nn.Module]) -> nn.Module:
    """Return `load_network()`, or raise ValueError if the weights file lacks any of its floating-point tensors.

    timm loads non-strictly when it drops the classifier and does not return the missing keys, so a hook checks each
    layer.
    """
    missing: set[Tensor] = set()

    def record_missing(layer: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        missing.update(
            tensor for key, tensor in layer.state_dict(keep_vars=True).items() if prefix + key not in state_dict
        )

    def register_hook(_parent: nn.Module, _name: str, layer: nn.Module | None) -> None:
        if layer is not None:
            hooks.enter_context(layer.register_load_state_dict_pre_hook(record_missing))

    with ExitStack() as hooks, register_module_module_registration_hook(register_hook):
        network = load_network()
    required = {key: tensor for key, tensor in network.state_dict(keep_vars=True).items() if tensor.is_floating_point()}
    if missing_keys := [key for key, tensor in required.items() if tensor in missing]:
        raise ValueError(f"it lacks {len(missing_keys)} of the {len(required)} tensors, such as '{missing_keys[0]}'")
    return network


def _resolve_backbone_name(backbone: str) -> str:
    import timm

    if backbone in YOLO_BACKBONES:
        return backbone
    architecture, _, tag = backbone.partition(".")
    if timm.is_model(architecture) and (not tag or backbone in timm.list_pretrained(f"{architecture}.*")):
        return CLASSIC_WEIGHTS.get(backbone, backbone)
    close_matches = difflib.get_close_matches(
        backbone, timm.list_pretrained() if tag else [*timm.list_models(), *YOLO_BACKBONES], n=1
    )
    hint = (
        f"Did you mean '{close_matches[0]}'?" if close_matches else "Backbones are named as in timm, such as resnet50."
    )
    raise SettingError(f"There is no backbone '{backbone}'. {hint}")
