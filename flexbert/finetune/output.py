"""Writing predictions as JSON Lines, or as a table that a spreadsheet opens safely."""

import csv
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from flexbert.errors import UserError
from flexbert.system.files import atomic_write

_PLAIN_NUMBER = re.compile(r"[+-]?\d+\.?\d*(e[+-]?\d+)?")


def write_rows(rows: Iterable[dict[str, Any]], out: Path) -> None:
    suffix = out.suffix.lower()
    if suffix not in (".csv", ".tsv", ".jsonl"):
        raise UserError(f"Cannot tell how to write {out}. End its name in .csv, .tsv or .jsonl.")
    try:
        with atomic_write(out) as file:
            # A byte order mark is what makes Excel read UTF-8.
            text = io.TextIOWrapper(file, "utf-8" if suffix == ".jsonl" else "utf-8-sig", newline="")
            if suffix == ".jsonl":
                write_json_lines(rows, text)
            else:
                _write_table(list(rows), text, delimiter="\t" if suffix == ".tsv" else ",")
            text.detach()
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}.") from None


def write_json_lines(rows: Iterable[dict[str, Any]], file: IO[str]) -> None:
    file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def _write_table(rows: list[dict[str, Any]], file: IO[str], delimiter: str) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. After an apostrophe, it stays text."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    is_formula = isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r")))
    return f"'{value}" if is_formula and not _PLAIN_NUMBER.fullmatch(value) else value
