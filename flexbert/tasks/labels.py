"""Class labels: finding their names in the training data, and numbering each row's."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

from flexbert.data.records import BadRecord, Record
from flexbert.errors import UserError

log = logging.getLogger(__name__)

NO_LABEL = -100  # transformers' mark for a missing label. That of `datasets` is -1.
_MISSING = {"na", "n/a", "#n/a", "nan", "<na>", "null", "none", "-", "?"}


class LabelNumbers:
    """Turns labels into their numbers.

    Args:
        names: All labels, in order.
        column: The column that holds them.
        is_stated: Whether the user or the file's schema gave this order. Only then can a number stand for a name.
    """

    def __init__(self, names: list[str], column: str, is_stated: bool) -> None:
        self.column, self.is_stated = column, is_stated
        self.numbers = {unicodedata.normalize("NFC", name): number for number, name in enumerate(names)}
        if len(self.numbers) < len(names):
            raise UserError(f"The labels {quoted_list(names)} repeat a name. Correct --label-names.")
        self._are_words = not any(map(str.isdigit, self.numbers))
        self._has_explained_numbers = False

    def __call__(self, row: Record, names: list[str]) -> list[int]:
        """Return the number of each of a row's labels, or NO_LABEL."""
        schema = row.class_names.get(self.column, [])
        if schema and not isinstance(row.values[self.column], str) and self.numbers.keys() >= set(schema):
            # Each file numbers the classes in its own order.
            names = [schema[int(name)] if name.isdecimal() and int(name) < len(schema) else name for name in names]
        return [self._number(row, name) for name in names]

    def _number(self, row: Record, name: str) -> int:
        if name in self.numbers:
            return self.numbers[name]
        if name == str(NO_LABEL) or (name == "-1" and (self.is_stated or self.column in row.class_names)):
            return NO_LABEL
        if self.is_stated and self._are_words and name.isdecimal() and int(name) < len(self.numbers):
            if not self._has_explained_numbers:
                log.info(f"{row.place}: A number stands for its place, from 0, in {quoted_list(list(self.numbers))}.")
                self._has_explained_numbers = True
            return int(name)
        raise BadRecord(
            row.place,
            f"The label {name!r} is not one of the training data's, {quoted_list(list(self.numbers))}. "
            "Correct it, or list all labels in order with task.label_names or --label-names.",
        )


def find_label_names(labels: Iterable[tuple[Record, list[str]]], origin: str, column: str) -> list[str]:
    """Return the sorted names of the labels in the training data, given each row with its labels."""
    counts = Counter[str]()
    first_place: dict[str, str] = {}
    spellings: dict[str, str] = {}  # the first label with each normalized spelling
    for row, names in labels:
        counts.update(name for name in names if name != str(NO_LABEL))
        for name in (name for name in names if name not in first_place):
            first_place[name] = row.place
            normalized = re.sub(r"^\+?0*(?=\d+$)", "", unicodedata.normalize("NFKC", name).casefold())
            other = spellings.setdefault(normalized, name)
            if other != name:
                raise BadRecord(row.place, f"The label {name!r} is {other!r} elsewhere. Spell it one way.")

    names = sorted(counts)
    if len(names) < 2:
        raise UserError(f"{origin} has only the labels {names}, so there is nothing to learn. Check '{column}'.")
    rare = [name for name in counts if counts[name] == 1]
    if rare and max(counts.values()) > 2:
        others = f", as do {len(rare) - 1} others" if len(rare) > 1 else ""
        log.warning(f"{first_place[rare[0]]}: The label {rare[0]!r} occurs only once{others}. Is it a typing mistake?")
    words = [name for name in names if not re.fullmatch(r"-?\d+", name)]
    if words and len(words) < len(names) and all(word.casefold() in _MISSING for word in words):
        raise BadRecord(
            first_place[words[0]],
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
            raise BadRecord(first_place["-1"], doubt)
        log.warning(f"{first_place['-1']}: It is read as a class. {doubt}")  # as in negative, neutral, positive
    return names


def label_name(row: Record, label: Any) -> str:
    """Return a label as text, the same whether a spreadsheet saved 1 as 1.0, or a Mac split é in two."""
    if label is None or label != label or not str(label).strip():
        raise BadRecord(row.place, "The label is empty. Fill it in, or remove the row.")
    if isinstance(label, dict | list | tuple) or re.match(r"""\{['"].*['"]: """, str(label)):
        raise BadRecord(row.place, f"The label {label!r:.40} is not a name or a number. Write it as one.")
    return re.sub(r"^(-?\d+)\.0*$", r"\1", unicodedata.normalize("NFC", str(label).strip()))


def quoted_list(names: list[str]) -> str:
    """Return up to ten names, quoted, for a message."""
    return ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
