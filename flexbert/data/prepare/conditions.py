"""Conditions on a row's columns, such as `language=en,de` or `metadata.score>=3`."""

import operator
import re
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from flexbert.data.cells import as_list
from flexbert.data.records import BadRecord, Record
from flexbert.errors import UserError

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Condition:
    """It gives the same answer for a value whether a file holds it typed, as Parquet does, or as text."""

    def __init__(self, text: str) -> None:
        match = re.fullmatch(r"\s*([^<>=!]*[^<>=!\s])\s*(==?|!=|[<>]=?)\s*(?![<>=\s])(.*?)\s*", text)
        if not match:
            raise UserError(f"{text!r} is not a condition. Write it in quotes, as 'language=en,de' or 'score>=3'.")
        self.column, self.sign, wanted = match.groups()
        self.text = "".join(match.groups())
        self.values = [_comparable(value.strip().strip("'\"")) for value in wanted.split(",")]
        if self.sign in _ORDERS and (len(self.values) > 1 or not isinstance(self.values[0], Decimal)):
            raise UserError(f"{text!r} must compare with one number, as in '{self.column}{self.sign}0.5'.")

    @property
    def columns(self) -> tuple[str, str]:
        """A name with dots is a column's own, or a path into one."""
        return self.column, self.column.split(".")[0]

    def holds(self, record: Record) -> bool:
        """Return whether the record meets the condition. A list does if any item does; for `!=`, if all do."""
        found = self._value_in(record)
        items = as_list(found)
        if items is None or (isinstance(found, str) and _comparable(found) in self.values):
            items = [found]
        verdicts = [self._matches(record, item) for item in items or [None]]
        return any(verdicts) != (self.sign == "!=")

    def _matches(self, record: Record, found: Any) -> bool:
        if isinstance(found, list | dict | bytes):
            raise BadRecord(record.place, f"The column '{self.column}' holds {found!r:.40}, which is not one value.")
        value = _comparable(found)
        if self.sign not in _ORDERS:
            return value in self.values
        if value and isinstance(value, str):
            raise BadRecord(record.place, f"The column '{self.column}' holds {found!r:.40}, which is not a number.")
        return value != "" and _ORDERS[self.sign](value, self.values[0])

    def _value_in(self, record: Record) -> Any:
        value: Any = record.values
        for key in [self.column] if self.column in value else self.column.split("."):
            if value is None:
                break
            if not isinstance(value, dict) or key not in value:
                raise BadRecord(record.place, f"There is no column '{self.column}'. Name the right one.")
            value = value[key]
        return value


def _comparable(value: Any) -> Decimal | str:
    """A number if it reads as one. Every kind of missing value is the empty text."""
    if isinstance(value, float) and 0 < abs(value) < 1 << 23 and float(np.float32(value)) == value:
        value = np.float32(value)  # so that a 0.9 that was stored in 32 bits is not 0.89999998
    text = "" if value is None or value != value else str(value).strip().casefold()
    try:
        number = Decimal({"true": "1", "false": "0"}.get(text, text))
    except InvalidOperation:
        return text
    return text if number.is_nan() else number  # `nan` is also the code of a language
