"""`metrics.jsonl`: one line for each step, however often the run restarts."""

import json
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median
from typing import IO, Any

from flexbert.errors import FlexBertError

NAME = "metrics.jsonl"


class MetricsFile:
    def __init__(self, folder: Path, last_step: int) -> None:
        """Drops the lines after `last_step`: those steps are about to be trained again."""
        self.path = folder / NAME
        self._file = self.path.open("a+b", buffering=0)
        self._file.truncate(next((end for end, record in _backwards(self._file) if record["step"] <= last_step), 0))

    def append(self, record: dict[str, Any]) -> None:
        line = json.dumps(record).encode() + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise self._explain(error) from None

    def sync(self) -> None:
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            raise self._explain(error) from None

    def _explain(self, error: OSError) -> FlexBertError:
        return FlexBertError(f"Cannot write {self.path}: {error.strerror}. Make room on its disk, and run again.")


def read_backwards(folder: Path) -> Iterator[dict[str, Any]]:
    """The steps' records, newest first."""
    if (folder / NAME).exists():
        with (folder / NAME).open("rb") as file:
            yield from (record for _, record in _backwards(file))


def recent_speed(folder: Path) -> float | None:
    """In tokens a second. It is a median, since a job's first steps are slow."""
    speeds = [record["tokens_per_second"] for record in islice(read_backwards(folder), 100)]
    return median(speeds) if speeds else None


def _backwards(file: IO[bytes]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each whole line's end and content, from the last. A resume must not read a million lines."""
    start = end = file.seek(0, os.SEEK_END)
    text = b""
    while end > 0:
        while start > 0 and b"\n" not in text[:-1]:
            size = min(start, 1 << 13)
            start = file.seek(start - size)
            text = file.read(size) + text
        cut = text.rfind(b"\n", 0, len(text) - 1) + 1
        text, line = text[:cut], text[cut:]
        if line.startswith(b'{"step"') and line.endswith(b"}\n"):  # a kill or a power cut may leave part of one
            yield end, json.loads(line)
        end -= len(line)
