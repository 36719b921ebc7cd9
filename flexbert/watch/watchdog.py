"""A thread in each rank that notices when the job has stopped making progress."""

import faulthandler
import logging
import signal
import sys
import threading
import time
import traceback
import uuid
from types import TracebackType
from typing import NoReturn

from flexbert.config.run import RunConfig
from flexbert.errors import ExitCode, FlexBertError, explain, summarize
from flexbert.redact import redact
from flexbert.system.progress import activity, format_seconds
from flexbert.watch.alarm import ANSWER_SECONDS, Alarm
from flexbert.watch.diagnosis import is_lost_contact
from flexbert.watch.stacks import MAIN, describe
from flexbert.watch.stop import SIGNALS, StopRequests

log = logging.getLogger(__name__)

_BEAT_SECONDS = 5.0
_LOOK_SECONDS = 0.5
_START_UP_GRACE_SECONDS = 3.0  # a rank stopped for another's mistake is usually about to find it too


class Watchdog:
    """Use it as a context around the whole run. It also turns a crash into a report.

    In a process that it does not own, such as a notebook's, it warns of a stall, and Ctrl-C stays the caller's.
    """

    def __init__(self, config: RunConfig, owns_process: bool = True) -> None:
        self.config = config
        self.owns_process = owns_process
        self.alarm = Alarm(config.run_folder)
        self.beat, self.board = self.alarm.beat, self.alarm.board
        signals = tuple(number for number in SIGNALS if owns_process or number != signal.SIGINT)
        self.stop = StopRequests(config.run_folder, reads_files=self.beat.rank == 0, signals=signals)
        self._write, self._write_idle = (activity.writing, 0), 0.0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        activity.reset()
        self.alarm.publish()
        self._looked_at = self._beat_at = time.monotonic()
        self._ticks = self._ticks_at_beat = activity.ticks
        self._pulse = self.board.notice("pulse")
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        raised = error
        if self.owns_process and isinstance(error, Exception):
            error = self._explain(error) or self._crashed(error)
        self._done.set()
        self.stop.wake()
        self._thread.join()
        self.stop.close()
        if self.owns_process:
            faulthandler.cancel_dump_traceback_later()
        else:
            self.stop.restore_signal_handlers()
        self.beat.exit_code = getattr(error, "exit_code", ExitCode.CRASHED if error else ExitCode.FINISHED)
        self.beat.error = redact(str(error)) if error else None
        self.alarm.publish()
        if error and error is not raised:
            raise error from None

    def _explain(self, error: Exception) -> FlexBertError | None:
        """Return the message for an error that needs no crash report."""
        explained = explain(error)
        if isinstance(error, FlexBertError) or explained is None:
            return explained
        # Which path the user got wrong is checked where it is used. Elsewhere, a missing file may be gone for a moment.
        is_crash = explained.exit_code == ExitCode.USER_ERROR or is_lost_contact(summarize(error))
        return None if is_crash else explained

    def own_the_run(self) -> None:
        """This job holds the folder's lock and will train, so its heartbeat is the one that `flexbert status` shows."""
        self.beat.owns_run = True
        if self.beat.rank == 0:
            self.board.remove_older_boards()

    def _watch(self) -> None:
        while True:
            self.stop.wait(_LOOK_SECONDS)
            if self._done.is_set():
                return
            key, limit = self.config.stall_limit(activity.stage)
            if not self.owns_process:
                self._warn_of_a_stall(key, limit)
                continue
            # If the GIL is never released, this thread cannot act. This timer runs in C, and can.
            faulthandler.dump_traceback_later(limit + 30 if limit else 1e8, exit=True, file=sys.__stderr__ or 2)
            self._keep_time(limit)
            if self.alarm.sounding():
                self.alarm.end_the_job()
            if hung := self._hung_write():
                self.beat.error = "its filesystem or store has stopped taking the checkpoint. Earlier ones are intact."
                self.alarm.end_the_job(hung, ExitCode.STALLED)
            if limit and self.beat.idle > limit:
                headline = f"The job has stalled: no progress for {format_seconds(limit)} ({key})."
                self.alarm.end_the_job(headline, ExitCode.STALLED)
            if self.stop.code:
                self._stop_if_no_step_will(self.stop.code)

    def _warn_of_a_stall(self, key: str, limit: float) -> None:
        idle = self.beat.idle
        self._keep_time(limit)
        if hung := self._hung_write():
            log.warning(hung)
        if limit and self.beat.idle // limit > idle // limit:
            log.warning(f"No progress for {format_seconds(self.beat.idle)} ({key}). The run is at: {activity.doing}.")

    def _hung_write(self) -> str | None:
        """Steps go on while a checkpoint is written, so its progress has a limit of its own."""
        key, limit = self.config.stall_limit("save")
        if not (limit and self._write_idle > limit):
            return None
        self._write_idle = 0
        return f"The job has stalled: saving {self._write[0]} made no progress for {format_seconds(limit)} ({key})."

    def _keep_time(self, limit: float) -> None:
        """Progress on any rank counts, since the others may be waiting for it. A slow step or save sends a pulse."""
        now, ticks = time.monotonic(), activity.ticks
        pulse = self._pulse if ticks != self._ticks else self.board.notice("pulse")
        awake = min(now - self._looked_at, 4 * _LOOK_SECONDS)  # a suspended job has not stalled
        self.beat.idle = 0 if (ticks, pulse) != (self._ticks, self._pulse) else self.beat.idle + awake
        write = activity.writing, activity.write_ticks
        self._write, self._write_idle = write, self._write_idle + awake if write[0] and write == self._write else 0
        self.beat.limit, self._ticks, self._pulse, self._looked_at = limit, ticks, pulse, now

        has_news = (activity.stage, activity.slow_ranks) != (self.beat.stage, self.beat.slow_ranks)
        if now - self._beat_at >= min(_BEAT_SECONDS, limit / 4 or _BEAT_SECONDS) or has_news:
            if ticks != self._ticks_at_beat and activity.step == self.beat.step:
                self._pulse = uuid.uuid4().hex
                self.board.post("pulse", self._pulse)
            self.alarm.publish()
            self._beat_at, self._ticks_at_beat = now, ticks

    def _stop_if_no_step_will(self, code: ExitCode) -> None:
        starting = activity.stage == "start-up" and time.monotonic() - self.stop.since > _START_UP_GRACE_SECONDS
        if starting or self.stop.interrupts > 1:
            failed = next((beat for beat in self.alarm.neighbours() if beat.error and beat.exit_code), None)
            log.info(f"Rank {failed.rank} has ended: {failed.error}" if failed else "Exiting without a save.")
            self.stop.close()
            self.alarm.exit((failed and failed.exit_code) or code)
        # A launcher that has lost a rank asks the others to stop, and kills them 30 s later.
        if self.beat.idle > ANSWER_SECONDS and any(beat.died_here for beat in self.alarm.neighbours()):
            self.alarm.end_the_job("The job has lost a rank.")

    def _crashed(self, error: Exception) -> NoReturn:
        self.beat.error = redact(f"{type(error).__name__}: {str(error).strip()}")
        self.beat.stacks[MAIN] = describe(traceback.extract_tb(error.__traceback__))
        if is_lost_contact(self.beat.error):
            self.alarm.end_the_job(f"Rank {self.beat.rank} lost contact with the others: {self.beat.error[:200]}")
        print(redact("".join(traceback.format_exception(error))), file=sys.stderr, flush=True)
        self.alarm.end_the_job(f"Rank {self.beat.rank} has crashed.")
