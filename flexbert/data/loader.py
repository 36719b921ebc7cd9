"""Load one rank's batches: worker processes read, mask and pack them ahead of need."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from flexbert.config.data import LoaderConfig
from flexbert.data.batch import Arrays, StepBatch
from flexbert.data.collate import Collator
from flexbert.data.order.dealing import deal
from flexbert.data.order.plan import Plan
from flexbert.errors import FlexBertError
from flexbert.system.processes import follow_parent
from flexbert.system.progress import LOADING, WAITING, activity

FILLER_LENGTHS = np.array([2])  # a dummy microbatch is one document of two tokens
_STEPS_AHEAD_OF_FETCHES = 8  # each new window of the shuffle needs a burst of new data


@dataclass(frozen=True)
class Steps:
    """The step numbers from `first` on, without end, leaving out the `skipped` ranges."""

    first: int
    skipped: list[tuple[int, int]]  # ranges, with both ends

    def __iter__(self) -> Iterator[int]:
        return (step for step in count(self.first) if not any(low <= step <= high for low, high in self.skipped))


@dataclass
class RankBatches(Dataset[StepBatch]):
    """A dataset whose item number `step` is this rank's microbatches for that step."""

    plan: Plan
    collate: Collator
    microbatch_size: int
    rank: int = 0
    world_size: int = 1
    one_pass: bool = False
    costs: Callable[[np.ndarray], np.ndarray] | None = None  # of documents by their lengths, if not just those

    def __getitem__(self, step: int) -> StepBatch:
        """Return this rank's batch. If reading fails, return dummy microbatches with `error` set."""
        samples = self.plan.samples(step, one_pass=self.one_pass)
        microbatch_tokens = self.microbatch_size * self.plan.phase.order.max_seq_len
        costs = self.costs(samples["length"]) if self.costs else None
        parts = deal(samples["length"], self.world_size, microbatch_tokens, costs)[self.rank]
        try:
            microbatches = [self.collate(samples[part], step) if len(part) else self._filler() for part in parts]
            batch = StepBatch.pack(microbatches, [len(part) for part in parts])
        except FlexBertError as error:
            # This rank stays in step with the others, so that it can tell them why they all stop.
            batch = replace(StepBatch.pack([self._filler()] * len(parts), [0] * len(parts)), error=error)
        digest, tokens = self.plan.digest(samples), int(samples["length"].sum())
        return replace(batch, step=step, digest=digest, global_tokens=tokens, global_samples=len(samples))

    def _filler(self) -> Arrays:
        """Return a dummy microbatch of two tokens, so that a rank with no samples still joins every collective."""
        return self.collate.filler(FILLER_LENGTHS)


