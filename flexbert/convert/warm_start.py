"""Make a model's weights from other models': with a new head or vocabulary, larger, shallower, or averaged."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from flexbert.config.changes import listed_changes
from flexbert.config.model import FlexBertConfig
from flexbert.convert.baseline import module_names
from flexbert.convert.read import read_model
from flexbert.convert.stored import StoredModel, load_weights, same_values
from flexbert.data.identity import backend_of, check_same_tokenizer
from flexbert.data.tokenizer import Tokenizer, tokenizer_from
from flexbert.errors import UserError

log = logging.getLogger(__name__)

_LAYER = re.compile(r"(?<=\.layers\.)\d+")
_FIRST_NORM = re.compile(r"layers\.0\.(attn_)?norm")  # which skip_first_prenorm leaves out
_TOKEN_TABLES = ("tok_embeddings", "decoder.")
_TOKEN_WEIGHTS = ("bert.embeddings.tok_embeddings.weight", "decoder.weight", "decoder.bias")
_MOST_PADDING = 1024  # unused rows at the end of an embedding table


def adopt_weights(model: nn.Module, stored: StoredModel, tokenizer: Tokenizer, modules: Sequence[str] = ()) -> None:
    """Load a pretrained model's weights into a new model.

    The encoder must fit exactly. The head's hidden layer is taken if it fits too. A classifier is always new.

    Args:
        model: The new model, already initialized.
        stored: The pretrained model.
        tokenizer: The new model's. Tokens that the old one lacks start from the mean of their old pieces.
        modules: The names of further modules to take, if the pretrained model has them.
    """
    if _TOKEN_WEIGHTS[0] not in stored.weights:
        what = f"a {stored.hf_config['model_type']} model" if stored.hf_config else "not a FlexBERT"
        raise UserError(
            f"{stored.origin} is {what}, so its weights do not fit. Set model.name to hf_bert, or name another."
        )
    fresh = model.state_dict()
    parts: tuple[str, ...] = ("bert.",)
    if "decoder.weight" in fresh and "decoder.weight" in stored.weights:
        parts += ("head.", "decoder.")
    elif _head_shapes(fresh) == _head_shapes(stored.weights):
        parts += ("head.",)
    parts += tuple(f"{module}." for module in modules if any(name.startswith(f"{module}.") for name in stored.weights))
    taken = {name: tensor for name, tensor in stored.weights.items() if name.startswith(parts)}
    new = {name: tensor for name, tensor in fresh.items() if not name.startswith(parts)}
    tables = [name for name in taken if name.endswith(_TOKEN_WEIGHTS) and name in fresh]
    if tables:
        rows = _old_rows(stored, tokenizer, len(taken[tables[0]]), len(fresh[tables[0]]))
        taken |= {name: _remap_embeddings(taken[name], rows) for name in tables if rows}
    is_tied = "decoder.weight" in new and new["decoder.weight"].data_ptr() == fresh[_TOKEN_WEIGHTS[0]].data_ptr()
    if is_tied and _TOKEN_WEIGHTS[0] in taken:
        new["decoder.weight"] = taken[_TOKEN_WEIGHTS[0]]
    load_weights(model, taken | new, stored.origin)
    left = [name for name in stored.weights if name not in taken]
    log.info(
        f"Loaded {len(taken)} tensors from {stored.origin}. New: {module_names(new)}. Not used: {module_names(left)}."
    )


def _head_shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items() if name.startswith("head.")}


def _old_rows(stored: StoredModel, tokenizer: Tokenizer, old_size: int, size: int) -> list[list[int]] | None:
    """Return, for each new embedding row, the old rows to average, or None if the vocabulary and size are the same."""
    rows = [[row] if row < old_size else [] for row in range(size)]
    if not stored.tokenizer_files:
        if not 0 <= old_size - len(tokenizer) < _MOST_PADDING:
            raise UserError(
                f"{stored.origin} has {old_size:,} embeddings and holds no tokenizer, and the one named has "
                f"{len(tokenizer):,} tokens. Name the one that it was trained with, or save that one in its folder."
            )
        log.warning(f"{stored.origin} holds no tokenizer, so nothing shows whether it was trained with this one.")
    old = tokenizer_from(stored.tokenizer_files) if stored.tokenizer_files else tokenizer
    old_ids, new_ids = old.get_vocab(), tokenizer.get_vocab()
    if old_ids == new_ids:
        return None if size == old_size else rows

    by_role = {
        token: getattr(old, f"{role}_id", None)
        for role, token in tokenizer.special_tokens_map.items()
        if isinstance(token, str)
    }
    for token, row in new_ids.items():
        same = old_ids.get(token, by_role.get(token))
        if same is not None:
            rows[row] = [same]
        else:
            rows[row] = old.encode(tokenizer.convert_tokens_to_string([token]), add_special_tokens=False)
    shared = len(old_ids.keys() & new_ids.keys())
    log.info(
        f"The vocabulary has changed: {shared:,} tokens keep their embeddings, and {len(new_ids) - shared:,} "
        "start from the mean of their pieces under the old tokenizer."
    )
    return rows


def _remap_embeddings(table: Tensor, rows: list[list[int]]) -> Tensor:
    """Return a table whose row i is the mean of the old rows `rows[i]`, or of all old rows if that is empty."""
    mean = table.float().mean(0)
    return torch.stack([table[pieces].float().mean(0) if pieces else mean for pieces in rows])


def grow(
    small: Mapping[str, Tensor], large: Mapping[str, Tensor], config: FlexBertConfig, mode: str
) -> dict[str, Tensor]:
    """Return a larger model's weights, filled from a smaller one's.

    Each new layer is filled from the old layer at the same relative depth.

    Args:
        small: The trained weights.
        large: The new model's initial weights.
        config: The new model's config.
        mode: `center_weights`, `tile_weights_from_edge` or `tile_weights_from_middle`.
    """
    tables = [small[name] for name in _TOKEN_WEIGHTS[:2] if name in small]
    if config.tie_word_embeddings and len(tables) == 2 and not same_values(*tables):
        raise UserError(
            "Cannot grow a model with two token tables into one with one. Set tie_word_embeddings to false."
        )
    depth = 1 + max(int(layer[0]) for name in small if (layer := _LAYER.search(name)))
    if depth > config.num_hidden_layers:
        raise UserError(f"Cannot grow {depth} layers into {config.num_hidden_layers}. The new model must be larger.")
    small_width = small["bert.embeddings.tok_embeddings.weight"].shape[1]

    def source_layer(layer: re.Match[str]) -> str:
        """Return the old layer at the same relative depth as the matched new layer, as text."""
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
        olds = _split_fused_weight(name, source, small_width, config)
        news = _split_fused_weight(name, target, config.hidden_size, config)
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
    """Return a teacher layer for each student layer: evenly spaced, and local or global like it if possible."""
    stride, chosen = (teacher.num_hidden_layers - 1) / max(1, student.num_hidden_layers - 1), list[int]()
    for place, spec in enumerate(student.layers):
        costs = [
            ((each.window is None) != (spec.window is None), layer in chosen, abs(layer - place * stride), layer)
            for layer, each in enumerate(teacher.layers)
        ]
        chosen.append(min(costs)[-1])
    return chosen


def _split_fused_weight(name: str, tensor: Tensor, width: int, config: FlexBertConfig) -> list[Tensor]:
    """Split a fused weight into Q, K and V and a GLU's two halves, to be grown separately. Others stay whole."""
    if ".Wqkv" in name:
        qkv, gated = tensor[: 3 * width], tensor[3 * width :]
        return [*qkv.chunk(3), *(gated.chunk(2) if len(gated) else [])]
    layer = _LAYER.search(name)
    return list(tensor.chunk(2)) if layer and ".Wi." in name and config.layer(int(layer[0])).mlp == "glu" else [tensor]


