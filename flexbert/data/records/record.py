"""The records that all readers yield, and the matching of column names."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any, Literal, NamedTuple

from flexbert.errors import UserError

MAX_RECORD_CHARACTERS = 1 << 24
TOO_LONG = f"This record is past the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it."


@dataclass(frozen=True)
class ReadOptions:
    wanted: tuple[str, ...]  # the columns that every record must have
    optional: tuple[str, ...] = ()
    header: Sequence[str] | None = None  # the column names of a file that has none
    encoding: str | None = None
    format: str | None = None  # of all files, if the user has named it
    keeps_others: bool = False  # also yield the columns that were not asked for
    text_unit: Literal["line", "paragraph", "file"] = "line"
    quoting: Literal["csv", "none"] | None = None
    text_fallback: str | None = None  # the column that is read as `text` where there is no `text`


class Record(NamedTuple):
    """A row, a line or a sentence."""

    place: str  # the file, and the line or row
    values: dict[str, Any]  # under the names that were asked for
    class_names: Mapping[str, list[str]] = {}  # of the columns for which the file's schema lists them


class BadRecord(UserError):
    """What is wrong with one record, and where it is."""

    def __init__(self, place: str, problem: str = "") -> None:
        super().__init__(f"{place}: {problem}" if problem else place)


def match_columns(present: Iterable[str], options: ReadOptions) -> dict[str, str]:
    """Map each name that was asked for to its column, ignoring letter case and surrounding spaces."""
    present = list(present)
    loose = {name.strip().casefold(): name for name in reversed(present)}
    if options.text_fallback in present:
        loose.setdefault("text", options.text_fallback)
    asked = (*options.wanted, *options.optional)
    found = {name: name if name in present else loose[name.casefold()] for name in asked if name.casefold() in loose}
    if not options.keeps_others:
        return found
    asked_as = {column: name for name, column in found.items()}
    return {asked_as.get(column, column): column for column in present}


def free_name(name: str, taken: Container[str]) -> str:
    """Return `name`, or if it is taken `name.1`, `name.2` and so on, as pandas does."""
    numbered = (f"{name}.{number}" if number else name for number in count())
    return next(candidate for candidate in numbered if candidate not in taken)


def missing_column(present: Iterable[str], options: ReadOptions) -> str | None:
    """Return a message about the first wanted column that is not among `present`, or None."""
    present = list(present)
    found = match_columns(present, options)
    missing = [name for name in options.wanted if name not in found]
    if not missing:
        return None
    names = ", ".join(repr(name[:30]) for name in present[:12])
    flag = f", with --{missing[0]}" if missing[0] in ("text", "label") else ""
    return f"There is no column '{missing[0]}', only {names}. Name the right one{flag}."


def select(place: str, row: Mapping[str, Any], options: ReadOptions) -> Record | BadRecord:
    """Return the record of a row's wanted columns, or a `BadRecord` if one is missing. `place` is its file and line."""
    found = _columns_to_read(tuple(row), options.wanted, options.optional, options.keeps_others, options.text_fallback)
    if found is None:
        return BadRecord(place, missing_column(row, options) or "")
    return Record(place, {name: row[column] for name, column in found.items()})


@lru_cache(maxsize=64)  # most rows have the columns of the row before
def _columns_to_read(
    present: tuple[str, ...],
    wanted: tuple[str, ...],
    optional: tuple[str, ...],
    keeps_others: bool,
    fallback: str | None,
) -> dict[str, str] | None:
    """Return `match_columns`, or None if a wanted column is missing."""
    found = match_columns(present, ReadOptions(wanted, optional, keeps_others=keeps_others, text_fallback=fallback))
    return found if all(name in found for name in wanted) else None
