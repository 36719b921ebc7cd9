"""Find the length index that matches a dataset, or build one."""

import hashlib
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from flexbert.data.hashing import digest_of
from flexbert.data.storage.checksums import PageChecksums, checksums_name, first_pages
from flexbert.data.storage.index import FOLDER_NAME, FORMAT_VERSION, LengthIndex, Meta, writing_in
from flexbert.data.storage.manifest import INDEX_NAME
from flexbert.data.storage.shards import IO_THREADS, ShardFiles
from flexbert.errors import UserError, check_format
from flexbert.system.files import atomic_write, cache_folder, remove_partial_files, write_json
from flexbert.system.processes import ordered_map, usable_cores
from flexbert.system.progress import phase

log = logging.getLogger(__name__)


def open_index(files: ShardFiles, workers: int | None = None) -> LengthIndex:
    """Return the index of these shards. If there is none, one process builds it while the others wait."""
    stamp = files.stamp
    homes = [files.folder / FOLDER_NAME, cache_folder() / "indexes" / digest_of(str(files.folder.resolve()))]
    for home in homes:
        index = _load(home)
        if index and _matches_shards(index, files, stamp):
            return index
    with writing_in(homes) as home:
        index = _load(home)
        if index and _matches_shards(index, files, stamp):
            return index
        workers = workers or usable_cores()
        checksums = _checksums_that_still_apply(files, homes)
        if checksums:  # or damage would pass for new data
            PageChecksums(files, checksums).check_all(workers)
        elif index and (index.meta.listing, index.meta.raw_dtype) == (files.listing, files.raw_dtype):
            has_hashes = all(shard.raw.hashes for shard in files.shards)
            for number in range(len(files.shards)):  # either names a damaged shard
                files.load(number) if has_hashes else files.measure(number)
            if not has_hashes:
                raise _changed_shard_error(files, index)
        elif index:
            log.info(f"The dataset in {files.origin} was written again since it was indexed.")
        index = _build(files, home, workers, checksums)
        _remember_fit(index, stamp)
        return index


def check_against_index(files: ShardFiles) -> None:
    """Raise an error if a shard's bytes have changed since it was indexed, although its size has not."""
    index = _load(files.folder / FOLDER_NAME)
    if files.is_plain and index and index.meta.listing == files.listing and _probe(files) != index.meta.probe:
        PageChecksums(files, index.folder / checksums_name(index)).check_all(usable_cores())
        raise _changed_shard_error(files, index)


def _changed_shard_error(files: ShardFiles, index: LengthIndex) -> UserError:
    return UserError(
        f"A shard in {files.origin} has changed since it was indexed, although {INDEX_NAME} has not. Copy the "
        f"shards again. If you have changed them on purpose, delete {index.folder}."
    )


def _checksums_that_still_apply(files: ShardFiles, homes: list[Path]) -> Path | None:
    """Return the page checksums that were written for these shards, unless index.json has changed since."""
    for home in homes:
        index = _load(home)
        for path in home.glob("*.crc32") if not index or index.meta.listing == files.listing else ():
            if path.stat().st_size == 4 * first_pages(files)[-1]:
                return path
    return None


def _load(home: Path) -> LengthIndex | None:
    """Return the length index in the folder `home`, or None if it is missing or incomplete."""
    try:
        stored = json.loads((home / "meta.json").read_bytes())
        check_format(f"The index in {home}", stored["format_version"], FORMAT_VERSION)
        index = LengthIndex(home, Meta(**stored))
        return index if index.path.stat().st_size == 4 * index.meta.documents else None
    except (OSError, json.JSONDecodeError, KeyError, TypeError):
        return None


def _matches_shards(index: LengthIndex, files: ShardFiles, stamp: str) -> bool:
    """Return whether `index` is of these shards: by sampled bytes, or by index.json if they are not mappable."""
    if index.meta.raw_dtype != files.raw_dtype:
        return False
    if not files.is_plain:
        return index.meta.listing == files.listing
    if _fit_marker(index, stamp).exists():
        return True
    fits = _probe(files) == index.meta.probe
    if fits:
        _remember_fit(index, stamp)
    return fits


def _probe(files: ShardFiles) -> str:
    """Return a hash of sampled bytes from every shard, which detects changed data without reading it all."""
    digest = hashlib.blake2b(digest_size=16)
    with (
        phase(f"Checking {files.origin} against its index", len(files.shards), "shards") as checking,
        ThreadPoolExecutor(IO_THREADS) as pool,
    ):
        for shard_probe in pool.map(files.probe, range(len(files.shards))):
            digest.update(shard_probe)
            checking.advance()
    return digest.hexdigest()


def _fit_marker(index: LengthIndex, stamp: str) -> Path:
    """Return the path of the marker file that says `index` matched the shards when their mtimes hashed to `stamp`."""
    return cache_folder() / f"checked/{index.meta.fingerprint}-{stamp}"


def _remember_fit(index: LengthIndex, stamp: str) -> None:
    """Record that `index` matches the shards, so that the next start need not sample them again."""
    with suppress(OSError):  # it only saves time
        _fit_marker(index, stamp).parent.mkdir(parents=True, exist_ok=True)
        _fit_marker(index, stamp).touch()


def _build(files: ShardFiles, home: Path, workers: int, checksums: Path | None) -> LengthIndex:
    """Read every document's length, and write a new index in `home` in place of the old. Keep the `checksums` file."""
    probes, fingerprint = hashlib.blake2b(digest_size=16), hashlib.sha256()
    documents, tokens = int(files.first_documents[-1]), 0
    workers = min(workers, 1 + documents // 1_000_000 + len(files.shards) // (1000 if files.is_plain else 16))
    remove_partial_files(home)
    with phase(f"Indexing {files.origin}", documents, "documents") as indexing:
        with atomic_write(home / "new.lengths") as file:
            for lengths, shard_probe in ordered_map(files.measure, range(len(files.shards)), workers):
                file.write(lengths.data)
                probes.update(shard_probe)
                fingerprint.update(lengths.data)
                tokens += int(lengths.sum(dtype=np.int64))
                indexing.advance(len(lengths))
        fingerprint.update(probes.digest())
        name = fingerprint.hexdigest()[:16]
        index = LengthIndex(home, Meta(documents, tokens, probes.hexdigest(), name, files.listing, files.raw_dtype))
        if checksums:
            with atomic_write(home / checksums_name(index)) as file:
                file.write(checksums.read_bytes())
        for outdated in home.glob("?" * 16 + ".*"):
            if not (checksums and outdated.name == checksums_name(index)):
                outdated.unlink()
        (home / "new.lengths").replace(index.path)
        write_json(home / "meta.json", asdict(index.meta))
    return index
