"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from flexbert.data.records.inputs import InputFile
from flexbert.data.records.lines import numbered_lines
from flexbert.data.records.quotes import Line, RowSplitter
from flexbert.data.records.record import (
    MAX_RECORD_CHARACTERS,
    BadRecord,
    ReadOptions,
    Record,
    free_name,
    match_columns,
    missing_column,
)

log = logging.getLogger(__name__)

_SAMPLE_CHARACTERS = 1 << 20
_TITLE_LINES = 20  # how far down the header may be
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)


class _Header(NamedTuple):
    lines: int  # up to and including it
    delimiter: str
    names: list[str]


def read_delimited(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    with file.open_text(options.encoding) as text:
        lines = numbered_lines(file, text)
        sample = list(_sample(lines))
        readable = [line if isinstance(line, str) else "\n" for _, line in sample]
        header = _find_header(file, readable, options, [line for _, line in sample])
        if titles := sum(bool(line.strip(" \n" + header.delimiter)) for line in readable[: max(0, header.lines - 1)]):
            log.warning(f"{file.url}: The header is on line {header.lines}, so {titles} lines above it are left out.")
        names = _distinct(header.names)
        places = {name: names.index(column) for name, column in match_columns(names, options).items()}

        splitter = RowSplitter(file.url, readable[header.lines :], header.delimiter, header.names)
        place, row, folded_names = "", list[str](), _folded(header.names)
        for found in splitter.rows(islice(chain(sample, lines), header.lines, None)):
            if isinstance(found, BadRecord):
                yield found
                continue
            place, row = found
            if row[0].strip().casefold() == folded_names[0] and _folded(row) == folded_names:
                log.info(f"{place} repeats the column names, and is left out.")
                continue
            filled = {name: at for name, at in places.items() if at < splitter.named or any(row[at : at + 1])}
            yield Record(place, {name: row[at] for name, at in filled.items()})
        if any(_TOTAL.fullmatch(field.strip()) for field in row):
            log.warning(f"{place} looks like a spreadsheet's total, and is read as a row. If it is one, remove it.")


def _sample(lines: Iterator[Line]) -> Iterator[Line]:
    size = 0
    for number, line in lines:
        yield number, line
        size += len(str(line))
        if size > _SAMPLE_CHARACTERS or isinstance(line, BadRecord):
            return


def _folded(names: list[str]) -> list[str]:
    return [name.strip().casefold() for name in names]


def _distinct(names: list[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        taken[free_name(name, taken)] = None
    return list(taken)


def _find_header(file: InputFile, lines: list[str], options: ReadOptions, sample: list[Any]) -> _Header:
    delimiters = "\t,;|" if file.format == "tsv" else ",;\t|"

    def split(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter), [])

    first = next((line for line in lines if line.strip()), "")
    if options.header:
        if problem := missing_column(options.header, options):
            raise BadRecord(file.url, problem)
        fitting = (each for each in delimiters if len(split(first, each)) == len(options.header))
        delimiter = delimiters[0] if delimiters[0] in first else next(fitting, delimiters[0])
        return _Header(0, delimiter, list(options.header))

    for number, line in enumerate(lines[:_TITLE_LINES], start=1):
        for delimiter in delimiters:
            if not missing_column(names := split(line, delimiter), options):
                if twice := [name for name in options.wanted if _folded(names).count(name.casefold()) > 1]:
                    raise BadRecord(f"{file.url}, line {number}", f"Two columns are named '{twice[0]}'. Rename one.")
                return _Header(number, delimiter, names)
    if sample and isinstance(sample[-1], BadRecord) and len(sample) <= _TITLE_LINES:
        raise sample[-1]
    if not first:
        raise BadRecord(file.url, "The file is empty.")
    names = max((split(first, each) for each in (delimiters if file.format == "csv" else "\t")), key=len)
    example = [*options.wanted, *(f"other{number}" for number in range(len(options.wanted) + 1, len(names) + 1))]
    hint = f"If the file has no header row, name its columns in order, as in --columns {','.join(example[:8])}."
    raise BadRecord(f"{file.url}, line {lines.index(first) + 1}", f"{missing_column(names, options)} {hint}")
