"""From a list of samples to the arrays of a microbatch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np

from flexbert.config.data import DatasetConfig
from flexbert.data.batch import Arrays
from flexbert.data.hashing import draw, key_of
from flexbert.data.order.line import names_of
from flexbert.data.order.plan import Plan
from flexbert.data.pairs import is_packed
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.errors import UserError


def stream_layout(lengths: np.ndarray) -> Arrays:
    """Return `cu_seqlens` and `position_ids` for sequences of these lengths, packed end to end."""
    cu_seqlens = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    position_ids = np.arange(cu_seqlens[-1], dtype=np.int32) - np.repeat(cu_seqlens[:-1], lengths)
    return {"cu_seqlens": cu_seqlens, "position_ids": position_ids}


class Collator(Protocol):
    """Makes the arrays of a microbatch: of a step's samples, or of made-up documents."""

    def __call__(self, samples: np.ndarray, step: int) -> Arrays: ...
    def filler(self, lengths: np.ndarray) -> Arrays: ...


@dataclass(frozen=True)
class Documents:
    """A microbatch's documents, end to end, as an objective's `collate` gets them."""

    tokens: np.ndarray
    cu_seqlens: np.ndarray  # where each document starts, and where the last one ends
    position_ids: np.ndarray
    draws: np.ndarray  # 64 random bits for each token, keyed by its document and epoch, so no layout changes them
    mask_rate: float  # the dataset's `mlm_probability`, by its schedule

    def random(self, stream: int = 0) -> np.ndarray:
        """Return a reproducible number in [0, 1) for each token. Each `stream` is independent of the others."""
        return (draw(self.draws, np.full(len(self.draws), stream + 1)) >> np.uint64(11)) * 2.0**-53


class DocumentCollator:
    """Reads documents' tokens from the shards, and calls the objective's `collate` for inputs and labels."""

    def __init__(
        self, plan: Plan, dataset: DatasetConfig, vocabulary_size: int, collate: Callable[[Documents], Arrays]
    ) -> None:
        self.plan = plan
        self.files = [cast(NoStreamingDataset, plan.sources[name]).files for name in plan.names]
        self.dataset = dataset
        self.vocabulary_size = vocabulary_size
        self.collate = collate

    def __call__(self, samples: np.ndarray, step: int) -> Arrays:
        """Return the arrays of one microbatch. `samples` are `SAMPLE` records; `step` sets the masking rate."""
        layout = stream_layout(samples["length"])
        tokens = self._read(samples)
        if tokens.min() < 0 or tokens.max() >= self.vocabulary_size:
            raise self._unknown_token(samples, tokens, layout["cu_seqlens"])
        draws = draw(np.repeat(self._mask_keys(samples), samples["length"]), layout["position_ids"])
        rate = self.dataset.masking_rate(self.plan.phase.position_after(step - 1))
        arrays = self._run_objective_collate(tokens, self._cut_at_separators(layout, tokens), draws, rate)
        if self.dataset.streams and "target_indices" in arrays:
            arrays["target_sources"] = np.repeat(samples["source"], samples["length"])[arrays["target_indices"]]
        return arrays

    def filler(self, lengths: np.ndarray) -> Arrays:
        """Return the arrays of a dummy microbatch: random tokens, in documents of these lengths."""
        draws = draw(key_of("filler"), np.arange(lengths.sum()))
        tokens = (draws % np.uint64(self.vocabulary_size)).astype(np.int64)
        return self._run_objective_collate(tokens, stream_layout(lengths), draws, self.dataset.mlm_probability)

    def _run_objective_collate(self, tokens: np.ndarray, layout: Arrays, draws: np.ndarray, rate: float) -> Arrays:
        arrays = self.collate(Documents(tokens, layout["cu_seqlens"], layout["position_ids"], draws, rate))
        if "labels" not in arrays:
            raise UserError("An objective's collate must give `labels`, with a row for each target.")
        return layout | arrays

    def _read(self, samples: np.ndarray) -> np.ndarray:
        """Return the token ids of `samples` end to end, and check their lengths against the index."""
        pieces = [np.empty(0, np.int64)] * len(samples)
        longest = self.plan.phase.order.max_seq_len
        starts = (samples["piece"].astype(np.int64) * longest).tolist()
        lengths = samples["length"].tolist()
        for number in np.unique(samples["source"]):
            places = np.flatnonzero(samples["source"] == number)
            files = self.files[number]
            for place, document in zip(places.tolist(), files.read(samples["index"][places]), strict=True):
                pieces[place] = document[starts[place] : starts[place] + longest]
                found = len(pieces[place])
                if found != lengths[place]:
                    raise UserError(
                        f"{self._locate(samples[place])} is {'shorter' if found < lengths[place] else 'longer'} than "
                        "the index says. Restore the shard if it is damaged, or else delete the flexbert-index folder."
                    )
        return np.concatenate(pieces, dtype=np.int64, casting="unsafe")

    def _cut_at_separators(self, layout: Arrays, tokens: np.ndarray) -> Arrays:
        """Return `layout` with a new sequence after each `eos_token_id`, or else at each `bos_token_id`, if set."""
        if self.dataset.eos_token_id is not None:
            starts = np.flatnonzero(tokens == self.dataset.eos_token_id) + 1
        elif self.dataset.bos_token_id is not None:
            starts = np.flatnonzero(tokens == self.dataset.bos_token_id)
        else:
            return layout
        return stream_layout(np.diff(np.union1d(layout["cu_seqlens"], starts)))

    def _mask_keys(self, samples: np.ndarray) -> np.ndarray:
        """Return a 64-bit masking seed for each sample, from the shuffle seed and its source, epoch and document."""
        seed, names = self.plan.phase.order.shuffle_seed, self.plan.names
        passes = list(zip(samples["source"].tolist(), samples["epoch"].tolist(), strict=True))
        key_of_pass = {(source, epoch): key_of("masks", seed, names[source], epoch) for source, epoch in set(passes)}
        return draw(np.array([key_of_pass[each] for each in passes]), names_of(samples))

    def _unknown_token(self, samples: np.ndarray, tokens: np.ndarray, cu_seqlens: np.ndarray) -> UserError:
        """Return the error that names the first sample with a token id outside the vocabulary."""
        at = np.flatnonzero((tokens < 0) | (tokens >= self.vocabulary_size))[0]
        sample = samples[np.searchsorted(cu_seqlens, at, side="right") - 1]
        if is_packed(self.files[sample["source"]].read(np.array([sample["index"]]))[0]):
            return UserError(f"{self._locate(sample)} is a pair. Name an objective that learns from pairs.")
        return UserError(
            f"{self._locate(sample)} holds the token id {tokens[at]}, but the tokenizer's vocabulary has "
            f"{self.vocabulary_size} tokens. Set tokenizer_name to the tokenizer that made this data."
        )

    def _locate(self, sample: np.void) -> str:
        """Return the sample's shard and row as text, for an error message."""
        return self.files[sample["source"]].locate(int(sample["index"]))
