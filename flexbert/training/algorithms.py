"""The algorithms that a config can name. Each is exact across a resume, on any number of ranks."""

from typing import Any

import torch
from composer import Algorithm, Event, Logger, State
from composer.algorithms import GradientClipping
from torch import nn

from flexbert.config.algorithms import EMAOptions, RopeScheduleOptions
from flexbert.config.duration import Duration
from flexbert.config.model import FlexBertConfig
from flexbert.config.run import RunConfig
from flexbert.config.timeline import Timeline, clocks_of_step, elapsed
from flexbert.errors import UserError
from flexbert.training.task import Task


class EMA(Algorithm):
    """A moving average of the weights, in the stored form of Composer's.

    Composer's own keys its state by names that DDP changes, and knows only its own checkpoints.
    """

    def __init__(self, options: EMAOptions, model: nn.Module, timeline: Timeline) -> None:
        self.timeline = timeline
        self.start = timeline.resolve(options.ema_start)
        half_life = options.half_life if options.smoothing is None else None
        self.interval = options.update_interval or Duration(1, "ep" if half_life and half_life.unit == "ep" else "ba")
        if options.smoothing is not None:
            self.smoothing = options.smoothing
        elif half_life and half_life.value and half_life.unit == self.interval.unit:
            self.smoothing = 2 ** (-self.interval.value / half_life.value)
        else:
            raise UserError("algorithms.ema needs smoothing, or a half_life in the unit of its update_interval.")
        self.live = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.other: dict[str, torch.Tensor] = {}  # the average, or the trained weights while the average is live
        self.average_is_live = False

    def match(self, event: Event, state: State) -> bool:
        return event in (Event.BATCH_START, Event.BATCH_END, Event.EVAL_START)

    @torch.no_grad()
    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event != Event.BATCH_END:
            self.make_live(average=event == Event.EVAL_START)
            return
        before, now = clocks_of_step(state)
        if not self.other and elapsed(now, self.start.unit) >= self.start.value:
            self.other = {name: parameter.clone() for name, parameter in self.live.items()}
        elif self.other and self.timeline.is_due(self.interval, before, now):
            torch._foreach_lerp_([self.other[name] for name in self.live], list(self.live.values()), 1 - self.smoothing)

    @torch.no_grad()
    def make_live(self, average: bool) -> None:
        if self.other and average != self.average_is_live:
            for name, parameter in self.live.items():
                was_live = parameter.clone()
                parameter.copy_(self.other[name])
                self.other[name] = was_live
            self.average_is_live = average

    def state_dict(self) -> dict[str, Any]:
        weights = {"named_parameters_dict": self.other, "named_buffers_dict": {}}
        return {"ema_model": weights, "ema_weights_active": self.average_is_live, "ema_started": bool(self.other)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["ema_started"]:
            stored = {
                name.removeprefix("module."): tensor
                for name, tensor in state["ema_model"]["named_parameters_dict"].items()
            }
            self.other = {name: stored[name].to(parameter, copy=True) for name, parameter in self.live.items()}
            self.average_is_live = state["ema_weights_active"]


class RopeSchedule(Algorithm):
    """Raises the global layers' base in the model's config, so that checkpoints and exports have it too."""

    def __init__(self, options: RopeScheduleOptions, config: FlexBertConfig) -> None:
        if not any(layer.rope_dim and layer.window is None for layer in config.layers):
            raise UserError("algorithms.rope_schedule needs global layers with RoPE. Set attention_layer: rope.")
        if config.rotary_emb_base != options.min_rope_theta:
            raise UserError(
                f"algorithms.rope_schedule.min_rope_theta is {options.min_rope_theta}, but the model's "
                f"rotary_emb_base is {config.rotary_emb_base}. Make them equal."
            )
        if config.sliding_window > 0 and config.local_attn_rotary_emb_base <= 0:
            config.local_attn_rotary_emb_base = config.rotary_emb_base  # the local layers keep theirs
        self.options = options
        self.config = config

    def theta(self, tokens: int) -> float:
        options = self.options
        first = options.min_rope_theta + options.increment_theta_immediately * options.rope_theta_increment
        rises = (options.max_rope_theta - first) / options.rope_theta_increment
        if rises <= 0:
            return options.max_rope_theta
        every = max(1, options.warmup_tokens // rises)
        return min(options.max_rope_theta, first + tokens // every * options.rope_theta_increment)

    def match(self, event: Event, state: State) -> bool:
        return event in (Event.BATCH_START, Event.EVAL_START)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        self.config.rotary_emb_base = self.theta(state.timestamp.token.value)
        if event == Event.BATCH_START and state.timestamp.batch.value % self.options.batch_log_interval == 0:
            logger.log_metrics({"trainer/rope_theta": self.config.rotary_emb_base})


def build_algorithms(config: RunConfig, task: Task, timeline: Timeline) -> list[Algorithm]:
    chosen = config.algorithms
    algorithms = list[Algorithm]()
    if chosen.gradient_clipping and chosen.gradient_clipping.clipping_threshold:
        algorithms.append(GradientClipping(**chosen.gradient_clipping.to_dict()))
    if chosen.ema:
        algorithms.append(EMA(chosen.ema, task, timeline))
    if chosen.rope_schedule:
        assert task.architecture is not None
        algorithms.append(RopeSchedule(chosen.rope_schedule, task.architecture))
    return algorithms
