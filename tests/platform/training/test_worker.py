import json
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from detlab.errors import INPUT_ERRORS, DivergedError, OutOfMemoryError, UsageError
from detlab.models.checkpoint import Checkpoint
from detlab.run_store.directory import BEST_CHECKPOINT_FILE, COCO_RESULTS_FILE, LAST_CHECKPOINT_FILE
from detlab.run_store.events import ProgressEvent, ValidationEvent
from detlab.training import loop
from detlab.training.worker import translate_resource_errors
from tests.pipelines.datasets import generate_samples, write_coco
from tests.platform.models.test_checkpoint import TouchOnUnpickle
from tests.platform.runs import iter_training_events, load_final_weights, make_train_job, prepare_shards, train_locally


def list_losses(run):
    return [(event.step, event.loss) for event in run.read_history().events if isinstance(event, ProgressEvent)]


def test_run_learns_and_saves_best_validation(trained):
    history = trained.read_history()
    validations = [event for event in history.events if isinstance(event, ValidationEvent)]
    assert [(event.epoch, event.step, event.images) for event in validations] == [
        (4, 32, 11),
        (8, 64, 11),
        (12, 96, 11),
    ]
    assert history.best.metrics["ap"] == max(event.metrics["ap"] for event in validations)
    assert history.best.metrics["ap50"] > 0.5
    assert Checkpoint.read(trained / BEST_CHECKPOINT_FILE).progress == {"step": history.best.step}
    assert {result["image_id"] for result in json.loads((trained / COCO_RESULTS_FILE).read_bytes())} == set(range(11))
    assert history.ended.status == "finished"


@pytest.mark.parametrize(
    ("detector", "settings", "stop_at"),
    [
        ("centernet", {}, 3),
        ("fcos", {"optimizer": "sgd", "ema": False}, 8),
        ("yolov1", {"detector.head": "fc", "image_size": 64}, 11),  # has dropout
    ],
)
def test_resumed_run_matches_uninterrupted_run(shards, detector, settings, stop_at):
    reference_run = train_locally(shards, f"reference-{detector}", detector, **settings)
    job = make_train_job(shards, f"resumed-{detector}", detector, **settings)
    for event in iter_training_events(job):
        if isinstance(event, ProgressEvent) and event.step == stop_at:
            job.run.request_stop("interrupted")
    assert job.run.read_history().ended.status == "interrupted"
    job.run.clear_stop_request()
    assert next(iter(list(iter_training_events(job)))).step == stop_at
    assert list_losses(job.run) == list_losses(reference_run)
    torch.testing.assert_close(load_final_weights(job.run), load_final_weights(reference_run), rtol=0, atol=0)


def test_async_scoring_across_crash_matches_sync_scoring(shards, monkeypatch):
    settings = {"epochs": 3, "batch_size": 16, "image_size": 64, "checkpoint_seconds": 1e-6}
    settings["detector.score_threshold"] = 0.0
    sync_run = train_locally(shards, "sync-scoring", **settings)
    monkeypatch.setattr(loop, "ASYNC_SCORING_DEVICES", ("cpu",))
    job = make_train_job(shards, "async-scoring", **settings)
    events = iter_training_events(job)
    last_event = next(event for event, following in pairwise(events) if isinstance(following, ValidationEvent))
    assert last_event.step == 5
    events.close()
    list(iter_training_events(job))

    def list_validations(run):
        return [(event.step, event.epoch, event.metrics, event.best) for event in run.read_history().validations]

    assert len(list_validations(job.run)) == 3
    assert list_validations(job.run) == list_validations(sync_run)
    best_weights = [Checkpoint.read(run / BEST_CHECKPOINT_FILE).weights for run in (job.run, sync_run)]
    torch.testing.assert_close(*best_weights, rtol=0, atol=0)


def test_steps_repeated_after_crash_are_logged_once(shards):
    job = make_train_job(shards, "crashed")
    events = iter_training_events(job)
    next(event for event in events if isinstance(event, ProgressEvent) and event.step == 12)
    events.close()
    assert next(iter(list(iter_training_events(job)))).step == 8
    assert [step for step, _ in list_losses(job.run)] == list(range(1, 17))


