"""A labelled set, tokenized and held in memory, as a source for the data loader."""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from flexbert.config.data import ReadingOrder
from flexbert.data.batch import Arrays
from flexbert.data.storage.index import IndexInMemory
from flexbert.tasks.rows import Rows

_WINDOW_OVERLAP = 0.25


class Example(NamedTuple):
    """The tokens of one row, or of one window of a long row."""

    sequences: list[np.ndarray]  # one for each text or pair of texts; each is [2, tokens]: ids and token types
    positions: np.ndarray = np.empty(0, np.int32)  # the task's own: words' first tokens, or tokens' offsets in a text
    was_cut: bool = False

    @property
    def length(self) -> int:
        return sum(sequence.shape[1] for sequence in self.sequences)


def window_starts(length: int, window: int) -> np.ndarray:
    """Return the start of each window of `window` tokens, overlapping by at least a quarter, over `length` tokens."""
    last = max(0, length - window)
    return np.array([*range(0, last, max(1, int(window * (1 - _WINDOW_OVERLAP)))), last])


def padded_indices(counts: list[int]) -> np.ndarray:
    """Return the items' flat indices as [groups, largest count], padded with -1: [2, 1] gives [[0, 1], [2, -1]]."""
    exists = np.arange(max(counts)) < np.array(counts)[:, None]
    return np.where(exists, exists.cumsum().reshape(exists.shape) - 1, -1)


class RaggedArray:
    """Many small arrays in one buffer. They share a type, and differ only in their first dimension."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._ends = array("q", [0])
        self._template = np.empty(0)

    def append(self, values: np.ndarray) -> None:
        if not self._buffer:
            self._template = values
        self._buffer += values.astype(self._template.dtype, casting="same_kind", copy=False).tobytes()
        self._ends.append(len(self._buffer))

    def concatenated(self) -> np.ndarray:
        return self._as_array(self._buffer)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._as_array(self._buffer[self._ends[index] : self._ends[index + 1]])

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def _as_array(self, content: bytearray) -> np.ndarray:
        """View bytes as an array with the dtype and the trailing dimensions of the stored arrays."""
        return np.frombuffer(content, self._template.dtype).reshape(-1, *self._template.shape[1:])


class Examples:
    """The examples and labels of one set.

    Args:
        rows: The records that they were made from.
        labelled: Each example, after its row's number and before its label.
        label_names: The names that the labels' numbers stand for. They are part of the fingerprint.
        also_scored_by: Returns any other content that decides the scores, for the fingerprint.
    """

    is_plain = True  # nothing has to be fetched
    reading: ReadingOrder  # which a corpus has in its config

    def __init__(
        self,
        rows: Rows,
        labelled: Iterable[tuple[int, Example, np.ndarray]],
        label_names: list[str] | None,
        also_scored_by: Callable[[Rows], bytes],
    ) -> None:
        self.rows, self.origin = rows, rows.origin
        self.labels = RaggedArray()
        self.row_numbers = array("i")
        self.cut_count = 0
        self._sequences, self._positions, self._first_sequence = RaggedArray(), RaggedArray(), array("i", [0])
        lengths = array("I")
        digest = hashlib.blake2b(repr(label_names).encode(), digest_size=8)
        for row_number, example, label in labelled:
            for sequence in example.sequences:
                self._sequences.append(sequence.T)
            self._first_sequence.append(len(self._sequences))
            self._positions.append(example.positions)
            self.labels.append(label)
            self.row_numbers.append(row_number)
            self.cut_count += example.was_cut
            lengths.append(example.length)
            digest.update(b"".join(each.tobytes() for each in (*example.sequences, _float64_to_float32(label))))
        digest.update(also_scored_by(rows))
        self.fingerprint = digest.hexdigest()
        self.index = IndexInMemory(np.array(lengths), self.fingerprint)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, number: int) -> Example:
        sequences = range(self._first_sequence[number], self._first_sequence[number + 1])
        return Example([self._sequences[index].T for index in sequences], self._positions[number])

    def __iter__(self) -> Iterator[Example]:
        return (self[number] for number in range(len(self)))

    @property
    def sequence_counts(self) -> np.ndarray:
        """The number of sequences in each example."""
        return np.diff(self._first_sequence)

    @property
    def labelled_rows(self) -> int:
        """The number of input rows that gave at least one example."""
        return len(np.unique(self.row_numbers))

    def by_row(self, numbers: Iterable[int]) -> dict[int, list[int]]:
        """Group example indices by the index of the input row that they are windows of."""
        return {row: list(windows) for row, windows in groupby(sorted(numbers), self.row_numbers.__getitem__)}


@dataclass
class ExampleCollator:
    """Makes microbatches of one set's examples. `model_inputs` is the task's method of that name."""

    examples: Examples
    model_inputs: Callable[[list[Example]], Arrays]
    max_seq_len: int

    def __post_init__(self) -> None:
        self._template = int(np.lexsort((self.examples.index.lengths, -self.examples.sequence_counts))[0])

    def __call__(self, samples: np.ndarray, step: int) -> Arrays:
        numbers = samples["index"].tolist()
        return self._arrays([self.examples[number] for number in numbers], numbers)

    def filler(self, lengths: np.ndarray) -> Arrays:
        """Return a dummy microbatch with about these lengths in tokens, made of padded copies of one real example."""
        template = self.examples[self._template]

        def padded(length: int) -> Example:
            """Return the template example, padded with zeros to about `length` tokens over all its sequences."""
            share = min(length // len(template.sequences), self.max_seq_len)
            sequences = [np.pad(each, [(0, 0), (0, max(0, share - each.shape[1]))]) for each in template.sequences]
            return template._replace(sequences=sequences)

        return self._arrays([padded(length) for length in lengths.tolist()], [self._template] * len(lengths))

    def _arrays(self, examples: list[Example], numbers: list[int]) -> Arrays:
        """Return the model's inputs for `examples`, with the labels and ids of the set's examples `numbers`."""
        labels = _float64_to_float32(np.concatenate([self.examples.labels[number] for number in numbers]))
        return self.model_inputs(examples) | {"labels": labels, "example_ids": np.array(numbers)}


def _float64_to_float32(labels: np.ndarray) -> np.ndarray:
    """Narrow real-valued labels to 32 bits. Scores use all 64."""
    return labels.astype(np.float32) if labels.dtype == np.float64 else labels
