"""Reporting a run whose files are damaged, so that a command can continue with the other runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from pydantic import ValidationError

from detlab.console import print_status
from detlab.errors import DamagedRunError, summarize_error
from detlab_pipelines.storage import StoragePath


@contextmanager
def convert_parse_errors(run_name: str, file: StoragePath) -> Iterator[None]:
    """Raise `DamagedRunError` if the block cannot read or parse `file`. A storage outage is not converted."""
    try:
        yield
    except ValidationError as error:
        detail = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, detail["loc"])), detail["msg"]]))
        raise DamagedRunError(f"The run '{run_name}' is damaged: {file} cannot be parsed ({cause}).") from None
    except OSError as error:
        if not (file.is_local or isinstance(error, FileNotFoundError)):
            raise
        cause = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({summarize_error(error)})"
        raise DamagedRunError(f"The run '{run_name}' is damaged: {file} {cause}.") from None


@contextmanager
def skip_damaged_run() -> Iterator[None]:
    """Leave the block with a warning if it raises `DamagedRunError`."""
    try:
        yield
    except DamagedRunError as error:
        warn_once(f"{error} It is skipped. Restore the file, or delete the run's directory.")


@cache
def warn_once(message: str) -> None:
    print_status(message, "yellow")
