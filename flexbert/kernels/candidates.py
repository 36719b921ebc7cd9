"""The operations, their references, and the fast implementations that a model and a card allow."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch

from flexbert.config.model import FlexBertConfig, LayerSpec
from flexbert.errors import UserError
from flexbert.kernels import cross_entropy, flash, glu, norm, rope, sdpa
from flexbert.kernels.attention import AfterRope

# RoPE comes first, since attention is tried with the one that was chosen.
REFERENCES: dict[str, Callable[..., Any]] = {
    "rope": rope.rope,
    "attention": AfterRope(sdpa.sdpa),
    "local_attention": AfterRope(sdpa.sdpa),
    "add_norm": norm.add_norm,
    "glu": glu.glu,
    "cross_entropy_chunk": cross_entropy.cross_entropy_chunk,
}
_TRITON_MODULES = {"local_attention": "attention", "add_norm": "norm", "cross_entropy_chunk": "cross_entropy"}
_HALF = (torch.bfloat16, torch.float16)


class Candidate(NamedTuple):
    """One implementation of an operation."""

    run: Callable[..., Any]
    deterministic: bool = True


class Backend(NamedTuple):
    """What an attention back end can do."""

    generations: range  # of the card: 8 is Ampere and Ada, 9 Hopper, 10 Blackwell, and 0 none
    head_sizes: range | tuple[int, ...]
    dropout: bool = False
    alibi: bool = False
    dtypes: tuple[torch.dtype, ...] = _HALF

    def objection(self, config: FlexBertConfig, generation: int, dtype: torch.dtype) -> str | None:
        """Why this back end does not fit, if it does not."""
        objections = {
            "it needs a CUDA card": generation == 0,
            f"it does not run on compute capability {generation}.x": generation not in self.generations,
            "it needs precision amp_bf16 or amp_fp16": dtype not in self.dtypes,
            f"it has no head size {config.head_size}": config.head_size not in self.head_sizes,
            "it has no attention dropout": config.attention_probs_dropout_prob and not self.dropout,
            "it has no ALiBi": any(layer.attention == "alibi" for layer in config.layers) and not self.alibi,
        }
        return next((objection for objection, holds in objections.items() if holds), None)


# In order of preference, where there is no race.
BACKENDS = {
    "flash3": Backend(range(9, 10), range(8, 129, 8)),
    "flash4": Backend(range(9, 12), range(8, 129, 8)),
    "flash2": Backend(range(8, 13), range(8, 257, 8), dropout=True, alibi=True),
    "triton": Backend(range(8, 13), (16, 32, 64, 128), alibi=True, dtypes=(*_HALF, torch.float32)),
    "torch": Backend(range(8, 13), range(8, 193, 8), dropout=True),
}


def layers_of(operation: str, config: FlexBertConfig) -> list[LayerSpec]:
    """One of each kind of layer that uses the operation."""
    uses: dict[str, Callable[[LayerSpec], object]] = {
        "rope": lambda layer: layer.rope_dim,
        "attention": lambda layer: layer.window is None,
        "local_attention": lambda layer: layer.window is not None,
        "glu": lambda layer: "glu" in layer.mlp and config.mlp_activation in glu.ACTIVATIONS,
    }
    return list(dict.fromkeys(filter(uses.get(operation), config.layers)))


def operations_of(config: FlexBertConfig) -> list[str]:
    return [operation for operation in REFERENCES if layers_of(operation, config)]


def card_generation(device: torch.device) -> int:
    """The major compute capability. The meta device stands in for an H100."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0]
    return 9 if device.type == "meta" else 0


def candidates(
    operation: str, config: FlexBertConfig, device: torch.device, dtype: torch.dtype, wide: bool = False
) -> dict[str, Candidate]:
    """By name, the safest first. With `wide`, there are more tiles."""
    generation = card_generation(device)
    interpreted = not generation and os.environ.get("TRITON_INTERPRET") == "1"
    if config.kernels == "triton" and not (generation or interpreted):
        raise UserError("kernels: triton needs a CUDA card, or TRITON_INTERPRET=1. Set it to auto.")
    wants_triton = config.kernels == "triton" or (config.kernels == "auto" and generation > 0)
    ours = partial(_triton, operation, config, generation, dtype, wide)
    if "attention" not in operation:
        return ours() if wants_triton and dtype in (*_HALF, torch.float32) else {}

    forced = "triton" if config.cuda_graphs and device.type == "cuda" else config.attention_backend
    found: dict[str, Candidate] = {}
    for name, backend in BACKENDS.items():
        wanted = wants_triton if name == "triton" else config.use_fa2
        if not (name == forced or (forced == "auto" and wanted)):
            continue
        objection = backend.objection(config, 9 if interpreted and name == "triton" else generation, dtype)
        if not objection:
            found |= ours() if name == "triton" else _flash(name)
        if name == forced and not found:
            key = "attention_backend is" if name == config.attention_backend else "cuda_graphs needs attention by"
            raise UserError(
                f"{key} {name}, but {objection or 'it is not installed'}. Remove that key, to choose by auto."
            )
    return found


def _triton(
    operation: str, config: FlexBertConfig, generation: int, dtype: torch.dtype, wide: bool
) -> dict[str, Candidate]:
    try:
        module = import_module(f"flexbert.kernels.triton.{_TRITON_MODULES.get(operation, operation)}")
    except ImportError as error:
        return {"triton": _broken(error)}
    options = {"local": operation == "local_attention"} if "attention" in operation else {}
    return {name: Candidate(run) for name, run in module.variants(config, generation, dtype, wide, **options).items()}


def _flash(name: str) -> dict[str, Candidate]:
    try:
        loaded = {(name, True): flash.load(name, True), (f"{name} with atomics", False): flash.load(name, False)}
    except Exception as error:  # a package that was built for another torch can fail in any way
        return {name: _broken(error)}
    return {title: Candidate(AfterRope(attend), exact) for (title, exact), attend in loaded.items() if attend}


def _broken(error: Exception) -> Candidate:
    """One that did not import fails its check, and is reported like any other."""

    def run(*unused: Any) -> None:
        raise ImportError(f"it did not import: {error}") from error

    return Candidate(run)
