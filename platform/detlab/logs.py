"""The log file, which receives third-party logs, and tracebacks. Both are written without credentials."""

import logging
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import TracebackType

from detlab.environment import get_home_directory
from detlab_pipelines.credentials import strip_credentials


def get_log_path() -> Path:
    return get_home_directory() / "detlab.log"


def redirect_to_log_file(*logger_names: str) -> None:
    """Replace the handlers of `logger_names`. Call it after importing the library, which installs its handlers."""
    for name in logger_names:
        logger = logging.getLogger(name)
        logger.handlers = [_get_file_handler(get_log_path())]
        logger.propagate = False


def log_lines(name: str, lines: Iterable[str]) -> None:
    """Write `lines`, such as the output of a subprocess, to the log file under the logger `name`."""
    handler = _get_file_handler(get_log_path())
    for line in lines:
        handler.handle(logging.makeLogRecord({"name": name, "levelname": "INFO", "msg": line.rstrip()}))


def print_redacted_traceback(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    """Print an uncaught exception without credentials. The signature is that of `sys.excepthook`."""
    print(strip_credentials("".join(traceback.format_exception(kind, error, frames))), end="", file=sys.stderr)


class _RedactingFileHandler(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the file is opened here, and $DETLAB_HOME may be read-only
            super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        return strip_credentials(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):  # the run itself reports a full disk
            super().handleError(record)


@cache
def _get_file_handler(path: Path) -> logging.Handler:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    handler = _RedactingFileHandler(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    return handler
