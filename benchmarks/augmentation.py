"""Measure what augmentation costs: the time to build a batch, and the time of the step that trains on it.

    python benchmarks/augmentation.py DATA [KEY=VALUE ...]

The configurations take turns, without Ray. A mosaic has more boxes, so its step is timed too.
"""

import sys
import time
from collections import defaultdict
from statistics import median

from detlab.config.overrides import parse_overrides
from detlab.config.resolver import resolve_config
from detlab.data import open_dataset
from detlab.distributed import DistributedContext
from detlab.models.dataset_stats import DatasetStats
from detlab.models.hardware import get_default_device
from detlab.models.spec import ModelSpec
from detlab.run_store.storage import get_storage_root
from detlab.training.data_loader import iter_batches
from detlab.training.step import TrainStep
from detlab_pipelines.stream.rows import read_locally

SETTINGS = {"backbone": "resnet18", "image_size": 256, "batch_size": 8}
AUGMENTATIONS = {
    "The defaults": {},
    "`mosaic=1`": {"mosaic": 1},
    "`mosaic=1 mixup=1`": {"mosaic": 1, "mixup": 1},
    "`mosaic=1 mixup=1 rotate=10`": {"mosaic": 1, "mixup": 1, "rotate": 10},
}
NUM_STEPS = 9


def main() -> None:
    data, *overrides = sys.argv[1:]
    stats = DatasetStats.from_dataset(open_dataset(data, get_storage_root(None)))
    context, streams = DistributedContext(get_default_device()), {}
    for name, augment in AUGMENTATIONS.items():
        config = resolve_config("fcos", settings=SETTINGS | parse_overrides(overrides) | {"augment": augment})
        spec = ModelSpec.from_dataset(config, stats)
        streams[name] = iter_batches(spec, stats, context, 0, read_locally, "eager")
    train_step = TrainStep(spec.build_detector(), config, context)
    batch_seconds, step_seconds = defaultdict(list), defaultdict(list)
    for _ in range(NUM_STEPS):
        for name, stream in streams.items():
            start = time.perf_counter()
            batch = next(stream)
            batch_seconds[name].append((step_start := time.perf_counter()) - start)
            train_step(batch, 1e-5, 0.1).cpu()
            step_seconds[name].append(time.perf_counter() - step_start)
    print("| `augment` | Batch | Step |\n|---|---|---|")
    for name in streams:
        print(f"| {name} | {median(batch_seconds[name]) * 1000:.0f} ms | {median(step_seconds[name]) * 1000:.0f} ms |")


if __name__ == "__main__":
    main()
