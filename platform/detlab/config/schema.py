"""The schema of the training config: every setting, with its type, default and description."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, field_validator

from detlab.metrics.scores import Metric
from detlab_detectors.catalogue import get_detector_class
from detlab_detectors.contract import AnyDetector
from detlab_detectors.settings import DetectorConfig
from detlab_pipelines.batching.augment import AugmentConfig
from detlab_pipelines.storage import StoragePath

BASE_BATCH_SIZE = 16
IMAGE_SIDE_RANGE = range(32, 8193)
Precision = Literal["auto", "bf16", "fp16", "fp32"]
Execution = Literal["eager", "replayed", "compiled", "captured"]


class _StrictConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class TtaConfig(_StrictConfig):
    flip: bool = Field(False, description="test-time augmentation (TTA) with a horizontal flip")
    scales: tuple[Annotated[float, Field(gt=0, le=8)], ...] | None = Field(
        None, min_length=1, description="multi-scale TTA at these multiples of image_size; by default the detector's"
    )


class TrainConfig(_StrictConfig):
    detector: dict[str, Any] = Field(description="the detector's `name` and settings")

    backbone: str = Field("resnet50", description="a timm model name")
    pretrained: bool | str = Field(True, description="initialize the backbone from published weights, or this file")
    init: str | None = Field(
        None, coerce_numbers_to_str=True, description="fine-tune from the weights of this run or checkpoint"
    )
    frozen_stages: int = Field(1, ge=-1, description="freeze a pretrained stem and this many stages; -1 for none")
    frozen_norm: bool = Field(True, description="freeze pretrained batch norm layers")
    feature_norm: bool = Field(False, description="normalize the backbone's outputs by fixed dataset statistics")
    ignore_crowd: bool = Field(True, description="crowd and ignore regions give no loss, instead of being background")
    image_size: int | str = Field(
        512, description="the longer side, or HxW; rounded up to a size that the detector supports"
    )

    epochs: int = Field(12, ge=1, description="passes over the training images")
    batch_size: int = Field(16, ge=1, description="global batch size: images per optimizer step, over all workers")
    accumulate: int = Field(1, ge=1, description="gradient accumulation: microbatches per worker and step")
    repeat_threshold: float = Field(
        0.0, ge=0, le=1, description="class balancing: repeat the images of classes in under this fraction of images"
    )
    seed: int = Field(0, ge=0, lt=2**32, description="for initialization, shuffling, augmentation and sampling")

    optimizer: Literal["muon", "adamw", "sgd"] = Field(
        "adamw", description="muon is Muon for new hidden layers and AdamW for the rest; adamw without decay is Adam"
    )
    muon_backbone: bool = Field(False, description="with optimizer=muon, apply Muon to pretrained hidden layers too")
    lr: PositiveFloat | None = Field(
        None, description="the peak learning rate; by default computed from base_lr and batch_size"
    )
    base_lr: PositiveFloat = Field(
        1e-3,
        description="the learning rate at batch_size 16; scales linearly (sgd) or by the square root (muon, adamw)",
    )
    backbone_lr_factor: float = Field(0.2, ge=0, description="learning rate multiplier for pretrained layers")
    momentum: float = Field(0.9, ge=0, lt=1, description="sgd's momentum, and adamw's beta1")
    weight_decay: float = Field(0.05, ge=0, description="applied to weights, not to biases or norm layers")
    schedule: Literal["cosine", "steps"] = Field("cosine", description="the learning-rate scheduler")
    decay_at: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field(
        (2 / 3, 11 / 12), description="fractions of the run at which `steps` divides the learning rate by 10"
    )
    warmup_steps: int | None = Field(None, ge=0, description="by default 10% of the steps, and at most 500")
    clip_norm: PositiveFloat | None = Field(10.0, description="gradient clipping: the maximum norm; null to disable")
    ema: bool = Field(True, description="validate and save an exponential moving average (EMA) of the weights")

    metric: Metric = Field("coco", description="the validation metric, which selects the best checkpoint")
    validate_every: int = Field(1, ge=1, description="epochs between validations; the last is always validated")
    patience: int | None = Field(
        None, ge=1, description="early stopping after this many validations without improvement"
    )
    checkpoint_seconds: PositiveFloat = Field(300, description="the maximum time between checkpoints")

    precision: Precision = Field("auto", description="auto is bf16 mixed precision if the hardware supports it")
    execution: Execution | Literal["auto"] = Field(
        "auto", description="auto selects the fastest mode for the run's length"
    )

    augment: AugmentConfig = AugmentConfig()
    test: TtaConfig = TtaConfig()

    @field_validator("image_size")
    @classmethod
    def _validate_image_size(cls, size: int | str) -> int | str:
        text = str(size).lower()
        if not (re.fullmatch(r"\d+(x\d+)?", text) and all(int(side) in IMAGE_SIDE_RANGE for side in text.split("x"))):
            raise ValueError(
                f"must be a side such as 512, or HxW such as 480x640, "
                f"with sides from {IMAGE_SIDE_RANGE[0]} to {IMAGE_SIDE_RANGE[-1]}"
            )
        return int(text) if text.isdigit() else text

    @field_validator("init", "pretrained")
    @classmethod
    def _remove_credentials(cls, source: bool | str | None) -> bool | str | None:
        """Keep the credentials of a URI in this process only, since a config is stored."""
        return str(StoragePath.from_uri(source)) if isinstance(source, str) and "://" in source else source

    @property
    def size(self) -> int | tuple[int, int]:
        if isinstance(self.image_size, int):
            return self.image_size
        height, width = self.image_size.split("x")
        return int(height), int(width)

    @property
    def peak_lr(self) -> float:
        exponent = 1 if self.optimizer == "sgd" else 0.5
        return self.lr or self.base_lr * (self.batch_size / BASE_BATCH_SIZE) ** exponent

    @property
    def detector_name(self) -> str:
        return self.detector["name"]

    @property
    def detector_class(self) -> type[AnyDetector]:
        return get_detector_class(self.detector_name)

    @property
    def detector_config(self) -> DetectorConfig:
        return self.detector_class.Config(**{key: value for key, value in self.detector.items() if key != "name"})

    def with_detector_config(self, config: DetectorConfig) -> TrainConfig:
        return self.model_copy(update={"detector": {"name": self.detector_name, **config.model_dump(mode="json")}})

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the settings by dotted key, as the command line, search spaces and MLflow name them."""
        return flatten_settings(self.model_dump(mode="json"))


def flatten_settings(nested: Mapping[Any, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{subkey}": setting for subkey, setting in flatten_settings(value).items()}
        else:
            flat[str(key)] = value
    return flat
