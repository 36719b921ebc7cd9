"""What happens to gradients between the backward pass and the update. None of it waits for the device."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from flexbert.config.optimization import GradientClippingOptions
from flexbert.system.ranks import copies_of, local


class LossScale:
    """The loss scale that keeps fp16 gradients in range. It follows torch's GradScaler, and is stored like it."""

    GROWTH_INTERVAL = 2000

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.enabled = enabled
        self.value = torch.full((), 2.0**16 if enabled else 1.0, device=device)
        self.good_steps = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, overflowed: Tensor) -> None:
        """Halve the scale after an overflow, and double it after `GROWTH_INTERVAL` steps without one."""
        if self.enabled:
            self.good_steps = (self.good_steps + 1) * ~overflowed
            grows = self.good_steps == self.GROWTH_INTERVAL
            self.value = self.value * torch.where(overflowed, 0.5, 1.0 + grows)
            self.good_steps = self.good_steps * ~grows

    def state_dict(self) -> dict[str, Any]:
        rule = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": self.GROWTH_INTERVAL}
        return {"scale": self.value.item(), "_growth_tracker": self.good_steps.item(), **rule} if self.enabled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self.enabled:
            self.value.fill_(state["scale"])
            self.good_steps.fill_(state["_growth_tracker"])


@torch.no_grad()
def share_of_norm(tensors: list[Any], order: int = 2) -> Tensor:
    """Return this rank's term of norm ** order. The sum over the ranks gives that of all the tensors together."""
    return get_total_norm(list(map(local, tensors)), order) ** order / copies_of(tensors[0])


@torch.no_grad()
def scale_and_clip(parameters: list[Any], scale: Tensor, norm: Tensor, options: GradientClippingOptions | None) -> None:
    """Multiply the gradients by `scale`, and clip them, in place.

    Args:
        parameters: The parameters that have gradients.
        scale: The factor, on the device.
        norm: The L2 norm that all the gradients have once they are scaled.
        options: How to clip, or None for no clipping.
    """
    kind, limit = (options.clipping_type, options.clipping_threshold) if options else (None, 0)
    if limit and kind == "norm":
        scale = scale * (limit / (norm + 1e-6)).clamp(max=1)
    gradients = [local(parameter.grad) for parameter in parameters]
    torch._foreach_mul_(gradients, scale.float())
    if limit and kind == "value":
        torch._foreach_clamp_min_(gradients, -limit)
        torch._foreach_clamp_max_(gradients, limit)
    elif limit and kind == "adaptive":  # Brock et al., 2021: each output's gradient, against its weights
        for parameter in parameters:
            inputs = list(range(1, parameter.ndim)) or None
            most, found = (each.norm(dim=inputs, keepdim=True) for each in (parameter, parameter.grad))
            parameter.grad.mul_((limit * most / found).nan_to_num(1.0).clamp(max=1))
