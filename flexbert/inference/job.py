"""The job behind `predict` and `embed`: it survives kills, and divides over ranks and the tasks of a Slurm array.

The inputs are grouped into parts by their sizes, and a part's rows into chunks by their content. So the microbatches,
and with them the output's bytes, depend neither on the number of workers nor on where a kill fell. A chunk's key is a
hash of its place and its rows, so a result is never used for rows that have changed. Workers share only a folder:

    .OUT.progress/settings.json       the model and the options, with the format's version
    .OUT.progress/PART/*.log          the finished chunks; see `journal`
    .OUT.progress/PART/versions.json  the versions of the part's files when they were read
    .OUT.progress/PART/keys.json      the keys of all its chunks, once a worker has read it to the end
    .OUT.progress/PART/shards/        for a folder of shards: the part's own, which replace its logs

Each worker does its own share, and then any that no living worker has taken, so none depends on another's starting.
The one that finds all parts finished writes the output, and removes that folder.
"""

import json
import logging
import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from xopen import xopen

from flexbert.data.hashing import digest_of
from flexbert.data.parts import file_version, group_by_size
from flexbert.data.records import InputFile, Record
from flexbert.errors import UserError, check_format, import_extra
from flexbert.inference.journal import Entry, Journal, read_entry
from flexbert.inference.output import format_for
from flexbert.inference.work import Work, in_chunks
from flexbert.system.files import (
    atomic_folder,
    atomic_write,
    cache_folder,
    check_output,
    final_name,
    partial_files,
    write_json,
    write_output,
    writing,
)
from flexbert.system.locks import Held, Lock, locked
from flexbert.system.progress import Phase, format_count, format_seconds, phase
from flexbert.system.remote import open_url

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PART_BYTES = 1 << 24
SHARD_BYTES = 1 << 29
_SAMPLE_BYTES = 1 << 22


@dataclass(frozen=True, order=True)
class Share:
    """A worker's index and the number of workers. It takes every `total`-th item, starting at `number`."""

    number: int
    total: int

    @classmethod
    def of_this_process(cls) -> "Share":
        """Return this process's index and the number of workers, over all ranks of all tasks of a Slurm array."""
        tasks = int(os.environ.get("SLURM_ARRAY_TASK_COUNT", 1))
        task = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)) % tasks
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        return cls(task * ranks + rank, tasks * ranks)


def shares_of_parts(parts: int, worker: Share) -> dict[int, Share]:
    """Return which chunks a worker computes of each part (group of input files), by the part's index.

    Whole parts are assigned round-robin. The chunks of those that are left over are split among several workers.
    """
    remainder = parts % worker.total
    shares = dict.fromkeys(range(worker.number, parts - remainder, worker.total), Share(0, 1))
    if remainder:
        place, part = divmod(worker.number, remainder)
        shares[parts - remainder + part] = Share(place, len(range(part, worker.total, remainder)))
    return shares


class Part:
    """Some consecutive input files, and the state of the work on them."""

    def __init__(self, folder: Path, files: list[InputFile]) -> None:
        self.folder, self.files = folder, files
        self.journal = Journal(folder)
        self.shards = folder / "shards"

    def lock(self) -> Any:
        """Return a context that holds the file lock on this part's folder."""
        return locked(self.folder / "lock")

    def versions(self) -> list[str]:
        """Return a digest of each input file's size and version, to tell later whether it has changed."""
        return [digest_of([file.size, file_version(file)]) for file in self.files]

    def changed_file(self, versions: list[str]) -> str | None:
        """Return the URL of the first input file that no longer has its digest in `versions`, or None."""
        pairs = zip(self.files, versions, self.versions(), strict=True)
        return next((file.url for file, then, now in pairs if then != now), None)

    def stored(self, name: str) -> Any:
        """Return the content of one of the part's JSON files, or None if it has not been written."""
        path = self.folder / f"{name}.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def begin(self) -> list[str]:
        """Record and return the files' versions. If one has changed, forget that the part was read to its end."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.lock():
            versions = self.stored("versions")
            changed = versions and self.changed_file(versions)
            if changed:
                log.warning(f"{changed} has changed since the job began. Rows that differ are computed again.")
                (self.folder / "keys.json").unlink(missing_ok=True)
                shutil.rmtree(self.shards, ignore_errors=True)
            if changed or not versions:
                versions = self.versions()
                write_json(self.folder / "versions.json", versions)
            return versions

    def has_finished(self, share: Share) -> bool:
        """Return whether a worker's chunks of this part are all known to be computed, without reading the inputs."""
        keys = self.stored("keys")
        if keys is None:
            return False
        return self.journal.entries().keys() >= set(keys[share.number :: share.total]) or self.shards.exists()

    def all_entries(self) -> list[Entry] | None:
        """Return the entries of all chunks in order, or None if some are missing."""
        keys = self.stored("keys")
        if keys is None:
            return None
        entries = self.journal.entries()
        return [entries[key] for key in keys] if entries.keys() >= set(keys) else None

    def counts(self, is_sharded: bool) -> Counter[str] | None:
        """Return the numbers of `rows` and of `cut` (truncated) rows, or None if the part is unfinished."""
        if is_sharded:
            return Counter(self.stored("counts")) if self.shards.exists() else None
        entries = self.all_entries()
        return None if entries is None else _count(entries)


