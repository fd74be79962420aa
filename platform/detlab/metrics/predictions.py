"""The detections on one split, as flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_SCHEMA = pa.schema(
    [("image", pa.int64()), ("boxes", pa.list_(pa.float64(), 4)), ("scores", pa.float64()), ("labels", pa.int64())]
)


@dataclass(frozen=True)
class Predictions:
    """D detections, in any order."""

    image_index: np.ndarray  # (D,) index into the images of the `GroundTruth`
    boxes: np.ndarray  # (D, 4) x1, y1, x2, y2 in pixels of the original image
    scores: np.ndarray  # (D,)
    labels: np.ndarray  # (D,) index into the dataset's classes

    def __len__(self) -> int:
        return len(self.scores)

    @classmethod
    def concatenate(cls, parts: Sequence[Predictions]) -> Predictions:
        if not parts:
            return cls.from_table(_SCHEMA.empty_table())
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    @classmethod
    def from_table(cls, table: pa.Table) -> Predictions:
        boxes = pc.list_flatten(table["boxes"]).to_numpy().reshape(-1, 4)
        return cls(table["image"].to_numpy(), boxes, table["scores"].to_numpy(), table["labels"].to_numpy())

    def to_table(self) -> pa.Table:
        boxes = pa.FixedSizeListArray.from_arrays(pa.array(self.boxes.ravel()), 4)
        return pa.table([self.image_index, boxes, self.scores, self.labels], schema=_SCHEMA)

    def take(self, rows: np.ndarray) -> Predictions:
        """Return the detections selected by `rows`, an index array or a boolean mask."""
        return Predictions(self.image_index[rows], self.boxes[rows], self.scores[rows], self.labels[rows])

    def is_finite(self) -> np.ndarray:
        """Return a (D,) mask that is False where the box or the score contains NaN or infinity."""
        return np.isfinite(self.boxes).all(axis=1) & np.isfinite(self.scores)
