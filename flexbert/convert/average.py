"""The mean of several models' weights."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from flexbert.config.changes import listed_changes
from flexbert.convert.stored import StoredModel
from flexbert.data.identity import backend_of, check_same_tokenizer
from flexbert.errors import UserError

log = logging.getLogger(__name__)


def average_models(models: Sequence[StoredModel]) -> StoredModel:
    """The result has the last model's architecture and tokenizer."""
    last = models[-1]
    for model in models:
        shapes = [{name: tensor.shape for name, tensor in each.weights.items()} for each in (model, last)]
        if different := sorted(name for name in shapes[0] | shapes[1] if shapes[0].get(name) != shapes[1].get(name)):
            raise UserError(f"{model.origin} and {last.origin} differ in {different[0]}. Average models of one shape.")
        if _outputs_of(model) != _outputs_of(last):
            raise UserError(f"{model.origin} and {last.origin} have different tasks or labels.")
        if last.tokenizer_files and model.tokenizer_files:
            backend = backend_of(last.tokenizer_files, last.origin)
            check_same_tokenizer(
                model.tokenizer_files, backend, model.origin, f"Average only with models like {last.origin}."
            )
        if changes := model.config and last.config and model.config.changes_to(last.config):
            log.warning(
                f"From {model.origin} to {last.origin}, {listed_changes(changes)}. The mean takes the latter's."
            )
    weights = {
        name: torch.stack([model.weights[name].double() for model in models]).mean(0).to(tensor.dtype)
        for name, tensor in last.weights.items()
    }
    return replace(last, weights=weights)


def _outputs_of(model: StoredModel) -> tuple[object, ...]:
    return model.task, model.labels, model.config and (model.config.target_mean, model.config.target_std)
