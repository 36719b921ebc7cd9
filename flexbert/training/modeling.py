"""Build the model of a run, with the weights that a new run starts from."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from flexbert.config.run import CompileOptions, RunConfig
from flexbert.convert.read import read_model
from flexbert.convert.stored import check_weights
from flexbert.convert.warm_start import adopt_weights, grow
from flexbert.model.encoder import encoders_in
from flexbert.model.flops import document_costs
from flexbert.optim.groups import freeze_for_good
from flexbert.system.startup import dtype_of, resolve_precision
from flexbert.tasks.task import Learner
from flexbert.training.hf_bert import new_hf_model
from flexbert.training.resolve import Inputs, ResolvedRun

log = logging.getLogger(__name__)

LONG_DOCUMENTS = 2048


def build_learner(run: ResolvedRun, device: torch.device) -> Learner:
    """Build the model with its initial weights, and its task. A checkpoint's weights are checked, but not loaded."""
    config, inputs, start = run.config, run.inputs, run.start
    torch.manual_seed(config.seed)
    model: Any = new_model(inputs, is_first_start=not start.checkpoint)
    if start.checkpoint:
        check_weights(model, start.checkpoint.weights, start.path)
    elif growth := config.init_from_checkpoint:
        small = read_model(growth.source)
        inputs.check_tokenizer_of(small, "Set model.tokenizer_name to that one.")
        model.load_state_dict(grow(small.weights, model.state_dict(), model.config, growth.mode))
        log.info(f"Grew the model from {small.origin} by {growth.mode}.")
    elif inputs.pretrained and not _is_loaded_by_transformers(inputs):
        adopt_weights(model, inputs.pretrained, inputs.tokenizer, inputs.task.added_modules)
    elif weights := inputs.task.first_weights(model):
        model.load_state_dict(weights)
    log.info(f"The model has {sum(parameter.numel() for parameter in model.parameters()):,} parameters.")
    freeze_for_good(model, config.optimizer.freeze)

    wants_compiling = not inputs.hf_config and config.model.architecture.compile_model
    if config.compile_config or (wants_compiling and device.type == "cuda"):
        compilers = [model.compile] if inputs.hf_config else [each.compile_blocks for each in encoders_in(model)]
        for compile_model in compilers:
            compile_model(**(config.compile_config or CompileOptions()).to_dict())
    elif wants_compiling:
        log.info("Not compiling, since compile_model is for GPUs. To compile here anyway, set compile_config: {}.")
    inputs.task.setup(model, config)
    return Learner(model, inputs.task, dtype_of(resolve_precision(config.precision, device)))


def new_model(inputs: Inputs, is_first_start: bool = False) -> nn.Module:
    """Build the encoder with its task's head. Only transformers' models get pretrained weights here."""
    config, stored = inputs.config, inputs.stored_model()
    model: Any
    if inputs.hf_config:
        first = inputs.pretrained if is_first_start and _is_loaded_by_transformers(inputs) else None
        downloads = is_first_start and config.model.use_pretrained
        model = new_hf_model(config, inputs.hf_config, stored.task, first, downloads)
        stored = replace(stored, hf_config=json.loads(model.config.to_json_string(use_diff=False)))
    else:
        model = inputs.task.new_model(stored.architecture)
    inputs.task.add_layers(model, inputs.pretrained if is_first_start else None)
    for encoder in encoders_in(model):
        encoder.gradient_checkpointing = config.recomputes_blocks
    model.origin = stored
    return model


def _is_loaded_by_transformers(inputs: Inputs) -> bool:
    """Return whether an `hf_bert` gets its pretrained weights through transformers' own loader.

    It does not in pretraining from a model that Composer's ALiBi or GLU algorithm has changed.
    """
    return bool(inputs.hf_config and inputs.pretrained and (inputs.config.task or not inputs.pretrained.surgery))


def cost_model(config: RunConfig) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return a function from document lengths to compute costs, to balance the ranks; None to balance by tokens."""
    corpus = config.train_loader.corpus
    if not corpus or corpus.max_seq_len < LONG_DOCUMENTS or config.model.name == "hf_bert":
        return None
    return partial(document_costs, config.model.architecture)
