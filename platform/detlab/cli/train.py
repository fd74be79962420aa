"""`detlab train`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

import detlab
from detlab.cli.data_options import add_data_option
from detlab.cli.options import (
    ConfigOption,
    DetectorArgument,
    JsonOption,
    NameOption,
    OverridesArgument,
    RecipeOption,
    StorageOption,
    parse_override_arguments,
)
from detlab.cli.output import console, print_metrics, print_notes, print_result
from detlab.console import format_duration

if TYPE_CHECKING:
    from detlab.training.dry_run import DryRunEstimate
    from detlab_pipelines.source import Source


@add_data_option
def train(
    detector: DetectorArgument,
    data: Source,
    overrides: OverridesArgument = None,
    name: NameOption = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Data-parallel workers. By default one per GPU, or one on a CPU."),
    ] = None,
    recipe: RecipeOption = "default",
    config: ConfigOption = None,
    storage: StorageOption = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Time a few steps; estimate memory, disk use and duration.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Train a detector, validating after each epoch."""
    options: dict[str, Any] = {"name": name, "workers": workers, "recipe": recipe, "config": config, "storage": storage}
    options["settings"] = parse_override_arguments(overrides)
    if dry_run:
        estimate = detlab.train(detector, data, dry_run=True, **options)
        print_result(as_json, estimate, lambda: _print_dry_run_estimate(estimate))
        return
    result = detlab.train(detector, data, **options)

    def render() -> None:
        console.print(f"\n{result.name} {result.status}, at {result.images_per_second:,.1f} images/s.")
        print_metrics(f"Epoch {result.best_epoch} was best", result)
        console.print(f"Checkpoint: {result.checkpoint}", soft_wrap=True)

    print_result(as_json, result, render)


def _print_dry_run_estimate(estimate: DryRunEstimate) -> None:
    memory = f"{decimal(estimate.memory_bytes)} of RAM"
    if estimate.gpu_bytes:
        memory = f"{decimal(estimate.gpu_bytes)} of the GPU's {decimal(estimate.gpu_capacity_bytes or 0)}, and {memory}"
    free = "" if estimate.free_bytes is None else f", with {decimal(estimate.free_bytes)} free"
    start_time, train_time, validation_time = map(
        format_duration, (estimate.start_seconds, estimate.train_seconds, estimate.validation_seconds)
    )
    checkpoint_size, data_size = decimal(estimate.checkpoint_bytes), decimal(estimate.data_bytes)
    lines = {
        "Workers": f"{estimate.workers} x {estimate.hardware}, {estimate.precision}, {estimate.execution}",
        "Speed": f"{estimate.images_per_second:,.1f} images/s, over {estimate.timed_steps:,} steps",
        "Memory": f"{memory}, per worker",
        "Disk": f"{checkpoint_size} for checkpoints{free}. The shards take {data_size}",
        "Time": f"{start_time} to start, {train_time} for {estimate.steps:,} steps, {validation_time} to validate",
        "Finish": f"in about {format_duration(estimate.seconds)}, at {estimate.finish:%Y-%m-%d %H:%M %Z}",
    }
    for label, line in lines.items():
        console.print(f"{label:8} {line}", soft_wrap=True)
    print_notes(estimate.notes)
