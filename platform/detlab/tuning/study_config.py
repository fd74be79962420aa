"""Resolving a study's entries to configs with one shared protocol, so that only the detectors differ."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detlab.config.files import read_yaml
from detlab.config.migration import RecipeLookup
from detlab.config.resolver import Settings, apply_overrides, get_config_fields, get_detector_recipes
from detlab.config.schema import TrainConfig, flatten_settings
from detlab.errors import UsageError
from detlab.run_store.info import get_run_name_prefix
from detlab.training.preflight import make_paths_absolute, resolve_train_config
from detlab.tuning.results import BEST_CONFIG_FILE

PROTOCOL_KEYS = (
    *("backbone", "pretrained", "frozen_stages", "frozen_norm", "image_size"),
    *("epochs", "batch_size", "schedule", "decay_at", "warmup_steps", "patience", "seed"),
    *("metric", "validate_every", "test.flip", "test.scales", "detector.max_detections"),
)


def read_shared_settings(file: str | Path | None, settings: Settings) -> dict[str, Any]:
    """Return the flat settings for all entries: those of the `--config` `file`, overridden by `settings`."""
    file_settings = flatten_settings(read_yaml(Path(file))) if file else {}
    if "detector.name" in file_settings or "detector" in file_settings:
        raise UsageError(f"{file} names a detector, but --config applies to all entries. Pass it as an entry instead.")
    return file_settings | flatten_settings(settings)


def resolve_entries(
    entries: Sequence[str | Path],
    recipe: str,
    settings: Settings,
    get_recipes: RecipeLookup = get_detector_recipes,
    storage: str | Path | None = None,
) -> dict[str, TrainConfig]:
    """Return the configs of `entries` by label. Each of the flat `settings` applies to the entries with that key."""
    if len(entries) < 2:
        raise UsageError(f"A study needs two or more entries (detectors or config files), but got {len(entries)}.")
    files = [Path(entry) if _is_config_file(entry) else None for entry in entries]
    configs = [
        resolve_train_config(None if file else str(entry), recipe, file, {}, get_recipes, storage)
        for entry, file in zip(entries, files, strict=True)
    ]
    labels = [_make_label(config, file) for config, file in zip(configs, files, strict=True)]
    for label in labels:
        if labels.count(label) > 1:
            raise UsageError(f"Two entries have the label '{label}'. Pass each once, and give files distinct names.")

    settings_by_file = {file: flatten_settings(read_yaml(file)) for file in files if file}
    protocol = {
        key: _resolve_protocol_value(key, configs, files, settings_by_file)
        for key in PROTOCOL_KEYS
        if key not in settings
    }
    all_keys = {key for config in configs for key in get_config_fields(config.detector_name)}
    resolved = {}
    for label, config in zip(labels, configs, strict=True):
        # A key that no entry has is kept, so that `apply_overrides` rejects it.
        inapplicable_keys = all_keys - get_config_fields(config.detector_name).keys()
        entry_settings = {key: value for key, value in settings.items() if key not in inapplicable_keys}
        resolved[label] = make_paths_absolute(apply_overrides(config, protocol | entry_settings), storage)
    return resolved


def _resolve_protocol_value(
    key: str, configs: Sequence[TrainConfig], files: Sequence[Path | None], settings_by_file: dict[Path, dict[str, Any]]
) -> Any:
    """Return the value of `key` in the entries' files, else in their recipes if those agree, else the default."""
    values = [config.to_flat_dict()[key] for config in configs]
    explicit = [
        (file, value) for file, value in zip(files, values, strict=True) if file and key in settings_by_file[file]
    ]
    if any(value != explicit[0][1] for _, value in explicit):
        conflict = ", ".join(f"{value} in {file}" for file, value in explicit)
        raise UsageError(f"{key} must be equal for all entries, but is {conflict}. Override it with {key}=VALUE.")
    if explicit:
        return explicit[0][1]
    if values.count(values[0]) == len(values):
        return values[0]
    return get_config_fields(configs[0].detector_name)[key].default


def _is_config_file(entry: str | Path) -> bool:
    return isinstance(entry, Path) or "/" in entry or entry.endswith((".yaml", ".yml", ".json"))


def _make_label(config: TrainConfig, file: Path | None) -> str:
    """Return an entry's label, which is valid within a run name. A search's best.yaml takes the search's name."""
    name = file.stem if file else get_run_name_prefix(config)
    if file and file.name == BEST_CONFIG_FILE:
        name = file.resolve().parent.name
    return re.sub(r"[^\w.+=]+", "-", name)[:40].strip("-") or get_run_name_prefix(config)
