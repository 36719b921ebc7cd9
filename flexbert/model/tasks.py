"""The model for each task."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from flexbert.config.model import FlexBertConfig
from flexbert.kernels.packing import Packing
from flexbert.model.baseline import baseline_logits
from flexbert.model.causal_lm import FlexBertForCausalLM
from flexbert.model.classifier import (
    FlexBertForMultipleChoice,
    FlexBertForQuestionAnswering,
    FlexBertForSequenceClassification,
    FlexBertForTokenClassification,
)
from flexbert.model.masked_lm import FlexBertForMaskedLM
from flexbert.model.savable import SavableModel

MODELS: dict[str, Callable[[FlexBertConfig], nn.Module]] = {
    "masked_lm": FlexBertForMaskedLM,
    "causal_lm": FlexBertForCausalLM,
    "sequence_classification": FlexBertForSequenceClassification,
    "token_classification": FlexBertForTokenClassification,
    "multiple_choice": FlexBertForMultipleChoice,
    "question_answering": FlexBertForQuestionAnswering,
}
LANGUAGE_MODELS = ("masked_lm", "causal_lm")


def language_task(config: FlexBertConfig) -> str:
    return "causal_lm" if config.causal_mask else "masked_lm"


def model_task(kind: str | None) -> str:
    """The key in MODELS for a kind of fine-tuning."""
    return kind if kind in MODELS else "sequence_classification"


def task_logits(model: Any, inputs: dict[str, Tensor], packing: Packing) -> Tensor:
    """Those of `target_indices`, from a fine-tuned model of ours or of transformers'."""
    is_ours, config = isinstance(model, SavableModel), model.config
    has_types = (config.num_token_types if is_ours else getattr(config, "type_vocab_size", 0)) > 1
    inputs = {name: inputs[name] for name in ("input_ids", "target_indices", *["token_type_ids"] * has_types)}
    return model(**inputs, packing=packing).logits if is_ours else baseline_logits(model, inputs, packing)
