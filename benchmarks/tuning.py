"""Trials per hour: detlab's reused actors against Ray's documented pattern of a TorchTrainer inside each Tune trial.

    python benchmarks/tuning.py [--trials 12]

Both sides train the same settings with the same worker function and concurrency, on generated images, without early
stopping. Ray's startup is not timed. detlab's time includes MLflow and its plots, which the other side lacks.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import detlab
from detlab.run_store.directory import RunDirectory
from detlab.run_store.events import ProgressEvent
from detlab.run_store.storage import get_run_directory, get_storage_root
from detlab.runtime.resources import Allocation, allocate_resources, describe_nodes, list_cluster_nodes
from detlab.runtime.session import open_ray_session
from detlab_pipelines.synthetic import write_shapes

TRIAL_SETTINGS = {
    "backbone": "test_resnet",
    "pretrained": False,
    "image_size": 128,
    "batch_size": 8,
    "epochs": 2,
    "lr": 0.004,
}


def train_trial(trial: dict[str, Any]) -> None:
    """The imports are local, so that only the worker process loads them."""
    import ray.train

    from detlab.config.resolver import parse_flat_config
    from detlab.distributed import DistributedContext
    from detlab.models.dataset_stats import DatasetStats
    from detlab.models.spec import ModelSpec
    from detlab.runtime.worker_setup import setup_device
    from detlab.training.worker import TrainJob, run_training
    from detlab_pipelines.shards.dataset import Dataset
    from detlab_pipelines.stream.ray_data import read_on_ray

    info = trial["run"].read_info()
    stats = DatasetStats.from_dataset(Dataset.open(info.data))
    job = TrainJob(ModelSpec.from_dataset(parse_flat_config(info.config), stats), stats, trial["run"])
    for event in run_training(job, DistributedContext(setup_device(trial["allocation"])), read_on_ray):
        if event.kind == "validated":
            ray.train.report({"ap": event.metrics["ap"]})


def launch_trial(trial: dict[str, Any]) -> None:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    allocation = trial["allocation"]
    TorchTrainer(
        train_trial,
        train_loop_config=trial,
        scaling_config=ScalingConfig(
            num_workers=1, use_gpu=allocation.gpus > 0, resources_per_worker=allocation.per_worker
        ),
        run_config=RunConfig(name="ray", storage_path=trial["run"].location.path, callbacks=[TuneReportCallback()]),
    ).fit()


def run_tune_over_train(runs: list[RunDirectory], allocation: Allocation, scratch: Path) -> None:
    from ray import tune

    # With its usual CPU, each driver would leave none for its worker, and the search would hang.
    driver = tune.with_resources(launch_trial, tune.PlacementGroupFactory([{"CPU": 0, "memory": 1}]))
    results = tune.Tuner(
        driver,
        param_space={"run": tune.grid_search(runs), "allocation": allocation},
        tune_config=tune.TuneConfig(max_concurrent_trials=allocation.runs, trial_dirname_creator=lambda t: t.trial_id),
        run_config=tune.RunConfig(storage_path=str(scratch), verbose=0),
    ).fit()
    if results.errors:
        raise results.errors[0]


def list_idle_seconds(runs: list[RunDirectory], concurrency: int) -> list[float]:
    """Return the seconds from each trial's last validation to the end of its successor's first step."""
    events = [run.read_history().events for run in runs]
    ends = sorted(max(event.time for event in run_events if event.kind == "validated") for run_events in events)
    starts = sorted(
        next(event.time for event in run_events if isinstance(event, ProgressEvent)) for run_events in events
    )
    return [start - end for end, start in zip(ends, starts[concurrency:], strict=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=12)
    trials = parser.parse_args().trials

    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        os.environ["DETLAB_HOME"] = directory
        with open_ray_session():
            shards = detlab.data.prepare(write_shapes(scratch / "shapes", train=128, val=24), out=scratch / "shards")
            nodes, root = list_cluster_nodes(), get_storage_root(None)
            allocation = allocate_resources(nodes, 1, min(trials, 2))
            options = {"trials": trials, "parallel": allocation.runs, "confirm": 0, "early_stop": False}

            tune, start = detlab.tune, time.perf_counter()
            result = tune("centernet", str(shards.folder), settings=TRIAL_SETTINGS, **options)
            warm_seconds = time.perf_counter() - start
            warm = [get_run_directory(root, trial.name) for trial in result.trials]

            cold = [run.get_sibling(f"cold-{index}") for index, run in enumerate(warm)]
            for run, warm_run in zip(cold, warm, strict=True):
                run.create(warm_run.read_info())
            start = time.perf_counter()
            run_tune_over_train(cold, allocation, scratch / "tune")
            cold_seconds = time.perf_counter() - start

        hardware = warm[0].read_history().started.facts["hardware"]
        print(f"{describe_nodes(nodes)}. {trials} trials, {allocation}. {hardware}\n")
        print("| | Seconds | Trials an hour | Seconds between trials: median | longest |\n|---|---|---|---|---|")
        for label, seconds, runs in ("detlab", warm_seconds, warm), ("Tune over Train", cold_seconds, cold):
            idle_seconds, rate = list_idle_seconds(runs, allocation.runs), 3600 * trials / seconds
            print(f"| {label} | {seconds:.0f} | {rate:,.0f} | {median(idle_seconds):.1f} | {max(idle_seconds):.1f} |")
        num_identical = sum(
            a.read_history().best.metrics == b.read_history().best.metrics for a, b in zip(warm, cold, strict=True)
        )
        print(f"\nSpeedup: {cold_seconds / warm_seconds:.1f}. {num_identical} of {trials} trials score identically.")


if __name__ == "__main__":
    main()
