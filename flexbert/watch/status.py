"""The heartbeats that ranks write to a run's folder, and the status of the run that they and its metrics give."""

import hashlib
import json
import os
import shutil
import socket
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from flexbert.errors import ExitCode, UserError
from flexbert.system.files import atomic_write
from flexbert.system.node import this_launch
from flexbert.watch.metrics_file import NAME, read_backwards
from flexbert.watch.spikes import SpikeLog

FOLDER_NAME = ".watch"
_SILENT_SECONDS = 60  # many missed beats, and room for clocks that differ between machines
_RECENT_STEPS = 50
_STEPS_SEARCHED_FOR_SCORES = 50_000
_ENDINGS = {
    ExitCode.FINISHED: "finished",
    ExitCode.STOPPED: "stopped",
    ExitCode.PAUSED: "stopped",
    ExitCode.STALLED: "stalled",
}


@dataclass
class Heartbeat:
    """A rank's last known state. `system.progress.Activity` explains the fields that come from it."""

    rank: int
    host: str
    pid: int
    started: float  # when the process was created, which tells it from a later one with its pid
    time: float = 0.0
    step: int = 0
    stage: str = "start-up"
    doing: str = "starting"
    marks: int = 0
    writing: str | None = None
    slow_ranks: list[str] = field(default_factory=list)
    idle: float = 0.0  # seconds without progress
    limit: float = 0.0  # the most that its stage allows
    owns_run: bool = False
    answers: str | None = None  # the id of the alarm that it has seen
    stacks: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    exit_code: int | None = None

    @property
    def place(self) -> str:
        """The rank's step and activity in words, such as "step 6, loading a batch"."""
        names = {"start-up": "start-up", "step": f"step {self.step}"}
        when = names.get(self.stage, f"{self.stage} at step {self.step}")
        return f"{when}, {self.doing[:150]}" + (f", while saving {Path(self.writing).name}" if self.writing else "")

    def local_process(self) -> psutil.Process | None:
        """Return the rank's process, if it is on this machine and still exists."""
        with suppress(psutil.Error):
            if self.host == socket.gethostname():
                process = psutil.Process(self.pid)
                if abs(process.create_time() - self.started) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                    return process
        return None

    @property
    def died_here(self) -> bool:
        """Whether the rank ran on this machine, and its process has gone without recording an exit code."""
        return self.exit_code is None and self.host == socket.gethostname() and not self.local_process()

    @property
    def is_stopped_here(self) -> bool:
        """Whether the rank's process is on this machine and is suspended, as by SIGSTOP."""
        with suppress(psutil.Error):  # it may go at any moment
            return (process := self.local_process()) is not None and process.status() == psutil.STATUS_STOPPED
        return False


