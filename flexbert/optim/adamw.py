"""AdamW and StableAdamW (Wortsman et al., 2023). Their state has the layout of upstream's checkpoints.

Each `step` takes `cancel`, a boolean on the device. If it is true, the weights and the state stay as they were.
"""

import logging
import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from flexbert.kernels.operations import triton_works
from flexbert.optim.groups import decay_groups
from flexbert.registry import register
from flexbert.system.ranks import copies_of, is_sharded, local, sum_over_ranks

log = logging.getLogger(__name__)

_MOMENTS = ("exp_avg", "exp_avg_sq")
# torch-optimi reads these, should upstream load our checkpoint.
_OPTIMI_FLAGS = {"kahan_sum": None, "foreach": False, "triton": False, "gradient_release": False, "setup": True}


class PlainPasses:
    """StableAdamW's two passes in plain torch. Each row is (parameter, gradient, first moment, second moment)."""

    def __init__(self, rows: list[tuple[Tensor, Tensor, Tensor, Tensor]]) -> None:
        self.rows = rows

    def moments(self, weights: Tensor, eps: float) -> Tensor:
        """Update the moments, and return each tensor's sum of gradient² / second moment.

        Args:
            weights: The gradient's weight in each of the two moments. Zeros cancel the step.
            eps: Its square is the least that the second moment counts as.
        """
        first, second = weights
        sums = []
        is_applied = second > 0
        for _, gradient, mean, square in self.rows:
            gradient = gradient.where(is_applied, 0)
            mean.lerp_(gradient, first)
            square.lerp_(gradient.square_(), second)
            sums.append(gradient.div_(square.clamp(min=eps**2)).sum())
        return torch.stack(sums)

    def update(self, rates: Tensor, decay: float, eps: float) -> None:
        """Decay and update each parameter, at its own learning rate in `rates`."""
        for (parameter, _, mean, square), rate, kept in zip(self.rows, rates, 1 - rates * decay, strict=True):
            parameter.mul_(kept).addcdiv_(mean, square.sqrt().add_(eps).div_(rate), value=-1)


