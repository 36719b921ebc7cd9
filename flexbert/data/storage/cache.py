"""A folder of fetched data that many processes share, within a size limit."""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from flexbert.errors import FlexBertError
from flexbert.system.files import atomic_write, final_name, suppress_missing
from flexbert.system.locks import locked

Result = TypeVar("Result")
FOLDER_NAME = "flexbert-cache"
_MOST_STRIPES = 16
_ITEMS_IN_A_STRIPE = 64  # at least, so that a stripe evicts much as the whole cache would


class Cache:
    """An on-disk LRU cache that processes share. It deletes files only from its own folder.

    Items fall into stripes by their names. Each stripe has its part of the limit, a count of its bytes, and one
    writer at a time, so the limit holds however many processes there are.
    """

    def __init__(self, folder: Path, limit: int | None, largest_item: int) -> None:
        self.folder = folder
        self.limit = limit
        self._stripes = max(1, min(_MOST_STRIPES, (limit or 0) // (_ITEMS_IN_A_STRIPE * largest_item)))
        self._locks = folder / ".locks"

    def use(self, name: str, fetch: Callable[[], bytes], read: Callable[[Path], Result]) -> Result:
        """Return `read(path)` of the cached file `name`. If it is missing, one process stores `fetch()` there first."""
        path = self.folder / name
        try:
            with suppress_missing():  # another process may evict it at any moment
                if self.limit:
                    os.utime(path)
                return read(path)
            self._locks.mkdir(parents=True, exist_ok=True)
            with locked(self._locks / name):
                with suppress_missing():
                    return read(path)
                content = fetch()
                if not self.limit:
                    return read(_store(path, content))
                stripe = self._stripe_of(name)
                with locked(self._locks / f"stripe{stripe}"):
                    self._make_room(stripe, len(content), self.limit // self._stripes)
                    return read(_store(path, content))
        except OSError as error:
            raise FlexBertError(
                f"Cannot use the cache in {self.folder}: {error.strerror}. Make room, or lower cache_limit."
            ) from None

    def _make_room(self, stripe: int, size: int, limit: int) -> None:
        """Reserve `size` bytes in one stripe (a hash partition of the cache), evicting files if it would pass `limit`.

        The count rises before the write, so a kill leaves it too high, which the next eviction corrects.
        """
        count = self._locks / f"stripe{stripe}-of-{self.limit}.bytes"
        used = limit
        with suppress_missing(), suppress(ValueError):
            used = int(count.read_text())
        if used + size > limit:
            used = self._evict(stripe, down_to=int(0.9 * limit) - size)
        count.write_text(str(used + size))

    def _evict(self, stripe: int, down_to: int) -> int:
        """Delete a stripe's least recently used files until it holds at most `down_to` bytes. Return the bytes left."""
        items = []
        for entry in os.scandir(self.folder):
            with suppress_missing():
                if self._stripe_of(final_name(entry.name)) == stripe and entry.is_file():
                    items.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        used = sum(size for _, size, _ in items)
        for _, size, path in sorted(items):
            if used <= down_to:
                break
            with suppress_missing():
                os.unlink(path)
            used -= size
        return used

    def _stripe_of(self, name: str) -> int:
        """Return the stripe, or hash partition of the cache, that holds the file `name`."""
        return zlib.crc32(name.encode()) % self._stripes


def _store(path: Path, content: bytes) -> Path:
    """Write `content` to `path` atomically, and return `path`."""
    with atomic_write(path) as file:
        file.write(content)
    return path
