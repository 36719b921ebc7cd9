"""Pretrain and fine-tune ModernBERT-style encoders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flexbert.config.model import FlexBertConfig
    from flexbert.errors import UserError
    from flexbert.experiments.finetune import finetune
    from flexbert.inference.embed import embed
    from flexbert.inference.predict import predict
    from flexbert.main import train
    from flexbert.registry import register
    from flexbert.tasks.heads import FlexBertForCausalLM, FlexBertForMaskedLM, FlexBertForSequenceClassification
    from flexbert.tasks.load import load_model
    from flexbert.tasks.supervised import SupervisedTask
    from flexbert.tasks.task import Objective, Task
    from flexbert.training.run import Callback

__all__ = [
    "Callback",
    "FlexBertConfig",
    "FlexBertForCausalLM",
    "FlexBertForMaskedLM",
    "FlexBertForSequenceClassification",
    "Objective",
    "SupervisedTask",
    "Task",
    "UserError",
    "embed",
    "finetune",
    "load_model",
    "predict",
    "register",
    "train",
]

# Imported on first use, so that the command line starts without torch.
_MODULES = {
    "Callback": "training.run",
    "FlexBertConfig": "config.model",
    "FlexBertForCausalLM": "tasks.heads",
    "FlexBertForMaskedLM": "tasks.heads",
    "FlexBertForSequenceClassification": "tasks.heads",
    "Objective": "tasks.task",
    "SupervisedTask": "tasks.supervised",
    "Task": "tasks.task",
    "UserError": "errors",
    "embed": "inference.embed",
    "finetune": "experiments.finetune",
    "load_model": "tasks.load",
    "predict": "inference.predict",
    "register": "registry",
    "train": "main",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'flexbert' has no attribute {name!r}")
    return getattr(import_module(f"flexbert.{_MODULES[name]}"), name)
