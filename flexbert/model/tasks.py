"""The model for each task."""

from typing import Any

from torch import Tensor

from flexbert.config.model import FlexBertConfig
from flexbert.kernels.packing import Packing
from flexbert.model.baseline import baseline_logits
from flexbert.model.classifier import (
    FlexBertForMultipleChoice,
    FlexBertForQuestionAnswering,
    FlexBertForSequenceClassification,
    FlexBertForTokenClassification,
)
from flexbert.model.masked_lm import FlexBertEncoder, FlexBertForCausalLM, FlexBertForMaskedLM
from flexbert.model.savable import SavableModel

MODELS: dict[str, Any] = {
    head.stored_name: head
    for head in (
        FlexBertEncoder,
        FlexBertForMaskedLM,
        FlexBertForCausalLM,
        FlexBertForSequenceClassification,
        FlexBertForTokenClassification,
        FlexBertForMultipleChoice,
        FlexBertForQuestionAnswering,
    )
}
LANGUAGE_MODELS = tuple(name for name, head in MODELS.items() if not head.is_fine_tuned)


def language_task(config: FlexBertConfig) -> str:
    return FlexBertForMaskedLM.for_config(config).stored_name


def model_task(kind: str | None) -> str:
    """The key in MODELS for a kind of fine-tuning."""
    return kind if kind in MODELS else "sequence_classification"


def task_logits(model: Any, inputs: dict[str, Tensor], packing: Packing) -> Tensor:
    """Those of `target_indices`, from a fine-tuned model of ours or of transformers'."""
    is_ours, config = isinstance(model, SavableModel), model.config
    has_types = (config.num_token_types if is_ours else getattr(config, "type_vocab_size", 0)) > 1
    inputs = {name: inputs[name] for name in ("input_ids", "target_indices", *["token_type_ids"] * has_types)}
    return model(**inputs, packing=packing).logits if is_ours else baseline_logits(model, inputs, packing)
