"""Saving in three calls: `snapshot` copies the state, `write` starts to store the copy, and `wait` sees it stored."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from flexbert.checkpoint.folder import RunFolder
from flexbert.errors import UserError
from flexbert.ranks import is_sharded, on_rank_zero, rank
from flexbert.watch import slurm

_PLAIN_TYPES = (int, float, bool, str, bytes, type(None), timedelta)


def snapshot(state: Mapping[str, Any]) -> dict[str, Any]:
    """A collective. Rank 0 gets a copy in the host's memory, with whole tensors, which training cannot change."""
    tensors: dict[int, torch.Tensor | None] = {}  # tied weights stay tied

    def copy(value: Any, path: str) -> Any:
        if type(value) in _PLAIN_TYPES:
            return value
        if torch.is_tensor(value):
            if id(value) not in tensors:
                whole: Any = value.detach()
                whole = whole.full_tensor() if is_sharded(whole) else whole
                tensors[id(value)] = whole.to("cpu", copy=True) if rank() == 0 else None
            return tensors[id(value)]
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Mapping):
            return {copy(key, path): copy(item, f"{path}.{key}") for key, item in value.items()}
        if type(value) in (list, tuple, set):
            return type(value)(copy(item, path) for item in value)
        raise UserError(  # loading it would mean running code from the file
            f"A checkpoint cannot hold {path}, which is a {type(value).__name__}. "
            "Have state_dict give only numbers, text, lists, dicts and tensors."
        )

    return copy(state, "state")


class Saver:
    """Rank 0 writes one checkpoint at a time, from a thread."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._thread = ThreadPoolExecutor(1, "save")
        self._writing: Future[None] | None = None

    def write(self, name: str, state: dict[str, Any], first: Callable[[], None] | None = None) -> None:
        """`first` must succeed before the checkpoint may appear."""

        def store() -> None:
            if first:
                first()
            content = {"state": state, "rng": None}  # every step seeds its own
            if "optimizers" not in state:
                return self.folder.write(name, content)  # no run goes on from it, so rotation ignores it
            self.folder.save(name, content)
            slurm.record_save()

        if rank() == 0:
            self._writing = self._thread.submit(store)

    def wait(self) -> None:
        """A collective: it returns when the checkpoint is whole, or raises on every rank."""
        writing, self._writing = self._writing, None
        on_rank_zero(lambda: writing and writing.result())
