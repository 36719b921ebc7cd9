"""A task's labelled examples, held in memory, as a source for the loader."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from flexbert.config.data import ReadingOrder
from flexbert.config.task import Kind, TaskConfig
from flexbert.data.records import ReadOptions, Record
from flexbert.data.storage.index import IndexInMemory
from flexbert.data.tokenizer import Tokenizer, warn_of_unused_special_tokens
from flexbert.errors import UserError
from flexbert.finetune.answers import USUAL_ANSWER_TOKENS, answers_in, best_answer, squad_scores, token_span
from flexbert.finetune.encoding import Example, ExampleEncoder
from flexbert.finetune.kinds import settle_kind
from flexbert.finetune.labels import NO_LABEL, Labels, check_that_it_makes_sense, class_weights, listing
from flexbert.finetune.metrics import score, scores_by_class
from flexbert.finetune.rows import columns_in, read_task_records, settle_question_columns
from flexbert.system.progress import phase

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
        row_labels = self._labels_of(records)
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
        digest.update(self._also_scored_by())
        self.fingerprint = digest.hexdigest()
        self.index = IndexInMemory([example.length for example in self.examples], self.fingerprint)

    @property
    def most_choices(self) -> int:
        return max(len(example.sequences) for example in self.examples)

    def target_scale(self) -> dict[str, float]:
        """The model's options that standardize a regression's labels, since an optimizer's steps suit a spread of 1."""
        labels = np.concatenate(self.labels) if self.task.kind == "regression" else np.zeros(1)
        return {"target_mean": float(labels.mean()), "target_std": float(labels.std()) if np.ptp(labels) else 1.0}

    def score(self, logits: dict[int, np.ndarray]) -> dict[str, float]:
        """From the logits of some or all examples, by their numbers."""
        groups = self.groups and [self.groups[row] for row in self._windows_by_row(logits)]
        return score(self.task, *self._by_row(logits), groups)

    def scores_by_class(self, logits: dict[int, np.ndarray]) -> dict[str, dict[str, float]]:
        return scores_by_class(self.task, *self._by_row(logits))

    def _windows_by_row(self, logits: dict[int, np.ndarray]) -> dict[int, list[int]]:
        return {row: list(windows) for row, windows in groupby(sorted(logits), self.rows.__getitem__)}

    def _by_row(self, logits: dict[int, np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The logits and the labels. A row's windows are joined again, since an entity may cross into the next."""
        rows = self._windows_by_row(logits).values()
        outputs = [np.concatenate([logits[number] for number in windows]) for windows in rows]
        return outputs, [np.concatenate([self.labels[number] for number in windows]) for windows in rows]

    def _labels_of(self, records: list[Record]) -> list[Any]:
        return self.number_labels(records)

    def _also_scored_by(self) -> bytes:
        return b""

    def _add(self, row: int, windows: list[Example], label: Any) -> None:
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


class Questions(Examples):
    """Each window of a context is labelled with the answer's first and last tokens."""

    def score(self, logits: dict[int, np.ndarray]) -> dict[str, float]:
        rows, task = self._windows_by_row(logits), self.task
        limits = task.max_answer_tokens or USUAL_ANSWER_TOKENS, bool(task.unanswerable)
        said = [
            best_answer(
                self.contexts[row], [(self.examples[each].offsets, logits[each][0]) for each in windows], *limits
            )
            for row, windows in rows.items()
        ]
        losses = [np.logaddexp.reduce(x[0], 1) - x[0, [0, 1], self.labels[number][0]] for number, x in logits.items()]
        truth = [[answer.text for answer in self.answers[row]] for row in rows]
        return {"loss": float(np.mean(losses))} | squad_scores([answer.text for answer in said], truth)

    def scores_by_class(self, logits: dict[int, np.ndarray]) -> dict[str, dict[str, float]]:
        return {}

    def _labels_of(self, records: list[Record]) -> list[Any]:
        task = self.task
        if not task.text_pair:
            raise UserError("Question answering needs a context. Name its column with --text-pair (task.text_pair).")
        self.contexts = [self.number_labels.reader.fill(record, task.text_pair) for record in records]
        self.answers = [answers_in(record, task.label, self.contexts[row]) for row, record in enumerate(records)]
        if not any(self.answers):
            raise UserError(
                f"No question of {self.origin} has an answer, as is usual in a test set. Name a labelled one."
            )
        if task.unanswerable is None:
            task.unanswerable = not all(self.answers)
        elif not (task.unanswerable or all(self.answers)):
            log.warning(f"Some questions of {self.origin} have no answer, which this model never says.")
        return self.answers

    def _also_scored_by(self) -> bytes:
        return repr(self.answers).encode()

    def _add(self, row: int, windows: list[Example], label: Any) -> None:
        self.examples += windows
        self.labels += [token_span(window.offsets, label) for window in windows]
        self.rows += [row] * len(windows)

    def _account_for(self, rows: int) -> None:
        super()._account_for(rows)
        held = {row for row, span in zip(self.rows, self.labels, strict=True) if span.any()}
        if split := sum(map(bool, self.answers)) - len(held):
            log.warning(f"{split:,} answers in {self.origin} are whole in no window. Raise --max-seq-len to hold them.")


def open_examples(
    task: TaskConfig, tokenizer: Tokenizer, begun: Begun | None = None
) -> tuple[Examples, dict[str, Examples]]:
    """The training and evaluation sets. What `task` leaves to the data is filled in."""
    warn_of_unused_special_tokens(tokenizer, "the examples")
    settle_question_columns(task.train, task, _read_options(task))
    records = _read(task.train, task)
    train = (begun and _as_begun(task, records, tokenizer, begun)) or _training_set(task, records, tokenizer)
    names = task.label_names
    log.info(f"The task is {task.kind}" + (f", with the labels {listing(names)}." if names else "."))
    if task.class_weights:
        task.class_weights = class_weights(task, train.labels)
    if isinstance(train, Questions) and not task.max_answer_tokens:
        task.max_answer_tokens = max(USUAL_ANSWER_TOKENS, 1 + int(np.diff(np.concatenate(train.labels)).max()))
    labels, encode = train.number_labels, ExampleEncoder(task, tokenizer)
    sets = {name: type(train)(files, _read(files, task), labels, encode) for name, files in task.eval.items()}
    for each in () if isinstance(train, Questions) else (train, *sets.values()):
        check_that_it_makes_sense(task, each.origin, each.labels, is_training=each is train and not begun)
    return train, sets


def open_test_set(task: TaskConfig, tokenizer: Tokenizer) -> Examples:
    """`task.train` names it. The kind and the labels are those of a finished model."""
    settle_question_columns(task.train, task, _read_options(task))
    return _training_set(task, _read(task.train, task), tokenizer)


def _read_options(task: TaskConfig) -> ReadOptions:
    wanted = (task.label, *(columns_in(task.group) if task.group else []))
    return ReadOptions(wanted, header=task.columns, encoding=task.encoding, format=task.format)


def _read(names: list[str], task: TaskConfig) -> list[Record]:
    with phase(f"Reading {', '.join(names)}"):
        return list(read_task_records(names, task, _read_options(task)))


def _training_set(task: TaskConfig, records: list[Record], tokenizer: Tokenizer, cuts_words: bool = False) -> Examples:
    settle_kind(task, records)
    kind = Questions if task.kind == "question_answering" else Examples
    return kind(task.train, records, Labels(task, records), ExampleEncoder(task, tokenizer, cuts_words))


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
