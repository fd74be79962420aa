"""Runs on S3, and on a cluster whose nodes can access neither the driver's disk nor the model hub."""

import json
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest
import torch
from pyarrow import fs
from safetensors.torch import load_file

import detlab
from detlab.data import open_dataset
from detlab.models.checkpoint import Checkpoint
from detlab.run_store.directory import BEST_CHECKPOINT_FILE
from detlab.run_store.events import ProgressEvent
from detlab.run_store.storage import get_run_directory, get_storage_root
from detlab_pipelines.storage import StoragePath
from tests.platform.runs import (
    TINY_ARGUMENTS,
    iter_training_events,
    load_final_weights,
    make_train_job,
    run_cli,
    train_locally,
)
from tests.platform.services import make_ray_environment, mount_private_disk, start_ray_cluster, start_s3_bucket

ACCESS_KEY, SECRET_KEY = "AKIAOFTHETEST", "very/secret+phrase"


def create_hub_cache(file, directory):
    repository = directory / "models--timm--test_resnet.r160_in1k"
    for subdirectory in ("refs", "snapshots/first"):
        (repository / subdirectory).mkdir(parents=True)
    (repository / "refs/main").write_text("first")
    shutil.copy(file, repository / "snapshots/first/model.safetensors")
    return str(directory)


def get_modification_times(location):
    file_infos = location.filesystem.get_file_info(fs.FileSelector(location.path, recursive=True))
    return {info.path: info.mtime for info in file_infos if info.is_file}


@pytest.mark.slow
def test_s3_run_resumes_after_crash_and_syncs_to_mlflow(shapes, shards, monkeypatch):
    reference_run = train_locally(shards, "on-disk")
    with start_s3_bucket(ACCESS_KEY, SECRET_KEY) as bucket:
        monkeypatch.setenv("DETLAB_STORAGE", bucket.replace("://", f"://{ACCESS_KEY}:{SECRET_KEY}@"))
        job = make_train_job(open_dataset(shapes, get_storage_root(None)), "on-s3")
        events = iter_training_events(job)
        next(event for event in events if isinstance(event, ProgressEvent) and event.step == 12)
        events.close()
        (crashed,) = (run for run in detlab.runs() if run.name == "on-s3")
        assert (crashed.status, crashed.facts["folder"]) == ("interrupted", bucket.replace("/lab", "/lab/runs/on-s3"))
        assert crashed.facts["data"].startswith("s3://bucket/lab/shards/")

        assert next(iter(list(iter_training_events(job)))).step == 8
        torch.testing.assert_close(load_final_weights(job.run), load_final_weights(reference_run), rtol=0, atol=0)
        scores = detlab.evaluate("on-s3", data=shapes)
        assert scores.metrics["ap"] == pytest.approx(job.run.read_history().best.metrics["ap"], abs=1e-3)
        assert [run.status for run in detlab.runs() if run.name == "on-s3"] == ["finished"]


@pytest.mark.slow
@pytest.mark.ray
def test_s3_storage_uploads_data_and_weights_once_without_leaking_credentials(shards, backbone_file, tmp_path):
    private_directory, environment = tmp_path / "private", make_ray_environment(tmp_path / "user")
    data = shutil.copytree(shards.folder.path, private_directory / "shards")
    with (
        start_s3_bucket(ACCESS_KEY, SECRET_KEY) as bucket,
        mount_private_disk(private_directory, megabytes=10) as (mount_prefix, _),
        start_ray_cluster(environment, nodes=1, command_prefix=mount_prefix) as (address, _),
    ):
        storage = bucket.replace("://", f"://{ACCESS_KEY}:{SECRET_KEY}@")
        root, outputs = StoragePath.from_uri(storage), []
        driver_environment = environment | {
            "RAY_ADDRESS": address,
            "DETLAB_HOME": str(private_directory / "home"),
            "TMPDIR": str(private_directory),
        }
        driver_environment["HF_HUB_CACHE"] = create_hub_cache(backbone_file, private_directory / "hub")

        def run_on_cluster(command, *arguments, **variables):
            process = run_cli(
                command,
                "fcos",
                "--data",
                data,
                *TINY_ARGUMENTS,
                "epochs=1",
                *arguments,
                env=driver_environment | variables,
            )
            outputs.append(process.stdout + process.stderr)
            return process

        rejected = run_on_cluster("train")
        assert rejected.returncode == 2
        assert f"2 of the cluster's 2 nodes cannot use the storage {private_directory / 'home'}" in rejected.stderr
        assert not (private_directory / "home/runs").exists()

        trained = run_on_cluster("train", "pretrained=true", "--storage", storage, "--name", "remote", "--json")
        assert trained.returncode == 0, trained.stderr
        assert json.loads(trained.stdout)["folder"] == bucket.replace("/lab", "/lab/runs/remote")
        weights = Checkpoint.read(get_run_directory(root, "remote") / BEST_CHECKPOINT_FILE).weights
        (frozen,) = (value for name, value in weights.items() if name.endswith("body.conv1.0.weight"))
        assert frozen.equal(load_file(backbone_file)["conv1.0.weight"])
        uploaded = get_modification_times(root / "shards") | get_modification_times(root / "weights")
        assert len(uploaded) == len(list(Path(data).iterdir())) + 2  # the weights, and the verification record

        # The same weights as a file, and a checkpoint that only the driver has. lr=1e-30 leaves it unchanged.
        (get_run_directory(root, "remote") / BEST_CHECKPOINT_FILE).copy_to(
            StoragePath.from_uri(init := private_directory / "init.safetensors")
        )
        settings = (
            f"pretrained={shutil.copy(backbone_file, private_directory)}",
            f"init={init}",
            "lr=1e-30",
            "ema=false",
        )
        tuned = run_on_cluster(
            "tune", *settings, "--trials", 1, "--confirm", 0, "--name", "tuned", DETLAB_STORAGE=storage
        )
        assert tuned.returncode == 0, tuned.stderr
        tuned_weights = Checkpoint.read(get_run_directory(root, "tuned--t0") / BEST_CHECKPOINT_FILE).weights
        torch.testing.assert_close(tuned_weights | {"images_seen": weights["images_seen"]}, weights, rtol=0, atol=1e-20)
        current_files = get_modification_times(root / "shards") | get_modification_times(root / "weights")
        assert uploaded.items() < current_files.items()
        assert len(current_files) == len(uploaded) + 1
        assert len(list(tmp_path.glob("user/.cache/detlab/weights/*.safetensors"))) == 2

        file_contents = [root.filesystem.open_input_file(path).read() for path in get_modification_times(root)]
    file_contents += [file.read_bytes() for file in (private_directory / "home").rglob("*") if file.is_file()]
    assert any(b"s3://bucket/lab/runs/remote" in content for content in file_contents)
    for content in (*file_contents, *(text.encode() for text in outputs)):
        assert not any(
            credential.encode() in content for credential in (ACCESS_KEY, SECRET_KEY, quote(SECRET_KEY, safe=""))
        )
