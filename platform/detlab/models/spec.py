"""The model specification: the config, classes and preprocessing that accompany a detector's weights."""

import math
from dataclasses import replace
from typing import Any

import torch
from pydantic import BaseModel, field_validator

from detlab.config.legacy_settings import LEGACY_SETTINGS
from detlab.config.schema import TrainConfig
from detlab.errors import UsageError
from detlab.models.dataset_stats import DatasetStats
from detlab.run_store.events import NoteKind
from detlab_detectors.contract import AnyDetector, InputNeeds, Setup
from detlab_pipelines.batching.canvas import CanvasSpec
from detlab_pipelines.batching.eval_batcher import EvalBatcher
from detlab_pipelines.ground_truth import Category
from detlab_pipelines.stream.sampler import EVAL_WINDOW_IMAGES

EVAL_BATCH_SIZES = {"cpu": 8, "cuda": 32}
MIN_EVAL_BATCH_PIXELS = 8 * 256 * 320  # a smaller batch does not amortize the fixed cost of each layer's call


class ModelSpec(BaseModel, frozen=True):
    config: TrainConfig  # includes the values fitted to the dataset
    categories: list[Category]
    layout: CanvasSpec
    notes: list[str] = []  # caveats to report with every result of this model
    note_kinds: list[NoteKind] = []  # machine-readable kinds of the `notes` that code depends on

    @field_validator("config", mode="before")
    @classmethod
    def _upgrade_config(cls, config: Any) -> Any:
        return LEGACY_SETTINGS | config if isinstance(config, dict) else config

    @classmethod
    def from_dataset(cls, config: TrainConfig, data: DatasetStats) -> ModelSpec:
        """Build the spec of `config`, with canvases, anchors and other data-dependent settings fitted to `data`."""
        detector_class, detector_config = (
            config.detector_class,
            config.detector_config.fit_max_detections(data.max_objects),
        )
        needs = detector_class.needs(detector_config, config.backbone)
        canvas_spec = CanvasSpec.from_sizes(data.sizes, config.size, needs.resize, needs.multiple, needs.fixed_size)
        unfitted = cls(config=config, categories=data.dataset.manifest.categories, layout=canvas_spec)
        box_sizes = data.box_sizes * canvas_spec.compute_scales(data.sizes[data.box_images])
        box_sizes_wh = torch.tensor(box_sizes, dtype=torch.float32).flip(-1)
        detector_config = detector_class.fit(detector_config, unfitted.setup, box_sizes_wh)
        notes = [
            f"Images have up to {data.max_objects:,} objects, but detector.{name} limits detection to {limit:,}."
            for name, limit in detector_config.get_object_limits().items()
            if limit < data.max_objects
        ]
        note_kinds, needs = [], detector_class.needs(detector_config, config.backbone)
        notes += _check_augmentation(config, needs, has_masks=data.masked_fraction > 0)
        if needs.extreme_points and data.masked_fraction < 1:
            note_kinds.append("approximated_extremes")
            notes.append(
                f"Extreme points are approximated by the midpoints of the sides for {1 - data.masked_fraction:.0%} of "
                "the boxes, which have no mask. This is not comparable with training on masks."
            )
        fitted_config = config.with_detector_config(detector_config)
        spec = unfitted.model_copy(update={"config": fitted_config, "notes": notes, "note_kinds": note_kinds})
        spec.get_test_scales()  # raises if the detector does not support test.scales
        return spec

    def with_settings(self, **settings: Any) -> ModelSpec:
        """Return a copy with `settings` applied to the config, without validating or refitting."""
        return self.model_copy(update={"config": self.config.model_copy(update=settings)})

    @property
    def setup(self) -> Setup:
        return Setup(
            num_classes=len(self.categories),
            canvas=self.layout.canvases[0],
            backbone=self.config.backbone,
            pretrained=self.config.pretrained,
            frozen_stages=self.config.frozen_stages,
            frozen_norm=self.config.frozen_norm,
            feature_norm=self.config.feature_norm,
        )

    @property
    def needs(self) -> InputNeeds:
        return self.config.detector_class.needs(self.config.detector_config, self.config.backbone)

    def build_detector(self, for_training: bool = True) -> AnyDetector:
        """Build a new detector. With `for_training=False`, skip the pretrained weights: a checkpoint replaces them."""
        setup = self.setup if for_training else replace(self.setup, pretrained=False)
        return self.config.detector_class(self.config.detector_config, setup)

    def get_test_scales(self) -> tuple[float, ...]:
        scales = self.config.test.scales or self.needs.test_scales
        if self.needs.fixed_size and scales != (1,):
            raise UsageError(
                f"test.scales={list(scales)} is not supported: {self.config.detector_name} has a fixed input size "
                "in this configuration. Leave test.scales unset."
            )
        return scales

    def build_eval_batcher(self, device: torch.device, batch_size: int | None = None) -> EvalBatcher:
        scales, flip = self.get_test_scales(), self.config.test.flip
        if not batch_size:
            batch_size = EVAL_BATCH_SIZES[device.type]
            if self.config.detector_class.memory_follows_pixels:
                image_pixels = math.prod(self.layout.canvases[0]) * max(scales) ** 2
                batch_size = max(batch_size, min(int(MIN_EVAL_BATCH_PIXELS / image_pixels), EVAL_WINDOW_IMAGES))
        return EvalBatcher(canvas_spec=self.layout, batch_size=batch_size, device=device, scales=scales, flip=flip)


def _check_augmentation(config: TrainConfig, needs: InputNeeds, has_masks: bool) -> list[str]:
    """Raise `UsageError` for an augmentation that the detector does not support, and return notes on the others."""
    augment, name = config.augment, config.detector_name
    if needs.patch and augment.max_tiles > 1:
        raise UsageError(f"{name} trains on patches around single objects. Set augment.mosaic=0 and augment.mixup=0.")
    uses_masks, notes = needs.extreme_points and has_masks, []
    if uses_masks and (augment.rotate or augment.shear):
        raise UsageError(
            f"{name} trains on the extreme points of masks, which are other points after a rotation or shear. "
            "Set augment.rotate=0 and augment.shear=0."
        )
    if uses_masks and augment.transform:
        notes.append(
            "Where augment.transform changes an image's boxes, the midpoints of their sides replace extreme points."
        )
    if augment.max_tiles > 1 and augment.unmixed_epochs >= config.epochs:
        notes.append(
            f"With augment.unmixed_epochs={augment.unmixed_epochs} of {config.epochs}, no epoch has mosaic or mixup."
        )
    return notes
