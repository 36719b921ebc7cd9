"""Naming a rank that holds the others back."""

import logging
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from flexbert.system.progress import activity
from flexbert.system.ranks import gather, rank
from flexbert.training.step import QueuedStep
from flexbert.watch import slurm

log = logging.getLogger(__name__)

SLOW_BELOW = 0.75  # of the usual rank's speed, as in nvidia-resiliency-ext
STEPS_IN_A_ROUND, ROUNDS = 8, 3  # a rank must be slow in every round, so one hiccup does not count
_LEAST_DELAY = 0.05  # of a step's time


class SlowRanks:
    """Warns of a rank that is slower than the others. Create it on all ranks.

    All ranks wait for the slowest, so their steps take equally long. It compares the time before the first wait.
    """

    def __init__(self) -> None:
        self.hosts = gather(socket.gethostname())
        self.own = {"own_seconds": 0.0, "own_tokens": 0.0}  # sent to the other ranks with the next step's metrics
        self._steps: list[np.ndarray] = []
        self._named: set[int] = set()

    def observe(self, step: QueuedStep) -> None:
        """Record every rank's time for an earlier step, which came with this one, and measure our own for this."""
        found = step.metrics.by_rank()
        self.add(found["own_seconds"], found["own_tokens"], step.seconds)
        seconds = step.forward_done.seconds_since(step.started)
        self.own = {"own_seconds": seconds, "own_tokens": float(step.batch.lengths.sum())}

    @contextmanager
    def counting(self, holds_the_others_up: bool) -> Iterator[None]:
        """Add the block's time to this rank's, if the others wait for it. It is for work between two steps."""
        started = time.perf_counter()
        yield
        self.own["own_seconds"] += (time.perf_counter() - started) * holds_the_others_up

    def add(self, own_seconds: list[float], tokens: list[float], step_seconds: float) -> None:
        """Record one step: each rank's time to the end of its last forward pass, and its tokens."""
        if rank() > 0 or len(self.hosts) == 1 or not all(tokens):
            return
        self._steps.append(np.array([own_seconds, tokens, [step_seconds] * len(tokens)]))
        if len(self._steps) == ROUNDS * STEPS_IN_A_ROUND:
            self._report_slow_ranks(
                *np.reshape(self._steps, (ROUNDS, STEPS_IN_A_ROUND, 3, -1)).sum(axis=1).swapaxes(0, 1)
            )
            del self._steps[:STEPS_IN_A_ROUND]

    def _report_slow_ranks(self, seconds: np.ndarray, tokens: np.ndarray, whole: np.ndarray) -> None:
        """Name the ranks that are slow both in total and for each token. Each argument is [rounds, ranks]."""
        speed = np.maximum(_usual(seconds) / seconds, _usual(seconds / tokens) / (seconds / tokens))
        lags = (speed < SLOW_BELOW) & (seconds - _usual(seconds) > _LEAST_DELAY * whole)
        slow = [
            each for each in range(len(self.hosts)) if lags[:, each].sum() >= (1 if each in self._named else ROUNDS)
        ]
        activity.slow_ranks = [
            f"rank {each} on {self.hosts[each]}, at {np.median(speed[:, each]):.0%} of the others' speed"
            for each in slow
        ]
        for each, text in zip(slow, activity.slow_ranks, strict=True):
            if each not in self._named:
                log.warning(f"A slow rank: {text}. Check its device's clocks and temperature, and its host's load.")
                slurm.blame([each])
        for each in self._named.difference(slow):
            log.info(f"Rank {each} on {self.hosts[each]} keeps up again.")
        self._named = set(slow)


def _usual(times: np.ndarray) -> np.ndarray:
    """Return the lower quartile over the ranks: still a healthy rank's time if one node of two is slow."""
    return np.quantile(times, 0.25, axis=1, method="lower", keepdims=True)
