"""Plan the documents of every step of a run, and carry its place in the data over a change of settings."""

import hashlib
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from flexbert.config.data import DEFAULT_SOURCE, LoaderConfig
from flexbert.data.order.line import Line, Order
from flexbert.data.order.mixture import Interleaving, shares_of, windows_of
from flexbert.data.order.phase import ONE_SOURCE_A_STEP, DataPhase, Shares, Warmup
from flexbert.data.order.unseen import UnseenDocuments
from flexbert.data.sources import Sources
from flexbert.data.storage.index import Size
from flexbert.errors import UserError

FEW_SOURCES = 8  # a new mixture of more gets version 2 of the order
_SOURCES_REPORTED = 12  # in one step


def order_of(loader: LoaderConfig, rows_an_epoch: int = 0, examples: Any = None) -> Order:
    """Return a loader's settings for shuffling and truncation. A task without a corpus takes them from `examples`.

    If `rows_an_epoch` is above 0, an epoch ends after that many rows of a batch.
    """
    dataset = loader.corpus or examples.reading
    row = dataset.max_seq_len if loader.sequence_packing else 1
    return Order(
        max_seq_len=dataset.max_seq_len,
        sequence_packing=loader.sequence_packing,
        shuffle=dataset.shuffle,
        shuffle_seed=dataset.shuffle_seed,
        long_documents=dataset.long_documents,
        epoch_limit=rows_an_epoch * row if rows_an_epoch > 0 else None,
    )


def sizes_of(sources: Sources, order: Order) -> dict[str, Size]:
    """Return the tokens and samples in one epoch of each source, after truncation or splitting to `max_seq_len`."""
    return {name: source.index.size(order.cut) for name, source in sources.items()}


def first_phase(
    loader: LoaderConfig, sources: Sources, batch_size: int, warmup: Warmup = (), subset: int = 0
) -> DataPhase:
    """Return the data settings of a new run, with every source at its start.

    Args:
        loader: The loader's config.
        sources: Its opened datasets.
        batch_size: The global batch size.
        warmup: The smaller batch sizes before that.
        subset: If above 0, the number of batches at which an epoch ends.
    """
    order = order_of(loader, subset * batch_size, next(iter(sources.values())))
    shares: Shares = ((0, dict.fromkeys(sources, 1.0)),)
    version = 1
    if len(sources) > 1:
        version = loader.dataset.order_version or (1 if len(sources) <= FEW_SOURCES else 2)
        version = ONE_SOURCE_A_STEP if loader.dataset.one_source_a_step else version
        shares = shares_of(loader.dataset, sizes_of(sources, order), order.sequence_packing)
    return DataPhase(
        order=order,
        batch_size=batch_size,
        warmup=warmup,
        shares=shares,
        fingerprints={name: source.index.meta.fingerprint for name, source in sources.items()},
        cursors=dict.fromkeys(sources, 0),
        version=version,
        windows=windows_of(shares) if version == 2 else {},
    )


