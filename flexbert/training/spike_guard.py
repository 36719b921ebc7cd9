"""Telling a spike from noise, and deciding whether to warn, skip the update or roll back.

The host works out limits from the steps before, and the device compares a step with them, so a spike cancels its own
update. Every rank has the same numbers, and so makes the same decisions.
"""

import logging
import math
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, NamedTuple

from torch import Tensor

from flexbert.config.run import RunConfig
from flexbert.config.timeline import Clock
from flexbert.system.ranks import world_size
from flexbert.training.step import Step
from flexbert.watch.spikes import Rollback, Spike, SpikeLog

log = logging.getLogger(__name__)

_LEVEL_STEPS = 16
_LEAST_LOSS_RISE, _LEAST_NORM_RISE = 0.03, math.log(2)  # a large batch has so little noise that any bump is unusual
_EARLY_LOSS_RISE, _EARLY_NORM_RISE = 1.0, math.log(10)  # until the noise is known
_MOST_CREEP = 0.25  # how far the level may drift above its lowest
_SPIKES_AT_THE_END = 3  # a run's last steps have no time for patience


@dataclass
class Trend:
    """A figure's recent level, and its noise around that level. A falling loss is thus not taken for noise."""

    values: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    lowest: float = math.inf

    @property
    def level(self) -> float:
        return median(self.values)

    @property
    def noise(self) -> float | None:
        if len(self.errors) < _LEVEL_STEPS:
            return None
        return math.sqrt(math.fsum(error * error for error in self.errors) / len(self.errors))

    def add(self, value: float, window: int) -> None:
        if self.values:
            self.errors = [*self.errors, value - self.level][-window:]
        self.values = [*self.values, value][-_LEVEL_STEPS:]
        if len(self.values) == _LEVEL_STEPS:
            self.lowest = min(self.lowest, self.level)


class Trouble(NamedTuple):
    """Why a run cannot go on from its present weights."""

    cause: str
    began: int
    clock: Clock  # of the step at which that became clear


