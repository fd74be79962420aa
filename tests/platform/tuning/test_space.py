import pytest

from detlab.config.resolver import apply_overrides, resolve_config
from detlab.errors import UsageError
from detlab.models.dataset_stats import DatasetStats
from detlab.models.spec import ModelSpec
from detlab.tuning.preflight import get_fitted_defaults, preserves_graph
from detlab.tuning.search import SearchOptions
from detlab.tuning.space import (
    GridChoice,
    ParameterSpace,
    get_decoding_parameters,
    get_training_parameters,
    read_search_space,
)
from detlab_detectors.catalogue import CATALOGUE
from detlab_detectors.settings import Choice, Range
from tests.platform.tuning.scripted import CONFIG


def parse_space_file(tmp_path, text):
    (file := tmp_path / "space.yaml").write_text(text, encoding="utf-8-sig")
    return read_search_space(file, CONFIG)


def test_read_search_space_coerces_values_to_config_types(tmp_path):
    parameters = parse_space_file(
        tmp_path,
        """
        lr: {low: 1e-4, high: 1e-2, log: true}
        epochs: {low: 2, high: 6}
        detector:
          box_weight: {low: 1, high: 3}
        weight_decay: {choices: [1e-4, 0.0001, 0]}
        decay_at: {grid: [[0.5], [0.5, 0.9]]}
        """,
    )
    assert parameters == {
        "lr": Range(1e-4, 1e-2, log=True),
        "epochs": Range(2, 6),
        "detector.box_weight": Range(1.0, 3.0),
        "weight_decay": Choice((1e-4, 0.0)),
        "decay_at": GridChoice(([0.5], [0.5, 0.9])),
    }
    assert (type(parameters["epochs"].low), type(parameters["detector.box_weight"].low)) == (int, float)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no parameters to search"),
        ("learning_rate: {low: 1, high: 2}", "Did you mean 'lr'"),
        ("lr: [0.001, 0.01]", "Cannot parse"),
        ("lr: {min: 0.001, max: 0.01}", "Cannot parse"),
        ("lr: {choices: []}", "Cannot parse"),
        ("lr: {low: 0.1, high: 0.01}", "must be below high"),
        ("lr: {low: 0.1, high: .inf}", "finite"),
        ("weight_decay: {low: 0, high: 1, log: true}", "above 0 on a log scale"),
        ("momentum: {low: 0.5, high: 1.5}", "momentum=1.5"),
        ("optimizer: {grid: [sgd, lion]}", "optimizer=lion"),
        ("backbone: {low: resnet18, high: resnet50}", "not a numeric scalar"),
        ("seed: {low: 0, high: 9}", "select on noise"),
        ("base_lr: {low: 0.001, high: 0.01}", "no effect while lr is set"),
    ],
)
def test_read_search_space_rejects_invalid_file_and_names_it(tmp_path, text, message):
    with pytest.raises(UsageError, match=rf"space\.yaml: .*{message}"):
        parse_space_file(tmp_path, text)


@pytest.mark.parametrize("name", CATALOGUE)
def test_default_spaces_are_valid_contain_defaults_and_preserve_graph(name, shards):
    config = resolve_config(name, settings={"backbone": "resnet18", "image_size": 128})
    defaults = get_fitted_defaults(ModelSpec.from_dataset(config, DatasetStats.from_dataset(shards)))
    for parameters in (get_training_parameters(config), get_decoding_parameters(config)):
        space = ParameterSpace.from_widened_parameters(parameters, defaults)
        assert space.contains(space.defaults)
        for setting in space.iter_boundary_values():
            assert apply_overrides(config, setting).to_flat_dict() == config.to_flat_dict() | setting
            assert preserves_graph(config, *setting)


def test_default_range_widens_to_include_configured_value():
    config = resolve_config("retinanet", settings={"detector.anchor_scale": 4})
    space = ParameterSpace.from_widened_parameters(get_training_parameters(config), config.to_flat_dict())
    assert space.parameters["detector.anchor_scale"] == Range(0.5, 4, log=True)


def test_plan_search_derives_trial_count_from_grid():
    space = ParameterSpace({"a": Range(1.0, 100.0, log=True), "b": Choice(("x", "y"))}, {"a": 5.0, "b": "x"})
    plan = SearchOptions(sampler="grid").plan_search(space)
    assert plan.space.grids == {"a": (1, 10, 100), "b": ("x", "y")}
    assert plan.max_trials == SearchOptions(50, sampler="grid").plan_search(space).max_trials == 7
    with pytest.raises(UsageError, match=r"3 x 2 points and needs 7 trials with the baseline, but the limit is 6"):
        SearchOptions(6, sampler="grid").plan_search(space)
    with pytest.raises(UsageError, match="--trials N or --minutes M"):
        SearchOptions().plan_search(space)
