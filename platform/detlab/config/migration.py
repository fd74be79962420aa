"""Preserving the settings of runs and files that were stored under other default recipes, mainly by release 0.1.0.

A recipe is not stored, only the resolved config. The configs of 0.1.0 are those without `feature_norm`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from detlab.config.legacy_settings import LEGACY_SETTINGS, upgrade_config
from detlab_detectors.catalogue import CATALOGUE, get_detector_class

Recipes = dict[str, dict[str, Any]]  # settings by dotted key, by recipe name
RecipeLookup = Callable[[str], Recipes]  # takes a detector's name

# The recipes of 0.1.0 that have changed since. The default recipe of every other built-in detector was empty.
LEGACY_RECIPES: dict[str, Recipes] = {
    "faster-rcnn": {"default": {"base_lr": 5e-4}},
    "ssd": {"default": {"base_lr": 5e-4, "backbone_lr_factor": 0.4, "detector.max_detections": 200}},
    "retinanet": {"default": {"detector.tower_depth": 2}},
    "foveabox": {"default": {"detector.tower_depth": 2}},
    "fsaf": {"default": {"detector.tower_depth": 2}, "joint": {"detector.tower_depth": 2, "detector.joint": True}},
}
# Every config that 0.1.0 saved has these keys. A handwritten file is unlikely to have all of them.
LEGACY_KEYS = {
    *("detector.name", "backbone", "pretrained", "init", "frozen_stages", "frozen_norm", "image_size", "epochs"),
    *("batch_size", "accumulate", "seed", "optimizer", "lr", "base_lr", "backbone_lr_factor", "momentum"),
    *("weight_decay", "schedule", "decay_at", "warmup_steps", "clip_norm", "ema", "metric", "validate_every"),
}


def get_legacy_recipes(detector: str) -> Recipes:
    """Return the recipes that `detector` had in 0.1.0. A user's subclass may inherit those of a built-in detector."""
    detector_class = get_detector_class(detector)
    recipes: Recipes = {"default": {}} | detector_class.recipes
    for name in CATALOGUE:
        if get_detector_class(name).recipes is detector_class.recipes:
            recipes |= {"default": {}} | LEGACY_RECIPES.get(name, {})
    max_detections = detector_class.Config.model_fields["max_detections"].default or 100
    base = LEGACY_SETTINGS | {"detector.max_detections": max_detections}
    return {name: base | recipe for name, recipe in recipes.items()}


def is_legacy_config(stored: Mapping[str, Any]) -> bool:
    """Return whether 0.1.0 wrote `stored`, the config of a run, a search or a study."""
    return any(key.endswith(tuple(LEGACY_SETTINGS)) for key in upgrade_config(stored).keys() - stored.keys())


def is_legacy_file(settings: Mapping[str, Any]) -> bool:
    """Return whether the flat `settings` of a YAML file are a complete config that 0.1.0 saved."""
    return settings.keys() >= LEGACY_KEYS and is_legacy_config(settings)


def adopt_architecture(recipes: Recipes, source: Mapping[str, Any]) -> Recipes:
    """Return `recipes` with the architecture of the flat config `source` in place of the default recipe's.

    The architecture is `feature_norm` and the default recipe's `shape` settings. Only the default recipe and the
    recipes that extend it change.
    """
    default, config_class = recipes["default"], get_detector_class(source["detector.name"]).Config
    shape_keys = {f"detector.{name}" for name in config_class.model_fields if config_class.get_kind(name) == "shape"}
    architecture = {key: source[key] for key in ("feature_norm", *(shape_keys & default.keys()))}
    return {
        name: recipe | architecture if default.items() <= recipe.items() else recipe for name, recipe in recipes.items()
    }
