"""`detlab tune` and `detlab study`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import detlab
from detlab.cli.compare import print_comparison
from detlab.cli.data_options import add_data_option
from detlab.cli.options import (
    ConfigOption,
    JsonOption,
    NameOption,
    RecipeOption,
    StorageOption,
    parse_override_arguments,
    split_overrides,
)
from detlab.cli.output import console, format_setting_value, print_notes, print_result, print_table

if TYPE_CHECKING:
    from detlab.tuning.results import TuneResult
    from detlab_pipelines.source import Source

TrialWorkersOption = Annotated[int | None, typer.Option(min=1, metavar="N", help="Workers per trial. By default one.")]
ParallelOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Maximum concurrent trials. By default as many as fit.")
]
PerGpuOption = Annotated[int, typer.Option(min=1, metavar="N", help="Trials that share one GPU.")]


@add_data_option
def tune(
    data: Source,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="DETECTOR | KEY=VALUE",
            help="A name from `detlab detectors`, or module:Class; then overrides of the base config.",
        ),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="Number of trials. The first uses the defaults.")
    ] = None,
    minutes: Annotated[float | None, typer.Option(metavar="N", help="Time budget for the search.")] = None,
    space: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A YAML search space that replaces the detector's.")
    ] = None,
    sampler: Annotated[Literal["tpe", "random", "grid"], typer.Option(help="The search algorithm.")] = "tpe",
    early_stop: Annotated[bool, typer.Option(help="Prune underperforming trials.")] = True,
    confirm: Annotated[
        int, typer.Option(min=0, metavar="N", help="New seeds to rerun the best trial and the defaults on.")
    ] = 3,
    run: Annotated[
        str | None, typer.Option("--run", metavar="RUN", help="Tune this trained run's decoding, without training.")
    ] = None,
    name: NameOption = None,
    workers: TrialWorkersOption = None,
    parallel: ParallelOption = None,
    per_gpu: PerGpuOption = 1,
    recipe: RecipeOption = "default",
    config: ConfigOption = None,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Tune a detector's hyperparameters, and confirm the best trial.

    By default these are its anchors, radii, loss weights and learning rate.
    """
    remaining = list(arguments or ())
    detector = remaining.pop(0) if remaining and "=" not in remaining[0] else None
    settings = parse_override_arguments(remaining)
    result = detlab.tune(
        detector,
        data,
        trials=trials,
        minutes=minutes,
        space=space,
        sampler=sampler,
        early_stop=early_stop,
        confirm=confirm,
        run=run,
        name=name,
        workers=workers,
        parallel=parallel,
        per_gpu=per_gpu,
        recipe=recipe,
        config=config,
        storage=storage,
        settings=settings,
    )

    def render() -> None:
        print_search(result, decoding=run is not None)
        if run is not None:
            overrides = [
                f"{key}={format_setting_value(value)}" for key, value in (settings | result.best.params).items()
            ]
            console.print(f"For `evaluate` and `predict`: {shlex.join([run, *overrides])}", soft_wrap=True)

    print_result(as_json, result, render)


@add_data_option
def study(
    data: Source,
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="DETECTOR | CONFIG | KEY=VALUE",
            help="The entries, as names or YAML files; then config overrides for all of them.",
        ),
    ],
    seeds: Annotated[int, typer.Option(min=1, metavar="N", help="Runs per entry.")] = 3,
    trials: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="First tune each entry with this many trials.")
    ] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write the comparison report.")] = None,
    name: NameOption = None,
    workers: TrialWorkersOption = None,
    parallel: ParallelOption = None,
    per_gpu: PerGpuOption = 1,
    recipe: RecipeOption = "default",
    config: ConfigOption = None,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train several detectors under one protocol, and compare them."""
    entries, settings = split_overrides(arguments)
    result = detlab.study(
        *entries,
        data=data,
        seeds=seeds,
        trials=trials,
        html=html,
        name=name,
        workers=workers,
        parallel=parallel,
        per_gpu=per_gpu,
        recipe=recipe,
        config=config,
        storage=storage,
        settings=settings,
    )

    def render() -> None:
        print_comparison(result.comparison)
        report = html or f"detlab compare {result.name} --html report.html"
        console.print(f"\nBest run on val: {result.best.name}\nReport: {report}", soft_wrap=True)

    print_result(as_json, result, render)


def print_search(result: TuneResult, decoding: bool = False) -> None:
    keys, objective, best = list(result.best.params), result.objective, result.best
    rows = [
        (index, trial.status, trial.metrics.get(objective), *(_format_param(trial.params.get(key)) for key in keys))
        for index, trial in enumerate(result.trials)
    ]
    console.print()
    print_table(["trial", "status", objective, *(key.removeprefix("detector.") for key in keys)], rows)
    if result.confirmation:
        verdict = result.confirmation.verdict
    elif decoding:
        verdict = "It was selected on val, so the score is optimistically biased: use `evaluate --split test`."
    else:
        verdict = "It is not confirmed, so the score is optimistically biased: see --confirm."
    console.print(f"\n{best.name} was best, at {objective} {best.metrics[objective]:.3f}. {verdict}", soft_wrap=True)
    console.print(f"Best config (plots are in the same directory): {result.best_config}", soft_wrap=True)
    print_notes(result.notes)


def _format_param(value: object) -> object:
    return f"{value:.3g}" if isinstance(value, float) else value
