"""Saying what the process is doing, so that it never waits in silence."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from flexbert.redact import redact

log = logging.getLogger(__name__)

REMINDER_SECONDS = 10.0
LOADING = "loading a batch"
WAITING = "waiting for the other ranks"


@dataclass
class Activity:
    """What the main thread is doing, for the watchdog to read."""

    stage: str = "start-up"  # or step, evaluation or save: each has its own limit
    step: int = 0
    doing: str = "starting"
    ticks: int = 0  # grows with any progress
    marks: int = 0  # grows at places that every rank passes
    writing: str | None = None  # the checkpoint that another thread is writing
    write_ticks: int = 0  # its progress, which that of the steps must not hide
    asked_to_stop: bool = False
    slow_ranks: list[str] = field(default_factory=list)

    def note_write(self) -> None:
        self.write_ticks += 1
        self.ticks += 1

    def mark(self, doing: str) -> None:
        self.doing = doing
        self.marks += 1
        self.ticks += 1

    def reset(self) -> None:
        vars(self).update(vars(Activity()))


activity = Activity()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        rank = int(os.environ.get("RANK", 0))
        parts = [
            self.formatTime(record, "%Y-%m-%d %H:%M:%S"),
            f"[rank {rank}]" if rank else "",
            f"{record.levelname.lower()}:" if record.levelno >= logging.WARNING else "",
            redact(record.getMessage()),
        ]
        return " ".join(filter(None, parts))


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looks the stream up each time, because a progress bar replaces it while it is drawn.
        with suppress(OSError):  # a full disk under the log must not stop the run
            print(self.format(record), file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    handler = _StderrHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("flexbert")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False


@dataclass
class Phase:
    name: str
    total: int | None = None
    unit: str = ""
    done: int = 0

    def advance(self, amount: int = 1) -> None:
        self.done += amount
        activity.ticks += 1

    def __str__(self) -> str:
        if not self.unit:
            return self.name
        total = f" of {self.total:,}" if self.total else ""
        return f"{self.name}: {self.done:,}{total} {self.unit}"


@contextmanager
def phase(name: str, total: int | None = None, unit: str = "", stage: str | None = None) -> Iterator[Phase]:
    """Log a piece of work when it starts, at intervals while it lasts, and when it ends."""
    current = Phase(name, total, unit)
    started = time.monotonic()
    ended = threading.Event()

    def remind() -> None:
        pause = REMINDER_SECONDS
        while not ended.wait(pause):
            log.info(f"{current} ({format_seconds(time.monotonic() - started)} so far)")
            pause = min(1.5 * pause, 60)

    log.info(f"{name} ...")
    threading.Thread(target=remind, name="progress", daemon=True).start()
    outer = activity.stage, activity.doing
    activity.stage = stage or activity.stage
    activity.doing = name[0].lower() + name[1:]
    activity.ticks += 1
    try:
        yield current
    finally:
        ended.set()
    activity.stage, activity.doing = outer  # not after an error: a report should say where that was
    activity.ticks += 1
    log.info(f"{name} took {format_seconds(time.monotonic() - started)}")


def format_bytes(size: float) -> str:
    unit, name = next(each for each in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (0, "kB")) if size >= each[0])
    return f"{size / (unit or 1e3):,.1f} {name}"


def format_seconds(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    for unit, size, limit in (("min", 60, 100), ("h", 3600, 48)):
        if seconds < size * limit:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds / 86400:.1f} days"
