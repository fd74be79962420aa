import pytest
import torch

from detlab.distributed import DistributedContext
from detlab.models.checkpoint import Checkpoint, select_by_prefix
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE
from detlab.run_store.events import ProgressEvent
from detlab.training.feature_statistics import calibrate_feature_norms
from tests.platform.runs import iter_training_events, make_train_job

SETTINGS = {"feature_norm": True, "ema": True, "epochs": 1, "image_size": 64}


def select_statistics(tensors):
    return {name: tensor for name, tensor in tensors.items() if ".feature_norms." in name}


def compute_statistics(job):
    detector = job.spec.build_detector()
    calibrate_feature_norms(detector, job.spec, job.data.dataset, DistributedContext(torch.device("cpu")))
    return select_statistics(detector.state_dict())


@pytest.mark.parametrize("frozen_norm", [True, False])
def test_calibration_is_independent_of_batch_size(shards, backbone_file, frozen_norm):
    settings = SETTINGS | {"pretrained": backbone_file, "frozen_norm": frozen_norm}
    small, large = (make_train_job(shards, f"statistics-{size}", batch_size=size, **settings) for size in (2, 16))
    statistics = compute_statistics(small)
    assert len(statistics) == 6  # the mean and variance of three levels
    assert all(tensor.unique().numel() > 1 for tensor in statistics.values())  # each starts as a constant
    torch.testing.assert_close(compute_statistics(large), statistics, rtol=0, atol=0)


def test_calibration_reaches_checkpoints_and_ema_weights(shards, backbone_file):
    job = make_train_job(shards, "statistics-saved", pretrained=backbone_file, batch_size=16, **SETTINGS)
    expected = compute_statistics(job)
    for event in iter_training_events(job):
        if isinstance(event, ProgressEvent) and event.step == 2:
            job.run.request_stop("interrupted")
    interrupted = Checkpoint.read(job.run / LAST_CHECKPOINT_FILE)
    job.run.clear_stop_request()
    list(iter_training_events(job))

    ema_weights, trained_weights = interrupted.weights, select_by_prefix(interrupted.training, "detector/")
    for weights in (ema_weights, trained_weights, Checkpoint.read(job.run / BEST_CHECKPOINT_FILE).weights):
        torch.testing.assert_close(select_statistics(weights), expected, rtol=0, atol=0)
