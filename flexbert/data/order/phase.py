"""Compute which slice of each source a step takes, in closed form.

A phase is a run of steps under one set of data settings. A checkpoint holds the run's phases, so its
data state is a few integers, and any past step can be shown again.
"""

import math
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np

from flexbert.data.order.line import Order
from flexbert.errors import check_format

ONE_SOURCE_A_STEP = 3  # a version of the order
NEWEST_VERSION = 3

Warmup = tuple[tuple[int, int], ...]
"""Pairs of (run position, batch size): that size holds until that position."""
Shares = tuple[tuple[int, dict[str, float]], ...]
"""Pairs of (run position, weight of each source): those weights hold from that position."""


@dataclass(frozen=True)
class Bookmark:
    """Where a run left a dataset that it no longer reads."""

    fingerprint: str
    shuffle_key: str
    order: Order
    cursor: int
    window_blocks: int | None


@dataclass(frozen=True)
class DataPhase:
    """The data settings of a run of steps, and where the first of them starts."""

    order: Order
    batch_size: int
    warmup: Warmup
    shares: Shares
    fingerprints: dict[str, str]
    cursors: dict[str, int]  # each source's offset on its line, at the phase's start
    steps_before: int = 0
    position: int = 0  # the run position at the phase's start: the sum of batch size x max_seq_len
    rest: dict[str, Any] | None = None  # after a rescue: the `name` of its file, and its `epoch`
    version: int = 1  # of the mixture's order: 2 is an `Interleaving`, and in 3 the sources take turns
    windows: dict[str, int] = field(default_factory=dict)  # blocks in a source's window, if fewer than usual
    shuffle_keys: dict[str, str] = field(default_factory=dict)  # a renamed source keeps the shuffle of its old name
    bookmarks: tuple[Bookmark, ...] = ()

    def position_after(self, step: int) -> int:
        """Return the run's token budget through `step`: batch size x max_seq_len, summed over all its steps."""
        position = self.position
        steps = step - self.steps_before
        for until, size in self.warmup:
            budget = min(size, self.batch_size) * self.order.max_seq_len
            taken = min(steps, max(0, -((position - until) // budget)))
            position, steps = position + taken * budget, steps - taken
        return position + steps * self.batch_size * self.order.max_seq_len

    def batch_size_at(self, step: int) -> int:
        """Return the global batch size of `step`, in rows of `max_seq_len`. It is smaller during batch size warmup."""
        return (self.position_after(step) - self.position_after(step - 1)) // self.order.max_seq_len

    def cursors_after(self, step: int) -> dict[str, int]:
        """Return each source's stream offset after `step`: in tokens if packing, or else samples.

        It is exact in versions 1 and 3 of the order. For version 2, use `Plan.cursors_after`.
        """
        if self.version == ONE_SOURCE_A_STEP:
            return self._cursors_by_turns(step)
        position = self.position_after(step)
        unit = 1 if self.order.sequence_packing else self.order.max_seq_len
        moved = dict.fromkeys(self.cursors, Fraction(0))
        ends = [*(start for start, _ in self.shares[1:]), position]
        for (start, weights), end in zip(self.shares, ends, strict=True):
            stretch = Fraction(max(0, min(end, position) - max(start, self.position)), unit)
            total = sum(map(Fraction, weights.values()))
            for source, weight in weights.items():
                moved[source] += stretch * Fraction(weight) / total
        return {source: cursor + math.floor(moved[source]) for source, cursor in self.cursors.items()}

    def only_source_at(self, step: int) -> str | None:
        """Return the source that fills `step` under `one_source_a_step`, or else None."""
        if self.version != ONE_SOURCE_A_STEP:
            return None
        before, after = self.cursors_after(step - 1), self.cursors_after(step)
        return next(source for source in after if after[source] != before[source])

    def _cursors_by_turns(self, step: int) -> dict[str, int]:
        """Return each source's stream offset after `step`, when whole steps go to one source at a time, by weight."""
        cursors, done = dict(self.cursors), self.steps_before
        unit = self.order.max_seq_len if self.order.sequence_packing else 1
        while done < step:
            position, size = self.position_after(done), self.batch_size_at(done + 1)
            weights = [weights for start, weights in self.shares if start <= position][-1]
            ends = [end for end, _ in (*self.shares, *self.warmup) if end > position]
            steps = min([step - done, *(-((position - end) // (size * self.order.max_seq_len)) for end in ends)])
            for source, turns in _steps_by_source(weights, steps).items():
                cursors[source] += turns * size * unit
            done += steps
        return cursors

    def moved_to(self, step: int, cursors: dict[str, int] | None = None) -> "DataPhase":
        """Return the same settings, starting after `step`. Version 2 needs the `cursors` stored at that step."""
        if step == self.steps_before:
            return self
        cursors = self.cursors_after(step) if self.version != 2 else cursors
        assert cursors is not None
        return replace(self, steps_before=step, position=self.position_after(step), cursors=cursors)

    def to_dict(self) -> dict[str, Any]:
        """Return the form that checkpoints store. It omits the fields that later releases added, if unused."""
        stored = asdict(self)
        if not (self.shuffle_keys or self.bookmarks):
            del stored["shuffle_keys"], stored["bookmarks"]
        if self.version == 1 and not self.windows:  # as the first release reads it
            del stored["version"], stored["windows"]
        return stored

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "DataPhase":
        check_format("The run's data order", stored.get("version", 1), NEWEST_VERSION)
        bookmarks = tuple(Bookmark(**each | {"order": Order(**each["order"])}) for each in stored.get("bookmarks", ()))
        return cls(**{**stored, "order": Order(**stored["order"]), "bookmarks": bookmarks})


def _steps_by_source(weights: dict[str, float], steps: int) -> dict[str, int]:
    """Return how many of the first `steps` steps each source fills, in proportion to its weight.

    The source whose next step k has the least (k + 1/2) / weight goes next.
    """
    names = sorted(name for name in weights if weights[name])
    shares = np.array([weights[name] for name in names]) / math.fsum(weights.values())
    turns = np.floor(max(0, steps - len(names)) * shares + 0.5).astype(np.int64)  # no more than `steps` in all
    for _ in range(steps - turns.sum()):
        turns[np.argmin((turns + 0.5) / shares)] += 1
    return dict(zip(names, turns.tolist(), strict=True))


def batch_size_warmup(device_min: int, device_increment: int, world_size: int, full: int, tokens: int) -> Warmup:
    """Convert upstream's per-device warmup to global batch sizes, each of which lasts the same number of steps."""
    sizes = range(device_min * world_size, full, device_increment * world_size)
    device_tokens, total = math.ceil(Fraction(tokens, world_size)), sum(sizes)
    ends = [world_size * math.ceil(Fraction(device_tokens * so_far, total)) for so_far in accumulate(sizes)]
    return tuple(zip(ends, sizes, strict=True))
