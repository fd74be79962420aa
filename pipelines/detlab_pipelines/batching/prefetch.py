"""Prefetching of batches on a side CUDA stream."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch.utils._pytree import tree_leaves

PREFETCH_DEPTH = 2


@cache
def get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one prefetch stream of `device`.

    torch assigns its 32 pooled streams round-robin, so a new stream for each use would eventually alias the CUDA graph
    capture stream, and each would keep a separate allocator cache.
    """
    return torch.cuda.Stream(device)


def prefetch_batches[Item](items: Iterator[Item], device: torch.device) -> Generator[Item]:
    """Yield `items`. On a GPU, produce them ahead in a background thread, on a side stream."""
    if device.type != "cuda":  # the model uses all cores, so a background thread would only compete with it
        yield from items
        return
    stream = get_side_stream(device)

    def load_next() -> Item | None:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            item = next(items, None)
        stream.synchronize()  # blocks only this thread, so the consumer receives complete tensors
        return item

    pool = ThreadPoolExecutor(1, "prefetch")
    try:
        pending = deque(pool.submit(load_next) for _ in range(PREFETCH_DEPTH))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(load_next))
            for leaf in tree_leaves(item):
                if isinstance(leaf, torch.Tensor) and leaf.is_cuda:  # prevents reuse of its memory while it is read
                    leaf.record_stream(torch.cuda.current_stream(device))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
