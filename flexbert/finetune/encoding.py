"""Tokenizing a task's records."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from flexbert.config.task import TaskInputs
from flexbert.data.records import Record
from flexbert.data.tokenizer import Tokenizer, fast_backend
from flexbert.errors import UserError
from flexbert.finetune.rows import RowReader

_OVERLAP = 0.25  # of a window
_QUESTION_SHARE = 0.5  # of a window, at most


class Example(NamedTuple):
    """A record's tokens, or one window of them."""

    sequences: list[np.ndarray]  # one, or one for each choice; each [2, tokens]: ids and token types
    word_starts: np.ndarray  # for token classification: the first token of each word that this window tags
    was_cut: bool
    offsets: np.ndarray = np.empty((0, 2), np.int32)  # for a question: each token's characters in the context, or -1

    @property
    def length(self) -> int:
        return sum(sequence.shape[1] for sequence in self.sequences)


class ExampleEncoder:
    """A text past `max_seq_len` is cut. A context and, unless `cuts_words`, words to tag get windows instead."""

    def __init__(self, inputs: TaskInputs, tokenizer: Tokenizer, cuts_words: bool = False) -> None:
        self.by_word = inputs.kind == "token_classification"
        self.asks_questions = inputs.kind == "question_answering"
        self.has_windows = self.asks_questions or (self.by_word and not cuts_words)
        self.max_seq_len = inputs.max_seq_len
        self.reader = RowReader(inputs, tokenizer.sep_token or "")
        self.backend = fast_backend(tokenizer)
        if inputs.max_seq_len <= self.backend.num_special_tokens_to_add(True) + 1:
            raise UserError(f"max_seq_len is {inputs.max_seq_len}, which leaves no room for text. Raise it.")
        if not self.has_windows:
            self.backend.enable_truncation(inputs.max_seq_len)

    def __call__(self, records: list[Record]) -> list[list[Example]]:
        """Each record's example, or its windows in order."""
        rows = [self.reader.sequences(record) for record in records]
        # Words are joined by spaces, because a word after a space is another token than the word alone.
        texts = [" ".join(sequence) if self.by_word else sequence for row in rows for sequence in row]
        encodings = iter(self.backend.encode_batch(texts))
        return [self._examples(row, [next(encodings) for _ in row]) for row in rows]

    def _examples(self, row: list[Any], encodings: list[Any]) -> list[Example]:
        sequences = [np.array([each.ids, each.type_ids], np.int32) for each in encodings]
        was_cut = any(each.overflowing for each in encodings)
        if self.asks_questions:
            return list(_context_windows(sequences[0], encodings[0], self.max_seq_len))
        if not self.by_word:
            return [Example(sequences, np.empty(0, int), was_cut)]
        text = np.flatnonzero(np.equal(encodings[0].special_tokens_mask, 0))
        if not len(text):  # the tokenizer drops all of these words
            return [Example(sequences, np.zeros(len(row[0]), int), False)]
        starts = _word_starts(row[0], np.array(encodings[0].offsets)[text, 1])
        if not self.has_windows:
            return [Example(sequences, text[starts[starts < len(text)]], was_cut)]
        return list(_windows(sequences[0], text, starts.clip(max=len(text) - 1), self.max_seq_len))


def _word_starts(words: list[str], token_ends: np.ndarray) -> np.ndarray:
    """For each word, the first token that ends inside it or after it."""
    first_characters = np.cumsum([0, *(len(word) + 1 for word in words[:-1])])
    return np.searchsorted(token_ends, first_characters, side="right")


def _windows(tokens: np.ndarray, text: np.ndarray, word_starts: np.ndarray, max_seq_len: int) -> Iterator[Example]:
    """Each word is tagged once, in the window whose middle is nearest. `text` is the places of the ordinary tokens."""
    prefix, inside, suffix = np.split(tokens, [text[0], text[-1] + 1], axis=1)
    room = max_seq_len - prefix.shape[1] - suffix.shape[1]
    firsts = _window_starts(len(text), room)
    owners = np.searchsorted((firsts[:-1] + firsts[1:] + room - 1) / 2, word_starts)
    for owner in np.unique(owners):
        first = firsts[owner]
        window = np.hstack([prefix, inside[:, first : first + room], suffix])
        yield Example([window], word_starts[owners == owner] - first + prefix.shape[1], False)


def _context_windows(tokens: np.ndarray, encoding: Any, max_seq_len: int) -> Iterator[Example]:
    """Each window repeats the question."""
    parts = np.array([-1 if part is None else part for part in encoding.sequence_ids])
    special, question, context = (np.flatnonzero(parts == part) for part in (-1, 0, 1))
    offsets = np.where(parts[:, None] == 1, np.reshape(encoding.offsets, (-1, 2)), -1).astype(np.int32)
    room = max_seq_len - len(special)
    asked = question[: max(room - len(context), int(room * _QUESTION_SHARE))]
    for first in _window_starts(len(context), room - len(asked)):
        kept = np.sort(np.concatenate([special, asked, context[first : first + room - len(asked)]]))
        yield Example([tokens[:, kept]], np.empty(0, int), len(asked) < len(question), offsets[kept])


def _window_starts(length: int, room: int) -> np.ndarray:
    last = max(0, length - room)
    return np.array([*range(0, last, max(1, int(room * (1 - _OVERLAP)))), last])
