"""Write predictions as JSON Lines, or as a table that a spreadsheet opens safely."""

import csv
import io
import json
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from flexbert.errors import UserError
from flexbert.system.files import write_output

_PLAIN_NUMBER = re.compile(r"[+-]?\d+\.?\d*(e[+-]?\d+)?")


def write_rows(rows: Iterable[dict[str, Any]], out: Path, inputs: Iterable[str] = ()) -> None:
    """Write rows in the format that the suffix of `out` names. None of the `inputs` may be replaced."""
    suffix = out.suffix.lower()
    if suffix not in (".csv", ".tsv", ".jsonl"):
        raise UserError(f"Cannot tell how to write {out}. End its name in .csv, .tsv or .jsonl.")
    with write_output(out, inputs) as file:
        # A byte order mark is what makes Excel read UTF-8.
        text = io.TextIOWrapper(file, "utf-8" if suffix == ".jsonl" else "utf-8-sig", newline="")
        if suffix == ".jsonl":
            write_json_lines(rows, text)
        else:
            _write_table(rows, text, "\t" if suffix == ".tsv" else ",", out.parent)
        text.detach()


def write_json_lines(rows: Iterable[dict[str, Any]], file: IO[str]) -> None:
    file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def _write_table(rows: Iterable[dict[str, Any]], file: IO[str], delimiter: str, scratch: Path) -> None:
    """Write rows under a header with every column that any has. Until that is known, they wait on disk."""
    names: dict[str, None] = {}
    with tempfile.TemporaryFile("w+", encoding="utf-8", dir=scratch) as waiting:
        for row in rows:
            names |= dict.fromkeys(row)
            waiting.write(json.dumps({name: _cell(value) for name, value in row.items()}, default=str) + "\n")
        waiting.seek(0)
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_cell, names))
        writer.writerows([row.get(name) for name in names] for row in map(json.loads, waiting))


def _cell(value: Any) -> Any:
    """Return a value for a table's cell. Text that a spreadsheet would run as a formula gets an apostrophe."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    is_formula = isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r")))
    return f"'{value}" if is_formula and not _PLAIN_NUMBER.fullmatch(value) else value
