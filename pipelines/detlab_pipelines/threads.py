"""CPU count and a thread pool sized by it."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_MAX_THREADS = 16  # additional threads only contend for the GIL


def count_usable_cpus() -> int:
    """Return the number of CPUs in this process's affinity mask, as set by taskset or Slurm."""
    return os.process_cpu_count() or 1


@contextmanager
def open_thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Yield a pool for work that releases the GIL: I/O, hashing and decoding. An error cancels pending tasks."""
    pool = ThreadPoolExecutor(min(count_usable_cpus() + 1, _MAX_THREADS))  # one extra thread overlaps disk I/O
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
