"""A length index in remote storage."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from flexbert.data.hashing import digest_of
from flexbert.data.storage.checksums import checksums_name
from flexbert.data.storage.index import BLOCK, FOLDER_NAME, FORMAT_VERSION, Cut, LengthIndex, Meta
from flexbert.data.storage.indexing import open_index
from flexbert.data.storage.mapping import map_file
from flexbert.data.storage.remote_shards import RemoteShardFiles
from flexbert.data.storage.shards import IO_THREADS
from flexbert.errors import check_format
from flexbert.system.locks import locked

log = logging.getLogger(__name__)

_BLOCKS_APART = 16  # nearer blocks come in one request, since a store limits requests and not bytes


def open_remote_index(files: RemoteShardFiles, workers: int | None) -> LengthIndex:
    """The index that lies beside the shards. If none fits them, every shard is fetched to build one here."""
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
    if path := index.download(checksums_name(index)):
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
    """The lengths stay where they are, and are read a window at a time."""

    def __init__(self, files: RemoteShardFiles, meta: Meta) -> None:
        super().__init__(files.folder / FOLDER_NAME / digest_of(files.origin), meta)
        self.files = files
        self._name = f"{FOLDER_NAME}/{self.path.name}"

    def read_blocks(self, blocks: np.ndarray) -> np.ndarray:
        """Through the cache, since every worker of every rank needs the same window at the same moment."""
        name = f"{self.meta.fingerprint}.{digest_of(blocks.tolist())}.lengths"
        return np.frombuffer(self.files.cache.use(name, lambda: self._fetch_blocks(blocks), Path.read_bytes), "<u4")

    def chunks(self) -> Iterator[np.ndarray]:
        return (self._read(block, 1024) for block in range(0, -(-self.meta.documents // BLOCK), 1024))

    def _load_totals(self, cut: Cut) -> np.ndarray:
        self.download(self.totals_name(cut))
        return super()._load_totals(cut)

    def download(self, name: str) -> Path | None:
        """A file of the remote index, if it has one of that name."""
        if not (entry := self.files.entries.get(f"{FOLDER_NAME}/{name}")):
            return None
        if not (self.folder / name).exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with locked(self.folder / "lock"):
                if not (self.folder / name).exists():
                    self.files.remote.download(f"{FOLDER_NAME}/{name}", entry.size, self.folder / name)
        return self.folder / name

    def _fetch_blocks(self, blocks: np.ndarray) -> bytes:
        def fetch(near: np.ndarray) -> bytes:
            lengths = self._read(int(near[0]), int(near[-1] - near[0]) + 1)
            return b"".join(lengths[start : start + BLOCK].tobytes() for start in (near - near[0]) * BLOCK)

        gaps = np.diff(blocks)
        with ThreadPoolExecutor(4 * IO_THREADS) as pool:
            return b"".join(pool.map(fetch, np.split(blocks, 1 + np.flatnonzero((gaps < 0) | (gaps > _BLOCKS_APART)))))

    def _read(self, first_block: int, blocks: int) -> np.ndarray:
        end = min(self.meta.documents, (first_block + blocks) * BLOCK)
        return np.frombuffer(self.files.remote.read(self._name, 4 * BLOCK * first_block, 4 * end), "<u4")
