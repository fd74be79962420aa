"""The settings in which entries differ, and those that confound a comparison of detectors."""

import json
from dataclasses import dataclass
from typing import Any

from detlab.comparison.run_data import RunData, format_option_differences
from detlab_pipelines.findings import format_names

# Runs and checkpoints that were stored without `note_kinds` have only this text. It is data: never reword it.
LEGACY_EXTREMES_NOTE = "Extreme points are approximated"
# The confound kinds of the settings in which the detectors' default recipes differ by design.
RECIPE_CONFOUNDS = {"optimizer": "optimizer", "feature_norm": "feature normalization"}


@dataclass(frozen=True)
class Confound:
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


def find_confounds(a: RunData, b: RunData, is_limited: bool) -> list[Confound]:
    """Return the conditions in which `a` differs from `b`. `is_limited` is whether either reaches `max_detections`."""
    confounds, conditions_a, conditions_b = [], _describe_conditions(a), _describe_conditions(b)
    for kind in conditions_a:
        value_pairs = zip(conditions_a[kind], conditions_b[kind], strict=True)
        if differing := [(value_a, value_b) for value_a, value_b in value_pairs if value_a != value_b]:
            values_a, values_b = zip(*differing, strict=True)
            confounds.append(Confound(kind, f"{', '.join(values_a)} against {', '.join(values_b)}"))
    for key, kind in RECIPE_CONFOUNDS.items():
        if a.config[key] != b.config[key] and not _are_detector_defaults(a, b, key):
            value_a, value_b = (str(run.config[key]).lower() for run in (a, b))
            confounds.append(Confound(kind, f"{value_a} against {value_b}"))
    limit_a, limit_b = (run.config["detector.max_detections"] for run in (a, b))
    if is_limited and limit_a != limit_b:
        confounds.append(Confound("detection limit", f"{limit_a:,} against {limit_b:,}"))
    if a.source.fingerprint != b.source.fingerprint:
        confounds.append(Confound("training data", _describe_data_difference(a, b)))
    if keys := [key for key, value in a.config.items() if key.startswith("augment.") and value != b.config.get(key)]:
        confounds.append(Confound("augmentation", format_names(keys)))
    if detectors := [run.config["detector.name"] for run in (a, b) if _has_approximated_extremes(run)]:
        detail = f"{format_names(dict.fromkeys(detectors))} learned from boxes, not masks"
        confounds.append(Confound("extreme points approximated", detail))
    return confounds


def _describe_conditions(run: RunData) -> dict[str, list[str]]:
    config, metadata = run.config, run.metadata
    stopped_early = run.summary.ended.status == "stopped early"
    weights = {True: "pretrained", False: "not pretrained"}.get(config["pretrained"], f"from {config['pretrained']}")
    return {
        "backbone": [config["backbone"], weights],
        "starting point": [f"fine-tuned from {config['init']}" if config.get("init") else "no earlier run"],
        "input size": [metadata["canvases"]],
        "schedule": [
            f"{config['epochs']} epochs",
            f"batch {config['batch_size']}",
            f"{config['schedule']} decay",
            "stopped early" if stopped_early else "run to its end",
        ],
        "class balancing": [f"repeat_threshold={config['repeat_threshold']:g}"],
        "test augmentation": ["flipped" if config["test.flip"] else "not flipped", f"scales {metadata['test_scales']}"],
    }


def _are_detector_defaults(a: RunData, b: RunData, key: str) -> bool:
    """Return whether `key` differs only because the runs have different detectors, each with its default recipe."""
    return a.config["detector.name"] != b.config["detector.name"] and all(
        run.summary.started.default_recipe.get(key) == run.config[key] for run in (a, b)
    )


def _describe_data_difference(a: RunData, b: RunData) -> str:
    details = [format_option_differences(a, b)]
    if a.dataset and b.dataset:
        if a.dataset.train_digest != b.dataset.train_digest:
            details.append(
                f"different images ({a.dataset.train_image_count:,} against {b.dataset.train_image_count:,})"
            )
        mapping_a, mapping_b = a.dataset.class_mapping, b.dataset.class_mapping
        if names := format_names(name for name, target in mapping_a.items() if mapping_b.get(name, target) != target):
            details.append(f"different mapping of {names}")
    fingerprints = f"fingerprint {a.source.fingerprint[:8]} against fingerprint {b.source.fingerprint[:8]}"
    return ", ".join(filter(None, details)) or fingerprints


def _has_approximated_extremes(run: RunData) -> bool:
    started = run.summary.started
    has_legacy_note = any(note.startswith(LEGACY_EXTREMES_NOTE) for note in started.notes)
    return "approximated_extremes" in started.note_kinds or has_legacy_note


def find_differing_settings(groups: dict[str, list[RunData]]) -> dict[str, dict[str, Any]]:
    """Return the settings that differ between the entries of `groups`, by entry name.

    A key that only some entries have is included only if its values differ among those entries.
    """
    configs = {name: _get_entry_settings(runs) for name, runs in groups.items()}
    values_by_key: dict[str, set[str]] = {}
    for config in configs.values():
        for key, value in config.items():
            values_by_key.setdefault(key, set()).add(json.dumps(value))
    differing = [key for key, values in values_by_key.items() if len(values) > 1]
    return {name: {key: config[key] for key in differing if key in config} for name, config in configs.items()}


def _get_entry_settings(runs: list[RunData]) -> dict[str, Any]:
    first_run, seeds = runs[0], sorted(run.config["seed"] for run in runs)
    data_options = {f"data.{key}": value for key, value in first_run.data_options.items()}
    return (
        first_run.config
        | data_options
        | {"seed": seeds if len(seeds) > 1 else seeds[0], "detlab version": first_run.source.code}
    )
