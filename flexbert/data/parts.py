"""Group input files into parts, the units of work of a resumable job, and detect files that change meanwhile."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

from flexbert.data.hashing import digest_of
from flexbert.data.records import InputFile
from flexbert.data.records.inputs import local_dataset_files, local_dataset_version
from flexbert.system.progress import activity
from flexbert.system.remote import filesystem_of, open_url, retry, version_of


class _Sized(Protocol):
    @property
    def size(self) -> int | None: ...


HasSize = TypeVar("HasSize", bound=_Sized)


def content_digest(files: Sequence[InputFile]) -> str:
    """Return a digest of the files' bytes. MDS shards and datasets on the hub count by their names and sizes."""
    sums = []
    for file in files:
        urls = [file.local_copy or file.url]
        if file.format in ("mds", "dataset"):
            urls = [str(path) for path in local_dataset_files(file.url)] if file.format == "dataset" else []
        checksum = 0 if urls else zlib.crc32(repr(file).encode())
        for url in urls:
            with file.explaining_errors(), open_url(url) as stored:
                while chunk := stored.read(1 << 22):
                    checksum = zlib.crc32(chunk, checksum)
                    activity.ticks += 1
        sums.append((file.size, checksum))
    return digest_of(sums)


def file_version(file: InputFile) -> str:
    """Return a digest of the file's timestamps or ETag. It is empty for MDS, and for a dataset on the hub."""
    if file.format in ("mds", "dataset"):
        return local_dataset_version(file.url) if file.format == "dataset" else ""
    filesystem, path = filesystem_of(file.url)
    with file.explaining_errors():
        details = retry(file.url, lambda: filesystem.info(path))
    stamps = [str(details.get(key)) for key in ("mtime", "created", "ETag", "LastModified", "generation")]
    return digest_of(stamps if set(stamps) != {"None"} else version_of(details))


def group_by_size(files: list[HasSize], part_bytes: int) -> Iterator[list[HasSize]]:
    """Yield runs of consecutive files, each of at least `part_bytes` but for the last."""
    part, size = [], 0
    for file in files:
        part.append(file)
        size += part_bytes if file.size is None else file.size
        if size >= part_bytes:
            yield part
            part, size = [], 0
    if part:
        yield part
