"""Progress callbacks for long operations."""

from collections.abc import Callable

ProgressCallback = Callable[[int, int], None]  # done, total


def scale_progress(on_progress: ProgressCallback | None, start: float, end: float) -> ProgressCallback | None:
    """Return a callback that maps one phase's progress onto the fractions `start` to `end` of `on_progress`."""
    if on_progress is None:
        return None
    return lambda done, total: on_progress(round(start * total + (end - start) * done), total)
