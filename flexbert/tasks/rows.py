"""Read a task's rows from users' files, and the texts, lists and numbers in their cells."""

import ast
import json
import logging
import math
import pickle
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from string import Formatter
from typing import Any

from flexbert.config.task import TaskConfig
from flexbert.data.records import BadRecord, InputFile, ReadOptions, Record, conll, find_inputs, read_records
from flexbert.data.records.lines import is_unicode
from flexbert.errors import UserError
from flexbert.tasks.entities import are_entity_tags

log = logging.getLogger(__name__)

SEPARATOR = "sep_token"  # in a template, it stands for the tokenizer's

_CHUNK_ROWS = 2048
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_SCALAR = rf"{_QUOTED}|[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|True|False|None"
# NumPy puts no commas between items, and names the type of each scalar in a list.
_ITEM = re.compile(rf"\s*(?:np\.\w+\(({_SCALAR})\)|(?:np\.)?({_SCALAR})_?)(?:\s*,|\s|$)", re.DOTALL)
_BRACKETS = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*,.*|)\)|set\(()\)", re.DOTALL)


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

    def chunks(self) -> Iterator[list[Record]]:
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
    wanted = tuple(dict.fromkeys(name for column in columns for name in columns_in(column)))
    optional = ("text_pair", "choices", "answer_start")
    reading = ReadOptions(wanted, optional, options.columns, options.encoding, options.format, keeps_others=keep_others)
    is_empty = True
    for file in find_inputs(names, options.format):
        for record in read_records(_with_detected_format(file, options.kind, reading), reading):
            if isinstance(record, BadRecord):
                raise record
            is_empty = False
            yield record
    if is_empty:
        raise UserError(f"{', '.join(names)} has no rows.")


def column_names(names: Sequence[str], options: TaskConfig) -> set[str]:
    """Return the lower-case names of the first file's columns. Plain text and CoNLL files declare none."""
    file = find_inputs(names, options.format)[0]
    if file.format in ("text", "conll"):
        return set()
    reading = ReadOptions((), (), options.columns, options.encoding, options.format, keeps_others=True)
    first = next(read_records(_with_detected_format(file, options.kind, reading), reading), None)
    return {name.strip().casefold() for name in first.values} if isinstance(first, Record) else set()


def _with_detected_format(file: InputFile, kind: str | None, reading: ReadOptions) -> InputFile:
    """Recognize CoNLL files that are named .txt or .tsv."""
    if reading.format or file.format not in ("text", "tsv") or kind not in (None, "token_classification"):
        return file
    with file.explaining_errors():
        tags = conll.first_tags(file, reading)
    if not tags:
        return file
    if not kind and not are_entity_tags(tags[1:]):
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


def as_list(value: Any) -> list[Any] | None:
    """Parse a list as JSON, pandas or NumPy writes it into a cell. Return None if the cell holds no list."""
    if isinstance(value, list):
        return value
    brackets = _BRACKETS.fullmatch(value.strip()) if isinstance(value, str) else None
    if not brackets:
        return None
    with suppress(ValueError, RecursionError):
        parsed = json.loads(value)
        if isinstance(parsed, list):
            return parsed
    inside, position, items = brackets[brackets.lastindex or 0].strip(), 0, []
    with suppress(ValueError, SyntaxError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about backslashes that escape nothing
        while item := _ITEM.match(inside, position):
            items.append(ast.literal_eval(item[1] or item[2]))
            position = item.end()
    return items if position == len(inside) else None


def looks_like_a_list(value: Any) -> bool:
    """Return whether a cell was meant as a list, even one that is cut short or whose items lack their quotes."""
    return isinstance(value, str) and bool(re.match(r"""\[['"].*['"][\s,]|\[[^\]]*(,|\.\.\.)[^\]]*\]$""", value, re.S))


def as_number(value: Any) -> float | None:
    """Return a cell's value as a finite number, or None."""
    with suppress(TypeError, ValueError, OverflowError):
        number = float(value)
        return number if math.isfinite(number) else None
    return None
