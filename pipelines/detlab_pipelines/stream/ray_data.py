"""Read-ahead of windows as one ordered Ray Data execution."""

import gc
import pickle
from collections.abc import Generator, Iterable, Sequence
from itertools import batched

import pyarrow as pa
import ray.data
from ray.exceptions import RayTaskError

from detlab_pipelines.errors import DataError
from detlab_pipelines.stream.rows import ReadFunction, ReadRequest

# Ray Data's startup time grows with the number of blocks, so a long run chains executions of this many windows.
WINDOWS_PER_EXECUTION = 2000
READ_AHEAD_BYTES = 256 * 2**20


def start_reader_process() -> None:
    """Start a process in the background that stays idle until it receives the first read task.

    The process that will read must call this, since Ray reuses a process only within one runtime environment.
    """
    ray.remote(num_cpus=0)(_import_module).remote()


def _import_module() -> None:
    """Do nothing. Unpickling this function imports its module, with Ray Data."""


def read_on_ray(read: ReadFunction, requests: Iterable[ReadRequest]) -> Generator[pa.Table]:
    """Yield `read(*request)` for each of `requests`, in order, reading ahead in Ray tasks."""
    try:
        for chunk in batched(requests, WINDOWS_PER_EXECUTION, strict=False):
            yield from _execute_reads(read, chunk)
    except RayTaskError as error:
        if isinstance(error.cause, DataError):  # a damaged shard, whose message needs no traceback
            raise error.cause from None
        raise
    finally:
        gc.collect()  # a closed execution holds its blocks in the object store through reference cycles


def _execute_reads(read: ReadFunction, requests: Sequence[ReadRequest]) -> Generator[pa.Table]:
    def read_window(block: pa.Table) -> pa.Table:
        return read(*pickle.loads(block["item"][0].as_py()))

    blocks = ray.data.from_items(list(map(pickle.dumps, requests)), override_num_blocks=len(requests))
    context = blocks.context
    context.enable_progress_bars = False
    context.raise_original_map_exception = True
    context.target_max_block_size = None  # a window must arrive as one block
    context.execution_no_progress_timeout_s = -1  # the worker may be compiling, or waiting for other ranks
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=READ_AHEAD_BYTES
    )
    # Reading is I/O-bound. With num_cpus=0, the workers that wait for it cannot starve it.
    tables = blocks.map_batches(
        read_window, batch_size=None, batch_format="pyarrow", num_cpus=0, compute=ray.data.TaskPoolStrategy(size=1)
    )
    yield from tables.iter_batches(batch_size=None, batch_format="pyarrow")
