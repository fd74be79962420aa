"""Data augmentation settings."""

import re
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, field_validator

MOSAIC_TILES = 4


class AugmentConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    flip: float = Field(0.5, ge=0, le=1, description="probability of a horizontal flip")
    vertical_flip: float = Field(0.0, ge=0, le=1, description="probability of a vertical flip")
    scale: tuple[PositiveFloat, PositiveFloat] = Field(
        (0.8, 1.25), description="range of scale jitter within the canvas"
    )
    scale_distribution: Literal["log_uniform", "uniform"] = Field("log_uniform", description="within `scale`")
    color: float = Field(0.2, ge=0, le=1, description="strength of brightness, contrast, saturation and hue jitter")
    crop: Literal["shift", "min_iou"] = Field(
        "shift", description="random translation, or SSD's expand and min-IoU crop"
    )
    translate: float = Field(0.0, ge=0, le=0.5, description="maximum further shift, as a fraction of the canvas")
    rotate: float = Field(0.0, ge=0, le=180, description="maximum rotation in degrees")
    shear: float = Field(0.0, ge=0, le=30, description="maximum shear along each axis, in degrees")
    mosaic: float = Field(0.0, ge=0, le=1, description="probability of a mosaic of four images")
    mixup: float = Field(0.0, ge=0, le=1, description="probability of blending in a second image or mosaic")
    unmixed_epochs: int = Field(0, ge=0, description="the number of last epochs without mosaic and mixup")
    transform: str | None = Field(None, description="a custom transform of an image and its boxes, as module:function")

    @property
    def max_tiles(self) -> int:
        """The maximum number of images that one training sample shows."""
        return (MOSAIC_TILES if self.mosaic else 1) * (2 if self.mixup else 1)

    @field_validator("transform")
    @classmethod
    def _check_transform_name(cls, name: str | None) -> str | None:
        """Check only the syntax: loading a checkpoint must not import the module."""
        if name is not None and not re.fullmatch(r"\w+(\.\w+)*(?<!\.py):\w+", name):
            raise ValueError("must be module:function. For the function blur in the file mine.py, give mine:blur")
        return name

    @field_validator("scale")
    @classmethod
    def _check_scale_order(cls, scale: tuple[float, float]) -> tuple[float, float]:
        if scale[0] > scale[1]:
            raise ValueError("the minimum scale must not exceed the maximum")
        return scale


@dataclass(frozen=True)
class PatchSampling:
    """Settings for training on square patches of `side` pixels.

    A patch is centered near an object, which is scaled to `object_size`. A `random_fraction` of patches instead have a
    random position, at the scale of one of `box_sizes`.
    """

    side: int
    object_size: float
    random_fraction: float
    box_sizes: tuple[float, ...]  # sampled from the dataset, as fractions of the image's longer side
