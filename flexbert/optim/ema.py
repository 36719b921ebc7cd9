"""A moving average of the weights, stored as Composer stores its own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from flexbert.config.optimization import EMAOptions
from flexbert.config.timeline import Clock, Timeline
from flexbert.system.ranks import local, placed_like


class EMA:
    """An exponential moving average of the trained weights. Evaluation and checkpoints use the average."""

    def __init__(self, options: EMAOptions, parameters: Mapping[str, Tensor], timeline: Timeline) -> None:
        self.start = timeline.resolve(options.ema_start)
        self.interval, self.smoothing = options.interval_and_smoothing()
        self.parameters = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self.other: dict[str, Tensor] = {}  # the average, or the trained weights while the model holds the average

    @torch.no_grad()
    def update(self, before: Clock, now: Clock) -> None:
        """Start the average at `ema_start`, or update it if the step from `before` to `now` crossed its interval."""
        if not self.other and now.elapsed(self.start.unit) >= self.start.value:
            self.other = {name: parameter.clone() for name, parameter in self.parameters.items()}
        elif self.other and now.crossed(self.interval, before):
            average, weights = (list(map(local, each.values())) for each in (self.other, self.parameters))
            torch._foreach_lerp_(average, weights, 1 - self.smoothing)

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the model's weights and the average."""
        for name, other in self.other.items():
            self.other[name] = self.parameters[name].clone()
            self.parameters[name].copy_(other)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the model the averaged weights for the length of the block."""
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def state_dict(self) -> dict[str, Any]:
        """Return the state to store. Call it while the average is swapped in."""
        weights = {"named_parameters_dict": self.other, "named_buffers_dict": {}}
        return {"ema_model": weights, "ema_weights_active": bool(self.other), "ema_started": bool(self.other)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the average. The model must already hold the checkpoint's weights."""
        self.other = {}
        if state.get("ema_started"):
            stored = state["ema_model"]["named_parameters_dict"]
            stored = {name.removeprefix("module."): tensor for name, tensor in stored.items()}
            self.other = {name: placed_like(stored[name], parameter) for name, parameter in self.parameters.items()}
            if state["ema_weights_active"]:
                self.swap()
