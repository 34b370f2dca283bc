"""YAML parsing within limits on size, aliases and nesting, which are checked before any value is constructed."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from purgeline.warehouse.errors import DataError

MAX_DEPTH = 32
_MAX_SCALAR_LENGTH = 10_000

type _Loader = type[yaml.SafeLoader | yaml.CSafeLoader | yaml.BaseLoader]


@dataclass(frozen=True)
class YamlLimits:
    """The most bytes, and the most keys, values and collections. Both also apply with every alias expanded."""

    max_bytes: int
    max_nodes: int


SETTINGS_LIMITS = YamlLimits(max_bytes=512 * 1024, max_nodes=20_000)


@dataclass
class _NodeSize:
    """The size of a node with its aliases expanded. `depth` counts levels of collections."""

    nodes: int = 1
    characters: int = 0
    depth: int = 0


class StrictYamlLoader(yaml.SafeLoader):
    """A YAML loader that rejects duplicate keys, of which PyYAML keeps the last, and drops keys with null values."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = set[str]()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in keys:
                raise DataError(f"the key {key.value!r} is repeated on line {key.start_mark.line + 1}.")
            keys.add(key.value)
        return {key: value for key, value in super().construct_mapping(node, deep).items() if value is not None}


def read_yaml_bytes(path: Path, limits: YamlLimits) -> bytes:
    """Return the content of `path`, but no more than `parse_yaml` needs to find that it exceeds `limits`."""
    with path.open("rb") as file:
        return file.read(limits.max_bytes + 1)


def parse_yaml(content: bytes, loader: _Loader, limits: YamlLimits) -> object:
    """Return the document in `content`. Raise `DataError` if it is invalid or exceeds `limits`."""
    if len(content) > limits.max_bytes:
        raise DataError(f"It is larger than the limit of {limits.max_bytes // 1024:,} KiB.")
    try:
        _require_within_limits(content, loader, limits)
        return yaml.load(content, loader)
    except DataError:
        raise
    # PyYAML raises the built-in errors for a value that contradicts its tag, such as `!!bool 3`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise DataError(f"This is not valid YAML: {error}") from error


def _require_within_limits(content: bytes, loader: _Loader, limits: YamlLimits) -> None:
    """Measure the document from the parser's events, which takes neither recursion nor the expansion of an alias."""
    sizes_by_anchor: dict[str | None, _NodeSize] = {}
    # The document, then each collection that has not ended, with its anchor.
    ancestors: list[tuple[str | None, _NodeSize]] = [(None, _NodeSize(nodes=0))]
    for event in yaml.parse(content, loader):
        assert event.start_mark
        location = f"Line {event.start_mark.line + 1}"
        anchor = None
        if isinstance(event, yaml.CollectionStartEvent):
            ancestors.append((event.anchor, _NodeSize(depth=1)))
            size = _NodeSize(nodes=0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size = ancestors.pop()
        elif isinstance(event, yaml.ScalarEvent):
            anchor, size = event.anchor, _NodeSize(characters=len(event.value))
            if size.characters > _MAX_SCALAR_LENGTH:
                raise DataError(f"{location} has a value longer than the limit of {_MAX_SCALAR_LENGTH:,} characters.")
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes_by_anchor:
                raise DataError(f"{location} has the alias *{event.anchor}, but no complete value has that anchor.")
            size = sizes_by_anchor[event.anchor]
        else:
            continue
        sizes_by_anchor[anchor] = size
        parent = ancestors[-1][1]
        parent.nodes += size.nodes
        parent.characters += size.characters
        parent.depth = max(parent.depth, size.depth + 1)
        if len(ancestors) - 1 + size.depth > MAX_DEPTH:
            raise DataError(f"{location} is nested deeper than the limit of {MAX_DEPTH} levels.")
        if parent.nodes > limits.max_nodes or parent.characters > limits.max_bytes:
            raise DataError(
                f"{location} exceeds the limit of {limits.max_nodes:,} keys and values, or of "
                f"{limits.max_bytes // 1024:,} KiB, with aliases expanded."
            )
