import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import ray
import torch

import detlab
from detlab.api.train import TrainResult
from detlab.errors import DivergedError
from detlab.models.checkpoint import Checkpoint
from detlab.models.spec import ModelSpec
from detlab.run_store.directory import LAST_CHECKPOINT_FILE
from detlab.run_store.events import ProgressEvent, StartEvent
from detlab.run_store.storage import get_run_directory, get_storage_root
from detlab.tracking.queries import find_run
from detlab.tracking.store import open_store
from tests.pipelines.datasets import generate_samples, write_dataset
from tests.platform.runs import (
    DETLAB_EXECUTABLE,
    TINY_ARGUMENTS,
    TINY_CONFIG,
    load_final_weights,
    prepare_shards,
    run_cli,
    train_locally,
)
from tests.platform.services import start_process, wait_until

EXAMPLES = Path(__file__).parents[3] / "examples"


def get_run(name):
    return get_run_directory(get_storage_root(None), name)


def wait_for_step(name, step):
    wait_until(
        lambda: any(
            isinstance(event, ProgressEvent) and event.step >= step for event in get_run(name).read_history().events
        )
    )


def test_train_two_workers_match_one_and_score_each_image_once(local_ray, shards, backbone_file, monkeypatch):
    settings = {"pretrained": backbone_file, "optimizer": "sgd", "epochs": 1, "batch_size": 17, "ema": False}
    single_worker_run = train_locally(shards, "one-worker", **settings)
    result = detlab.train("fcos", str(shards.folder), name="two-workers", workers=2, settings=TINY_CONFIG | settings)
    two_worker_run = get_run("two-workers")
    assert (result.images, two_worker_run.read_history().started.facts["workers"]) == (11, 2)

    torch.testing.assert_close(
        load_final_weights(two_worker_run), load_final_weights(single_worker_run), rtol=1e-4, atol=1e-6
    )
    norms = [
        [event.gradient_norm for event in run.read_history().events if isinstance(event, ProgressEvent)]
        for run in (two_worker_run, single_worker_run)
    ]
    assert len(norms[0]) == 4
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    # With the same name, a finished run is not trained again, nor its detector built.
    monkeypatch.delattr(ModelSpec, "build_detector")
    assert detlab.train("fcos", str(shards.folder), name="two-workers", settings=TINY_CONFIG | settings) == result


@pytest.mark.slow
def test_train_worker_without_boxes_matches_one_worker(local_ray, backbone_file, tmp_path):
    """One image of four has boxes, so every step has a worker with none, and one step has no box at all."""
    train = generate_samples(3, box_count_range=(0, 1)) + generate_samples(1, 1, "full")
    dataset = prepare_shards(
        write_dataset(tmp_path / "set", "coco", train, generate_samples(1, 2, "v")), tmp_path / "shards"
    )
    settings = {"pretrained": backbone_file, "optimizer": "sgd", "batch_size": 2, "image_size": "64x64", "ema": False}
    single_worker_run = train_locally(dataset, "background-one-worker", **settings)
    detlab.train("fcos", str(dataset.folder), name="background", workers=2, settings=TINY_CONFIG | settings)
    torch.testing.assert_close(
        load_final_weights(get_run("background")), load_final_weights(single_worker_run), rtol=1e-4, atol=1e-6
    )


def test_train_non_finite_loss_stops_all_workers_without_restart(local_ray, shards):
    with pytest.raises(DivergedError, match="not finite at step 2"):
        detlab.train(
            "fcos",
            str(shards.folder),
            name="diverged-on-ray",
            workers=2,
            **TINY_CONFIG | {"lr": 1e30, "warmup_steps": 0},
        )
    assert sum(isinstance(event, StartEvent) for event in get_run("diverged-on-ray").read_history().events) == 1
    assert find_run("diverged-on-ray").status == "diverged"
    assert open_store().client.get_run(find_run("diverged-on-ray").run_id).info.status == "FAILED"


def count_unroutable_packets():
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


@pytest.mark.ray
def test_train_command_custom_detector_uses_only_loopback(shapes):
    """Without a network, each outbound connection attempt also increments the kernel's OutNoRoutes counter."""
    interfaces_up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    is_offline = Path("/proc/net/snmp").exists() and interfaces_up <= {"lo"}
    initial_count, addresses = is_offline and count_unroutable_packets(), set()
    arguments = ["center_cell:CenterCell", "--data", shapes, "--workers", "2", "--json", *TINY_ARGUMENTS, "epochs=10"]
    with psutil.Popen([DETLAB_EXECUTABLE, "train", *arguments], cwd=EXAMPLES, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            process_ids = {process.pid, *(child.pid for child in process.children(recursive=True))}
            connections = [connection for connection in psutil.net_connections() if connection.pid in process_ids]
            addresses |= {
                endpoint.ip
                for connection in connections
                for endpoint in (connection.laddr, connection.raddr)
                if endpoint
            }
            time.sleep(0.5)
        result = json.loads(process.stdout.read())
    assert set(result) == set(TrainResult.__dataclass_fields__)
    assert (result["name"], result["images"], result["resumed_from_step"]) == ("centercell-1", 11, 0)
    assert result["metrics"]["ap50"] > 0.5
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not is_offline or count_unroutable_packets() == initial_count


@pytest.mark.slow
def test_tune_custom_detector_file_is_sent_to_cluster_workers(local_ray, shards, tmp_path):
    script = (
        f"import sys, detlab; sys.path.append({str(EXAMPLES)!r});"
        f"result = detlab.tune('center_cell:CenterCell', {str(shards.folder)!r}, trials=2, confirm=0, "
        f"settings={TINY_CONFIG});"
        "print([trial.status for trial in result.trials][0], *sorted(result.best.params))"
    )
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
    )
    assert process.stdout.split() == ["finished", "detector.box_weight", "detector.reach", "lr"]


