"""Read a task's rows from users' files, and the texts, lists and numbers in their cells."""

import logging
import pickle
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, islice
from string import Formatter
from typing import Any

from flexbert.config.task import TaskConfig
from flexbert.data.cells import as_list, looks_like_a_list
from flexbert.data.records import BadRecord, InputFile, ReadOptions, Record, conll, find_inputs, read_records
from flexbert.data.records.lines import is_unicode
from flexbert.errors import UserError
from flexbert.tasks.entities import are_entity_tags

log = logging.getLogger(__name__)

SEPARATOR = "sep_token"  # in a template, it stands for the tokenizer's

_CHUNK_ROWS = 2048
_OPTIONAL = ("text_pair", "choices", "answer_start", "answer", "is_impossible")


class Rows:
    """The records of one set. They are kept compressed, since a record takes a kilobyte as Python objects."""

    def __init__(self, origin: str, records: Iterable[Record]) -> None:
        self.origin = origin
        self._chunks: list[bytes] = []
        self._count = 0
        records = iter(records)
        while chunk := list(islice(records, _CHUNK_ROWS)):
            self._chunks.append(zlib.compress(pickle.dumps(chunk), 1))
            self._count += len(chunk)
        self.first = next(iter(self))

    def subset(self, origin: str, is_kept: Iterable[bool]) -> "Rows":
        """Return the rows for which `is_kept` is true, under the name `origin`."""
        return Rows(origin, compress(self, is_kept))

    def chunks(self) -> Iterator[list[Record]]:
        """Yield the records in lists of up to 2,048, decompressing one list at a time."""
        return (pickle.loads(zlib.decompress(chunk)) for chunk in self._chunks)

    def __iter__(self) -> Iterator[Record]:
        return (record for chunk in self.chunks() for record in chunk)

    def __len__(self) -> int:
        return self._count


def read_rows(
    names: Sequence[str], options: TaskConfig, columns: Iterable[str], keep_others: bool = False
) -> Iterator[Record]:
    """Yield the records of these files. A bad record, or having none, is an error.

    Args:
        names: Files, folders, globs, URLs or datasets.
        options: Says how to read them.
        columns: The columns, or templates of columns, that every record must have.
        keep_others: Keep the records' other columns too.
    """
    wanted = list(dict.fromkeys(name for column in columns for name in columns_in(column)))
    label, label_columns = options.label, []
    if label in wanted and "," in label and label.casefold() not in column_names(names, options):
        label_columns = [name.strip() for name in label.split(",")]
        wanted = [*(name for name in wanted if name != label), *label_columns]
    lacks_empty_spans = label == "spans" and label in wanted  # Prodigy leaves out the key where there are none
    if lacks_empty_spans:
        wanted.remove(label)
    reading = _read_options(options, tuple(wanted), keep_others)

    count = rejected = 0
    for file in _find_files(names, options):
        for record in read_file(file, options.kind, reading):
            if not keep_others and _is_rejected(record, options):
                rejected += 1
                continue
            if label_columns:
                record.values[label] = {name: record.values[name] for name in label_columns}
            if lacks_empty_spans:
                record.values.setdefault(label, [])
            count += 1
            yield record
    origin = ", ".join(names)
    if rejected:
        log.warning(f"{rejected:,} rows of {origin} are left out, since their 'answer' is reject or ignore.")
    if not count:
        raise UserError(f"{origin} has no rows.")


def read_file(file: InputFile, kind: str | None, reading: ReadOptions) -> Iterator[Record]:
    """Yield the records of one file, as a task of this `kind` reads it. A bad record is an error."""
    for record in read_records(_with_detected_format(file, kind, reading), reading):
        if isinstance(record, BadRecord):
            raise record
        yield record


def column_names(names: Sequence[str], options: TaskConfig) -> set[str]:
    """Return the lower-case names of the first file's columns. Plain text and CoNLL files declare none."""
    file = _find_files(names, options)[0]
    if file.format in ("text", "fasta", "conll"):
        return set()
    reading = _read_options(options, (), keep_others=True)
    first = next(read_records(_with_detected_format(file, options.kind, reading), reading), None)
    return {name.strip().casefold() for name in first.values} if isinstance(first, Record) else set()


