"""The entry point: command registration and exit statuses."""

import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from detlab.cli import cluster, compare, data, demo, evaluate, inspect, listing, predict, train, tune
from detlab.errors import ERROR_PREFIX, INPUT_ERRORS, TrainingError
from detlab.logs import print_redacted_traceback
from detlab.run_store.command_line import CLI_ARGUMENTS
from detlab_pipelines.credentials import strip_credentials


class _OverrideHintCommand(TyperCommand):
    """A command that adds a hint when a config override is written as an option, such as --epochs 3."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            accepts_overrides = any("KEY=VALUE" in (parameter.metavar or "") for parameter in self.params)
            if accepts_overrides and hasattr(error, "possibilities"):  # NoSuchOption, which Typer does not export
                ctx.fail(f"{error.format_message()}\nWrite a config override as KEY=VALUE, such as epochs=12.")
            raise


app = typer.Typer(
    help="Train, tune and compare object detectors on Ray.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich's columns leave a few words to a line on a narrow terminal
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo.demo,
    listing.detectors,
    inspect.inspect,
    train.train,
    tune.tune,
    tune.study,
    compare.compare,
    listing.runs,
    listing.ui,
    evaluate.evaluate,
    predict.predict,
    predict.export,
    predict.register,
):
    app.command(cls=_OverrideHintCommand)(command)
app.command(context_settings={"allow_interspersed_args": False})(cluster.submit)  # makes -- optional
app.add_typer(data.app, name="data")
app.add_typer(cluster.jobs_app, name="jobs")
app.add_typer(cluster.cluster_app, name="cluster")


@app.callback(invoke_without_command=True)
def _print_version(version: Annotated[bool, typer.Option("--version", help="Print detlab's version.")] = False) -> None:
    if version:
        from detlab.environment import get_code_version

        print(f"detlab {get_code_version()}")
        raise typer.Exit


def main() -> None:
    """Run the CLI. Exit with 2 on invalid input, 130 after Ctrl-C or SIGTERM, and 1 on any other error."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # handle SIGTERM like Ctrl-C
    # torch, Ray and MLflow create many long-lived objects on import, which the garbage collector need not rescan.
    gc.set_threshold(100_000)
    sys.excepthook = print_redacted_traceback
    CLI_ARGUMENTS.set(CLI_ARGUMENTS.get() or sys.argv[1:])  # a job has set the arguments that the user submitted
    sys.path.append(str(Path.cwd()))  # for a detector given as module:Class
    # With --json, only `print_result` writes to stdout; what libraries print goes to stderr.
    default_stream = sys.stderr if "--json" in sys.argv and "--help" not in sys.argv else sys.stdout
    with exit_on_error(), redirect_stdout(default_stream):
        app()


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except (*INPUT_ERRORS, TrainingError, OSError) as error:
        print(strip_credentials(f"{ERROR_PREFIX}{error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, INPUT_ERRORS) else 1)
