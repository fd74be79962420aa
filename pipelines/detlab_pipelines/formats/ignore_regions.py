"""Class-independent ignore regions, which the shards store as one crowd box per class."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detlab_pipelines.formats.annotation_set import RawAnnotations
from detlab_pipelines.ground_truth import Category


def expand_ignore_regions(annotation_sets: Sequence[RawAnnotations]) -> list[RawAnnotations]:
    """Replace each ignore region with one crowd box per class that occurs in any of `annotation_sets`."""
    classes = {category.name.casefold(): category for item in annotation_sets for category in item.classes}
    return [_expand_regions(item, classes) if len(item.ignore_region_indices) else item for item in annotation_sets]


def _expand_regions(annotations: RawAnnotations, all_classes: dict[str, Category]) -> RawAnnotations:
    local_names = {category.name.casefold() for category in annotations.classes}
    classes = annotations.classes + [category for name, category in all_classes.items() if name not in local_names]
    regions = np.array(annotations.ignore_region_indices)
    objects = np.delete(np.arange(len(annotations.labels)), regions)
    rows = np.concatenate([objects, np.repeat(regions, len(classes))])
    return replace(
        annotations,
        classes=classes,
        image_index=annotations.image_index[rows],
        labels=np.concatenate([annotations.labels[objects], np.tile(np.arange(len(classes)), len(regions))]),
        coordinates=annotations.coordinates[rows],
        crowd=annotations.crowd[rows],
        difficult=annotations.difficult[rows],
        area=annotations.area[rows],
        extremes=annotations.extremes[rows],
        describe_box=lambda box_index: annotations.describe_box(int(rows[box_index])),
        ignore_region_indices=(),
    )
