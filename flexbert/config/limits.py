"""Limits on a config's size, checked before any work that grows with it."""

import re
from itertools import accumulate
from typing import Any

import yaml

from flexbert.errors import UserError

MAX_DEPTH = 32
MAX_SUBSTITUTIONS = 30_000
MAX_CHARACTERS = 10_000_000

TEXT_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # it leaves every value as it was typed
_REFERENCE = re.compile(r"(?:\$\{|[:,])\s*['\"]?(\.*)([\w.\[\]-]+)")  # also in a resolver's arguments
_CHARACTERS_OF_A_VALUE = 30

Keys = tuple[Any, ...]


def check_depth(source: bytes | str, origin: object) -> None:
    """By the parser's events, since what builds values from them is recursive."""
    depth = 0
    for event in yaml.parse(source, TEXT_LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        text = event.value if isinstance(event, yaml.ScalarEvent) and "${" in event.value else ""
        if max(accumulate(((each in "{[") - (each in "}]") for each in text), initial=depth)) > MAX_DEPTH:
            raise UserError(f"{origin} nests past the limit of {MAX_DEPTH} levels. Check its brackets.")


def check_expansion(values: dict[str, Any], origin: object) -> None:
    """A few lines of variables that each repeat the one before can fill any memory."""
    sizes: dict[Keys, tuple[int, int]] = {}

    def size_of(keys: Keys, value: Any, depth: int) -> tuple[int, int]:
        if keys in sizes:
            return sizes[keys]
        if depth > 2 * MAX_DEPTH:
            raise UserError(f"{origin}: variables refer to each other past the limit of {2 * MAX_DEPTH} levels.")
        sizes[keys] = (0, 0)  # OmegaConf reports a cycle
        text = value if isinstance(value, str) else ""
        parts = [((*keys, key), each) for key, each in _items(value).items()]
        for dots, name in _REFERENCE.findall(text) if "${" in text else ():
            parts += _lookup(values, [*(keys[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", name)])
        substitutions, characters = text.count("${"), len(text) + _CHARACTERS_OF_A_VALUE
        for part in parts:
            more = size_of(*part, depth + 1)
            substitutions, characters = substitutions + more[0], characters + more[1]
        if substitutions > MAX_SUBSTITUTIONS or characters > MAX_CHARACTERS:
            raise UserError(
                f"{origin}: {'.'.join(map(str, keys)) or 'The whole'} grows past the limit of {MAX_SUBSTITUTIONS:,} "
                f"substitutions or {MAX_CHARACTERS:,} characters. Repeat its ${{variables}} less."
            )
        sizes[keys] = substitutions, characters
        return sizes[keys]

    size_of((), values, 0)


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, list):
        return {str(place): each for place, each in enumerate(value)}
    return value if isinstance(value, dict) else {}


def _lookup(value: Any, keys: list[Any]) -> list[tuple[Keys, Any]]:
    """What the keys lead to, or the variable that they lead through."""
    for depth, key in enumerate(keys):
        if isinstance(value, str):
            return [(tuple(keys[:depth]), value)]
        if key not in (items := _items(value)):
            return []
        value = items[key]
    return [(tuple(keys), value)]