@pytest.mark.ray
@pytest.mark.slow
def test_train_sigterm_saves_checkpoint(shards):
    """No validation runs before the signal, so only the signal can cause a checkpoint."""
    options = ["--name", "terminated", "--workers", 1, *TINY_ARGUMENTS, "epochs=100", "validate_every=100"]
    with start_process([DETLAB_EXECUTABLE, "train", "fcos", "--data", shards.folder, *options]) as process:
        wait_for_step("terminated", 8)
        process.terminate()
        assert process.wait(100) == 130
    run, tracked_run = get_run("terminated"), find_run("terminated")
    saved_step = Checkpoint.read(run / LAST_CHECKPOINT_FILE).progress["loop"]["step"]
    assert saved_step == max(event.step for event in run.read_history().events if isinstance(event, ProgressEvent))
    assert tracked_run.facts["command"] == shlex.join(["detlab", *map(str, process.args[1:])])
    assert (tracked_run.status, tracked_run.facts["message"].partition(".")[0]) == (
        "interrupted",
        f"Saved at step {saved_step}",
    )


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "run_name"),
    [("train(name='script', workers=1, ", "script"), ("tune(name='script-search', trials=1, ", "script-search--t0")],
    ids=["train", "tune"],
)
def test_script_without_sigterm_handler_saves_checkpoint(shards, call, run_name):
    settings = TINY_CONFIG | {"epochs": 100, "validate_every": 100}
    script = f"import detlab; detlab.{call}detector='fcos', data={str(shards.folder)!r}, settings={settings})"
    with start_process([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as process:
        wait_for_step(run_name, 8)
        process.terminate()
        stderr = process.communicate(timeout=100)[1]
    history = get_run(run_name).read_history()
    saved_step = Checkpoint.read(get_run(run_name) / LAST_CHECKPOINT_FILE).progress["loop"]["step"]
    assert saved_step == max(event.step for event in history.events if isinstance(event, ProgressEvent))
    assert (process.returncode, find_run(run_name).status) == (signal.SIGTERM, "interrupted"), stderr
    assert "Traceback" not in stderr


@pytest.mark.ray
@pytest.mark.slow
def test_train_after_sigint_and_kills_matches_uninterrupted_run(shards):
    arguments = ["train", "centernet", "--data", str(shards.folder), *TINY_ARGUMENTS, "epochs=40", "validate_every=5"]
    assert run_cli(*arguments, "--name", "uninterrupted").returncode == 0
    command = [DETLAB_EXECUTABLE, *arguments, "--name", "killed", "--json"]

    with psutil.Popen(command, start_new_session=True) as process:
        wait_for_step("killed", 10)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert (process.returncode, find_run("killed").status) == (130, "interrupted")

    with psutil.Popen(command) as process:
        wait_for_step("killed", 110)
        next(child for child in process.children(recursive=True) if "RayTrainWorker" in child.cmdline()[0]).kill()
        wait_for_step("killed", 220)
        process.kill()

    result = json.loads(run_cli(*command[1:]).stdout)
    assert 200 <= result["resumed_from_step"] < 320
    torch.testing.assert_close(
        load_final_weights(get_run("killed")), load_final_weights(get_run("uninterrupted")), rtol=0, atol=0
    )
    assert [run.run_id for run in detlab.runs() if run.name == "killed"] == [result["run_id"]]
    steps = [point.step for point in open_store().client.get_metric_history(result["run_id"], "train/loss")]
    assert sorted(steps) == sorted({*range(3, 321, 3), *range(40, 321, 40)})


@pytest.mark.slow
def test_train_command_with_mosaic_and_custom_transform_on_two_workers_matches_one(shards, backbone_file, monkeypatch):
    settings = {"pretrained": backbone_file, "optimizer": "sgd", "epochs": 2, "batch_size": 10, "repeat_threshold": 1}
    settings |= {"augment.mosaic": 0.8, "augment.mixup": 0.3, "augment.rotate": 10, "augment.unmixed_epochs": 1}
    settings |= {"augment.transform": "photo_transform:transform"}
    overrides = [f"{key}={value}" for key, value in settings.items()]
    arguments = ["fcos", "--data", shards.folder, "--name", "mosaic-2", "--workers", 2, *TINY_ARGUMENTS, *overrides]
    result = run_cli("train", *arguments, cwd=EXAMPLES)
    assert result.returncode == 0, result.stderr
    monkeypatch.syspath_prepend(EXAMPLES)
    expected = load_final_weights(train_locally(shards, "mosaic-1", **settings))
    torch.testing.assert_close(load_final_weights(get_run("mosaic-2")), expected, rtol=1e-3, atol=1e-5)
