"""Plain text and JSON Lines."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import IO, Any

from flexbert.data.records.inputs import InputFile
from flexbert.data.records.record import MAX_RECORD_CHARACTERS, BadRecord, ReadOptions, Record, select, too_long


def numbered_lines(file: InputFile, text: IO[str]) -> Iterator[tuple[int, str | BadRecord]]:
    """A line past the size limit is reported before the rest of it is read."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARACTERS and not line.endswith("\n"):
            yield number, too_long(f"{file.url}, line {number}")
            while line and not line.endswith("\n"):
                line = text.readline(1 << 20)
        elif line.isascii() or is_unicode(line):
            yield number, line
        else:
            problem = "This is not UTF-8. Save the file as UTF-8, or name its encoding, as in --encoding cp1252."
            yield number, BadRecord(f"{file.url}, line {number}", problem)


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def read_text(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    def document_of(entry: tuple[int, str | BadRecord]) -> int:
        number, line = entry
        if options.text_unit == "paragraph":
            return isinstance(line, str) and not line.strip()
        return number if options.text_unit == "line" else 0

    with file.open_text(options.encoding) as text:
        for _, entries in groupby(numbered_lines(file, text), document_of):
            if record := _join(file, entries, options):
                yield record


def _join(
    file: InputFile, entries: Iterator[tuple[int, str | BadRecord]], options: ReadOptions
) -> Record | BadRecord | None:
    lines, size, place = [], 0, ""
    for number, line in entries:
        place = place or f"{file.url}, line {number}"
        if isinstance(line, BadRecord):
            return line
        lines.append(line)
        if (size := size + len(line)) > MAX_RECORD_CHARACTERS + 1:
            return too_long(place)
    document = "".join(lines).removesuffix("\n")
    if not document.strip():
        return None
    if len(options.wanted) == 1:  # whatever the text's column is called
        return Record(place, {options.wanted[0]: document})
    problem = "Plain text has only one column. If the file has more, name its format, as in --format tsv or conll."
    return BadRecord(place, problem)


def read_json_lines(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    with file.open_text(options.encoding) as text:
        first = True
        for number, line in numbered_lines(file, text):
            place = f"{file.url}, line {number}"
            if isinstance(line, BadRecord):
                yield line
            elif first and line.lstrip().startswith("["):
                yield from _read_json_array(file, line + text.read(MAX_RECORD_CHARACTERS), options)
                return
            elif line.strip():
                first = False
                try:
                    value = json.loads(line)
                    rows = _rows_of_columns(value)
                    for at, row in rows.items() if rows else [("", value)]:
                        yield _json_record(f"{place}, row {at}" if rows else place, row, options)
                except (json.JSONDecodeError, RecursionError) as error:
                    reason = getattr(error, "msg", error)
                    yield BadRecord(place, f"This is not JSON ({reason}). Write one object a line.")


def _read_json_array(file: InputFile, content: str, options: ReadOptions) -> Iterator[Record | BadRecord]:
    try:
        items = json.loads(content)
    except (json.JSONDecodeError, RecursionError) as error:
        problem = "too large" if len(content) > MAX_RECORD_CHARACTERS else f"not valid ({error})"
        raise BadRecord(file.url, f"This JSON array is {problem}. Write one object a line instead.") from None
    for number, item in enumerate(items, start=1):
        yield _json_record(f"{file.url}, item {number}", item, options)


def _rows_of_columns(value: Any) -> dict[str, dict[str, Any]]:
    """By default, pandas writes a table as one object, which has an object for each column."""
    columns = list(value.values()) if isinstance(value, dict) else []
    if not columns or not all(isinstance(each, dict) and each.keys() == columns[0].keys() for each in columns):
        return {}
    return {row: {name: column[row] for name, column in value.items()} for row in columns[0]}


def _json_record(place: str, value: Any, options: ReadOptions) -> Record | BadRecord:
    if not isinstance(value, dict):
        return BadRecord(place, f'This is not an object. Write it as {{"{options.wanted[0]}": ...}}.')
    return select(place, value, options)