def _read_options(options: TaskConfig, wanted: tuple[str, ...], keep_others: bool) -> ReadOptions:
    """Return how to read the task's files: the `wanted` columns are required, and a few known ones are optional."""
    optional = (*_OPTIONAL, "spans") if options.label == "spans" else _OPTIONAL
    return ReadOptions(
        wanted, optional, options.columns, options.encoding, options.format, keep_others, quoting=options.quoting
    )


def _find_files(names: Sequence[str], options: TaskConfig) -> list[InputFile]:
    """Return the files of a set. Only the training set may take its split from a folder that has several."""
    is_training = list(names) == options.train and options.train not in options.eval.values()
    return find_inputs(names, options.format, split="train" if is_training else None, streams=False)


def _is_rejected(row: Record, options: TaskConfig) -> bool:
    """Return whether Prodigy's column `answer` says that the row's label is wrong, or that it was skipped."""
    is_marked = options.label != "answer" and row.values.get("answer") in ("reject", "ignore")
    return is_marked and "marked_rows" not in options.allow


def _with_detected_format(file: InputFile, kind: str | None, reading: ReadOptions) -> InputFile:
    """Return `file` marked as CoNLL if it is a .txt or .tsv with a word a line in blocks; else unchanged."""
    if reading.format or file.format not in ("text", "tsv") or kind not in (None, "token_classification"):
        return file
    with file.explaining_errors():
        sentences = conll.first_sentences(file, reading)
    rows = [fields for sentence in sentences for _, fields in sentence]
    is_table = len({len(fields) for fields in rows}) == 1 and len(rows[0]) > 1
    if not is_table or not 1 < len(sentences) < len(rows) - 1:
        return file
    if any(re.search(r"\s|^\[['\"]", fields[0]) for fields in rows):
        return file
    if not kind and not are_entity_tags(fields[-1] for fields in rows[1:]):
        raise UserError(
            f"{file.url} has a word on each line, and blank lines between some. If those end sentences, pass "
            "--kind token_classification. If each line is an example, pass --kind classification."
        )
    log.info(f"Reading {file.url} as CoNLL: a blank line ends a sentence.")
    return replace(file, format="conll")


def columns_in(template: str) -> list[str]:
    """Return the columns that a template such as `{title}: {body}` names. A plain name is its own column."""
    try:
        return [name for _, name, _, _ in Formatter().parse(template) if name and name != SEPARATOR] or [template]
    except ValueError as error:
        raise UserError(f"The template {template!r} is not valid: {error}.") from None


def text_in(row: Record, template: str, sep_token: str = "", allow_empty: bool = False) -> str:
    """Return the text in a column, or a template filled in from the row."""
    if template in row.values:
        return checked_text(row, template, row.values[template], allow_empty)
    values = {name: "" if value is None else value for name, value in row.values.items()}
    return checked_text(row, template, template.format_map({**values, SEPARATOR: sep_token}), allow_empty)


def checked_text(row: Record, column: str, value: Any, allow_empty: bool) -> str:
    """Return a cell's value as text, or raise an error that names its row and column."""
    if isinstance(value, list | dict | bytes) or not is_unicode(str(value)):
        raise BadRecord(row.place, f"The column '{column}' holds {value!r:.40}, which is not text.")
    text = "" if value is None or value != value else str(value)  # pandas has NaN for a missing text
    if not (text.strip() or allow_empty):
        raise BadRecord(row.place, f"The text in '{column}' is empty. Fill it in, or remove the row.")
    return text


def list_in(row: Record, column: str, separator: str) -> list[Any]:
    """Return the list in a cell, or else its text split at the regular expression `separator`."""
    value = row.values[column]
    items = as_list(value)
    if items is not None:
        return items
    if looks_like_a_list(value) and not value.startswith("[ "):  # which is a sentence's first word
        problem = f'The list in \'{column}\', {value!r:.40}, cannot be read. Write it whole, like ["a", "b"].'
        raise BadRecord(row.place, problem)
    return [part.strip() for part in re.split(separator, "" if value is None else str(value)) if part.strip()]
