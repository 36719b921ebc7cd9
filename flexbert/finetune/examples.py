"""A task's labelled examples, held in memory, as a source for the loader."""

import hashlib
import logging
from collections.abc import Sequence

from flexbert.config.data import ReadingOrder
from flexbert.config.task import TaskConfig
from flexbert.data.records import ReadOptions, Record
from flexbert.data.storage.index import IndexInMemory
from flexbert.data.tokenizer import Tokenizer
from flexbert.finetune.encoding import Example, ExampleEncoder
from flexbert.finetune.labels import find_label_names, label_of, listing
from flexbert.finetune.rows import columns_in, read_task_records, settle_inputs
from flexbert.progress import phase

log = logging.getLogger(__name__)

_BATCH = 2048


class Examples:
    """One set of a task, tokenized."""

    is_plain = True
    reading: ReadingOrder  # which a corpus has in its config

    def __init__(self, task: TaskConfig, names: Sequence[str], records: list[Record], tokenizer: Tokenizer) -> None:
        self.origin = ", ".join(names)
        self.examples: list[Example] = []
        encode = ExampleEncoder(task, tokenizer)
        with phase(f"Tokenizing {self.origin}", len(records), "rows") as tokenizing:
            for start in range(0, len(records), _BATCH):
                self.examples += encode(records[start : start + _BATCH])
                tokenizing.advance(min(_BATCH, len(records) - start))
        if cut := sum(example.was_cut for example in self.examples):
            log.warning(
                f"{cut:,} of {len(records):,} rows in {self.origin} are cut to max_seq_len, {task.max_seq_len}."
            )

        numbers = {name: number for number, name in enumerate(task.label_names or [])}
        self.labels = [label_of(task, encode.reader, record, numbers) for record in records]
        if task.kind == "token_classification":
            self.labels = [tags[: len(each.word_starts)] for tags, each in zip(self.labels, self.examples, strict=True)]
        self.groups = [encode.reader.fill(record, task.group) for record in records] if task.group else None

        digest = hashlib.blake2b(repr(task.label_names).encode(), digest_size=8)
        for example, label in zip(self.examples, self.labels, strict=True):
            digest.update(b"".join(array.tobytes() for array in (*example.sequences, label)))
        self.index = IndexInMemory([example.length for example in self.examples], digest.hexdigest())

    @property
    def most_choices(self) -> int:
        return max(len(example.sequences) for example in self.examples)


def open_examples(task: TaskConfig, tokenizer: Tokenizer) -> tuple[Examples, dict[str, Examples]]:
    """The training and evaluation sets. What `task` leaves to the data is filled in."""

    def read(names: list[str]) -> list[Record]:
        wanted = (task.label, *(columns_in(task.group) if task.group else []))
        options = ReadOptions(wanted, header=task.columns, encoding=task.encoding)
        with phase(f"Reading {', '.join(names)}"):
            return list(read_task_records(names, task, options))

    records = read(task.train)
    settle_inputs(task, records)
    if task.kind not in ("regression", "multiple_choice"):
        task.label_names = task.label_names or find_label_names(task, records)
    log.info(
        f"The task is {task.kind}" + (f", with the labels {listing(task.label_names)}." if task.label_names else ".")
    )
    train = Examples(task, task.train, records, tokenizer)
    return train, {name: Examples(task, names, read(names), tokenizer) for name, names in task.eval.items()}
