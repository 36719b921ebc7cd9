"""Building the model of a run, with the weights that it starts from."""

import logging
from typing import Any

import torch
from composer.devices import Device

from flexbert.checkpoint.start import Start
from flexbert.config.run import CompileOptions, RunConfig
from flexbert.convert.adopt import adopt_weights
from flexbert.convert.grow import grow
from flexbert.convert.read import read_model
from flexbert.convert.weights import load_weights
from flexbert.model.tasks import MODELS, model_task
from flexbert.training.hf_bert import HuggingFaceTask, new_hf_model
from flexbert.training.inputs import Inputs
from flexbert.training.task import FineTuningTask, MaskedLMTask, Task

log = logging.getLogger(__name__)


def build_task(config: RunConfig, inputs: Inputs, start: Start, device: Device) -> Task:
    torch.manual_seed(config.seed)
    task = new_task(config, inputs, downloads_weights=config.model.use_pretrained and not start.checkpoint)
    model: Any = task.model

    if start.checkpoint:
        load_weights(model, start.checkpoint.weights, start.path)
    elif growth := config.init_from_checkpoint:
        small = read_model(growth.source)
        model.load_state_dict(grow(small.weights, model.state_dict(), model.config, growth.mode))
        log.info(f"Grew the model from {small.origin} by {growth.mode}.")
    elif pretrained := inputs.pretrained:
        adopt_weights(model, pretrained, inputs.tokenizer)
    log.info(f"The model has {sum(parameter.numel() for parameter in model.parameters()):,} parameters.")

    asked = task.architecture and config.model.architecture.compile_model
    if config.compile_config or (asked and device.name == "gpu"):
        options = (config.compile_config or CompileOptions()).to_dict()
        compile_model = model.bert.compile_blocks if task.architecture else model.compile
        compile_model(**options)
    elif asked:
        log.info("Not compiling, since compile_model is for GPUs. To compile here anyway, set compile_config: {}.")
    return task


def new_task(config: RunConfig, inputs: Inputs, downloads_weights: bool = False) -> Task:
    train_metrics = not config.model.disable_train_metrics
    if inputs.hf_config:
        return HuggingFaceTask(new_hf_model(config, inputs.hf_config, downloads_weights), train_metrics)
    architecture = config.model.architecture.model_copy(update={"compile_model": False})
    model: Any = MODELS[model_task(config.task.kind) if config.task else "masked_lm"](architecture)
    model.bert.gradient_checkpointing = config.model.gradient_checkpointing
    for block in model.bert.blocks:  # Composer's FSDP reads these
        vars(block).update(_fsdp_wrap=True, _activation_checkpointing=True)
    return FineTuningTask(model, config.task) if config.task else MaskedLMTask(model, train_metrics)
