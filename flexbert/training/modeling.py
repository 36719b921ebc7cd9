"""Building the model of a run and its objective, with the weights that a new run starts from."""

import json
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from flexbert import registry
from flexbert.checkpoint.start import Start
from flexbert.config.run import CompileOptions, RunConfig
from flexbert.config.task import TaskInputs
from flexbert.convert.adopt import adopt_weights
from flexbert.convert.grow import grow, take_layers
from flexbert.convert.read import from_checkpoint, read_model
from flexbert.convert.stored import StoredModel
from flexbert.convert.weights import check_weights
from flexbert.errors import UserError
from flexbert.model.flops import document_costs
from flexbert.model.tasks import MODELS, model_task
from flexbert.objectives.objective import Learner, Objective
from flexbert.optim.freezing import freeze_for_good
from flexbert.system.startup import dtype_of, resolve_precision
from flexbert.training.hf_bert import new_hf_model
from flexbert.training.inputs import Inputs

log = logging.getLogger(__name__)

LONG_DOCUMENTS = 2048


def build_learner(config: RunConfig, inputs: Inputs, start: Start, device: torch.device) -> Learner:
    """A checkpoint's weights are only checked here. They are loaded with the rest of its state."""
    torch.manual_seed(config.seed)
    if config.task and start.checkpoint:  # a trained classifier keeps the scale that it has learnt on
        stored, ours = (
            from_checkpoint(start.checkpoint, config.load_ignore_options),
            inputs.hf_config or config.model.architecture,
        )
        theirs = stored.config.to_dict() if stored.config else stored.hf_config or {}
        ours.target_mean, ours.target_std = theirs.get("target_mean", 0.0), theirs.get("target_std", 1.0)
    model: Any = new_model(config, inputs, is_first_start=not start.checkpoint)
    if start.checkpoint:
        check_weights(model, start.checkpoint.weights, start.path)
    elif growth := config.init_from_checkpoint:
        small = read_model(growth.source)
        inputs.check_tokenizer_of(small, "Set model.tokenizer_name to that one.")
        model.load_state_dict(grow(small.weights, model.state_dict(), model.config, growth.mode))
        log.info(f"Grew the model from {small.origin} by {growth.mode}.")
    elif (pretrained := inputs.pretrained) and not _is_loaded_by_transformers(config, inputs):
        adopt_weights(model, pretrained, inputs.tokenizer)
    elif config.teacher and config.teacher.copy_layers:
        model.load_state_dict(take_layers(read_model(config.teacher.path), model, config.teacher.copy_layers))
    log.info(f"The model has {sum(parameter.numel() for parameter in model.parameters()):,} parameters.")
    freeze_for_good(model, config.optimizer.freeze)

    asked = not inputs.hf_config and config.model.architecture.compile_model
    if config.compile_config or (asked and device.type == "cuda"):
        options = (config.compile_config or CompileOptions()).to_dict()
        compile_model = model.compile if inputs.hf_config else model.bert.compile_blocks
        compile_model(**options)
    elif asked:
        log.info("Not compiling, since compile_model is for GPUs. To compile here anyway, set compile_config: {}.")
    return Learner(model, new_objective(config, inputs, model), dtype_on(device, config))


def new_model(config: RunConfig, inputs: Inputs, is_first_start: bool = False) -> nn.Module:
    task = config.task
    stored = StoredModel(config.run_name, {}, tokenizer_files=inputs.tokenizer_files)
    if task:
        stored.task, stored.labels = model_task(task.kind), task.label_names or []
        stored.task_inputs = task.model_dump(include=set(TaskInputs.model_fields))
    model: Any
    if inputs.hf_config:
        first = inputs.pretrained if is_first_start and _is_loaded_by_transformers(config, inputs) else None
        model = new_hf_model(
            config, inputs.hf_config, stored.task, first, is_first_start and config.model.use_pretrained
        )
        stored.hf_config = json.loads(model.config.to_json_string(use_diff=False))
    else:
        stored.config = config.model.architecture.model_copy(update={"compile_model": False})
        model = MODELS[stored.present_task](stored.config)
        model.bert.gradient_checkpointing = config.recomputes_blocks
    model.origin = stored
    return model


def _is_loaded_by_transformers(config: RunConfig, inputs: Inputs) -> bool:
    """Weights that have had surgery fit only once the model has had it too."""
    return bool(inputs.hf_config and inputs.pretrained and (config.task or not inputs.pretrained.surgery))


def new_objective(config: RunConfig, inputs: Inputs, model: nn.Module) -> Objective:
    chosen = config.chosen_objective
    objective = registry.build("objective", chosen.name, chosen.arguments())
    if not isinstance(objective, Objective) or not hasattr(objective, "training"):
        raise UserError(f"The objective {chosen.name} must subclass flexbert.Objective, and call super().__init__().")
    objective.tokenizer = inputs.tokenizer
    objective.setup(model, config)
    return objective


def dtype_on(device: torch.device, config: RunConfig) -> torch.dtype:
    """Of the matrix products."""
    return dtype_of(resolve_precision(config.precision, device))


def cost_model(config: RunConfig) -> Callable[[np.ndarray], np.ndarray] | None:
    """For dealing. In short documents attention adds little, and equal tokens fill the microbatches better."""
    corpus = config.train_loader.corpus
    if not corpus or corpus.max_seq_len < LONG_DOCUMENTS or config.model.name == "hf_bert":
        return None
    return partial(document_costs, config.model.architecture)
