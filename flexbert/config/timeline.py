"""Durations in the terms of one run's clock."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flexbert.config.duration import Duration

_COUNTERS = {"ba": "batch", "sp": "sample", "tok": "token"}

Clock = Mapping[str, Any]
"""What has been trained: the state dict of Composer's timestamp."""


@dataclass
class Timeline:
    max_duration: Duration
    epoch: Duration
    ended_early: bool = False

    @property
    def end(self) -> Duration:
        return self.resolve(self.max_duration)

    def __str__(self) -> str:
        return str(self.end) if self.end == self.max_duration else f"{self.max_duration}, which is {self.end}"

    def resolve(self, duration: Duration) -> Duration:
        """Without `ep` and `dur`, which Composer cannot count on an endless loader."""
        if duration.unit not in ("ep", "dur"):
            return duration
        whole = self.epoch if duration.unit == "ep" else self.end
        return Duration(int(duration.value * whole.value), whole.unit)

    def fraction_done(self, clock: Clock) -> float:
        return elapsed(clock, self.end.unit) / max(1, self.end.value)

    def is_finished(self, clock: Clock) -> bool:
        return self.ended_early or self.fraction_done(clock) >= 1

    def is_due(self, interval: Duration, before: Clock, after: Clock) -> bool:
        """Whether a multiple of the interval lies in this step. Being stateless, it is the same after a resume."""
        if not interval.value or interval.unit == "sec":
            return False
        every = self.resolve(interval)
        return elapsed(before, every.unit) // max(1, every.value) < elapsed(after, every.unit) // max(1, every.value)


def elapsed(clock: Clock, unit: str) -> int:
    return clock[_COUNTERS[unit]]


def clocks_of_step(state: Any) -> tuple[Clock, Clock]:
    """Before and after the step that has just been trained."""
    assert state.previous_timestamp is not None
    return state.previous_timestamp.state_dict(), state.timestamp.state_dict()
