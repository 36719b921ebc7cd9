"""The length index: every document's token count, which is all that the data order needs.

It lives in `flexbert-index/` beside the shards, or in the cache folder where that is read-only:

    meta.json                         the format version, counts and the data's fingerprint; written last
    FINGERPRINT.lengths               a little-endian uint32 for each document
    FINGERPRINT.crc32                 optional: a little-endian CRC-32 for each 256 kB of each shard
    FINGERPRINT.documents             optional: the same for each document's bytes
    FINGERPRINT.cut1024.npy           tokens and samples of each block, for one `max_seq_len`
"""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flexbert.errors import UserError
from flexbert.system.files import atomic_write, cache_folder
from flexbert.system.locks import locked
from flexbert.system.progress import phase

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLDER_NAME = "flexbert-index"
BLOCK = 1024  # documents in a block, the unit in which lengths are read and summed
_MAPPED_FROM_DOCUMENTS = 50_000_000


@dataclass(frozen=True)
class Cut:
    """How documents become samples: each is cut to `max_seq_len`, or split into pieces of that length."""

    max_seq_len: int
    split: bool = False

    def tokens(self, lengths: np.ndarray) -> np.ndarray:
        """Return how many tokens of each document are trained on: all if split, or else at most `max_seq_len`."""
        return lengths if self.split else np.minimum(lengths, self.max_seq_len)

    def samples(self, lengths: np.ndarray) -> np.ndarray:
        """Return how many samples each document gives. Without splitting that is a boolean: whether it has tokens."""
        return (lengths.astype(np.int64) + self.max_seq_len - 1) // self.max_seq_len if self.split else lengths > 0

    def block_totals(self, lengths: np.ndarray) -> np.ndarray:
        """Return the tokens and the samples in each block of 1,024 documents, as [2, blocks]."""
        starts = np.arange(0, len(lengths), BLOCK)
        counts = (self.tokens(lengths), self.samples(lengths))
        return np.stack([np.add.reduceat(count, starts, dtype=np.int64) for count in counts])

    def __str__(self) -> str:
        return f"{'split' if self.split else 'cut'}{self.max_seq_len}"


@dataclass(frozen=True)
class Meta:
    documents: int
    tokens: int
    probe: str  # of the shards: tells cheaply whether the index still fits them
    fingerprint: str  # of the lengths and the probe: names the data in checkpoints
    listing: str = ""  # of index.json: the same test, for shards that cost too much to probe
    raw_dtype: str = "uint8"  # how token ids that are stored as bytes were read
    format_version: int = FORMAT_VERSION


class Size(NamedTuple):
    """The size of one epoch of a source."""

    tokens: int
    samples: int


class LengthIndex:
    """The lengths of one dataset's documents, read as they are needed."""

    def __init__(self, folder: Path, meta: Meta) -> None:
        self.folder = folder
        self.meta = meta
        self.path = folder / f"{meta.fingerprint}.lengths"
        self.sizes: dict[Cut, Size] = {}
        self._totals: dict[Cut, np.ndarray] = {}

    def size(self, cut: Cut) -> Size:
        """Return the tokens and samples in one epoch, after documents are truncated or split by `cut`."""
        if cut not in self.sizes:
            self.sizes[cut] = Size(*self.block_totals(cut).sum(axis=1).tolist())
        return self.sizes[cut]

    def read_blocks(self, blocks: np.ndarray) -> np.ndarray:
        """Return the token counts of the documents in these 1,024-document blocks, end to end."""
        # Read, not mapped: a window takes 4 kB from each of a thousand places in gigabytes.
        with self.path.open("rb", buffering=0) as file:
            parts = [os.pread(file.fileno(), 4 * BLOCK, 4 * BLOCK * block) for block in blocks.tolist()]
        return np.frombuffer(b"".join(parts), "<u4")

    def chunks(self) -> Iterator[np.ndarray]:
        """Yield the token counts of all documents in order, about a million at a time."""
        with self.path.open("rb") as file:
            while chunk := file.read(4 * BLOCK * 1024):
                yield np.frombuffer(chunk, "<u4")

    def totals_name(self, cut: Cut) -> str:
        """Return the name of the file that caches `block_totals` for `cut`."""
        return f"{self.meta.fingerprint}.{cut}.npy"

    def block_totals(self, cut: Cut) -> np.ndarray:
        """Return the tokens and samples in each block of 1,024 documents under `cut`, as [2, blocks]."""
        if cut not in self._totals:
            self._totals[cut] = self._load_totals(cut)
        return self._totals[cut]

    def _load_totals(self, cut: Cut) -> np.ndarray:
        """Read the block totals from their file, or compute and save them if there is none."""
        name = self.totals_name(cut)
        # A map is shared by a node's ranks, but holds a file open, and a mixture may have thousands of sources.
        load = partial(np.load, mmap_mode="r" if self.meta.documents > _MAPPED_FROM_DOCUMENTS else None)
        homes = [self.folder, cache_folder() / "blocks"]
        for home in homes:
            with suppress(OSError, ValueError, EOFError):
                return load(home / name)
        with writing_in(homes) as home:
            with suppress(OSError, ValueError, EOFError):  # another rank may have held the lock
                return load(home / name)
            parts = []
            with phase(f"Summing lengths at {cut.max_seq_len}", self.meta.documents, "documents") as summing:
                for lengths in self.chunks():
                    parts.append(cut.block_totals(lengths))
                    summing.advance(len(lengths))
            totals = np.concatenate(parts, axis=1)
            with atomic_write(home / name) as file:
                np.save(file, totals)
            return totals


class IndexInMemory(LengthIndex):
    """A length index for data that is small enough to need no file."""

    def __init__(self, lengths: Sequence[int] | np.ndarray, fingerprint: str = "") -> None:
        self.lengths = np.asarray(lengths, np.uint32)
        super().__init__(Path(), Meta(len(self.lengths), int(self.lengths.sum()), fingerprint, fingerprint))

    def read_blocks(self, blocks: np.ndarray) -> np.ndarray:
        return np.concatenate([self.lengths[block * BLOCK : (block + 1) * BLOCK] for block in blocks])

    def chunks(self) -> Iterator[np.ndarray]:
        yield self.lengths

    def _load_totals(self, cut: Cut) -> np.ndarray:
        return cut.block_totals(self.lengths)


@contextmanager
def writing_in(homes: list[Path]) -> Iterator[Path]:
    """Lock and yield the first of these folders that can be written to, creating it if need be."""
    for home in homes:
        try:
            home.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=home).close()
        except OSError as error:
            log.info(f"Cannot write to {home}: {error.strerror}")
            continue
        try:
            with locked(home / "lock"):
                yield home
            return
        except OSError as error:
            raise UserError(f"Cannot write the index in {home}: {error.strerror}. Make room there.") from None
    raise UserError(f"Cannot write an index in {homes[0]} or {homes[1]}. Set FLEXBERT_CACHE to a writable folder.")
