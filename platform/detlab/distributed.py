"""The process groups of a distributed data parallel run, and the collectives that training uses."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from detlab.errors import WorkerLostError
from detlab_pipelines.stream.sampler import RankInfo


@dataclass(frozen=True)
class DistributedContext:
    """A rank's device and process groups. A single process has no group, and its collectives are no-ops."""

    device: torch.device
    rank_info: RankInfo = RankInfo()  # noqa: RUF009
    # Gloo group with a 24 h timeout, so that no GPU collective times out while rank 0 scores or saves.
    control_group: Any = None

    @classmethod
    @contextmanager
    def init_process_group(
        cls, device: torch.device, rank_info: RankInfo, init_method: str, backend: str | None = None
    ) -> Iterator[DistributedContext]:
        backend = backend or ("nccl" if device.type == "cuda" else "gloo")
        # Without device_id, NCCL binds to the global rank modulo the node's GPU count, whatever the current device is.
        device_id = device if backend == "nccl" else None
        with _translate_collective_errors():
            timeout = timedelta(minutes=30)
            dist.init_process_group(
                backend, init_method, timeout, rank_info.world_size, rank_info.rank, device_id=device_id
            )
            control_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
        yield cls(device, rank_info, control_group)
        dist.destroy_process_group()  # skipped after an error, which other ranks would report as a lost worker

    @property
    def is_main_process(self) -> bool:
        return self.rank_info.rank == 0

    def all_reduce(self, tensor: Tensor) -> None:
        if self.control_group is not None:
            with _translate_collective_errors():
                dist.all_reduce(tensor)

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        if self.control_group is not None:
            with _translate_collective_errors():
                for tensor in tensors:
                    dist.broadcast(tensor, 0)

    def broadcast_object[Item](self, value: Item) -> Item:
        """Broadcast `value` from rank 0 and return it."""
        message = [value]
        if self.control_group is not None:
            with _translate_collective_errors():
                dist.broadcast_object_list(message, 0, self.control_group)
        return message[0]

    def gather[Item](self, value: Item) -> list[Item]:
        """Return every rank's `value` on rank 0, and an empty list on the other ranks."""
        values = [value] * self.rank_info.world_size if self.is_main_process else []
        if self.control_group is not None:
            with _translate_collective_errors():
                dist.gather_object(value, values or None, 0, self.control_group)
        return values

    def all_gather[Item](self, value: Item) -> list[Item]:
        """Return every rank's `value` on every rank, in rank order."""
        return self.broadcast_object(self.gather(value))


@contextmanager
def _translate_collective_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError, torch.AcceleratorError:
        raise  # errors of this rank's own GPU, which a restart would repeat
    except RuntimeError as error:
        raise WorkerLostError(str(error)) from error
