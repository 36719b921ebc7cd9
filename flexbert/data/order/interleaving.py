"""Version 2 of a mixture's order: the lines of all sources merged into one, by weighted fair queueing.

In version 1, each source rounds its part of a step to whole documents, and over thousands of sources those errors
swamp the step. Here a document is due when its source's share of the run reaches its offset. The documents are laid
end to end as they fall due, and a step takes those that start in its stretch of that one line, so it is within one
document of its budget. No source is ever more than a document from its share, which bounds the search for a step.

The order may never change, so its floats see only operations that IEEE 754 rounds alike on all machines.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flexbert.data.hashing import key_of
from flexbert.data.order.line import SAMPLE, Line
from flexbert.data.order.phase import DataPhase


class _Stretch(NamedTuple):
    """A part of the merged line."""

    samples: np.ndarray
    starts: np.ndarray  # [samples + 1] offsets on the merged line
    cursors: np.ndarray  # each source's offset on its own line, before the first sample
    exact: tuple[int, int]  # the offsets that it answers for; nearer its ends, rounding could swap two samples


class Interleaving:
    """The merged line of one phase. Its offsets, and the times when samples are due, count from its start."""

    def __init__(self, lines: Sequence[Line], phase: DataPhase) -> None:
        self.lines = lines
        self.phase = phase
        self._unit = 1 if phase.order.sequence_packing else phase.order.max_seq_len
        self._slack = (len(lines) + 2) * phase.order.max_seq_len // self._unit
        self._first = np.array([phase.cursors[line.source] for line in lines], np.int64)

        # From `_times[i]` on, each source is owed `_owed[i]` and gains `_rates[i]`.
        self._times = np.array([max(0, start - phase.position) / self._unit for start, _ in phase.shares])
        self._rates = np.array([[weights[line.source] for line in lines] for _, weights in phase.shares])
        self._rates /= [[math.fsum(rates)] for rates in self._rates]
        gains = np.diff(self._times)[:, None] * self._rates[:-1]
        self._owed = np.cumsum([[-_head_start(line) for line in lines], *gains], axis=0)
        self._stretch: _Stretch | None = None

    def samples(self, step: int) -> np.ndarray:
        start, stop = self._offset_after(step - 1), self._offset_after(step)
        stretch = self._around(start, stop)
        return stretch.samples[slice(*np.searchsorted(stretch.starts, [start, stop]))].copy()

    def cursors_after(self, step: int) -> np.ndarray:
        """Where each source's next sample starts."""
        offset = self._offset_after(step)
        stretch = self._around(offset, offset)
        taken = int(np.searchsorted(stretch.starts, offset))
        moved = np.bincount(stretch.samples["source"][:taken], np.diff(stretch.starts[: taken + 1]), len(self.lines))
        return stretch.cursors + moved.astype(np.int64)

    def shares_after(self, step: int) -> np.ndarray:
        """The same to within about a sample, with no seek."""
        return self._cursors_at(self._offset_after(step))

    def _offset_after(self, step: int) -> int:
        return (self.phase.position_after(step) - self.phase.position) // self._unit

    def _cursors_at(self, time: int) -> np.ndarray:
        """The samples that start before these offsets are due before `time`."""
        part = np.searchsorted(self._times, time, side="right") - 1
        owed = self._owed[part] + (time - self._times[part]) * self._rates[part]
        return self._first + np.ceil(np.maximum(owed, 0)).astype(np.int64)

    def _around(self, start: int, stop: int) -> _Stretch:
        if self._stretch is None:
            self._stretch = self._merge(start, stop)
        elif not self._stretch.exact[0] <= start <= stop <= self._stretch.exact[1]:
            self._stretch = self._merge(start, stop + 8 * self._slack + 4 * (stop - start))  # more steps will follow
        return self._stretch

    def _merge(self, start: int, stop: int) -> _Stretch:
        lows, highs = self._cursors_at(max(0, start - self._slack)), self._cursors_at(stop + self._slack)
        cursors = self._first.copy()
        parts, offsets, sizes = [], [], []
        for number in np.flatnonzero(highs > self._first).tolist():  # the others are not even opened
            samples, bounds = self.lines[number].spans(int(lows[number]), int(highs[number]))
            samples["source"], cursors[number] = number, bounds[0]
            parts.append(samples.view(np.uint8))  # joining structured arrays is slow
            offsets.append(bounds[:-1])
            sizes.append(bounds[1:] - bounds[:-1])

        samples = np.concatenate(parts).view(SAMPLE)
        order = np.argsort(self._due_times(samples["source"], np.concatenate(offsets)), kind="stable")
        starts = np.cumsum(np.concatenate([[(cursors - self._first).sum()], np.concatenate(sizes)[order]]))
        return _Stretch(samples[order], starts, cursors, (start, stop))

    def _due_times(self, sources: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        moved = offsets - self._first[sources]
        part = sum((owed[sources] <= moved for owed in self._owed[1:]), np.zeros_like(sources))
        return self._times[part] + (moved - self._owed[part, sources]) / self._rates[part, sources]


def _head_start(line: Line) -> float:
    """What the others get before this source's first sample. Without it, every source would be due at once."""
    fraction = (int(key_of("head start", line.order.shuffle_seed, line.source)) >> 11) / (1 << 53)
    return fraction * line.tokens / line.samples if line.order.sequence_packing else fraction
