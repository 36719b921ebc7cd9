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
_MARKS = {"-", "?", "n/a", "#n/a", "nan", "<na>", "null"}  # that people and tools write for no label
_MARKS_AMONG_NUMBERS = _MARKS | {"na", "none"}
_FLAGS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True}


class LabelNumbers:
    """Turns labels into their numbers. Names match whatever their letter case.

    Args:
        names: All labels, in order.
        column: The column that holds them.
        is_stated: Whether the user or the file's schema gave this order. Only then can a number stand for a name.
        renamed: The names in the training file's schema, if the user has given other names for its numbers.
    """

    def __init__(self, names: list[str], column: str, is_stated: bool, renamed: list[str] | None = None) -> None:
        self.column, self.is_stated, self.renamed = column, is_stated, renamed
        self.numbers = {unicodedata.normalize("NFC", name): number for number, name in enumerate(names)}
        if len(self.numbers) < len(names):
            raise UserError(f"The labels {quoted_list(names)} repeat a name. Correct --label-names.")
        self._by_lower_case = {name.casefold(): number for name, number in self.numbers.items()}
        self._are_words = not any(map(str.isdigit, self.numbers))
        self._has_explained_numbers = False
        self._schema: list[str] = []
        self._schema_has_names = False

    def __call__(self, row: Record, names: list[str]) -> list[int]:
        """Return the number of each of a row's labels, or NO_LABEL."""
        schema = row.class_names.get(self.column, [])
        if schema != self._schema:
            self._schema, self._schema_has_names = schema, self._matches_by_schema_name(schema)
        if self._schema_has_names and not isinstance(row.values[self.column], str):
            names = [schema[int(name)] if name.isdecimal() and int(name) < len(schema) else name for name in names]
        return [self._number(row, name) for name in names]

    def _matches_by_schema_name(self, schema: list[str]) -> bool:
        """Return whether a file's integer labels are looked up in its `schema` of names, and matched by name."""
        if all(name.casefold() in self._by_lower_case for name in schema):
            return True
        return schema != self.renamed and not _are_placeholders(schema) and not _are_placeholders(self.numbers)

    def _number(self, row: Record, name: str) -> int:
        """Return the class number of the label `name`, or NO_LABEL for a mark such as `n/a`. Raise if it is unknown."""
        number = self.numbers.get(name, self._by_lower_case.get(name.casefold()))
        if number is not None:
            return number
        if name == str(NO_LABEL) or name.casefold() in _MARKS:
            return NO_LABEL
        if name == "-1" and (self.is_stated or self.column in row.class_names):
            return NO_LABEL
        if self.is_stated and self._are_words and name.isdecimal() and int(name) < len(self.numbers):
            if not self._has_explained_numbers:
                log.info(f"{row.place}: A number stands for its place, from 0, in {quoted_list(list(self.numbers))}.")
                self._has_explained_numbers = True
            return int(name)
        raise BadRecord(
            row.place,
            f"The label {name!r} is not one of the training data's, {quoted_list(list(self.numbers))}. "
            "Correct it, or list all labels in the model's order with task.label_names or --label-names.",
        )


def _are_placeholders(names: Iterable[str]) -> bool:
    """Return whether all names are mere numbers, such as `3` or `LABEL_3`."""
    return all(re.fullmatch(r"(LABEL_)?-?\d+", name) for name in names)


def flagged_labels(row: Record, flags: dict[str, Any]) -> list[str]:
    """Return the labels that are true in a mapping such as `{"spam": 1, "ham": 0}`; `["-100"]` if any flag is -1."""
    values = {}
    for name, flag in flags.items():
        values[name] = re.sub(r"\.0*$", "", str(flag).strip().lower())
        if values[name] not in (*_FLAGS, "-1"):
            raise BadRecord(row.place, f"The label '{name}' is {flag!r:.40}. Write 1 if the row has it, or else 0.")
    if "-1" in values.values():
        return [str(NO_LABEL)]
    return [name for name, value in values.items() if _FLAGS[value]]


def find_label_names(
    labels: Iterable[tuple[Record, list[str]]], origin: str, column: str, by_word: bool = False
) -> list[str]:
    """Return the sorted names of the labels in the training data, given each row with its labels.

    A label that may be a mark for no label is an error. With `by_word` they are tags, among which `-` is usual.
    """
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
        more = f", as do {len(rare) - 1} others" if len(rare) > 1 else ""
        log.warning(f"{first_place[rare[0]]}: The label {rare[0]!r} occurs only once{more}. Is it a typing mistake?")
    words = [name for name in names if not re.fullmatch(r"-?\d+", name)]
    if not words:
        names.sort(key=int)
    marks = [name for name in words if name.casefold() in _MARKS_AMONG_NUMBERS]
    if len(marks) < len(words):  # among words, `none` is often a class
        marks = [] if by_word or "+" in names else [name for name in names if name.casefold() in (*_MARKS, "-1")]
    elif names[:3] == ["-1", "0", "1"]:
        marks = ["-1"]
    if not marks and len(names) - len(words) > 1 and all(counts[word] == 1 for word in words):
        marks = words  # a stray word among numbers, such as a spreadsheet's #DIV/0!
    others = [name for name in names if name not in marks]
    if marks and others:
        can_skip = marks[0].casefold() in (*_MARKS, "-1")
        fix = (
            f"To leave such rows out, pass --label-names={','.join(others)}"
            if can_skip
            else "Correct or remove such rows"
        )
        raise BadRecord(
            first_place[marks[0]],
            f"The label {marks[0]!r} may be a slip, or a mark for no label. {fix}. "
            f"If it is a class, pass --label-names={','.join(names)}.",
        )
    return names


def label_name(row: Record, label: Any) -> str:
    """Return a label as normalized text: stripped, in Unicode NFC, and `1` for `1.0`. Raise if empty or nested."""
    if label is None or label != label or not str(label).strip():
        raise BadRecord(row.place, "The label is empty. Fill it in, or remove the row.")
    if isinstance(label, dict | list | tuple) or re.match(r"""\{['"].*['"]: """, str(label)):
        raise BadRecord(row.place, f"The label {label!r:.40} is not a name or a number. Write it as one.")
    return re.sub(r"^(-?\d+)\.0*$", r"\1", unicodedata.normalize("NFC", str(label).strip()))


def quoted_list(names: list[str]) -> str:
    """Return up to ten names, quoted, for a message."""
    return ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
