"""Write and check CRC-32s: of pages, for fetching part of a shard; and of documents, for reading one."""

import logging
import os
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack, suppress
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from flexbert.data.storage import mds
from flexbert.data.storage.index import LengthIndex, writing_in
from flexbert.data.storage.shards import ShardFiles
from flexbert.errors import UserError, import_extra
from flexbert.system.files import atomic_write, cache_folder
from flexbert.system.processes import ordered_map
from flexbert.system.progress import phase

log = logging.getLogger(__name__)

PAGE_BYTES = 1 << 18
_BYTES_READ_UNASKED = 1 << 30  # a dataset up to this size gets checksums when it is first opened
_PATIENCE = 20.0  # seconds that a process waits for shard checks, in all


def page_checksums(content: mds.Buffer) -> np.ndarray:
    """Return the CRC-32 of each 256 KiB page of a shard."""
    return np.array([zlib.crc32(content[at : at + PAGE_BYTES]) for at in range(0, len(content), PAGE_BYTES)], "<u4")


def first_pages(files: ShardFiles) -> np.ndarray:
    """Return the index of each shard's first 256 KiB page in the dataset, followed by the total of pages."""
    return np.cumsum([0, *(-(-shard.raw.size // PAGE_BYTES) for shard in files.shards)])


def checksums_name(index: LengthIndex) -> str:
    """Return the name of the index's file that holds the CRC-32 of each 256 KiB page."""
    return f"{index.meta.fingerprint}.crc32"


class PageChecksums:
    """The page checksums of one dataset, if `path` exists."""

    def __init__(self, files: ShardFiles, path: Path) -> None:
        self.files, self.path, self._first_pages = files, path, first_pages(files)
        self.sums = np.fromfile(path, "<u4") if path.exists() else None
        if self.sums is not None and len(self.sums) != self._first_pages[-1]:
            raise UserError(f"{path} is damaged: it does not fit the shards. Copy it again, or delete it.")

    def load(self, number: int) -> bytes:
        """Read a whole shard, and check it against its MDS hashes and its page checksums."""
        content = self.files.load(number)
        start, end = self._first_pages[number : number + 2]
        if self.sums is not None and (page_checksums(content) != self.sums[start:end]).any():
            raise UserError(
                f"The shard {self.files.name_of(number)} is damaged (it fails its checksums). Copy or write it "
                f"again. If you have changed it on purpose, delete {self.path.parent}."
            )
        return content

    def check_all(self, workers: int) -> None:
        """Read every shard in `workers` processes, and raise an error if one is damaged."""
        shards = range(len(self.files.shards))
        with phase(f"Checking {self.files.origin}", len(shards), "shards") as checking:
            for _ in ordered_map(lambda number: len(self.load(number)), shards, min(workers, len(shards))):
                checking.advance()


def write_checksums(files: ShardFiles, index: LengthIndex, workers: int) -> None:
    """Write the checksums that are missing. Existing ones are checked first, so that no damage is certified."""
    pages, shards = PageChecksums(files, index.folder / checksums_name(index)), range(len(files.shards))

    def sums_of(number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the CRC-32s of a shard's pages, and those of its documents."""
        content = memoryview(pages.load(number))
        with files.reading(number):
            offsets = mds.offset_table(content, files.shards[number].samples).tolist()
        return page_checksums(content), np.array([zlib.crc32(content[a:b]) for a, b in pairwise(offsets)], "<u4")

    with writing_in(_homes(index)) as home, ExitStack() as writing:
        wanted = {0: pages.path} if home == index.folder else {}
        wanted |= {1: home / _document_checksums_name(index)} if files.is_plain else {}
        outputs = {
            kind: writing.enter_context(atomic_write(path)) for kind, path in wanted.items() if not path.exists()
        }
        if outputs:
            with phase(f"Computing checksums of {files.origin}", len(shards), "shards") as summing:
                for sums in ordered_map(sums_of, shards, min(workers, len(shards))):
                    for kind, file in outputs.items():
                        file.write(sums[kind].data)
                    summing.advance()


def arrange_checks(files: ShardFiles, index: LengthIndex) -> None:
    """Make local shards check what is read from them, by the best means that the dataset has.

    That is each document's checksum. A dataset with only MDS hashes or page checksums gets those now if it is small.
    If it is large, each shard is checked whole when it is first used, beside the training.
    """
    files.checksums_path = _find_document_checksums(index)
    pages = index.folder / checksums_name(index)
    algorithm = next(iter(files.shards[0].raw.hashes), "")
    if algorithm.startswith("xxh") and not files.checksums_path:
        import_extra("xxhash", "data")
    if files.checksums_path or not (algorithm or pages.exists()):
        return
    if sum(shard.raw.size for shard in files.shards) <= _BYTES_READ_UNASKED:
        write_checksums(files, index, workers=1)
        files.checksums_path = _find_document_checksums(index)
    else:
        log.info(
            f"Each shard of {files.origin} is checked once, beside the training. To check each document whenever it "
            f"is read, run once: flexbert index {files.origin}"
        )
        files.check_shards = BackgroundChecks(files, index)


class BackgroundChecks:
    """Checks each shard that is read from, in a thread. A marker file makes that happen once for the dataset.

    A reader waits for its shards' checks, but only `_PATIENCE` seconds in all, since the first steps of a shuffled
    run touch a thousand shards. Damage that is found after that stops the next read.
    """

    def __init__(self, files: ShardFiles, index: LengthIndex) -> None:
        self.files, self.index = files, index
        self._asked: set[int] = set()
        self._pending: list[Future[None]] = []
        self._process = os.getpid()

    def __call__(self, numbers: set[int]) -> None:
        """Queue checks of the shards `numbers`, wait while patience lasts, and raise any damage found so far."""
        if self._process != os.getpid():  # a fork has left the thread behind
            self._asked, self._pending, self._process = set(), [], os.getpid()
        checker = _checker_of(self._process)
        self._pending += [checker.submit(partial(self._check, number)) for number in numbers - self._asked]
        self._asked |= numbers
        started = time.monotonic()
        done, running = wait(self._pending, max(0, _PATIENCE - checker.waited), FIRST_EXCEPTION)
        checker.waited += time.monotonic() - started
        for check in done:
            check.result()
        self._pending = list(running)

    @cached_property
    def _pages(self) -> PageChecksums:
        return PageChecksums(self.files, self.index.folder / checksums_name(self.index))

    def _check(self, number: int) -> None:
        """Verify one shard, unless a marker file says that it passed at its present modification time."""
        with self.files.reading(number):
            written = (self.files.folder / self.files.shards[number].raw.name).stat().st_mtime_ns
        markers = [home / f"checked-{self.index.meta.fingerprint}/{number}-{written}" for home in _homes(self.index)]
        if any(marker.exists() for marker in markers):
            return
        self._pages.load(number)
        for marker in markers:
            with suppress(OSError):  # the dataset's folder may be read-only
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
                return


class _Checker:
    """One thread for all of a process's checks. Unlike an executor's, it does not hold up the exit."""

    def __init__(self) -> None:
        self.waited = 0.0
        self._queue: SimpleQueue[tuple[Callable[[], None], Future[None]]] = SimpleQueue()
        threading.Thread(target=self._run, name="checking shards", daemon=True).start()

    def submit(self, check: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._queue.put((check, future))
        return future

    def _run(self) -> None:
        while True:
            check, future = self._queue.get()
            try:
                future.set_result(check())
            except Exception as error:
                future.set_exception(error)


@cache
def _checker_of(process: int) -> _Checker:
    """Return the one checking thread of the process with this pid. A forked child gets its own."""
    return _Checker()


def _find_document_checksums(index: LengthIndex) -> Path | None:
    """Return the file of each document's CRC-32, or None if there is none. One of the wrong size is an error."""
    for path in (home / _document_checksums_name(index) for home in _homes(index)):
        with suppress(OSError):
            if path.stat().st_size != 4 * index.meta.documents:
                raise UserError(f"{path} is damaged: it does not fit the shards. Copy it again, or delete it.")
            return path
    return None


def _document_checksums_name(index: LengthIndex) -> str:
    return f"{index.meta.fingerprint}.documents"


def _homes(index: LengthIndex) -> list[Path]:
    """Return the folders that may hold checksums: the index's, then the user's cache for a read-only dataset."""
    return [index.folder, cache_folder() / "checksums"]
