"""A run's folder, which rank 0 alone writes to: its lock, and the coming and going of checkpoints."""

import io
import logging
import shutil
from bisect import bisect_right
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import torch

from flexbert.checkpoint.format import LATEST_NAME, Checkpoint, DamagedCheckpoint, list_checkpoints
from flexbert.errors import FlexBertError, UserError
from flexbert.system.files import atomic_write, point_link, remove_partial_files
from flexbert.system.locks import Held, Lock
from flexbert.system.progress import activity

log = logging.getLogger(__name__)

Name = TypeVar("Name", Path, str)
LOCK_NAME = ".lock"
LOCK_PATIENCE_SECONDS = 5  # a killed job's processes take a moment to go


class RunFolder:
    """A `save_folder` on a filesystem."""

    def __init__(self, path: Path, keep: int) -> None:
        self.path = path
        self.keep = keep
        self._spared: set[Path] = set()
        self._spared_steps: list[int] = []  # the last checkpoint up to each is kept, for the spike guard
        self._has_locked = False
        self._lock = Lock(path / LOCK_NAME)

    def lock(self) -> None:
        """Held until `unlock`, or until this process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(LOCK_PATIENCE_SECONDS)
            self._has_locked = True
            remove_partial_files(self.path)
        except Held as holder:
            raise UserError(
                f"Another job is running in {self.path} ({holder}). Stop it, or choose another save_folder."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to the save_folder {self.path}: {error.strerror}.") from None

    def unlock(self) -> None:
        self._lock.release()

    def set_aside_later_checkpoints(self, step: int, loaded: Path | None, overwrite: bool) -> None:
        """Ensure that no checkpoint after `step` is left to be overwritten, or resumed by mistake."""
        later = [path for saved_at, path in list_checkpoints(self.path) if saved_at > step]
        damaged = []
        while later and _is_damaged(later[-1]):
            damaged.append(later.pop())
        if loaded and loaded.resolve() in (path.resolve() for path in later):
            raise UserError(f"The clock restarts, so {loaded} would be overwritten. Choose a new save_folder.")
        if later and not overwrite:
            raise UserError(
                f"{self.path} already holds later checkpoints, up to {later[-1].name}. Set autoresume: true "
                "to go on from there, choose another save_folder, or set save_overwrite: true."
            )
        for path in damaged:
            log.warning(f"Setting the damaged {path.name} aside as {path.name}.damaged")
            path.replace(path.with_name(f"{path.name}.damaged"))
        self._set_aside(later)
        if loaded:
            self._spared_steps = Checkpoint.open(loaded).flexbert_state.get("spared_steps", [])
        self.tidy()

    def discard_later_checkpoints(self, step: int) -> None:
        """Delete the checkpoints that a rollback to `step` has undone. One that rotation may not remove is moved."""
        for saved_at, path in list_checkpoints(self.path):
            if saved_at > step and path.resolve() not in self._spared and _is_ours(path):
                path.unlink()
        self.set_aside_later_checkpoints(step, None, overwrite=True)

    def saved_steps(self) -> list[int]:
        return [step for step, _ in list_checkpoints(self.path)]

    def first_whole(self, steps: list[int]) -> tuple[Checkpoint, str | None] | None:
        """Of these steps' checkpoints, with its URL if it is a copy."""
        for step in steps:
            path, url = self._find(step)
            try:
                return Checkpoint.open(path, verify=True), url
            except DamagedCheckpoint as error:
                log.warning(f"{error} Trying another.")
        return None

    def _find(self, step: int) -> tuple[Path, str | None]:
        return dict(list_checkpoints(self.path))[step], None

    def _set_aside(self, paths: list[Path]) -> None:
        if paths:
            log.warning(f"Moving {len(paths)} checkpoints to {self.path / 'superseded'}")
            (self.path / "superseded").mkdir(exist_ok=True)
            (self.path / LATEST_NAME).unlink(missing_ok=True)
        for path in paths:
            path.replace(self.path / "superseded" / path.name)

    def spare(self, path: Path) -> None:
        self._spared.add(path.resolve())

    def save(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, content)
        self._spared_steps = content["state"]["flexbert"]["spared_steps"]
        self.tidy()

    def write(self, name: str, content: dict[str, Any]) -> None:
        if self._has_locked and not self._lock.is_held:
            raise UserError(f"Another job has taken over {self.path} while this one was suspended, so this one ends.")
        try:
            with atomic_write(self.path / name) as file:
                torch.save(content, cast(IO[bytes], _ReportingWriter(file)))
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch wraps it
            raise FlexBertError(
                f"Cannot save {self.path / name}: {getattr(cause, 'strerror', None) or cause}. "
                f"The disk has {shutil.disk_usage(self.path).free / 1e9:.1f} GB free. Earlier checkpoints are "
                "intact: make room, or lower save_num_checkpoints_to_keep, and run again."
            ) from None

    def tidy(self) -> None:
        """Point the link at the newest checkpoint, and remove those of ours that are too old."""
        saved = list_checkpoints(self.path)
        if saved:
            point_link(self.path / LATEST_NAME, saved[-1][1].name)
        else:
            (self.path / LATEST_NAME).unlink(missing_ok=True)
        for path in self._too_old(saved, self.keep):
            if path.resolve() not in self._spared and _is_ours(path):
                path.unlink()
            else:
                self.spare(path)

    def _too_old(self, saved: list[tuple[int, Name]], keep: int) -> list[Name]:
        steps = [step for step, _ in saved]
        spared = {max(0, bisect_right(steps, step) - 1) for step in self._spared_steps}
        older = saved[: -max(1, keep)] if keep >= 0 else []
        if not older and len(steps) > 1 and steps[0] == 0:  # untrained weights, saved only to roll back to
            older = saved[:1]
        return [name for place, (_, name) in enumerate(older) if place not in spared]


class _ReportingWriter(io.RawIOBase):
    """Tells the watchdog that a slow save is still moving."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), 1 << 24):
            self.file.write(view[start : start + (1 << 24)])
            activity.note_write()
        return len(view)


def _is_damaged(path: Path) -> bool:
    try:
        Checkpoint.open(path, verify=True)
    except DamagedCheckpoint:
        return True
    return False


def _is_ours(path: Path) -> bool:
    try:
        return bool(Checkpoint.open(path).flexbert_state)
    except FlexBertError:
        return False