def test_checkpoint_seconds_saves_between_validations(shards):
    job = make_train_job(shards, "timed", checkpoint_seconds=1e-6)
    events = iter_training_events(job)
    next(event for event in events if isinstance(event, ProgressEvent) and event.step == 4)
    events.close()
    assert Checkpoint.read(job.run / LAST_CHECKPOINT_FILE).progress["loop"]["step"] == 3


def test_early_stopping_without_improvement_ends_run(shards):
    settings = {"epochs": 9, "patience": 2, "batch_size": 32, "detector.score_threshold": 0.999}
    history = train_locally(shards, "early-stopped", **settings).read_history()
    assert (history.best.epoch, history.best.metrics["ap"]) == (3, 0)
    assert (history.ended.status, history.ended.message) == ("stopped early", "No new best in 2 validations.")


def test_non_finite_loss_error_names_step_term_and_images(shards):
    with pytest.raises(
        DivergedError, match=r"'class' loss is not finite at step 2, on the images (\S*train_\d+.jpg,? ?){8}"
    ):
        train_locally(shards, "diverged", lr=1e30, warmup_steps=0)


def test_gpu_out_of_memory_error_names_settings_to_change(shards):
    message = r"The GPU ran out of memory. Set accumulate=4, .* batch_size \(8\) or image_size \(128\)"
    with (
        pytest.raises(OutOfMemoryError, match=message),
        translate_resource_errors(make_train_job(shards, "out-of-memory", accumulate=2)),
    ):
        raise torch.OutOfMemoryError("CUDA out of memory")


def test_worker_without_storage_access_raises_and_writes_nothing(shards):
    job = make_train_job(shards, "inaccessible")
    job.run.location.remove()
    with pytest.raises(UsageError, match=r"Node .* cannot access .*inaccessible"):
        next(iter_training_events(job))
    assert not job.run.location.exists()


def test_malicious_weights_and_checkpoints_execute_no_code(trained, shards, tmp_path, monkeypatch):
    for name in ("malicious.pth", "malicious.safetensors"):
        torch.save({"conv1.0.weight": TouchOnUnpickle(tmp_path / "ran")}, tmp_path / name)
        for key in ("pretrained", "init"):
            with pytest.raises(INPUT_ERRORS, match=name):
                next(iter_training_events(make_train_job(shards, "malicious", **{key: str(tmp_path / name)})))

    (tmp_path / "injected.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint, job = Checkpoint.read(trained / LAST_CHECKPOINT_FILE), make_train_job(shards, "malicious")
    replace(checkpoint, spec=checkpoint.spec.with_settings(detector={"name": "injected:Fcos"})).write(
        job.run / LAST_CHECKPOINT_FILE
    )
    with pytest.raises(UsageError, match="is a checkpoint of detector 'injected:Fcos', not 'fcos'"):
        next(iter_training_events(job))
    assert not (tmp_path / "ran").exists()


def test_extremenet_without_extreme_points_notes_midpoint_approximation(tmp_path, shapes, shards):
    for split in ("train", "val"):
        write_coco(
            tmp_path / f"data/annotations/instances_{split}.json",
            tmp_path / "data" / split,
            generate_samples(4, len(split)),
        )
    boxes_only = prepare_shards(tmp_path / "data", tmp_path / "shards")
    notes = [
        next(iter_training_events(make_train_job(dataset, f"extreme-{index}", "extremenet"))).notes
        for index, dataset in enumerate([boxes_only, shards])
    ]
    assert "midpoints of the sides for 100% of the boxes" in notes[0][-1]
    assert notes[1] == []


@pytest.mark.parametrize("detector", ["fcos", "faster-rcnn", "centernet"])
def test_detector_family_trains_and_validates_on_coco(real_data, tmp_path, detector):
    dataset = prepare_shards(real_data / "coco-tiny", tmp_path)
    history = train_locally(
        dataset, f"coco-{detector}", detector, epochs=1, batch_size=16, image_size=96
    ).read_history()
    assert (history.ended.status, history.best.images, len(history.best.metrics)) == ("finished", 80, 12)
