"""Reading a user's YAML file."""

from pathlib import Path
from typing import Any

import yaml

from detlab.errors import UsageError
from detlab_pipelines.errors import FileError
from detlab_pipelines.formats.files import read_yaml_text
from detlab_pipelines.safe_yaml import parse_yaml


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in `path`, or `{}` if the file is empty. Raise `UsageError` for any other content."""
    try:
        content = parse_yaml(read_yaml_text(str(path.expanduser())))
    except FileError as error:
        raise UsageError(f"{path}: {error.cause}") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict | None):
        raise UsageError(f"{path} must contain a mapping (`key: value` lines), but contains {type(content).__name__}.")
    return content or {}
