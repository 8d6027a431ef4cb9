"""Read untrusted YAML, within limits on its size, depth and alias expansion."""

import re
from pathlib import Path
from typing import Any

import yaml

from cmo_bench.errors import UserError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_NODES = 10_000


def load_yaml(path: Path) -> Any:
    """Parse the file as plain data. Raises `UserError` if it is unreadable, malformed or over a limit."""
    text = read_yaml_text(path)
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise make_read_error(path, error) from None


def read_yaml_text(path: Path) -> str:
    """Return the file's text, once its syntax and limits are checked."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"it exceeds the limit of {MAX_BYTES:,} bytes.")
        text = path.read_text(encoding="utf-8-sig")
        _check_events(text)
    except UnicodeDecodeError:
        raise UserError(f"Cannot read {path}: it is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, yaml.YAMLError, UserError) as error:
        raise make_read_error(path, error) from None
    return text


def make_read_error(path: Path, error: Exception) -> UserError:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return UserError(f"Cannot read {path}, line {error.problem_mark.line + 1}: {error.problem}.")
    return UserError(f"Cannot read {path}: {' '.join(str(error).split())[:300]}")


def _check_events(text: str) -> None:
    """Measure the expanded document from parser events, which needs no recursion and expands no alias."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the node count and depth of each complete anchor
    stack: list[tuple[str | None, int]] = []  # each open collection's anchor, and the node count at its start
    node_count, depths = 0, [0]
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event.anchor, node_count))
            depths.append(0)
            node_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start_count), depth = stack.pop(), depths.pop() + 1
            anchors[anchor] = (node_count - start_count, depth)
            depths[-1] = max(depths[-1], depth)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise UserError(f"the alias *{event.anchor} is cyclic or undefined. Write its value out.")
            size, depth = anchors[event.anchor]
            node_count, depths[-1] = node_count + size, max(depths[-1], depth)
        elif isinstance(event, yaml.ScalarEvent):
            if event.style is None and re.fullmatch("0[0-7]{2,}", event.value):
                raise UserError(f"YAML reads {event.value} as octal. Remove the leading zero, or quote the text.")
            anchors[event.anchor] = (1, 0)
            node_count += 1
        if len(stack) + depths[-1] > MAX_DEPTH:
            raise UserError(f"its nesting exceeds the limit of {MAX_DEPTH} levels.")
        if node_count > MAX_NODES:
            raise UserError(f"with aliases expanded, it exceeds the limit of {MAX_NODES:,} values.")
