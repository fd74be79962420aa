"""Access to the files that release 0.1.0 wrote, and training on its shards without Ray."""

import json
from pathlib import Path

import torch

from detlab.config.resolver import parse_flat_config
from detlab.distributed import DistributedContext
from detlab.models.dataset_stats import DatasetStats
from detlab.models.spec import ModelSpec
from detlab.run_store.info import build_run_info
from detlab.run_store.storage import get_run_directory, get_storage_root
from detlab.training.worker import TrainJob, run_training
from detlab_pipelines.shards.dataset import Dataset
from detlab_pipelines.stream.rows import read_locally

RELEASE_DIRECTORY = Path(__file__).parent / "release_0_1"
# The stored losses come from AVX-512 kernels. AVX2 kernels match them closely; scalar ones differ by up to 7%.
MIN_LOSS_TOLERANCE = 0 if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") else 0.2


def read_json(relative_path):
    return json.loads((RELEASE_DIRECTORY / relative_path).read_bytes())


def open_shards():
    return Dataset.open(RELEASE_DIRECTORY / "shards")


def open_run(storage, name):
    return get_run_directory(get_storage_root(storage), name)


def iter_training_events(run, flat_config):
    """Start or resume `run` in this process. No recipe applies: a key absent from `flat_config` has its default."""
    config, dataset = parse_flat_config(flat_config), open_shards()
    if not run.exists():
        run.create(build_run_info(run.name, config, dataset))
    stats = DatasetStats.from_dataset(dataset)
    job = TrainJob(ModelSpec.from_dataset(config, stats), stats, run)
    return run_training(job, DistributedContext(torch.device("cpu")), read_locally)
