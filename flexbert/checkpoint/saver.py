"""Saving in three calls: `snapshot` copies the state, `write` starts to store the copy, and `wait` sees it stored."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from flexbert.checkpoint.folder import RunFolder
from flexbert.checkpoint.format import step_of
from flexbert.errors import FileError, FlexBertError, UserError
from flexbert.system.progress import activity, format_seconds
from flexbert.system.ranks import is_sharded, on_rank_zero, rank
from flexbert.watch import slurm

log = logging.getLogger(__name__)

_PLAIN_TYPES = (int, float, bool, str, bytes, type(None), timedelta)


class Buffers:
    """Host buffers that every snapshot reuses, since allocating memory takes longer than filling it."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Any, ...], torch.Tensor] = {}

    def lender(self, make: Callable[..., torch.Tensor] = torch.empty) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return a function that gives a reusable host buffer with its argument's shape and dtype.

        Use one such function for each snapshot: it never gives the same buffer twice. `make` allocates missing ones.
        """
        lent: Counter[tuple[Any, ...]] = Counter()

        def lend(like: torch.Tensor) -> torch.Tensor:
            """Return the next unused host buffer with the shape and dtype of `like`, allocating it if needed."""
            lent[kind := (like.dtype, like.shape)] += 1
            if (key := (*kind, lent[kind])) not in self._kept:
                self._kept.setdefault(key, make(like.shape, dtype=like.dtype, pin_memory=like.is_cuda))
            return self._kept[key]

        return lend


def snapshot(state: Mapping[str, Any], buffers: Buffers | None = None) -> dict[str, Any]:
    """Copy `state` to rank 0's host memory, with sharded tensors made whole. Call it on all ranks."""
    lend = (buffers or Buffers()).lender()
    tensors: dict[int, torch.Tensor | None] = {}  # tied weights stay tied

    def copy(value: Any, path: str) -> Any:
        """Copy nested state to the host, or raise on a type that cannot be stored. `path` names it in errors."""
        if type(value) in _PLAIN_TYPES:
            return value
        if torch.is_tensor(value):
            if id(value) not in tensors:
                whole: Any = value.detach()
                whole = whole.full_tensor() if is_sharded(whole) else whole
                tensors[id(value)] = lend(whole).copy_(whole) if rank() == 0 else None
            return tensors[id(value)]
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Mapping):
            return {copy(key, path): copy(item, f"{path}.{key}") for key, item in value.items()}
        if type(value) in (list, tuple, set):
            return type(value)(copy(item, f"{path}[{place}]") for place, item in enumerate(value))
        raise UserError(  # loading it would mean running code from the file
            f"A checkpoint cannot hold {path}, which is a {type(value).__name__}. "
            "Have state_dict give only numbers, text, lists, dicts and tensors."
        )

    return copy(state, "state")


class Saver:
    """Rank 0 writes one checkpoint at a time, from a thread, while training goes on."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.buffers = Buffers()
        self._has_reserved = False
        self.is_writing = False  # as all ranks know it
        self._thread = ThreadPoolExecutor(1, "save")
        self._write: Future[None] | None = None

    @property
    def is_done(self) -> bool:
        """Whether a write has finished and the other ranks have not been told yet. Only rank 0 knows."""
        return self.is_writing and self._write is not None and self._write.done() and not self.error

    @property
    def error(self) -> FlexBertError | None:
        """The error of the last write, as soon as it has failed. Only rank 0 knows."""
        try:
            return self._write.result() if self._write and self._write.done() else None
        except FlexBertError as error:
            return error

    def reserve(self, optimizer: torch.optim.Optimizer) -> None:
        """Allocate the snapshot's buffers in the background, so the first save is quick. Call it after a step."""
        if rank() == 0 and not self._has_reserved:
            self._has_reserved, lend = True, self.buffers.lender(torch.zeros)  # zeros touch every page
            values = [each for weight, state in optimizer.state.items() for each in (weight, *state.values())]
            self._thread.submit(lambda: [lend(each) for each in values if torch.is_tensor(each)])

    def write(self, name: str, state: dict[str, Any], first: Callable[[], None] | None = None) -> None:
        """Start writing the snapshot `state` as the checkpoint `name`. `first` runs before it, and must succeed."""

        def store() -> None:
            """Write the checkpoint, on the background thread. A weights-only one deletes no older checkpoint."""
            started, activity.writing = time.monotonic(), str(self.folder.path / name)
            try:
                if first:
                    first()
                content = {"state": state, "rng": None}  # every step seeds its own
                if "optimizers" not in state:
                    return self.folder.write(name, content)  # no run goes on from it, so rotation ignores it
                self.folder.save(name, content)
            except OSError as error:
                cause = FileError.from_os_error(error, f"save {activity.writing}")
                raise FlexBertError(f"{cause} Earlier checkpoints are intact.") from None
            finally:
                activity.writing = None
            if step_of(name):
                slurm.record_save(self.folder.path)
            log.info(f"Saved {name} to {self.folder.path} in {format_seconds(time.monotonic() - started)}")

        self.is_writing = True
        if rank() == 0:
            self._write = self._thread.submit(store)

    def wait(self) -> None:
        """Wait until the checkpoint is written, or raise its error. Call it on all ranks."""
        self.is_writing = False
        on_rank_zero(lambda: self._write and self._write.result())

    def close(self) -> None:
        """Wait for a write that has begun. Call it however training ends."""
        self._thread.shutdown()
