"""Masks as a keyed function of the sample and the token, so that no layout can change them.

Tokens are grouped into units: single tokens, words, or spans of words. A unit's first token decides for all of it, so
every ordinary token is a target at exactly the rate.
"""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flexbert.config.data import Masking
from flexbert.data.hashing import draw
from flexbert.errors import UserError

NEW_SPAN_PROBABILITY, LONGEST_SPAN = 0.2, 10  # in words, as in SpanBERT
_UNSPACED_SCRIPTS = (
    "CJK",
    "IDEOGRAPHIC",
    "FULLWIDTH",
    "HIRAGANA",
    "KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
)


class Masked(NamedTuple):
    input_ids: np.ndarray
    target_indices: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Words:
    """A word runs from space to space. In a script that has no spaces, such as Chinese or Thai, each token is one."""

    joins_left: np.ndarray  # by token id: whether it can go on with a word
    joins_right: np.ndarray  # and whether another token can go on after it

    @classmethod
    def of(cls, backend: Any) -> "Words":
        """Find which tokens can continue a word, by decoding each after another token and looking for a space."""
        vocabulary = backend.get_vocab()
        if backend.decoder is None and type(backend.model).__name__ != "WordLevel":
            raise UserError("The tokenizer has no decoder, so its words are unknown. Add one, or set masking: tokens.")
        anchor = min(number for token, number in vocabulary.items() if token.isascii() and token.isalnum())
        pairs = backend.decode_batch([[anchor, number] for number in range(max(vocabulary.values()) + 1)])
        skipped = len(backend.decode([anchor]))
        texts = [pair[skipped:] or "\n" for pair in pairs]  # a special token has no text
        left = np.array([not (text[0].isspace() or _is_in_unspaced_script(text[0])) for text in texts])
        right = np.array([not (text[-1] == "\n" or _is_in_unspaced_script(text[-1])) for text in texts])
        suffix = getattr(backend.model, "end_of_word_suffix", None)
        if suffix:
            right[[number for token, number in vocabulary.items() if token.endswith(suffix)]] = False
        return cls(left, right)

    def starts(self, tokens: np.ndarray, position_ids: np.ndarray) -> np.ndarray:
        """Return the index in `tokens` of each word's first token."""
        starts = position_ids == 0
        starts[1:] |= ~(self.joins_right[tokens[:-1]] & self.joins_left[tokens[1:]])
        return np.flatnonzero(starts)


class Masker:
    """Chooses the MLM targets, and replaces each with the mask token or a random token, or leaves it as it is."""

    def __init__(
        self,
        vocabulary_size: int,
        mask_id: int,
        special_ids: Iterable[int],
        options: Masking | None = None,
        words: Words | None = None,
    ) -> None:
        self.vocabulary_size = vocabulary_size
        self.mask_id = mask_id
        self.options = options or Masking()
        self.words = words  # None to mask single tokens
        self._ordinary = np.ones(vocabulary_size, bool)
        self._ordinary[list(special_ids)] = False

    def __call__(
        self, tokens: np.ndarray, draws: np.ndarray, rate: float, position_ids: np.ndarray | None = None
    ) -> Masked:
        """Return the masked input ids, the targets' indices and their original ids. Special tokens are never targets.

        `draws` holds 64 random bits for each token: the top bits select it with probability `rate`, and the lowest
        16 choose its replacement.
        """
        shared = draws
        if self.words:
            assert position_ids is not None
            starts = self.words.starts(tokens, position_ids)
            if self.options.masking == "spans":
                starts = starts[_starts_a_span(draws[starts], position_ids[starts])]
            shared = np.repeat(draws[starts], np.diff(starts, append=len(tokens)))
        targets = np.flatnonzero(shared < np.uint64(min(int(rate * 2**64), 2**64 - 1)))
        targets = targets[self._ordinary[tokens[targets]]]
        labels, action = tokens[targets], shared[targets].astype(np.uint16)

        input_ids = tokens.astype(np.int32)
        input_ids[targets] = np.where(action < self.options.mask_replace_prob * 2**16, self.mask_id, labels)
        replaced = targets[action >= (1 - self.options.random_replace_prob) * 2**16]
        input_ids[replaced] = draw(draws[replaced], np.zeros_like(replaced)) % np.uint64(self.vocabulary_size)
        return Masked(input_ids, targets.astype(np.int32), labels.astype(np.int32))


def _starts_a_span(draws: np.ndarray, position_ids: np.ndarray) -> np.ndarray:
    """Return whether each word starts a span. Lengths are geometric, by bits 16 to 31 of the draws, and capped."""
    starts = (position_ids == 0) | ((draws >> np.uint64(16)).astype(np.uint16) < NEW_SPAN_PROBABILITY * 2**16)
    words = np.arange(len(starts))
    return (words - np.maximum.accumulate(words * starts)) % LONGEST_SPAN == 0


def _is_in_unspaced_script(character: str) -> bool:
    return unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)
