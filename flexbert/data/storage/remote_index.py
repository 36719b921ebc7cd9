"""A length index in remote storage."""

import json
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from flexbert.data.hashing import digest_of
from flexbert.data.storage.checksums import checksums_name
from flexbert.data.storage.index import BLOCK, FOLDER_NAME, FORMAT_VERSION, Cut, LengthIndex, Meta
from flexbert.data.storage.indexing import open_index
from flexbert.data.storage.remote_shards import RemoteShardFiles
from flexbert.data.storage.shards import IO_THREADS
from flexbert.errors import check_format
from flexbert.locks import locked

log = logging.getLogger(__name__)


def open_remote_index(files: RemoteShardFiles, workers: int | None) -> LengthIndex:
    """The index that lies beside the shards. If none fits them, every shard is fetched to build one here."""
    name = f"{FOLDER_NAME}/meta.json"
    stored = json.loads(files.remote.read(name)) if name in files.entries else {}
    check_format(files.remote / name, stored.get("format_version", 0), FORMAT_VERSION)
    if stored.get("listing") != files.listing or stored["raw_dtype"] != files.raw_dtype:
        log.warning(
            f"{files.origin} has no index that fits it, so a first start must download every shard. To avoid "
            f"that, run `flexbert index --checksums` on a local copy and upload its {FOLDER_NAME} folder."
        )
        files.by_pages = False
        return open_index(files, workers)

    _ = files.stamp  # checks the shards' sizes
    index = RemoteIndex(files, Meta(**stored))
    if path := index.download(checksums_name(index)):
        files.checksums = np.memmap(path, "<u4", "r")
    elif files.by_pages:
        log.warning(
            f"{files.origin} has no page checksums, so only sizes and structure are checked. Make them with "
            "`flexbert index --checksums`, or set validate_hash to fetch and check whole shards."
        )
    return index


class RemoteIndex(LengthIndex):
    """The lengths stay where they are, and are read a block at a time."""

    def __init__(self, files: RemoteShardFiles, meta: Meta) -> None:
        super().__init__(files.folder / FOLDER_NAME / digest_of(files.origin), meta)
        self.files = files
        self._name = f"{FOLDER_NAME}/{self.path.name}"

    def read_blocks(self, blocks: np.ndarray) -> np.ndarray:
        runs = np.split(blocks, 1 + np.flatnonzero(np.diff(blocks) != 1))
        with ThreadPoolExecutor(4 * IO_THREADS) as pool:
            return np.concatenate(list(pool.map(lambda run: self._read(int(run[0]), len(run)), runs)))

    def chunks(self) -> Iterator[np.ndarray]:
        return (self._read(block, 1024) for block in range(0, -(-self.meta.documents // BLOCK), 1024))

    def block_totals(self, cut: Cut) -> np.ndarray:
        self.download(self.totals_name(cut))
        return super().block_totals(cut)

    def download(self, name: str) -> Path | None:
        """A file of the remote index, if it has one of that name."""
        if not (entry := self.files.entries.get(f"{FOLDER_NAME}/{name}")):
            return None
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder / "lock"):
            if not (self.folder / name).exists():
                self.files.remote.download(f"{FOLDER_NAME}/{name}", entry.size, self.folder / name)
        return self.folder / name

    def _read(self, first_block: int, blocks: int) -> np.ndarray:
        end = min(self.meta.documents, (first_block + blocks) * BLOCK)
        return np.frombuffer(self.files.remote.read(self._name, 4 * BLOCK * first_block, 4 * end), "<u4")
