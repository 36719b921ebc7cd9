"""The texts in a set of inputs."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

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


Text = str | np.ndarray | Dropped  # an array holds token ids
BAD = Dropped("bad")


def read_texts(
    files: Iterable[InputFile], settings: TextInputs, filters: Sequence[Filter] = (), takes_ids: bool = False
) -> Iterator[Text]:
    """Yield one item for each record: its text, or why it is left out.

    Args:
        files: What to read.
        settings: How to read it.
        filters: The conditions that decide which records are left out.
        takes_ids: Whether a record may hold token ids in place of text.
    """
    options = ReadOptions(
        wanted=(settings.text,),
        optional=(*(name for each in filters for name in each.condition.columns), *["attention_mask"] * takes_ids),
        header=settings.columns,
        encoding=settings.encoding,
        format=settings.format,
        text_unit=settings.text_unit,
        quoting=settings.quoting,
        text_fallback="input_ids" if takes_ids else None,
    )
    skipped = 0
    for file in files:
        for record in read_records(file, options):
            try:
                yield _text_of(record, settings.text, filters, takes_ids)
            except BadRecord as problem:
                if not settings.skip_bad:
                    raise UserError(f"{problem} To skip and count such records, pass --skip-bad.") from None
                if (skipped := skipped + 1) <= _WARNINGS_SHOWN:
                    log.warning(f"Skipping {problem}")
                yield BAD


def _text_of(record: Record | BadRecord, column: str, filters: Sequence[Filter], takes_ids: bool) -> Text:
    if isinstance(record, BadRecord):
        raise record
    for each in filters:
        if each.condition.holds(record) == (each.action == "drop"):
            return Dropped(str(each))
    text = record.values[column]
    if takes_ids and isinstance(text, list) and set(map(type, text)) <= {int}:
        mask = record.values.get("attention_mask") or [1] * len(text)
        return np.array(list(compress(text, mask)), np.int64)
    if not isinstance(text, str):
        raise BadRecord(record.place, f"The column '{column}' holds {text!r:.40}, which is not text.")
    if len(text) > MAX_RECORD_CHARACTERS:
        raise too_long(record.place)
    if not is_unicode(text):
        raise BadRecord(record.place, "The text holds half of a surrogate pair, which is not Unicode.")
    return text if text and not text.isspace() else Dropped("empty")


def bytes_of(text: str | np.ndarray) -> bytes:
    return text.encode() if isinstance(text, str) else text.tobytes()


def in_batches(texts: Iterable[Text], characters: int) -> Iterator[list[Text]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += 16 + (0 if isinstance(text, Dropped) else len(text))
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
