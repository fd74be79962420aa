"""`detlab.detectors`: the available detectors and their settings."""

import sys
from dataclasses import dataclass
from typing import Any

from detlab.config.resolver import get_config_fields, get_detector_recipes, resolve_config
from detlab_detectors.catalogue import CATALOGUE, get_detector_class
from detlab_detectors.settings import SearchSpace


@dataclass(frozen=True)
class Setting:
    key: str
    default: Any
    kind: str | None  # value, shape or decoding for a `detector.*` key, otherwise None
    description: str | None


@dataclass(frozen=True)
class DetectorInfo:
    name: str
    family: str
    idea: str  # the first paragraph of the detector module's docstring
    recipes: list[str]
    search: SearchSpace
    decoding_search: SearchSpace
    settings: list[Setting]


def detectors(name: str | None = None) -> list[DetectorInfo]:
    """Describe the detectors of the catalogue.

    Args:
        name: If given, describe only this detector.

    Returns:
        Each detector's family, summary, recipes, default search spaces, and settings with their defaults.
    """
    return [_describe_detector(detector_name) for detector_name in ([name] if name else CATALOGUE)]


def _describe_detector(name: str) -> DetectorInfo:
    detector, defaults = get_detector_class(name), resolve_config(name).to_flat_dict()
    kinds = {f"detector.{key}": detector.Config.get_kind(key) for key in detector.Config.model_fields}
    first_paragraph = (sys.modules[detector.__module__].__doc__ or "").partition("\n\n")[0]
    return DetectorInfo(
        name=name,
        family=detector.family,
        idea=" ".join(first_paragraph.split()),
        recipes=list(get_detector_recipes(name)),
        search={f"detector.{key}": choices for key, choices in detector.search.items()},
        decoding_search={f"detector.{key}": choices for key, choices in detector.decoding_search.items()},
        settings=[
            Setting(key, defaults[key], kinds.get(key), field.description)
            for key, field in get_config_fields(name).items()
        ],
    )
