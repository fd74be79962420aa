"""The items of gpu_suite.py, in order. Each function runs in its own process and returns a JSON object."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from detlab_detectors.catalogue import CATALOGUE

Result = dict[str, Any]
REPOSITORY = Path(__file__).resolve().parents[1]
MAIN_DETECTORS = ("fcos", "faster-rcnn")
PEER_SIDES = ("torchvision-bf16", "torchvision-compiled")
SHORT_RUN = ("backbone=resnet18", "image_size=160", "epochs=3", "validate_every=3")
SMOKE_RUN = ("backbone=test_resnet", "pretrained=false", "image_size=64", "epochs=1", "batch_size=8")
SMOKE_SHAPE = "2x64x64"


@dataclass(frozen=True)
class Options:
    data: Path
    smoke: bool

    @property
    def backbone(self) -> str:
        return "resnet18" if self.smoke else "resnet50"

    def get_run_arguments(self, *settings: str) -> list[str]:
        """Return the CLI arguments of a training command. A smoke run replaces what a CPU cannot do quickly."""
        if self.smoke:
            overridden = {setting.partition("=")[0] for setting in SMOKE_RUN}
            kept = (setting for setting in settings if setting.partition("=")[0] not in overridden)
            settings = (*(setting.replace("=captured", "=compiled") for setting in kept), *SMOKE_RUN)
        return ["--data", str(self.data), "metric=voc07", *settings]


@dataclass(frozen=True)
class Item:
    """A result with a `failure` entry counts as failed, and keeps what it did measure."""

    name: str
    tier: int
    expected_seconds: int  # an estimate for one H100 with 16 cores
    run: Callable[[Options], Result]
    concurrent: bool = False  # may share the machine with its concurrent neighbours


def run_gpu_tests(options: Options) -> Result:
    # Every pytest worker imports each file that it is given, so the files without a GPU test are left out.
    files = [file for file in sorted(REPOSITORY.glob("tests/**/test_*.py")) if "mark.gpu" in file.read_text()]
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "junit.xml")
        arguments = ["-m", "gpu", "-n", "1" if options.smoke else "12", "--dist=worksteal", "-v", "--tb=short"]
        command = [sys.executable, "-m", "pytest", *arguments, "--durations=10", f"--junitxml={report}", *files]
        exit_status = subprocess.run(command, cwd=REPOSITORY).returncode
        suite = ElementTree.parse(report).find("testsuite")
    counts = {key: int(suite.get(key)) for key in ("tests", "failures", "errors", "skipped")}
    if exit_status or (counts["skipped"] and not options.smoke):
        return counts | {"failure": f"pytest exited with status {exit_status}: {counts}"}
    return counts


def compile_step(detector: str, side: str, options: Options) -> Result:
    """Fill the compiler's cache for the 16 x 512x512 step, and return how long that took."""
    import torch
    from speed import warm_up
    from workloads import Case

    case = f"step:{detector}:16x512x512"
    if options.smoke:  # trace both passes, without the minutes that a CPU's code generation takes
        torch.compiler.set_stance(force_backend="aot_eager")
        case, side = f"step:{detector}:{SMOKE_SHAPE}", side.replace("captured", "compiled")
    return {"case": case, "side": side, "seconds": warm_up(Case.parse(case, options.backbone), side)[1]}


def compile_training(options: Options) -> Result:
    """Write the shards and fill the compiler's cache for both canvases of the captured run."""
    estimate = run_detlab("train", "fcos", "--dry-run", *options.get_run_arguments("execution=captured"))
    return {"seconds": estimate["start_seconds"], "notes": estimate["notes"]}


def time_training(detector: str, settings: tuple[str, ...], options: Options) -> Result:
    from command import measure_training

    name = f"suite-{detector}-{time.time_ns()}"  # so that an interrupted run is not resumed
    result = measure_training([detector, "--name", name, *options.get_run_arguments(*settings)])
    del result["run_directory"]  # the results file is committed
    return {"detector": detector} | result | ({"failure": result["warnings"][0]} if result["warnings"] else {})


