"""Lengths of training, as Composer writes them: `3_000tok`, `100ba`, `2ep`, `0.06dur`, `1h30m`."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, GetCoreSchemaHandler
from pydantic_core import core_schema

from flexbert.config.limits import MAX_INTEGER

_COUNT = re.compile(r"(\d[\d_]*\.?\d*(?:e[+-]?\d+)?|\.\d+) ?(tok|ba|sp|ep|dur)")
_WALL_TIME = re.compile(r"(?:(\d+\.?\d*)h)? ?(?:(\d+\.?\d*)m(?:in)?)? ?(?:(\d+\.?\d*)s(?:ec)?)?")


@dataclass(frozen=True)
class Duration:
    value: float
    unit: str

    @classmethod
    def parse(cls, text: object) -> "Duration":
        """Parse a text such as `100ba`. A bare integer means epochs, and wall time (`1h30m`) gets the unit `sec`."""
        if isinstance(text, Duration):
            return text
        if type(text) is int and text >= 0:
            return cls(text, "ep")  # as Composer reads a bare number
        if count := _COUNT.fullmatch(str(text)):
            value, unit = Decimal(count[1]), count[2]
            if value > MAX_INTEGER:
                raise ValueError(f"{text} is past the limit of {MAX_INTEGER:,}. Check its zeros.")
            if value == int(value):
                return cls(int(value), unit)
            if unit in ("dur", "ep"):
                return cls(float(value), unit)
        elif text and (wall := _WALL_TIME.fullmatch(str(text))):
            hours, minutes, seconds = (float(part or 0) for part in wall.groups())
            return cls(3600 * hours + 60 * minutes + seconds, "sec")
        raise ValueError(
            f"{text!r} is not a duration. Write a number and a unit: tokens (3_000tok), steps (100ba), "
            "documents (500sp), epochs (2ep) or a fraction of the run (0.1dur)."
        )

    def __str__(self) -> str:
        return f"{self.value}{self.unit}"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return core_schema.no_info_plain_validator_function(
            _parse_requiring_unit,
            json_schema_input_schema=core_schema.union_schema([core_schema.str_schema(), core_schema.int_schema()]),
            serialization=core_schema.to_string_ser_schema(),
        )


def _parse_requiring_unit(value: object) -> Duration:
    """Parse a duration in a config, refusing a bare positive integer, which Composer would read as epochs."""
    if type(value) is int and value > 0:
        raise ValueError(
            f"{value} has no unit. Write {value}ba for steps, {value}tok for tokens or {value}ep for epochs."
        )
    return Duration.parse(value)


def _refuse_wall_time(duration: Duration) -> Duration:
    if duration.unit == "sec":
        raise ValueError("Wall time would differ between restarts. Use tok, ba, sp, ep or dur.")
    return duration


def _parse_token_count(value: object) -> object:
    """Convert a text such as `3_000tok` to its number, refusing other units. A bare number is returned as it is."""
    if not isinstance(value, str) or value.isdigit():
        return value
    duration = Duration.parse(value)
    if duration.unit != "tok":
        raise ValueError(f"Give this in tokens, such as 1_000_000tok, not {value!r}.")
    return duration.value


TrainingTime = Annotated[Duration, AfterValidator(_refuse_wall_time)]
Tokens = Annotated[int, BeforeValidator(_parse_token_count), Field(ge=0)]
