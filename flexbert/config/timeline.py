"""A run's clock, and durations in its terms."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from flexbert.config.duration import Duration

_COUNTERS = ("batch", "sample", "token")  # Composer's names


@dataclass(frozen=True)
class Timeline:
    """How long a run and its epochs are."""

    max_duration: Duration
    epoch: Duration

    @property
    def end(self) -> Duration:
        """`max_duration` in steps, samples or tokens."""
        return self.resolve(self.max_duration)

    def __str__(self) -> str:
        return str(self.end) if self.end == self.max_duration else f"{self.max_duration}, which is {self.end}"

    def resolve(self, duration: Duration) -> Duration:
        """Convert epochs, or a fraction of the run, into steps, samples or tokens."""
        if duration.unit not in ("ep", "dur"):
            return duration
        whole = self.epoch if duration.unit == "ep" else self.end
        return Duration(int(duration.value * whole.value), whole.unit)


@dataclass(frozen=True)
class Clock:
    """How many steps, samples, tokens and epochs have been trained."""

    timeline: Timeline
    step: int = 0
    samples: int = 0
    tokens: int = 0
    epoch: int = 0
    epoch_start: tuple[int, ...] = (0, 0, 0)  # the step, samples and tokens

    @property
    def done(self) -> float:
        """The fraction of the run that has been trained, from 0 to 1."""
        return self.elapsed(self.timeline.end.unit) / max(1, self.timeline.end.value)

    def elapsed(self, unit: str) -> int:
        """Return the count of steps (`ba`), samples (`sp`) or tokens (`tok`)."""
        return {"ba": self.step, "sp": self.samples, "tok": self.tokens}[unit]

    def has_reached(self, time: Duration) -> bool:
        time = self.timeline.resolve(time)
        return self.elapsed(time.unit) >= time.value

    def after(self, step: int, samples: int, tokens: int, epoch: int) -> "Clock":
        """Return the clock after the step `step`, which trained this many samples and tokens and ended in `epoch`."""
        counts = (step, self.samples + samples, self.tokens + tokens)
        epoch_start = self.epoch_start if epoch == self.epoch else counts
        return replace(self, step=step, samples=counts[1], tokens=counts[2], epoch=epoch, epoch_start=epoch_start)

    def crossed(self, interval: Duration, since: "Clock") -> bool:
        """Return whether a multiple of `interval` has passed since the earlier clock, so that an event is due."""
        if not interval.value or interval.unit == "sec":
            return False
        every = self.timeline.resolve(interval)
        return since.elapsed(every.unit) // max(1, every.value) < self.elapsed(every.unit) // max(1, every.value)

    def counters(self) -> dict[str, int]:
        """Return the counts under Composer's names, such as `batch` and `token_in_epoch`."""
        counts = dict(zip(_COUNTERS, (self.step, self.samples, self.tokens), strict=True))
        starts = zip(_COUNTERS, self.epoch_start, strict=True)
        return {"epoch": self.epoch, **counts, **{f"{name}_in_epoch": counts[name] - start for name, start in starts}}

    def to_timestamp(self, seconds: float) -> dict[str, Any]:
        """Return the clock as the `Timestamp` of a Composer checkpoint, with `seconds` of training time."""
        iteration = {"iteration": 0, "epoch_in_iteration": self.epoch, "token_in_iteration": self.tokens}
        times = dict.fromkeys(("iteration_wct", "epoch_wct", "batch_wct"), timedelta())
        return {**self.counters(), **iteration, **times, "total_wct": timedelta(seconds=seconds)}

    @classmethod
    def from_timestamp(cls, timeline: Timeline, stored: dict[str, Any]) -> "Clock":
        """Build a clock from the `Timestamp` of a Composer checkpoint."""
        epoch_start = tuple(stored[name] - stored[f"{name}_in_epoch"] for name in _COUNTERS)
        return cls(timeline, stored["batch"], stored["sample"], stored["token"], stored["epoch"], epoch_start)
