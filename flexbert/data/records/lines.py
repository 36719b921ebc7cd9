"""Read plain text, FASTA, JSON Lines and JSON."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import IO, Any

from flexbert.data.records.inputs import InputFile
from flexbert.data.records.record import MAX_RECORD_CHARACTERS, TOO_LONG, BadRecord, ReadOptions, Record, select

Line = tuple[int, str | BadRecord]  # its number, and its text

MAX_JSON_CHARACTERS = 1 << 29  # of a file that is not JSON Lines, and so is read whole. SQuAD 2.0 has 42M.
_WHOLE_JSON = re.compile(r'\s*(\[|\{\s*\n|\{[^{\[]*"data"\s*:\s*\[\s*\{.*"(paragraphs|context)"\s*:)', re.DOTALL)
_NOT_PLAIN_TEXT = {
    r">.*\n[A-Za-z*-]{20,}\n": "FASTA, with a header above each sequence. Pass --format fasta",
    r'\{".*\}\n\{"': "JSON Lines. Pass --format jsonl",
    r"(.* )?__label__\S": "fastText's form, with __label__ in each line. Save it as a CSV of text and label",
    r"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


def numbered_lines(file: InputFile, text: IO[str]) -> Iterator[Line]:
    """Yield each line with its number. One past the size limit is reported before the rest of it is read."""
    problem = "This is not UTF-8. Save the file as UTF-8, or name its encoding, as in --encoding cp1252 or utf-16."
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
        if number == 1 and "\0" in line[:4]:  # skipping bad lines would leave text that is half zeros
            raise BadRecord(f"{file.url}, line 1", problem)
        if len(line) > MAX_RECORD_CHARACTERS and not line.endswith("\n"):
            yield number, BadRecord(f"{file.url}, line {number}", TOO_LONG)
            while line and not line.endswith("\n"):
                line = text.readline(1 << 20)
        elif is_unicode(line):
            yield number, line.removeprefix("\ufeff") if number == 1 else line
        else:
            yield number, BadRecord(f"{file.url}, line {number}", problem)


def is_unicode(text: str) -> bool:
    """Return whether `text` has no lone surrogates, which stand for bytes that did not decode."""
    with suppress(UnicodeEncodeError):
        return text.isascii() or bool(text.encode())
    return False


def read_text(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    """Yield a record for each line, paragraph or whole file, by `text_unit`. Refuse what looks like another format."""

    def document_of(entry: Line) -> int:
        """Return a key that is equal for consecutive lines of one document."""
        number, line = entry
        if options.text_unit == "paragraph":
            return isinstance(line, str) and not line.strip()
        return number if options.text_unit == "line" else 0

    start = _start_of(file, options)
    for pattern, form in _NOT_PLAIN_TEXT.items():
        if not options.format and re.match(pattern, start):
            raise BadRecord(file.url, f"This looks like {form}. If it is plain text, pass --format text.")
    with file.open_text(options.encoding) as text:
        for _, entries in groupby(numbered_lines(file, text), document_of):
            yield from _join(file, entries, options)


def read_fasta(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    """Yield a record for each sequence, without its header and its line breaks."""
    with file.open_text(options.encoding) as text:
        for is_header, entries in groupby(numbered_lines(file, text), lambda entry: str(entry[1])[:1] in ">;"):
            if not is_header:
                stripped = ((number, line.strip() if isinstance(line, str) else line) for number, line in entries)
                yield from _join(file, stripped, options)


def _join(file: InputFile, entries: Iterable[Line], options: ReadOptions) -> list[Record | BadRecord]:
    """Return the one record that these lines make, or none if they are blank."""
    lines, size, place = [], 0, ""
    for number, line in entries:
        place = place or f"{file.url}, line {number}"
        if isinstance(line, BadRecord):
            return [line]
        lines.append(line)
        size += len(line)
        if size > MAX_RECORD_CHARACTERS + 1:
            return [BadRecord(place, TOO_LONG)]
    document = "".join(lines).removesuffix("\n")
    if len(options.wanted) > 1:
        problem = (
            "Plain text has only one column. If the file has more, name its format, as in --format tsv or conll. "
            "If there is a folder for each class, save the texts and their labels as one CSV or JSON Lines file."
        )
        return [BadRecord(place, problem)]
    return [Record(place, dict.fromkeys(options.wanted, document))] if document.strip() else []


def _start_of(file: InputFile, options: ReadOptions) -> str:
    """Return the file's first 16,384 characters, from which its format is guessed."""
    with file.open_text(options.encoding) as text:
        return text.read(1 << 14).removeprefix("\ufeff")


def read_json(file: InputFile, options: ReadOptions) -> Iterator[Record | BadRecord]:
    """Yield the rows of JSON Lines, of a JSON array, of a table that pandas wrote, or of SQuAD's format."""
    is_whole = _WHOLE_JSON.match(_start_of(file, options))
    with file.open_text(options.encoding) as text:
        for number, line in [(1, text.read(MAX_JSON_CHARACTERS + 1))] if is_whole else numbered_lines(file, text):
            place = file.url if is_whole else f"{file.url}, line {number}"
            if isinstance(line, BadRecord):
                yield line
            elif len(line) > MAX_JSON_CHARACTERS:
                raise BadRecord(place, f"This is past {MAX_JSON_CHARACTERS:,} characters. Save it as JSON Lines.")
            elif line.strip():
                yield from _json_records(place, line.removeprefix("\ufeff"), options)


def _json_records(place: str, content: str, options: ReadOptions) -> Iterator[Record | BadRecord]:
    """Parse one JSON value, and yield a record for it, or for each row if it is a table. `place` labels errors."""
    try:
        value = json.loads(content)
        rows = _rows_in(value)
    except (json.JSONDecodeError, RecursionError) as error:
        yield BadRecord(place, f"This is not JSON ({error}). Write one object a line.")
        return
    except (KeyError, TypeError, ValueError) as error:
        yield BadRecord(place, f"This `data` is neither SQuAD's nor a table's ({error!r}). Write one object a line.")
        return
    for number, row in [(0, value)] if rows is None else enumerate(rows, start=1):
        row_place = f"{place}, row {number}" if number else place
        if isinstance(row, dict):
            yield select(row_place, row, options)
        else:
            yield BadRecord(row_place, 'This is not an object. Write it as {"text": ...}.')


def _rows_in(value: Any) -> list[Any] | None:
    """Return the rows of a JSON value that is a whole table, or None if it is one row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if {"columns", "data"} <= value.keys() <= {"columns", "data", "index"}:  # pandas' orient="split"
        return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    if isinstance(value.get("data"), list) and not value.keys() & {"text", "label", "id"}:
        return [row for item in value["data"] for row in (_questions(item) if "paragraphs" in item else [item])]
    parts = list(value.values())
    if not parts or not all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return None
    if all(map(str.isdigit, value)):  # pandas' orient="index"
        return parts
    if len(parts) > 1 or all(map(str.isdigit, parts[0])):  # pandas' default: an object for each column
        return [{name: column[row] for name, column in value.items()} for row in parts[0]]
    return None


def _questions(article: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a row for each question in one of SQuAD's articles, with the columns that `datasets` gives it."""
    title = {"title": article["title"]} if "title" in article else {}
    return [{**qa, **title, "context": each["context"]} for each in article["paragraphs"] for qa in each["qas"]]
