"""Where a run starts: its own newest checkpoint, `load_path`, or nothing."""

import logging
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from flexbert.checkpoint.format import (
    LATEST_NAME,
    Checkpoint,
    list_checkpoints,
    open_checkpoint,
    step_of,
    whole_checkpoints,
)
from flexbert.checkpoint.remote import fetch_newest, local_copy
from flexbert.config.run import RunConfig
from flexbert.errors import UserError
from flexbert.system.remote import Remote, is_url
from flexbert.watch import slurm

log = logging.getLogger(__name__)

FIRST_START_OPTIONS = ("load_path", "load_weights_only", "reset_time")


@dataclass
class Start:
    """A checkpoint, and what to take from it."""

    path: Path | None = None
    resumes_itself: bool = False
    weights_only: bool = False
    reset_time: bool = False
    restart_override: bool = False
    reset_data: bool | None = None
    url: str | None = None  # of the remote file that `path` is a copy of
    data_from: "Start | None" = None  # without a checkpoint of its own, where its place in the data comes from

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The opened checkpoint, downloaded first if this node lacks it. None if the run starts without one."""
        if self.url and self.path and not self.path.exists():  # this node shares no filesystem with rank 0
            local_copy(self.url, self.path.parent)
        return Checkpoint.open(self.path) if self.path else None

    @property
    def continued(self) -> Checkpoint | None:
        """The checkpoint, if its step and token counts carry on in this run; None if they start from zero."""
        return None if self.weights_only or self.reset_time else self.checkpoint

    @property
    def renews_warmup(self) -> bool:
        """Whether the batch-size warmup is computed for this job's ranks, instead of the checkpoint's."""
        return self.reset_time or self.restart_override

    def is_in(self, folder: Path | None) -> bool:
        """Return whether the checkpoint is directly inside `folder`."""
        return bool(self.path and folder and self.path.resolve().parent == folder.resolve())

    @property
    def step(self) -> int:
        """The number of steps already trained, which is 0 unless the checkpoint's counts carry on."""
        return self.continued.step if self.continued else 0


def is_asked_to_resume(config: RunConfig) -> bool:
    """Return whether `autoresume` is set, or Slurm has requeued this job."""
    return config.autoresume or slurm.is_requeued()


def should_resume(config: RunConfig) -> bool:
    """Return whether to start from the run's own newest checkpoint.

    That is so if the run is asked to resume, or if it has finished and neither `save_overwrite` nor a `load_path` that
    names it asks to train again.
    """
    if is_asked_to_resume(config):
        return True
    if not config.run_folder or config.save_overwrite:
        return False
    newest = next(whole_checkpoints(config.run_folder, verify=False), None)
    return bool(newest and newest.saved and newest.saved.finished and not names_checkpoint(config, newest))


def names_checkpoint(config: RunConfig, checkpoint: Checkpoint) -> bool:
    """Return whether `load_path` is this checkpoint, or its folder."""
    path = checkpoint.path.resolve()
    return bool(config.load_path and Path(config.load_path).expanduser().resolve() in (path, path.parent))


def choose_start(
    config: RunConfig, *, resume: bool = False, verify: bool = True, expected: Checkpoint | None = None
) -> Start:
    """Return the checkpoint to start from, if any, and what to take from it.

    Args:
        config: The run's config.
        resume: Prefer the run's own newest checkpoint even without `autoresume`.
        verify: Check the checksums of the tensors, and fall back to an older checkpoint if they fail.
        expected: Stands in for the checkpoint that the config names, when planning a recipe's later stage.
    """
    remote = Remote(config.save_folder) if config.save_folder and is_url(config.save_folder) else None
    if remote:
        fetch_newest(remote, config.run_folder)
    resume = resume or should_resume(config)
    newest = _find_resume_checkpoint(config.run_folder, verify) if resume and config.run_folder else None
    if newest and not _is_first_start_from(newest, config):
        return resume_from(newest, config, remote / newest.path.name if remote else None)
    if config.load_path:
        options = {key: getattr(config, key) for key in ("reset_time", "restart_override", "reset_data")}
        return _start_from(config.load_path, verify, expected, weights_only=config.load_weights_only, **options)
    if config.continue_data_from:
        return Start(data_from=_start_from(config.continue_data_from, False, expected, reset_time=True))
    return Start()


def _start_from(source: str, verify: bool, expected: Checkpoint | None, **options: Any) -> Start:
    """Return a start from a checkpoint's file, a run's folder or a URL; or from `expected`, in its place."""
    if expected:
        start = Start(expected.path, **options)
        start.checkpoint = expected
        return start
    path, url = local_copy(source) if is_url(source) else (Path(source), None)
    return Start(open_checkpoint(path.expanduser(), verify=verify).path, url=url, **options)


def _find_resume_checkpoint(folder: Path, verify: bool) -> Checkpoint | None:
    """Return the newest undamaged checkpoint after step 0 in the run's folder, or None. Raise if all are lost."""
    if newest := next(whole_checkpoints(folder, verify=verify), None):
        return newest if step_of(newest.path.name) else None  # that of step 0 is only for a rollback
    if list_checkpoints(folder) or os.path.lexists(folder / LATEST_NAME):
        raise UserError(
            f"This run has saved before, but {folder} holds no whole checkpoint. Restore one from a backup, "
            "or choose a new save_folder to start over."
        )
    log.info(f"{folder} holds no checkpoint yet, so this is the run's first start.")
    return None


def _is_first_start_from(newest: Checkpoint, config: RunConfig) -> bool:
    """Return whether `load_path` names this very file, and no run has yet gone on from it with these options."""
    if not config.load_path or Path(config.load_path).expanduser().resolve() != newest.path.resolve():
        return False
    return any(newest.config.get(key) != getattr(config, key) for key in FIRST_START_OPTIONS)


def resume_from(newest: Checkpoint, config: RunConfig, url: str | None) -> Start:
    """Return the start of a run from its own checkpoint, which is a copy of `url` if that is given.

    `reset_data` and `restart_override` apply only if the checkpoint's config did not have them yet.
    """
    earlier = newest.config
    return Start(
        newest.path,
        resumes_itself=True,
        url=url,
        restart_override=config.restart_override and not earlier.get("restart_override"),
        reset_data=None if config.reset_data and earlier.get("reset_data") else config.reset_data,
    )
