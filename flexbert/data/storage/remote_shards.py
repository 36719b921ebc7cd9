"""Read a dataset and its length index from remote storage. With the index there, only the needed pages are fetched."""

import json
import logging
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from flexbert.data import identity
from flexbert.data.hashing import digest_of
from flexbert.data.storage.checksums import PAGE_BYTES, checksums_name, first_pages, page_checksums
from flexbert.data.storage.index import BLOCK, FOLDER_NAME, FORMAT_VERSION, Cut, LengthIndex, Meta
from flexbert.data.storage.indexing import open_index
from flexbert.data.storage.manifest import INDEX_NAME, Blob, parse_manifest
from flexbert.data.storage.shards import IO_THREADS, ShardFiles, map_file
from flexbert.errors import UserError, check_format
from flexbert.system.files import is_writable
from flexbert.system.locks import locked
from flexbert.system.node import once_per_node
from flexbert.system.remote import Entry, Remote

log = logging.getLogger(__name__)

_META_NAME = f"{FOLDER_NAME}/meta.json"
_BLOCKS_APART = 16  # nearer blocks come in one request, since a store limits requests and not bytes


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
        """Return the token ids of these documents, fetching only their pages if possible, or else whole shards."""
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
        """Download a whole shard, and check it against its hashes and any page checksums."""
        content, (start, end) = super().load(number), self._first_pages[number : number + 2]
        with self.reading(number):
            if self.checksums is not None and (page_checksums(content) != self.checksums[start:end]).any():
                raise ValueError("it fails its checksums")
        return content

    @cached_property
    def _first_pages(self) -> np.ndarray:
        return first_pages(self)

    def _read_from_pages(self, number: int, row: int) -> np.ndarray:
        """Return the token ids of sample `row` in shard `number`, fetching only the 256 KiB pages that it needs."""
        with self.reading(number):
            start, end = struct.unpack("<II", self._bytes(number, 4 + 4 * row, 12 + 4 * row))
            if not start < end <= self.shards[number].raw.size:
                raise ValueError("its offset table does not fit its size")
            return self.layout(number).tokens(self._bytes(number, start, end), 0)

    def _bytes(self, number: int, start: int, end: int) -> bytes:
        """Return bytes [start, end) of shard `number`, through the page cache."""
        return b"".join(
            self.cache.use(
                f"{self.stamp}.{number}.{page}",
                partial(self._fetch_page, number, page),
                _range_reader(max(0, start - page * PAGE_BYTES), end - page * PAGE_BYTES),
            )
            for page in range(start // PAGE_BYTES, (end - 1) // PAGE_BYTES + 1)
        )

    def _fetch_page(self, number: int, page: int) -> bytes:
        """Download one 256 KiB page of shard `number`, and check its CRC-32 if there is one."""
        blob = self.shards[number].raw
        content = self.remote.read(blob.name, page * PAGE_BYTES, min(blob.size, (page + 1) * PAGE_BYTES))
        if self.checksums is not None and zlib.crc32(content) != self.checksums[self._first_pages[number] + page]:
            raise ValueError(f"the bytes from {page * PAGE_BYTES:,} fail their checksum")
        if len(content) == blob.size:
            blob.check(content)
        return content

    def _lies_here(self, blob: Blob) -> bool:
        """Return False, since a remote shard is only read through the cache."""
        return False

    def _stored(self, number: int) -> Blob:
        """Return the remote file of shard `number`: the uncompressed one, unless only the compressed one exists."""
        shard = self.shards[number]
        return shard.zipped if shard.zipped and shard.raw.name not in self.entries else shard.raw

    def _fetch(self, blob: Blob) -> bytes:
        return self.remote.read(blob.name)

    def _stamp(self, number: int) -> object:
        """Check the size of shard `number` in the remote listing, and return its version there, such as an ETag."""
        blob = self._stored(number)
        with self.reading(number):
            if blob.name not in self.entries:
                raise FileNotFoundError
            blob.check_size(self.entries[blob.name].size)
        return self.entries[blob.name].version


def _describe(remote: Remote) -> tuple[dict[str, Entry], dict[str, str]]:
    """Return the dataset's files, and the text of those that describe it."""
    entries = remote.listing()
    names = entries.keys() & {INDEX_NAME, _META_NAME, identity.FILE_NAME}
    return entries, {name: remote.read(name).decode(errors="replace") for name in names}


def _range_reader(start: int, end: int) -> Callable[[Path], bytes]:
    """Return a function that reads bytes [start, end) of a cached page, stopping at the page's end."""

    def read(path: Path) -> bytes:
        with path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), min(end, PAGE_BYTES) - start, start)

    return read


