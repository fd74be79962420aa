"""The ground truth of one split, as flat arrays."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

Split = Literal["train", "val", "test"]
SourceId = int | str


class Category(BaseModel, frozen=True):
    """A class. Its label is its index in the dataset's category list; `id` is its id in the source annotations."""

    name: str
    id: SourceId
    other_ids: tuple[tuple[Split, SourceId], ...] = ()  # for splits whose annotations use a different id

    def with_split_id(self, split: Split) -> Category:
        """Return this category with the id that the annotations of `split` use."""
        return Category(name=self.name, id=dict(self.other_ids).get(split, self.id))


# One row per image. Coordinates are continuous and 0-based, in pixels of the upright original.
GROUND_TRUTH_SCHEMA = pa.schema(
    [
        ("image_id", pa.string()),  # the source id as JSON, which distinguishes 7 from "7"
        ("file", pa.string()),
        ("height", pa.int32()),
        ("width", pa.int32()),
        ("boxes", pa.list_(pa.list_(pa.float64(), 4))),  # x1, y1, x2, y2; may extend past the image boundary
        ("labels", pa.list_(pa.int32())),
        ("crowd", pa.list_(pa.bool_())),
        ("difficult", pa.list_(pa.bool_())),
        ("area", pa.list_(pa.float64())),  # the annotated area if present, else the box area
        ("extremes", pa.list_(pa.list_(pa.float32(), 8))),  # x, y of top, left, bottom, right; NaN without a mask
    ]
)
_PER_BOX_FIELDS = ("boxes", "labels", "crowd", "difficult", "area", "extremes")


def get_image_sizes(table: pa.Table) -> np.ndarray:
    """Return the (N, 2) heights and widths in `table`."""
    return np.stack([table["height"].to_numpy(), table["width"].to_numpy()], axis=1)


@dataclass(frozen=True)
class GroundTruth:
    """N images and their G boxes. Images are identified by index."""

    image_ids: list[SourceId]
    files: list[str]
    sizes: np.ndarray  # (N, 2) height, width
    image_index: np.ndarray  # (G,) index of each box's image, ascending
    boxes: np.ndarray  # (G, 4)
    labels: np.ndarray  # (G,)
    crowd: np.ndarray  # (G,)
    difficult: np.ndarray  # (G,)
    area: np.ndarray  # (G,)
    extremes: np.ndarray  # (G, 4, 2)

    def __len__(self) -> int:
        return len(self.image_ids)

    @classmethod
    def from_table(cls, table: pa.Table) -> GroundTruth:
        """Flatten a table that has the columns of `GROUND_TRUTH_SCHEMA`."""

        def flatten_column(column: str) -> np.ndarray:
            return pc.list_flatten(table[column], recursive=True).to_numpy()

        return cls(
            image_ids=json.loads(f"[{','.join(table['image_id'].to_pylist())}]"),
            files=table["file"].to_pylist(),
            sizes=get_image_sizes(table),
            image_index=np.repeat(np.arange(len(table)), pc.list_value_length(table["labels"]).to_numpy()),
            boxes=flatten_column("boxes").reshape(-1, 4),
            labels=flatten_column("labels"),
            crowd=flatten_column("crowd"),
            difficult=flatten_column("difficult"),
            area=flatten_column("area"),
            extremes=flatten_column("extremes").reshape(-1, 4, 2),
        )

    @classmethod
    def concatenate(cls, ground_truths: Sequence[GroundTruth]) -> GroundTruth:
        starts = np.cumsum([0, *map(len, ground_truths)])
        return cls(
            image_ids=[id for item in ground_truths for id in item.image_ids],
            files=[file for item in ground_truths for file in item.files],
            image_index=np.concatenate(
                [item.image_index + start for item, start in zip(ground_truths, starts, strict=False)]
            ),
            **{
                name: np.concatenate([getattr(item, name) for item in ground_truths])
                for name in ("sizes", *_PER_BOX_FIELDS)
            },
        )

    @property
    def is_evaluated(self) -> np.ndarray:
        """(G,) mask of the boxes that count in evaluation: neither crowd nor difficult."""
        return ~self.crowd & ~self.difficult

    def take_boxes(self, mask: np.ndarray) -> GroundTruth:
        """Return all images, with only the boxes selected by `mask` (G,)."""
        return replace(self, **{name: getattr(self, name)[mask] for name in ("image_index", *_PER_BOX_FIELDS)})

    def count_boxes(self) -> np.ndarray:
        """Return the (N,) number of boxes in each image."""
        return np.bincount(self.image_index, minlength=len(self))

    def take(self, image_indices: np.ndarray) -> GroundTruth:
        """Return the images at `image_indices`, in that order, with their boxes."""
        starts = np.searchsorted(self.image_index, image_indices)
        counts = np.searchsorted(self.image_index, image_indices, side="right") - starts
        box_indices = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        return GroundTruth(
            image_ids=[self.image_ids[image_index] for image_index in image_indices],
            files=[self.files[image_index] for image_index in image_indices],
            sizes=self.sizes[image_indices],
            image_index=np.repeat(np.arange(len(image_indices)), counts),
            **{name: getattr(self, name)[box_indices] for name in _PER_BOX_FIELDS},
        )

    def to_table(self) -> pa.Table:
        offsets = pa.array(np.r_[0, np.cumsum(self.count_boxes())], pa.int32())

        def build_list_column(name: str) -> pa.Array:
            values = getattr(self, name)
            item_type = GROUND_TRUTH_SCHEMA.field(name).type.value_type
            flat = pa.array(values.ravel())
            items = pa.FixedSizeListArray.from_arrays(flat, item_type.list_size) if values.ndim > 1 else flat
            return pa.ListArray.from_arrays(offsets, items.cast(item_type))

        ids = [json.dumps(id) for id in self.image_ids]
        return pa.table(
            [ids, self.files, *self.sizes.T, *map(build_list_column, _PER_BOX_FIELDS)], schema=GROUND_TRUTH_SCHEMA
        )
