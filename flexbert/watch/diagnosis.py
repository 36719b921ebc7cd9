"""The stall report: reading a rank's stacks, and working out which rank holds up the others, where, and why."""

import faulthandler
import os
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from flexbert.system.progress import LOADING
from flexbert.watch.status import Heartbeat

MAIN_THREAD = "MainThread"
_OUR_THREADS = ("watchdog", "progress")
_LOST_CONTACT = re.compile(r"gloo|nccl|Dist\w*Error|Connection (closed|reset)|Broken pipe|waiting for clients", re.I)
_GROUPS_SHOWN, _FRAMES_SHOWN, _NAMES_SHOWN, _WIDTH = 6, 5, 5, 116


class StackReader:
    """Reads the stacks of this process's threads and loader workers.

    Create it before any worker is forked. Workers inherit its signal handler, which works even without the GIL.
    """

    def __init__(self) -> None:
        self._dumps = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (it lives as long as the process)
        faulthandler.register(signal.SIGUSR2, self._dumps, all_threads=False)

    def read(self) -> dict[str, str]:
        """Return each thread's and worker's stack as text, by its name."""
        frames = sys._current_frames()
        stacks = {
            thread.name: format_stack(traceback.extract_stack(frames[thread.ident]))
            for thread in threading.enumerate()
            if thread.ident in frames and thread.name not in _OUR_THREADS
        }
        me, deadline = psutil.Process(), time.monotonic() + 2
        for child in me.children():
            with suppress(psutil.Error):
                if child.cmdline() == me.cmdline():
                    stacks[f"loader worker {child.pid}"] = self._read_worker_stack(child, deadline)
        return stacks

    def _read_worker_stack(self, worker: psutil.Process, deadline: float) -> str:
        """Signal a loader worker to dump its stack, and return it. Wait at most 0.3 s, and not past `deadline`."""
        descriptor = self._dumps.fileno()
        start = os.fstat(descriptor).st_size
        status = worker.status()
        worker.send_signal(signal.SIGUSR2)
        seen = start
        deadline = min(deadline, time.monotonic() + 0.3)
        while time.monotonic() < deadline:
            time.sleep(0.01)
            if start < (size := os.fstat(descriptor).st_size) == seen:
                break
            seen = size
        lines = os.pread(descriptor, 1 << 16, start).decode(errors="replace").splitlines()[1:]
        return "\n".join(line.strip() for line in reversed(lines)) or f"no answer; the process is {status}"


def format_stack(stack: traceback.StackSummary) -> str:
    return "\n".join(f'File "{frame.filename}", line {frame.lineno} in {frame.name}' for frame in stack)


def is_lost_contact(error: str) -> bool:
    """Return whether an error's text points to the connection between ranks (NCCL, gloo), and not to this rank."""
    return bool(_LOST_CONTACT.search(error))


