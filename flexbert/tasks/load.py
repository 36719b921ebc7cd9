"""Build a stored model so that it runs, and export it as its head says."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from flexbert import registry
from flexbert.config.plugins import check_keys
from flexbert.config.task import TaskConfig
from flexbert.convert.baseline import config_of, fold_scale, load_baseline
from flexbert.convert.export import SavableModel
from flexbert.convert.read import read_model
from flexbert.convert.stored import CONFIG_DIFFERS, StoredModel, load_weights
from flexbert.data.tokenizer import Tokenizer, tokenizer_from
from flexbert.errors import UserError
from flexbert.system.files import atomic_folder
from flexbert.tasks.heads import MODELS
from flexbert.tasks.task import Task


def load_model(path_or_hub_name: str | Path) -> nn.Module:
    """Return a model in eval mode, with its `tokenizer` and its `labels`.

    Args:
        path_or_hub_name: A checkpoint, run folder or export, ours or upstream's; or a Hugging Face encoder, as
            transformers, its Trainer, sentence-transformers or peft saved it.
    """
    stored = read_model(path_or_hub_name)
    model = build_model(stored)
    if stored.hf_config:  # our own classes have these as properties
        model.tokenizer = tokenizer_from(stored.tokenizer_files) if stored.tokenizer_files else None
        model.labels = list(stored.labels)
    return model


def build_model(stored: StoredModel) -> Any:
    """Return a stored model in eval mode: one of our classes, or a transformers model for a baseline."""
    if stored.hf_config:
        model = load_baseline(stored, config_of(stored), _model_class_of(stored).transformers_suffix)
        fold_scale(model)
    else:
        model = _new_model(stored)
        modules = tuple(f"{name}." for name, _ in model.named_children())  # as in transformers, another head is left
        weights = {name: tensor for name, tensor in stored.weights.items() if name.startswith(modules)}
        load_weights(model, weights, stored.origin, CONFIG_DIFFERS)
    model.origin = replace(stored, weights={}, module_files=_task_of(stored).module_files_of(stored))
    return model.eval()


def export_model(
    stored: StoredModel, tokenizer: Tokenizer, out: Path, add: Callable[[Path], float] | None = None
) -> float:
    """Write a new folder for transformers, and return the largest difference of its outputs from the model's.

    Args:
        stored: The model.
        tokenizer: The tokenizer to write beside it.
        out: The folder.
        add: Adds files before the folder appears, and returns the largest difference of their outputs.
    """

    def write(stored: StoredModel) -> float:
        """Build a stored model, export it into the new folder, and return the largest difference of the outputs."""
        model = build_model(stored)
        head = type(model) if isinstance(model, SavableModel) else _model_class_of(stored)
        return head.export(model, tokenizer, folder)

    with atomic_folder(out) as folder:
        error = _task_of(stored).export(stored, folder, write)
        return max(error, add(folder)) if add else error


def _task_of(stored: StoredModel) -> type[Task]:
    """Return the class of the task that trained a model, or else the base class."""
    entry = registry.entries("task").get(stored.task_inputs.get("kind", ""))
    return entry if isinstance(entry, type) and issubclass(entry, Task) else Task


def _model_class_of(stored: StoredModel) -> Any:
    """Return the model class for a stored model's head, or raise if none is registered."""
    if stored.task not in MODELS:
        raise UserError(f"{stored.origin} has a {stored.task} head. The known heads are {', '.join(MODELS)}.")
    return MODELS[stored.task]


def _new_model(stored: StoredModel) -> nn.Module:
    """Return the model with random weights. A task's own head is built by that task, if it is registered."""
    architecture, kind = stored.architecture.for_any_machine(), stored.task_inputs.get("kind")
    if stored.task in MODELS or not kind:
        return _model_class_of(stored).for_config(architecture)(architecture)
    if kind not in registry.entries("task"):
        raise UserError(
            f"{stored.origin} has the head of the task {kind}, which is not registered. Import the file that "
            "registers it first; on the command line, pass it to --imports."
        )
    own_keys = {
        key: value for key, value in stored.task_inputs.items() if key not in (*TaskConfig.model_fields, "label_type")
    }
    task = registry.build("task", kind, check_keys("task", kind, own_keys, "task", TaskConfig.model_fields).arguments)
    task.name, task.tokenizer = kind, tokenizer_from(stored.tokenizer_files)
    task.options = TaskConfig.model_construct(**stored.task_inputs, label_names=stored.labels or None)
    return task.new_model(architecture)
