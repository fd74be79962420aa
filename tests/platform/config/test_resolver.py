import pytest

from detlab.api.detectors import detectors
from detlab.config.overrides import parse_overrides
from detlab.config.resolver import parse_flat_config, resolve_config
from detlab.errors import INPUT_ERRORS, UsageError
from detlab_detectors.catalogue import CATALOGUE


def resolve_overrides(*overrides, detector="fcos"):
    return resolve_config(detector, settings=parse_overrides(overrides))


def test_resolve_config_later_layers_override_earlier_ones(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("epochs: 3\nweight_decay: 1e-3\ndetector:\n  box_weight: 2\n  gamma: 1.5\naugment.flip: 0\n")
    flat = resolve_config("fcos", "paper", file, {"epochs": 5, "detector.gamma": 1}).to_flat_dict()
    keys = ["seed", "optimizer", "weight_decay", "detector.box_weight", "augment.flip", "epochs", "detector.gamma"]
    assert [flat[key] for key in keys] == [0, "sgd", 0.001, 2, 0, 5, 1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_resolve_config_reads_windows_encodings_and_line_endings(tmp_path, encoding):
    file = tmp_path / "config.yaml"
    file.write_bytes("detector: centernet  # größer\r\nepochs: 3 \r\n\r\n".encode(encoding))
    assert resolve_config(None, file=file) == resolve_config("centernet", settings={"epochs": 3})


def test_resolve_config_accepts_no_break_space_and_rejects_legacy_encoding(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_bytes("detector: fcos\nepochs:\N{NO-BREAK SPACE}3".encode())
    assert resolve_config(None, file=file).epochs == 3
    file.write_bytes("detector: fcos\n# größer".encode("cp1252"))
    with pytest.raises(UsageError, match=r"config\.yaml: line 2 is not in the UTF-8 encoding"):
        resolve_config(None, file=file)


def test_overrides_are_coerced_to_field_types():
    config = resolve_overrides(
        "lr=1e-3", "image_size=480X640", "augment.scale=0.5,1.5", "test.scales=2", "ema=False", "clip_norm=null"
    )
    assert (config.lr, config.size, config.augment.scale) == (0.001, (480, 640), (0.5, 1.5))
    assert (config.test.scales, config.ema, config.clip_norm) == ((2,), False, None)
    assert resolve_overrides("pretrained=weights/r50.safetensors").pretrained == "weights/r50.safetensors"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epoch=3", "no setting 'epoch'. Did you mean 'epochs'?"),
        ("box_weight=3", "Did you mean 'detector.box_weight'?"),
        ("detector.box_wieght=3", "Did you mean 'detector.box_weight'?"),
        ("learning_rate=0.1", "Did you mean 'lr'?"),
        ("num_classes=3", "The classes are read from the dataset."),
        ("epochs=0", "epochs=0: Input should be greater than or equal to 1"),
        ("epochs=yes", "not a boolean"),
        ("lr=.nan", "lr=nan: "),
        ("optimizer=adam", "'adamw' or 'sgd'"),
        ("image_size=big", "image_size=big: must be a side such as 512"),
        ("augment.scale=2,1", "augment.scale=[2, 1]: the minimum scale must not exceed the maximum"),
        ("detector.alpha=2", "detector.alpha=2: Input should be less than 1"),
        ("detector.nms_iou=2", "detector.nms_iou=2: Input should be less than or equal to 1"),
        ("epochs", "should be KEY=VALUE"),
    ],
)
def test_invalid_override_is_rejected_with_hint(override, message):
    with pytest.raises(UsageError) as error:
        resolve_overrides(override)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "Did you mean 'epochs'"),
        ("a: [", "not valid YAML"),
        ("- 1", "key: value"),
        ("detector: ssd", "for ssd"),
    ],
)
def test_invalid_config_file_error_names_file(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UsageError, match=f"config.yaml.*{message}"):
        resolve_config("fcos", file=tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("name", "message"),
    [("fcso", "Did you mean 'fcos'"), ("nowhere:Net", "Cannot import"), ("json:loads", "no subclass")],
)
def test_resolve_config_rejects_unknown_detector(name, message):
    with pytest.raises(INPUT_ERRORS, match=message):
        resolve_config(name)


def test_peak_lr_scales_with_batch_size_unless_lr_is_set():
    assert resolve_overrides("batch_size=64", "base_lr=0.001").peak_lr == pytest.approx(0.002)
    assert resolve_overrides("batch_size=64", "optimizer=sgd", "base_lr=0.01").peak_lr == pytest.approx(0.04)
    assert resolve_overrides("batch_size=64", "lr=0.5").peak_lr == 0.5


def test_every_recipe_is_valid_and_round_trips_through_flat_dict():
    detector_infos = detectors()
    assert [detector.name for detector in detector_infos] == list(CATALOGUE)
    for detector in detector_infos:
        assert {"default", "paper"} <= set(detector.recipes)
        assert all(setting.description for setting in detector.settings)
        for recipe in detector.recipes:
            config = resolve_config(detector.name, recipe)
            assert parse_flat_config(config.to_flat_dict()) == config
