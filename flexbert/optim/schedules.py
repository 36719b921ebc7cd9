"""Learning-rate schedules, as pure functions of what has been trained."""

import math
from collections.abc import Callable
from typing import Any, get_args

from flexbert.config.optimization import SchedulerConfig
from flexbert.config.timeline import Clock, Timeline
from flexbert.errors import UserError
from flexbert.registry import register

Shape = Callable[[float], float]  # falls from 1 to 0 as its argument goes from 0 to 1
SHAPES: dict[str, Shape] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "sqrt": lambda x: 1 - math.sqrt(x),
}


def ramp(shape: str, start: float, finish: float, done: float, length: float) -> float:
    """Return the value after `done` of `length`, on a curve of this shape from `start` to `finish`."""
    if length <= 0:
        return start
    return finish + (start - finish) * SHAPES[shape](min(max(done / length, 0), 1))


class Schedule:
    """A learning-rate schedule. Called with the clock before a step, it returns a fraction of the peak rate."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.timeline: Timeline | None = None

    def _resolve_durations(self, timeline: Timeline) -> None:
        """Convert the config's durations, such as 0.1dur, to counts for this run, and check that they fit."""
        config, self.timeline = self.config, timeline
        self.end = timeline.resolve(config.t_max) if config.name == "one_minus_sqrt" else timeline.end
        self.warmup = timeline.resolve(config.t_warmup)
        self._after_warmup: Callable[[float], float] = getattr(self, f"_{config.name}")
        self._after_warmup(0)  # so that a mistake shows now, not after the warmup

    def __call__(self, clock: Clock) -> float:
        """Return the learning rate as a fraction of the peak, times the factors of the `drops` reached so far."""
        drops = ((clock.timeline.resolve(drop.at), drop.factor) for drop in self.config.drops)
        return self._before_drops(clock) * math.prod(
            factor for at, factor in drops if clock.elapsed(at.unit) >= at.value
        )

    def _before_drops(self, clock: Clock) -> float:
        """Return the fraction of the peak rate from the warmup or the schedule, without the config's `drops`."""
        config = self.config
        if clock.timeline != self.timeline:
            self._resolve_durations(clock.timeline)
        warmed = clock.elapsed(self.warmup.unit)
        if warmed >= self.warmup.value or config.name == "one_minus_sqrt":
            return self._after_warmup(clock.elapsed(self.end.unit))
        if config.name == "cosine_inverse_sqrt":
            return ramp(config.warmup_schedule, config.alpha_s, 1, warmed, self.warmup.value)
        return ramp("linear", 1e-10 if config.name == "warmup_stable_decay" else 0, 1, warmed, self.warmup.value)

    def _constant_with_warmup(self, now: float) -> float:
        """Return the fraction of the peak rate after warmup, which is always 1."""
        return 1.0

    def _linear_decay_with_warmup(self, now: float) -> float:
        """Return the fraction of the peak rate after warmup: linear from 1 to `alpha_f` at the end."""
        return self._decay("linear", now, self.end.value - self._length("t_warmup"))

    def _cosine_with_warmup(self, now: float) -> float:
        """Return the fraction of the peak rate after warmup: a half cosine from 1 to `alpha_f` at the end."""
        return self._decay("cosine", now, self.end.value - self._length("t_warmup"))

    def _warmup_stable_decay(self, now: float) -> float:
        """Return the fraction of the peak rate after warmup: 1, then linear to `alpha_f` over the last `t_decay`."""
        return self._decay("linear", now, self._length("t_decay"))

    def _one_minus_sqrt(self, now: float) -> float:
        """Return the fraction of the peak rate: 1, then 1 - sqrt to `alpha_f` over the `t_decay` before `t_max`."""
        return self._decay("sqrt", now, self._length("t_decay"))

    def _cosine_inverse_sqrt(self, now: float) -> float:
        """Return the fraction of the peak rate after warmup: a quarter cosine, inverse square root, and cooldown."""
        warmup, cosine, cooldown = map(self._length, ("t_warmup", "t_cosine", "t_cooldown"))
        final = self.config.alpha_f
        cooldown_start = self.end.value - cooldown
        if not cosine or final >= 1:
            raise UserError("cosine_inverse_sqrt needs scheduler.t_cosine above 0 and scheduler.alpha_f below 1.")

        def main_part(done: float) -> float:
            """Return the fraction of the peak rate at `done` past the warmup, without the cooldown."""
            if done <= cosine:
                return ramp("cosine", 1, final, done, 2 * cosine)
            knee = cosine * (1 + final) / (math.pi * (1 - final))
            return (1 + final) / 2 * math.sqrt(knee / (knee + done - cosine))

        level = main_part(cooldown_start - warmup)
        if cooldown and final > level:
            raise UserError(f"scheduler.alpha_f is above {level:.4f}, where the cooldown starts. Lower it.")
        if now < cooldown_start:
            return main_part(now - warmup)
        return ramp(self.config.cooldown_schedule, level, final, now - cooldown_start, cooldown)

    def _decay(self, shape: str, now: float, length: float) -> float:
        """Return 1 until the last `length` of the run, and then fall to `alpha_f` at its end."""
        return ramp(shape, 1, self.config.alpha_f, now - (self.end.value - length), length)

    def _length(self, key: str) -> float:
        """Return the config's duration `key` in the unit of the schedule's end. Another unit is an error."""
        assert self.timeline is not None
        duration = self.timeline.resolve(getattr(self.config, key))
        if duration.value and duration.unit != self.end.unit:
            raise UserError(
                f"scheduler.{key} counts {duration.unit}, but the schedule ends at {self.end}. "
                "Give both in one unit, or give it as a fraction, such as 0.1dur."
            )
        return duration.value


def _register(name: str) -> None:
    """Register the schedule `name` for configs."""

    @register("scheduler", name)
    def build(**options: Any) -> Schedule:
        return Schedule(SchedulerConfig.model_validate({"name": name, **options}))


for _name in get_args(SchedulerConfig.model_fields["name"].annotation):
    _register(_name)
