"""Typed detector settings, each tagged with the cost of changing it, and hyperparameter search ranges."""

import math
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo
from torch import Tensor, nn

SettingKind = Literal["value", "shape", "decoding"]
Suppression = Literal["nms", "soft", "soft_linear", "diou", "none"]

MIN_DETECTIONS = 100  # COCO's limit
DETECTIONS_PER_OBJECT = 1.5  # on denser data, since false positives outrank some objects
MIN_CANDIDATES, CANDIDATES_PER_DETECTION = 1000, 10


def value(default: Any, description: str, **constraints: Any) -> Any:
    """Declare a number, or nested tuple of numbers, that the step reads as a tensor: a change needs no recompile."""
    return Field(default, description=description, json_schema_extra={"kind": "value"}, **constraints)


def shape(default: Any, description: str, **constraints: Any) -> Any:
    """Declare a setting that changes the network or the step's graph."""
    return Field(default, description=description, json_schema_extra={"kind": "shape"}, **constraints)


def decoding(default: Any, description: str, **constraints: Any) -> Any:
    """Declare a setting that can change after training."""
    return Field(default, description=description, json_schema_extra={"kind": "decoding"}, **constraints)


def weight(default: float = 1.0) -> Any:
    """Declare a loss weight. The setting `name_weight` multiplies the loss term `name`."""
    return value(default, "weight of this loss term", ge=0)


class DetectorConfig(BaseModel):
    """The settings of all detectors. A subclass overrides a default by assignment."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    score_threshold: float = decoding(0.05, "confidence threshold: candidates must score above it", ge=0, lt=1)
    suppression: Suppression = decoding("nms", "per-class non-maximum suppression (NMS) method")
    nms_iou: float = decoding(0.5, "IoU above which nms removes a box and soft_linear lowers its score", ge=0, le=1)
    max_detections: int | None = decoding(None, "maximum detections per image; follows the data, from 100", ge=1)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # By default, pydantic drops the inherited kind, constraints and description of an overridden field.
        for base in cls.__bases__:
            for name, inherited in getattr(base, "model_fields", {}).items():
                if name in vars(cls) and not isinstance(vars(cls)[name], FieldInfo):
                    field = copy(inherited)
                    field.default = vars(cls)[name]
                    setattr(cls, name, field)
        super().__init_subclass__(**kwargs)

    @classmethod
    def get_kind(cls, name: str) -> SettingKind:
        metadata: Any = cls.model_fields[name].json_schema_extra or {}
        return metadata.get("kind", "shape")

    def fit_max_detections(self, max_objects: int) -> Self:
        """Fit `max_detections` to images of up to `max_objects` objects."""
        dense_limit = math.ceil(DETECTIONS_PER_OBJECT * max_objects / MIN_DETECTIONS) * MIN_DETECTIONS
        limit = MIN_DETECTIONS if max_objects <= MIN_DETECTIONS else dense_limit
        return self.model_copy(update={"max_detections": self.max_detections or limit})

    @property
    def detection_limit(self) -> int:
        """`max_detections`, also of a config that is not fitted."""
        return self.max_detections or MIN_DETECTIONS

    @property
    def max_candidates(self) -> int:
        """The number of scored boxes per level that enter NMS."""
        return max(MIN_CANDIDATES, CANDIDATES_PER_DETECTION * self.detection_limit)

    def scale_limit(self, name: str, per_detection: float) -> int:
        """Return the setting `name`. At its default, it is raised to `per_detection` times `max_detections`."""
        limit = getattr(self, name)
        is_default = limit == type(self).model_fields[name].default
        return max(limit, round(per_detection * self.detection_limit)) if is_default else limit

    def get_object_limits(self) -> dict[str, int]:
        """Return the effective value of each setting that bounds the number of objects detected in an image."""
        return {"max_detections": self.detection_limit}


class Values(nn.Module):
    """A config's `value` settings as float32 buffers of the same names, on the detector's device."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        for name, setting in config:
            if config.get_kind(name) == "value" and setting is not None:
                self.register_buffer(name, torch.tensor(setting, dtype=torch.float32), persistent=False)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...


@dataclass(frozen=True)
class Range:
    """A search interval: over integers if `low` and `high` are both ints."""

    low: float
    high: float
    log: bool = False


@dataclass(frozen=True)
class Choice:
    options: tuple[Any, ...]


SearchSpace = dict[str, Range | Choice]
