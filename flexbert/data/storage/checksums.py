"""CRC-32s by which a part of a shard is checked without the rest: of pages for fetching, of documents for reading."""

import logging
import zlib
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np

from flexbert.data.storage import mds
from flexbert.data.storage.index import FOLDER_NAME, LengthIndex, writing_in
from flexbert.data.storage.shards import ShardFiles
from flexbert.errors import UserError
from flexbert.system.files import atomic_write, cache_folder
from flexbert.system.processes import ordered_map
from flexbert.system.progress import phase

log = logging.getLogger(__name__)

PAGE_BYTES = 1 << 18
_BYTES_READ_UNASKED = 1 << 30


def page_checksums(content: mds.Buffer) -> np.ndarray:
    return np.array([zlib.crc32(content[at : at + PAGE_BYTES]) for at in range(0, len(content), PAGE_BYTES)], "<u4")


def first_pages(files: ShardFiles) -> np.ndarray:
    return np.cumsum([0, *(-(-shard.raw.size // PAGE_BYTES) for shard in files.shards)])


def checksums_name(index: LengthIndex) -> str:
    return f"{index.meta.fingerprint}.crc32"


class PageChecksums:
    """Those of one dataset, if `path` exists."""

    def __init__(self, files: ShardFiles, path: Path) -> None:
        self.files, self.path, self._firsts = files, path, first_pages(files)
        self.sums = np.fromfile(path, "<u4") if path.exists() else None
        if self.sums is not None and len(self.sums) != self._firsts[-1]:
            raise UserError(f"{path} is damaged: it does not fit the shards. Copy it again, or delete it.")

    def load(self, number: int) -> bytes:
        """A whole shard, checked against all that is known of it."""
        content = self.files.load(number)
        start, end = self._firsts[number : number + 2]
        if self.sums is not None and (page_checksums(content) != self.sums[start:end]).any():
            raise UserError(
                f"The shard {self.files.name_of(number)} is damaged (it fails its checksums). Copy or write it "
                f"again. If you have changed it on purpose, delete {self.path.parent}."
            )
        return content

    def check_all(self, workers: int) -> None:
        shards = range(len(self.files.shards))
        with phase(f"Checking {self.files.origin}", len(shards), "shards") as checking:
            for _ in ordered_map(lambda number: len(self.load(number)), shards, min(workers, len(shards))):
                checking.advance()


def write_checksums(files: ShardFiles, index: LengthIndex, workers: int) -> None:
    """Those that are missing. What is already known of the shards is checked first, so no damage is certified."""
    pages, shards = PageChecksums(files, index.folder / checksums_name(index)), range(len(files.shards))

    def sums_of(number: int) -> tuple[np.ndarray, np.ndarray]:
        content = memoryview(pages.load(number))
        with files.reading(number):
            offsets = mds.offset_table(content, files.shards[number].samples).tolist()
        return page_checksums(content), np.array([zlib.crc32(content[a:b]) for a, b in pairwise(offsets)], "<u4")

    with writing_in(_homes(index)) as home, ExitStack() as writing:
        wanted = {0: pages.path} if home == index.folder else {}
        wanted |= {1: home / _documents_name(index)} if files.is_plain else {}
        outputs = {
            kind: writing.enter_context(atomic_write(path)) for kind, path in wanted.items() if not path.exists()
        }
        if outputs:
            with phase(f"Computing checksums of {files.origin}", len(shards), "shards") as summing:
                for sums in ordered_map(sums_of, shards, min(workers, len(shards))):
                    for kind, file in outputs.items():
                        file.write(sums[kind].data)
                    summing.advance()


def find_document_checksums(files: ShardFiles, index: LengthIndex) -> Path | None:
    """A small dataset that has only page checksums or MDS hashes gets them now."""

    def found() -> Path | None:
        for path in (home / _documents_name(index) for home in _homes(index)):
            with suppress(OSError):
                if path.stat().st_size != 4 * index.meta.documents:
                    raise UserError(f"{path} is damaged: it does not fit the shards. Copy it again, or delete it.")
                return path
        return None

    algorithm = next(iter(files.shards[0].raw.hashes), "")
    has_hashes = algorithm and (find_spec("xxhash") or not algorithm.startswith("xxh"))
    if (path := found()) or not (has_hashes or (index.folder / checksums_name(index)).exists()):
        return path
    if sum(shard.raw.size for shard in files.shards) <= _BYTES_READ_UNASKED:
        write_checksums(files, index, workers=1)
    else:
        log.warning(
            f"The documents of {files.origin} are not checked as they are read, since its {FOLDER_NAME} has no "
            f"checksums of them. To add those, run once: flexbert index {files.origin} --checksums"
        )
    return found()


def _documents_name(index: LengthIndex) -> str:
    return f"{index.meta.fingerprint}.documents"


def _homes(index: LengthIndex) -> list[Path]:
    return [index.folder, cache_folder() / "checksums"]
