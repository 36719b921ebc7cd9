"""For any optimizer: building it, scaling and clipping the gradients, stepping it, and storing its state."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

import flexbert.optim.muon  # noqa: F401  (it registers its entries, and those of adamw)
from flexbert import registry
from flexbert.config.optimization import EVERY_OPTIMIZERS_KEYS, GradientClippingOptions, OptimizerConfig
from flexbert.errors import UserError
from flexbert.optim.groups import decay_by_layer, decay_groups, parameter_roles, split_by_role
from flexbert.system.ranks import copies_of, local, placed_like

_HYPERPARAMETERS = {"initial_lr", "max_lr", "weight_decay", "decouple_lr", "betas", "beta1", "beta2", "eps", "momentum"}


def build_optimizer(config: OptimizerConfig, model: nn.Module, heads: nn.Module | None = None) -> Optimizer:
    """Return the configured optimizer, with a parameter group for each learning rate and weight decay.

    Args:
        config: The `optimizer` section.
        model: The model to train.
        heads: A module with further parameters to train, if the task has any.
    """
    arguments = {key: value for key, value in config.arguments().items() if key not in EVERY_OPTIMIZERS_KEYS}
    optimizer = registry.build("optimizer", config.name, arguments, model)
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"The optimizer {config.name} must give a torch.optim.Optimizer, not {optimizer!r}.")
    roles = parameter_roles(model)
    extra = {each: role for each, role in (parameter_roles(heads) if heads else {}).items() if each not in roles}
    for group in decay_groups(extra, arguments.get("filter_bias_norm_wd", False)):
        if group["params"]:
            optimizer.add_param_group(group)
    roles |= {each: role if each.ndim <= 1 else "head" for each, role in extra.items()}
    split_by_role(optimizer, roles, config.groups)
    if config.layer_decay != 1:
        decay_by_layer(optimizer, model, config.layer_decay)
    for group in optimizer.param_groups:
        group["initial_lr"] = group["lr"]
    return optimizer


def update(optimizer: Optimizer, share_of_rate: float, cancel: Tensor) -> None:
    """Step the optimizer at `share_of_rate` times each group's peak learning rate, unless `cancel` is true."""
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] * share_of_rate
    if "cancel" in inspect.signature(optimizer.step).parameters:
        optimizer.step(cancel=cancel)  # type: ignore[call-overload]
    elif not cancel:  # which waits for the device
        optimizer.step()


def named_state(optimizer: Optimizer, names: Mapping[Tensor, str]) -> dict[str, Any]:
    """Return the optimizer's state dict keyed by parameter name instead of number, as Composer stores it."""
    stored, by_number = optimizer.state_dict(), [names[parameter] for parameter in _parameters(optimizer)]
    groups = [group | {"params": [by_number[number] for number in group["params"]]} for group in stored["param_groups"]]
    return stored | {"state": {by_number[key]: state for key, state in stored["state"].items()}, "param_groups": groups}


def load_named_state(optimizer: Optimizer, names: Mapping[Tensor, str], stored: dict[str, Any]) -> bool:
    """Load a copy of what `named_state` returned. If its groups differ from ours, load nothing and return False."""
    if len(stored["param_groups"]) != len(optimizer.param_groups):
        return False
    groups, state = [], {}
    for ours, theirs in zip(optimizer.param_groups, stored["param_groups"], strict=True):
        keys = [names[parameter] for parameter in ours["params"]]
        if len(keys) == len(theirs["params"]) and all(isinstance(key, int) for key in theirs["params"]):
            keys = theirs["params"]  # an older Composer's
        if set(keys) != set(theirs["params"]):
            return False
        groups.append(theirs | {"params": keys})
        for key, parameter in zip(keys, ours["params"], strict=True):
            if key in stored["state"]:
                state[key] = {name: _copy_state_value(value, parameter) for name, value in stored["state"][key].items()}
    optimizer.load_state_dict(stored | {"state": state, "param_groups": groups})
    return True


def hyperparameters(optimizer: Optimizer, config: OptimizerConfig) -> list[dict[str, Any]]:
    """Return each group's settings that come from the config, without its state or its current learning rate."""
    keys = _HYPERPARAMETERS | config.arguments().keys() - {"lr"}
    return [
        {key: tuple(value) if isinstance(value, list) else value for key, value in group.items() if key in keys}
        for group in optimizer.param_groups
    ]


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _copy_state_value(value: Any, parameter: Tensor) -> Any:
    """Copy a stored state tensor, on the parameter's device and shards if it has its shape. Pass others through."""
    if not torch.is_tensor(value):
        return value
    return placed_like(value, parameter) if value.shape == parameter.shape else value.clone()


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
        """Return the state in GradScaler's format, or {} if scaling is off."""
        rule = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": self.GROWTH_INTERVAL}
        return {"scale": self.value.item(), "_growth_tracker": self.good_steps.item(), **rule} if self.enabled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self.enabled:
            self.value.fill_(state["scale"])
            self.good_steps.fill_(state["_growth_tracker"])


@torch.no_grad()
def share_of_norm(tensors: list[Any], order: int = 2) -> Tensor:
    """Return this rank's term of the tensors' total norm ** `order`. Sum it over the ranks, and take the root."""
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
