"""Everything in the interface of release 0.1.0 still exists and is unchanged. Additions are allowed."""

import pytest

from detlab.config.resolver import resolve_config
from tests.compatibility import snapshots
from tests.compatibility.release import MIN_LOSS_TOLERANCE, read_json

# Settings added since the release, with the values that give the released behavior.
ADDED_SETTINGS = {"feature_norm": False, "ignore_crowd": False}
RECIPE_SETTINGS = read_json("snapshots/recipe_settings.json")
STATE_DICTS = read_json("snapshots/state_dicts.json")
LOSS_CURVES = read_json("snapshots/loss_curves.json")
# Relative, by step. Each optimizer step amplifies rounding: AVX2 and AVX-512 differ by up to 3e-7, 1e-4, 1e-3, 2e-2.
STEP_TOLERANCES = (1e-4, 2e-3, 1e-2, 1e-1)


def find_missing_names(expected, actual):
    return [(group, name) for group, names in expected.items() for name in names if name not in actual[group]]


@pytest.mark.parametrize(
    ("snapshot_name", "list_names"),
    [
        ("cli_options", snapshots.list_cli_options),
        ("config_keys", snapshots.list_config_keys),
        ("recipe_names", snapshots.list_recipe_names),
        ("event_fields", snapshots.list_event_fields),
        ("finding_kinds", snapshots.list_finding_kinds),
    ],
)
def test_interface_keeps_released_names(snapshot_name, list_names):
    expected, actual = read_json(f"snapshots/{snapshot_name}.json"), list_names()
    assert expected.keys() <= actual.keys()
    assert find_missing_names(expected, actual) == []


@pytest.mark.parametrize(
    ("snapshot_name", "list_names"),
    [("keywords", snapshots.list_keywords), ("result_fields", snapshots.list_result_fields)],
)
def test_public_functions_keep_released_names(snapshot_name, list_names):
    expected = read_json(f"snapshots/{snapshot_name}.json")
    assert find_missing_names(expected, {function_name: list_names(function_name) for function_name in expected}) == []


@pytest.mark.parametrize("case", [case for case in RECIPE_SETTINGS if "/paper" in case])
def test_paper_recipe_resolves_to_released_settings(case):
    expected, actual = RECIPE_SETTINGS[case] | ADDED_SETTINGS, resolve_config(*case.split("/")).to_flat_dict()
    assert {key: actual[key] for key in expected} == expected


@pytest.mark.parametrize("case", STATE_DICTS)
def test_state_dict_with_released_settings_keeps_keys_and_shapes(case):
    assert snapshots.describe_state_dict(RECIPE_SETTINGS[case] | ADDED_SETTINGS) == STATE_DICTS[case]


@pytest.mark.parametrize("detector_name", LOSS_CURVES)
def test_training_with_released_settings_matches_loss_curve(detector_name, tmp_path):
    expected = LOSS_CURVES[detector_name]
    actual = snapshots.compute_loss_curve(expected["config"] | ADDED_SETTINGS, tmp_path)
    for losses, expected_losses, step_tolerance in zip(actual, expected["losses"], STEP_TOLERANCES, strict=True):
        tolerance = max(step_tolerance, MIN_LOSS_TOLERANCE)
        assert losses == pytest.approx(expected_losses, rel=tolerance, abs=0.02 * tolerance)
