"""The record of the data that a run was trained on."""

from contextvars import ContextVar
from typing import Any

from pydantic import BaseModel

from detlab_pipelines.source import Source

# In a job, the client's data. Copies of a dataset share their shards, whose manifest has the paths of the first.
SUBMITTED_SOURCE: ContextVar[Source | None] = ContextVar("submitted_source", default=None)


class DataRecord(BaseModel, frozen=True):
    """It is stored in run.json and in checkpoints. Shards of release 0.1.0 have no paths, options or class mapping."""

    paths: list[str] = []  # absolute, and without credentials
    options: dict[str, Any] | None = None  # the other fields of `Source`
    class_mapping: dict[str, str | None] = {}  # from the source's class names; None for a dropped class
    notes: list[str] = []  # the warnings about the data
    train_image_count: int
    train_digest: str  # of the training images' content, in any order and under any names

    @property
    def source(self) -> Source | None:
        return None if self.options is None else Source.model_validate({"paths": self.paths} | self.options)
