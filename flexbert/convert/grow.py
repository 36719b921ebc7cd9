"""Starting a model from one of another size: a larger one by tiling, and a shallower one by taking layers."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flexbert.config.model import FlexBertConfig
from flexbert.convert.stored import StoredModel
from flexbert.convert.weights import same_values
from flexbert.errors import UserError

log = logging.getLogger(__name__)

_LAYER = re.compile(r"(?<=\.layers\.)\d+")
_FIRST_NORM = re.compile(r"layers\.0\.(attn_)?norm")  # which skip_first_prenorm leaves out
_TOKEN_TABLES = ("tok_embeddings", "decoder.")


def grow(
    small: Mapping[str, Tensor], large: Mapping[str, Tensor], config: FlexBertConfig, mode: str
) -> dict[str, Tensor]:
    """Return a larger model's weights, filled from a smaller one's.

    Each new layer is filled from the old layer at the same share of the depth.

    Args:
        small: The trained weights.
        large: The new model's initial weights.
        config: The new model's config.
        mode: `center_weights`, `tile_weights_from_edge` or `tile_weights_from_middle`.
    """
    tables = [small.get(name) for name in ("bert.embeddings.tok_embeddings.weight", "decoder.weight")]
    if config.tie_word_embeddings and all(table is not None for table in tables) and not same_values(*tables):
        raise UserError(
            "Cannot grow a model with two token tables into one with one. Set tie_word_embeddings to false."
        )
    depth = 1 + max(int(layer[0]) for name in small if (layer := _LAYER.search(name)))
    if depth > config.num_hidden_layers:
        raise UserError(f"Cannot grow {depth} layers into {config.num_hidden_layers}. The new model must be larger.")
    small_width = small["bert.embeddings.tok_embeddings.weight"].shape[1]

    def source_layer(layer: re.Match[str]) -> str:
        return str(min(round(int(layer[0]) * depth / config.num_hidden_layers), depth - 1))

    grown = dict(large)
    for name, target in large.items():
        source_name = _LAYER.sub(source_layer, name)
        if source_name not in small:
            if _FIRST_NORM.search(source_name):
                continue
            raise UserError(f"Cannot grow a model that lacks {source_name}. Give both the same kinds of layer.")
        source = small[source_name]
        if any(table in name for table in _TOKEN_TABLES) and len(source) != len(target):
            raise UserError(f"Cannot grow a vocabulary of {len(source)} into {len(target)}. Give both one vocab_size.")
        if any(old > new for old, new in zip(source.shape, target.shape, strict=True)):
            raise UserError(f"Cannot grow {name} from {list(source.shape)} to {list(target.shape)}: it would shrink.")
        if "position_embeddings" in name:  # a position keeps its row
            source = source[torch.arange(len(target)) % len(source)]
        olds = _parts(name, source, small_width, config)
        news = _parts(name, target, config.hidden_size, config)
        grown[name] = torch.cat([_fill(old, new, mode) for old, new in zip(olds, news, strict=True)])
    return grown


def take_layers(teacher: StoredModel, student: Any, layers: bool | list[int]) -> dict[str, Tensor]:
    """Return a student's first weights: some of the teacher's layers, with its embeddings and its head.

    Args:
        teacher: The trained model.
        student: The new model, as wide as the teacher.
        layers: The teacher's layer for each of the student's, or True for `spaced_layers`.
    """
    depth, wanted = teacher.architecture.num_hidden_layers, student.config.num_hidden_layers
    if not isinstance(layers, list):
        layers = spaced_layers(teacher.architecture, student.config)
    if len(layers) != wanted or max(layers) >= depth:
        raise UserError(f"objective.teacher.copy_layers must list {wanted} of the teacher's layers, 0 to {depth - 1}.")
    weights = student.state_dict()
    for name, target in weights.items():
        source_name = _LAYER.sub(lambda layer: str(layers[int(layer[0])]), name)
        source = teacher.weights.get(source_name)
        if source is None and _FIRST_NORM.search(source_name):
            continue
        if source is not None and any(table in name for table in _TOKEN_TABLES):  # each may be padded in its own way
            source = source[torch.arange(len(target)).clamp(max=len(source) - 1)]
        if source is None or source.shape != target.shape:
            raise UserError(
                f"The teacher has no {source_name} of the shape {list(target.shape)}. For copy_layers, give the "
                "student the teacher's model_config, apart from num_hidden_layers."
            )
        weights[name] = source
    log.info(f"The student starts from layers {layers} of {teacher.origin}.")
    return weights


def spaced_layers(teacher: FlexBertConfig, student: FlexBertConfig) -> list[int]:
    """Return evenly spaced layers of the teacher, with a local one for each local layer of the student."""
    stride, chosen = (teacher.num_hidden_layers - 1) / max(1, student.num_hidden_layers - 1), list[int]()
    for place, spec in enumerate(student.layers):
        costs = [
            ((each.window is None) != (spec.window is None), layer in chosen, abs(layer - place * stride), layer)
            for layer, each in enumerate(teacher.layers)
        ]
        chosen.append(min(costs)[-1])
    return chosen


def _parts(name: str, tensor: Tensor, width: int, config: FlexBertConfig) -> list[Tensor]:
    """Split a fused projection into its parts, which are tiled separately."""
    if ".Wqkv" in name:
        qkv, gated = tensor[: 3 * width], tensor[3 * width :]
        return [*qkv.chunk(3), *(gated.chunk(2) if len(gated) else [])]
    layer = _LAYER.search(name)
    return list(tensor.chunk(2)) if layer and ".Wi." in name and config.layer(int(layer[0])).mlp == "glu" else [tensor]


def _fill(old: Tensor, new: Tensor, mode: str) -> Tensor:
    starts = [(large - small) // 2 for small, large in zip(old.shape, new.shape, strict=True)]
    if mode == "tile_weights_from_edge":
        starts = [0] * old.ndim
    if mode == "center_weights":
        new = new.clone()
        new[tuple(slice(start, start + size) for start, size in zip(starts, old.shape, strict=True))] = old
        return new
    for axis, start in enumerate(starts):
        old = old.index_select(axis, (torch.arange(new.shape[axis]) - start) % old.shape[axis])
    return old
