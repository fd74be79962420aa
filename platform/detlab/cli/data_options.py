"""Dataset options, shared by every command that reads a dataset."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from detlab_pipelines.source import Source

CommandFunction = Callable[..., Any]

_DATA_HELP = "A dataset directory, an annotation file, a data.yaml or obj.data, or shards. Several are concatenated."
# Each field of `Source`: its command-line type, metavar and help text.
_SOURCE_OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "format": (
        str,
        "coco|voc|yolo|...",
        "The format to read if a directory has several. Also cvat, labelme, csv, visdrone, kitti, xywh and xyxy.",
    ),
    "images": (list[str], "DIR", "An additional directory to search for images."),
    "follow_links": (bool, None, "Follow symbolic links that point outside the given directories."),
    "use": (list[str], "SPLIT=NAME", "Read only these annotation sets, as these splits: train=trainval."),
    "keep": (list[str], "CLASS,...", "Keep only these classes."),
    "drop": (list[str], "CLASS,...", "Drop these classes."),
    "merge": (list[str], "OLD,...=NEW", "Merge or rename classes: cat,dog=pet."),
    "max_side": (int, "PIXELS", "Downscale stored images to this longer side."),
    "val_fraction": (float, "FRACTION", "Fraction of train held out if there is no val split (0.2)."),
    "split_seed": (int, "N", "Seed of that split (0)."),
    "split_by": (str, "folder|video|REGEX", "Keep each such group of images on one side of that split."),
    "keep_leaks": (bool, None, "Also train on images that val or test has too, which inflates the scores."),
    "exif": (str, "upright|stored", "Orientation in which EXIF-rotated images were labeled, if ambiguous (upright)."),
    "missing_labels": (
        str,
        "background|skip",
        "Use images without a label file as background, or skip them. Required if most of a split has none.",
    ),
    "max_bad": (float, "FRACTION", "Maximum fraction of invalid images or boxes to skip (0.05). 0 allows none."),
}


def add_data_option(command: CommandFunction) -> CommandFunction:
    """Add `--data PATH` and the data options to `command`, which receives them as one argument, `data: Source`."""
    return _add_source_parameters(command, typer.Option("--data", metavar="PATH", help=_DATA_HELP))


def add_optional_data_option(command: CommandFunction) -> CommandFunction:
    """Add the options of `add_data_option` to `command`, which receives `data=None` if `--data` is omitted."""
    return _add_source_parameters(command, typer.Option("--data", metavar="PATH", help=_DATA_HELP), is_optional=True)


def add_data_argument(command: CommandFunction) -> CommandFunction:
    """Add the options of `add_data_option` to `command`, with the paths as positional arguments."""
    return _add_source_parameters(command, typer.Argument(metavar="PATH", help=_DATA_HELP))


def _add_source_parameters(
    command: CommandFunction, paths_parameter: Any, is_optional: bool = False
) -> CommandFunction:
    @functools.wraps(command)
    def run_command(*, data: list[str] | None, **arguments: Any) -> Any:
        options = {name: arguments.pop(name) for name in _SOURCE_OPTIONS}
        if not data and (given_names := [name for name, value in options.items() if value is not None]):
            raise typer.BadParameter("requires --data", param_hint=_format_flag(given_names[0]))
        return command(data=parse_source(data, options) if data else None, **arguments)

    # `Source` stays unresolved: importing it here would slow down `--help`.
    declared = inspect.signature(command, annotation_format=Format.FORWARDREF).parameters.copy()
    declared["data"] = declared["data"].replace(annotation=Annotated[list[str], paths_parameter])
    if is_optional:
        declared["data"] = declared["data"].replace(
            annotation=Annotated[list[str] | None, paths_parameter], kind=inspect.Parameter.KEYWORD_ONLY, default=None
        )
    keyword_only = inspect.Parameter.KEYWORD_ONLY
    parameters = [parameter.replace(kind=keyword_only) for parameter in declared.values()]
    for name, (value_type, metavar, help_text) in _SOURCE_OPTIONS.items():
        option = typer.Option(_format_flag(name), metavar=metavar, help=help_text)
        parameters.append(
            inspect.Parameter(name, keyword_only, default=None, annotation=Annotated[value_type | None, option])
        )
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def parse_source(paths: list[str], options: dict[str, Any]) -> Source:
    from pydantic import ValidationError

    from detlab_pipelines.source import Source

    given_options = {name: value for name, value in options.items() if value is not None}
    try:
        return Source.model_validate({"paths": paths} | given_options)
    except ValidationError as error:
        first_error = error.errors()[0]
        message = first_error["msg"].removeprefix("Value error, ")
        raise typer.BadParameter(message, param_hint=_format_flag(str(first_error["loc"][0]))) from error


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
