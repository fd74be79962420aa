"""Helpers that train small real runs without Ray."""

import subprocess
import sys
from pathlib import Path

import torch

from detlab.config.resolver import resolve_config
from detlab.distributed import DistributedContext
from detlab.models.checkpoint import Checkpoint
from detlab.models.dataset_stats import DatasetStats
from detlab.models.spec import ModelSpec
from detlab.run_store.directory import LAST_CHECKPOINT_FILE
from detlab.run_store.info import build_run_info
from detlab.run_store.storage import get_run_directory, get_storage_root
from detlab.tracking.tracker import Tracker
from detlab.training.worker import TrainJob, run_training
from detlab_pipelines.preparation.cache import prepare_into
from detlab_pipelines.source import Source
from detlab_pipelines.storage import StoragePath
from detlab_pipelines.stream.rows import read_locally

TINY_CONFIG = {
    "backbone": "test_resnet",
    "pretrained": False,
    "image_size": 128,
    "batch_size": 8,
    "epochs": 2,
    "lr": 0.004,
    "precision": "fp32",
}
TINY_ARGUMENTS = [f"{key}={value}" for key, value in TINY_CONFIG.items()]
DETLAB_EXECUTABLE = str(Path(sys.executable).with_name("detlab"))


def prepare_shards(dataset_directory, output_directory):
    return prepare_into(Source.from_data(dataset_directory), StoragePath.from_uri(output_directory))


def make_train_job(dataset, name, detector="fcos", **settings):
    config = resolve_config(detector, settings=TINY_CONFIG | settings)
    run = get_run_directory(get_storage_root(None), name)
    if not run.exists():
        run.create(build_run_info(name, config, dataset))
    stats = DatasetStats.from_dataset(dataset)
    return TrainJob(ModelSpec.from_dataset(config, stats), stats, run)


def iter_training_events(job, device="cpu"):
    """Return a generator that runs `job` in this process."""
    return run_training(job, DistributedContext(torch.device(device)), read_locally)


def train_locally(dataset, name, detector="fcos", track=False, **settings):
    job = make_train_job(dataset, name, detector, **settings)
    list(iter_training_events(job))
    if track:
        with Tracker() as tracker:
            tracker.watch(job.run)
    return job.run


def load_final_weights(run):
    return Checkpoint.read(run / LAST_CHECKPOINT_FILE).weights


def run_cli(*arguments, **options):
    return subprocess.run(
        [DETLAB_EXECUTABLE, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options
    )