@dataclass
class Loader(Iterator[StepBatch]):
    """The batches of `steps`, in order. Its workers start when the first is asked for."""

    batches: RankBatches
    steps: Iterable[int]
    config: LoaderConfig
    pin_memory: bool = False
    waited: float = 0.0  # for the last batch, in seconds
    _pass: Iterator[StepBatch] | None = None

    def __next__(self) -> StepBatch:
        """Return the next batch, and store the seconds spent waiting for it in `waited`."""
        activity.mark(LOADING)
        asked_at = time.perf_counter()
        try:
            if self._pass is None:
                others = set(multiprocessing.active_children())
                self._pass = self._start()
                self._workers = set(multiprocessing.active_children()) - others
                _defer_worker_errors()
            _check_alive(self._workers)
            batch = self._receive(self._pass)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or they would keep the workers from `close`
            raise
        self.waited = time.perf_counter() - asked_at
        activity.mark(WAITING)
        if batch is None:
            raise StopIteration
        if isinstance(batch, FlexBertError):
            raise batch
        return batch

    def _receive(self, batches: Iterator[StepBatch]) -> StepBatch | FlexBertError | None:
        """Return the next batch, or None at the end. A broken connection to a worker is reported as its death."""
        try:
            return next(batches, None)
        except (ConnectionError, EOFError, FileNotFoundError) as error:  # as when it dies while handing a batch over
            broken = error
        # Outside the `except`, or the death would have a connection's error as its cause, and pass for an outage.
        for worker in self._workers:
            worker.join(timeout=1 / len(self._workers))
        _check_alive(self._workers)
        raise broken

    def seek(self, steps: Iterable[int]) -> None:
        """Discard the prefetched batches, and continue with `steps`."""
        self.close()
        self.steps = steps

    def close(self) -> None:
        """Stop the workers. The next batch is then the first again."""
        if self._pass is not None:
            self._pass = None  # torch ends its workers when their iterator goes
            for worker in self._workers:  # one that is stuck ignores torch's SIGTERM, and Python would wait for it
                worker.kill()

    def _start(self) -> Iterator[StepBatch]:
        """Start a torch `DataLoader` over `steps`, and return its iterator."""
        # Seek before forking, so that the workers share the result instead of each working it out.
        self.batches.plan.samples(next(iter(self.steps)))
        workers = self.config.num_workers
        ahead = self.config.prefetch_factor or 2
        if not all(source.is_plain for source in self.batches.plan.sources.values()):
            ahead = max(ahead, _STEPS_AHEAD_OF_FETCHES // max(1, workers))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            return iter(
                DataLoader(
                    self.batches,
                    batch_size=None,
                    sampler=self.steps,
                    collate_fn=_to_shared_memory,
                    num_workers=workers,
                    prefetch_factor=ahead if workers else None,
                    timeout=self.config.timeout if workers else 0,
                    multiprocessing_context="fork" if workers else None,
                    worker_init_fn=partial(_start_worker, os.getpid()),
                    pin_memory=self.pin_memory and self.config.pin_memory,
                    generator=torch.Generator(),  # or it would draw from the one that dropout uses
                )
            )


def _to_shared_memory(batch: Any) -> StepBatch | FlexBertError:
    """Move a worker's batch to shared memory. Left to torch, that happens in a thread that swallows its error."""
    try:
        if get_worker_info():
            batch.buffer.share_memory_()
    except RuntimeError as error:
        return FlexBertError(
            f"A loader worker cannot get {batch.buffer.nbytes:,} bytes of shared memory ({error!s:.200}). "
            "Enlarge /dev/shm, lift any `ulimit -f`, or set train_loader.num_workers=0 and eval_loader.num_workers=0."
        )
    return batch


def _start_worker(parent: int, worker_id: int) -> None:
    """Make a loader worker exit with the process `parent`, and not on the SIGTERM that the whole job gets."""
    follow_parent(parent, outlives_sigterm=True)


@dataclass(frozen=True)
class _OnlyWhileLoading:
    """Wraps torch's SIGCHLD handler, and suppresses its error unless a batch is being loaded."""

    handler: Callable[[int, FrameType | None], object]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except RuntimeError:
            if activity.doing == LOADING:  # otherwise `_check_alive` finds it, before the next batch
                raise


def _defer_worker_errors() -> None:
    """Make a worker's death an error only where a batch is asked for. Call it once workers have started.

    Torch raises that error from a SIGCHLD handler, inside whatever code is running. There it would pass for that
    code's own failure: a whole checkpoint would be called damaged, or a good kernel broken.
    """
    handler = signal.getsignal(signal.SIGCHLD)
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and callable(handler) and not isinstance(handler, _OnlyWhileLoading):
        signal.signal(signal.SIGCHLD, _OnlyWhileLoading(handler))


def _check_alive(workers: Iterable[BaseProcess]) -> None:
    """Raise an error if a worker has exited with a failure."""
    for worker in workers:
        code = worker.exitcode
        if code:
            how = f"was ended by a signal: {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
            raise RuntimeError(f"DataLoader worker (pid {worker.pid}) {how}.")
