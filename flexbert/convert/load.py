"""From a stored model to one that runs, and from there to a folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from flexbert.convert.baseline import config_of, fold_scale, load_baseline
from flexbert.convert.export import compare_outputs, export_for_transformers
from flexbert.convert.read import read_model
from flexbert.convert.stored import StoredModel
from flexbert.convert.weights import CONFIG_DIFFERS, load_weights
from flexbert.data.tokenizer import Tokenizer, portable_files
from flexbert.errors import UserError
from flexbert.model.savable import SavableModel
from flexbert.model.tasks import MODELS
from flexbert.system.files import atomic_folder


def load_model(path_or_hub_name: str | Path) -> nn.Module:
    """Return a model in eval mode.

    Args:
        path_or_hub_name: A checkpoint, run folder or export, ours or upstream's; or a Hugging Face encoder, as
            transformers, its Trainer, sentence-transformers or peft saved it.
    """
    return build_model(read_model(path_or_hub_name))


def head_of(stored: StoredModel) -> type[SavableModel]:
    """Return our class for a stored model's head."""
    if stored.task not in MODELS:
        raise UserError(f"{stored.origin} has a {stored.task} head. The known heads are {', '.join(MODELS)}.")
    return MODELS[stored.task].for_config(stored.config) if stored.config else MODELS[stored.task]


def build_model(stored: StoredModel) -> Any:
    """Return a stored model in eval mode: one of our classes, or a transformers model for a baseline."""
    head: Any = head_of(stored)
    if stored.hf_config:
        model = load_baseline(stored, config_of(stored), stored.task)
        fold_scale(model)
    else:
        model = head(stored.architecture.for_any_machine())
        modules = tuple(f"{name}." for name, _ in model.named_children())  # as in transformers, another head is left
        weights = {name: tensor for name, tensor in stored.weights.items() if name.startswith(modules)}
        load_weights(model, weights, stored.origin, CONFIG_DIFFERS)
    model.origin = replace(stored, weights={})
    return model.eval()


def export_model(stored: StoredModel, tokenizer: Tokenizer, out: Path) -> float:
    """Write a new folder for transformers, and return the largest difference of its outputs from the model's."""
    return export_for_transformers(build_model(stored), head_of(stored), tokenizer, out)


def save_model(stored: StoredModel, tokenizer: Tokenizer | None, out: Path) -> float:
    """Write a new folder in our own format, and return the largest difference of its outputs from the model's."""
    if tokenizer:
        stored = replace(stored, tokenizer_files=portable_files(tokenizer))
    with atomic_folder(out) as folder:
        stored.save(folder)
        return compare_outputs(build_model(stored), load_model(folder), head_of(stored))
