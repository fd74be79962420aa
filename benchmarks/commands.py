"""Time every local command, through the CLI and the Python API, on each of the given datasets.

    python benchmarks/commands.py bccd voc2007
    python benchmarks/commands.py voc2007 --only train evaluate    `train` makes the run that later commands use

The network is tiny, so that detlab's overhead shows. The CLI's time includes its imports. The API's is a call in this
process, which has imported its module. A dataset needs a JPEGImages directory. Each column starts with an empty home.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

from command import DETLAB

import detlab

SETTINGS = {"backbone": "test_resnet", "pretrained": False, "image_size": 64, "epochs": 1}


class Command(NamedTuple):
    name: str
    arguments: tuple[Any, ...] = ()
    options: dict[str, Any] = {}  # noqa: RUF012
    settings: dict[str, Any] = {}  # noqa: RUF012

    def run_cli(self) -> None:
        options = [f"--{name}={value}" for name, value in self.options.items()]
        settings = [f"{key}={value}" for key, value in self.settings.items()]
        words = [*self.name.split(), *map(str, self.arguments), *options, *settings]
        subprocess.run([*DETLAB, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)

    def import_function(self) -> Callable[[], object]:
        function = reduce(getattr, self.name.split(), detlab)
        return partial(function, *self.arguments, **self.options, **self.settings)


def list_commands(data: Path, home: Path) -> list[Command]:
    return [
        Command("detectors"),
        Command("data check", (data,)),
        Command("data prepare", (data,), {"out": home / "shards"}),
        Command("inspect", ("fcos",), {"data": data, "out": home / "inspect"}, SETTINGS),
        Command("train", ("fcos",), {"data": data, "name": "first"}, SETTINGS),
        Command("evaluate", ("first",)),
        Command("predict", ("first", data / "JPEGImages"), {"out": home / "predictions"}),
        Command("export", ("first",), {"out": home / "model.onnx"}),
        Command("register", ("first", "model")),
        Command("tune", ("fcos",), {"data": data, "trials": 2, "confirm": 0}, SETTINGS),
        Command("study", ("fcos", "yolov3"), {"data": data, "seeds": 1, "name": "pair"}, SETTINGS),
        Command("compare", ("pair",), {"html": home / "report.html"}),
        Command("runs"),
    ]


def time_commands(data: Path, interface: str, only: list[str] | None) -> dict[str, float]:
    seconds = {}
    with tempfile.TemporaryDirectory() as home, Path(home, "stderr.log").open("w") as log, redirect_stderr(log):
        os.environ["DETLAB_HOME"] = home
        for command in list_commands(data, Path(home)):
            if not only or command.name in only:
                call = command.run_cli if interface == "CLI" else command.import_function()
                start = time.perf_counter()
                call()
                seconds[command.name] = time.perf_counter() - start
                print(f"{data.name}, {interface}, {command.name}: {seconds[command.name]:.1f} s", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", metavar="COMMAND")
    options = parser.parse_args()
    columns = {
        f"{data.name}, {interface}": time_commands(data.resolve(), interface, options.only)
        for data in options.datasets
        for interface in ("CLI", "Python")
    }
    print(f"| Seconds | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name in next(iter(columns.values())):
        print(f"| `{name}` | {' | '.join(f'{seconds[name]:.1f}' for seconds in columns.values())} |")


if __name__ == "__main__":
    main()
