"""Time detlab against torchvision, in one run on one machine. It needs no data, downloads, Ray or MLflow.

    python benchmarks/speed.py                           every case that suits the machine
    python benchmarks/speed.py step:fcos:16x512x512      one case: WORK:DETECTOR:BATCHxHEIGHTxWIDTH
    python benchmarks/speed.py --jobs 2 CASE ...         compile the sides of two cases at once

Both sides get the same network, input, batch and frozen layers. A detector that torchvision lacks is timed against its
network without a loss. Each side runs in a separate process, and appends a line to the results file.
"""

import argparse
import json
import math
import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import batched
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import torch
import workloads
from kernels import profile_kernels
from workloads import DEVICE, PEERS, Case

from detlab.models.hardware import get_device_name, resolve_precision
from detlab_detectors.catalogue import CATALOGUE

ON_GPU = DEVICE.type == "cuda"
GPU_CASES = [
    *(
        f"step:{name}:{size}"
        for name in ("fcos", "faster-rcnn")
        for size in ("16x512x512", "2x800x1344", "16x800x1344")
    ),
    "predict:fcos:512x384x512",
    "step:retinanet:16x512x512",
    "step:ssd:32x300x300",
    *(f"step:{name}:16x512x512" for name in CATALOGUE if name not in PEERS),
]
CPU_CASES = ["step:fcos:8x256x320", "step:faster-rcnn:8x256x320", "step:retinanet:8x256x320", "predict:fcos:8x256x320"]
WARM_UP_CALLS, ROUNDS, SECONDS_PER_ROUND = 3, 5, 0.4


def list_sides(case: Case) -> list[str]:
    if case.detector not in PEERS:
        return ["detlab", "bare-network"]
    if ON_GPU and case.work == "step":
        return ["detlab", "detlab:replayed", "torchvision-bf16", "torchvision-compiled"]
    has_bf16 = resolve_precision("auto", DEVICE) == "bf16"  # emulated, a step takes many minutes
    return ["detlab", "torchvision-default", *["torchvision-bf16"] * has_bf16]


def time_calls(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def warm_up(case: Case, side: str) -> tuple[Callable[[], object], float]:
    """Return the call to time, and the seconds that its first calls took to compile, autotune and capture."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = side != "torchvision-default"
    call = workloads.build_call(case, side)
    return call, time_calls(call, WARM_UP_CALLS)


def measure_side(case: Case, side: str, parent: Connection) -> None:
    """Warm up, notify `parent`, and time a round whenever `parent` replies that the machine is idle."""
    call, warm_up_seconds = warm_up(case, side)
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    parent.send("warm")
    parent.recv()
    calls = math.ceil(2 * SECONDS_PER_ROUND / time_calls(call, 2))
    round_seconds = []
    for _ in range(ROUNDS):
        round_seconds.append(time_calls(call, calls))
        parent.send("timed")
        parent.recv()
    metrics = {
        "images_per_second": case.batch * calls / median(round_seconds),
        "warm_up_seconds": warm_up_seconds,
        # Reserved, not allocated: a CUDA graph's memory counts only there.
        "peak_gib": torch.cuda.max_memory_reserved() / 2**30 if ON_GPU else None,
    }
    if case.work == "step":
        metrics["kernels"] = profile_kernels(call, DEVICE)
    parent.send(metrics)


def measure_sides(entries: list[tuple[str, str]], backbone: str) -> Iterator[dict[str, Any]]:
    """Warm all (case, side) `entries` up, at once on a GPU, then yield each one's metrics. A failed side has none.

    The sides take turns in each round, so that a drift in the machine's speed affects them equally.
    """
    context, processes = multiprocessing.get_context("spawn"), []
    for name, side in entries:
        pipe, child_pipe = context.Pipe()
        processes.append(
            (pipe, context.Process(target=measure_side, args=(Case.parse(name, backbone), side, child_pipe)))
        )
        processes[-1][1].start()
        child_pipe.close()
        if not ON_GPU:  # each side uses every core, so they warm up in turn
            pipe.poll(None)
    for pipe, _ in processes:
        with suppress(EOFError):
            pipe.recv()
    for pipe, _ in processes * ROUNDS:
        with suppress(EOFError, OSError):
            pipe.send("go")
            pipe.recv()
    for (name, side), (pipe, _) in zip(entries, processes, strict=True):
        metrics = {}
        with suppress(EOFError, OSError):
            pipe.send("go")
            metrics = pipe.recv()
        yield {"case": name, "side": side, "backbone": backbone, **metrics}
    for _, process in processes:
        process.join()


def format_result(result: dict[str, Any], detlab_rate: float | None) -> str:
    line = f"{result['case']:36} {result['side']:22}"
    if "images_per_second" not in result:
        return f"{line} failed"
    rate, memory = result["images_per_second"], f"  {result['peak_gib']:5.1f} GiB" if ON_GPU else ""
    ratio = f"  detlab is {detlab_rate / rate:.2f}x" if detlab_rate and detlab_rate != rate else ""
    return f"{line} {rate:8.1f} images/s  warm-up {result['warm_up_seconds']:4.0f} s{memory}{ratio}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=GPU_CASES if ON_GPU else CPU_CASES)
    parser.add_argument("--sides", type=lambda text: text.split(","), help="such as detlab:eager,torchvision-default")
    parser.add_argument("--backbone", default="resnet50" if ON_GPU else "resnet18")
    parser.add_argument("--results", type=Path, default=Path("speed.jsonl"))
    parser.add_argument("--jobs", type=int, default=1, help="cases that warm up at once, and must fit the GPU together")
    options = parser.parse_args()

    machine, detlab_rates = {"hardware": get_device_name(DEVICE), "torch": torch.__version__}, {}
    print(f"{machine['hardware']}, torch {machine['torch']}, {options.backbone}")
    for names in batched(options.cases, options.jobs, strict=False):
        entries = [(name, side) for name in names for side in options.sides or list_sides(Case.parse(name, ""))]
        for result in measure_sides(entries, options.backbone):
            if result["side"].startswith("detlab"):
                detlab_rates.setdefault(result["case"], result.get("images_per_second"))
            print(format_result(result, detlab_rates.get(result["case"])), flush=True)
            with options.results.open("a") as file:
                print(json.dumps(result | machine), file=file)


if __name__ == "__main__":
    main()
