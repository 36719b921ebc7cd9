"""Parameters' roles, and what is set by role or by layer: the learning rate, weight decay, and freezing."""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flexbert.config.optimization import FreezeOptions, GroupOptions, Role
from flexbert.config.timeline import Clock
from flexbert.errors import UserError

log = logging.getLogger(__name__)


def layer_of(name: str) -> int | None:
    """Return the number of the block that a parameter is in, by its name, or None if it is in none."""
    found = re.search(r"\.(\d+)\.", name)
    return int(found[1]) if found else None


def parameter_roles(model: nn.Module) -> dict[Tensor, Role]:
    """Return each parameter's role: embedding, matrix (in a block), head, norm or bias.

    A decoder that is tied to the embeddings counts as `embedding`.
    """
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}

    def role(name: str, parameter: Tensor) -> Role:
        if parameter.ndim <= 1:
            return "bias" if name.endswith("bias") else "norm"
        is_in_a_block = layer_of(name) is not None
        return "embedding" if parameter in embeddings else "matrix" if is_in_a_block else "head"

    return {parameter: role(name, parameter) for name, parameter in model.named_parameters()}


def decay_groups(parameters: Iterable[Tensor], spare_vectors: bool) -> list[dict[str, Any]]:
    """Group the trainable parameters: in one group, or with `spare_vectors` first the 1-D ones with no decay."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not spare_vectors:
        return [{"params": trained}]
    vectors = {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0}
    return [vectors, {"params": [parameter for parameter in trained if parameter.ndim > 1]}]


def split_by_role(
    optimizer: torch.optim.Optimizer, roles: Mapping[Tensor, Role], settings: Mapping[Role, GroupOptions]
) -> None:
    """Move the parameters of each role in `settings` into new groups, with that role's rate and decay."""
    for role, options in settings.items():
        own = options.model_dump(exclude_none=True)
        for group in _split_off(optimizer, {parameter for parameter in roles if roles[parameter] == role}):
            missing = own.keys() - group.keys()
            if missing:
                raise UserError(f"optimizer.groups.{role}: This optimizer has no {missing.pop()}. Remove it.")
            group |= own | ({"max_lr": own["lr"]} if "lr" in own and group.get("max_lr") else {})


def decay_by_layer(optimizer: torch.optim.Optimizer, model: nn.Module, factor: float) -> None:
    """Give each block `factor` times the learning rate of the one above. The embeddings count as the lowest."""
    layers = {each: -1 if "embeddings." in name else layer_of(name) for name, each in model.named_parameters()}
    from_the_top = sorted({layer for layer in layers.values() if layer is not None}, reverse=True)
    for depth, layer in enumerate(from_the_top, 1):
        for group in _split_off(optimizer, {parameter for parameter in layers if layers[parameter] == layer}):
            group |= {key: group[key] * factor**depth for key in ("lr", "max_lr") if group.get(key)}


def _split_off(optimizer: torch.optim.Optimizer, chosen: set[Any]) -> list[dict[str, Any]]:
    """Move the chosen parameters into new groups that copy their old groups' settings, and return those."""
    added = []
    for group in list(optimizer.param_groups):
        moved = [parameter for parameter in group["params"] if parameter in chosen]
        if moved:
            group["params"] = [parameter for parameter in group["params"] if parameter not in chosen]
            optimizer.add_param_group(group | {"params": moved})
            added.append(optimizer.param_groups[-1])
            if not group["params"]:
                optimizer.param_groups[:] = [each for each in optimizer.param_groups if each is not group]
    return added


def freeze_for_good(model: nn.Module, rules: list[FreezeOptions]) -> None:
    """Turn off the gradients of the parameters that stay frozen all run. Call it before DDP or FSDP wraps them."""
    chosen = [_parameters_to_freeze(model, rule) for rule in rules]
    if rules and set().union(*chosen) == set(model.parameters()):
        raise UserError("optimizer.freeze leaves nothing to train. Take out a role or a layer.")
    for rule, parameters in zip(rules, chosen, strict=True):
        log.info(f"{sum(map(Tensor.numel, parameters)):,} parameters are frozen until {rule.until or 'the end'}.")
        if not rule.until:
            for parameter in parameters:
                parameter.requires_grad_(False)


class Thaw:
    """Freezes parameters for the first part of a run by dropping their gradients: DDP cannot add any later."""

    def __init__(self, model: nn.Module, rules: list[FreezeOptions]) -> None:
        self.waiting = [(rule.until, _parameters_to_freeze(model, rule)) for rule in rules if rule.until]

    def drop_gradients(self, clock: Clock) -> int:
        """Drop the gradients of the parameters that are still frozen, and return how many rules still apply."""
        frozen = [parameters for until, parameters in self.waiting if not clock.has_reached(until)]
        for parameters in frozen:
            for parameter in parameters:
                parameter.grad = None
        return len(frozen)


def _parameters_to_freeze(model: nn.Module, rule: FreezeOptions) -> list[Tensor]:
    """Return the parameters with one of the rule's roles or layers. Raise an error if it names one that is missing."""
    roles = parameter_roles(model)
    layers: dict[Tensor, Any] = {each: layer_of(name) for name, each in model.named_parameters()}
    for kind, wanted, found in (("role", rule.roles, roles), ("layer", rule.layers, layers)):
        missing = [each for each in wanted if each not in found.values()]
        if missing:
            raise UserError(f"optimizer.freeze names the {kind} {missing[0]}, which this model lacks. Remove it.")
    return [each for each in roles if roles[each] in rule.roles or layers[each] in rule.layers]
