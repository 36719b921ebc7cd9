"""Finding the texts that repeat an earlier one, by sorting their hashes on disk.

Each part of the corpus is hashed in runs of records, and each run is sorted. One range of hashes at a time is then
read from all runs and compared. So memory holds one run or one range, however large the corpus is.

A part is a group of input files. A run is a chunk of `RUN_RECORDS` consecutive records, as in an external sort.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from itertools import count, islice, zip_longest
from pathlib import Path

import numpy as np

from flexbert.data.prepare.texts import Dropped, Text, bytes_of
from flexbert.errors import UserError
from flexbert.system.files import atomic_write, write_json
from flexbert.system.locks import locked
from flexbert.system.progress import phase

DUPLICATE = Dropped("duplicates")
RUN_RECORDS = 1 << 19  # records that are sorted in memory at once


class Duplicates:
    """Finds repeated texts, with its files in `folder`. Any task may do any step, and none is done twice."""

    def __init__(self, folder: Path, parts: int) -> None:
        self.folder, self.parts = folder, parts

    def hash_part(self, part: int, texts: Iterable[Text]) -> None:
        """Hash the `texts` of input file group number `part`, and write them in sorted chunks, unless that is done."""
        with locked(self.folder / f"hashes{part}.lock"):
            done = self.folder / f"hashes{part}.json"
            if done.exists():
                return
            with phase(f"Hashing part {part + 1} of {self.parts}", unit="records") as hashing:
                texts = iter(texts)
                for run in count():
                    digests, places = bytearray(), []
                    for place, text in enumerate(islice(texts, RUN_RECORDS)):
                        hashing.advance()
                        if not isinstance(text, Dropped):
                            digests += hashlib.blake2b(bytes_of(text), digest_size=16).digest()
                            places.append(place)
                    table = np.vstack([np.frombuffer(digests, "<u8").reshape(-1, 2).T, np.array(places, np.uint64)])
                    order, repeats = _sort(table)
                    with atomic_write(self._hash_table_path(part, run)) as file:
                        np.save(file, table.take(order[~repeats], axis=1))
                    if hashing.done < (run + 1) * RUN_RECORDS:
                        break
            write_json(done, {"records": hashing.done})

    def compare(self) -> None:
        """Write the indices of the texts that repeat one in an earlier chunk. Hash all parts first."""
        with locked(self.folder / "compared.lock"):
            done = self.folder / "compared.json"
            if done.exists():
                return
            records = [self._record_count(part) for part in range(self.parts)]
            runs = [
                self._hash_table_path(part, run) for part, size in enumerate(records) for run in _chunk_numbers(size)
            ]
            for path in runs:
                path.with_suffix(".repeats").write_bytes(b"")
            ranges = 1 + sum(records) // RUN_RECORDS
            with phase("Finding duplicates", ranges, "ranges of hashes") as comparing:
                for number in range(ranges):
                    _compare_range(runs, (number << 64) // ranges, ((number + 1) << 64) // ranges - 1)
                    comparing.advance()
            write_json(done, {"repeats": sum(path.with_suffix(".repeats").stat().st_size for path in runs) // 8})

    def without_repeats(self, part: int, texts: Iterable[Text]) -> Iterator[Text]:
        """Yield the `texts` of input file group number `part`, with `DUPLICATE` in place of each repeat."""
        for text, is_first in zip_longest(texts, self._first_occurrence_flags(part)):
            if text is None or is_first is None:
                raise UserError(f"The inputs have changed since they were hashed. Delete {self.folder.parent}.")
            yield text if is_first or isinstance(text, Dropped) else DUPLICATE

    def _first_occurrence_flags(self, part: int) -> Iterator[bool]:
        """Yield, for each record of input file group number `part`, whether it is the first with its text."""
        records = self._record_count(part)
        for run in _chunk_numbers(records):
            path, is_first = (
                self._hash_table_path(part, run),
                np.zeros(min(RUN_RECORDS, records - run * RUN_RECORDS), bool),
            )
            is_first[np.load(path)[2]] = True
            is_first[np.fromfile(path.with_suffix(".repeats"), np.uint64)] = False
            yield from is_first.tolist()

    def _record_count(self, part: int) -> int:
        return json.loads((self.folder / f"hashes{part}.json").read_bytes())["records"]

    def _hash_table_path(self, part: int, run: int) -> Path:
        """Return the file of a chunk's sorted [3, texts] table: each hash's two halves, and its record's index."""
        return self.folder / f"hashes{part}.{run}.npy"


def _chunk_numbers(records: int) -> range:
    return range(1 + records // RUN_RECORDS)


def _compare_range(runs: list[Path], lowest: int, highest: int) -> None:
    """Append to each chunk's `.repeats` file its repeated records, among hashes from `lowest` to `highest`."""

    def read(path: Path) -> np.ndarray:
        table = np.load(path, mmap_mode="r")
        start, end = table[0].searchsorted(np.uint64(lowest)), table[0].searchsorted(np.uint64(highest), "right")
        return np.array(table[:, start:end])

    tables = [read(path) for path in runs]
    order, repeats = _sort(np.hstack(tables))
    is_repeat = np.zeros_like(repeats)
    is_repeat[order] = repeats
    ends = np.cumsum([table.shape[1] for table in tables])
    for path, table, own in zip(runs, tables, np.split(is_repeat, ends[:-1]), strict=True):
        if own.any():
            with path.with_suffix(".repeats").open("ab") as file:
                file.write(table[2, own].tobytes())


def _sort(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the stable order of a table's hashes, and which of them, in that order, equal the one before."""
    order = np.lexsort(table[1::-1])
    hashes, repeats = table[:2].take(order, axis=1), np.zeros(len(order), bool)
    repeats[1:] = (hashes[:, 1:] == hashes[:, :-1]).all(axis=0)
    return order, repeats