class Job:
    """Writes the results for all rows of some files to `out`.

    Args:
        out: The output. Its suffix names the format; with none, it is a folder of Parquet shards.
        inputs: The names that the user gave. None of their files may be replaced.
        is_sharded: Make `out` a folder of shards, which the workers write side by side.
    """

    def __init__(self, out: Path, inputs: list[str], is_sharded: bool = False) -> None:
        out = out if out.name else out.resolve()
        self.out, self.inputs, self.is_sharded = out, inputs, is_sharded or not out.suffix
        self.suffix = out.suffix or ".parquet"
        self.format = format_for(out.with_suffix(self.suffix))
        self.progress = out.with_name(f".{out.name}.progress")
        self.lock_path = out.with_name(f".{out.name}.lock")
        if not self.is_sharded:
            check_output(out, inputs)

    def run(self, work: Work, worker: Share) -> Counter[str] | None:
        """Do this worker's rows, then any that no other has taken, and write the output if all are finished.

        Return the numbers of `rows` and of `cut` (truncated) rows, or None if other workers are still at work.
        """
        self.work, files = work, work.open(self.inputs)
        self.settings = work.settings() | {"--shards": self.is_sharded, "format_version": FORMAT_VERSION}
        self.parts = []
        for number, group in enumerate(group_by_size(files, PART_BYTES)):
            name = digest_of([self.settings, number, [(Path(file.url).name, file.shard) for file in group]])
            self.parts.append(Part(self.progress / name, group))
        # Nothing tells whether a Hugging Face dataset has changed, so a lone worker never takes its output as done.
        is_unversioned = worker.total == 1 and any(file.format == "dataset" for file in files)
        self.attempt = time.time_ns() if is_unversioned else None

        with writing(self.out):
            self.out.parent.mkdir(parents=True, exist_ok=True)
        with locked(self.lock_path):
            counts = self._earlier_counts()
            if counts:
                log.info(f"{self.out} is already written, by this model and from these inputs.")
                shutil.rmtree(self.progress, ignore_errors=True)
                return counts
            self._begin()
        try:
            for offset in range(worker.total):
                self._take_share(Share((worker.number + offset) % worker.total, worker.total))
        except OSError:  # the progress folder is gone if the other workers have finished the job
            with locked(self.lock_path):
                if not self._earlier_counts():
                    raise
        except UserError:
            if worker.total == 1 and not self._has_results():
                shutil.rmtree(self.progress, ignore_errors=True)
            raise
        with locked(self.lock_path):
            counts = self._earlier_counts() or self._finish()
            if counts:
                shutil.rmtree(self.progress, ignore_errors=True)
            return counts

    def _has_results(self) -> bool:
        """Return whether the progress folder holds any computed chunk."""
        return any(self.progress.glob("*/*.log")) or any(self.progress.glob("*/shards"))

    def _begin(self) -> None:
        """Create the progress folder, or check that the one there is of this job."""
        if self.is_sharded and self.out.exists() and (not self.out.is_dir() or any(self.out.iterdir())):
            raise UserError(f"{self.out} already exists, and would be lost. Choose another --out, or remove it.")
        path = self.progress / "settings.json"
        if path.exists() and self._has_results():
            stored = json.loads(path.read_bytes())
            check_format(str(self.progress), stored["format_version"], FORMAT_VERSION)
            changed = [key for key in stored | self.settings if stored.get(key) != self.settings.get(key)]
            if changed:
                raise UserError(
                    f"An unfinished job on {self.out} differs in its {', '.join(changed)}. Repeat that command to "
                    f"finish it, or remove {self.progress} to start over."
                )
            log.info(f"Resuming from {self.progress}.")
        else:
            self.progress.mkdir(exist_ok=True)
            write_json(path, self.settings)

    def _take_share(self, worker: Share) -> None:
        """Compute the chunks assigned to `worker`, unless another process holds their lock. A lone worker waits."""
        lock = Lock(self.progress / f"share-{worker.number}-of-{worker.total}")
        try:
            lock.acquire(patience=0 if worker.total > 1 else math.inf)
        except Held:
            return
        try:
            unfinished = []
            for number, share in shares_of_parts(len(self.parts), worker).items():
                part = self.parts[number]
                versions = part.begin()
                if not part.has_finished(share):
                    unfinished.append((part, share, versions))
                elif self.is_sharded:
                    self._write_shards(part)
            if unfinished:
                self._compute(unfinished, f", share {worker.number + 1} of {worker.total}" if worker.total > 1 else "")
        finally:
            lock.release()

    def _compute(self, shares: list[tuple[Part, Share, list[str]]], label: str) -> None:
        """Run the model on the missing chunks, and append the results to each part's log.

        Each entry of `shares` is a part, which of its chunks to compute, and its files' `versions`. `label` is added to
        the progress line.
        """
        with phase(self.work.verb + label, unit="rows") as progress:
            speed = _Speed(progress, [(part, share) for part, share, _ in shares])
            self.work.runner.on_progress = speed.show
            for part, share, versions in shares:
                for key, results in self.work.run(self._missing_chunks(part, share, versions, speed)):
                    part.journal.append(key, len(results.records), results.cut, self.format.encode(results))
                    speed.advance(len(results.records))
                if self.is_sharded:
                    self._write_shards(part)

    def _missing_chunks(
        self, part: Part, share: Share, versions: list[str], speed: "_Speed"
    ) -> Iterator[tuple[str, list[Record]]]:
        """Read a part's files, and yield the key and rows of each chunk of this worker's that is not computed yet."""
        finished, keys = part.journal.entries(), []
        rows = (row for file in part.files for row in self.work.read(file))
        for number, (key, records) in enumerate(in_chunks(rows, self.work.chunk_rows)):
            keys.append(key)
            if number % share.total == share.number and key in finished:
                speed.skip(len(records))
            elif number % share.total == share.number:
                speed.chunk_rows = len(records)
                yield key, records
        _check_unchanged(part, versions)
        write_json(part.folder / "keys.json", keys)

    def _write_shards(self, part: Part) -> None:
        """Replace a part's logs by its shards, if all its chunks are finished."""
        with part.lock():
            entries = None if part.shards.exists() else part.all_entries()
            if entries is None:
                return
            write_json(part.folder / "counts.json", _count(entries))
            with atomic_folder(part.shards) as folder:
                for number, group in enumerate(group_by_size(entries, SHARD_BYTES)):
                    with atomic_write(folder / f"{number:06d}") as file:
                        self.format.join(partial(map, read_entry, group), file)
            part.journal.remove_logs()

    def _finish(self) -> Counter[str] | None:
        """Write the output and return its numbers of `rows` and `cut` rows; or return None if a part is unfinished."""
        counts = Counter[str]()
        for part in self.parts:
            own = part.counts(self.is_sharded)
            if own is None:
                log.info(f"Other workers have the rest. The last to finish writes {self.out}.")
                return None
            counts += own
        for part in self.parts:
            _check_unchanged(part, part.stored("versions"))
        if not counts:
            shutil.rmtree(self.progress)
            raise UserError(f"{', '.join(self.inputs)} has no rows.")
        with phase(f"Writing {self.out}"):
            if self.is_sharded:
                self._gather_shards(counts)
            else:
                self._write_file(counts)
        return counts

    def _write_file(self, counts: Counter[str]) -> None:
        """Join all parts' chunks into the one output file, and record in the cache that it is complete."""
        for leftover in partial_files(self.out.parent):
            if final_name(leftover.name) == self.out.name:
                leftover.unlink()
        with write_output(self.out, self.inputs) as file:
            entries = [entry for part in self.parts for entry in part.all_entries() or []]
            self.format.join(partial(map, read_entry, entries), file)
        self._write_record(self.out, counts)

    def _gather_shards(self, counts: Counter[str]) -> None:
        """Hard-link all parts' shards into one folder in order, and rename that folder to the output."""
        shards = [shard for part in self.parts for shard in sorted(part.shards.iterdir())]
        folder, digits = self.progress / "output", max(5, len(str(len(shards))))
        shutil.rmtree(folder, ignore_errors=True)
        with writing(self.out):
            folder.mkdir()
            for number, shard in enumerate(shards):
                os.link(shard, folder / f"part-{number:0{digits}d}{self.suffix}")
            self._write_record(folder, counts)
            folder.replace(self.out)

    def _earlier_counts(self) -> Counter[str] | None:
        """Return the output's row counts if this job has written it and nothing has changed since; else None."""
        if self.out.exists() and self._record(self.out).exists():
            return Counter(json.loads(self._record(self.out).read_bytes()))
        return None

    def _write_record(self, output: Path, counts: Counter[str]) -> None:
        """Store the output's row counts in the cache, so that a rerun sees that the job is done."""
        record = self._record(output)
        with suppress(OSError):  # without it, a rerun only fails to see that the work is done
            record.parent.mkdir(parents=True, exist_ok=True)
            write_json(record, counts)

    def _record(self, output: Path) -> Path:
        """Return the file in the cache which says that this file or folder, as it is now, is this job's output."""
        paths = sorted(output.iterdir()) if output.is_dir() else [output]
        outputs = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        inputs = [(part.folder.name, part.versions()) for part in self.parts]
        return (
            cache_folder() / "outputs" / f"{digest_of([str(self.out.resolve()), outputs, inputs, self.attempt])}.json"
        )


