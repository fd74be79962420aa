import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from detlab.distributed import DistributedContext
from detlab.errors import WorkerLostError
from detlab_pipelines.stream.sampler import RankInfo


def run_slow_validation(rank, init_method):
    with DistributedContext.init_process_group(torch.device("cpu"), RankInfo(rank, 2), init_method) as dist_context:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))  # the gradients' group
        time.sleep(0 if dist_context.is_main_process else 2)
        values = dist_context.gather(rank + 1)
        time.sleep(2 if dist_context.is_main_process else 0)
        assert dist_context.broadcast_object(sum(values)) == 3


@pytest.mark.slow
def test_control_group_outlasts_gradient_group_timeout(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_slow_validation, (f"file://{tmp_path}/store",), nprocs=2)


@pytest.mark.parametrize(
    ("injected_type", "expected_type"),
    [
        (torch.OutOfMemoryError, torch.OutOfMemoryError),
        (torch.AcceleratorError, torch.AcceleratorError),
        (dist.DistBackendError, WorkerLostError),
        (RuntimeError, WorkerLostError),
    ],
)
def test_all_reduce_local_gpu_error_is_not_a_lost_worker(monkeypatch, injected_type, expected_type):
    def raise_error(_):
        raise injected_type("the cause")

    monkeypatch.setattr(dist, "all_reduce", raise_error)
    with pytest.raises(RuntimeError, match="the cause") as raised:
        DistributedContext(torch.device("cpu"), RankInfo(0, 2), control_group=object()).all_reduce(torch.ones(1))
    assert raised.type is expected_type
