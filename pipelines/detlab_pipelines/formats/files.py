"""Reading of user files, subject to size limits."""

import json
import os
from pathlib import Path

import msgspec

from detlab_pipelines.errors import FileError
from detlab_pipelines.limits import MAX_JSON_BYTES, MAX_TEXT_BYTES


class FileTooLargeError(FileError):
    """A file exceeds its size limit. Unlike a damaged file, which may be skipped, it rejects the entire dataset."""


def read_bytes(path: str, limit: int = MAX_TEXT_BYTES, head_size: int = -1) -> bytes:
    """Return the content of `path`, which must not exceed `limit` bytes, or only its first `head_size` bytes."""
    try:
        with Path(path).open("rb") as file:
            if head_size < 0 and os.fstat(file.fileno()).st_size > limit:
                raise FileTooLargeError(path, f"exceeds the limit of {limit // 2**20:,} MB for this file type")
            return file.read(head_size)
    except OSError as error:
        raise FileError(path, f"cannot be read ({error.strerror})") from error


def read_text(path: str) -> str:
    return decode_text(read_bytes(path), path)


def read_yaml_text(path: str) -> str:
    """Read `path` and replace no-break spaces, which are common in text pasted from the web and not YAML whitespace."""
    return read_text(path).replace("\N{NO-BREAK SPACE}", " ")


def read_head(path: str, size: int) -> str:
    """Return the first `size` bytes of `path`, decoded leniently for format detection."""
    content = read_bytes(path, head_size=size)
    return content.decode(json.detect_encoding(content), errors="replace")


def is_empty_file(path: str) -> bool:
    return not read_head(path, 2**16).strip("\0 \t\r\n")


def decode_text(content: bytes, path: str) -> str:
    """Decode `content` as UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise FileError(path, f"line {line} is not in the UTF-8 encoding. Save the file as UTF-8.") from error


def parse_json_file[Document](path: str, document_type: type[Document], format_name: str) -> Document:
    content = read_bytes(path, MAX_JSON_BYTES)
    try:
        try:
            return msgspec.json.decode(content, type=document_type)
        except msgspec.DecodeError, UnicodeDecodeError:
            # The standard parser is slower, but accepts byte order marks, UTF-16 and NaN, and reports the error's line.
            return msgspec.json.decode(msgspec.json.encode(json.loads(decode_text(content, path))), type=document_type)
    except msgspec.ValidationError as error:
        raise FileError(path, f"is not a {format_name} annotation file: {error}") from error
    except (json.JSONDecodeError, RecursionError, UnicodeEncodeError) as error:
        raise FileError(path, f"is not valid JSON: {error}") from error


def split_lines(text: str) -> list[str]:
    """Return the stripped, non-empty lines of `text`."""
    return [line for line in map(str.strip, text.splitlines()) if line]
