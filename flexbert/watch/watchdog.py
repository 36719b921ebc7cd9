"""A thread in each rank that notices a stall or a lost rank, and ends the job with one report for all its ranks."""

import faulthandler
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import NoReturn

import psutil

from flexbert.config.run import RunConfig
from flexbert.errors import ExitCode, FlexBertError, explain, summarize
from flexbert.redact import redact
from flexbert.system.progress import LogFile, activity, format_seconds
from flexbert.watch import slurm
from flexbert.watch.diagnosis import MAIN_THREAD, Diagnosis, StackReader, format_stack, is_lost_contact
from flexbert.watch.status import Board, Heartbeat
from flexbert.watch.stop import SIGNALS, StopRequests

log = logging.getLogger(__name__)

LOG_NAME = "flexbert.log"
ANSWER_SECONDS = 5.0  # how long ranks get to add their stacks to a report
_BEAT_SECONDS = 5.0
_POLL_SECONDS = 0.5
_START_UP_GRACE_SECONDS = 3.0  # a rank stopped for another's mistake is usually about to find it too


class Watchdog:
    """A context around the whole run, which ends the job with a report if it stalls or crashes.

    Args:
        config: The run, whose `*_timeout` keys give the limits.
        owns_process: If False, as in a notebook, a stall is only logged, and Ctrl-C is left to the caller.
        earlier: The watchdog of the job's previous stage, which has ended.
    """

    def __init__(self, config: RunConfig, owns_process: bool = True, earlier: "Watchdog | None" = None) -> None:
        self.config = config
        self.owns_process = owns_process
        self.alarm = Alarm(config.run_folder)
        self.beat, self.board = self.alarm.beat, self.alarm.board
        signals = tuple(number for number in SIGNALS if owns_process or number != signal.SIGINT)
        self.stop = StopRequests(config.run_folder, reads_files=self.beat.rank == 0, signals=signals)
        if earlier:
            self.stop.take_over(earlier.stop)
        self._write, self._write_idle = (activity.writing, 0), 0.0
        self._log_file = LogFile()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        activity.reset()
        logging.getLogger("flexbert").addHandler(self._log_file)
        self.alarm.publish()
        self._polled_at = self._beat_at = time.monotonic()
        self._ticks = self._ticks_at_beat = activity.ticks
        self._pulse = self.board.read_message("pulse")
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        """Stop the thread and publish the exit code. In a batch job, a crash ends all ranks with a report."""
        raised = error
        if self.owns_process and isinstance(error, Exception):
            error = self._explain(error) or self._end_job_after_crash(error)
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
        logging.getLogger("flexbert").removeHandler(self._log_file)
        if error:
            self._log_file.write(f"{getattr(error, 'label', type(error).__name__)}: {self.beat.error}")
        if error and error is not raised:
            raise error from None

    def _explain(self, error: Exception) -> FlexBertError | None:
        """Return `error` as a `FlexBertError` to show the user, or None if it needs a crash report."""
        explained = explain(error)
        if isinstance(error, FlexBertError) or explained is None:
            return explained
        # Which path the user got wrong is checked where it is used. Elsewhere, a missing file may be gone for a moment.
        is_crash = explained.exit_code == ExitCode.USER_ERROR or is_lost_contact(summarize(error))
        return None if is_crash else explained

    def own_the_run(self) -> None:
        """Mark this job as the one that trains in the run's folder, so `status` shows it and its log goes there."""
        self.beat.owns_run = True
        if self.beat.rank == 0:
            self.board.remove_older_boards()
            if self.config.run_folder:
                self._log_file.open(self.config.run_folder / LOG_NAME)

    def _watch(self) -> None:
        """Poll for stalls, other ranks' alarms and stop requests until the run ends. This is the thread's loop."""
        while True:
            self.stop.wait(_POLL_SECONDS)
            if self._done.is_set():
                return
            key, limit = self.config.stall_limit(activity.stage)
            if not self.owns_process:
                self._warn_of_a_stall(key, limit)
                continue
            # If the GIL is never released, this thread cannot act. This timer runs in C, and can.
            faulthandler.dump_traceback_later(limit + 30 if limit else 1e8, exit=True, file=sys.__stderr__ or 2)
            self._update_idle_time(limit)
            if self.alarm.raised():
                self.alarm.end_the_job()
            if hung := self._hung_write():
                self.beat.error = "its filesystem or store has stopped taking the checkpoint. Earlier ones are intact."
                self.alarm.end_the_job(hung, ExitCode.STALLED)
            if limit and self.beat.idle > limit:
                headline = f"The job has stalled: no progress for {format_seconds(limit)} ({key})."
                self.alarm.end_the_job(headline, ExitCode.STALLED)
            if self.stop.code:
                self._exit_if_no_save_is_coming(self.stop.code)

    def _warn_of_a_stall(self, key: str, limit: float) -> None:
        """Log a warning for every `limit` seconds without progress, naming the timeout's config `key`."""
        idle = self.beat.idle
        self._update_idle_time(limit)
        if hung := self._hung_write():
            log.warning(hung)
        if limit and self.beat.idle // limit > idle // limit:
            log.warning(f"No progress for {format_seconds(self.beat.idle)} ({key}). The run is at: {activity.doing}.")

    def _hung_write(self) -> str | None:
        """Return a message if the checkpoint that is being written in the background has passed `save_timeout`."""
        key, limit = self.config.stall_limit("save")
        if not (limit and self._write_idle > limit):
            return None
        self._write_idle = 0
        return f"The job has stalled: saving {self._write[0]} made no progress for {format_seconds(limit)} ({key})."

    def _update_idle_time(self, limit: float) -> None:
        """Count the seconds without progress, and publish a heartbeat when one is due.

        Progress on any rank counts, since the others may be waiting for it. So a rank that advances within one long
        step or save posts a new "pulse" message, which resets the others' counts.
        """
        now, ticks = time.monotonic(), activity.ticks
        pulse = self._pulse if ticks != self._ticks else self.board.read_message("pulse")
        awake = min(now - self._polled_at, 4 * _POLL_SECONDS)  # a suspended job has not stalled
        self.beat.idle = 0 if (ticks, pulse) != (self._ticks, self._pulse) else self.beat.idle + awake
        write = activity.writing, activity.write_ticks
        self._write, self._write_idle = write, self._write_idle + awake if write[0] and write == self._write else 0
        self.beat.limit, self._ticks, self._pulse, self._polled_at = limit, ticks, pulse, now

        has_changed = (activity.stage, activity.slow_ranks) != (self.beat.stage, self.beat.slow_ranks)
        if now - self._beat_at >= min(_BEAT_SECONDS, limit / 4 or _BEAT_SECONDS) or has_changed:
            if ticks != self._ticks_at_beat and activity.step == self.beat.step:
                self._pulse = uuid.uuid4().hex
                self.board.post("pulse", self._pulse)
            self.alarm.publish()
            self._beat_at, self._ticks_at_beat = now, ticks

    def _exit_if_no_save_is_coming(self, code: ExitCode) -> None:
        """After a stop request, exit without saving if in start-up, after a second Ctrl-C, or if a rank has died."""
        starting = activity.stage == "start-up" and time.monotonic() - self.stop.since > _START_UP_GRACE_SECONDS
        if starting or self.stop.interrupts > 1:
            failed = next((beat for beat in self.alarm.neighbours() if beat.error and beat.exit_code), None)
            log.info(f"Rank {failed.rank} has ended: {failed.error}" if failed else "Exiting without a save.")
            self.stop.close()
            self.alarm.exit((failed and failed.exit_code) or code)
        # A launcher that has lost a rank asks the others to stop, and kills them 30 s later.
        if self.beat.idle > ANSWER_SECONDS and any(beat.died_here for beat in self.alarm.neighbours()):
            self.alarm.end_the_job("The job has lost a rank.")

    def _end_job_after_crash(self, error: Exception) -> NoReturn:
        """Record this rank's exception in its heartbeat, and end the job on all ranks with a report."""
        self.beat.error = redact(f"{type(error).__name__}: {str(error).strip()}")
        self.beat.stacks[MAIN_THREAD] = format_stack(traceback.extract_tb(error.__traceback__))
        if is_lost_contact(self.beat.error):
            self.alarm.end_the_job(f"Rank {self.beat.rank} lost contact with the others: {self.beat.error[:200]}")
        print(redact("".join(traceback.format_exception(error))), file=sys.stderr, flush=True)
        self.alarm.end_the_job(f"Rank {self.beat.rank} has crashed.")


