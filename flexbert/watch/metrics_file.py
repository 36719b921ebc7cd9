"""`metrics.jsonl`: one line for each step, however often the run restarts."""

import json
import logging
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median
from typing import IO, Any

from flexbert.system.files import writing

log = logging.getLogger(__name__)

NAME = "metrics.jsonl"


class MetricsFile:
    def __init__(self, folder: Path, last_step: int) -> None:
        """Open the file for appending, and drop the lines after `last_step`: those steps will be trained again."""
        self.path = folder / NAME
        with writing(self.path):
            self._file = self.path.open("a+b", buffering=0)
            ends = (end for end, record in _lines_backwards(self._file) if record and record["step"] <= last_step)
            self._file.truncate(next(ends, 0))

    def append(self, record: dict[str, Any]) -> None:
        line = json.dumps(record).encode() + b"\n"
        with writing(self.path):
            while line:
                line = line[self._file.write(line) :]

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self._file.fileno())


def read_backwards(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a run's steps, newest first. Damaged lines, as a power cut leaves them, are skipped."""
    path = folder / NAME
    if not path.is_file():
        return
    has_warned = False
    with path.open("rb") as file:
        for _, record in _lines_backwards(file):
            if record:
                yield record
            elif not has_warned:
                has_warned = True
                log.warning(f"{path} has damaged lines. Their steps are left out.")


def recent_speed(folder: Path) -> float | None:
    """Return the median tokens per second of a run's last 100 steps, or None if it has logged none."""
    speeds = [record["tokens_per_second"] for record in islice(read_backwards(folder), 100)]
    return median(speeds) if speeds else None


def _lines_backwards(file: IO[bytes]) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yield each line's end offset and record (None if damaged), from the last. A resume reads only the file's tail."""
    start = end = file.seek(0, os.SEEK_END)
    text = b""
    while end > 0:
        while start > 0 and b"\n" not in text[:-1]:
            size = min(start, max(1 << 13, len(text)))
            start = file.seek(start - size)
            text = file.read(size).ljust(size, b"\0") + text  # a restarted job may have just truncated the file
        cut = text.rfind(b"\n", 0, len(text) - 1) + 1
        text, line = text[:cut], text[cut:]
        if line.endswith(b"\n"):  # otherwise it is still being written, or its writer was killed
            yield end, _parse_record(line)
        end -= len(line)


def _parse_record(line: bytes) -> dict[str, Any] | None:
    """Return the record in a line of metrics.jsonl, or None unless it is a JSON object with an integer `step`."""
    try:
        record = json.loads(line.rpartition(b"\0")[2])  # a whole line may follow a stretch of zeros
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None
