"""Splitting a CSV or TSV into rows, so that a stray quotation mark spoils one line and never hides the next."""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from flexbert.data.records.record import BadRecord

log = logging.getLogger(__name__)

Line = tuple[int, str | BadRecord]

_HOW_TO_QUOTE = 'Close the quote; in a quoted field, write " as "".'


class _Lines(Iterator[str]):
    """Feeds `csv.reader`, and can take back the lines that a bad row has used."""

    def __init__(self, lines: Iterator[Line]) -> None:
        self.lines = lines
        self.returned: deque[Line] = deque()
        self.used: list[Line] = []

    def __next__(self) -> str:
        self.used.append(self.returned.popleft() if self.returned else next(self.lines))
        return line if isinstance(line := self.used[-1][1], str) else "\n"

    def return_all_but_the_first(self) -> None:
        self.returned.extendleft(reversed(self.used[1:]))


class RowSplitter:
    """`sample` is the file's first lines after its header, which show what a row looks like."""

    def __init__(self, origin: str, sample: list[str], delimiter: str, names: list[str]) -> None:
        self.origin, self.delimiter, self.width = origin, delimiter, len(names)
        self.named = max(at + 1 for at, name in enumerate(names) if name.strip())  # spreadsheets add empty columns
        rows = [fields for line in sample[:1000] if (fields := self._plain_row(line))]
        self.usual_kinds = [Counter(map(_kind_of, column)).most_common(1)[0][0] for column in zip(*rows, strict=True)]
        self.quoting = self._quoting(sample)

    def rows(self, numbered: Iterator[Line]) -> Iterator[tuple[str, list[str]] | BadRecord]:
        """Each row that is not blank, with its place."""
        lines, doubts = _Lines(numbered), []
        reader = csv.reader(lines, delimiter=self.delimiter, quoting=self.quoting, strict=True)
        while True:
            lines.used = []
            try:
                row, problem = next(reader), None
            except StopIteration:
                break
            except csv.Error as error:
                row, problem = [], f"This row cannot be split ({error}). {_HOW_TO_QUOTE}"
            (number, first), span = lines.used[0], len(lines.used)
            place = f"{self.origin}, line {number}"
            if span > 1 and not problem:
                likeness = self._likeness_to_rows([str(line) for _, line in lines.used], row)
                if likeness > 0.75:
                    problem = (
                        f"A quote opens here and takes in the next {span - 1} lines, which look like rows. "
                        f"{_HOW_TO_QUOTE} If they are one text, save the file as JSON Lines."
                    )
                elif likeness >= 0.5 + 1 / (2 * span) or self._has_room_for_a_row(row):
                    doubts.append(f"{place}: This row is read as one text of {span} lines")

            if problem := problem or self._misfit(row):
                lines.return_all_but_the_first()
                plain = self._plain_row(str(first)) if self.delimiter == "\t" else None
                yield (place, plain) if plain else BadRecord(place, problem)  # no spreadsheet wrote such a quote
            elif unreadable := [line for _, line in lines.used if isinstance(line, BadRecord)]:
                yield unreadable[0]
            elif any(field.strip() for field in row):
                yield place, row
        if doubts:
            others = f", and {len(doubts) - 1:,} others are like it" if len(doubts) > 1 else ""
            log.warning(f"{doubts[0]}{others}. If each line is a row, a quote is not closed there.")

    def _plain_row(self, line: str) -> list[str] | None:
        """The line's fields with quotes taken as text, if that makes a row. In prose, a space follows a comma."""
        fields = line.removesuffix("\n").split(self.delimiter)
        is_prose = self.delimiter != "\t" and any(field.startswith(" ") for field in fields[1:])
        return fields if len(fields) == self.width and line.strip() and not is_prose else None

    def _likeness_to_rows(self, lines: list[str], row: list[str]) -> float:
        """The share of a row's lines that would pass for rows by themselves."""
        others = [at for at, field in enumerate(row[: len(self.usual_kinds)]) if "\n" not in field]

        def is_like_a_row(line: str) -> bool:
            fields = self._plain_row(line) or self._closed_row(line)
            if not fields or self.width == 1:
                return False
            return self.delimiter == "\t" or all(_kind_of(fields[at]) == self.usual_kinds[at] for at in others)

        verdicts = [is_like_a_row(line) for line in lines if line.strip()]
        return sum(verdicts) / len(verdicts)

    def _has_room_for_a_row(self, row: list[str]) -> bool:
        """A field that has swallowed a row holds that row's delimiters."""
        joined = "".join(field for field in row if "\n" in field)
        return len(re.findall(f"[{self.delimiter}](?! )", joined)) >= self.width - 1

    def _closed_row(self, line: str) -> list[str] | None:
        """The same for a line that has sound quotes beside a stray one."""
        return self._plain_row(re.sub(r'"(?:[^"]|"")*"', "quoted text", line))

    def _quoting(self, sample: Iterable[str]) -> Any:
        """Spreadsheets quote the fields of a TSV. In most others, a quotation mark is just text."""
        if self.delimiter != "\t":
            return csv.QUOTE_MINIMAL
        try:
            rows = list(csv.reader(sample, delimiter="\t", strict=True))
        except csv.Error as error:  # the sample may end inside a quoted field, which `rows` can tell
            is_plain = "end of data" not in str(error) or all(self._plain_row(line) for line in sample if line.strip())
            return csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
        swallowed_a_row = any("\t" in field and "\n" in field for row in rows for field in row)
        every_line_is_a_row = all(self._plain_row(line) for line in sample if line.strip())
        return csv.QUOTE_NONE if swallowed_a_row and every_line_is_a_row else csv.QUOTE_MINIMAL

    def _misfit(self, row: list[str]) -> str | None:
        is_blank = not any(field.strip() for field in row)
        if is_blank or (len(row) >= self.named and not any(field.strip() for field in row[self.width :])):
            return None
        fix = f"Quote any field that holds {self.delimiter!r}."
        return f"This row has {len(row)} fields, and the header {self.named}. {fix}"


def _kind_of(field: str) -> str:
    if re.fullmatch(r"[-+]?[\d.]+", field := field.strip('"')):
        return "number"
    return "text" if field else "empty"
