"""One rank's batches: read, masked and packed ahead of need by worker processes."""

import multiprocessing
import os
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from flexbert.config.data import LoaderConfig
from flexbert.data.batch import Arrays, StepBatch
from flexbert.data.collate import Collator
from flexbert.data.order.dealing import deal
from flexbert.data.order.plan import Plan
from flexbert.data.workers import check_alive, defer_deaths
from flexbert.errors import FlexBertError
from flexbert.system.processes import follow_parent
from flexbert.system.progress import LOADING, WAITING, activity

FILLER_LENGTHS = np.array([2])
_STEPS_AHEAD_OF_FETCHES = 8  # each new window of the shuffle needs a burst of new data


@dataclass(frozen=True)
class Steps:
    """The steps to train, without end."""

    first: int
    skipped: list[tuple[int, int]]  # ranges, with both ends

    def __iter__(self) -> Iterator[int]:
        return (step for step in count(self.first) if not any(low <= step <= high for low, high in self.skipped))


@dataclass
class RankBatches(Dataset[StepBatch]):
    """A rank's share of any step, by its number."""

    plan: Plan
    collate: Collator
    microbatch_size: int
    rank: int = 0
    world_size: int = 1
    one_pass: bool = False
    costs: Callable[[np.ndarray], np.ndarray] | None = None  # of documents by their lengths, if not just those

    def __getitem__(self, step: int) -> StepBatch:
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
        activity.mark(LOADING)
        asked_at = time.perf_counter()
        try:
            if self._pass is None:
                others = set(multiprocessing.active_children())
                self._pass = self._start()
                self._workers = set(multiprocessing.active_children()) - others
                defer_deaths()
            check_alive(self._workers)
            batch = next(self._pass, None)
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

    def seek(self, steps: Iterable[int]) -> None:
        """Drop the batches that were made ahead, and go on with these steps."""
        self.close()
        self.steps = steps

    def close(self) -> None:
        """The next batch is the first again."""
        if self._pass is not None:
            self._pass = None  # torch ends its workers when their iterator goes
            for worker in self._workers:  # one that is stuck ignores torch's SIGTERM, and Python would wait for it
                worker.kill()

    def _start(self) -> Iterator[StepBatch]:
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
                    collate_fn=_handed_over,
                    num_workers=workers,
                    prefetch_factor=ahead if workers else None,
                    timeout=self.config.timeout if workers else 0,
                    multiprocessing_context="fork" if workers else None,
                    worker_init_fn=partial(_start_worker, os.getpid()),
                    pin_memory=self.pin_memory and self.config.pin_memory,
                    generator=torch.Generator(),  # or it would draw from the one that dropout uses
                )
            )


def _handed_over(batch: Any) -> StepBatch | FlexBertError:
    """A worker moves it to shared memory. Left to torch, that happens in a thread that swallows its error."""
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
    follow_parent(parent, outlives_sigterm=True)
