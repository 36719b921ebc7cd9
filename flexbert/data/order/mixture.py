"""Mix sources: compute their weights, and interleave them by weight into one stream (version 2 of the order).

In version 1, each source rounds its part of a step to whole documents, and over thousands of sources those errors
swamp the step. Version 2 is weighted fair queueing. A document is due when its source's share of the run reaches its
offset, documents are laid end to end as they fall due, and each step takes the next slice. So a step is within one
document of its budget, and a source within one document of its share, which bounds the search for a step.

The order may never change, so its floats see only operations that IEEE 754 rounds alike on all machines.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flexbert.config.data import DatasetConfig
from flexbert.data.hashing import key_of
from flexbert.data.order.line import SAMPLE, WINDOW_BLOCKS, Line
from flexbert.data.order.phase import DataPhase, Shares
from flexbert.data.storage.index import Size

_FEWEST_WINDOW_BLOCKS = 4


def shares_of(dataset: DatasetConfig, sizes: dict[str, Size], packed: bool) -> Shares:
    """Return the mixture's schedule, as pairs of (start in tokens, each source's weight). Weights sum to 1.

    They are fractions of the tokens if `packed`, or else of the samples.
    """
    samples = _samples_of(dataset, sizes)
    given = {name: stream.share for name, stream in (dataset.streams or {}).items() if stream.share is not None}
    tokens = given or {name: samples[name] * size.tokens / size.samples for name, size in sizes.items()}

    phases, temperature = {}, dataset.temperature
    for change in [None, *dataset.schedule]:
        if change and change.shares:
            tokens = {name: change.shares.get(name, 0.0) for name in sizes}
        temperature = (change and change.temperature) or temperature
        largest = max(tokens[name] for name in sizes)
        weights = {name: (tokens[name] / largest) ** (1 / temperature) for name in sizes}
        if not packed:
            weights = {name: weights[name] * size.samples / size.tokens for name, size in sizes.items()}
        start = change.at if change else 0
        total = sum(weights.values())
        # Rounded, so that no machine's last digit can change the order.
        phases[start] = {name: round(weight / total, 12) for name, weight in weights.items()}
    return tuple(phases.items())


def windows_of(shares: Shares) -> dict[str, int]:
    """Return how many 1,024-document blocks each source shuffles together: `WINDOW_BLOCKS` divided by weight.

    A block still makes up at most a thousandth of a step, as it does in the shuffle of a single source.
    """
    largest = {name: max(weights[name] for _, weights in shares) for name in shares[0][1]}
    return {name: max(_FEWEST_WINDOW_BLOCKS, math.ceil(share * WINDOW_BLOCKS)) for name, share in largest.items()}


def samples_in_an_epoch(dataset: DatasetConfig, sizes: dict[str, Size]) -> int:
    """Return the samples in one epoch of the mixture: `epoch_size`, or else the sum over its sources."""
    is_relative = any(stream.proportion is not None for stream in (dataset.streams or {}).values())
    counts = [size.samples for size in sizes.values()] if is_relative else _samples_of(dataset, sizes).values()
    return dataset.epoch_size or int(sum(counts))


def _samples_of(dataset: DatasetConfig, sizes: dict[str, Size]) -> dict[str, float]:
    """Return each source's unnormalized weight in samples: its `proportion`, `choose`, `repeat` x size, or size."""
    samples = {name: float(size.samples) for name, size in sizes.items()}
    for name, stream in (dataset.streams or {}).items():
        if name in samples:
            repeated = None if stream.repeat is None else stream.repeat * samples[name]
            weights = (stream.proportion, stream.choose, repeated, samples[name])
            samples[name] = next(weight for weight in weights if weight is not None)
    return samples


class _Slice(NamedTuple):
    """A slice of the interleaved stream."""

    samples: np.ndarray
    starts: np.ndarray  # [samples + 1] offsets on the merged line
    cursors: np.ndarray  # each source's offset on its own line, before the first sample
    exact: tuple[int, int]  # the offsets that it answers for; nearer its ends, rounding could swap two samples


class Interleaving:
    """Merges the sources' streams by weight into one, of which each step takes the next slice.

    Offsets count from the start of the data phase: in tokens with sequence packing, or else in samples. A sample's
    due time is the merged offset at which its source's weight entitles it to be read.
    """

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
        self._slice: _Slice | None = None

    def samples(self, step: int) -> np.ndarray:
        """Return the `SAMPLE` records of a step's global batch."""
        start, stop = self._offset_after(step - 1), self._offset_after(step)
        merged = self._cached_slice(start, stop)
        return merged.samples[slice(*np.searchsorted(merged.starts, [start, stop]))].copy()

    def cursors_after(self, step: int) -> np.ndarray:
        """Return the exact offset of each source's next sample in its own stream, after `step`."""
        offset = self._offset_after(step)
        merged = self._cached_slice(offset, offset)
        taken = int(np.searchsorted(merged.starts, offset))
        moved = np.bincount(merged.samples["source"][:taken], np.diff(merged.starts[: taken + 1]), len(self.lines))
        return merged.cursors + moved.astype(np.int64)

    def shares_after(self, step: int) -> np.ndarray:
        """Estimate each source's own stream offset after `step`, to about a sample, without reading the index."""
        return self._cursors_at(self._offset_after(step))

    def _offset_after(self, step: int) -> int:
        """Return how much of the merged stream this phase has used after `step`: tokens if packing, or else samples."""
        return (self.phase.position_after(step) - self.phase.position) // self._unit

    def _cursors_at(self, time: int) -> np.ndarray:
        """Return each source's own stream offset, by its weight, when the merged stream is at offset `time`."""
        part = np.searchsorted(self._times, time, side="right") - 1
        owed = self._owed[part] + (time - self._times[part]) * self._rates[part]
        return self._first + np.ceil(np.maximum(owed, 0)).astype(np.int64)

    def _cached_slice(self, start: int, stop: int) -> _Slice:
        """Return a slice of the merged stream that covers offsets [start, stop]. On a cache miss it reads ahead."""
        if self._slice is None:
            self._slice = self._merge(start, stop)
        elif not self._slice.exact[0] <= start <= stop <= self._slice.exact[1]:
            self._slice = self._merge(start, stop + 8 * self._slack + 4 * (stop - start))  # more steps will follow
        return self._slice

    def _merge(self, start: int, stop: int) -> _Slice:
        """Build the merged stream around offsets [start, stop], by sorting the sources' samples by their due times."""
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
        return _Slice(samples[order], starts, cursors, (start, stop))

    def _due_times(self, sources: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return the merged offset at which each sample is due, given its source and its offset in that source."""
        moved = offsets - self._first[sources]
        part = sum((owed[sources] <= moved for owed in self._owed[1:]), np.zeros_like(sources))
        return self._times[part] + (moved - self._owed[part, sources]) / self._rates[part, sources]


def _head_start(line: Line) -> float:
    """Return a seeded delay of under one mean sample, in stream offsets, so that sources do not all start at once."""
    fraction = (int(key_of("head start", line.order.shuffle_seed, line.source)) >> 11) / (1 << 53)
    return fraction * line.tokens / line.samples if line.order.sequence_packing else fraction
