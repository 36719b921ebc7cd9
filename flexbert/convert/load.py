"""From a stored model to one that runs."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from flexbert.convert.read import read_model
from flexbert.convert.stored import StoredModel
from flexbert.convert.weights import load_weights
from flexbert.model.tasks import MODELS


def load_model(path_or_hub_name: str | Path) -> nn.Module:
    """Open a checkpoint, run folder or export of ours or upstream's, or a Hugging Face ModernBERT, in eval mode."""
    return build_model(read_model(path_or_hub_name))


def build_model(stored: StoredModel) -> nn.Module:
    if stored.hf_config:
        from transformers import AutoConfig, AutoModelForMaskedLM

        model = AutoModelForMaskedLM.from_config(AutoConfig.for_model(**stored.hf_config))
    else:
        model = MODELS[stored.present_task](stored.architecture.for_any_machine())
        model.origin = replace(stored, weights={})
    load_weights(model, stored.weights, stored.origin)
    return model.eval()
