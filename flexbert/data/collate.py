"""From a list of samples to the arrays of a masked-LM microbatch."""

from typing import Protocol, cast

import numpy as np

from flexbert.config.data import DatasetConfig
from flexbert.data.batch import Arrays
from flexbert.data.hashing import draw, key_of
from flexbert.data.masking import Masker
from flexbert.data.order.line import names_of
from flexbert.data.order.plan import Plan
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.errors import UserError


def stream_layout(lengths: np.ndarray) -> Arrays:
    cu_seqlens = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    position_ids = np.arange(cu_seqlens[-1], dtype=np.int32) - np.repeat(cu_seqlens[:-1], lengths)
    return {"cu_seqlens": cu_seqlens, "position_ids": position_ids}


class Collator(Protocol):
    def __call__(self, samples: np.ndarray, step: int) -> Arrays: ...
    def filler(self, lengths: np.ndarray, with_targets: bool = False) -> Arrays: ...


class MaskedLMCollator:
    def __init__(self, plan: Plan, masker: Masker, dataset: DatasetConfig) -> None:
        self.plan = plan
        self.files = [cast(NoStreamingDataset, plan.sources[name]).files for name in plan.names]
        self.masker = masker
        self.dataset = dataset

    def __call__(self, samples: np.ndarray, step: int) -> Arrays:
        layout = stream_layout(samples["length"])
        tokens = self._read(samples)
        if tokens.min() < 0 or tokens.max() >= self.masker.vocabulary_size:
            raise self._unknown_token(samples, tokens, layout["cu_seqlens"])
        keys = np.repeat(self._mask_keys(samples), samples["length"])
        rate = self.dataset.masking_rate(self.plan.phase.position_after(step - 1))
        masked = self.masker(tokens, keys, layout["position_ids"], rate)
        return {**self._cut_at_separators(layout, tokens), **masked._asdict()}

    def filler(self, lengths: np.ndarray, with_targets: bool = False) -> Arrays:
        """A microbatch of made-up documents. Without targets, it has no weight."""
        layout = stream_layout(lengths)
        tokens = np.full(lengths.sum(), self.masker.mask_id)
        targets = np.arange(int(with_targets * self.dataset.mlm_probability * len(tokens)))
        return {**layout, "input_ids": tokens, "target_indices": targets, "labels": tokens[targets]}

    def _read(self, samples: np.ndarray) -> np.ndarray:
        pieces = [np.empty(0, np.int64)] * len(samples)
        starts = (samples["piece"].astype(np.int64) * self.plan.phase.order.max_seq_len).tolist()
        lengths = samples["length"].tolist()
        for number in np.unique(samples["source"]):
            places = np.flatnonzero(samples["source"] == number)
            files = self.files[number]
            for place, document in zip(places.tolist(), files.read(samples["index"][places]), strict=True):
                pieces[place] = document[starts[place] : starts[place] + lengths[place]]
                if len(pieces[place]) < lengths[place]:
                    raise UserError(
                        f"{self._locate(samples[place])} is shorter than the index says. The shard is "
                        "damaged or has changed: restore it, or delete the flexbert-index folder beside it."
                    )
        return np.concatenate(pieces, dtype=np.int64, casting="unsafe")

    def _cut_at_separators(self, layout: Arrays, tokens: np.ndarray) -> Arrays:
        if self.dataset.eos_token_id is not None:
            starts = np.flatnonzero(tokens == self.dataset.eos_token_id) + 1
        elif self.dataset.bos_token_id is not None:
            starts = np.flatnonzero(tokens == self.dataset.bos_token_id)
        else:
            return layout
        return stream_layout(np.diff(np.union1d(layout["cu_seqlens"], starts)))

    def _mask_keys(self, samples: np.ndarray) -> np.ndarray:
        seed, names = self.plan.phase.order.shuffle_seed, self.plan.names
        passes = list(zip(samples["source"].tolist(), samples["epoch"].tolist(), strict=True))
        key_of_pass = {(source, epoch): key_of("masks", seed, names[source], epoch) for source, epoch in set(passes)}
        return draw(np.array([key_of_pass[each] for each in passes]), names_of(samples))

    def _unknown_token(self, samples: np.ndarray, tokens: np.ndarray, cu_seqlens: np.ndarray) -> UserError:
        at = np.flatnonzero((tokens < 0) | (tokens >= self.masker.vocabulary_size))[0]
        sample = samples[np.searchsorted(cu_seqlens, at, side="right") - 1]
        return UserError(
            f"{self._locate(sample)} holds the token id {tokens[at]}, but the tokenizer's vocabulary has "
            f"{self.masker.vocabulary_size} tokens. Set tokenizer_name to the tokenizer that made this data."
        )

    def _locate(self, sample: np.void) -> str:
        return self.files[sample["source"]].locate(int(sample["index"]))
