"""Starting from a pretrained model whose head or vocabulary may differ from the new one's."""

import logging

import torch
from torch import Tensor, nn

from flexbert.convert.baseline import module_names
from flexbert.convert.stored import StoredModel
from flexbert.convert.weights import load_weights
from flexbert.data.tokenizer import Tokenizer, tokenizer_from
from flexbert.errors import UserError

log = logging.getLogger(__name__)

_TOKEN_TABLES = ("bert.embeddings.tok_embeddings.weight", "decoder.weight", "decoder.bias")
_MOST_PADDING = 1024  # unused rows at the end of an embedding table


def adopt_weights(model: nn.Module, stored: StoredModel, tokenizer: Tokenizer) -> None:
    """Load a pretrained model's weights into a new model.

    The encoder must fit exactly. The head's hidden layer is taken if it fits too. A classifier is always new.

    Args:
        model: The new model, already initialized.
        stored: The pretrained model.
        tokenizer: The new model's. Tokens that the old one lacks start from the mean of their old pieces.
    """
    fresh = model.state_dict()
    parts: tuple[str, ...] = ("bert.",)
    if "decoder.weight" in fresh and "decoder.weight" in stored.weights:
        parts += ("head.", "decoder.")
    elif _head_shapes(fresh) == _head_shapes(stored.weights):
        parts += ("head.",)
    taken = {name: tensor for name, tensor in stored.weights.items() if name.startswith(parts)}
    new = {name: tensor for name, tensor in fresh.items() if not name.startswith(parts)}
    tables = [name for name in _TOKEN_TABLES if name in taken and name in fresh]
    if tables:
        rows = _old_rows(stored, tokenizer, len(taken[tables[0]]), len(fresh[tables[0]]))
        taken |= {name: _rearranged(taken[name], rows) for name in tables if rows}
    if "decoder.weight" in new and new["decoder.weight"].data_ptr() == fresh[_TOKEN_TABLES[0]].data_ptr():
        new["decoder.weight"] = taken[_TOKEN_TABLES[0]]
    load_weights(model, taken | new, stored.origin)
    left = [name for name in stored.weights if name not in taken]
    log.info(
        f"Loaded {len(taken)} tensors from {stored.origin}. New: {module_names(new)}. Not used: {module_names(left)}."
    )


def _head_shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items() if name.startswith("head.")}


def _old_rows(stored: StoredModel, tokenizer: Tokenizer, old_size: int, size: int) -> list[list[int]] | None:
    """Return the old rows that each new row of the embeddings is made from, or None if nothing changes."""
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


def _rearranged(table: Tensor, rows: list[list[int]]) -> Tensor:
    mean = table.float().mean(0)
    return torch.stack([table[pieces].float().mean(0) if pieces else mean for pieces in rows])
