"""Timing a gradient-sized all-reduce on a worker group that is set up like that of a training run."""

import time
from contextlib import suppress
from functools import partial

import ray
import torch
from ray.util.queue import Queue

from detlab.cluster.findings import AllReduceReport
from detlab.errors import UsageError
from detlab.runtime.resources import Allocation
from detlab.runtime.worker_group import InsufficientResourcesError, run_on_workers
from detlab.runtime.worker_setup import setup_distributed

NUM_ELEMENTS = 2**24
NUM_ROUNDS = 3


def time_all_reduce(allocation: Allocation) -> AllReduceReport:
    results = Queue(actor_options={"num_cpus": 0})
    while results.empty():
        try:
            with suppress(InsufficientResourcesError):  # nodes take minutes to start; the client enforces the timeout
                run_on_workers(partial(_run_all_reduce, allocation, results), allocation)
        except Exception as error:
            raise UsageError(f"The all-reduce failed: {' '.join(str(error).split())[:400]}") from error
    return results.get()


def _run_all_reduce(allocation: Allocation, results: Queue) -> None:
    with setup_distributed(allocation) as dist_context:
        world_size, durations = dist_context.rank_info.world_size, []
        for _ in range(NUM_ROUNDS):
            tensor = torch.full((NUM_ELEMENTS,), dist_context.rank_info.rank + 1.0, device=dist_context.device)
            start_time = time.perf_counter()
            dist_context.all_reduce(tensor)
            last_element = tensor[-1].item()  # synchronizes with the GPU
            durations.append(time.perf_counter() - start_time)
            expected = world_size * (world_size + 1) / 2
            if last_element != expected or not (tensor == last_element).all():
                raise ArithmeticError(f"the sum on rank {dist_context.rank_info.rank} is not {expected:g}")
        device = torch.cuda.get_device_name(dist_context.device) if dist_context.device.type == "cuda" else "CPU"
        if placements := dist_context.gather((ray.get_runtime_context().get_node_id(), device)):
            node_ids, devices = map(set, zip(*placements, strict=True))
            results.put(
                AllReduceReport(world_size, len(node_ids), sorted(devices), tensor.nbytes / 1e6, min(durations))
            )
