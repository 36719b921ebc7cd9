"""The finished chunks of a job, on disk. Each process appends to a log of its own, so none waits for another.

An entry of a log is a header (the chunk's key, its counts of rows and of cut rows, its size and a checksum), and then
the chunk as its format encodes it. A kill leaves at most an incomplete last entry, which is ignored.
"""

import os
import struct
import uuid
import zlib
from pathlib import Path
from typing import NamedTuple

from flexbert.errors import FlexBertError
from flexbert.system.files import suppress_missing, writing

_HEADER = struct.Struct("<8sIIQ")
_CHECKSUM = struct.Struct("<I")  # of the header and the chunk


class Entry(NamedTuple):
    """Where a chunk's entry lies, and what it counts."""

    log: Path
    start: int
    size: int
    rows: int
    cut: int


class Journal:
    """The logs in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._own_log = folder / f"{uuid.uuid4().hex}.log"

    def append(self, key: str, rows: int, cut: int, content: bytes) -> None:
        """Append a chunk's encoded results under `key` (16 hex digits), with its counts of rows and truncated rows."""
        header = _HEADER.pack(bytes.fromhex(key), rows, cut, len(content))
        with writing(self._own_log), self._own_log.open("ab") as file:
            file.writelines([header, content, _CHECKSUM.pack(zlib.crc32(content, zlib.crc32(header)))])

    def entries(self) -> dict[str, Entry]:
        """Return the complete entries of all logs, by key. Only their headers are read."""
        found = {}
        for log in sorted(self.folder.glob("*.log")):
            with suppress_missing(), log.open("rb", buffering=0) as file:
                start, log_size = 0, os.fstat(file.fileno()).st_size
                while start + _HEADER.size <= log_size:
                    key, rows, cut, content_size = _HEADER.unpack(os.pread(file.fileno(), _HEADER.size, start))
                    size = _HEADER.size + content_size + _CHECKSUM.size
                    if not rows or start + size > log_size:  # a power cut may leave zeros
                        break
                    found[key.hex()] = Entry(log, start, size, rows, cut)
                    start += size
        return found

    def remove_logs(self) -> None:
        for log in self.folder.glob("*.log"):
            log.unlink(missing_ok=True)


def read_entry(entry: Entry) -> bytes:
    """Return an entry's chunk. If it is damaged, its log is cut off before it, so that the next run computes it."""
    with entry.log.open("rb") as file:
        file.seek(entry.start)
        stored = file.read(entry.size)
    if stored[-_CHECKSUM.size :] != _CHECKSUM.pack(zlib.crc32(memoryview(stored)[: -_CHECKSUM.size])):
        os.truncate(entry.log, entry.start)
        raise FlexBertError(f"{entry.log} was damaged on disk. Run the command again, to compute those rows anew.")
    return stored[_HEADER.size : -_CHECKSUM.size]
