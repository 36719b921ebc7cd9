"""A task's labels: finding their names in the training data, and numbering each record's."""

import logging
import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np

from flexbert.config.task import TaskConfig
from flexbert.data.records import BadRecord, Record
from flexbert.errors import UserError
from flexbert.finetune.cells import as_list, as_number, listed, looks_like_a_list
from flexbert.finetune.entities import are_entity_tags
from flexbert.finetune.rows import RowReader

log = logging.getLogger(__name__)

NO_LABEL = -100  # transformers' mark. That of `datasets` is -1.
SEPARATORS = "[,;|]"  # between the labels in one cell
WITH_CLASSES = ("classification", "multi_label", "token_classification")
_BITS = {"0": 0, "1": 1, "false": 0, "true": 1}
_MISSING = {"na", "n/a", "#n/a", "nan", "<na>", "null", "none", "-", "?"}


class Labels:
    """Made from the training records, which settle `task.label_names`. It then numbers the labels of any set."""

    def __init__(self, task: TaskConfig, records: list[Record]) -> None:
        self.task = task
        self.reader = RowReader(task, sep_token="")
        schema = records[0].class_names.get(task.label)
        # A number stands for a name only in an order that the user or the file has stated.
        self.has_stated_order = bool(task.label_names or schema)
        if task.kind in WITH_CLASSES:
            task.label_names = task.label_names or schema or self._find_names(records)
        self.numbers = {unicodedata.normalize("NFC", name): at for at, name in enumerate(task.label_names or [])}
        if len(self.numbers) < len(task.label_names or []):
            raise UserError(f"The labels {listing(task.label_names or [])} repeat a name. Correct --label-names.")
        self.has_numbers_for_names = False
        self.are_words = not any(map(str.isdigit, self.numbers))

    def __call__(self, records: list[Record]) -> list[np.ndarray]:
        """A record or a word with no label gets NO_LABEL; for regression, NaN."""
        if self.task.kind == "regression":
            return [np.array([self._score(record)]) for record in records]
        rows = [self._names(record) for record in records]
        if self.task.kind == "multiple_choice":
            return self._right_choices(records, [name for (name,) in rows])
        if self.task.kind == "multi_label" and _are_vectors(rows):
            return [self._vector(record, row) for record, row in zip(records, rows, strict=True)]
        found = [self._numbered(record, row) for record, row in zip(records, rows, strict=True)]
        if self.task.kind != "multi_label":
            return found
        return [row if NO_LABEL in row else np.isin(range(len(self.numbers)), row).astype(np.int32) for row in found]

    def _names(self, record: Record) -> list[str]:
        """One name; any number for multi-label; one for each word for token classification."""
        value, kind = record.values[self.task.label], self.task.kind
        if kind == "multi_label":
            names = [_name(record, each) for each in listed(record, self.task.label, SEPARATORS)]
            if value is None or any(re.fullmatch(r"0?\.\d+", name) for name in names):
                raise BadRecord(record.place, f"The label is {value!r:.40}. Give a list of names, or of 0s and 1s.")
            return names
        if kind == "token_classification":
            tags = [_name(record, tag) for tag in listed(record, self.task.label, r"\s+")]
            if len(tags) != len(words := self.reader.words(record)):
                problem = f"There are {len(words)} words and {len(tags)} tags. Give each word one tag."
                raise BadRecord(record.place, problem)
            return tags
        several = as_list(value) if kind == "classification" or isinstance(value, list) else None
        if several is None and not (kind == "classification" and looks_like_a_list(value)):
            return [_name(record, value)]
        if several is None or len(several) != 1:
            raise BadRecord(record.place, f"The label {value!r:.40} is a list. Give one, or pass --kind multi_label.")
        return [_name(record, several[0])]

    def _find_names(self, records: list[Record]) -> list[str]:
        rows = [self._names(record) for record in records]
        if self.task.kind == "multi_label" and _are_vectors(rows):
            return [str(place) for place in range(Counter(map(len, rows)).most_common(1)[0][0])]
        counts = Counter(name for row in rows for name in row if name != str(NO_LABEL))
        places: dict[str, str] = {}  # where each is first
        spellings: dict[str, str] = {}  # by what a label looks like
        for record, row in zip(records, rows, strict=True):
            for name in (name for name in row if name not in places):
                places[name] = record.place
                look = re.sub(r"^\+?0*(?=\d+$)", "", unicodedata.normalize("NFKC", name).casefold())
                if (first := spellings.setdefault(look, name)) != name:
                    raise BadRecord(record.place, f"The label {name!r} is {first!r} elsewhere. Spell it one way.")

        names = sorted(counts)
        if len(names) < 2:
            raise UserError(
                f"{self.task.train[0]} has only the labels {names}, so there is nothing to learn. "
                f"Check '{self.task.label}'."
            )
        if (rare := [name for name in counts if counts[name] == 1]) and max(counts.values()) > 2:
            others = f", as do {len(rare) - 1} others" if len(rare) > 1 else ""
            log.warning(f"{places[rare[0]]}: The label {rare[0]!r} occurs only once{others}. Is it a typing mistake?")
        words = [name for name in names if not re.fullmatch(r"-?\d+", name)]
        if words and len(words) < len(names) and all(word.casefold() in _MISSING for word in words):
            raise BadRecord(
                places[words[0]],
                f"The label {words[0]!r}, among numbers, may mean that there is none. Remove such rows; "
                f"or if it is a class, pass --label-names={','.join(names)}.",
            )
        if words:
            return names
        names.sort(key=int)
        if names[:3] == ["-1", "0", "1"]:
            doubt = (
                "The label -1 may be the mark for no label. To leave it out, pass "
                f"--label-names={','.join(names[1:])}. If it is a class, pass --label-names={','.join(names)}."
            )
            if len(names) > 3:
                raise BadRecord(places["-1"], doubt)
            log.warning(f"{places['-1']}: It is read as a class. {doubt}")  # as in negative, neutral, positive
        return names

    def _numbered(self, record: Record, names: list[str]) -> np.ndarray:
        schema, value = record.class_names.get(self.task.label, []), record.values[self.task.label]
        if schema and not isinstance(value, str) and self.numbers.keys() >= set(schema):
            # Each file numbers the classes in its own order.
            names = [schema[int(name)] if name.isdecimal() and int(name) < len(schema) else name for name in names]
        return np.array([self._number(record, name) for name in names], np.int32)

    def _number(self, record: Record, name: str) -> int:
        if name in self.numbers:
            return self.numbers[name]
        if name == str(NO_LABEL) or (name == "-1" and (self.has_stated_order or self.task.label in record.class_names)):
            return NO_LABEL
        if self.has_stated_order and self.are_words and name.isdecimal() and int(name) < len(self.numbers):
            if not self.has_numbers_for_names:
                log.info(f"{record.place}: A number stands for its place, from 0, in {listing(list(self.numbers))}.")
                self.has_numbers_for_names = True
            return int(name)
        raise BadRecord(
            record.place,
            f"The label {name!r} is not one of the training data's, {listing(list(self.numbers))}. "
            "Correct it, or list all labels in order with task.label_names or --label-names.",
        )

    def _vector(self, record: Record, row: list[str]) -> np.ndarray:
        if len(row) != len(self.numbers):
            problem = f"This 0/1 vector has {len(row)} places, and there are {len(self.numbers)} labels."
            raise BadRecord(record.place, f"{problem} Give each label one place.")
        return np.array([_BITS[bit.lower()] for bit in row], np.int32)

    def _score(self, record: Record) -> float:
        value = record.values[self.task.label]
        if value == -1 and self.task.label in record.class_names:
            return np.nan
        if (number := as_number(value)) is None:
            several = ", or pass --kind multi_label if it lists labels" if "," in str(value) else ""
            raise BadRecord(record.place, f"The label {value!r:.40} is not a number. Write it like 3.5{several}.")
        return number

    def _right_choices(self, records: list[Record], names: list[str]) -> list[np.ndarray]:
        """The labels of a set are places if all can be, so that a choice which is a number is not taken for one."""
        rows = [(record, name, self.reader.choices(record)) for record, name in zip(records, names, strict=True)]

        def is_place(name: str, choices: list[str]) -> bool:
            return name == "-1" or (name.isdecimal() and int(name) < len(choices))

        are_texts = all(name in choices for _, name, choices in rows) and not all(is_place(*row[1:]) for row in rows)
        found = []
        for record, name, choices in rows:
            if is_place(name, choices) and not are_texts:
                found.append(NO_LABEL if name == "-1" else int(name))
            elif name in choices:
                found.append(choices.index(name))
            else:
                problem = f"The label {name!r} is neither a choice nor a place from 0 to {len(choices) - 1}."
                raise BadRecord(record.place, problem)
        return list(np.array(found, np.int32)[:, None])


