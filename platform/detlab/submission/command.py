"""Parsing a detlab command line with the CLI's parser, and serializing it back to arguments."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import typer

from detlab.config.overrides import is_override, parse_overrides
from detlab.errors import UsageError

LOCAL_ONLY_COMMANDS = ("submit", "jobs", "cluster", "ui")


@dataclass
class Command:
    verbs: list[str]  # ["train"], or ["data", "check"]
    positional: list[str]
    options: dict[str, Any]  # options set on the command line, by parameter name
    flags: dict[str, list[str]]  # each option's flag, followed by its negation if any

    @classmethod
    def parse(cls, argv: Sequence[str]) -> Command:
        from detlab.cli.main import app

        parser: Any = typer.main.get_command(app)
        verbs: list[str] = []
        remaining = list(argv[1:] if argv[:1] == ["detlab"] else argv)
        while hasattr(parser, "commands"):
            choices = [name for name in parser.commands if verbs or name not in LOCAL_ONLY_COMMANDS]
            if not remaining or remaining[0] not in choices:
                raise UsageError(_format_unknown_command(remaining[:1], choices))
            verbs.append(remaining.pop(0))
            parser = parser.commands[verbs[-1]]
        try:
            context = parser.make_context(" ".join(["detlab", *verbs]), remaining, help_option_names=["-h", "--help"])
        except Exception as error:
            if not hasattr(error, "format_message"):  # Typer does not export the class of its usage errors
                raise
            raise UsageError(f"{' '.join(verbs)}: {error.format_message()}") from error
        command = cls(verbs, [], {}, {})
        for parameter in parser.params:
            value = context.params[parameter.name]
            if context.get_parameter_source(parameter.name).name != "COMMANDLINE":
                continue
            if parameter.param_type_name == "argument" and parameter.name != "data":
                command.positional += _to_string_list(value)
            else:
                command.options[parameter.name] = value
                command.flags[parameter.name] = [*parameter.opts[:1], *parameter.secondary_opts]
        return command

    @property
    def verb(self) -> str:
        return self.verbs[0]

    @property
    def targets(self) -> list[str]:
        """The positional arguments other than overrides: detectors, files and runs."""
        return [argument for argument in self.positional if not is_override(argument)]

    @property
    def settings(self) -> dict[str, Any]:
        return parse_overrides(filter(is_override, self.positional))

    def to_argv(self) -> list[str]:
        argv, paths = list(self.verbs), []
        for name, value in self.options.items():
            flags = self.flags[name]
            if not flags[0].startswith("-"):  # `data check` and `data prepare` take their data without a flag
                paths = _to_string_list(value)
            elif isinstance(value, bool):
                argv.append(flags[0] if value else flags[-1])
            else:
                argv += [argument for item in _to_string_list(value) for argument in (flags[0], item)]
        return [*argv, "--", *paths, *self.positional]


def _to_string_list(value: Any) -> list[str]:
    return [str(item) for item in value] if isinstance(value, list | tuple) else [str(value)]


def _format_unknown_command(given: list[str], choices: list[str]) -> str:
    if not given:
        return f"Missing command after --. Choose from {', '.join(choices)}."
    if given[0] in LOCAL_ONLY_COMMANDS:
        return f"`{given[0]}` runs locally and cannot be submitted. Pass --cluster to it directly."
    suggestion = difflib.get_close_matches(given[0], choices, n=1)
    hint = f"Did you mean '{suggestion[0]}'?" if suggestion else f"Choose from {', '.join(choices)}."
    return f"Unknown command '{given[0]}'. {hint}"
