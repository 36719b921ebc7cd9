"""Requests to save and exit: signals, a stop file, or a launcher that has died."""

import logging
import os
import select
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from flexbert.errors import ExitCode
from flexbert.system.progress import activity
from flexbert.watch import slurm

log = logging.getLogger(__name__)

STOP_FILE_NAME = "STOP"
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class StopRequests:
    """Collects requests to stop. It handles `signals` from its creation until `restore_signal_handlers`."""

    def __init__(self, run_folder: Path | None, reads_files: bool, signals: tuple[int, ...] = SIGNALS) -> None:
        self.code: ExitCode | None = None
        self.since = 0.0
        self.interrupts = 0
        self._files = {}
        if reads_files:
            wanted = {ExitCode.PAUSED: run_folder and run_folder / STOP_FILE_NAME, ExitCode.STOPPED: slurm.stop_file()}
            self._files = {code: path for code, path in wanted.items() if path}
        self._launcher = os.getppid() if "LOCAL_RANK" in os.environ else None
        self._signals, self._wakeup = os.pipe()
        os.set_blocking(self._wakeup, False)
        self._handlers: dict[int, Any] = {}
        self._handles_signals = True
        if threading.current_thread() is threading.main_thread():
            # Python runs handlers on the main thread, which may be stuck in C. The pipe gets each signal at once.
            self._old_wakeup = signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
            self._handlers = {number: signal.signal(number, lambda *_: None) for number in signals}
            signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)  # train.sbatch blocks them for the launcher

    def restore_signal_handlers(self) -> None:
        self._handles_signals = False
        if self._handlers:
            signal.set_wakeup_fd(self._old_wakeup)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        os.close(self._signals)
        os.close(self._wakeup)

    def wait(self, seconds: float) -> None:
        """Sleep until a signal comes or the time is up, and take note of any request."""
        if select.select([self._signals], [], [], seconds)[0]:
            for number in set(os.read(self._signals, 256)) & set(self._handlers):
                self.interrupts += number == signal.SIGINT
                reason = signal.Signals(number).name
                self._request(ExitCode.PAUSED if number == signal.SIGINT else ExitCode.STOPPED, reason)
        for code, path in self._files.items():
            with suppress(OSError):
                if path.exists():
                    self._request(code, str(path) if code == ExitCode.PAUSED else "a signal from Slurm")
        if self._launcher and os.getppid() != self._launcher:
            self._request(ExitCode.STOPPED, "the launcher is gone")

    def take_over(self, earlier: "StopRequests") -> None:
        """Inherit a request that came too late for the job's previous stage, or between the two."""
        if earlier._handles_signals:
            earlier.wait(0)
            os.close(earlier._signals)
            os.close(earlier._wakeup)
        if earlier.code:
            self.code, self.since = earlier.code, time.monotonic()

    def wake(self) -> None:
        """Make a `wait` in another thread return at once."""
        os.write(self._wakeup, b"\0")

    def close(self) -> None:
        """Remove a stop file that has been obeyed, so that it does not stop the next job too."""
        if self.code and ExitCode.PAUSED in self._files:
            with suppress(OSError):
                self._files[ExitCode.PAUSED].unlink()

    def _request(self, code: ExitCode, reason: str) -> None:
        """Record and log the first request to stop, with the exit code to use. Later requests are ignored."""
        if self.code is None:
            self.code, self.since = code, time.monotonic()
            activity.asked_to_stop = True
            log.info(f"Asked to stop ({reason}). The steps in progress will be finished and saved.")
