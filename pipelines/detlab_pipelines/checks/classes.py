"""Unification of the classes of all splits and sources by name."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detlab_pipelines.errors import DataError
from detlab_pipelines.findings import FindingKind, Findings, format_names
from detlab_pipelines.formats.annotation_set import RawAnnotations
from detlab_pipelines.formats.discovery import SplitAssignment
from detlab_pipelines.ground_truth import Category, SourceId, Split
from detlab_pipelines.name_matching import find_case_sensitive_keys, normalize_class_name
from detlab_pipelines.source import Source

DROPPED = -2  # label of a class removed by --keep or --drop; -1 is the label of an unknown class
_ID_PRIORITY: tuple[Split, ...] = ("val", "test", "train")  # predictions are mostly made on val

AssignedAnnotations = Sequence[tuple[SplitAssignment, RawAnnotations]]


class UnifiedClasses(NamedTuple):
    categories: list[Category]  # sorted by name
    mapping: dict[str, str | None]  # each class name in the source to its final name; None if dropped


def unify_classes(
    assigned: AssignedAnnotations, source: Source, findings: Findings
) -> tuple[UnifiedClasses, list[np.ndarray]]:
    """Return the classes, and each annotation set's labels as indices into their categories."""
    canonical_names = _resolve_spellings(assigned, findings)
    renamed = _apply_class_options(sorted(set(canonical_names.values())), source)
    final_names = {raw_name: renamed.get(name) for raw_name, name in canonical_names.items()}
    names = sorted(set(renamed.values()), key=lambda name: (name.casefold(), name))
    name_to_label = {name: index for index, name in enumerate(names)}
    labels = [
        np.array(
            [*(name_to_label.get(final_names[category.name] or "", DROPPED) for category in annotations.classes), -1]
        )[annotations.labels]
        for _, annotations in assigned
    ]
    ids = {
        split: _assign_ids(assigned, final_names, names, split)
        for split in _ID_PRIORITY
        if any(assignment.split == split for assignment, _ in assigned)
    }
    first, *others = ids or _ID_PRIORITY
    categories = [
        Category(
            name=name,
            id=id,
            other_ids=tuple(
                (other_split, ids[other_split][name]) for other_split in others if ids[other_split][name] != id
            ),
        )
        for name, id in ids.get(first, {}).items()
    ]
    mapping = {normalize_class_name(raw_name): final_names[raw_name] for raw_name in sorted(final_names)}
    return UnifiedClasses(categories, mapping), labels


def _resolve_spellings(assigned: AssignedAnnotations, findings: Findings) -> dict[str, str]:
    """Map raw names to canonical ones. Case is significant only for single letters, or if one list has both forms."""
    spelling_counts: dict[str, Counter[str]] = defaultdict(Counter)
    first_occurrences: dict[str, tuple[SplitAssignment, RawAnnotations, int]] = {}
    case_sensitive_keys = set()
    for assignment, annotations in assigned:
        counts = np.bincount(annotations.labels + 1, minlength=len(annotations.classes) + 1)[1:]
        for label, category in enumerate(annotations.classes):
            name = normalize_class_name(category.name)
            spelling_counts[name.casefold()][name] += int(counts[label])
            first_occurrences.setdefault(name, (assignment, annotations, label))
        if annotations.classes_are_declared:
            case_sensitive_keys |= find_case_sensitive_keys(category.name for category in annotations.classes)

    resolved = {}
    for key, spellings in spelling_counts.items():
        preferred = min(spellings, key=lambda name: (-spellings[name], name))
        for name in spellings:
            resolved[name] = name if key in case_sensitive_keys or len(key) == 1 else preferred
            if resolved[name] != name:
                assignment, annotations, label = first_occurrences[name]
                boxes = np.flatnonzero(annotations.labels == label)
                file = annotations.describe_box(int(boxes[0]))[0] if len(boxes) else assignment.origin
                findings.add(FindingKind.CLASS_SPELLING, file, f"'{name}' is read as '{preferred}'")
    return {
        category.name: resolved[normalize_class_name(category.name)]
        for _, annotations in assigned
        for category in annotations.classes
    }


def _apply_class_options(names: list[str], source: Source) -> dict[str, str]:
    """Map each retained class to its final name. --keep and --drop accept names from before or after --merge."""
    renamed = {name: name for name in names}
    for rule in source.merge:
        old_names, _, requested_name = rule.rpartition("=")
        merged = _parse_class_names([old_names], sorted({*names, *renamed.values()}), "--merge")
        changes_only_case = (
            normalize_class_name(old_names).casefold() == normalize_class_name(requested_name).casefold()
        )
        existing = [] if changes_only_case else _match_classes(requested_name, names)
        target = existing[0] if existing else normalize_class_name(requested_name)
        renamed = {name: target if {name, new_name} & merged else new_name for name, new_name in renamed.items()}
    known_names = sorted({*names, *renamed.values()})
    keep = _parse_class_names(source.keep, known_names, "--keep") or set(known_names)
    drop = _parse_class_names(source.drop, known_names, "--drop")
    kept = {
        name: new_name for name, new_name in renamed.items() if {name, new_name} & keep and not {name, new_name} & drop
    }
    if names and not kept:
        raise DataError(f"--keep and --drop leave no class. Available classes: {format_names(known_names, 100)}.")
    return kept


def _parse_class_names(option_values: Sequence[str], known_names: list[str], option: str) -> set[str]:
    resolved = set()
    for text in option_values:
        for name in [text] if _match_classes(text, known_names) else text.split(","):  # a name may contain a comma
            if not _match_classes(name, known_names):
                raise DataError(
                    f"{option}: unknown class '{name.strip()}'. Available classes: {format_names(known_names, 100)}."
                )
            resolved.update(_match_classes(name, known_names))
    return resolved


def _match_classes(name: str, known_names: list[str]) -> list[str]:
    name = normalize_class_name(name)
    return [name] if name in known_names else [other for other in known_names if other.casefold() == name.casefold()]


def _assign_ids(
    assigned: AssignedAnnotations, final_names: dict[str, str | None], names: list[str], split: Split
) -> dict[str, SourceId]:
    """Return a unique id for each class, preferring the id in the annotations of `split`."""
    candidates: list[Category] = []
    for _, annotations in sorted(
        assigned, key=lambda pair: (pair[0].split != split, _ID_PRIORITY.index(pair[0].split))
    ):
        # Among merged classes, the one that kept its name supplies the id.
        candidates += sorted(
            annotations.classes, key=lambda category: (category.name != final_names[category.name], str(category.id))
        )
    ids: dict[str, SourceId] = {}
    used_ids = set()
    for category in candidates:
        name = final_names[category.name]
        id = name if category.id == category.name else category.id
        if name is not None and id is not None and name not in ids and id not in used_ids:
            ids[name] = id
            used_ids.add(id)
    next_id = 1 + max((category.id for category in candidates if isinstance(category.id, int)), default=0)
    ids |= {name: next_id + index for index, name in enumerate(name for name in names if name not in ids)}
    return {name: ids[name] for name in names}
