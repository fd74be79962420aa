import io
import logging
import subprocess
import sys

import pytest
from rich.console import Console

from detlab import console


@pytest.fixture
def terminal(monkeypatch):
    output, level = io.StringIO(), console.logger.level
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(console, "console", Console(file=output, force_terminal=True))
    yield output
    console.logger.setLevel(level)


@pytest.mark.parametrize(
    ("level", "expected"),
    [(logging.INFO, ["status", "warning", "Scoring"]), (logging.WARNING, ["warning"]), (logging.ERROR, [])],
)
def test_logger_level_filters_lines_and_progress_bars(terminal, level, expected):
    logging.getLogger("detlab").setLevel(level)
    console.print_status("status")
    console.print_status("warning", "yellow")
    with console.progress_bar("Scoring", "runs") as update:
        update(1, 2)
    assert [text for text in ("status", "warning", "Scoring") if text in terminal.getvalue()] == expected


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("pass", "50% of [a]\n"),
        ("logging.basicConfig(level='INFO')", "50% of [a]\n"),
        ("logging.getLogger('detlab').setLevel('WARNING')", ""),
    ],
)
def test_print_status_in_script_prints_once_unless_silenced_before_import(setup, expected):
    script = f"import logging; {setup}; from detlab.console import print_status; print_status('50% of [a]')"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == ("", expected)
