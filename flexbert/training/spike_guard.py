"""Detect loss spikes and divergence, and decide whether to warn, skip the update, roll back or stop.

The host computes limits from the earlier steps and the device compares the current step with them, so a spike cancels
its own update without a sync. Every rank sees the same reduced numbers, and so makes the same decisions.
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
from flexbert.training.step import QueuedStep
from flexbert.watch.spikes import Rollback, Spike, SpikeLog

log = logging.getLogger(__name__)

MAX_SPARED_CHECKPOINTS = 3  # beyond save_num_checkpoints_to_keep

_LEVEL_STEPS = 16
_MIN_LOSS_RISE, _MIN_NORM_RISE = 0.03, math.log(2)  # a large batch has so little noise that any bump is unusual
_EARLY_LOSS_RISE, _EARLY_NORM_RISE = 1.0, math.log(10)  # until the noise is known
_MAX_DRIFT = 0.25  # how far the loss may drift above its lowest level
_FINAL_STEPS = 3  # this many high losses at the end of a run count as lasting
_FINAL_FINETUNING_STEPS = 8
_MAX_LAST_GROWTH = 2  # of the weights' norm, in a run's last update


@dataclass
class Trend:
    """A metric's running median, and its noise around that median. A falling loss is thus not taken for noise."""

    values: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    lowest: float = math.inf

    @property
    def level(self) -> float:
        """The median of the last 16 values."""
        return median(self.values)

    @property
    def noise(self) -> float | None:
        """The standard deviation around the level, or None until there are enough steps."""
        if len(self.errors) < _LEVEL_STEPS:
            return None
        return math.sqrt(math.fsum(error * error for error in self.errors) / len(self.errors))

    def add(self, value: float, window: int) -> None:
        """Record a step's value. The noise is measured over the last `window` of them."""
        if self.values:
            self.errors = [*self.errors, value - self.level][-window:]
        self.values = [*self.values, value][-_LEVEL_STEPS:]
        if len(self.values) == _LEVEL_STEPS:
            self.lowest = min(self.lowest, self.level)


@dataclass
class Baseline:
    """The losses that a run has shown it can reach. Unlike a `Trend`, it does not adapt to a lasting spike."""

    first: float
    lowest: float
    noise: float = 0.0  # when the loss was lowest
    recent: list[float] = field(default_factory=list)  # spikes included
    diverged_at: int | None = None


class Trouble(NamedTuple):
    """Why a run cannot continue from its present weights."""

    cause: str
    began: int
    clock: Clock  # of the step at which it was detected
    may_roll_back: bool = True