class SpikeGuard:
    """Its state is part of the run's. A rollback restores all of it but the list of rollbacks."""

    def __init__(self, config: RunConfig, overflows_are_normal: bool = False) -> None:
        self._overflows_are_normal = overflows_are_normal
        self.options, self._command = config.spike_guard, config.command
        self.skips = self.options.action != "warn"
        self.rolls_back = self.options.action == "rollback" and bool(config.save_folder)
        if self.options.action == "rollback" and not self.rolls_back:
            log.warning("spike_guard cannot roll back without a save_folder, so it will only skip.")
        self._watches = self.skips or not config.task  # the loss of a few examples jumps as a matter of course
        self.log = SpikeLog()
        self.trouble: Trouble | None = None
        self._stage: Any = None
        self._streak: list[tuple[float, float]]  # the loss and norm of each spike in a row, up to now
        self._forget()

    def enter(self, stage: Any) -> None:
        """The config says that another `stage` has other losses, so the steps before are no guide."""
        if stage != self._stage:
            self._stage = stage
            self._forget()

    def is_spike(self, loss: Tensor, norm: Tensor) -> Tensor:
        """On the device."""
        loss_limit, log_norm_limit = self._limits()
        return (loss > loss_limit) | (norm.log() > log_norm_limit) | ~norm.isfinite()

    def observe(self, step: Step, norm: float, is_spike: bool, loss: float) -> dict[str, Any]:
        """Take in a step that has been read. Returns the marks for its record, unless it sets `trouble`."""
        marks = self._marks_after(range(step.before.step + 1, step.after.step))
        broken = step.not_finite()
        if broken and (broken != "gradient" or not (self.skips or self._overflows_are_normal)):
            self._note_trouble(f"the {broken} is not finite at step {step.after.step}", step.after)
        elif step.tally["targets"] and not (broken and self._overflows_are_normal):
            marks |= self.judge(step.after, loss, norm, is_spike)
        return marks

    def judge(self, clock: Clock, loss: float, norm: float, is_spike: bool) -> dict[str, Any]:
        """Learn from a step with a finite loss."""
        step = clock.step
        if not is_spike:
            self._streak = []
            self._add(loss, norm)
            return {}

        if not self._streak:
            self.log.spikes.append(Spike(step, step, loss, self.skips))
        self._streak.append((loss, norm))
        spike = self.log.spikes[-1]
        spike.last, spike.loss = step, max(loss, spike.loss)
        usual = f", against {self._loss.level:,.4f} and {math.exp(self._norm.level):,.4f}" if self._loss.values else ""
        log.warning(
            f"A spike at step {step}: the loss is {loss:,.4f} and the gradient norm {norm:,.4f}{usual}. "
            f"{'Its update is skipped. ' * self.skips}See its documents with `{self.batch_command(step)}`."
        )
        ends_badly = clock.done >= 1 and (len(self._streak) >= _SPIKES_AT_THE_END or self._attempts_before(step))
        if len(self._streak) >= self.options.patience or (ends_badly and self.rolls_back):
            self._answer_a_lasting_spike(spike, clock)
        return {"spike": True} | ({"skipped": True} if self.skips else {})

    def batch_command(self, step: int) -> str:
        """Until a checkpoint records the batch-size warmup, the number of ranks decides it."""
        return self._command("batch", "--step", step, *(["--world-size", world_size()] if world_size() > 1 else []))

    def plan_rollback(self, trouble: Trouble, restored: int) -> Rollback | None:
        """To a checkpoint of the step `restored`. None if going back is of no more use."""
        clock, first = trouble.clock, max(trouble.began - self.options.look_back, restored + 1)
        attempt = self._attempts_before(first) + 1
        last = clock.step + self.options.patience * (2 ** (attempt - 1) - 1)  # bad data may go on for a while
        end = clock.timeline.end
        is_past_the_end = clock.done >= 1 or (end.unit == "ba" and last >= end.value)
        if attempt > self.options.max_rollbacks or (is_past_the_end and (attempt > 1 or last > 2 * first)):
            return None  # or the run would finish by passing over its steps
        return Rollback(first, last, trouble.cause, attempt)

    def first_suspect(self, step: int) -> int:
        """Where the spikes and rollbacks that lead up to `step` began."""
        for each in sorted(self._events, key=lambda each: -each.last):
            if each.last + self.options.window >= step:
                step = min(step, each.first)
        return step

    def spared_steps(self, clock: Clock) -> list[int]:
        """Rotation keeps the last checkpoint up to each. A spike may come of the update before it."""
        steps = {each.first - back for each in self._events for back in (1, 2)}
        if self.rolls_back and clock.done < 1:
            steps.update(range(self._began(clock.step + 1) - self.options.look_back - 1, clock.step))
        return sorted(steps)

    def state_dict(self) -> dict[str, Any]:
        trends = {"loss": asdict(self._loss), "norm": asdict(self._norm)}
        return {**self.log.to_dict(), **trends, "streak": self._streak, "stage": self._stage}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A checkpoint from before there was a guard gives an empty state."""
        self.log, self.trouble = SpikeLog(), None
        self._forget()
        if state := deepcopy(state):
            self.log, self._streak, self._stage = SpikeLog.from_dict(state), state["streak"], state["stage"]
            self._loss, self._norm = Trend(**state["loss"]), Trend(**state["norm"])

    @property
    def _events(self) -> list[Spike | Rollback]:
        return [*self.log.spikes, *self.log.rollbacks]

    def _limits(self) -> tuple[float, float]:
        loss, norm = self._loss, self._norm
        if not (self._watches and loss.values):
            return math.inf, math.inf
        if loss.noise is None or norm.noise is None:
            return loss.level + _EARLY_LOSS_RISE * abs(loss.level), norm.level + _EARLY_NORM_RISE
        level = min(loss.level, loss.lowest + _MOST_CREEP * abs(loss.lowest))
        return (
            level + max(self.options.deviations * loss.noise, _LEAST_LOSS_RISE * abs(level)),
            norm.level + max(self.options.deviations * norm.noise, _LEAST_NORM_RISE),
        )

    def _answer_a_lasting_spike(self, spike: Spike, clock: Clock) -> None:
        losses, norms = zip(*self._streak, strict=True)
        if not all(map(math.isfinite, norms[len(norms) // 2 :])):
            self._note_trouble(f"the gradient is not finite at steps {spike.first} to {spike.last}", clock)
        elif self.rolls_back and median(losses) > self._limits()[0]:
            self._note_trouble(f"the loss has stayed high since step {spike.first}, at up to {spike.loss:,.4f}", clock)
        else:
            log.warning(
                f"The spike has lasted since step {spike.first}, so the run takes it as the new level. If the data "
                "has not changed, the run may have diverged: the last checkpoint from before it is kept."
            )
            self._forget()
            self._add(median(losses), median(norms[len(norms) // 2 :]))

    def _note_trouble(self, cause: str, clock: Clock) -> None:
        self.trouble = Trouble(cause, self._began(clock.step), clock)

    def _marks_after(self, passed_over: range) -> dict[str, int]:
        """For the record of the step that follows these."""
        follows_one = any(rollback.last in passed_over for rollback in self.log.rollbacks)
        return {"rollbacks": sum(each.last < passed_over.stop for each in self.log.rollbacks)} if follows_one else {}

    def _began(self, step: int) -> int:
        return self.log.spikes[-1].first if self._streak else step

    def _attempts_before(self, step: int) -> int:
        last = self.log.rollbacks[-1] if self.log.rollbacks else None
        return last.attempt if last and step <= last.last + self.options.window else 0

    def _add(self, loss: float, norm: float) -> None:
        self._loss.add(loss, self.options.window)
        self._norm.add(math.log(max(norm, 1e-30)), self.options.window)

    def _forget(self) -> None:
        self._loss, self._norm = Trend(), Trend()
        self._streak = []
