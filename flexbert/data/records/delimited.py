"""Read CSV and TSV.

A CSV is quoted as Python's `csv` quotes it. A TSV may be quoted in that way too, or its quotation marks may be text, as
in GLUE's files. The first row that fits only one of those readings decides. If none does, the user must.
"""

import csv
import logging
import math
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from flexbert.data.records.inputs import InputFile
from flexbert.data.records.lines import Line, numbered_lines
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

_TITLE_LINES = 20  # how far down the header may be
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+\.?\d*")
_RETURN = "\ud800"  # stands in for a carriage return in a text, which `csv` would take for the end of the row


def read_delimited(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    """Yield a record for each row of a CSV or TSV. Skip repeated headers, and refuse a final row of totals."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    table = _find_header(file, options)
    names: list[str] = []
    for name in table.names:
        names.append(free_name(name, names))
    places = {name: names.index(column) for name, column in match_columns(names, options).items()}
    header = [name.strip().casefold() for name in table.names]

    place, row = "", list[str]()
    for found in table.rows():
        if isinstance(found, BadRecord):
            yield found
            continue
        place, row = found
        if len(header) > 1 and [field.strip().casefold() for field in row] == header:
            log.info(f"{place} repeats the column names, and is left out.")
            continue
        yield Record(place, {name: row[at] for name, at in places.items() if at < table.width or any(row[at : at + 1])})
    if any(_TOTAL.fullmatch(field.strip()) for field in row) and table.is_total(row):
        raise BadRecord(place, "This is a spreadsheet's total of the rows above it. Remove it.")


@dataclass
class _Table:
    file: InputFile
    options: ReadOptions
    header_lines: int  # up to and including the header
    delimiter: str
    names: list[str]

    @cached_property
    def width(self) -> int:
        """The number of columns, without the nameless ones that spreadsheets add at the end."""
        return max((at + 1 for at, name in enumerate(self.names) if name.strip()), default=1)

    def rows(self) -> Iterator[tuple[str, list[str]] | BadRecord]:
        """Yield ("file, line N", fields) for each row that is not blank, or a `BadRecord` for a malformed one."""
        source, returned = islice(_lines(self.file, self.options), self.header_lines, None), deque[Line]()

        def next_line() -> Line | None:
            return returned.popleft() if returned else next(source, None)

        for number, line in iter(next_line, None):
            place = f"{self.file.url}, line {number}"
            if isinstance(line, BadRecord):
                yield line
                continue
            if not line.strip(" \t\r\n\xa0" + self.delimiter):
                continue
            is_quoted = '"' in line and self._is_quoted
            row, more = self._split_quoted(line, iter(next_line, None)) if is_quoted else (self._split_plain(line), [])
            if not self._fits(row):
                returned.extendleft(reversed(more))
                yield BadRecord(place, self._describe_bad_row(row))
            else:
                yield next((each for _, each in more if isinstance(each, BadRecord)), (place, row))

    def is_total(self, last: list[str]) -> bool:
        """Return whether a number in the last row is the sum of three or more above it."""
        for at in (at for at in range(self.width) if _NUMBER.fullmatch(last[at])):
            cells = (each[1][at] for each in self.rows() if not isinstance(each, BadRecord))
            numbers = [float(cell) for cell in cells if _NUMBER.fullmatch(cell) and float(cell)]
            if len(numbers) > 3 and math.isclose(sum(numbers), 2 * float(last[at]), rel_tol=1e-6):
                return True
        return False

    @cached_property
    def _is_quoted(self) -> bool:
        """Whether quotation marks enclose fields. For a TSV this reads on until a row proves it either way."""
        if self.options.quoting or self.delimiter != "\t":
            return self.options.quoting != "none"
        lines, doubt = islice(_lines(self.file, self.options), max(0, self.header_lines - 1), None), None
        for count, (number, line) in enumerate(lines):
            if isinstance(line, BadRecord) or '"' not in line:
                continue
            row, more = self._split_quoted(line, lines)
            written = [line, *(str(each) for _, each in more)]
            text = "".join(written)
            has_bare_quote = any('"' in field and '"' + field.replace('"', '""') + '"' not in text for field in row)
            fits_quoted = self._fits(row) and not has_bare_quote
            fits_plain = all(self._fits(self._split_plain(each)) for each in (written if fits_quoted else [line]))
            if fits_quoted != fits_plain:
                return fits_quoted
            is_escaped = any('"' in field for field in row)
            ends_differ = written[-1].endswith("\r\n") and not line.endswith("\r\n")
            if fits_quoted and (is_escaped or ends_differ or (count == 0 and self.header_lines)):
                return True
            doubt = doubt or number
        raise BadRecord(
            f"{self.file.url}, line {doubt}",
            "These quotation marks may enclose a field, or be part of the text. If pandas, Python's csv or a "
            "spreadsheet wrote the file, pass --quoting csv. If each line is a row as it stands, pass --quoting none.",
        )

    def _split_plain(self, line: str) -> list[str]:
        """Split a line at the delimiter, treating quotation marks as text."""
        fields = line.removesuffix("\n").removesuffix("\r").split(self.delimiter)
        return [field.lstrip(" ") for field in fields] if self._is_spaced else fields

    def _split_quoted(self, line: str, lines: Iterator[Line]) -> tuple[list[str], list[Line]]:
        """Parse the quoted row that starts with `line`. Return its fields ([] if bad), and the further lines read."""
        more: list[Line] = []

        def feed() -> Iterator[str]:
            """Yield lines for `csv.reader`, hiding inner carriage returns. Record the further ones in `more`."""
            yield line[:-2].replace("\r", _RETURN) + line[-2:]
            for entry in lines:
                more.append(entry)
                text = entry[1] if isinstance(entry[1], str) else "\n"
                yield text[:-2].replace("\r", _RETURN) + text[-2:]

        try:
            row = next(csv.reader(feed(), delimiter=self.delimiter, skipinitialspace=self._is_spaced, strict=True))
        except csv.Error:
            row = []
        return [field.replace(_RETURN, "\r") for field in row], more

    @cached_property
    def _is_spaced(self) -> bool:
        """Whether the header has a space after each delimiter, and nowhere else around its names."""
        return len(self.names) > 1 and all(name == " " + name.strip() for name in self.names[1:])

    def _fits(self, row: list[str]) -> bool:
        """Return whether a row has a field for every named column, and only blank ones beyond the header."""
        return len(row) >= self.width and not "".join(row[len(self.names) :]).strip()

    def _describe_bad_row(self, row: list[str]) -> str:
        if not row:
            fix = 'Close the quote, and in a quoted field write " as "". If quotes are text, pass --quoting none.'
            return f"This row cannot be split. {fix}"
        fix = f"Quote any field that holds {self.delimiter!r}" + ", and pass --quoting csv" * (self.delimiter == "\t")
        return f"This row has {len(row)} fields, and the header {self.width}. {fix}."


def _lines(file: InputFile, options: ReadOptions) -> Iterator[Line]:
    """Yield the lines with their endings. A lone carriage return ends a line only if one ends the first."""
    with file.open_text(options.encoding, newline="") as text:
        newline = "" if text.readline(MAX_RECORD_CHARACTERS).endswith("\r") else "\n"
    with file.open_text(options.encoding, newline) as text:
        yield from numbered_lines(file, text)


def _find_header(file: InputFile, options: ReadOptions) -> _Table:
    """Return the table whose header is the first line to name all wanted columns."""

    def split(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line.replace("\r", "")], delimiter=delimiter), [])

    delimiters = "\t,;|" if file.format == "tsv" else ",;\t|"
    start = list(islice(_lines(file, options), _TITLE_LINES))
    lines = {number: line for number, line in start if isinstance(line, str) and line.strip()}
    first_number, first = next(iter(lines.items()), (0, ""))
    if options.header:
        problem = missing_column(options.header, options)
        if problem:
            raise BadRecord(file.url, problem)
        fitting = (each for each in delimiters if len(split(first, each)) == len(options.header))
        delimiter = delimiters[0] if delimiters[0] in first else next(fitting, delimiters[0])
        return _Table(file, options, 0, delimiter, list(options.header))

    for number, line in lines.items():
        # With no column to look for, only a delimiter that occurs can be the right one.
        for delimiter in delimiters if options.wanted else sorted(delimiters, key=lambda each: each not in line):
            names = split(line, delimiter)
            if missing_column(names, options):
                continue
            folded = [name.strip().casefold() for name in names]
            twice = [name for name in options.wanted if folded.count(name.casefold()) > 1]
            if twice:
                raise BadRecord(f"{file.url}, line {number}", f"Two columns are named '{twice[0]}'. Rename one.")
            if number > first_number:
                if not first.startswith("sep=") and sum(map(bool, split(first, delimiter))) >= len(names):
                    problem = f"This line may be a title or a row, since line {number} names the columns. Remove it."
                    raise BadRecord(f"{file.url}, line {first_number}", problem)
                log.info(f"{file.url}: The header is on line {number}, so the title above it is left out.")
            return _Table(file, options, number, delimiter, names)

    if start and isinstance(start[0][1], BadRecord):
        raise start[0][1]
    if not first:
        raise BadRecord(file.url, "The file is empty.")
    names = max((split(first, each) for each in (delimiters if file.format == "csv" else "\t")), key=len)
    example = [*options.wanted, *(f"other{number}" for number in range(len(options.wanted) + 1, len(names) + 1))]
    hint = f"If the file has no header row, name its columns in order, as in --columns {','.join(example[:8])}."
    raise BadRecord(f"{file.url}, line {first_number}", f"{missing_column(names, options)} {hint}")
