"""Parsing KEY=VALUE overrides from the command line."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from detlab.errors import UsageError


def is_override(argument: str) -> bool:
    """Return whether `argument` is a KEY=VALUE override, and not the name of a detector or a file."""
    return bool(re.match(r"[\w.]+=", argument)) and not Path(argument).exists()


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Return the KEY=VALUE `overrides` as settings by key. Each value is YAML, and a list needs no brackets."""
    import yaml  # deferred to keep `--help` fast

    from detlab_pipelines.safe_yaml import parse_yaml

    settings = {}
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator or not text.strip():
            raise UsageError(f"'{override}' should be KEY=VALUE with no spaces, such as epochs=12.")
        try:
            settings[key.strip()] = parse_yaml(f"[{text}]" if "," in text and text[0] != "[" else text)
        except yaml.YAMLError as error:
            raise UsageError(f"The value in '{override}' is not valid YAML.") from error
    return settings
