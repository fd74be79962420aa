"""Status lines and progress bars. They go to stderr, so that stdout holds only the result.

The level of the logger "detlab" controls them: status lines and progress bars are INFO, and yellow lines are WARNING.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TextColumn, TimeRemainingColumn

from detlab_pipelines.credentials import strip_credentials

# Names of classes, runs and files are plain text, never Rich markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False)


class _ConsoleHandler(logging.Handler):
    """Print through `console`, so that a line does not overwrite a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record), style=getattr(record, "style", None), soft_wrap=True)


logger = logging.getLogger("detlab")
logger.addHandler(_ConsoleHandler())
logger.propagate = False  # a root handler would print each line again
if logger.level == logging.NOTSET:  # this module is imported lazily, so the caller may have set a level already
    logger.setLevel(logging.INFO)


def print_status(message: str, style: str | None = None) -> None:
    level = logging.WARNING if style == "yellow" else logging.INFO
    logger.log(level, strip_credentials(message), extra={"style": style}, stacklevel=2)


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


class _RateColumn(ProgressColumn):
    def render(self, task: Task) -> str:
        return f"{task.speed:,.1f} {task.fields['unit']}/s" if task.speed else ""


@contextmanager
def progress_bar(description: str, unit: str) -> Iterator[Callable[[int, int], None]]:
    """Yield `update(done, total)`. The bar is drawn only on a terminal, and is erased on exit."""
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), _RateColumn(), TimeRemainingColumn()
    is_visible = console.is_terminal and logger.isEnabledFor(logging.INFO)
    with Progress(*columns, console=console, transient=True, disable=not is_visible, refresh_per_second=4) as progress:
        task = progress.add_task(description, total=None, unit=unit)

        def update(done: int, total: int) -> None:
            if progress.tasks[0].total is None:  # work done before a resume does not count toward the rate
                progress.reset(task, total=total, completed=done)
            progress.update(task, completed=done, total=total)

        yield update
