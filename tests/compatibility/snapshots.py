"""Descriptions of the code's public interface, in the form of the files in `release_0_1/snapshots`."""

import ast
import dataclasses
import hashlib
import inspect
import re
from annotationlib import Format, get_annotations
from contextlib import closing
from itertools import islice
from operator import attrgetter
from typing import Annotated, Literal, TypeAliasType, get_args, get_origin

import torch
from pydantic import BaseModel
from typer.main import get_command

import detlab
from detlab.cli.main import app
from detlab.config.resolver import parse_flat_config
from detlab.run_store.events import Event
from detlab_detectors.contract import Setup
from detlab_pipelines.findings import FindingKind
from tests.compatibility.release import iter_training_events, open_run

LOSS_CURVE_STEPS = 4


def list_cli_options():
    """Return each command's options, their choices as `--option=choice`, and its positional arguments by index."""

    def iter_commands(name, command):
        yield name, command
        for child_name, child in getattr(command, "commands", {}).items():
            yield from iter_commands(f"{name} {child_name}", child)

    def iter_options(command):
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for parameter in command.params:
            if parameter in arguments:
                names = [f"argument{arguments.index(parameter)}{'...' if parameter.nargs == -1 else ''}"]
            else:
                names = parameter.opts + parameter.secondary_opts
            yield from names
            # Some options list their choices only in the metavar, where upper case marks a placeholder.
            metavar_parts = parameter.metavar.split("|") if "|" in (parameter.metavar or "") else ()
            choices = parameter.type_descriptor.choices or filter(str.islower, metavar_parts)
            yield from (f"{names[0]}={choice}" for choice in choices)

    return {name: sorted(iter_options(command)) for name, command in iter_commands("detlab", get_command(app))}


def list_config_keys():
    return {detector.name: [setting.key for setting in detector.settings] for detector in detlab.detectors()}


def list_recipe_names():
    return {detector.name: detector.recipes for detector in detlab.detectors()}


def list_keywords(function_name):
    signature = inspect.signature(attrgetter(function_name)(detlab), annotation_format=Format.STRING)
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [name for name, parameter in signature.parameters.items() if parameter.kind not in variadic_kinds]


def list_result_fields(function_name):
    return list_json_fields(resolve_annotations(attrgetter(function_name)(detlab))["return"])


def resolve_annotations(definition):
    """Evaluate a function's or class's annotations, including names imported under `if TYPE_CHECKING`."""
    module = inspect.getmodule(definition)
    namespace = dict(vars(module))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            exec(ast.unparse(node.body), namespace)
    annotations = get_annotations(definition, format=Format.STRING)
    return {name: eval(source, namespace) for name, source in annotations.items()}


def list_event_fields():
    event_classes = get_args(get_args(Event)[0])
    return {cls.model_fields["kind"].default: list_json_fields(cls) for cls in event_classes}


def list_finding_kinds():
    return {"data.check": [kind.name.lower() for kind in FindingKind]}


def list_json_fields(annotation, path=""):
    """Return the dotted path of each JSON field under `annotation`, and `path=value` for each `Literal` value."""
    if isinstance(annotation, TypeAliasType):
        return list_json_fields(annotation.__value__, path)
    if get_origin(annotation) is Annotated:
        return list_json_fields(get_args(annotation)[0], path)
    if get_origin(annotation) is Literal:
        return [f"{path}={value}" for value in get_args(annotation)]
    paths = {field for argument in get_args(annotation) for field in list_json_fields(argument, path)}
    for name, field_type in get_serialized_fields(annotation).items():
        field_path = f"{path}.{name}".removeprefix(".")
        paths |= {field_path, *list_json_fields(field_type, field_path)}
    return sorted(paths)


def get_serialized_fields(annotation):
    """Return field types by JSON name. An alias counts only with `serialize_by_alias`, which `model_dump` needs."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        uses_aliases = annotation.model_config.get("serialize_by_alias")
        fields = annotation.model_fields.items()
        return {(uses_aliases and field.serialization_alias) or name: field.annotation for name, field in fields}
    if dataclasses.is_dataclass(annotation):
        classes = filter(dataclasses.is_dataclass, reversed(annotation.__mro__))
        field_types = {name: field_type for cls in classes for name, field_type in resolve_annotations(cls).items()}
        return {field.name: field_types[field.name] for field in dataclasses.fields(annotation)}
    return {}


def describe_state_dict(flat_config):
    """Return the count and hash of a detector's `state_dict` keys with their shapes, and its module paths.

    The paths make a failure readable. They have `#` for each index, and stop at `body`, the backbone network.
    """
    config = parse_flat_config(flat_config)
    backbone_settings = {key: flat_config[key] for key in ("backbone", "feature_norm") if key in flat_config}
    sides = str(flat_config["image_size"]).split("x")
    setup = Setup(num_classes=3, canvas=(int(sides[0]), int(sides[-1])), pretrained=False, **backbone_settings)
    fitted_config = config.detector_class.fit(config.detector_config, setup, torch.zeros(0, 2))
    with torch.device("meta"):  # the paper recipes' networks take seconds to allocate and initialize
        detector = config.detector_class(fitted_config, setup)
    shapes = {key: list(tensor.shape) for key, tensor in sorted(detector.state_dict().items())}
    suffix = r"(?<=\.body)\..*|\.(weight|bias|running_mean|running_var|num_batches_tracked)$"
    return {
        "modules": sorted({re.sub(r"\.\d+", ".#", re.sub(suffix, "", key)) for key in shapes}),
        "key_count": len(shapes),
        "sha256": hashlib.sha256(repr(shapes).encode()).hexdigest()[:16],
    }


def compute_loss_curve(flat_config, storage):
    """Train for `LOSS_CURVE_STEPS` steps, and return the total loss and the unweighted terms of each."""
    with closing(iter_training_events(open_run(storage, flat_config["detector.name"]), flat_config)) as events:
        progress_events = islice((event for event in events if event.kind == "progress"), LOSS_CURVE_STEPS)
        return [{"loss": event.loss, **event.terms} for event in progress_events]
