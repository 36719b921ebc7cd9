"""Limits on a config's size and on the numbers in configs and options, checked before any work that grows with them."""

import math
import re
from itertools import accumulate
from typing import Any

import yaml

from flexbert.errors import UserError

MAX_DEPTH = 32
MAX_SUBSTITUTIONS = 30_000
MAX_CHARACTERS = 10_000_000

MAX_INTEGER = 10**18  # fits in 64 bits
MAX_STEPS = 10**10
_MAX_BY_NAME = {  # of a config key or a command's option
    r"num_hidden_layers|num_initial_layers|num_attention_heads|(num_)?workers|prefetch_factor|seeds": 1024,
    r"hidden_size|intermediate_size|world_size|devices": 2**17,
    r"\w*batch_size|batch_size_warmup_\w*min_size|documents|epochs|window|window_size": 2**20,
    r"vocab_size|num_labels|num_token_types|max_seq_len|max_sequence_length|max_position_embeddings": 2**24,
    r"steps?|skip_steps": MAX_STEPS,
}

TEXT_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # it leaves every value as it was typed
_REFERENCE = re.compile(r"(?:\$\{|[:,])\s*['\"]?(\.*)([\w.\[\]-]+)")  # also in a resolver's arguments
_CHARACTERS_OF_A_VALUE = 30

Keys = tuple[Any, ...]


def check_number(name: str, value: Any, label: str) -> None:
    """Raise if `value` is a number, or a list of them, past the limit for a key or option called `name`.

    Args:
        name: The key or option, with underscores.
        value: Its value, of any type.
        label: What the message calls it.
    """
    if isinstance(value, list | tuple):
        for each in value:
            check_number(name, each, label)
    elif isinstance(value, int | float) and abs(value) > 1024:
        general = MAX_INTEGER if isinstance(value, int) else math.inf
        limit = next((most for names, most in _MAX_BY_NAME.items() if re.fullmatch(names, name)), general)
        if abs(value) > limit:
            raise UserError(f"{label} is {value:,}, past the limit of {limit:,}. Check its zeros.")


def check_depth(source: bytes | str, origin: object) -> None:
    """Raise if YAML text nests too deeply. It reads the parser's events, since building the values is recursive."""
    depth = 0
    for event in yaml.parse(source, TEXT_LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        text = event.value if isinstance(event, yaml.ScalarEvent) and "${" in event.value else ""
        if max(accumulate(((each in "{[") - (each in "}]") for each in text), initial=depth)) > MAX_DEPTH:
            raise UserError(f"{origin} nests past the limit of {MAX_DEPTH} levels. Check its brackets.")


def check_expansion(values: dict[str, Any], origin: object) -> None:
    """Raise if filling in the `${variables}` would take too long. A few nested ones can fill any memory."""
    sizes: dict[Keys, tuple[int, int]] = {}

    def size_of(keys: Keys, value: Any, depth: int) -> tuple[int, int]:
        """Return the number of substitutions and of characters that `value`, at the path `keys`, expands to."""
        if keys in sizes:
            return sizes[keys]
        if depth > 2 * MAX_DEPTH:
            raise UserError(f"{origin}: variables refer to each other past the limit of {2 * MAX_DEPTH} levels.")
        sizes[keys] = (0, 0)  # OmegaConf reports a cycle
        text = value if isinstance(value, str) else ""
        parts = [((*keys, key), each) for key, each in _children_by_key(value).items()]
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


def _children_by_key(value: Any) -> dict[Any, Any]:
    """Return a dict's items, or a list's keyed by their index as text. A scalar has none."""
    if isinstance(value, list):
        return {str(place): each for place, each in enumerate(value)}
    return value if isinstance(value, dict) else {}


def _lookup(value: Any, keys: list[Any]) -> list[tuple[Keys, Any]]:
    """Return `[(path, value)]` for a path into nested config values, or `[]` if it is missing.

    If the path meets a string first, which may be a `${variable}`, that string and its path are returned.
    """
    for depth, key in enumerate(keys):
        if isinstance(value, str):
            return [(tuple(keys[:depth]), value)]
        if key not in (items := _children_by_key(value)):
            return []
        value = items[key]
    return [(tuple(keys), value)]
