"""`optimizer.freeze`: parameters that are not trained, for all of a run or for its first part."""

import logging
from typing import Any

from torch import Tensor, nn

from flexbert.config.optimization import FreezeOptions
from flexbert.config.timeline import Clock
from flexbert.errors import UserError
from flexbert.optim.groups import layer_of, parameter_roles

log = logging.getLogger(__name__)


def freeze_for_good(model: nn.Module, rules: list[FreezeOptions]) -> None:
    """Turn off the gradients of the parameters that stay frozen all run. Call it before DDP or FSDP wraps them."""
    chosen = [_chosen(model, rule) for rule in rules]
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
        self.waiting = [(rule.until, _chosen(model, rule)) for rule in rules if rule.until]

    def drop_gradients(self, clock: Clock) -> int:
        """Drop the gradients of the parameters that are still frozen, and return how many rules still apply."""
        frozen = [parameters for until, parameters in self.waiting if not clock.has_reached(until)]
        for parameters in frozen:
            for parameter in parameters:
                parameter.grad = None
        return len(frozen)


def _chosen(model: nn.Module, rule: FreezeOptions) -> list[Tensor]:
    roles = parameter_roles(model)
    layers: dict[Tensor, Any] = {each: layer_of(name) for name, each in model.named_parameters()}
    for kind, wanted, found in (("role", rule.roles, roles), ("layer", rule.layers, layers)):
        missing = [each for each in wanted if each not in found.values()]
        if missing:
            raise UserError(f"optimizer.freeze names the {kind} {missing[0]}, which this model lacks. Remove it.")
    return [each for each in roles if roles[each] in rule.roles or layers[each] in rule.layers]
