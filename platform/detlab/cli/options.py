"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from detlab.config.overrides import is_override, parse_overrides

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]
DetectorArgument = Annotated[
    str, typer.Argument(metavar="DETECTOR", help="A name from `detlab detectors`, or module:Class.")
]
RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's name, MLflow id or checkpoint, or models:/NAME@ALIAS.")
]
OverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Config overrides; see `detlab detectors NAME`.")
]
EvalOverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="TTA and decoding overrides, such as test.flip=true.")
]
MetricOption = Annotated[
    Literal["coco", "voc07", "voc12"] | None, typer.Option(help="By default the one used in validation, or coco.")
]
BatchSizeOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Images per batch. By default 32 on a GPU and 8 on a CPU.")
]
NameOption = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The run's name. Reuse a name to resume that run.")
]
RecipeOption = Annotated[str, typer.Option(metavar="NAME", help="The base config: default or paper.")]
ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="A YAML config that overrides the recipe.")
]
ClusterOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The cluster that `ray up FILE` started, accessed over SSH.")
]
StorageOption = Annotated[
    str | None,
    typer.Option(metavar="URI", help="Where shards and runs are stored. By default $DETLAB_STORAGE, or $DETLAB_HOME."),
]


def parse_override_arguments(overrides: list[str] | None) -> dict[str, Any]:
    return parse_overrides(overrides or ())


def split_overrides(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the plain `arguments`, and the parsed KEY=VALUE overrides among them."""
    names = [argument for argument in arguments if not is_override(argument)]
    return names, parse_overrides(filter(is_override, arguments))
