"""One rank's shard rows in the sampler's order, read by any executor."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import starmap
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from detlab_pipelines.ground_truth import Split
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.stream.sampler import (
    BatchSampler,
    EvalWindow,
    RankInfo,
    TrainWindow,
    ValidationEnd,
    limit_read_length,
)

ReadRequest = tuple[Split, np.ndarray]  # the image indices of one window
ReadFunction = Callable[[Split, np.ndarray], pa.Table]
ReadExecutor = Callable[[ReadFunction, Iterable[ReadRequest]], Generator[pa.Table]]


class TrainRows(NamedTuple):
    epoch: int
    table: pa.Table  # shard rows, with each row's `index` in its split
    sample_ids: list[int]  # of each row
    # For each row that this rank trains on: the rows that it is mixed with, or None. Other rows are another rank's.
    mixing_groups: dict[int, range | None]


class EvalRows(NamedTuple):
    table: pa.Table


def read_locally(read: ReadFunction, requests: Iterable[ReadRequest]) -> Generator[pa.Table]:
    """Yield `read(*request)` for each of `requests` in this process, for jobs too small to justify starting Ray."""
    yield from starmap(read, requests)


def stream_rows(
    dataset: Dataset, sampler: BatchSampler, rank_info: RankInfo, first_step: int, executor: ReadExecutor
) -> Generator[TrainRows | EvalRows | ValidationEnd]:
    """Yield one rank's rows for each training step and validation window, starting at `first_step`."""
    train_image_bytes, val_image_bytes = dataset.estimate_image_bytes("train"), dataset.estimate_image_bytes("val")
    own_columns = range(sampler.batch_size)[rank_info.get_slice(sampler.batch_size)]

    def iter_requests() -> Iterator[ReadRequest]:
        # The indices are computed here, so that a read task needs nothing that grows with the number of images.
        for item in sampler.iter_schedule(first_step, rank_info, val_image_bytes):
            if isinstance(item, TrainWindow):
                columns, _ = _select_columns(sampler, own_columns, item.first_step // sampler.steps_per_epoch)
                indices = sampler.get_batches(*item)[:, columns].ravel()
                length = limit_read_length(len(indices), train_image_bytes)
                yield from (("train", indices[start : start + length]) for start in range(0, len(indices), length))
            elif isinstance(item, EvalWindow):
                yield "val", np.arange(*item)

    with closing(executor(dataset.read, iter_requests())) as tables:
        for item in sampler.iter_schedule(first_step, rank_info, val_image_bytes):
            if isinstance(item, ValidationEnd):
                yield item
            elif isinstance(item, TrainWindow):
                epoch = item.first_step // sampler.steps_per_epoch
                columns, mixing_groups = _select_columns(sampler, own_columns, epoch)
                step_ids = sampler.get_sample_ids(*item)[:, columns].tolist()
                for sample_ids, table in zip(step_ids, _regroup_rows(tables, len(columns)), strict=False):
                    yield TrainRows(epoch, table, sample_ids, mixing_groups)
            else:
                yield EvalRows(next(tables))


def _select_columns(sampler: BatchSampler, own_columns: range, epoch: int) -> tuple[range, dict[int, range | None]]:
    """Return the columns of a global batch that a rank reads, and its `TrainRows.mixing_groups` within them."""
    groups = {column: sampler.get_mixing_group(column, epoch) for column in own_columns}
    start, stop = (groups[own_columns[0]] or own_columns).start, (groups[own_columns[-1]] or own_columns).stop
    return range(start, stop), {
        column - start: range(group.start - start, group.stop - start) if group else None
        for column, group in groups.items()
    }


def _regroup_rows(tables: Iterator[pa.Table], num_rows: int) -> Iterator[pa.Table]:
    """Yield the rows of `tables` as tables of `num_rows`, without copying. It reads a table only when it needs it."""
    pending = next(tables)
    while True:
        while len(pending) < num_rows:
            pending = pa.concat_tables([pending, next(tables)])
        yield pending.slice(0, num_rows)
        pending = pending.slice(num_rows)
