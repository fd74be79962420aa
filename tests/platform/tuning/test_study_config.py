import pytest
import yaml

from detlab.config.resolver import resolve_config
from detlab.errors import UsageError
from detlab.tuning.study_config import PROTOCOL_KEYS, resolve_entries
from detlab_detectors.catalogue import CATALOGUE


def write_config_file(path, **settings):
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump({"detector.name": "fcos", **settings}))
    return path


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_resolve_entries_gives_all_detectors_one_protocol(recipe):
    configs = resolve_entries(list(CATALOGUE), recipe, {"epochs": 3})
    (protocol,) = {str([config.to_flat_dict()[key] for key in PROTOCOL_KEYS]) for config in configs.values()}
    assert protocol.startswith("['resnet50', True, 1, True, 512, 3, 16")
    assert configs["ssd"].base_lr == resolve_config("ssd", recipe).base_lr != configs["fcos"].base_lr


def test_resolve_entries_shares_only_protocol_keys_of_file(tmp_path):
    best = write_config_file(tmp_path / "fcos-search-1" / "best.yaml", backbone="resnet18", image_size=160, lr=0.002)
    configs = resolve_entries(["centernet", str(best)], "default", {"image_size": 256})
    assert {label: (config.backbone, config.image_size, config.lr) for label, config in configs.items()} == {
        "centernet": ("resnet18", 256, None),
        "fcos-search-1": ("resnet18", 256, 0.002),
    }


def test_resolve_entries_rejects_conflicting_files_unless_overridden(tmp_path):
    files = [
        write_config_file(tmp_path / "short -- one.yaml", epochs=2),
        write_config_file(tmp_path / "long.yaml", epochs=20),
    ]
    with pytest.raises(
        UsageError, match=r"epochs must be equal for all entries, but is 2 in .*one\.yaml, 20 in .*long\.yaml"
    ):
        resolve_entries(files, "default", {})
    configs = resolve_entries(files, "default", {"epochs": 5})
    assert {label: config.epochs for label, config in configs.items()} == {"short-one": 5, "long": 5}


def test_resolve_entries_applies_detector_setting_only_where_defined():
    configs = resolve_entries(["fcos", "retinanet"], "default", {"detector.anchor_scale": 2})
    assert [config.detector.get("anchor_scale") for config in configs.values()] == [None, 2]
    with pytest.raises(UsageError, match=r"no setting 'detector\.anchor_scal'"):
        resolve_entries(["fcos", "retinanet"], "default", {"detector.anchor_scal": 2})


def test_resolve_entries_rejects_duplicate_entry():
    with pytest.raises(UsageError, match="Two entries have the label 'fcos'"):
        resolve_entries(["fcos", "fcos"], "default", {})
