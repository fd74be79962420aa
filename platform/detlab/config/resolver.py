"""Resolving a config from layers: the defaults, then a recipe, then a YAML file, then overrides."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from detlab.config.files import read_yaml
from detlab.config.migration import RecipeLookup, Recipes, get_legacy_recipes, is_legacy_file
from detlab.config.schema import TrainConfig, flatten_settings
from detlab.errors import UsageError
from detlab_detectors.catalogue import get_detector_class
from detlab_detectors.recipes import DEFAULT_TRAINING

Settings = Mapping[str, Any]
# Keys that other frameworks use, with their equivalents. They are suggested, not accepted.
EQUIVALENT_KEYS = {"learning_rate": "lr", "batch": "batch_size", "imgsz": "image_size"}


def get_detector_recipes(detector: str) -> Recipes:
    return {"default": DEFAULT_TRAINING} | get_detector_class(detector).recipes


def resolve_config(
    detector: str | None,
    recipe: str = "default",
    file: str | Path | None = None,
    settings: Settings | None = None,
    get_recipes: RecipeLookup = get_detector_recipes,
) -> TrainConfig:
    """Return the validated config of `recipe`, overridden by `file` and then by `settings`.

    `detector` may be None if `file` names one. A `file` that 0.1.0 saved is completed by that release's recipes.
    """
    file_settings = flatten_settings(read_yaml(Path(file))) if file else {}
    if is_legacy_file(file_settings):
        get_recipes = get_legacy_recipes
    file_detector = file_settings.pop("detector.name", None) or file_settings.pop("detector", None)
    if detector and file_detector and detector != file_detector:
        raise UsageError(f"{file} is a config for {file_detector}, not for {detector}.")
    if not (name := detector or file_detector):
        raise UsageError(f"{file} does not name a detector. Add a line such as `detector.name: fcos`.")
    recipes = get_recipes(str(name))
    if recipe not in recipes:
        raise UsageError(f"{name} has no recipe '{recipe}'. Available recipes: {', '.join(recipes)}.")
    overrides = flatten_settings(settings or {})
    origins = {key: f"{file}: " for key in file_settings if key not in overrides}
    return _validate_settings(str(name), recipes[recipe] | file_settings | overrides, origins)


def apply_overrides(config: TrainConfig, settings: Settings) -> TrainConfig:
    return parse_flat_config(config.to_flat_dict() | flatten_settings(settings))


def parse_flat_config(settings: Settings) -> TrainConfig:
    """Return the validated config of the flat `settings`. This is the inverse of `TrainConfig.to_flat_dict`."""
    other_settings = {key: value for key, value in settings.items() if key != "detector.name"}
    return _validate_settings(settings["detector.name"], other_settings, {})


def get_config_fields(detector: str) -> dict[str, FieldInfo]:
    """Return the fields of a config for `detector`, by dotted key."""
    fields = {f"detector.{key}": field for key, field in get_detector_class(detector).Config.model_fields.items()}
    for key, field in TrainConfig.model_fields.items():
        if isinstance(field.default, BaseModel):
            fields |= {f"{key}.{name}": subfield for name, subfield in type(field.default).model_fields.items()}
        elif key != "detector":
            fields[key] = field
    return fields


def _validate_settings(detector: str, settings: dict[str, Any], origins: dict[str, str]) -> TrainConfig:
    """Build the config of the flat `settings`. An error about a key starts with its entry in `origins`."""
    fields = get_config_fields(detector)
    nested: dict[str, Any] = {"detector": {}}
    for key, value in settings.items():
        if key not in fields:
            raise UsageError(f"{origins.get(key, '')}{detector} has no setting '{key}'. {_suggest_key(key, fields)}")
        if isinstance(value, bool) and not _accepts_type(fields[key], bool):  # pydantic would read `epochs: yes` as 1
            raise UsageError(f"{origins.get(key, '')}{key}={value}: this setting is not a boolean.")
        if isinstance(value, int | float) and _accepts_type(fields[key], tuple):
            value = [value]
        section_name, _, name = key.rpartition(".")
        section = nested.setdefault(section_name, {}) if section_name else nested
        section[name] = str(value) if isinstance(value, Path) else value

    def validate_section(model: type[BaseModel], values: dict[str, Any], prefix: str) -> Any:
        try:
            return model.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            paths = (prefix + ".".join(map(str, first_error["loc"][:depth])) for depth in (2, 1))
            key = next((path for path in paths if path in settings), None)
            cause = first_error["msg"].removeprefix("Value error, ")
            raise UsageError(f"{origins.get(key, '')}{key}={settings[key]}: {cause}." if key else cause) from error

    detector_config = validate_section(get_detector_class(detector).Config, nested["detector"], "detector.")
    config = validate_section(TrainConfig, nested | {"detector": {"name": detector}}, "")
    return config.with_detector_config(detector_config)


def _accepts_type(field: FieldInfo, value_type: type) -> bool:
    annotations = (field.annotation, *getattr(field.annotation, "__args__", ()))
    return any(value_type in (annotation, get_origin(annotation)) for annotation in annotations)


def _suggest_key(key: str, fields: Mapping[str, FieldInfo]) -> str:
    if key.removeprefix("detector.") in ("num_classes", "classes", "nc"):
        return "The classes are read from the dataset."
    suffix = EQUIVALENT_KEYS.get(key, key.rpartition(".")[2])
    suffix_matches = [candidate for candidate in fields if candidate.rpartition(".")[2] == suffix]
    matches = suffix_matches or difflib.get_close_matches(key, fields, n=1, cutoff=0)
    return f"Did you mean '{matches[0]}'?"
