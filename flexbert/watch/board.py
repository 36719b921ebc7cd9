"""The files through which ranks see each other when collectives no longer work."""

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
from pathlib import Path

import psutil

from flexbert.system.files import atomic_write
from flexbert.system.node import this_launch

FOLDER_NAME = ".watch"


@dataclass
class Heartbeat:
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
    idle: float = 0.0
    limit: float = 0.0
    owns_run: bool = False
    answers: str | None = None  # the alarm that it has seen
    stacks: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    exit_code: int | None = None

    @property
    def place(self) -> str:
        names = {"start-up": "start-up", "step": f"step {self.step}"}
        when = names.get(self.stage, f"{self.stage} at step {self.step}")
        return f"{when}, {self.doing[:150]}" + (f", while saving {Path(self.writing).name}" if self.writing else "")

    def local_process(self) -> psutil.Process | None:
        """The rank's process, if it is on this machine and still exists."""
        with suppress(psutil.Error):
            if self.host == socket.gethostname():
                process = psutil.Process(self.pid)
                if abs(process.create_time() - self.started) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                    return process
        return None

    @property
    def died_here(self) -> bool:
        return self.exit_code is None and self.host == socket.gethostname() and not self.local_process()

    @property
    def is_stopped_here(self) -> bool:
        with suppress(psutil.Error):  # it may go at any moment
            return (process := self.local_process()) is not None and process.status() == psutil.STATUS_STOPPED
        return False


class Board:
    """One launch's folder. It is never fatal that a write fails: a full disk has its own error elsewhere."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def for_this_launch(cls, run_folder: Path | None, world_size: int) -> "Board":
        launch = this_launch() if world_size > 1 else uuid.uuid4()
        home = run_folder / FOLDER_NAME if run_folder else Path(tempfile.gettempdir()) / f"flexbert-{os.getuid()}"
        board = cls(home / hashlib.blake2b(repr(launch).encode(), digest_size=6).hexdigest())
        with suppress(OSError):
            (board.folder / "notices").mkdir(parents=True, exist_ok=True)
        return board

    @classmethod
    def of_run(cls, run_folder: Path) -> list["Board"]:
        return [cls(folder) for folder in (run_folder / FOLDER_NAME).glob("*")]

    def publish(self, beat: Heartbeat) -> None:
        beat.time = time.time()
        self._write(self.folder / f"rank{beat.rank}.json", json.dumps(asdict(beat)))

    def heartbeat(self, rank: int) -> Heartbeat | None:
        with suppress(OSError, ValueError, TypeError):
            return Heartbeat(**json.loads((self.folder / f"rank{rank}.json").read_bytes()))
        return None

    def post(self, name: str, text: str) -> None:
        self._write(self.folder / "notices" / name, text)

    def notice(self, name: str) -> str | None:
        with suppress(OSError):
            # Listing the folder makes NFS forget that the file was missing a moment ago.
            if name in os.listdir(self.folder / "notices"):
                return (self.folder / "notices" / name).read_text()
        return None

    def claim(self, name: str) -> bool:
        """True for one of the ranks that try."""
        try:
            (self.folder / "notices" / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError:
            pass
        return True

    def remove_older_boards(self) -> None:
        for folder in self.folder.parent.iterdir():
            with suppress(OSError):
                if folder != self.folder and time.time() - folder.stat().st_mtime > 3600:
                    shutil.rmtree(folder)

    def _write(self, path: Path, text: str) -> None:
        with suppress(OSError), atomic_write(path, durable=False) as file:
            file.write(text.encode())