class SpikeGuard:
    """Watches each step. Its state is stored in checkpoints, and a rollback restores all but the list of rollbacks."""

    def __init__(self, config: RunConfig, overflows_are_normal: bool = False) -> None:
        self._overflows_are_normal = overflows_are_normal
        self.options, self._command = config.spike_guard, config.command
        self._may_diverge = "divergence" in config.allow
        self._is_finetuning = bool(config.task)
        corpus = config.train_loader.corpus
        self._is_shuffled = not corpus or corpus.shuffle
        self.skips, self.rolls_back = _resolve_action(config) != "warn", rolls_back(config)
        if self.options.action == "rollback" and not self.rolls_back:
            log.warning("spike_guard cannot roll back without a save_folder, so it will only skip.")
        self.log = SpikeLog()
        self.trouble: Trouble | None = None
        self._stage: Any = None
        self._baseline: Baseline | None = None
        self._source: str | None = None
        self._other_sources: dict[str, dict[str, Any]] = {}  # their `_dump_statistics`
        self._streak: list[tuple[float, float]]  # the loss and norm of each spike in a row, up to now
        self._reset_trends()

    def enter(self, stage: Any) -> None:
        """Reset the loss statistics if `stage` (see `ResolvedRun.stage_at`) has changed, as with a new data mixture."""
        if stage != self._stage:
            self._stage, self._other_sources = stage, {}
            self._reset_trends()
            if self._baseline and not self._baseline.diverged_at:
                self._baseline.recent = []

    def follow_source(self, source: str | None) -> None:
        """Switch to the loss statistics of `source`, for runs in which each step is drawn from a single source."""
        if source != self._source:
            if self._source:
                self._other_sources[self._source] = self._dump_statistics()
            self._source = source
            self._load_statistics(self._other_sources.pop(source or "", None))

    def is_spike(self, loss: Tensor, norm: Tensor) -> Tensor:
        """Return whether the loss or the gradient norm is a spike, as a tensor on the device."""
        loss_limit, log_norm_limit = self._limits()
        return (loss > loss_limit) | (norm.log() > log_norm_limit) | ~norm.isfinite()

    def observe(self, step: QueuedStep, norm: float, is_spike: bool, loss: float) -> dict[str, Any]:
        """Record a finished step, and return the flags for its metrics. Set `trouble` if the run cannot continue."""
        flags = self._rollback_count(range(step.before.step + 1, step.after.step))
        broken = step.not_finite()
        if broken and (broken != "gradient" or not (self.skips or self._overflows_are_normal)):
            self._flag_trouble(f"the {broken} is not finite at step {step.after.step}", step.after)
        elif step.metrics["targets"] and not (broken and self._overflows_are_normal):
            flags |= self.judge(step.after, loss, norm, is_spike)
        if step.after.done >= 1:
            self.check_final_loss(step.after)
        return flags

    def judge(self, clock: Clock, loss: float, norm: float, is_spike: bool) -> dict[str, Any]:
        """Record a step's finite loss, log any spike, and return the step's `spike` and `skipped` metrics."""
        step = clock.step
        self._update_baseline(step, loss)
        if not is_spike:
            self._streak = []
            self._update_trends(loss, norm)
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
        is_serious = len(self._streak) >= _FINAL_STEPS or self._attempts_before(step) or self.diverged_at
        if len(self._streak) >= self.options.patience or (clock.done >= 1 and is_serious and self.rolls_back):
            self._handle_lasting_spike(spike, clock)
        return {"spike": True} | ({"skipped": True} if self.skips else {})

    def check_final_loss(self, clock: Clock) -> None:
        """Set `trouble` if the run, which ends at `clock`, has diverged and not recovered."""
        baseline = self._baseline
        if baseline and baseline.diverged_at and not (self.trouble or self._may_diverge):
            cause = (
                f"the run has diverged: its loss has been high since step {baseline.diverged_at}, and ends at "
                f"{baseline.recent[-1]:,.4f} where it had reached {baseline.lowest:,.4f}"
            )
            self.trouble = Trouble(cause, baseline.diverged_at, clock, may_roll_back=False)

    def check_end(self, clock: Clock, weight_norm: float, norm_before: float) -> None:
        """Set `trouble` unless the run may end here. No later loss will show what the last update did.

        Args:
            clock: Where the run ends.
            weight_norm: The norm of the final weights.
            norm_before: Their norm before the last update.
        """
        self.check_final_loss(clock)
        if self.trouble:
            return
        if not math.isfinite(weight_norm):
            cause = f"the weights are not finite after step {clock.step}"
        elif weight_norm > _MAX_LAST_GROWTH * norm_before and not self._may_diverge:
            cause = (
                f"the last update, at step {clock.step}, made the weights {weight_norm / norm_before:,.0f} times larger"
            )
        else:
            return
        self.trouble = Trouble(cause, clock.step, clock, may_roll_back=self.rolls_back and clock.done >= 1)

    @property
    def diverged_at(self) -> int | None:
        """The step since which the loss has been far above its baseline, if it is now."""
        return self._baseline.diverged_at if self._baseline else None

    def batch_command(self, step: int) -> str:
        """Return the command that shows a step's documents. The batch-size warmup may depend on the world size."""
        return self._command("batch", "--step", step, *(["--world-size", world_size()] if world_size() > 1 else []))

    def plan_rollback(self, trouble: Trouble, restored: int) -> Rollback | None:
        """Return the steps to skip after restoring the step `restored`, or None if a rollback will not help."""
        clock, first = trouble.clock, max(trouble.began - self.options.look_back, restored + 1)
        attempt = self._attempts_before(first) + 1
        last = clock.step + self.options.patience * (2 ** (attempt - 1) - 1)  # bad data may go on for a while
        end = clock.timeline.end
        is_past_the_end = clock.done >= 1 or (end.unit == "ba" and last >= end.value)
        if attempt > self.options.max_rollbacks or (is_past_the_end and (attempt > 1 or last > 2 * first)):
            return None  # or the run would finish by passing over its steps
        return Rollback(first, last, trouble.cause, attempt)

    def first_suspect(self, step: int) -> int:
        """Return the first step of the chain of spikes and rollbacks, at most `window` apart, that leads to `step`."""
        events: list[Spike | Rollback] = [*self.log.spikes, *self.log.rollbacks]
        for event in sorted(events, key=lambda event: -event.last):
            if event.last + self.options.window >= step:
                step = min(step, event.first)
        return step

    def spared_steps(self, clock: Clock) -> list[int]:
        """Return up to 3 steps to go back to after a spike. The last checkpoint at or before each is not deleted."""
        if clock.done >= 1:
            return []
        steps, upcoming = [], clock.step + 1
        suspect = self.first_suspect(self.diverged_at or upcoming)
        if suspect < upcoming:
            steps.append(suspect - 2)  # a spike may come from the update before it
        if self.rolls_back:
            # One that is old enough to roll back to, and the one that will replace it.
            spacing = self.options.look_back + 1
            newer = self._streak_start(upcoming) // spacing * spacing
            steps += [newer - spacing, newer]
        return steps

    def state_dict(self) -> dict[str, Any]:
        sources = {"source": self._source, "other_sources": dict(self._other_sources)} if self._source else {}
        return {
            **self.log.to_dict(),
            **self._dump_statistics(),
            **sources,
            "streak": self._streak,
            "stage": self._stage,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state. An empty one, as in upstream's checkpoints, resets the guard."""
        self.log, self.trouble, self._baseline = SpikeLog(), None, None
        self._source, self._other_sources = None, {}
        self._reset_trends()
        if not state:
            return
        state = deepcopy(state)
        self.log, self._streak, self._stage = SpikeLog.from_dict(state), state["streak"], state["stage"]
        self._source, self._other_sources = state.get("source"), state.get("other_sources", {})
        self._load_statistics(state)

    def _dump_statistics(self) -> dict[str, Any]:
        """Return the running statistics of the loss and the gradient norm, and the baseline, as plain dicts."""
        baseline = self._baseline and asdict(self._baseline)
        return {"loss": asdict(self._loss), "norm": asdict(self._norm), "baseline": baseline}

    def _load_statistics(self, levels: dict[str, Any] | None) -> None:
        """Restore what `_dump_statistics` returned, or start empty statistics for None."""
        levels = levels or {"loss": {}, "norm": {}}
        self._loss, self._norm = Trend(**levels["loss"]), Trend(**levels["norm"])
        self._baseline = Baseline(**levels["baseline"]) if levels.get("baseline") else None

    def _limits(self) -> tuple[float, float]:
        """Return the loss and the log gradient norm above which the next step is a spike."""
        loss, norm = self._loss, self._norm
        # The loss of a few labelled examples jumps all the time, as does that of data in its stored order.
        if not loss.values or (self._is_finetuning and not self.skips):
            return math.inf, math.inf
        if self.options.action == "auto" and not self._is_shuffled:
            return max(self._divergence_limit(), self._loss_limit(loss.level)), math.inf
        if norm.noise is None:
            return self._loss_limit(loss.level), norm.level + _EARLY_NORM_RISE
        level = min(loss.level, loss.lowest + _MAX_DRIFT * abs(loss.lowest))
        return self._loss_limit(level), norm.level + max(self.options.deviations * norm.noise, _MIN_NORM_RISE)

    def _loss_limit(self, level: float) -> float:
        """Return the loss above which a step is a spike, given the usual loss `level` and the measured noise."""
        if self._loss.noise is None:
            return level + _EARLY_LOSS_RISE * abs(level)
        return level + max(self.options.deviations * self._loss.noise, _MIN_LOSS_RISE * abs(level))

    def _divergence_limit(self) -> float:
        """Return the loss above which the run counts as diverged."""
        baseline = self._baseline
        if baseline is None:
            return math.inf
        if self._is_finetuning:
            return baseline.first + 2 * abs(baseline.first) + 1
        level = baseline.lowest if self._is_shuffled else baseline.first
        return level + max(1, _MAX_DRIFT * abs(level), self.options.deviations * baseline.noise)

    def _update_baseline(self, step: int, loss: float) -> None:
        """Add a loss to the baseline, and set or clear `diverged_at` by whether recent ones are far above it."""
        baseline = self._baseline
        if baseline is None or not baseline.recent:
            baseline = self._reset_baseline(loss)
        baseline.recent = [*baseline.recent, loss][-_FINAL_FINETUNING_STEPS:]
        if self._loss.lowest < baseline.lowest:
            baseline.lowest, baseline.noise = self._loss.lowest, self._loss.noise or 0.0

        limit = self._divergence_limit()
        if self._is_finetuning:
            is_high = median(baseline.recent) > limit
        else:
            is_high = min(baseline.recent[-_FINAL_STEPS:]) > limit or loss > limit + abs(limit)
        baseline.diverged_at = (baseline.diverged_at or step) if is_high else None

    def _reset_baseline(self, loss: float) -> Baseline:
        """Start and return a new baseline at `loss`. Its `first` loss stays the old one's if that was higher."""
        first = max(loss, self._baseline.first) if self._baseline else loss
        self._baseline = Baseline(first, lowest=loss, recent=[loss])
        return self._baseline

    def _handle_lasting_spike(self, spike: Spike, clock: Clock) -> None:
        """Set `trouble`, so that the run rolls back or stops; or accept the spike's loss as the new normal level."""
        losses, norms = zip(*self._streak, strict=True)
        loss, later_norms = median(losses), norms[len(norms) // 2 :]
        if not all(map(math.isfinite, later_norms)):
            self._flag_trouble(f"the gradient is not finite at steps {spike.first} to {spike.last}", clock)
            return
        if self.options.action == "auto" and self._comes_from_the_data(spike, loss):
            log.warning(
                f"The loss is high from step {spike.first} on the weights from before the spike too. So the data has "
                "changed, and the run accepts the new level."
            )
            self._reset_baseline(loss)
        elif self.rolls_back and loss > self._limits()[0]:
            self._flag_trouble(f"the loss has stayed high since step {spike.first}, at up to {spike.loss:,.4f}", clock)
            return
        else:
            log.warning(
                f"The spike has lasted since step {spike.first}, so the run accepts it as the new level. If the data "
                "has not changed, the run may have diverged: the last checkpoint from before it is kept."
            )
        self._reset_trends()
        self._update_trends(loss, median(later_norms))

    def _comes_from_the_data(self, spike: Spike, loss: float) -> bool:
        """Return whether the loss jumped right after a rollback, with no update since the last normal step."""
        follows_rollback = any(rollback.last + 1 == spike.first for rollback in self.log.rollbacks)
        return follows_rollback and bool(self._loss.values) and loss > self._loss_limit(self._loss.level)

    def _flag_trouble(self, cause: str, clock: Clock) -> None:
        """Set `trouble`, dated from the start of the current spike, so that the trainer rolls back or stops."""
        self.trouble = Trouble(cause, self._streak_start(clock.step), clock)

    def _rollback_count(self, passed_over: range) -> dict[str, int]:
        """Return `{"rollbacks": count so far}` if a rollback skipped the steps `passed_over`; else `{}`."""
        if not any(rollback.last in passed_over for rollback in self.log.rollbacks):
            return {}
        return {"rollbacks": sum(rollback.last < passed_over.stop for rollback in self.log.rollbacks)}

    def _streak_start(self, step: int) -> int:
        """Return the first step of the spike that is going on, or `step` if there is none."""
        return self.log.spikes[-1].first if self._streak else step

    def _attempts_before(self, step: int) -> int:
        """Return how many rollbacks in a row came before `step`; 0 if the last was over `window` steps earlier."""
        last = self.log.rollbacks[-1] if self.log.rollbacks else None
        return last.attempt if last and step <= last.last + self.options.window else 0

    def _update_trends(self, loss: float, norm: float) -> None:
        self._loss.add(loss, self.options.window)
        self._norm.add(math.log(max(norm, 1e-30)), self.options.window)

    def _reset_trends(self) -> None:
        self._loss, self._norm = Trend(), Trend()
        self._streak = []


def rolls_back(config: RunConfig) -> bool:
    """Return whether the run can roll back, and therefore saves a checkpoint before its first step."""
    return _resolve_action(config) == "rollback" and bool(config.save_folder)


def _resolve_action(config: RunConfig) -> str:
    """Return `spike_guard.action`, with `auto` resolved: `warn` in fine-tuning, and else `rollback`."""
    if config.spike_guard.action == "auto":
        return "warn" if config.task else "rollback"
    return config.spike_guard.action
