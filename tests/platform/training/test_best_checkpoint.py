"""A run's result is that of its stored weights, whichever write a kill interrupts and whichever file is damaged."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

import detlab
from detlab.api.train import TrainResult
from detlab.errors import UsageError
from detlab.inference.dataset import predict_shards
from detlab.inference.loading import load_model
from detlab.metrics.predictions import Predictions
from detlab.metrics.scores import compute_scores
from detlab.models.checkpoint import Checkpoint
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE, PREDICTIONS_FILE
from detlab.run_store.event_log import EventLogWriter
from detlab.run_store.events import ValidationEvent, WarningEvent
from detlab.tracking.queries import find_run, get_metric_history
from detlab.tracking.writer import RunWriter
from detlab.training import best_checkpoint
from detlab_pipelines.ground_truth import GroundTruth
from tests.compatibility import release
from tests.platform.runs import TINY_CONFIG, iter_training_events, make_train_job

# Three short epochs of fine-tuning. A restart with DEGRADED settings stands for one on other hardware: it scores lower.
SETTINGS = {"epochs": 3, "batch_size": 64, "lr": 1e-4, "ema": False, "warmup_steps": 0}
DEGRADED = {"detector.max_detections": 1}
CPU = torch.device("cpu")


class SimulatedKill(BaseException):
    pass


def make_job(shards, name, **settings):
    return make_train_job(shards, name, **SETTINGS | {"init": "trained"} | settings)


def train_until_validation(job, epoch):
    """Stop after the best checkpoint of `epoch` is written, and before its last checkpoint is."""
    events = iter_training_events(job)
    next(event for event in events if isinstance(event, ValidationEvent) and event.epoch == epoch)
    events.close()


def zero_second_half(file):
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def list_warnings(run):
    return [event.message for event in run.read_history().events if isinstance(event, WarningEvent)]


def assert_result_matches_checkpoint(run, shards):
    ground_truth, model = GroundTruth.from_table(shards.read_ground_truth_table("val")), load_model(run.name, CPU)
    stored_predictions = Predictions.from_table(pq.read_table((run / PREDICTIONS_FILE).path))
    result = TrainResult.from_run(run, None)
    for predictions in (predict_shards(model, shards, "val"), stored_predictions):
        scores = compute_scores(
            ground_truth, predictions, model.spec.categories, "coco", model.detector.config.max_detections
        )
        assert result.metrics == pytest.approx(scores.metrics, abs=1e-9)
    assert not [file.name for file in run.location.list_children() if file.name.endswith(".partial")]
    return result


@pytest.mark.parametrize(("first", "second"), [({}, DEGRADED), (DEGRADED, {})], ids=["worse", "better"])
def test_restart_from_step_zero_reports_stored_weights(trained, shards, first, second):
    name = f"restarted-{len(first)}"
    train_until_validation(job := make_job(shards, name, epochs=1, **first), epoch=1)
    first_score = job.run.read_history().best.metrics["ap"]
    RunWriter(job.run).sync_run()
    started, *events = iter_training_events(make_job(shards, name, epochs=1, **second))
    [second_score] = [event.metrics["ap"] for event in events if isinstance(event, ValidationEvent)]

    assert (started.step, abs(second_score - first_score) > 0.01) == (0, True)
    assert assert_result_matches_checkpoint(job.run, shards).metrics["ap"] == max(first_score, second_score)
    RunWriter(job.run).sync_run()
    assert find_run(name).metrics["ap"] == max(first_score, second_score)
    assert get_metric_history(find_run(name), "val/ap") == {1: second_score}


@pytest.mark.parametrize("interrupted_write", ["checkpoint", "predictions", "event"])
def test_kill_during_commit_then_resume_reports_stored_weights(trained, shards, monkeypatch, interrupted_write):
    name = f"killed-before-{interrupted_write}"
    train_until_validation(job := make_job(shards, name, epochs=1, **DEGRADED), epoch=1)
    degraded_score, append_event = job.run.read_history().best.metrics["ap"], EventLogWriter.append

    def raise_kill(*arguments):
        raise SimulatedKill

    def append_unless_validation(writer, event):
        raise_kill() if isinstance(event, ValidationEvent) else append_event(writer, event)

    def commit_unless_new(run, validation):
        if validation.metrics["ap"] != degraded_score:
            raise_kill()

    with monkeypatch.context() as patch:
        patch.setattr(
            *{
                "checkpoint": (Checkpoint, "write", raise_kill),
                "predictions": (best_checkpoint, "_commit_predictions", commit_unless_new),
                "event": (EventLogWriter, "append", append_unless_validation),
            }[interrupted_write]
        )
        with pytest.raises(SimulatedKill):
            list(iter_training_events(make_job(shards, name, epochs=1)))
    assert job.run.read_history().best.metrics["ap"] == degraded_score
    list(iter_training_events(job))

    result = assert_result_matches_checkpoint(job.run, shards)
    assert (result.metrics["ap"] > degraded_score) == (interrupted_write != "checkpoint")


def test_record_end_after_kill_before_event_reports_stored_weights(trained, shards):
    train_until_validation(job := make_job(shards, "killed-and-abandoned"), epoch=1)
    expected = job.run.read_history().best
    (job.run / "events").list_children()[-1].remove()
    assert job.run.read_history().best is None
    job.run.record_end("interrupted")
    assert job.run.read_history().best == expected


def test_resume_with_damaged_last_checkpoint_keeps_best(trained, shards):
    train_until_validation(job := make_job(shards, "damaged-last"), epoch=3)
    expected = (job.run / BEST_CHECKPOINT_FILE).read_bytes()
    zero_second_half(job.run / LAST_CHECKPOINT_FILE)
    started, *_ = iter_training_events(make_job(shards, "damaged-last", **DEGRADED))

    assert (started.step, (job.run / BEST_CHECKPOINT_FILE).read_bytes()) == (0, expected)
    [warning] = list_warnings(job.run)
    assert warning.startswith(str(job.run / LAST_CHECKPOINT_FILE))
    assert "Restarting from step 0. best.safetensors is kept" in warning
    assert_result_matches_checkpoint(job.run, shards)


def test_resume_with_damaged_best_checkpoint_replaces_it(trained, shards):
    train_until_validation(job := make_job(shards, "damaged-best", epochs=1), epoch=1)
    lost_score = job.run.read_history().best.metrics["ap"]
    zero_second_half(job.run / BEST_CHECKPOINT_FILE)
    list(iter_training_events(make_job(shards, "damaged-best", epochs=1, **DEGRADED)))

    assert list_warnings(job.run)[0].startswith(str(job.run / BEST_CHECKPOINT_FILE))
    assert assert_result_matches_checkpoint(job.run, shards).metrics["ap"] < lost_score


def test_finished_run_with_damaged_best_checkpoint_raises(trained, shards):
    list(iter_training_events(job := make_job(shards, "damaged-result", epochs=1)))
    zero_second_half(job.run / BEST_CHECKPOINT_FILE)
    settings = TINY_CONFIG | SETTINGS | {"init": "trained", "epochs": 1}
    with pytest.raises(UsageError, match=r"damaged-result/best\.safetensors .* checksum"):
        detlab.train("fcos", str(shards.folder), name="damaged-result", settings=settings)
    with pytest.raises(UsageError, match=r"best\.safetensors is missing or corrupt, and the run has no step left"):
        next(iter_training_events(job))


def test_released_run_without_last_checkpoint_keeps_best(tmp_path):
    shutil.copytree(release.RELEASE_DIRECTORY / "runs/interrupted", tmp_path / "runs/interrupted")
    run = release.open_run(tmp_path, "interrupted")
    expected_event, expected_content = run.read_history().best, (run / BEST_CHECKPOINT_FILE).read_bytes()
    Path((run / LAST_CHECKPOINT_FILE).path).write_bytes(b"")
    run.clear_stop_request()
    events = release.iter_training_events(run, run.read_info().config | {"validate_every": 1})
    next(event for event in events if isinstance(event, ValidationEvent))
    events.close()
    assert (run.read_history().best, (run / BEST_CHECKPOINT_FILE).read_bytes()) == (expected_event, expected_content)
