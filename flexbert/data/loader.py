"""One rank's batches: read, masked and packed ahead of need by worker processes."""

import multiprocessing
import os
import warnings
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from flexbert.config.data import LoaderConfig
from flexbert.data.batch import StepBatch
from flexbert.data.collate import Collator
from flexbert.data.order.dealing import deal
from flexbert.data.order.plan import Plan
from flexbert.errors import FlexBertError
from flexbert.parallel import follow_parent
from flexbert.progress import LOADING, WAITING, activity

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

    def __getitem__(self, step: int) -> StepBatch:
        samples = self.plan.samples(step, one_pass=self.one_pass)
        microbatch_tokens = self.microbatch_size * self.plan.phase.order.max_seq_len
        parts = deal(samples["length"], self.world_size, microbatch_tokens)[self.rank]
        pack = partial(StepBatch.pack, step, self.plan.digest(samples), int(samples["length"].sum()))
        filler = self.collate.filler(FILLER_LENGTHS)
        try:
            microbatches = [self.collate(samples[part], step) if len(part) else filler for part in parts]
        except FlexBertError as error:
            # This rank stays in step with the others, so that it can tell them why they all stop.
            return pack([filler] * len(parts), [0] * len(parts), error)
        return pack(microbatches, [len(part) for part in parts])


@dataclass
class Loader:
    """The batches of `steps`, in order. It has no length, so that Composer keeps no epochs of its own."""

    batches: RankBatches
    steps: Iterable[int]
    config: LoaderConfig
    pin_memory: bool = False
    _pass: Generator[StepBatch, None, None] | None = None

    def __iter__(self) -> Iterator[StepBatch]:
        self._pass = self._run()
        return self._pass

    def close(self) -> None:
        if self._pass:
            self._pass.close()

    def _run(self) -> Generator[StepBatch, None, None]:
        activity.mark(LOADING)
        others = set(multiprocessing.active_children())
        batches = self._start()
        workers = set(multiprocessing.active_children()) - others
        try:
            for batch in batches:
                activity.mark(WAITING)
                yield batch
                activity.mark(LOADING)
            activity.mark(WAITING)
        finally:
            if workers:
                batches._shutdown_workers()  # type: ignore[attr-defined]
            for worker in workers:  # one that is stuck ignores torch's SIGTERM, and Python would wait for it at exit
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
                    collate_fn=lambda batch: batch,
                    num_workers=workers,
                    prefetch_factor=ahead if workers else None,
                    timeout=self.config.timeout if workers else 0,
                    multiprocessing_context="fork" if workers else None,
                    worker_init_fn=partial(_start_worker, os.getpid()),
                    pin_memory=self.pin_memory and self.config.pin_memory,
                    generator=torch.Generator(),  # or it would draw from the one that dropout uses
                )
            )


def _start_worker(parent: int, worker_id: int) -> None:
    follow_parent(parent, outlives_sigterm=True)
