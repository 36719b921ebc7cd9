"""Loading from the Hugging Face hub once for each node, because it answers a job's many ranks with 429."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from flexbert.system.node import once_per_node
from flexbert.system.remote import retry

Result = TypeVar("Result")


def from_the_hub(what: str, name: str | Path, load: Callable[..., Result], is_a_restart: bool = False) -> Result:
    """Return `load(name)`, retrying outages. One rank of the node downloads, and the others read its cache.

    Args:
        what: The part that is loaded, such as "tokenizer".
        name: A model on the hub, or a local folder.
        load: A function such as `from_pretrained`, which takes `local_files_only`.
        is_a_restart: Prefer this node's cache, which holds what the run began with.
    """
    if Path(name).is_dir():
        return load(name)
    if is_a_restart:
        with suppress(OSError):
            return load(name, local_files_only=True)
    loaded = []

    def download() -> None:
        """Load from the hub with retries, and keep the result. Only one rank of the node runs this."""
        loaded.append(retry(f"the hub for {name}, which is not a local folder", lambda: load(name)))

    once_per_node([what, str(name)], download)
    return loaded[0] if loaded else load(name, local_files_only=True)
