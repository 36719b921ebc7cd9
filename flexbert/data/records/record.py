"""What all readers yield, and what they are told."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal, NamedTuple

from flexbert.errors import UserError

MAX_RECORD_CHARACTERS = 1 << 24


@dataclass(frozen=True)
class ReadOptions:
    wanted: tuple[str, ...]  # the columns that every record must have
    optional: tuple[str, ...] = ()
    header: Sequence[str] | None = None  # the column names of a CSV or TSV file that has none
    encoding: str | None = None
    format: str | None = None  # of all files, where their names do not tell
    keeps_others: bool = False  # also yield the columns that were not asked for
    text_unit: Literal["line", "paragraph", "file"] = "line"


class Record(NamedTuple):
    """A row, a line or a sentence."""

    place: str  # the file, and the line or row
    values: dict[str, Any]  # under the names that were asked for
    class_names: Mapping[str, list[str]] = {}  # of the columns for which the file's schema lists them


class BadRecord(UserError):
    """What is wrong with one record, and where it is."""

    def __init__(self, place: str, problem: str = "") -> None:
        super().__init__(f"{place}: {problem}" if problem else place)


def too_long(place: str) -> BadRecord:
    return BadRecord(place, f"This record is past the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it.")


def match_columns(present: Iterable[str], options: ReadOptions) -> dict[str, str]:
    """For each name asked for, the column that has it, in any letter case and with any spaces around it."""
    present = list(present)
    loose = {name.strip().casefold(): name for name in reversed(present)}
    asked = (*options.wanted, *options.optional)
    found = {name: name if name in present else loose[name.casefold()] for name in asked if name.casefold() in loose}
    if not options.keeps_others:
        return found
    asked_as = {column: name for name, column in found.items()}
    return {asked_as.get(column, column): column for column in present}


def free_name(name: str, taken: Container[str]) -> str:
    """Numbered as pandas numbers a repeated column, if need be."""
    return name if name not in taken else next(new for number in count(1) if (new := f"{name}.{number}") not in taken)


def missing_column(present: Iterable[str], options: ReadOptions) -> str | None:
    present = list(present)
    return _missing_from(match_columns(present, options), present, options)


def _missing_from(found: dict[str, str], present: Iterable[str], options: ReadOptions) -> str | None:
    if missing := [name for name in options.wanted if name not in found]:
        names = ", ".join(repr(name[:30]) for name in list(present)[:12])
        flag = f", with --{missing[0]}" if missing[0] in ("text", "label") else ""
        return f"There is no column '{missing[0]}', only {names}. Name the right one{flag}."
    return None


def select(place: str, row: Mapping[str, Any], options: ReadOptions) -> Record | BadRecord:
    found = match_columns(row, options)
    if problem := _missing_from(found, row, options):
        return BadRecord(place, problem)
    return Record(place, {name: row[column] for name, column in found.items()})
