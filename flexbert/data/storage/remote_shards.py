"""A dataset in remote storage. With its index there too, only the pages that a step needs are fetched."""

import json
import os
import struct
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from flexbert.data import identity
from flexbert.data.storage.checksums import PAGE_BYTES, first_pages, page_checksums
from flexbert.data.storage.index import FOLDER_NAME
from flexbert.data.storage.manifest import INDEX_NAME, Blob, parse_manifest
from flexbert.data.storage.shards import IO_THREADS, ShardFiles
from flexbert.errors import UserError
from flexbert.system.files import is_writable
from flexbert.system.node import once_per_node
from flexbert.system.remote import Entry, Remote

_META_NAME = f"{FOLDER_NAME}/meta.json"


class RemoteShardFiles(ShardFiles):
    def __init__(self, remote: Remote, folder: Path, cache_limit: int | None, whole_shards: bool) -> None:
        self.remote = remote
        listing, self.texts = once_per_node(["dataset", remote.url], partial(_describe, remote))
        self.entries = {name: Entry(*entry) for name, entry in listing.items()}
        self.index_meta = json.loads(self.texts.get(_META_NAME, "{}"))
        if INDEX_NAME not in self.entries:
            raise UserError(f"There is no dataset at {remote.url}: it has no {INDEX_NAME}. Check `remote` and `split`.")
        if not is_writable(folder):
            raise UserError(f"Cannot keep fetched data in {folder}. Set the dataset's `local` to a writable folder.")
        super().__init__(folder, cache_limit)
        self.shards = parse_manifest(self.texts[INDEX_NAME].encode(), remote.url)
        self.is_plain = False
        self.by_pages = not whole_shards and all(shard.raw.name in self.entries for shard in self.shards)
        self.checksums: np.ndarray | None = None

    @property
    def origin(self) -> str:
        return self.remote.url.rstrip("/")

    def read(self, documents: np.ndarray) -> list[np.ndarray]:
        numbers, rows = self.places_of(documents)
        tokens: dict[int, np.ndarray] = {}

        def read_shard(number: int) -> None:
            places = np.flatnonzero(np.equal(numbers, number))
            for place, document in zip(places, ShardFiles.read(self, documents[places]), strict=True):
                tokens[place] = document.copy()  # out of a file that the cache may evict

        with ThreadPoolExecutor(IO_THREADS) as pool:
            if self.by_pages:
                return list(pool.map(self._read_from_pages, numbers, rows))
            list(pool.map(read_shard, set(numbers)))
        return [tokens[place] for place in range(len(documents))]

    def load(self, number: int) -> bytes:
        content, (start, end) = super().load(number), self._first_pages[number : number + 2]
        with self.reading(number):
            if self.checksums is not None and (page_checksums(content) != self.checksums[start:end]).any():
                raise ValueError("it fails its checksums")
        return content

    @cached_property
    def _first_pages(self) -> np.ndarray:
        return first_pages(self)

    def _read_from_pages(self, number: int, row: int) -> np.ndarray:
        with self.reading(number):
            start, end = struct.unpack("<II", self._bytes(number, 4 + 4 * row, 12 + 4 * row))
            if not start < end <= self.shards[number].raw.size:
                raise ValueError("its offset table does not fit its size")
            return self.layout(number).tokens(self._bytes(number, start, end), 0)

    def _bytes(self, number: int, start: int, end: int) -> bytes:
        return b"".join(
            self.cache.use(
                f"{self.stamp}.{number}.{page}",
                partial(self._fetch_page, number, page),
                _range_reader(max(0, start - page * PAGE_BYTES), end - page * PAGE_BYTES),
            )
            for page in range(start // PAGE_BYTES, (end - 1) // PAGE_BYTES + 1)
        )

    def _fetch_page(self, number: int, page: int) -> bytes:
        blob = self.shards[number].raw
        content = self.remote.read(blob.name, page * PAGE_BYTES, min(blob.size, (page + 1) * PAGE_BYTES))
        if self.checksums is not None and zlib.crc32(content) != self.checksums[self._first_pages[number] + page]:
            raise ValueError(f"the bytes from {page * PAGE_BYTES:,} fail their checksum")
        if len(content) == blob.size:
            blob.check(content)
        return content

    def _lies_here(self, blob: Blob) -> bool:
        return False

    def _stored(self, number: int) -> Blob:
        shard = self.shards[number]
        return shard.zipped if shard.zipped and shard.raw.name not in self.entries else shard.raw

    def _fetch(self, blob: Blob) -> bytes:
        return self.remote.read(blob.name)

    def _stamp(self, number: int) -> object:
        blob = self._stored(number)
        with self.reading(number):
            if blob.name not in self.entries:
                raise FileNotFoundError
            blob.check_size(self.entries[blob.name].size)
        return self.entries[blob.name].version


def _describe(remote: Remote) -> tuple[dict[str, Entry], dict[str, str]]:
    """The dataset's files, and the text of those that describe it."""
    entries = remote.listing()
    names = entries.keys() & {INDEX_NAME, _META_NAME, identity.FILE_NAME}
    return entries, {name: remote.read(name).decode(errors="replace") for name in names}


def _range_reader(start: int, end: int) -> Callable[[Path], bytes]:
    def read(path: Path) -> bytes:
        with path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), min(end, PAGE_BYTES) - start, start)

    return read
