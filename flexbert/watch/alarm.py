"""Ending a job that has stalled or lost a rank, with one report for all its ranks."""

import os
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from flexbert.errors import ExitCode
from flexbert.system.progress import activity
from flexbert.watch import slurm
from flexbert.watch.board import Board, Heartbeat
from flexbert.watch.diagnosis import Diagnosis
from flexbert.watch.stacks import StackReader

ANSWER_SECONDS = 5.0  # how long ranks get to add their stacks to a report


class Alarm:
    """One rank's place on the board. Any rank may sound the alarm; each answers with its stacks, and exits."""

    def __init__(self, run_folder: Path | None) -> None:
        self.run_folder = run_folder
        rank = int(os.environ.get("RANK", 0))
        self.world_size = int(os.environ.get("WORLD_SIZE", 1))
        first = rank - int(os.environ.get("LOCAL_RANK", 0))
        self._local_ranks = range(first, first + int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self.board = Board.for_this_launch(run_folder, self.world_size)
        self.beat = Heartbeat(rank, socket.gethostname(), os.getpid(), psutil.Process().create_time())
        self._stacks = StackReader()
        self._old = self.board.notice("alarm")  # a launch with a fixed port gets the same board again
        self._ending = threading.Lock()

    def publish(self) -> None:
        for name in ("step", "stage", "doing", "marks", "writing", "slow_ranks"):
            setattr(self.beat, name, getattr(activity, name))
        self.board.publish(self.beat)

    def neighbours(self) -> list[Heartbeat]:
        """The ranks of this node. Only the report's writer reads all, or 1,000 ranks would read a million files."""
        return [beat for beat in self._heartbeats(self._local_ranks) if beat]

    def sounding(self) -> str | None:
        alarm = self.board.notice("alarm")
        return alarm if alarm != self._old else None

    def end_the_job(self, headline: str = "", code: int = ExitCode.CRASHED) -> NoReturn:
        if not self._ending.acquire(blocking=False):
            threading.Event().wait()  # the other thread is already ending the process
        try:
            code = self._report_with_the_others(headline, code)
        except Exception:  # a job that outlived its watchdog would hold its GPUs for nothing
            print(f"error: {headline} Its report failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        finally:
            self.exit(code)

    def exit(self, code: int) -> NoReturn:
        """Without Python's clean-up, which would wait for whatever is stuck."""
        self.beat.exit_code = code
        self.publish()
        slurm.record_exit(code)
        _kill(_descendants(psutil.Process()))
        os._exit(code)

    def _report_with_the_others(self, headline: str, code: int) -> int:
        """Returns the exit code that the ranks agree on."""
        mine = f"{uuid.uuid4().hex[:8]} {int(code)} {headline}"
        if not self.sounding():
            self.board.post("alarm", mine)
            time.sleep(0.2)  # if several ranks sounded it just now, the last stands
        name, code_text, headline = (self.sounding() or mine).split(" ", 2)
        self.beat.answers = name
        self.beat.stacks = self._stacks.read() | self.beat.stacks
        self.publish()

        verdict = None
        if not self.board.claim(f"writer-{name}"):
            verdict = _wait_for(lambda: self.board.notice(f"verdict-{name}"), 3 * ANSWER_SECONDS)
        code_text, summary = str(verdict or self._write_report(name, headline, int(code_text))).split(" ", 1)
        with suppress(OSError):
            print(f"error: {summary}", file=sys.stderr, flush=True)

        self.beat.error = self.beat.error or headline
        for beat in self.neighbours():  # a frozen rank will not exit by itself
            if beat.answers != name and beat.exit_code is None and (process := beat.local_process()):
                _kill([*_descendants(process), process])
        return int(code_text)

    def _write_report(self, name: str, headline: str, code: int) -> str:
        """Returns the exit code and the summary."""
        everyone = range(self.world_size)

        def is_settled(beat: Heartbeat | None) -> bool:
            return beat is not None and (beat.answers == name or beat.exit_code is not None or beat.died_here)

        _wait_for(lambda: all(map(is_settled, self._heartbeats(everyone))), ANSWER_SECONDS)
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
        """Those last written before this process began are from an earlier launch."""
        beats = (self.beat if rank == self.beat.rank else self.board.heartbeat(rank) for rank in ranks)
        return [beat if beat and beat.time >= self.beat.started else None for beat in beats]


def _wait_for(condition: Callable[[], object], seconds: float) -> object:
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return result


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):  # every rank of the node kills a frozen one, and only one is first
        return process.children(recursive=True)
    return []


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
