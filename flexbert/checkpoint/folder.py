"""A run's folder, which only rank 0 writes to: locking it, and saving, rotating and setting aside checkpoints."""

import io
import logging
import shutil
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import chain, count
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import torch
import yaml

from flexbert.checkpoint.format import (
    BEST_NAME,
    LATEST_NAME,
    SCORES_NAME,
    Checkpoint,
    DamagedCheckpoint,
    list_checkpoints,
)
from flexbert.config.load import literal
from flexbert.errors import FlexBertError, UserError
from flexbert.system.files import atomic_write, point_link, remove_partial_files, write_files, writing
from flexbert.system.locks import Held, Lock
from flexbert.system.progress import activity
from flexbert.watch import metrics_file, slurm, spikes

log = logging.getLogger(__name__)

Name = TypeVar("Name", Path, str)
LOCK_NAME = ".lock"
LOCK_PATIENCE_SECONDS = 5  # a killed job's processes take a moment to go
CONFIG_NAME = "resolved-config.yaml"
RECORDS = (metrics_file.NAME, spikes.NAME, CONFIG_NAME)  # files that a run rewrites when it starts or goes back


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
        """Create the folder, and keep other jobs out of it until `unlock` or the end of this process."""
        try:
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock.acquire(LOCK_PATIENCE_SECONDS)
                self._has_locked = True
                remove_partial_files(self.path)
        except Held as holder:
            raise UserError(
                f"Another job is running in {self.path} ({holder}). Stop it, or choose another save_folder."
            ) from None

    def unlock(self) -> None:
        if self._has_locked:
            self._lock.release()

    def set_aside_later_checkpoints(self, step: int, loaded: Path | None, overwrite: bool) -> None:
        """Move checkpoints later than `step` to `superseded/`, so that none is overwritten or resumed by mistake.

        For a new run, the earlier run's checkpoints and results go there too. A damaged last one is renamed.

        Args:
            step: The step that the run goes on from.
            loaded: The checkpoint that it starts from, if any.
            overwrite: Whether checkpoints may be moved. If not, finding one is an error.
        """
        if slurm.has_saved_to(self.path) and not self.saved_steps():
            raise UserError(
                f"This job saved checkpoints in {self.path} before it was requeued, and they are not there now. "
                "Put save_folder on a filesystem that all nodes share. To start over, submit a new job."
            )
        saved = list_checkpoints(self.path)
        later = [path for saved_at, path in saved if saved_at > step]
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
        is_new_run = step == 0
        if loaded and self._is_outside_folder(loaded):  # so the rest are another run's, which rotation would remove
            is_new_run = True
            if any(0 < saved_at < step for saved_at, _ in saved) and not overwrite:
                raise UserError(
                    f"{self.path} already holds checkpoints, and this run starts from {loaded}. Set autoresume: true "
                    "to go on from them, choose another save_folder, or set save_overwrite: true."
                )
            later = [path for saved_at, path in saved if saved_at > 0 and path not in damaged]
        for path in damaged:
            log.warning(f"Setting the damaged {path.name} aside as {path.name}.damaged")
            path.replace(path.with_name(f"{path.name}.damaged"))
        results = [self.path / name for name in (BEST_NAME, SCORES_NAME) if is_new_run]
        results = [path for path in results if path.exists() and not (loaded and loaded.samefile(path))]
        if later or results or (is_new_run and self._has_metrics_worth_keeping()):
            self._set_aside([*later, *results], copies=[self.path / name for name in RECORDS])
        if loaded and (state := Checkpoint.open(loaded).saved):
            self._spared_steps = state.spared_steps
        self.tidy()

    def discard_later_checkpoints(self, step: int) -> None:
        """Delete the checkpoints after `step`, for a rollback. Protected or foreign ones move to `superseded/`."""
        for saved_at, path in list_checkpoints(self.path):
            if saved_at > step and path.resolve() not in self._spared and _was_saved_by_flexbert(path):
                path.unlink()
        self.set_aside_later_checkpoints(step, None, overwrite=True)

    def write_config(self, settings: dict[str, Any]) -> None:
        """Write the settings in force as a YAML file that `flexbert train` can load. They must hold no secret."""
        text = yaml.safe_dump(literal(settings), sort_keys=False, allow_unicode=True)
        write_files(self.path, {CONFIG_NAME: text.replace("\\${oc.env:", "${oc.env:")})

    def _has_metrics_worth_keeping(self) -> bool:
        """Return whether metrics.jsonl is a finished run's or another program's, and not just a failed attempt's."""
        path = self.path / metrics_file.NAME
        last = next(metrics_file.read_backwards(self.path), {})
        return path.exists() and path.stat().st_size > 0 and last.get("done", 1) >= 1

    def _is_outside_folder(self, checkpoint: Path) -> bool:
        return not checkpoint.parent.resolve().is_relative_to(self.path.resolve())

    def saved_steps(self) -> list[int]:
        return [step for step, _ in list_checkpoints(self.path)]

    def first_whole(self, steps: list[int]) -> tuple[Checkpoint, str | None] | None:
        """Return the first undamaged checkpoint of `steps` and its URL (None if local), or None if all are damaged."""
        for step in steps:
            path, url = self._find(step)
            try:
                return Checkpoint.open(path, verify=True), url
            except DamagedCheckpoint as error:
                log.warning(f"{error} Trying another.")
        return None

    def _find(self, step: int) -> tuple[Path, str | None]:
        """Return the local path of the checkpoint of `step`, and its URL, which is None in a local folder."""
        return dict(list_checkpoints(self.path))[step], None

    def _set_aside(self, paths: list[Path], copies: Sequence[Path] = ()) -> None:
        """Move `paths` to a new folder for superseded files, with a copy of those `copies` that exist."""
        target = self.path / free_superseded_name(lambda name: (self.path / name).exists())
        log.info(f"Keeping what this run replaces in {target}")
        with writing(target):
            target.mkdir()
            for path in filter(Path.exists, copies):
                shutil.copy(path, target)
            (self.path / LATEST_NAME).unlink(missing_ok=True)
            for path in paths:
                path.replace(target / path.name)

    def spare(self, path: Path) -> None:
        """Protect the checkpoint at `path` from being deleted as too old."""
        self._spared.add(path.resolve())

    def save(self, name: str, content: dict[str, Any]) -> None:
        """Write a checkpoint that a run can resume from, update the `latest` link, and delete old checkpoints."""
        self.write(name, content)
        self._spared_steps = content["state"]["flexbert"]["spared_steps"]
        self.tidy()

    def write(self, name: str, content: dict[str, Any]) -> None:
        """Write a checkpoint atomically, deleting no older one. Raise if another job has taken the folder's lock."""
        if self._has_locked and not self._lock.is_held:
            raise UserError(f"Another job has taken over {self.path} while this one was suspended, so this one ends.")
        with atomic_write(self.path / name) as file:
            torch.save(content, cast(IO[bytes], _ReportingWriter(file)))

    def tidy(self) -> None:
        """Point the `latest` link at the newest checkpoint, and remove old ones that flexbert wrote."""
        saved = list_checkpoints(self.path)
        if saved:
            point_link(self.path / LATEST_NAME, saved[-1][1].name)
        else:
            (self.path / LATEST_NAME).unlink(missing_ok=True)
        for path in self._too_old(saved, self.keep):
            if path.resolve() not in self._spared and _was_saved_by_flexbert(path):
                path.unlink()
            else:
                self.spare(path)

    def _too_old(self, saved: list[tuple[int, Name]], keep: int) -> list[Name]:
        """Return the checkpoints to delete from `saved`, a list of (step, name) with the oldest first.

        The newest `keep` stay (all if it is negative), as do those that the spike guard may roll back to. That of step
        0 may go whatever `keep` is, once there is a later one.
        """
        steps = [step for step, _ in saved]
        spared = {max(0, bisect_right(steps, step) - 1) for step in self._spared_steps}
        older = saved[: -max(1, keep)] if keep >= 0 else []
        if not older and len(steps) > 1 and steps[0] == 0:  # untrained weights, saved only to roll back to
            older = saved[:1]
        return [name for place, (_, name) in enumerate(older) if place not in spared]


def free_superseded_name(is_taken: Callable[[str], bool]) -> str:
    """Return the first of `superseded`, `superseded/2`, `superseded/3` ... that is not taken."""
    names = chain(["superseded"], (f"superseded/{number}" for number in count(2)))
    return next(name for name in names if not is_taken(name))


class _ReportingWriter(io.RawIOBase):
    """A file wrapper that writes 16 MiB at a time, and reports each as progress to the watchdog."""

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


def _was_saved_by_flexbert(path: Path) -> bool:
    try:
        return bool(Checkpoint.open(path).saved)
    except FlexBertError:
        return False
