"""The model for each task."""

from typing import Any

from flexbert.model.classifier import (
    FlexBertForMultipleChoice,
    FlexBertForQuestionAnswering,
    FlexBertForSequenceClassification,
    FlexBertForTokenClassification,
)
from flexbert.model.masked_lm import FlexBertEncoder, FlexBertForCausalLM, FlexBertForMaskedLM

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
