"""Steps replayed as CUDA graphs, compared with eager steps. Every test here needs a GPU."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from detlab.distributed import DistributedContext
from detlab.inference.engine import InferenceEngine, predict_batch
from detlab.inference.loading import load_model
from detlab.models.checkpoint import copy_to_cpu
from detlab.run_store.events import WarningEvent
from detlab_detectors.catalogue import CATALOGUE
from detlab_pipelines.stream.sampler import RankInfo
from tests.platform.runs import iter_training_events, make_train_job
from tests.platform.training.test_step import make_batch, make_frozen_norm_detector, make_train_step

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
GPU = torch.device("cuda", 0)
parametrize_graph_modes = pytest.mark.parametrize("graph_mode", ["replayed", "captured"])


def compute_losses(step, seeds, rank_info=RankInfo()):  # noqa: B008
    """Return the loss on each seed's batch, with a learning rate that changes at every step."""
    losses = []
    for seed in seeds:
        batch = make_batch(seed, device=GPU).split(rank_info.world_size)[rank_info.rank]
        totals, divisors = step(batch, 0.002 * (1 + seed % 5) / 5, 0.1)[:-1].view(2, -1)
        losses.append((totals / divisors.clamp(min=1)).sum().item())
    return losses


def assert_execution_mode(step, mode):
    assert (step.executor.execution, step.executor.warnings) == (mode, [])
    assert step.executor.graphs
    assert step.executor.update_graph


@parametrize_graph_modes
@pytest.mark.parametrize(("name", "optimizer"), [("fcos", "muon"), ("faster-rcnn", "sgd"), ("centernet", "adamw")])
def test_graph_step_matches_eager_across_resume(name, optimizer, graph_mode):
    detector = make_frozen_norm_detector(name)
    eager, first, resumed = (
        make_train_step(name, mode, GPU, deepcopy(detector), optimizer=optimizer)
        for mode in ("eager", graph_mode, graph_mode)
    )
    losses = compute_losses(first, range(25))
    resumed.restore(copy_to_cpu(first.ema_model.state_dict()), copy_to_cpu(first.state_dict()), first.term_names)
    losses += compute_losses(resumed, range(25, 50))
    assert_execution_mode(first, graph_mode)
    assert_execution_mode(resumed, graph_mode)
    assert losses == pytest.approx(compute_losses(eager, range(50)), rel=0.05)


def compare_rank_with_eager(rank, workers, backend, init_method):
    detector, rank_info = make_frozen_norm_detector(), RankInfo(rank, workers)
    expected = compute_losses(make_train_step(device=GPU, detector=deepcopy(detector)), range(50))
    with DistributedContext.init_process_group(GPU, rank_info, init_method, backend) as dist_context:
        step = make_train_step(execution="captured", detector=detector, dist_context=dist_context)
        assert compute_losses(step, range(50), rank_info) == pytest.approx(expected, rel=0.05)
        assert_execution_mode(step, "captured")


@pytest.mark.parametrize(("workers", "backend"), [(2, "gloo"), (1, "nccl")])
def test_captured_workers_match_one_eager_worker(tmp_path, workers, backend):
    torch.multiprocessing.spawn(compare_rank_with_eager, (workers, backend, f"file://{tmp_path}/store"), workers)


def test_replayed_step_alternating_canvases_matches_eager():
    detector = make_frozen_norm_detector()
    eager, replayed = (make_train_step("fcos", mode, GPU, deepcopy(detector)) for mode in ("eager", "replayed"))
    for seed in range(12):
        batch = make_batch(seed, device=GPU)
        batch = batch._replace(images=torch.nn.functional.pad(batch.images, (0, 0, 0, 32))) if seed % 3 == 2 else batch
        torch.testing.assert_close(replayed(batch, 0.001, 0.1), eager(batch, 0.001, 0.1), rtol=0.02, atol=1e-3)
    assert len(replayed.executor.graphs) == 2


def test_replayed_step_with_host_sync_falls_back_to_eager():
    detector = make_frozen_norm_detector()
    expected = compute_losses(make_train_step(device=GPU, detector=deepcopy(detector)), range(5))
    detector.register_forward_pre_hook(lambda _, inputs: print(inputs[0].mean().item()))
    step = make_train_step("fcos", "replayed", GPU, detector)
    assert compute_losses(step, range(5)) == pytest.approx(expected, rel=0.01)
    assert step.executor.warnings[0].startswith(
        "Falling back from execution=replayed to eager: CUDA graph capture failed"
    )
    assert torch.rand(1000, device=GPU).mean().item() == pytest.approx(0.5, abs=0.1)
    assert compute_losses(make_train_step("fcos", "replayed", GPU), range(5)) == pytest.approx(expected, rel=0.01)


@parametrize_graph_modes
@pytest.mark.parametrize("name", CATALOGUE)
def test_detector_trains_in_mixed_precision_and_predictions_match_eager(shards, name, graph_mode):
    job = make_train_job(shards, f"{graph_mode}-{name}", name, execution=graph_mode, precision="auto")
    events = list(iter_training_events(job, GPU))
    assert [event.message for event in events if isinstance(event, WarningEvent)] == []
    assert events[-1].status == "finished"

    model = load_model(job.run.name, GPU, {"precision": "fp32", "detector.score_threshold": 0.001})
    engine = InferenceEngine(model.spec, model.detector, batch_size=8)
    for batch in engine.batcher(shards.read("val", np.arange(11))):
        replayed, eager = engine(batch), predict_batch(model.detector, batch, "fp32")
        assert np.sort(replayed.scores)[-20:] == pytest.approx(np.sort(eager.scores)[-20:], abs=0.01)
    assert engine.uses_cuda_graphs
