"""A task's labelled examples, held in memory, as a source for the loader."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from flexbert.config.data import ReadingOrder
from flexbert.config.task import Kind, TaskConfig
from flexbert.data.records import ReadOptions, Record
from flexbert.data.storage.index import IndexInMemory
from flexbert.data.tokenizer import Tokenizer
from flexbert.errors import UserError
from flexbert.finetune.encoding import Example, ExampleEncoder
from flexbert.finetune.kinds import settle_kind
from flexbert.finetune.labels import NO_LABEL, Labels, check_that_it_makes_sense, listing
from flexbert.finetune.rows import columns_in, read_task_records
from flexbert.progress import phase

log = logging.getLogger(__name__)

_BATCH = 2048


class Begun(NamedTuple):
    """How a run that has already begun read its training data."""

    kind: Kind
    label_names: list[str] | None
    fingerprint: str


class Examples:
    """One set of a task, tokenized. A row is one example, or one for each window of its words."""

    is_plain = True
    reading: ReadingOrder  # which a corpus has in its config

    def __init__(self, names: Sequence[str], records: list[Record], labels: Labels, encode: ExampleEncoder) -> None:
        task = self.task = labels.task
        self.number_labels = labels
        self.origin = ", ".join(names)
        self.examples: list[Example] = []
        self.labels: list[np.ndarray] = []
        self.rows: list[int] = []  # each example's
        self.groups = [encode.reader.fill(record, task.group) for record in records] if task.group else None
        row_labels = labels(records)
        with phase(f"Tokenizing {self.origin}", len(records), "rows") as tokenizing:
            for start in range(0, len(records), _BATCH):
                for row, windows in enumerate(encode(records[start : start + _BATCH]), start):
                    self._add(row, windows, row_labels[row])
                tokenizing.advance(min(_BATCH, len(records) - start))
        self._account_for(len(records))

        digest = hashlib.blake2b(repr(task.label_names).encode(), digest_size=8)
        for example, label in zip(self.examples, self.labels, strict=True):
            label = label.astype(np.float32) if task.kind == "regression" else label  # as checkpoints know them
            digest.update(b"".join(array.tobytes() for array in (*example.sequences, label)))
        self.fingerprint = digest.hexdigest()
        self.index = IndexInMemory([example.length for example in self.examples], self.fingerprint)

    @property
    def most_choices(self) -> int:
        return max(len(example.sequences) for example in self.examples)

    def target_scale(self) -> dict[str, float]:
        """The model's options that standardize a regression's labels, since an optimizer's steps suit a spread of 1."""
        labels = np.concatenate(self.labels) if self.task.kind == "regression" else np.zeros(1)
        return {"target_mean": float(labels.mean()), "target_std": float(labels.std()) if np.ptp(labels) else 1.0}

    def _add(self, row: int, windows: list[Example], label: np.ndarray) -> None:
        """Whatever has no label is left out: a word, or the whole row."""
        first_word = 0
        for example in windows:
            if self.task.kind == "token_classification":
                tags = label[first_word : (first_word := first_word + len(example.word_starts))]
                own = tags[tags != NO_LABEL]
                example = Example(example.sequences, example.word_starts[tags != NO_LABEL], example.was_cut)
                is_labelled = len(own) > 0
            else:
                own = label
                is_labelled = not np.isnan(own[0]) if self.task.kind == "regression" else NO_LABEL not in own
            if is_labelled:
                self.examples.append(example)
                self.labels.append(own)
                self.rows.append(row)

    def _account_for(self, rows: int) -> None:
        used = len(set(self.rows))
        if not used:
            raise UserError(f"No row of {self.origin} has a label, as is usual in a test set. Name a labelled one.")
        if used < rows:
            log.warning(f"{rows - used:,} of {rows:,} rows in {self.origin} have no label, and are left out.")
        if cut := sum(example.was_cut for example in self.examples):
            log.warning(f"{cut:,} of {rows:,} rows in {self.origin} are cut to max_seq_len, {self.task.max_seq_len}.")
        windows = f", in {len(self.examples):,} windows" if len(self.examples) > used else ""
        log.info(f"{self.origin}: {used:,} rows{windows}")


def open_examples(
    task: TaskConfig, tokenizer: Tokenizer, begun: Begun | None = None
) -> tuple[Examples, dict[str, Examples]]:
    """The training and evaluation sets. What `task` leaves to the data is filled in."""

    def read(names: list[str]) -> list[Record]:
        wanted = (task.label, *(columns_in(task.group) if task.group else []))
        options = ReadOptions(wanted, header=task.columns, encoding=task.encoding, format=task.format)
        with phase(f"Reading {', '.join(names)}"):
            return list(read_task_records(names, task, options))

    records = read(task.train)
    train = (begun and _as_begun(task, records, tokenizer, begun)) or _training_set(task, records, tokenizer)
    names = task.label_names
    log.info(f"The task is {task.kind}" + (f", with the labels {listing(names)}." if names else "."))
    encode = ExampleEncoder(task, tokenizer)
    sets = {name: Examples(files, read(files), train.number_labels, encode) for name, files in task.eval.items()}
    for each in (train, *sets.values()):
        check_that_it_makes_sense(task, each.origin, each.labels, is_training=each is train and not begun)
    return train, sets


def _training_set(task: TaskConfig, records: list[Record], tokenizer: Tokenizer, cuts_words: bool = False) -> Examples:
    settle_kind(task, records)
    return Examples(task.train, records, Labels(task, records), ExampleEncoder(task, tokenizer, cuts_words))


def _as_begun(task: TaskConfig, records: list[Record], tokenizer: Tokenizer, begun: Begun) -> Examples | None:
    """Version 0.1.0 cut long rows of words and ignored schemas, and a run that it began keeps its data order."""
    given = task.kind, task.label_names
    task.kind, task.label_names = task.kind or begun.kind, task.label_names or begun.label_names
    for cuts_words in (False, True) if task.kind == "token_classification" else (False,):
        with suppress(UserError):
            if (train := _training_set(task, records, tokenizer, cuts_words)).fingerprint == begun.fingerprint:
                return train
    task.kind, task.label_names = given
    return None
