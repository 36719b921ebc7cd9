"""Read the texts of a set of inputs, and filter them by conditions such as `language=en,de` or `metadata.score>=3`."""

import json
import logging
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal, InvalidOperation
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from flexbert.config.prepare import TextInputs
from flexbert.data.cells import as_list
from flexbert.data.pairs import Pair, pair_in
from flexbert.data.records import BadRecord, InputFile, ReadOptions, Record, read_records
from flexbert.data.records.lines import is_unicode
from flexbert.data.records.record import MAX_RECORD_CHARACTERS, TOO_LONG
from flexbert.errors import UserError

log = logging.getLogger(__name__)

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_WARNINGS_SHOWN = 5


class Condition:
    """A condition on a record's column. It answers alike whether a file holds the value typed or as text."""

    def __init__(self, text: str) -> None:
        match = re.fullmatch(r"\s*([^<>=!]*[^<>=!\s])\s*(==?|!=|[<>]=?)\s*(?![<>=\s])(.*?)\s*", text)
        if not match:
            raise UserError(f"{text!r} is not a condition. Write it in quotes, as 'language=en,de' or 'score>=3'.")
        self.column, self.sign, wanted = match.groups()
        self.text = "".join(match.groups())
        self.values = [_comparable(value.strip().strip("'\"")) for value in wanted.split(",")]
        if self.sign in _ORDERS and (len(self.values) > 1 or not isinstance(self.values[0], Decimal)):
            raise UserError(f"{text!r} must compare with one number, as in '{self.column}{self.sign}0.5'.")

    @property
    def columns(self) -> tuple[str, str]:
        """The columns to read, since a name with dots may be a column's own or a path into one."""
        return self.column, self.column.split(".")[0]

    def holds(self, record: Record) -> bool:
        """Return whether the record meets the condition. A list does if any item does; for `!=`, if all do."""
        found = self._value_in(record)
        items = as_list(found)
        if items is None or (isinstance(found, str) and _comparable(found) in self.values):
            items = [found]
        verdicts = [self._matches(record, item) for item in items or [None]]
        return any(verdicts) != (self.sign == "!=")

    def _matches(self, record: Record, found: Any) -> bool:
        """Return whether one value meets the comparison. `!=` is tested as `=`, and `holds` negates it."""
        if isinstance(found, list | dict | bytes):
            raise BadRecord(record.place, f"The column '{self.column}' holds {found!r:.40}, which is not one value.")
        value = _comparable(found)
        if self.sign not in _ORDERS:
            return value in self.values
        if value and isinstance(value, str):
            raise BadRecord(record.place, f"The column '{self.column}' holds {found!r:.40}, which is not a number.")
        return value != "" and _ORDERS[self.sign](value, self.values[0])

    def _value_in(self, record: Record) -> Any:
        """Return the value of the condition's column, following a dotted name into nested objects."""
        value: Any = record.values
        for key in [self.column] if self.column in value else self.column.split("."):
            if value is None:
                break
            if not isinstance(value, dict) or key not in value:
                raise BadRecord(record.place, f"There is no column '{self.column}'. Name the right one.")
            value = value[key]
        return value


def _comparable(value: Any) -> Decimal | str:
    """Return a value as a number if it reads as one, or else as text. Any missing value is the empty text."""
    if isinstance(value, float) and 0 < abs(value) < 1 << 23 and float(np.float32(value)) == value:
        value = np.float32(value)  # so that a 0.9 that was stored in 32 bits is not 0.89999998
    text = "" if value is None or value != value else str(value).strip().casefold()
    try:
        number = Decimal({"true": "1", "false": "0"}.get(text, text))
    except InvalidOperation:
        return text
    return text if number.is_nan() else number  # `nan` is also the code of a language


class Dropped(NamedTuple):
    """Stands in for a record that is left out, so that every record is counted."""

    reason: str  # the name of its count


class Filter(NamedTuple):
    """`--keep` or `--drop`, with its condition."""

    action: str
    condition: Condition

    def __str__(self) -> str:
        return f"{self.action} {self.condition.text}"


Text = str | np.ndarray | Pair | Dropped  # an array holds token ids
BAD = Dropped("bad")


def read_texts(
    files: Iterable[InputFile],
    settings: TextInputs,
    filters: Sequence[Filter] = (),
    takes_ids: bool = False,
    pairs: bool = False,
) -> Iterator[Text]:
    """Yield one item for each record: its text, or why it is left out.

    Args:
        files: What to read.
        settings: How to read it.
        filters: The conditions that decide which records are left out.
        takes_ids: Whether a record may hold token ids in place of text.
        pairs: Whether the records are queries with their documents.
    """
    options = ReadOptions(
        wanted=() if pairs else (settings.text,),
        keeps_others=pairs,
        optional=(*(name for each in filters for name in each.condition.columns), *["attention_mask"] * takes_ids),
        header=settings.columns,
        encoding=settings.encoding,
        format=settings.format,
        text_unit=settings.text_unit,
        quoting=settings.quoting,
        text_fallback="input_ids" if takes_ids and not pairs else None,
    )
    skipped = 0
    for file in files:
        for record in read_records(file, options):
            try:
                yield _text_of(record, settings.text, filters, takes_ids, pairs)
            except BadRecord as problem:
                if not settings.skip_bad:
                    raise UserError(f"{problem} To skip and count such records, pass --skip-bad.") from None
                skipped += 1
                if skipped <= _WARNINGS_SHOWN:
                    log.warning(f"Skipping {problem}")
                yield BAD


def _text_of(record: Record | BadRecord, column: str, filters: Sequence[Filter], takes_ids: bool, pairs: bool) -> Text:
    """Return a record's text, token ids or pair, or `Dropped` if it is filtered out or empty. Raise if it is bad."""
    if isinstance(record, BadRecord):
        raise record
    for each in filters:
        if each.condition.holds(record) == (each.action == "drop"):
            return Dropped(str(each))
    if pairs:
        pair = pair_in(record, {"query": None if column == "text" else column})
        if sum(map(len, pair.texts)) > MAX_RECORD_CHARACTERS:
            raise BadRecord(record.place, TOO_LONG)
        return pair
    text = record.values[column]
    if takes_ids and isinstance(text, list) and set(map(type, text)) <= {int}:
        mask = record.values.get("attention_mask") or [1] * len(text)
        return np.array(list(compress(text, mask)), np.int64)
    if not isinstance(text, str):
        raise BadRecord(record.place, f"The column '{column}' holds {text!r:.40}, which is not text.")
    if len(text) > MAX_RECORD_CHARACTERS:
        raise BadRecord(record.place, TOO_LONG)
    if not is_unicode(text):
        raise BadRecord(record.place, "The text holds half of a surrogate pair, which is not Unicode.")
    return text if text and not text.isspace() else Dropped("empty")


def bytes_of(text: str | np.ndarray | Pair) -> bytes:
    """Return the bytes by which a text, token array or pair is hashed."""
    if isinstance(text, Pair):
        return json.dumps(text).encode()
    return text.encode() if isinstance(text, str) else text.tobytes()


def in_batches(texts: Iterable[Text], characters: int) -> Iterator[list[Text]]:
    """Group `texts` into lists of about `characters` characters."""
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        parts = text.texts if isinstance(text, Pair) else [] if isinstance(text, Dropped) else [text]
        size += 16 + sum(map(len, parts))
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
