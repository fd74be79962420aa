"""Measure the whole `detlab train` command through Ray: startup, throughput, data wait and memory.

    python benchmarks/command.py fcos --data PATH epochs=12 ...

The arguments are those of `detlab train`. The bare step is then timed in this process, on the run's first batch.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from statistics import fmean, median
from typing import Any

import psutil

from detlab.run_store.directory import RunDirectory
from detlab.run_store.events import ProgressEvent, WarningEvent
from detlab_pipelines.storage import StoragePath

DETLAB = (sys.executable, "-m", "detlab")
SAMPLING_FRACTION = 0.02  # of one core, which CPU training loses to memory sampling
MIN_SAMPLING_SECONDS = 0.06
BARE_WARMUP_STEPS, BARE_STEPS = 2, 30


def time_command(*arguments: str) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run([*DETLAB, *arguments], capture_output=True)
        times.append(time.perf_counter() - start)
    return median(times)


def measure_memory(process: psutil.Process) -> float:
    """Return the GiB of `process` and its descendants, with shared pages counted once."""
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total / 2**30


def measure_training(arguments: list[str], sampling_fraction: float = SAMPLING_FRACTION) -> dict[str, Any]:
    """Run `detlab train` with `arguments`, and return its timings, memory, metrics and warnings."""
    start, memory = time.time(), {}
    with psutil.Popen([*DETLAB, "train", *arguments, "--json"], stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            now = time.time()
            memory[now] = measure_memory(process)
            with suppress(psutil.TimeoutExpired):
                process.wait(max(MIN_SAMPLING_SECONDS, time.time() - now) / sampling_fraction)
        output = process.stdout.read()
    seconds = time.time() - start
    if not output or "folder" not in (result := json.loads(output)):
        raise RuntimeError(f"detlab train {' '.join(arguments)} failed. {output.decode()}")
    history = RunDirectory(StoragePath.from_uri(result["folder"])).read_history()
    reports = [event for event in history.events if isinstance(event, ProgressEvent)]
    sizes = [size for timestamp, size in memory.items() if reports[0].time <= timestamp <= reports[-1].time]
    quarters = [sizes[len(sizes) * index // 4 : len(sizes) * (index + 1) // 4] for index in range(4)]
    return {
        "execution": history.started.facts["execution"],
        "run_directory": result["folder"],
        "steps": history.started.steps,
        "seconds": seconds,
        "first_report_seconds": reports[0].time - start,
        "first_report_step": reports[0].step,
        "images_per_second": result["images_per_second"],
        "median_images_per_second": median(report.images_per_second for report in reports),
        "data_wait": fmean(report.data_wait for report in reports),
        "peak_gib": max(memory.values()),
        "peak_gib_by_quarter": [max(quarter) for quarter in quarters if quarter],
        "metrics": result["metrics"],
        "warnings": [event.message for event in history.events if isinstance(event, WarningEvent)],
    }


def measure_bare_step(run_directory: str) -> float:
    """Return the images per second of the run's step on one worker, without Ray, data loading or logging."""
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # as in a worker; torch reads it once
    # Deferred imports: `measure_training` must not share the cores or the memory with them.
    from detlab.distributed import DistributedContext
    from detlab.inference.loading import load_model
    from detlab.models.dataset_stats import DatasetStats
    from detlab.models.hardware import get_default_device
    from detlab.training.data_loader import iter_batches
    from detlab.training.step import TrainStep
    from detlab_pipelines.shards.dataset import Dataset
    from detlab_pipelines.stream.rows import read_locally

    run, context = RunDirectory(StoragePath.from_uri(run_directory)), DistributedContext(get_default_device())
    spec, execution = load_model(run_directory, context.device).spec, run.read_history().started.facts["execution"]
    stats = DatasetStats.from_dataset(Dataset.open(run.read_info().data))
    batch = next(iter_batches(spec, stats, context, 0, read_locally, execution))
    step, seconds = TrainStep(spec.build_detector(), spec.config, context, execution), []
    for _ in range(BARE_WARMUP_STEPS + BARE_STEPS):
        start = time.perf_counter()
        step(batch, 1e-5, 0.1).cpu()
        seconds.append(time.perf_counter() - start)
    return spec.config.batch_size / fmean(seconds[BARE_WARMUP_STEPS:])  # a mean, like the run's rate


def main() -> None:
    print(f"detlab --help        {time_command('--help'):.2f} s")
    print(f"a config error       {time_command('train', *sys.argv[1:], 'no_such_key=1'):.1f} s")
    result = measure_training(sys.argv[1:])
    print(f"first report         {result['first_report_seconds']:.1f} s (step {result['first_report_step']})")
    print(f"whole command        {result['seconds']:.0f} s")
    print(f"training             {result['images_per_second']:.1f} images/s")
    print(f"the bare step        {measure_bare_step(result['run_directory']):.1f} images/s")
    print(f"waiting for data     {result['data_wait']:.1%}")
    print(f"memory by quarter    {', '.join(f'{size:.2f}' for size in result['peak_gib_by_quarter'])} GiB")
    print(f"validation           {result['metrics']}")


if __name__ == "__main__":
    main()