def check_that_it_makes_sense(task: TaskConfig, origin: str, labels: list[np.ndarray], is_training: bool) -> None:
    by_word = task.kind == "token_classification"
    if by_word and is_training and all(len(tags) == 1 for tags in labels):
        raise UserError(
            f"Each row of {origin} is one word, so none has a sentence around it. Put a blank line between "
            "sentences and pass --format conll; or, to label words alone, pass --kind classification."
        )
    distinct = len(np.unique(np.concatenate(labels) if by_word else np.stack(labels), axis=0))
    if distinct == 1:
        outcome = "there is nothing to learn" if is_training else "its scores say little"
        log.warning(f"The label is constant in {origin}, so {outcome}. Check the column '{task.label}'.")
    elif is_training and task.kind == "classification" and distinct > max(4, len(labels) / 2):
        log.warning(
            f"{origin} has {distinct:,} classes in {len(labels):,} rows: nearly a class for each row. "
            f"Check that '{task.label}' is the right column; for a quantity, pass --kind regression."
        )
    if by_word and is_training and not are_entity_tags(names := task.label_names or []) and names[0].isdigit():
        log.warning("The tags are numbers, so entities are not scored. Name them in order with --label-names.")


def class_weights(task: TaskConfig, labels: list[np.ndarray]) -> dict[str, float]:
    """One for each label, in order. For multi-label, it weighs the rows that have the label against the others."""
    names = task.label_names or []
    if task.kind not in WITH_CLASSES:
        raise UserError(f"A task of {task.kind} has no classes. Remove --class-weights (task.class_weights).")
    if isinstance(given := task.class_weights, dict):
        if unknown := [name for name in given if name not in names]:
            raise UserError(f"The class weights name {unknown[0]!r}, but the labels are {listing(names)}. Correct it.")
        return {name: given.get(name, 1.0) for name in names}
    if task.kind == "multi_label":
        counts = np.sum(labels, axis=0)
        shares = (len(labels) - counts).clip(min=1) / counts.clip(min=1)
    else:
        counts = np.bincount(np.concatenate(labels), minlength=len(names))
        shares = counts.sum() / np.count_nonzero(counts) / counts.clip(min=1)
    return dict(zip(names, np.where(counts, shares, 1).tolist(), strict=True))


def listing(names: list[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def _are_vectors(rows: list[list[str]]) -> bool:
    """As against lists of the labels 0 and 1, which differ in length and repeat neither."""
    if not all(name.lower() in _BITS for row in rows for name in row):
        return False
    return min(map(len, rows)) > 1 or any(len(set(row)) < len(row) for row in rows)


def _name(record: Record, label: Any) -> str:
    """Spreadsheets and Parquet turn 1 into 1.0, and a Mac splits é in two; each is still the same label."""
    if label is None or label != label or not str(label).strip():
        raise BadRecord(record.place, "The label is empty. Fill it in, or remove the row.")
    if isinstance(label, dict | list | tuple) or re.match(r"""\{['"].*['"]: """, str(label)):
        raise BadRecord(record.place, f"The label {label!r:.40} is not a name or a number. Write it as one.")
    return re.sub(r"^(-?\d+)\.0*$", r"\1", unicodedata.normalize("NFC", str(label).strip()))
