"""Two ranks whose devices differ, as an H100 and a T4 do."""

from unittest.mock import patch

import pytest
import torch

from detlab.distributed import DistributedContext
from detlab.run_store.events import WarningEvent
from detlab.training import step, worker
from detlab_pipelines.stream.rows import read_locally
from detlab_pipelines.stream.sampler import RankInfo
from tests.platform.runs import make_train_job
from tests.platform.training.test_step import make_batch, make_train_step

CPU = torch.device("cpu")


def run_rank(rank, init_method, job):
    torch.set_num_threads(1)
    with DistributedContext.init_process_group(CPU, RankInfo(rank, 2), init_method) as dist_context:
        with patch.object(step, "resolve_precision", return_value=["bf16", "fp16"][rank]):
            train_step = make_train_step(dist_context=dist_context, precision="auto")
        assert (train_step.precision, train_step.scaler.is_enabled()) == ("fp16", True)
        train_step.scaler.load_state_dict(train_step.scaler.state_dict() | {"scale": 4.0})
        initial_weights = train_step.ema_sources[0].clone()
        train_step(make_batch(rank, box_counts=(2,)), 0.01, 1)
        first_weights, second_weights = dist_context.all_gather(train_step.ema_sources[0])
        assert first_weights.equal(second_weights)
        assert not first_weights.equal(initial_weights)

        with patch.object(torch.cpu, "get_capabilities", return_value={"avx512_bf16": rank == 1}):
            worker.train_to_completion(job, dist_context, read_locally)


@pytest.mark.slow
def test_mixed_devices_share_precision_and_log_rank_one_warning(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    job = make_train_job(shards, "mixed-devices", precision="auto", epochs=1, image_size=64)
    torch.multiprocessing.spawn(run_rank, (f"file://{tmp_path}/store", job), nprocs=2)
    history = job.run.read_history()
    assert (history.ended.status, history.started.facts["precision"]) == ("finished", "fp32")
    assert history.started.config["precision"] == "auto"
    messages = [event.message for event in history.events if isinstance(event, WarningEvent)]
    assert messages == ["Rank 1: Using fp32, because another rank's device lacks bf16."]
