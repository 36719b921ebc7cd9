"""Lists and numbers, as JSON, pandas, NumPy and spreadsheets write them into one cell."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

from flexbert.data.records import BadRecord, Record

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_SCALAR = rf"{_QUOTED}|[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|True|False|None"
# NumPy puts no commas between items, and names the type of each scalar in a list.
_ITEM = re.compile(rf"\s*(?:np\.\w+\(({_SCALAR})\)|(?:np\.)?({_SCALAR})_?)(?:\s*,|\s|$)", re.DOTALL)
_BRACKETS = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*,.*|)\)|set\(()\)", re.DOTALL)


def as_list(value: Any) -> list[Any] | None:
    """None if the cell holds no list."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str) or not (brackets := _BRACKETS.fullmatch(value.strip())):
        return None
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(value), list):
            return items
    inside, at, items = brackets[brackets.lastindex or 0].strip(), 0, []
    with suppress(ValueError, SyntaxError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of backslashes that escape nothing
        while item := _ITEM.match(inside, at):
            items.append(ast.literal_eval(item[1] or item[2]))
            at = item.end()
    return items if at == len(inside) else None


def looks_like_a_list(value: Any) -> bool:
    """Also one that is cut short, or whose items lack their quotes."""
    return isinstance(value, str) and bool(re.match(r"""\[['"].*['"][\s,]|\[[^\]]*(,|\.\.\.)[^\]]*\]$""", value, re.S))


def listed(record: Record, column: str, separator: str) -> list[Any]:
    """The cell's list, or else its text split at `separator`."""
    value = record.values[column]
    if (items := as_list(value)) is not None:
        return items
    if looks_like_a_list(value) and not value.startswith("[ "):  # which is a sentence's first word
        problem = f'The list in \'{column}\', {value!r:.40}, cannot be read. Write it whole, like ["a", "b"].'
        raise BadRecord(record.place, problem)
    return [part.strip() for part in re.split(separator, "" if value is None else str(value)) if part.strip()]


def as_number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return number if math.isfinite(number := float(value)) else None
    return None
