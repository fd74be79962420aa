"""Parsing YAML whose aliases and nesting are bounded, so that code can traverse the result recursively."""

from typing import Any

import yaml

MAX_DEPTH = 50
MAX_ALIAS_NODES = 100_000  # nodes that aliases may add to a document


def parse_yaml(text: str, loader: type[yaml.SafeLoader | yaml.BaseLoader] = yaml.SafeLoader) -> Any:
    """Return the document in `text`. Raise `yaml.YAMLError` if it is invalid, self-referential or too large."""
    _check_expansion(text)
    try:
        return yaml.load(text, loader)
    except (ValueError, LookupError, AttributeError) as error:  # PyYAML's scalar constructors, as for 2024-13-45
        raise yaml.YAMLError(f"a value cannot be converted to its type ({error})") from error


def _check_expansion(text: str) -> None:
    """Measure the expanded document from the parser's events, in time linear in the length of `text`."""
    extents: dict[str, tuple[int, int]] = {}  # (node count, height) by anchor
    open_collections: list[tuple[str | None, int, int]] = []  # (anchor, node count at its start, height so far)
    node_count = alias_node_count = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        line = event.start_mark.line + 1 if event.start_mark else 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, node_count, 0))
            node_count, height = node_count + 1, 0
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count, child_height = open_collections.pop()
            height = child_height + 1
            if anchor:
                extents[anchor] = node_count - start_count, height
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in open_collections):
                raise yaml.YAMLError(f"the alias *{event.anchor} on line {line} refers to a value that contains it")
            size, height = extents.get(event.anchor or "", (1, 0))
            node_count, alias_node_count = node_count + size, alias_node_count + size
        else:
            node_count, height = node_count + 1, 0
        if alias_node_count > MAX_ALIAS_NODES:
            raise yaml.YAMLError(f"its aliases expand to more than {MAX_ALIAS_NODES:,} values by line {line}")
        if len(open_collections) + height > MAX_DEPTH:
            raise yaml.YAMLError(f"line {line} is nested more than {MAX_DEPTH} levels deep")
        if open_collections:
            anchor, start_count, child_height = open_collections[-1]
            open_collections[-1] = anchor, start_count, max(child_height, height)
