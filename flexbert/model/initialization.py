"""Initializing weights, by each of upstream's methods."""

import math

import torch
from torch import nn

from flexbert.config.model import FlexBertConfig
from flexbert.kernels.layers import Linear


@torch.no_grad()
def initialize(model: nn.Module, config: FlexBertConfig) -> None:
    """Draw the weights of every linear and embedding layer in `model`, by `config.init_method`."""
    for module in model.modules():
        if not isinstance(module, Linear | nn.Embedding) or module.weight.is_meta:
            continue
        std, cutoff = _std_and_cutoff(module, config)
        if isinstance(module, nn.Embedding) and config.init_small_embedding:
            module.weight.uniform_(-1e-4, 1e-4)
        elif cutoff is None:
            module.weight.normal_(std=std)
        else:
            nn.init.trunc_normal_(module.weight, std=std, a=-cutoff * std, b=cutoff * std)

        if isinstance(module, Linear):
            if module.bias is not None:
                module.bias.zero_()
        elif config.init_method == "default" and module.padding_idx is not None:
            module.weight[module.padding_idx] = 0


def _std_and_cutoff(module: Linear | nn.Embedding, config: FlexBertConfig) -> tuple[float, float | None]:
    """Return the standard deviation, and at how many of them the distribution is cut off."""
    inputs = module.weight.shape[1]
    role, layer = (module.role, module.layer) if isinstance(module, Linear) else ("in", None)
    megatron = {
        "in": config.init_std,
        "out": config.init_std / math.sqrt(2 * config.num_hidden_layers),
        "final": config.hidden_size**-0.5,
    }
    return {
        "default": (config.init_std, None),
        "normal": (config.init_std, config.init_cutoff_factor),
        "fan_in": (inputs**-0.5, None),
        "kaiming_normal": (math.sqrt(2 / inputs), None),
        "mitchell": ((inputs * (1 if layer is None else 2 * (layer + 1))) ** -0.5, 3.0),
        "full_megatron": (megatron[role], config.init_cutoff_factor or 3.0),
    }[config.init_method]
