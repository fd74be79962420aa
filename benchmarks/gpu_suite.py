"""Test and measure everything that needs a GPU, most important first.

    python benchmarks/gpu_suite.py --data voc2007 --minutes 9    run the items that have not passed yet
    python benchmarks/gpu_suite.py --data voc2007 'train-*'      run these items, even if they have passed
    python benchmarks/gpu_suite.py --smoke                       run every item at a tiny size on the CPU
    python benchmarks/gpu_suite.py --tables                      print the tables of docs/performance.md

Each item runs in its own process with a timeout, and appends its result or its traceback to the results file.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from datetime import date
from fnmatch import fnmatch
from itertools import groupby
from pathlib import Path
from typing import Any

import psutil
import torch
from gpu_items import ITEMS, Item, Options
from gpu_tables import format_tables

from detlab.models.hardware import get_default_device, get_device_name
from detlab_pipelines.synthetic import write_shapes

Record = dict[str, Any]
TIMEOUT_FACTOR = 2  # times an item's expected seconds
SMOKE_TIMEOUT_SECONDS = 1800
INTERRUPT_GRACE_SECONDS = 10
LOG_TAIL_CHARACTERS = 6000
# Each process would otherwise start a thread and a compiler for every core.
CONCURRENT_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}


def read_records(file: Path) -> dict[str, Record]:
    """Return the latest record of each item, in the order of `ITEMS`."""
    lines = file.read_text().splitlines() if file.exists() else []
    latest = {record["item"]: record for record in map(json.loads, lines)}
    return {item.name: latest[item.name] for item in ITEMS if item.name in latest}


def select_items(patterns: list[str], max_tier: int | None, records: dict[str, Record]) -> list[Item]:
    """Return the items that match `patterns`, or without patterns those that have not passed."""
    items = [item for item in ITEMS if max_tier is None or item.tier <= max_tier]
    if patterns:
        return [item for item in items if any(fnmatch(item.name, pattern) for pattern in patterns)]
    return [item for item in items if records.get(item.name, {}).get("status") != "passed"]


def group_items(items: list[Item]) -> Iterator[list[Item]]:
    """Yield the groups that run at once: concurrent neighbours together, and every other item alone."""
    for _, group in groupby(items, lambda item: item.concurrent or item.name):
        yield list(group)


def stop_process_tree(process: psutil.Popen) -> None:
    """Interrupt first, so that pytest and Python print what they were doing."""
    members = [process, *process.children(recursive=True)]
    os.killpg(process.pid, signal.SIGINT)
    for member in psutil.wait_procs(members, INTERRUPT_GRACE_SECONDS)[1]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


def run_item(item: Item, options: Options, log_directory: Path, deadline: float) -> Record:
    """Run `item` in a child process that ends by `deadline`, and return its record."""
    timeout = SMOKE_TIMEOUT_SECONDS if options.smoke else TIMEOUT_FACTOR * item.expected_seconds
    timeout = max(0, min(timeout, deadline - time.monotonic()))
    log_file, result_file = log_directory / f"{item.name}.log", log_directory / f"{item.name}.json"
    result_file.unlink(missing_ok=True)
    arguments = [item.name, "--data", str(options.data), "--child", str(result_file), *["--smoke"] * options.smoke]
    environment = os.environ | (CONCURRENT_ENVIRONMENT if item.concurrent else {})
    start, failure = time.monotonic(), None
    with log_file.open("w") as log:
        command = [sys.executable, "-u", __file__, *arguments]
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment, process_group=0)
        try:
            if exit_status := process.wait(timeout):
                failure = f"Exited with status {int(exit_status)}"
        except psutil.TimeoutExpired:
            failure = f"Timed out after {timeout:.0f} s"
            stop_process_tree(process)
    result = json.loads(result_file.read_text()) if result_file.exists() else {}
    failure = result.pop("failure", failure)
    record = {"item": item.name, "status": "passed", "seconds": time.monotonic() - start, "result": result}
    if failure:
        log_tail = log_file.read_text(errors="replace")[-LOG_TAIL_CHARACTERS:]
        record |= {"status": "failed", "failure": failure, "log": log_tail}
    return record


def run_suite(items: list[Item], options: Options, results_file: Path, log_directory: Path, minutes: float) -> bool:
    """Run `items` until the next is not expected to end within `minutes`. Return whether all that ran passed."""
    deadline, all_passed = time.monotonic() + 60 * minutes - INTERRUPT_GRACE_SECONDS, True
    context = {"hardware": get_device_name(get_default_device()), "torch": torch.__version__, "date": str(date.today())}
    for group in group_items(items):
        expected_seconds = max(item.expected_seconds for item in group)
        if time.monotonic() + expected_seconds > deadline:
            print(f"Stopping before {group[0].name}: it needs about {expected_seconds} s. Run again to resume.")
            break
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            for future in as_completed(
                [pool.submit(run_item, item, options, log_directory, deadline) for item in group]
            ):
                record = future.result()
                with results_file.open("a") as file:
                    print(json.dumps(record | context), file=file)
                print(f"{record['item']:42}{record['status']} {record['seconds']:5.0f} s", flush=True)
                if record["status"] == "failed":
                    all_passed = False
                    print(f"{record['log']}\n{record['failure']}\n", flush=True)
    return all_passed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help=f"of these items: {', '.join(item.name for item in ITEMS)}")
    parser.add_argument("--data", type=Path, help="VOC2007, with its train and val splits")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop within this time")
    parser.add_argument("--tier", type=int, help="the last tier to run")
    parser.add_argument("--results", type=Path, help="default: gpu_results.jsonl beside this script")
    parser.add_argument("--logs", type=Path, help="directory for each item's output; default: a temporary one")
    parser.add_argument("--smoke", action="store_true", help="check the suite itself, on generated data and the CPU")
    parser.add_argument("--tables", action="store_true", help="print the tables without running anything")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for pattern in arguments.patterns:
        if not select_items([pattern], arguments.tier, {}):
            parser.error(f"no item matches '{pattern}'")
    if not (arguments.smoke or arguments.tables or arguments.child):
        if not torch.cuda.is_available():
            parser.error("torch sees no GPU. --smoke runs without one")
        if not (arguments.data and arguments.data.is_dir()):
            parser.error(f"--data must be the directory of VOC2007, and is {arguments.data}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.child:
        (item,) = select_items(arguments.patterns, None, {})
        arguments.child.write_text(json.dumps(item.run(Options(arguments.data, arguments.smoke))))
        return
    results_file, all_passed = arguments.results or Path(__file__).with_name("gpu_results.jsonl"), True
    with tempfile.TemporaryDirectory(prefix="gpu-suite-") as scratch:
        if arguments.smoke:
            os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", DETLAB_HOME=f"{scratch}/home")
            results_file = arguments.results or Path(scratch, "results.jsonl")
            arguments.data = write_shapes(Path(scratch, "shapes"), train=16, val=8)
        if not arguments.tables:
            (log_directory := (arguments.logs or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
            items = select_items(arguments.patterns, arguments.tier, read_records(results_file))
            options = Options(arguments.data.resolve(), arguments.smoke)
            all_passed = run_suite(items, options, results_file, log_directory, arguments.minutes)
        records = read_records(results_file)
    print(*sorted({f"\n{record['hardware']}, torch {record['torch']}" for record in records.values()}), end="\n\n")
    print(format_tables({name: record["result"] for name, record in records.items()}))
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
