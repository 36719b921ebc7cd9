"""Saying what the process is doing, so that it never waits in silence."""

import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from flexbert.errors import UserError
from flexbert.redact import redact

log = logging.getLogger(__name__)

QUIET_SECONDS = 2.0  # a phase that ends sooner is not logged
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
    marks: int = 0  # grows at places that every rank passes, so the rank with the fewest is the one behind
    writing: str | None = None  # the checkpoint that another thread is writing
    write_ticks: int = 0  # grows with that write's progress alone
    asked_to_stop: bool = False
    slow_ranks: list[str] = field(default_factory=list)

    def note_write(self) -> None:
        """Record that the checkpoint that is being written has advanced."""
        self.write_ticks += 1
        self.ticks += 1

    def mark(self, doing: str) -> None:
        """Record that this rank is now `doing` something that all ranks do, so the watchdog can find the one behind."""
        self.doing = doing
        self.marks += 1
        self.ticks += 1

    def reset(self) -> None:
        """Restore every field to its default."""
        vars(self).update(vars(Activity()))


activity = Activity()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Return the log line with its time, any rank above 0 and any warning level, and with secrets redacted."""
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


class LogFile(logging.Handler):
    """Copies the log to a file. Lines wait in memory until `open`, so a job that is refused writes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(_Formatter())
        self._path: Path | None = None
        self._waiting: deque[str] = deque(maxlen=1000)

    def open(self, path: Path) -> None:
        """Set the log's file. The buffered lines are written with the next line."""
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        self.write(self.format(record))

    def write(self, line: str) -> None:
        """Append a line to the file, or buffer it (the last 1,000) until the file is set and can be written."""
        self._waiting.append(line)
        if self._path:
            with suppress(OSError), self._path.open("a", encoding="utf-8", errors="replace") as file:
                while self._waiting:
                    print(self._waiting.popleft(), file=file)


def log_to_stderr() -> None:
    """Send flexbert's log to standard error. With `FLEXBERT_LOG_LEVEL=debug`, it names every phase, however quick."""
    handler = _StderrHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("flexbert")
    logger.handlers = [handler]
    logger.propagate = False
    level = os.environ.get("FLEXBERT_LOG_LEVEL") or "info"
    if level.lower() not in ("debug", "info", "warning"):
        raise UserError(f"FLEXBERT_LOG_LEVEL is {level!r}. Set it to debug, info or warning.")
    logger.setLevel(level.upper())


@contextmanager
def only_warnings_and_progress() -> Iterator[None]:
    """Log nothing from the block but its warnings, and the phases that take long enough to be named."""
    package = logging.getLogger("flexbert")
    levels = package.level, log.level
    log.setLevel(log.getEffectiveLevel())
    package.setLevel(max(package.getEffectiveLevel(), logging.WARNING))
    try:
        yield
    finally:
        package.setLevel(levels[0])
        log.setLevel(levels[1])


@dataclass
class Phase:
    """A piece of work in progress, of which `done` out of `total` units are finished."""

    name: str
    total: int | None = None
    unit: str = ""
    done: int = 0
    detail: str = ""  # shown after the count, such as the speed

    def advance(self, amount: int = 1) -> None:
        """Count finished units, which also tells the watchdog that there is progress."""
        self.done += amount
        activity.ticks += 1

    def __str__(self) -> str:
        if not self.unit:
            return self.name
        total = f" of {self.total:,}" if self.total else ""
        return f"{self.name}: {self.done:,}{total} {self.unit}" + (f", {self.detail}" if self.detail else "")


@contextmanager
def phase(name: str, total: int | None = None, unit: str = "", stage: str | None = None) -> Iterator[Phase]:
    """Tell the watchdog what the block does. If it lasts, also log that, its progress at intervals, and its end.

    Args:
        name: The work, as in "Building the model".
        total: How many units of work there are, if known.
        unit: What `Phase.advance` counts, as in "rows".
        stage: The watchdog's stage for the block, which picks its time limit; see `Activity.stage`.
    """
    current = Phase(name, total, unit)
    started = time.monotonic()
    ended, announced = threading.Event(), threading.Event()

    def announce() -> None:
        announced.set()
        log.info(f"{name} ...")

    def remind() -> None:
        """Log the work's name once it has taken 2 s, and then its progress at growing intervals, until it ends."""
        if not announced.is_set() and not ended.wait(QUIET_SECONDS):
            announce()
        pause = REMINDER_SECONDS
        while not ended.wait(pause):
            log.info(f"{current} ({format_seconds(time.monotonic() - started)} so far)")
            pause = min(1.5 * pause, 60)

    if log.isEnabledFor(logging.DEBUG):
        announce()
    threading.Thread(target=remind, name="progress", daemon=True).start()
    outer = activity.stage, activity.doing
    activity.stage = stage or activity.stage
    activity.doing = redact(name[0].lower() + name[1:])
    activity.ticks += 1
    try:
        yield current
    finally:
        ended.set()
    activity.stage, activity.doing = outer  # not after an error: a report should say where that was
    activity.ticks += 1
    if announced.is_set():
        log.info(f"{name} took {format_seconds(time.monotonic() - started)}")


def format_count(count: float) -> str:
    """Return a number such as 5,120, 12.3M or 1.7T."""
    return f"{count:,.0f}" if count < 1e6 else _with_prefix(count, ["", "k", "M", "B", "T"])


def format_bytes(size: float) -> str:
    """Return a size such as 512 B, 1.5 MB or 240 GB."""
    return _with_prefix(size, [" B", " kB", " MB", " GB", " TB", " PB"])


def format_seconds(seconds: float) -> str:
    """Return a duration such as 40 ms, 2.5 s, 3 min 20 s, 7 h or 2 days 4 h."""
    if seconds < 0.9995:
        return f"{1000 * seconds:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:.2g} s"
    if seconds < 3599.5:
        return _in_two_units(seconds, "min", 60, "s")
    if seconds < 48 * 3600:
        return _in_two_units(seconds / 60, "h", 60, "min")
    return _in_two_units(seconds / 3600, "days", 24, "h")


def _in_two_units(amount: float, large_unit: str, ratio: int, small_unit: str) -> str:
    """Return an `amount` of the small unit, of which the large one holds `ratio`, as in "3 min 20 s"."""
    whole, rest = divmod(round(amount), ratio)
    return f"{whole:,} {large_unit} {rest} {small_unit}" if rest else f"{whole:,} {large_unit}"


def _with_prefix(value: float, suffixes: list[str]) -> str:
    """Return `value` with the suffix of its power of 1,000, and one decimal where that tells something."""
    power = sum(value >= 999.5 * 1000**each for each in range(len(suffixes) - 1))
    scaled = value / 1000**power
    return f"{scaled:,.{1 if power and scaled < 99.95 else 0}f}{suffixes[power]}"
