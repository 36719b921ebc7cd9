"""The texts in a set of inputs."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from flexbert.config.recipe import TextInputs
from flexbert.data.prepare.conditions import Condition
from flexbert.data.records import BadRecord, InputFile, ReadOptions, Record, read_records
from flexbert.data.records.lines import is_unicode
from flexbert.data.records.record import MAX_RECORD_CHARACTERS, too_long
from flexbert.errors import UserError

log = logging.getLogger(__name__)

_WARNINGS_SHOWN = 5


class Dropped(NamedTuple):
    """It stands in for a record that is left out, so that every record is counted."""

    reason: str  # the name of its count


class Filter(NamedTuple):
    """`--keep` or `--drop`, with its condition."""

    action: str
    condition: Condition

    def __str__(self) -> str:
        return f"{self.action} {self.condition.text}"


Text = str | Dropped
BAD = Dropped("bad")


def read_texts(files: Iterable[InputFile], settings: TextInputs, filters: Sequence[Filter] = ()) -> Iterator[Text]:
    """One for each record."""
    columns = tuple({name: None for each in filters for name in each.condition.columns})
    options = ReadOptions((settings.text,), columns, settings.columns, settings.encoding, text_unit=settings.text_unit)
    skipped = 0
    for file in files:
        for record in read_records(file, options):
            try:
                yield _text_of(record, settings.text, filters)
            except BadRecord as problem:
                if not settings.skip_bad:
                    raise UserError(f"{problem} To skip and count such records, pass --skip-bad.") from None
                if (skipped := skipped + 1) <= _WARNINGS_SHOWN:
                    log.warning(f"Skipping {problem}")
                yield BAD


def _text_of(record: Record | BadRecord, column: str, filters: Sequence[Filter]) -> Text:
    if isinstance(record, BadRecord):
        raise record
    for each in filters:
        if each.condition.holds(record) == (each.action == "drop"):
            return Dropped(str(each))
    text = record.values[column]
    if not isinstance(text, str):
        raise BadRecord(record.place, f"The column '{column}' holds {text!r:.40}, which is not text.")
    if len(text) > MAX_RECORD_CHARACTERS:
        raise too_long(record.place)
    if not (text.isascii() or is_unicode(text)):
        raise BadRecord(record.place, "The text holds half of a surrogate pair, which is not Unicode.")
    return text if text and not text.isspace() else Dropped("empty")


def in_batches(texts: Iterable[Text], characters: int) -> Iterator[list[Text]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += 16 + (len(text) if isinstance(text, str) else 0)
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