class Plan:
    """Computes which samples any step takes, under one `DataPhase` (a run of steps with fixed data settings)."""

    def __init__(self, sources: Sources, phase: DataPhase, unseen: UnseenDocuments | None = None) -> None:
        self.sources = sources
        self.phase = phase
        self.names = sorted(sources)
        self.lines = [line_of(name, sources, phase, unseen) for name in self.names]
        self._merged = Interleaving(self.lines, phase) if phase.version == 2 else None
        self._epoch_size = sum(line.epoch_size for line in self.lines)

    def samples(self, step: int, *, one_pass: bool = False) -> np.ndarray:
        """Return the global batch of a step, counted from 1. With `one_pass`, nothing past the first epoch."""
        if self.phase.rest and DEFAULT_SOURCE in self.sources:
            self._check_unseen(step, self.phase.rest)
        if self._merged:
            return self._merged.samples(step)
        starts, stops = self.phase.cursors_after(step - 1), self.phase.cursors_after(step)
        parts = []
        for number, line in enumerate(self.lines):
            stop = min(stops[line.source], line.epoch_size) if one_pass else stops[line.source]
            parts.append(line.take(starts[line.source], stop))
            parts[-1]["source"] = number
        return np.concatenate(parts)

    def digest(self, samples: np.ndarray) -> str:
        """Return a hash of which samples a global batch holds, in order. It does not cover their tokens."""
        return hashlib.blake2b("\0".join(self.names).encode() + samples.tobytes(), digest_size=8).hexdigest()

    def cursors_after(self, step: int) -> dict[str, int]:
        """Return each source's exact stream offset after `step`: in tokens if packing, or else samples."""
        if not self._merged:
            return self.phase.cursors_after(step)
        return self.phase.cursors | dict(zip(self.names, self._merged.cursors_after(step).tolist(), strict=True))

    def sources_reported_at(self, step: int) -> range:
        """Return the indices of the sources whose metrics `step` logs: at most 12, in rotation."""
        turns = -(-len(self.names) // _SOURCES_REPORTED)
        return range(step % turns, len(self.names), turns)

    def progress_by_source(self, step: int) -> dict[str, float]:
        """Return the logged sources' tokens and epochs so far. Without packing, tokens come from the mean length."""
        cursors, metrics = self._approximate_cursors_after(step), dict[str, float]()
        for number in self.sources_reported_at(step):
            line, cursor = self.lines[number], cursors[number]
            packed = self.phase.order.sequence_packing
            metrics[f"data/{line.source}/tokens"] = cursor if packed else cursor * line.tokens // line.samples
            metrics[f"data/{line.source}/epochs"] = cursor / line.epoch_size
        return metrics

    def epochs_after(self, step: int) -> float:
        """Return the data read through `step`, as a multiple of the combined size of all sources."""
        return sum(self._approximate_cursors_after(step)) / self._epoch_size

    def steps_in_one_pass(self) -> int:
        """Return how many full-size steps read as much data as all sources hold, rounded up."""
        row = self.phase.order.max_seq_len if self.phase.order.sequence_packing else 1
        return -(-self._epoch_size // (self.phase.batch_size * row))

    def _approximate_cursors_after(self, step: int) -> list[int]:
        """Return each source's stream offset after `step`, to about a sample, without reading the index."""
        if self._merged:
            return self._merged.shares_after(step).tolist()
        cursors = self.phase.cursors_after(step)
        return [cursors[name] for name in self.names]

    def _check_unseen(self, step: int, named: dict[str, Any]) -> None:
        """Raise an error if `step` is in an epoch begun by upstream, and the file of its used documents is missing."""
        number = self.names.index(DEFAULT_SOURCE)
        line, cursor = self.lines[number], self._approximate_cursors_after(step - 1)[number]
        if line.unseen is None and cursor // line.epoch_size <= named["epoch"]:
            raise UserError(
                f"This run is still finishing upstream's epoch, and needs {named['name']} beside its checkpoint. "
                "Copy it from the folder of the first run, or set reset_data: true."
            )


def line_of(name: str, sources: Sources, phase: DataPhase, unseen: UnseenDocuments | None) -> Line:
    """Return the shuffled sample stream of the source `name`, under the settings of `phase`."""
    unseen = unseen if phase.rest and name == DEFAULT_SOURCE else None
    return Line(name, sources[name].index, phase.order, unseen, phase.windows.get(name), phase.shuffle_keys.get(name))


def differences(stored: DataPhase, wanted: DataPhase) -> dict[str, str]:
    """Return a description, by key, of each change of order or data that makes the stored read positions invalid."""
    before, now = asdict(stored.order), asdict(wanted.order)
    found = {key: f"{key} was {before[key]} and is now {now[key]}" for key in now if before[key] != now[key]}
    for name, fingerprint in wanted.fingerprints.items():
        if stored.fingerprints.get(name, fingerprint) != fingerprint:
            which = "" if name == DEFAULT_SOURCE else f" of the stream {name}"
            found[f"data {name}"] = (
                f"the training data{which} has changed "
                f"(its fingerprint was {stored.fingerprints[name]} and is now {fingerprint})"
            )
    return found


def carry_on(
    last: DataPhase, wanted: DataPhase, sources: Sources, unseen: UnseenDocuments | None, version: int | None = None
) -> DataPhase:
    """Return the phase that continues from the next document after `last`, with the settings of `wanted`.

    A run keeps its version of the order, unless `version` asks for another or it has just outgrown version 1.
    """
    has_outgrown = len(last.shares[0][1]) <= FEW_SOURCES < len(sources)
    if ONE_SOURCE_A_STEP in (last.version, wanted.version):
        version = wanted.version
    version = version or (2 if has_outgrown else last.version)
    new_windows = {name: blocks for name, blocks in wanted.windows.items() if version == 2 and name not in last.cursors}
    wanted = replace(wanted, rest=last.rest, version=version, windows=last.windows | new_windows)
    wanted = replace(wanted, shuffle_keys=last.shuffle_keys, bookmarks=last.bookmarks)

    cursors = last.cursors
    if last.order != wanted.order:
        cursors = {
            name: line_of(name, sources, wanted, unseen).continuing(line_of(name, sources, last, unseen), cursors[name])
            for name in sources.keys() & cursors.keys()
        }
    elif version == 2 and (last.version, last.shares) != (2, wanted.shares):
        # Version 1 leaves a cursor inside a document, which the merged line would count again.
        moved = (name for name in sources if cursors.get(name))
        cursors = cursors | {name: line_of(name, sources, last, unseen).next_start(cursors[name]) for name in moved}
    return replace(
        wanted,
        steps_before=last.steps_before,
        position=last.position,
        cursors={**wanted.cursors, **cursors},
        fingerprints={**last.fingerprints, **wanted.fingerprints},
    )
