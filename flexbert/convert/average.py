"""The mean of several models' weights."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from flexbert.config.changes import listed_changes
from flexbert.convert.read import read_model
from flexbert.convert.stored import StoredModel
from flexbert.data.identity import backend_of, check_same_tokenizer
from flexbert.errors import UserError

log = logging.getLogger(__name__)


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
    """Raise an error unless the same weights mean the same in both models."""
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
    config = model.config
    scale_and_pooling = config and (config.target_mean, config.target_std, config.pooling_type)
    return model.task, model.labels, model.module_files, scale_and_pooling