def _fill(old: Tensor, new: Tensor, mode: str) -> Tensor:
    """Return a tensor shaped like `new`: `old` copied into its centre, or tiled from the edge or middle, by `mode`."""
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


def average_models(names: Sequence[str]) -> StoredModel:
    """Return the mean of some models, with the last one's config and tokenizer. They are read one at a time.

    Args:
        names: What `read_model` takes, for each model.
    """
    last = read_model(names[-1])
    sums = {name: tensor.to(torch.float64, copy=True) for name, tensor in last.weights.items()}
    for path in names[:-1]:
        model = read_model(path)
        _check_alike(model, last)
        for name, total in sums.items():
            total += model.weights[name]
    weights = {name: (sums.pop(name) / len(names)).to(tensor.dtype) for name, tensor in last.weights.items()}
    return replace(last, weights=weights)


def _check_alike(model: StoredModel, last: StoredModel) -> None:
    """Raise an error unless two models can be averaged: same shapes, task, tokenizer and config but for RoPE's base."""
    both = f"{model.origin} and {last.origin}"
    ours, theirs = ({name: tensor.shape for name, tensor in each.weights.items()} for each in (model, last))
    for name in sorted(ours | theirs):
        if ours.get(name) != theirs.get(name):
            raise UserError(f"{both} differ in {name}. Average models of one shape.")
    if _outputs_of(model) != _outputs_of(last):
        raise UserError(f"{both} have different tasks, labels or pooling. Average models of one task.")
    if last.tokenizer_files and model.tokenizer_files:
        backend = backend_of(last.tokenizer_files, last.origin)
        fix = f"Average only with models like {last.origin}."
        check_same_tokenizer(model.tokenizer_files, backend, model.origin, fix)
    changes = model.config.changes_to(last.config) if model.config and last.config else []
    if any("rotary_emb_base" not in change for change in changes):
        raise UserError(f"{both} compute different things: {listed_changes(changes)}. Average models that agree.")
    if changes:  # a schedule raises RoPE's base within a run
        log.info(f"From {model.origin} to {last.origin}, {listed_changes(changes)}. The mean takes the latter's.")


def _outputs_of(model: StoredModel) -> tuple[object, ...]:
    """Return what gives a model's outputs their meaning, for comparison: its task, labels, target scale and pooling."""
    config = model.config
    scale_and_pooling = config and (config.target_mean, config.target_std, config.pooling_type)
    return model.task, model.labels, model.module_files, scale_and_pooling
