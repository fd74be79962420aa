"""The header of a checkpoint file, which can be read without torch and without the weights."""

import json
from typing import Any, BinaryIO

from detlab.run_store.events import ValidationEvent
from detlab_pipelines.storage import StoragePath

MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors


def read_header(stream: BinaryIO) -> dict[str, Any]:
    """Return the `detlab` metadata of a checkpoint: safetensors reads metadata only from local paths.

    A safetensors file starts with the header length in 8 bytes, followed by the JSON header.
    """
    if (length := int.from_bytes(stream.read(8), "little")) > MAX_HEADER_BYTES:
        raise ValueError("it has no safetensors header")
    return json.loads(json.loads(stream.read(length))["__metadata__"]["detlab"])


def read_stored_validation(file: StoragePath) -> ValidationEvent | None:
    """Return the validation of the weights in `file`, or None if the file is missing, damaged or from 0.1.0."""
    try:
        with file.open() as stream:
            return ValidationEvent.model_validate(read_header(stream)["validation"])
    except FileNotFoundError, KeyError, TypeError, ValueError:
        return None
