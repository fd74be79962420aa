"""The process environment: variables, $DETLAB_HOME and the code version."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path

CODE_VERSION_VARIABLE = "DETLAB_CODE_VERSION"  # a submitted job runs on a copy without git history


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def get_home_directory() -> Path:
    """Return $DETLAB_HOME, by default ./.detlab."""
    return Path(os.environ.get("DETLAB_HOME") or ".detlab").expanduser().resolve()


@cache
def get_code_version() -> str:
    """Return detlab's version, with the commit if it runs from a git checkout."""
    if CODE_VERSION_VARIABLE in os.environ:
        return os.environ[CODE_VERSION_VARIABLE]
    checkout = Path(__file__).parents[2]
    if not ((checkout / ".git").exists() and shutil.which("git")):  # a container may have a checkout but no git
        return version("detlab")
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=checkout, capture_output=True, text=True)
    return f"{version('detlab')}+{commit.stdout.strip()}"
