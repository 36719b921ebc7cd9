"""Masks as a keyed function of the sample and the token, so that no layout can change them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from flexbert.data.hashing import draw


class Masked(NamedTuple):
    input_ids: np.ndarray
    target_indices: np.ndarray
    labels: np.ndarray


class Masker:
    """Of the targets, 80% become the mask token, 10% a random token, and 10% stay as they are."""

    def __init__(self, vocabulary_size: int, mask_id: int, special_ids: Iterable[int]) -> None:
        self.vocabulary_size = vocabulary_size
        self.mask_id = mask_id
        self._ordinary = np.ones(vocabulary_size, bool)
        self._ordinary[list(special_ids)] = False

    def __call__(self, tokens: np.ndarray, draws: np.ndarray, rate: float) -> Masked:
        """`draws` has 64 random bits for each token."""
        targets = np.flatnonzero(draws < np.uint64(min(int(rate * 2**64), 2**64 - 1)))
        targets = targets[self._ordinary[tokens[targets]]]
        labels, chosen = tokens[targets], draws[targets]

        # The top bits chose the targets. The lowest 16 choose what happens to each.
        action = chosen.astype(np.uint16)
        input_ids = tokens.astype(np.int32)
        input_ids[targets] = np.where(action < 0.8 * 2**16, self.mask_id, labels)
        replaced = np.flatnonzero(action >= 0.9 * 2**16)
        input_ids[targets[replaced]] = draw(chosen[replaced], np.zeros_like(replaced)) % np.uint64(self.vocabulary_size)
        return Masked(input_ids, targets.astype(np.int32), labels.astype(np.int32))
