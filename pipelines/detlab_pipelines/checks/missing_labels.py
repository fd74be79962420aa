"""Images without a label file, which are either background or not labeled yet."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from detlab_pipelines.checks.classes import AssignedAnnotations
from detlab_pipelines.findings import FindingKind, Findings
from detlab_pipelines.formats.annotation_set import RawAnnotations
from detlab_pipelines.source import Source

_MAX_UNLABELED_FRACTION = 0.5  # of a split; beyond it, lost labels are more likely than background images
_HINT = (
    "Check that the labels are complete. If the images contain no objects, give them empty label files or pass "
    "--missing-labels background; to leave them out, pass --missing-labels skip."
)


def resolve_missing_labels(assigned: AssignedAnnotations, source: Source, findings: Findings) -> AssignedAnnotations:
    """Report the images without a label file, and return the non-empty sets without those that are left out."""
    resolved = []
    image_counts, unlabeled_counts = Counter[str](), Counter[str]()
    origins: dict[str, Path] = {}
    for assignment, annotations in assigned:
        unlabeled = [record for record in annotations.records if not record.is_labeled]
        is_withheld = assignment.split == "test" and len(unlabeled) == len(annotations.records)  # as in benchmarks
        is_background = source.missing_labels == "background" or (
            source.missing_labels is None and annotations.unlabeled_is_background and not is_withheld
        )
        if source.missing_labels is None and not is_withheld:
            image_counts[assignment.split] += len(annotations.records)
            unlabeled_counts[assignment.split] += len(unlabeled)
            for record in unlabeled:
                origins.setdefault(assignment.split, assignment.origin)
                message = "is used as background" if is_background else "is left out"
                findings.add(FindingKind.MISSING_LABEL, record.annotation_path, f"{message}. See --missing-labels.")
        elif is_background:
            for record in unlabeled:
                findings.add(FindingKind.BACKGROUND, record.annotation_path, "has no label file")
        used = annotations if is_background or not unlabeled else _remove_unlabeled(annotations)
        if used.records:
            resolved.append((assignment, used))
        else:
            findings.add(FindingKind.UNUSED, assignment.origin, "has no annotated images")
    for split, origin in origins.items():
        if unlabeled_counts[split] > _MAX_UNLABELED_FRACTION * image_counts[split]:
            cause = f"{unlabeled_counts[split]:,} of the {image_counts[split]:,} images in {split} have no label file."
            findings.add(FindingKind.REFUSED, origin, f"{cause} {_HINT}")
    return resolved


def _remove_unlabeled(annotations: RawAnnotations) -> RawAnnotations:
    new_indices = np.cumsum([record.is_labeled for record in annotations.records]) - 1
    return replace(
        annotations,
        records=[record for record in annotations.records if record.is_labeled],
        image_index=np.append(new_indices, -1)[annotations.image_index],
    )