class StableAdamW(torch.optim.Optimizer):
    """AdamW that lowers a tensor's learning rate when its gradient is larger than its second moment expects."""

    def __init__(
        self,
        parameters: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        decouple_lr: bool = False,
        passes: Any = None,
    ) -> None:
        defaults: dict[str, Any] = {
            "lr": lr,
            "beta1": betas[0],
            "beta2": betas[1],
            "eps": eps,
            "weight_decay": weight_decay,
        }
        defaults |= {"decouple_lr": decouple_lr, "max_lr": lr if decouple_lr else None}
        super().__init__(parameters, defaults | _OPTIMI_FLAGS)
        self.device = next(parameter.device for group in self.param_groups for parameter in group["params"])
        self.passes = passes or fastest_passes(self.device)

    @torch.no_grad()
    def step(self, closure: None = None, *, cancel: Tensor | None = None) -> None:  # type: ignore[override]
        """Update the parameters that have gradients. If `cancel`, a boolean on the device, is true, change nothing."""
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if parameters:
                self._step_group(group, parameters, not_cancelled(cancel, parameters[0].device))

    def _step_group(self, group: dict[str, Any], parameters: list[Tensor], applied: Tensor) -> None:
        """Update the moments and then the `parameters`, dividing each one's rate by its update's RMS if that is over 1.

        If `applied`, a boolean on the device, is false, nothing changes.
        """
        steps = group["step"] = (group["step"].to(applied.device) if "step" in group else 0) + applied.int()
        # The newest gradient's weight in each moment is (1 - beta) / (1 - beta ** steps), which corrects its bias.
        betas = group["beta1"], group["beta2"]
        weights = torch.stack([(beta - 1) / (steps * math.log(beta or 1e-30)).expm1() for beta in betas])
        rows = [self._local_tensors(parameter, group["eps"]) for parameter in parameters]
        is_fp32 = all(parameter.dtype == torch.float32 for parameter in parameters)
        passes = self.passes(rows) if is_fp32 else PlainPasses(rows)
        sums = passes.moments(weights.where(applied, 0), group["eps"])
        if is_sharded(parameters[0]):
            sums = sum_over_ranks(sums) / copies_of(parameters[0])
        rms = (sums / _sizes(tuple(parameter.numel() for parameter in parameters), applied.device)).sqrt()
        passes.update(group["lr"] * applied / rms.clamp(min=1), self.decay(group), group["eps"])

    def decay(self, group: dict[str, Any]) -> float:
        """Return the weight decay to multiply by the learning rate. `decouple_lr` divides it by the peak rate."""
        return group["weight_decay"] / (group["max_lr"] if group["decouple_lr"] else 1)

    def _local_tensors(self, parameter: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return this rank's shards of the parameter, its gradient and both moments. Create the state if need be."""
        state = self.state[parameter]
        if not state:
            state |= _new_moments(parameter) | {"eps_sq": torch.tensor(eps**2), "kahan_comp": None}
        assert parameter.grad is not None
        return local(parameter), local(parameter.grad), local(state["exp_avg"]), local(state["exp_avg_sq"])


class AdamW(torch.optim.Optimizer):
    """torch's fused AdamW, applied to this rank's shard of each tensor."""

    def __init__(self, parameters: Iterable[Any], **defaults: Any) -> None:
        super().__init__(parameters, defaults | {"amsgrad": False})

    def decay(self, group: dict[str, Any]) -> float:
        """Return the weight decay to multiply by the learning rate."""
        return group["weight_decay"]

    @torch.no_grad()
    def step(self, closure: None = None, *, cancel: Tensor | None = None) -> None:  # type: ignore[override]
        """Update the parameters that have gradients. If `cancel`, a boolean on the device, is true, change nothing."""
        for group in self.param_groups:
            rows = [self._local_tensors(parameter) for parameter in group["params"] if parameter.grad is not None]
            if rows:
                parameters, gradients, means, squares, steps = map(list, zip(*rows, strict=True))
                beta1, beta2 = group["betas"]
                adamw(
                    *(parameters, gradients, means, squares, [], steps),
                    lr=group["lr"],
                    beta1=beta1,
                    beta2=beta2,
                    eps=group["eps"],
                    weight_decay=self.decay(group),
                    found_inf=None if cancel is None else cancel.float(),
                    fused=True,
                    amsgrad=False,
                    maximize=False,
                )

    def _local_tensors(self, parameter: Tensor) -> tuple[Tensor, ...]:
        """Return this rank's shards of the parameter, its gradient and both moments, then its step count."""
        state = self.state[parameter]
        if not state:
            state |= _new_moments(parameter) | {"step": torch.zeros((), device=parameter.device)}
        state["step"] = state["step"].to(parameter.device)
        return *map(local, (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"])), state["step"]


class DecoupledAdamW(AdamW):
    """AdamW whose weight decay follows the schedule, but does not scale with the peak learning rate."""

    def decay(self, group: dict[str, Any]) -> float:
        """Return the weight decay divided by the peak learning rate, since the step multiplies it by the rate."""
        return group["weight_decay"] / group["initial_lr"]

    def parts_of_update(self, parameter: Tensor) -> dict[str, Tensor]:
        """Return the parameter, its first moment and its update, recomputed for `optimizer_monitor` to log.

        As in Composer, it uses the first group's settings.
        """
        state, group = self.state[parameter], self.param_groups[0]
        steps = state["step"].clamp(min=1)
        mean, square = (state[key] / (1 - beta**steps) for key, beta in zip(_MOMENTS, group["betas"], strict=True))
        update = group["lr"] * (mean / (square.sqrt() + group["eps"]) - self.decay(group) * parameter)
        return {"param": parameter, "moment": state["exp_avg"], "update": update}


def _register(name: str, optimizer: type[torch.optim.Optimizer], **fixed: Any) -> None:
    """Register `optimizer` under `name` for configs, with the `fixed` arguments always passed."""

    @register("optimizer", name)
    def build(model: nn.Module, filter_bias_norm_wd: bool, deterministic: bool, **options: Any) -> Any:
        return optimizer(decay_groups(model.parameters(), filter_bias_norm_wd), **options, **fixed)


_register("stableadamw", StableAdamW)
_register("decoupled_stableadamw", StableAdamW, decouple_lr=True)
_register("adamw", AdamW)
_register("decoupled_adamw", DecoupledAdamW)


def fastest_passes(device: torch.device) -> Any:
    """Return the class that computes StableAdamW's step: `FusedPasses` on a GPU that passes its check, or plain."""
    if device.type != "cuda" or not triton_works():
        return PlainPasses
    try:
        from flexbert.kernels.triton.stable_adamw import FusedPasses

        check_passes(FusedPasses, device)
    except Exception as error:  # a compiler or a driver can fail in any way
        log.warning(f"The fused StableAdamW step failed its check on {device} ({error}). Using the plain one.")
        return PlainPasses
    log.info("The optimizer is StableAdamW, as fused Triton kernels.")
    return FusedPasses


def check_passes(passes: Any, device: torch.device) -> None:
    """Raise an error unless `passes` match `PlainPasses` over a normal step, a clipped one and a cancelled one."""
    gradients, results = torch.linspace(-1, 2, 9001, device=device).split([9000, 1]), []
    for each in (passes, PlainPasses):
        results.append([nn.Parameter(gradient.flip(0)) for gradient in gradients])
        optimizer = StableAdamW(results[-1], lr=0.1, weight_decay=0.1, passes=each)
        for scale in (1, 30, torch.nan):
            for parameter, gradient in zip(results[-1], gradients, strict=True):
                parameter.grad = scale * gradient
            optimizer.step(cancel=torch.tensor(scale, device=device).isnan())
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def not_cancelled(cancel: Tensor | None, device: torch.device) -> Tensor:
    """Return a boolean on the device that is true if the step is to be applied."""
    return torch.ones((), dtype=torch.bool, device=device) if cancel is None else ~cancel


def _new_moments(parameter: Tensor) -> dict[str, Any]:
    return {key: torch.zeros_like(parameter) for key in _MOMENTS}


@cache
def _sizes(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the parameters' element counts as a tensor on `device`. It is cached, to spare a copy in each step."""
    return torch.tensor(sizes, dtype=torch.float32, device=device)
