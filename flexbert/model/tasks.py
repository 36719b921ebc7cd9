"""The model for each task."""

from collections.abc import Callable

from torch import nn

from flexbert.config.model import FlexBertConfig
from flexbert.model.causal_lm import FlexBertForCausalLM
from flexbert.model.classifier import (
    FlexBertForMultipleChoice,
    FlexBertForSequenceClassification,
    FlexBertForTokenClassification,
)
from flexbert.model.masked_lm import FlexBertForMaskedLM

MODELS: dict[str, Callable[[FlexBertConfig], nn.Module]] = {
    "masked_lm": FlexBertForMaskedLM,
    "causal_lm": FlexBertForCausalLM,
    "sequence_classification": FlexBertForSequenceClassification,
    "token_classification": FlexBertForTokenClassification,
    "multiple_choice": FlexBertForMultipleChoice,
}
LANGUAGE_MODELS = ("masked_lm", "causal_lm")


def language_task(config: FlexBertConfig) -> str:
    return "causal_lm" if config.causal_mask else "masked_lm"


def model_task(kind: str | None) -> str:
    """The key in MODELS for a kind of fine-tuning."""
    return kind if kind in MODELS else "sequence_classification"