def _count(entries: list[Entry]) -> Counter[str]:
    """Return the total numbers of `rows` and of `cut` (truncated) rows in these chunks."""
    return Counter(rows=sum(entry.rows for entry in entries), cut=sum(entry.cut for entry in entries))


def _check_unchanged(part: Part, versions: list[str]) -> None:
    """Raise if one of the part's input files has changed since it had these `versions`."""
    changed = part.changed_file(versions)
    if changed:
        raise UserError(f"{changed} changed while the job ran. Run the command again once that file is complete.")


class _Speed:
    """Shows a worker's rows a second, and an estimate of the time that it has left."""

    def __init__(self, progress: Phase, shares: list[tuple[Part, Share]]) -> None:
        self.progress, self.started = progress, time.monotonic()
        self.total, self.skipped, self.computed = 0.0, 0, 0
        self.chunk_rows = 0  # of the chunk that is being computed
        sizes = [(file.size or 0) / share.total for part, share in shares for file in part.files]
        if any(sizes):
            largest = max((file for part, _ in shares for file in part.files), key=lambda file: file.size or 0)
            with largest.explaining_errors():
                self.total = sum(sizes) * _rows_per_byte(largest)

    def skip(self, rows: int) -> None:
        """Count rows that an earlier run finished."""
        self.skipped += rows
        self.progress.advance(rows)
        if not self.computed:
            self.started = time.monotonic()

    def advance(self, rows: int) -> None:
        """Count the rows of a finished chunk."""
        self.computed += rows
        self.show(0)

    def show(self, share_of_chunk: float) -> None:
        """Update the rows/s and the time left. `share_of_chunk` is the fraction of the current chunk that is done."""
        computed = self.computed + share_of_chunk * self.chunk_rows
        self.progress.done = self.skipped + int(computed)
        rate, left = computed / (time.monotonic() - self.started), self.total - self.progress.done
        speed = f"{format_count(rate) if rate >= 10 else f'{rate:.2g}'} rows/s"
        self.progress.detail = f"{speed}, about {format_seconds(left / rate)} left" if left > 0 else speed


def _rows_per_byte(file: InputFile) -> float:
    """Estimate how many rows a stored byte of this file holds, by its metadata or its first lines; or return 0."""
    if file.format == "parquet":
        with file.open_bytes() as stream:
            return import_extra("pyarrow.parquet", "data").read_metadata(stream).num_rows / file.size
    if file.format not in ("jsonl", "csv", "tsv", "text"):
        return 0
    with open_url(file.url) as stored, xopen(stored, "rb", threads=0) as content:
        return content.read(_SAMPLE_BYTES).count(b"\n") / max(1, stored.tell())
