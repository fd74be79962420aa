"""`detlab evaluate`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import detlab
from detlab.cli.data_options import add_optional_data_option
from detlab.cli.options import BatchSizeOption, JsonOption, MetricOption, StorageOption, parse_override_arguments
from detlab.cli.output import print_metrics, print_result

if TYPE_CHECKING:
    from detlab_pipelines.source import Source


@add_optional_data_option
def evaluate(
    data: Source | None,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN | KEY=VALUE",
            help="A run's name, MLflow id or checkpoint; then TTA and decoding overrides, such as test.flip=true.",
        ),
    ] = None,
    predictions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Evaluate this COCO results file instead. It needs no images.")
    ] = None,
    split: Annotated[Literal["train", "val", "test"] | None, typer.Option(help="By default val.")] = None,
    metric: MetricOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the run's detections as COCO results.")
    ] = None,
    save_thresholds: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write each class's best-F1 threshold, for `predict --threshold`."),
    ] = None,
    batch_size: BatchSizeOption = None,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate a trained run, or a predictions file. A run's data and data options are the default."""
    remaining = list(arguments or ())
    run = remaining.pop(0) if remaining and not (predictions and "=" in remaining[0]) else None
    result = detlab.evaluate(
        run,
        data=data,
        predictions=predictions,
        split=split,
        metric=metric,
        out=out,
        save_thresholds=save_thresholds,
        batch_size=batch_size,
        storage=storage,
        settings=parse_override_arguments(remaining),
    )
    operating_points = {name: asdict(point) for name, point in result.thresholds.items()}
    print_result(
        as_json,
        result,
        lambda: print_metrics(f"{result.name}, by the {result.metric} metric", result, operating_points),
    )
