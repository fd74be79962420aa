"""The command line that is recorded with a run."""

import shlex
import sys
from collections.abc import Sequence
from contextvars import ContextVar

from detlab_pipelines.credentials import strip_credentials

CLI_ARGUMENTS: ContextVar[Sequence[str] | None] = ContextVar("cli_arguments", default=None)  # without the program


def get_command_line() -> str:
    """Return the `detlab` command without credentials, or else the Python script's name.

    A script's arguments are omitted, because there is no rule that identifies the secrets among them.
    """
    if (arguments := CLI_ARGUMENTS.get()) is None:
        words = ["python", *filter(None, sys.argv[:1])]
    else:
        words = ["detlab", *map(strip_credentials, arguments)]
    return shlex.join(words).encode(errors="backslashreplace").decode()  # JSON cannot hold undecodable bytes
