"""Parameters' roles, and the groups that give a role its own rate and decay."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flexbert.config.optimization import GroupOptions, Role
from flexbert.errors import UserError


def parameter_roles(model: nn.Module) -> dict[Tensor, Role]:
    """A decoder that is tied to the embeddings has their role."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}

    def role(name: str, parameter: Tensor) -> Role:
        if parameter.ndim <= 1:
            return "bias" if name.endswith("bias") else "norm"
        is_in_a_block = re.search(r"\.\d+\.", name)
        return "embedding" if parameter in embeddings else "matrix" if is_in_a_block else "head"

    return {parameter: role(name, parameter) for name, parameter in model.named_parameters()}


def decay_groups(parameters: Iterable[Tensor], spare_vectors: bool) -> list[dict[str, Any]]:
    """Upstream's groups: one, or biases and norms without decay and then the rest."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not spare_vectors:
        return [{"params": trained}]
    vectors = {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0}
    return [vectors, {"params": [parameter for parameter in trained if parameter.ndim > 1]}]


def split_by_role(
    optimizer: torch.optim.Optimizer, roles: Mapping[Tensor, Role], settings: Mapping[Role, GroupOptions]
) -> None:
    """Move each role that has settings into groups of its own, after the others. It works on any optimizer."""
    for role, options in settings.items():
        own = options.model_dump(exclude_none=True)
        for group in list(optimizer.param_groups):
            if moved := [parameter for parameter in group["params"] if roles.get(parameter) == role]:
                if missing := own.keys() - group.keys():
                    raise UserError(f"optimizer.groups.{role}: This optimizer has no {missing.pop()}. Remove it.")
                group["params"] = [parameter for parameter in group["params"] if roles.get(parameter) != role]
                peak = {"max_lr": own["lr"]} if "lr" in own and group.get("max_lr") else {}
                optimizer.add_param_group(group | own | peak | {"params": moved})
                if not group["params"]:
                    optimizer.param_groups[:] = [each for each in optimizer.param_groups if each is not group]