class Board:
    """The folder where one launch's ranks leave heartbeats and messages, which works when collectives do not.

    A failed write is ignored: a full disk has its own error elsewhere.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def for_this_launch(cls, run_folder: Path | None, world_size: int) -> "Board":
        """Create the heartbeat folder that all ranks of this launch share, under `run_folder` or in the temp folder."""
        launch = this_launch() if world_size > 1 else uuid.uuid4()
        home = run_folder / FOLDER_NAME if run_folder else Path(tempfile.gettempdir()) / f"flexbert-{os.getuid()}"
        board = cls(home / hashlib.blake2b(repr(launch).encode(), digest_size=6).hexdigest())
        with suppress(OSError):
            (board.folder / "notices").mkdir(parents=True, exist_ok=True)
        return board

    @classmethod
    def of_run(cls, run_folder: Path) -> list["Board"]:
        """Return the heartbeat folder of each launch of the run."""
        return [cls(folder) for folder in (run_folder / FOLDER_NAME).glob("*")]

    def publish(self, beat: Heartbeat) -> None:
        """Set the heartbeat's time to now, and write it to its rank's file."""
        beat.time = time.time()
        self._write(self.folder / f"rank{beat.rank}.json", json.dumps(asdict(beat)))

    def heartbeat(self, rank: int) -> Heartbeat | None:
        """Return the last heartbeat that `rank` wrote, or None if it is missing or unreadable."""
        with suppress(OSError, ValueError, TypeError):
            return Heartbeat(**json.loads((self.folder / f"rank{rank}.json").read_bytes()))
        return None

    def post(self, name: str, text: str) -> None:
        """Leave a message for the other ranks, in place of any earlier one with that name."""
        self._write(self.folder / "notices" / name, text)

    def read_message(self, name: str) -> str | None:
        """Return the text that any rank last posted under `name`, or None."""
        with suppress(OSError):
            # Listing the folder makes NFS forget that the file was missing a moment ago.
            if name in os.listdir(self.folder / "notices"):
                return (self.folder / "notices" / name).read_text()
        return None

    def claim(self, name: str) -> bool:
        """Return True on the first rank to claim `name`, and also on any rank that cannot write to the folder."""
        try:
            (self.folder / "notices" / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError:
            pass
        return True

    def remove_older_boards(self) -> None:
        """Delete the heartbeat folders of other launches that have not changed for an hour."""
        for folder in self.folder.parent.iterdir():
            with suppress(OSError):
                if folder != self.folder and time.time() - folder.stat().st_mtime > 3600:
                    shutil.rmtree(folder)

    def _write(self, path: Path, text: str) -> None:
        """Replace a file atomically, ignoring any `OSError`."""
        with suppress(OSError), atomic_write(path, durable=False) as file:
            file.write(text.encode())


def run_status(folder: Path) -> dict[str, Any]:
    """Return the state, progress and speed of the run in `folder`, as `flexbert status --json` prints them."""
    beats = [beat for board in Board.of_run(folder) if (beat := board.heartbeat(0))]
    recent = list(islice(read_backwards(folder), _RECENT_STEPS))
    if not beats and not recent:
        if any(folder.glob("*.pt")):
            return {"state": "stopped", "detail": "it holds checkpoints, and flexbert has not trained here yet"}
        raise UserError(f"{folder} is not a run's folder: it has no metrics.jsonl. Name the config's save_folder.")

    def relevance(beat: Heartbeat) -> tuple[bool, bool, float]:
        """Return a sort key: a live job wins, then one that trained here or found the run done, then the newest."""
        found_it_done = beat.exit_code == ExitCode.FINISHED and bool(recent) and recent[0]["done"] >= 1
        return _is_alive(beat), beat.owns_run or found_it_done, beat.time

    beat = max(beats, key=relevance, default=None)
    status: dict[str, Any] = dict(zip(("state", "detail"), _state(beat, recent), strict=True))
    if recent:
        status |= {key: recent[0][key] for key in ("step", "tokens", "loss", "done")}
        seconds = sum(each["seconds"] for each in recent)
        status["tokens_per_second"] = sum(each["batch_tokens"] for each in recent) / seconds
    if len(recent) > 1 and recent[-1]["done"] < recent[0]["done"] < 1:
        pace = (recent[0]["done"] - recent[-1]["done"]) / sum(each["seconds"] for each in recent[:-1])
        status["seconds_left"] = (1 - recent[0]["done"]) / pace
    status |= _last_scores(folder)
    if (folder / "latest-rank0.pt").exists():
        status["checkpoint"] = str(folder / (folder / "latest-rank0.pt").resolve().name)
    if beat and beat.slow_ranks:
        status["slow_ranks"] = beat.slow_ranks
    if decisions := SpikeLog.read(folder):
        status |= asdict(decisions)
        status["skipped_steps"] = sum(each.last - each.first + 1 for each in decisions.spikes if each.skipped)
    if reports := sorted(folder.glob("stall-report-*.txt")):
        status["last_report"] = str(reports[-1])
    return status


def stage_status(folder: Path | None) -> dict[str, Any]:
    """Return `run_status` of the folder that a config names, or the state "waiting" if no job has started there."""
    if folder is None:
        return {"state": "waiting", "detail": "it has no save_folder, so it leaves no trace"}
    with suppress(UserError):
        return run_status(folder)
    return {"state": "waiting", "detail": f"no job has started in {folder}"}


def runs_in(folder: Path) -> list[Path]:
    """Return `folder` if it is a run's, and otherwise the runs' folders below it."""
    if any((folder / name).exists() for name in (FOLDER_NAME, NAME)) or any(folder.glob("*.pt")):
        return [folder]
    found = []
    for parent, folders, files in os.walk(folder):
        if any(Path(parent).glob(f"{FOLDER_NAME}/*/rank0.json")) or (
            NAME in files and Path(parent, NAME).stat().st_size
        ):
            found.append(Path(parent))
            folders.clear()
    return sorted(found)


def _last_scores(folder: Path) -> dict[str, Any]:
    """Return the newest evaluation and probe metrics as `scores`, with their `scores_step`; `{}` if none is recent."""
    for record in islice(read_backwards(folder), _STEPS_SEARCHED_FOR_SCORES):
        scores = {
            key.removeprefix("metrics/"): value
            for key, value in record.items()
            if key.startswith(("metrics/eval/", "probe/")) and not key.endswith(("/samples", "/seconds"))
        }
        if scores:
            return {"scores": scores, "scores_step": record["step"]}
    return {}


def _is_alive(beat: Heartbeat) -> bool:
    """Return whether the rank has not exited or died, and wrote a heartbeat in the last `_SILENT_SECONDS`."""
    return beat.exit_code is None and not beat.died_here and time.time() - beat.time < _SILENT_SECONDS


def _state(beat: Heartbeat | None, recent: list[dict[str, Any]]) -> tuple[str, str]:
    """Return the run's state, such as "running" or "stalled", and a detail. `recent` is its metrics, newest first."""
    if beat is None:
        return "finished" if recent[0]["done"] >= 1 else "stopped", ""
    if beat.exit_code is not None:
        return _ENDINGS.get(ExitCode(beat.exit_code), "failed"), beat.error or ""
    where = f"{beat.place}, on {beat.host}"
    if beat.died_here:
        return "killed", f"last seen in {where}"
    if not _is_alive(beat):
        return "stalled", f"frozen or killed: no heartbeat for {time.time() - beat.time:.0f} s; last seen in {where}"
    if beat.idle > min(_SILENT_SECONDS, beat.limit / 2 or _SILENT_SECONDS) and beat.stage != "start-up":
        return "stalled", f"no progress for {beat.idle:.0f} s in {where}"
    return "running", f"on {beat.host}" if beat.stage == "step" else where  # the metrics have a newer step
