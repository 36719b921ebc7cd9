"""The documents of every step of a run."""

import hashlib
from typing import Any

import numpy as np

from flexbert.config.data import DEFAULT_SOURCE, LoaderConfig
from flexbert.data.order.line import Line, Order
from flexbert.data.order.mixture import Size, shares_of
from flexbert.data.order.phase import DataPhase, Shares, Warmup
from flexbert.data.order.unseen import UnseenDocuments
from flexbert.data.sources import Sources
from flexbert.errors import UserError


def order_of(loader: LoaderConfig, rows_an_epoch: int = 0) -> Order:
    dataset = loader.dataset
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
    return {name: Size(*source.index.block_totals(order.cut).sum(axis=1).tolist()) for name, source in sources.items()}


def first_phase(
    loader: LoaderConfig, sources: Sources, batch_size: int, warmup: Warmup = (), subset: int = 0
) -> DataPhase:
    """The phase that a new run with this config starts in."""
    order = order_of(loader, subset * batch_size)
    shares: Shares = ((0, dict.fromkeys(sources, 1.0)),)
    if len(sources) > 1:
        shares = shares_of(loader.dataset, sizes_of(sources, order), order.sequence_packing)
    return DataPhase(
        order=order,
        batch_size=batch_size,
        warmup=warmup,
        shares=shares,
        fingerprints={name: source.index.meta.fingerprint for name, source in sources.items()},
        cursors=dict.fromkeys(sources, 0),
    )


class Plan:
    """Random access to the steps of one phase."""

    def __init__(self, sources: Sources, phase: DataPhase, unseen: UnseenDocuments | None = None) -> None:
        self.sources = sources
        self.phase = phase
        self.names = sorted(sources)
        self.lines = [line_of(name, sources, phase, unseen) for name in self.names]

    def samples(self, step: int, *, one_pass: bool = False) -> np.ndarray:
        """The global batch of a step, counted from 1."""
        starts = self.phase.cursors_after(step - 1)
        stops = self.phase.cursors_after(step)
        if self.phase.rest and DEFAULT_SOURCE in self.sources:
            self._check_unseen(starts[DEFAULT_SOURCE], self.phase.rest)
        parts = []
        for number, line in enumerate(self.lines):
            stop = min(stops[line.source], line.epoch_size) if one_pass else stops[line.source]
            parts.append(line.take(starts[line.source], stop))
            parts[-1]["source"] = number
        return np.concatenate(parts)

    def digest(self, samples: np.ndarray) -> str:
        return hashlib.blake2b("\0".join(self.names).encode() + samples.tobytes(), digest_size=8).hexdigest()

    def progress_by_source(self, step: int) -> dict[str, float]:
        """Without packing, tokens are reckoned from the mean length."""
        cursors, figures = self.phase.cursors_after(step), {}
        for line in self.lines:
            cursor = cursors[line.source]
            packed = self.phase.order.sequence_packing
            figures[f"data/{line.source}/tokens"] = cursor if packed else cursor * line.tokens // line.samples
            figures[f"data/{line.source}/epochs"] = cursor / line.epoch_size
        return figures

    def epochs_after(self, step: int) -> float:
        cursors = self.phase.cursors_after(step)
        return sum(cursors[name] for name in self.names) / sum(line.epoch_size for line in self.lines)

    def steps_in_one_pass(self) -> int:
        row = self.phase.order.max_seq_len if self.phase.order.sequence_packing else 1
        return -(-sum(line.epoch_size for line in self.lines) // (self.phase.batch_size * row))

    def _check_unseen(self, cursor: int, named: dict[str, Any]) -> None:
        line = self.lines[self.names.index(DEFAULT_SOURCE)]
        if line.unseen is None and cursor // line.epoch_size <= named["epoch"]:
            raise UserError(
                f"This run is still finishing upstream's epoch, and needs {named['name']} beside its checkpoint. "
                "Copy it from the folder of the first run, or set reset_data: true."
            )


def line_of(name: str, sources: Sources, phase: DataPhase, unseen: UnseenDocuments | None) -> Line:
    return Line(name, sources[name].index, phase.order, unseen if phase.rest and name == DEFAULT_SOURCE else None)