def open_remote_index(files: RemoteShardFiles, workers: int | None) -> LengthIndex:
    """Return the index that is stored beside the shards. If none matches them, fetch every shard to build one."""
    stored = files.index_meta
    check_format(f"The index of {files.origin}", stored.get("format_version", 0), FORMAT_VERSION)
    if stored.get("listing") != files.listing or stored["raw_dtype"] != files.raw_dtype:
        log.warning(
            f"{files.origin} has no index that fits it, so a first start must download every shard. To avoid "
            f"that, run `flexbert index` on a local copy and upload its {FOLDER_NAME} folder."
        )
        files.by_pages = False
        return open_index(files, workers)

    _ = files.stamp  # checks the shards' sizes
    index = RemoteIndex(files, Meta(**stored))
    path = index.download(checksums_name(index))
    if path:
        files.checksums = np.frombuffer(map_file(path), "<u4")
    elif files.by_pages and files.shards[0].raw.hashes:
        log.warning(
            f"{files.origin} has no page checksums, so its shards are fetched whole, to check their hashes. To avoid "
            f"that, run `flexbert index` on a local copy and upload its {FOLDER_NAME} folder."
        )
        files.by_pages = False
    elif files.by_pages:
        log.warning(
            f"{files.origin} has no checksums, so only sizes and structure are checked. To add them, run "
            f"`flexbert index` on a local copy and upload its {FOLDER_NAME} folder."
        )
    return index


class RemoteIndex(LengthIndex):
    """A length index that stays in remote storage, and is read a window at a time."""

    def __init__(self, files: RemoteShardFiles, meta: Meta) -> None:
        super().__init__(files.folder / FOLDER_NAME / digest_of(files.origin), meta)
        self.files = files
        self._name = f"{FOLDER_NAME}/{self.path.name}"

    def read_blocks(self, blocks: np.ndarray) -> np.ndarray:
        """Read through the cache, since every worker of every rank needs the same window at the same moment."""
        name = f"{self.meta.fingerprint}.{digest_of(blocks.tolist())}.lengths"
        return np.frombuffer(self.files.cache.use(name, lambda: self._fetch_blocks(blocks), Path.read_bytes), "<u4")

    def chunks(self) -> Iterator[np.ndarray]:
        return (self._read(block, 1024) for block in range(0, -(-self.meta.documents // BLOCK), 1024))

    def _load_totals(self, cut: Cut) -> np.ndarray:
        """Download the block totals if the remote index has them, and else compute them from the lengths."""
        self.download(self.totals_name(cut))
        return super()._load_totals(cut)

    def download(self, name: str) -> Path | None:
        """Download a file of the remote index and return its path, or None if there is no such file."""
        entry = self.files.entries.get(f"{FOLDER_NAME}/{name}")
        if not entry:
            return None
        if not (self.folder / name).exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with locked(self.folder / "lock"):
                if not (self.folder / name).exists():
                    self.files.remote.download(f"{FOLDER_NAME}/{name}", entry.size, self.folder / name)
        return self.folder / name

    def _fetch_blocks(self, blocks: np.ndarray) -> bytes:
        """Download the document lengths of these 1,024-document blocks, with one request for blocks that are close."""

        def fetch(near: np.ndarray) -> bytes:
            """Download the sorted, nearby blocks `near` in one request, and return only their lengths."""
            lengths = self._read(int(near[0]), int(near[-1] - near[0]) + 1)
            return b"".join(lengths[start : start + BLOCK].tobytes() for start in (near - near[0]) * BLOCK)

        gaps = np.diff(blocks)
        with ThreadPoolExecutor(4 * IO_THREADS) as pool:
            return b"".join(pool.map(fetch, np.split(blocks, 1 + np.flatnonzero((gaps < 0) | (gaps > _BLOCKS_APART)))))

    def _read(self, first_block: int, blocks: int) -> np.ndarray:
        """Download the document lengths of `blocks` consecutive 1,024-document blocks."""
        end = min(self.meta.documents, (first_block + blocks) * BLOCK)
        return np.frombuffer(self.files.remote.read(self._name, 4 * BLOCK * first_block, 4 * end), "<u4")