class Alarm:
    """Ends all ranks without a collective. Any rank may raise the alarm; each then publishes its stacks and exits."""

    def __init__(self, run_folder: Path | None) -> None:
        self.run_folder = run_folder
        rank = int(os.environ.get("RANK", 0))
        self.world_size = int(os.environ.get("WORLD_SIZE", 1))
        first = rank - int(os.environ.get("LOCAL_RANK", 0))
        self._local_ranks = range(first, first + int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self.board = Board.for_this_launch(run_folder, self.world_size)
        self.beat = Heartbeat(rank, socket.gethostname(), os.getpid(), psutil.Process().create_time())
        self._stacks = StackReader()
        self._old_alarm = self.board.read_message("alarm")  # a launch with a fixed port gets the same board again
        self._ending = threading.Lock()

    def publish(self) -> None:
        """Write this rank's heartbeat, with its current step and activity."""
        for name in ("step", "stage", "doing", "marks", "writing", "slow_ranks"):
            setattr(self.beat, name, getattr(activity, name))
        self.board.publish(self.beat)

    def neighbours(self) -> list[Heartbeat]:
        """Return the heartbeats of this node's ranks. If each of 1,000 ranks read all, it would be a million reads."""
        return [beat for beat in self._heartbeats(self._local_ranks) if beat]

    def raised(self) -> str | None:
        """Return the alarm's id, exit code and headline as one text, if any rank has raised it."""
        alarm = self.board.read_message("alarm")
        return alarm if alarm != self._old_alarm else None

    def end_the_job(self, headline: str = "", code: int = ExitCode.CRASHED) -> NoReturn:
        """Signal all ranks to end unless another has, add this rank's stacks to the report, and exit the process."""
        if not self._ending.acquire(blocking=False):
            threading.Event().wait()  # the other thread is already ending the process
        try:
            code = self._report_with_the_others(headline, code)
        except Exception:  # a job that outlived its watchdog would hold its GPUs for nothing
            print(f"error: {headline} Its report failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        finally:
            self.exit(code)

    def exit(self, code: int) -> NoReturn:
        """Kill this rank's workers and exit, skipping Python's clean-up, which would wait for whatever is stuck."""
        self.beat.exit_code = code
        self.publish()
        slurm.record_exit(code)
        _kill(_descendants(psutil.Process()))
        os._exit(code)

    def _report_with_the_others(self, headline: str, code: int) -> int:
        """Publish this rank's stacks, print the report that one rank writes, and return the shared exit code."""
        mine = f"{uuid.uuid4().hex[:8]} {int(code)} {headline}"
        if not self.raised():
            self.board.post("alarm", mine)
            time.sleep(0.2)  # if several ranks raised it just now, the last stands
        name, code_text, headline = (self.raised() or mine).split(" ", 2)
        self.beat.answers = name
        self.beat.stacks = self._stacks.read() | self.beat.stacks
        self.publish()

        verdict = None
        if not self.board.claim(f"writer-{name}"):
            verdict = _wait_for(lambda: self.board.read_message(f"verdict-{name}"), 3 * ANSWER_SECONDS)
        code_text, summary = str(verdict or self._write_report(name, headline, int(code_text))).split(" ", 1)
        with suppress(OSError):
            print(f"error: {summary}", file=sys.stderr, flush=True)

        self.beat.error = self.beat.error or headline
        for beat in self.neighbours():  # a frozen rank will not exit by itself
            if beat.answers != name and beat.exit_code is None and (process := beat.local_process()):
                _kill([*_descendants(process), process])
        return int(code_text)

    def _write_report(self, name: str, headline: str, code: int) -> str:
        """Write the stall report for the alarm id `name`. Post and return "EXIT_CODE SUMMARY" for all ranks."""
        everyone = range(self.world_size)

        def has_answered_or_gone(beat: Heartbeat | None) -> bool:
            return beat is not None and (beat.answers == name or beat.exit_code is not None or beat.died_here)

        _wait_for(lambda: all(map(has_answered_or_gone, self._heartbeats(everyone))), ANSWER_SECONDS)
        diagnosis = Diagnosis(headline, name, self._heartbeats(everyone))
        summary = diagnosis.summary()
        if len(culprits := diagnosis.culprits()) < self.world_size:
            slurm.blame(culprits)
        path = (self.run_folder or Path()) / f"stall-report-{time.strftime('%Y%m%d-%H%M%S')}.txt"
        try:
            path.write_text(f"{summary}\n\n{'=' * 79}\n{diagnosis.details()}\n")
            summary += f"\n\nEvery rank's stacks are in {path}"
        except OSError as error:
            summary += f"\n\nCannot write {path}: {error.strerror}"
        verdict = f"{diagnosis.exit_code(code)} {summary}"
        self.board.post(f"verdict-{name}", verdict)
        return verdict

    def _heartbeats(self, ranks: Iterable[int]) -> list[Heartbeat | None]:
        """Return these ranks' heartbeats, with None for one that is missing or is left from an earlier launch."""
        beats = (self.beat if rank == self.beat.rank else self.board.heartbeat(rank) for rank in ranks)
        return [beat if beat and beat.time >= self.beat.started else None for beat in beats]


def _wait_for(condition: Callable[[], object], seconds: float) -> object:
    """Poll `condition` until it is truthy or `seconds` have passed, and return its last result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return result


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    """Return all processes below `process`, or `[]` if it has gone."""
    with suppress(psutil.Error):  # every rank of the node kills a frozen one, and only one is first
        return process.children(recursive=True)
    return []


def _kill(processes: list[psutil.Process]) -> None:
    """Send SIGKILL to each process, ignoring those that have gone."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