def time_cases(cases: list[str], sides: tuple[str, ...], options: Options) -> Result:
    """Warm every side of every case up at once, then time them one at a time."""
    from speed import measure_sides

    if options.smoke:  # the compile items cover the compiled sides
        cases = [f"{case.rpartition(':')[0]}:{SMOKE_SHAPE}" for case in cases]
        sides = ("detlab", "torchvision-default")
    rows = list(measure_sides([(case, side) for case in cases for side in sides], options.backbone))
    failed = [f"{row['case']} {row['side']}" for row in rows if "images_per_second" not in row]
    return {"rows": rows} | ({"failure": f"No timing for {', '.join(failed)}"} if failed else {})


def time_study(detectors: Iterable[str], settings: tuple[str, ...], per_gpu: int, options: Options) -> Result:
    return time_trials(["study", *detectors, "--seeds", "1"], settings, per_gpu, options)


def time_tuning(options: Options) -> Result:
    return time_trials(
        ["tune", "fcos", "--trials", "2" if options.smoke else "8", "--confirm", "0"], SHORT_RUN, 8, options
    )


def time_trials(arguments: list[str], settings: tuple[str, ...], per_gpu: int, options: Options) -> Result:
    per_gpu, start = 1 if options.smoke else per_gpu, time.monotonic()
    name = f"suite-{arguments[0]}-{time.time_ns()}"
    result = run_detlab(*arguments, "--name", name, "--per-gpu", str(per_gpu), *options.get_run_arguments(*settings))
    trials = [{key: trial[key] for key in ("entry", "status", "message", "metrics")} for trial in result["trials"]]
    failed = [trial for trial in trials if trial["status"] not in ("finished", "stopped early")]
    summary = {
        "command": arguments[0],
        "settings": settings,
        "per_gpu": per_gpu,
        "seconds": time.monotonic() - start,
        "trials": trials,
    }
    return summary | ({"failure": f"{len(failed)} trials failed. The first: {failed[0]}"} if failed else {})


def run_detlab(*arguments: str) -> Result:
    from command import DETLAB

    return json.loads(subprocess.check_output([*DETLAB, *arguments, "--json"]))


def list_steps(shape: str, detectors: tuple[str, ...] = MAIN_DETECTORS) -> list[str]:
    return [f"step:{detector}:{shape}" for detector in detectors]


ALL_SIDES = ("detlab:captured", "detlab-muon:captured", "detlab:replayed", "detlab:eager", *PEER_SIDES)
FASTEST_SIDES = ("detlab:captured", *PEER_SIDES)
ITEMS = [
    Item("tests", 1, 210, run_gpu_tests, concurrent=True),
    Item("compile-train", 1, 210, compile_training, concurrent=True),
    *(
        Item(f"compile-{detector}-{side.partition(':')[0]}", 1, 210, partial(compile_step, detector, side), True)
        for detector in MAIN_DETECTORS
        for side in ("detlab:captured", "torchvision-compiled")
    ),
    Item("train-default", 1, 110, partial(time_training, "fcos", ())),
    Item("train-captured", 1, 110, partial(time_training, "fcos", ("execution=captured",))),
    Item("steps-16x512x512", 1, 100, partial(time_cases, list_steps("16x512x512"), ALL_SIDES)),
    Item("steps-2x800x1344", 2, 160, partial(time_cases, list_steps("2x800x1344"), FASTEST_SIDES)),
    # Both detectors at once would not fit in 80 GB.
    *(
        Item(
            f"steps-{name}-16x800x1344", 2, 150, partial(time_cases, list_steps("16x800x1344", (name,)), FASTEST_SIDES)
        )
        for name in MAIN_DETECTORS
    ),
    Item("predict", 2, 60, partial(time_cases, ["predict:fcos:512x384x512"], ("detlab", "torchvision-bf16"))),
    Item("study", 2, 220, partial(time_study, CATALOGUE, SHORT_RUN, 8)),
    Item("tune", 2, 100, time_tuning),
    # The default recipes at their default size: ResNet-50, 512 pixels and 12 epochs.
    *(
        Item(f"accuracy-{index}", 3, 480, partial(time_study, names, ("validate_every=12",), 2))
        for index, names in enumerate(batched(CATALOGUE, 5, strict=False), start=1)
    ),
]
