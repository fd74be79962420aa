"""Completing a config that release 0.1.0 stored. Unlike `migration`, this does not import torch."""

from collections.abc import Mapping
from typing import Any

# The settings that 0.1.0 lacked, with the values that give its behavior.
LEGACY_SETTINGS = {"feature_norm": False, "ignore_crowd": False}
# Later settings whose default in the schema, unlike those above in the recipes, is that behavior.
LATER_DEFAULTS = {"repeat_threshold": 0.0, "augment.transform": None, "augment.scale_distribution": "log_uniform"} | {
    f"augment.{name}": 0
    for name in ("vertical_flip", "translate", "rotate", "shear", "mosaic", "mixup", "unmixed_epochs")
}


def upgrade_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flat config `stored` with the settings that 0.1.0 implied. A study's keys have a prefix."""
    prefixes = [key.removesuffix("detector.name") for key in stored if key.endswith("detector.name")]
    implied = LEGACY_SETTINGS | LATER_DEFAULTS
    return {prefix + key: value for prefix in prefixes for key, value in implied.items()} | dict(stored)