@dataclass
class Diagnosis:
    """What the ranks' heartbeats say about a job that is ending. `alarm` is the id that responsive ranks echo."""

    headline: str
    alarm: str
    beats: list[Heartbeat | None]  # by rank

    def culprits(self) -> list[int]:
        """Return the ranks that failed; if none did, those that do not answer; if all answer, those furthest behind."""
        answering = [beat for beat in self.beats if beat and beat.answers == self.alarm]
        furthest = max((beat.marks for beat in answering), default=0)
        last = min((beat.marks for beat in answering), default=0)
        return (
            [beat.rank for beat in self.beats if beat and beat.error and not is_lost_contact(beat.error)]
            or [rank for rank, beat in enumerate(self.beats) if not beat or beat.answers != self.alarm]
            or [beat.rank for beat in answering if beat.marks == last < furthest]
        )

    def exit_code(self, default: int) -> int:
        """Return the exit code of a rank that has already failed, which the others share; else `default`."""
        codes = (beat.exit_code for beat in self.beats if beat and beat.error and beat.exit_code)
        return next(codes, default)

    def summary(self) -> str:
        """Return the report's first part, which fits on one screen however many ranks there are."""
        culprits = self.culprits()
        first = self.beats[culprits[0] if culprits else 0]
        lines = [self.headline]
        if culprits and len(culprits) < len(self.beats):
            lines.append(f"The others are waiting for {_format_ranks(culprits)}.")
        lines += [f"Likely cause: {self._guess_cause(first, is_behind=bool(culprits) or len(self.beats) == 1)}", ""]

        blamed = set(culprits)
        groups = _group_ranks(
            ((rank not in blamed, self._describe_rank(beat)), rank) for rank, beat in enumerate(self.beats)
        )
        ordered = sorted(groups.items(), key=lambda group: (group[0][0], len(group[1])))
        for (_, place), ranks in ordered[:_GROUPS_SHOWN]:
            hosts = sorted({beat.host for rank in ranks if (beat := self.beats[rank])})
            lines.append(f"  {_format_ranks(ranks)}{f' on {_format_some(hosts, 2)}' if hosts else ''}: {place}")
        if len(ordered) > _GROUPS_SHOWN:
            lines.append(f"  and {sum(len(ranks) for _, ranks in ordered[_GROUPS_SHOWN:])} ranks elsewhere")

        for name, stack in list(_relevant_stacks(first).items())[:2]:
            assert first is not None
            lines += ["", f"Rank {first.rank}, {name}, innermost last:"]
            lines += [f"  {frame[-_WIDTH:]}" for frame in stack.splitlines()[-_FRAMES_SHOWN:]]
        return "\n".join(lines)

    def details(self) -> str:
        """Return a line for every rank, and every distinct stack with the ranks that share it."""
        lines = [
            f"rank {rank}{f' on {beat.host}, pid {beat.pid}' if beat else ''}: {self._describe_rank(beat)}"
            for rank, beat in enumerate(self.beats)
        ]
        stacks = _group_ranks(
            ((name.rstrip("0123456789 "), stack), beat.rank)
            for beat in filter(None, self.beats)
            for name, stack in beat.stacks.items()
        )
        for (name, stack), ranks in stacks.items():
            lines += ["", f"{name} of {_format_ranks(sorted(set(ranks)), shown=len(ranks))}:", stack]
        return "\n".join(lines)

    def _describe_rank(self, beat: Heartbeat | None) -> str:
        """Describe a rank for the report: its step and activity, and whether it has failed or does not answer."""
        if beat is None:
            return "never arrived"
        if beat.error and not is_lost_contact(beat.error):
            return f"failed in {beat.place}"
        return beat.place if beat.answers == self.alarm else f"does not answer; last seen in {beat.place}"

    def _guess_cause(self, beat: Heartbeat | None, is_behind: bool) -> str:
        """Return the stall's likely cause, from the suspected rank's heartbeat. `is_behind`: others wait for it."""
        if beat is None:
            return (
                "it never started, or it cannot see the run's folder. Check its node's log, and that every node "
                "was given the same world size, master address and port."
            )
        if beat.error and not is_lost_contact(beat.error):
            if "DataLoader worker" in beat.error:
                return f"a loader worker died, as one does when memory or /dev/shm runs out. {beat.error[:300]}"
            return beat.error[:600]
        if beat.answers != self.alarm:
            if beat.died_here:
                return "its process was killed, by a signal or for lack of memory. See dmesg on its host."
            if beat.is_stopped_here:
                return "its process was stopped by a signal (SIGSTOP), or by a debugger."
            return "its process is frozen or was killed, or its node is down."
        if not is_behind:
            return (
                "all ranks are at the same place, so suspect the network or a GPU. Run `flexbert doctor` under the "
                "launcher. On consumer GPUs, try NCCL_P2P_DISABLE=1."
            )
        if beat.doing == LOADING:
            if _is_in_pin_memory(beat):
                return "the thread that pins batches is stuck. Set train_loader.pin_memory: false."
            return "a read of the data does not return. Check the filesystem or the store that holds it."
        if beat.stage == "save":
            return "a write to the save_folder does not return. Check its filesystem."
        return "it is stuck where its stack shows. If that is only slow, raise the limit."


def _is_in_pin_memory(beat: Heartbeat) -> bool:
    return any(re.search(r" in pin_memory$", stack, re.M) for stack in beat.stacks.values())


def _relevant_stacks(beat: Heartbeat | None) -> dict[str, str]:
    """Return the main thread's stack, and those of threads and workers that are busy with a batch."""
    busy = re.compile(r" in (pin_memory|fetch)$|^no answer", re.M)
    return {
        name: stack
        for name, stack in (beat.stacks if beat else {}).items()
        if name == MAIN_THREAD or busy.search(stack)
    }


def _group_ranks(pairs: Iterable[tuple]) -> dict:
    """Group (key, rank) pairs into a dict of each key's ranks."""
    groups = defaultdict(list)
    for key, rank in pairs:
        groups[key].append(rank)
    return groups


def _format_ranks(ranks: list[int], shown: int = _NAMES_SHOWN) -> str:
    """Format sorted ranks as in "ranks 0-3, 7", with at most `shown` ranges."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    runs = _group_ranks((rank - place, rank) for place, rank in enumerate(ranks)).values()
    return "ranks " + _format_some([str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs], shown)


def _format_some(names: list[str], shown: int) -> str:
    """Join the first `shown` names with commas, and count the rest."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
