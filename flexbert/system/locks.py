"""A lock between threads, processes and nodes, which asks nothing of a filesystem but an atomic rename.

The kernel's locks cannot be trusted on a cluster: Lustre may have none (`noflock`) or keep them to each node
(`localflock`), and NFSv3 keeps a dead node's until it reboots. So a lock is a folder that holds one file, its
holder's. Renaming a folder succeeds only onto an empty one or none, which picks one winner. The file has a name of
its own, so removing a dead holder's can never remove its successor's.
"""

import errno
import json
import logging
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from flexbert.system.files import partial_files, suppress_missing
from flexbert.system.progress import activity

log = logging.getLogger(__name__)

RENEWAL_SECONDS = 1.0  # between a holder's touches of its file
LEASE_SECONDS = 60.0  # a holder on another node that is silent for this long is taken for dead
_WATCH_RENEWALS = 5  # even an expired lease is watched for this many renewals, since clocks differ between nodes


@dataclass(frozen=True)
class Holder:
    """The process that has a lock."""

    host: str
    container: str  # a process id means nothing outside its namespace
    pid: int
    since: float
    job: str | None
    attempt: int

    @classmethod
    def this_process(cls) -> "Holder":
        """Return the record of the calling process: its host, pid, Slurm job and the present time."""
        container = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
        job, attempt = os.environ.get("SLURM_JOB_ID"), int(os.environ.get("SLURM_RESTART_COUNT", 0))
        return cls(socket.gethostname(), container, os.getpid(), time.time(), job, attempt)

    def is_alive(self) -> bool | None:
        """Return whether the process still runs, or None if this machine cannot tell."""
        me = self.this_process()
        if (self.host, self.container) != (me.host, me.container):
            was_requeued = self.job is not None and self.job == me.job and self.attempt < me.attempt
            return False if was_requeued else None
        try:
            process = psutil.Process(self.pid)
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < self.since + 2
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return None

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}" + (f", Slurm job {self.job}" if self.job else "")


class Held(Exception):
    """A living process has the lock. The message names it."""


class Lock:
    """One claim on the lock called `path`. While it is held, a thread renews its lease."""

    def __init__(self, path: Path) -> None:
        self.folder = path.with_name(f"{path.name}.held")
        self._file = self.folder / uuid.uuid4().hex
        self._released = threading.Event()

    @property
    def is_held(self) -> bool:
        """Whether this claim has the lock. It loses it if another node takes it for dead, as in a long suspension."""
        with suppress_missing():
            self._file.stat()
            return True
        return False

    def acquire(self, patience: float = float("inf")) -> None:
        """Wait for the lock. Raise `Held` if its holder is known to be alive after `patience` seconds."""
        started = renewal_seen_at = time.monotonic()
        last_renewal, announced, written = None, False, 0
        while not self._try_to_take():
            now = time.monotonic()
            if seen := self._read_holder():
                file, holder, renewed = seen
                alive = holder.is_alive() if holder else None
                if (file, renewed) != last_renewal:
                    alive = True if alive is None and last_renewal else alive
                    last_renewal, renewal_seen_at = (file, renewed), now
                silence = now - renewal_seen_at
                expired = max(silence, time.time() - renewed) > LEASE_SECONDS
                if alive is False or (alive is None and expired and silence > _WATCH_RENEWALS * RENEWAL_SECONDS):
                    with suppress_missing():
                        file.unlink()
                    continue
                if alive and now - started >= patience:
                    raise Held(str(holder))
                if not announced and now - started > 2:
                    announced = True
                    log.info(f"Waiting for {holder or 'the process'}, which holds {self.folder}")
            if announced:
                with suppress(OSError):  # the holder's progress is ours too
                    before, written = written, sum(each.stat().st_size for each in partial_files(self.folder.parent))
                    activity.ticks += written != before
            time.sleep(min(0.002 + (now - started) / 4, RENEWAL_SECONDS / 4))
        self._released = threading.Event()
        threading.Thread(target=self._renew, args=[self._released], name="lease", daemon=True).start()

    def release(self) -> None:
        """Stop renewing the lease, and free the lock. It does nothing to a lock that another process has taken over."""
        self._released.set()
        with suppress_missing():
            self._file.unlink()
        with suppress(OSError):  # the next holder may be in already
            self.folder.rmdir()

    def _try_to_take(self) -> bool:
        """Try once to take the lock, by renaming a new folder to its name. Return whether that succeeded."""
        with suppress_missing():
            if self._holders():  # looking is cheaper than trying
                return False
        claim = self.folder.with_name(f".{self._file.name}.claim")
        claim.mkdir()
        try:
            (claim / self._file.name).write_text(json.dumps(asdict(Holder.this_process())))
            with suppress(PermissionError):  # so that whoever shares the parent can clear a dead holder away
                shutil.copymode(claim.parent, claim)
            claim.rename(self.folder)
        except OSError as error:
            shutil.rmtree(claim, ignore_errors=True)
            # NFS may repeat a rename that has succeeded, and report the failure of the second.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ESTALE):
                raise
            return self.is_held
        return True

    def _holders(self) -> list[Path]:
        return list(self.folder.iterdir())

    def _read_holder(self) -> tuple[Path, Holder | None, float] | None:
        """Return the holder's file, its content and the time of its last renewal; or None if the lock is free."""
        content = None
        with suppress_missing(), suppress(IndexError):
            file = self._holders()[0]
            with file.open("rb") as opened:  # opening makes NFS ask its server
                renewed, content = os.fstat(opened.fileno()).st_mtime, opened.read()
        if content is None:
            return None
        try:
            return file, Holder(**json.loads(content)), renewed
        except (ValueError, TypeError):  # a power cut may leave the file empty
            return file, None, renewed

    def _renew(self, released: threading.Event) -> None:
        """Touch the holder's file every second until `released` is set, to show other nodes that it is alive."""
        while not released.wait(RENEWAL_SECONDS):
            with suppress(OSError):
                os.utime(self._file)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the lock called `path`, and hold it."""
    lock = Lock(path)
    lock.acquire()
    try:
        yield
    finally:
        lock.release()
