"""Asking the Hugging Face hub once for each node, because it answers a job's many ranks with 429."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from flexbert.system.node import once_per_node

Result = TypeVar("Result")


def from_the_hub(what: str, name: str | Path, load: Callable[..., Result], is_a_restart: bool = False) -> Result:
    """`load(name)`, for a function that takes `local_files_only`. Ranks that come later read the first one's cache.

    A restart reads the cache too, if this node has one: it holds what the run began with.
    """
    loaded = []
    if Path(name).is_dir():
        return load(name)
    if is_a_restart:
        with suppress(OSError):
            return load(name, local_files_only=True)
    once_per_node([what, str(name)], lambda: loaded.append(load(name)))
    return loaded[0] if loaded else load(name, local_files_only=True)
