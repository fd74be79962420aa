"""Estimate multi-GPU scaling from the step time, the gradient size and the data throughput.

    python benchmarks/scaling.py fcos --data PATH [--step-ms 20,60] [KEY=VALUE ...]

`batch_size` is per worker here. Without `--step-ms`, the step is timed by a dry run on this machine.
"""

import argparse
import time
from contextlib import closing

import detlab
from detlab.config.overrides import parse_overrides
from detlab.config.resolver import resolve_config
from detlab.data import open_dataset
from detlab.models.dataset_stats import DatasetStats
from detlab.models.spec import ModelSpec
from detlab.run_store.storage import get_storage_root
from detlab.runtime.session import open_ray_session
from detlab.training.data_loader import build_batch_sampler
from detlab_pipelines.stream.ray_data import read_on_ray
from detlab_pipelines.stream.rows import stream_rows
from detlab_pipelines.stream.sampler import RankInfo

READ_SECONDS = 10
# GPUs, and the assumed bytes per second over the slowest link of their ring.
CLUSTERS = {
    "8 GPUs in one machine, 200 GB/s": (8, 200e9),
    "64 GPUs in 8 machines, 400 Gbit/s": (64, 50e9),
    "8 machines of one GPU, 20 Gbit/s": (8, 2.5e9),
    "64 machines of one GPU, 20 Gbit/s": (64, 2.5e9),
}


def measure_read_rate(spec: ModelSpec, stats: DatasetStats) -> float:
    """Return the encoded images per second that Ray Data delivers to one worker."""
    with closing(stream_rows(stats.dataset, build_batch_sampler(spec, stats), RankInfo(), 0, read_on_ray)) as stream:
        next(stream)
        start, images = time.perf_counter(), 0
        for rows in stream:
            images += len(getattr(rows, "table", ()))
            if time.perf_counter() - start > READ_SECONDS:
                break
        return images / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("detector")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--data", required=True)
    parser.add_argument("--step-ms", type=lambda text: [float(time) for time in text.split(",")])
    options = parser.parse_intermixed_args()

    settings = parse_overrides(options.settings)
    stats = DatasetStats.from_dataset(open_dataset(options.data, get_storage_root(None)))
    spec = ModelSpec.from_dataset(resolve_config(options.detector, settings=settings), stats)
    batch = spec.config.batch_size
    gradient_bytes = sum(p.nbytes for p in spec.build_detector().parameters() if p.requires_grad)
    with open_ray_session():
        read_rate, steps = measure_read_rate(spec, stats), options.step_ms
        if not steps:
            estimate = detlab.train(options.detector, options.data, workers=1, settings=settings, dry_run=True)
            steps = [1000 * batch / estimate.images_per_second]

    print(f"The gradient has {gradient_bytes / 1e6:.0f} MB, and a worker reads {read_rate:,.0f} images/s.\n")
    print("| Cluster | All-reduce |", *(f"Speed-up, {step:.0f} ms step |" for step in steps))
    print("|---" * (2 + len(steps)) + "|")
    read_ms = 1000 * batch / read_rate
    for name, (gpus, bandwidth) in CLUSTERS.items():
        all_reduce_ms = 1000 * 2 * (gpus - 1) / gpus * gradient_bytes / bandwidth
        speedups = (gpus * max(step, read_ms) / max(step + all_reduce_ms, read_ms) for step in steps)
        print(f"| {name} | {all_reduce_ms:.0f} ms |", *(f"{speedup:.1f} |" for speedup in speedups))


if __name__ == "__main__":
    main()
