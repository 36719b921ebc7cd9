"""From a stored model to one that runs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from flexbert.convert.baseline import config_of, fold_scale, load_baseline
from flexbert.convert.read import read_model
from flexbert.convert.stored import StoredModel
from flexbert.convert.weights import load_weights
from flexbert.model.tasks import MODELS


def load_model(path_or_hub_name: str | Path) -> nn.Module:
    """Open a checkpoint, run folder or export of ours or upstream's, or a Hugging Face encoder, in eval mode."""
    return build_model(read_model(path_or_hub_name))


def build_model(stored: StoredModel) -> Any:
    model: Any
    if stored.hf_config:
        fold_scale(model := load_baseline(stored, config_of(stored), stored.task))
    else:
        model = MODELS[stored.present_task](stored.architecture.for_any_machine())
        load_weights(model, stored.weights, stored.origin)
    model.origin = replace(stored, weights={})
    return model.eval()
