"""A dataset's shards on a local filesystem: checking them, measuring them, and reading documents from them."""

import ctypes
import hashlib
import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np

from flexbert.data.hashing import digest_of
from flexbert.data.storage import mds
from flexbert.data.storage.cache import FOLDER_NAME, Cache
from flexbert.data.storage.manifest import Blob, Shard, read_manifest
from flexbert.errors import FlexBertError, UserError
from flexbert.system.files import cache_folder, is_writable

IO_THREADS = 16  # a cluster's filesystem is slow to answer, but answers many at once
_WINDOW_BYTES = 1 << 22  # the lengths of a window, which are cached beside the pages
_PROBES = 8  # byte ranges that are hashed in a large shard
_PROBE_BYTES = 4096
_PROBE_WHOLE_BELOW = 1 << 20  # bytes
_READ_ERRORS = (OSError, ValueError, IndexError, KeyError, EOFError, struct.error, zlib.error)
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MAP_FAILED = ctypes.c_void_p(-1).value


class ShardFiles:
    """The shards of one dataset. Plain ones are memory-mapped; compressed ones are unpacked into a cache."""

    by_pages = False  # whether a document can be fetched without the rest of its shard

    def __init__(self, folder: Path, cache_limit: int | None = None) -> None:
        self.folder = folder
        self.cache_limit = cache_limit
        self.raw_dtype = "uint8"
        self.checksums_path: Path | None = None  # of each document
        self.check_shards: Callable[[set[int]], None] | None = None  # for a dataset that has none of those

    @cached_property
    def shards(self) -> list[Shard]:
        return read_manifest(self.folder)

    @cached_property
    def first_documents(self) -> np.ndarray:
        """The dataset-wide index of each shard's first document, followed by the total of documents."""
        return np.cumsum([0, *(shard.samples for shard in self.shards)])

    @property
    def origin(self) -> str:
        return str(self.folder)

    @cached_property
    def listing(self) -> str:
        """A hash of what index.json says of the shards."""
        return digest_of([(shard.samples, shard.raw, shard.zipped) for shard in self.shards])

    @cached_property
    def stamp(self) -> str:
        """A digest that changes if a shard is written again. Computing it checks each shard's size."""
        if len(self.shards) <= IO_THREADS:  # the same digest, without the cost of threads
            stamps = [[self._stamp(number)] for number in range(len(self.shards))]
            return digest_of([self.listing, *stamps, *[[]] * (IO_THREADS - len(stamps))])
        with ThreadPoolExecutor(IO_THREADS) as pool:
            batches = [range(start, len(self.shards), IO_THREADS) for start in range(IO_THREADS)]
            return digest_of([self.listing, *pool.map(lambda batch: list(map(self._stamp, batch)), batches)])

    @cached_property
    def is_plain(self) -> bool:
        """Whether every shard is a local, uncompressed file, and so can be memory-mapped directly."""
        return all(self._stored(number) is shard.raw for number, shard in enumerate(self.shards))

    @cached_property
    def cache(self) -> Cache:
        """The cache of fetched or decompressed data: beside the shards if writable, or else in the user's cache."""
        home = self.folder if is_writable(self.folder) else cache_folder() / "shards" / digest_of(self.origin)
        largest = _WINDOW_BYTES if self.by_pages else max(shard.raw.size for shard in self.shards)
        return Cache(home / FOLDER_NAME, self.cache_limit, largest)

    def layout(self, number: int) -> mds.Layout:
        """Return the column layout of shard `number`."""
        return mds.layout_of(self.shards[number].columns, self.raw_dtype)

    def content(self, number: int, random_access: bool = False) -> memoryview:
        """Return a shard's bytes, mapped from its file or from the cache."""
        shard = self.shards[number]
        read = partial(map_file, random_access=random_access)
        if not self.is_plain and not self._lies_here(shard.raw):
            return self.cache.use(f"{self.stamp}.{number}.mds", partial(self.load, number), read)
        content = read(self.folder / shard.raw.name)
        shard.raw.check_size(len(content))
        return content

    def load(self, number: int) -> bytes:
        """Read a whole shard from where it is stored, and check it against its hashes."""
        shard, blob = self.shards[number], self._stored(number)
        with self.reading(number):
            content = self._fetch(blob)
            content = content if blob is shard.raw else shard.unzip(content)
            shard.raw.check(content)
        return content

    def read(self, documents: np.ndarray) -> list[np.ndarray]:
        """Return the token ids of these documents, each checked against its checksum if it has one."""
        numbers, rows = self.places_of(documents)
        if self.check_shards:
            self.check_shards(set(numbers))
        # A map keeps an evicted file's space in use, so under a limit none outlives this call.
        opened = lru_cache(None)(_map) if self.cache_limit and not self.is_plain else _kept_map
        tokens = []
        try:
            for number in set(numbers) if self.is_plain else ():  # past a file's end, a map would kill the process
                self.shards[number].raw.check_size(os.stat(self._paths[number]).st_size)
            for document, number, row in zip(documents.tolist(), numbers, rows, strict=True):
                layout, content = opened(self, number)
                start, end = mds.sample_bounds(content, row)
                if self.checksums_path and zlib.crc32(content[start:end]) != self._checksums[document]:
                    raise ValueError(f"its sample {row} fails its checksum")
                tokens.append(layout.tokens(content, start))
        except _READ_ERRORS as error:
            raise self._explain(error, number) from None
        return tokens

    def measure(self, number: int) -> tuple[np.ndarray, bytes]:
        """Return the token counts of a shard's documents, and a hash of sampled bytes (see `probe`)."""
        with self.reading(number):
            content = self.content(number)
            offsets = mds.offset_table(content, self.shards[number].samples)
            return self.layout(number).lengths(content, offsets), self.probe(number)

    def probe(self, number: int) -> bytes:
        """Return a hash of a small shard, or of parts of a large one, to tell data apart without reading it all."""
        with self.reading(number):
            content = self.content(number, random_access=self.shards[number].raw.size >= _PROBE_WHOLE_BELOW)
        digest = hashlib.blake2b(f"{self.shards[number].samples} {len(content)}".encode(), digest_size=16)
        if len(content) < _PROBE_WHOLE_BELOW:
            digest.update(content)
        else:
            for stretch in range(_PROBES):
                digest.update(content[(len(content) - _PROBE_BYTES) * stretch // (_PROBES - 1) :][:_PROBE_BYTES])
        return digest.digest()

    def places_of(self, documents: np.ndarray) -> tuple[list[int], list[int]]:
        """Return each document's shard, and its row there."""
        numbers = np.searchsorted(self.first_documents, documents, side="right") - 1
        return numbers.tolist(), (documents - self.first_documents[numbers]).tolist()

    def name_of(self, number: int) -> str:
        """Return the path or URL of shard `number`, for messages."""
        return f"{self.origin}/{self._stored(number).name}"

    def locate(self, document: int) -> str:
        """Return a document's shard and row as text, for messages."""
        (number,), (row,) = self.places_of(np.array([document]))
        return f"{self.name_of(number)}, sample {row}"

    @contextmanager
    def reading(self, number: int) -> Iterator[None]:
        """Turn errors from reading a shard into messages that name it."""
        try:
            yield
        except _READ_ERRORS as error:
            raise self._explain(error, number) from None

    @cached_property
    def _paths(self) -> list[str]:
        return [f"{self.folder}/{shard.raw.name}" for shard in self.shards]

    @cached_property
    def _checksums(self) -> memoryview:
        """The CRC-32 of each document, memory-mapped."""
        assert self.checksums_path
        return map_file(self.checksums_path).cast("I")

    def _lies_here(self, blob: Blob) -> bool:
        """Return whether this shard file exists in the local folder."""
        return (self.folder / blob.name).exists()

    def _stored(self, number: int) -> Blob:
        """Return the file of shard `number`: the uncompressed one if it exists, or else any compressed one."""
        shard = self.shards[number]
        return shard.zipped if shard.zipped and not self._lies_here(shard.raw) else shard.raw

    def _fetch(self, blob: Blob) -> bytes:
        return (self.folder / blob.name).read_bytes()

    def _stamp(self, number: int) -> object:
        """Check the size of shard `number` on disk, and return its modification time in nanoseconds."""
        with self.reading(number):
            blob = self._stored(number)
            status = os.stat(self.folder / blob.name)
            blob.check_size(status.st_size)
        return status.st_mtime_ns

    def _explain(self, error: Exception, number: int) -> FlexBertError:
        """Return an error that names shard `number` and says what to do, in place of a low-level read error."""
        shard = f"shard {self.name_of(number)}"
        if isinstance(error, FlexBertError):
            return error
        if isinstance(error, FileNotFoundError):
            return UserError(f"The {shard} is missing. Copy it there again.")
        if isinstance(error, OSError) and error.errno:
            return FlexBertError(f"Cannot read the {shard}: {error.strerror}. Check its filesystem.")
        return UserError(f"The {shard} is damaged ({error}). Copy or write it again.")


def _map(files: ShardFiles, number: int) -> tuple[mds.Layout, memoryview]:
    """Return the column layout and the memory-mapped bytes of shard `number`."""
    return files.layout(number), files.content(number, random_access=True)


_kept_map = lru_cache(maxsize=16384)(_map)  # well under the kernel's 65,530 maps a process


def map_file(path: Path, *, random_access: bool = False) -> memoryview:
    """Map a file into memory, until the last view of it goes.

    Python's `mmap` keeps a file descriptor open for each map. A shuffled step reads from a thousand shards or more,
    which is past the usual `ulimit -n`.
    """
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size == 0:
            return memoryview(b"")
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    if random_access:
        _libc.madvise(address, size, mmap.MADV_RANDOM)  # or each document would read megabytes ahead
    pages = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(pages, _libc.munmap, address, size).atexit = False
    return memoryview(pages).cast("B").toreadonly()
