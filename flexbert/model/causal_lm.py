"""FlexBERT as a decoder."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flexbert.config.model import FlexBertConfig
from flexbert.model.masked_lm import FlexBertForMaskedLM
from flexbert.model.padded import Output


class FlexBertForCausalLM(FlexBertForMaskedLM):
    """It has the masked model's parameters, so either goes on from the other. No token sees a later one."""

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__(config if config.causal_mask else config.model_copy(update={"causal_mask": True}))

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **options: Any,
    ) -> Output:
        """As in transformers, padded `labels` line up with `input_ids`, and are shifted here."""
        if labels is not None and options.get("packing") is None:
            ignored = self.config.loss_kwargs.ignore_index
            labels = labels if attention_mask is None else torch.where(attention_mask.bool(), labels, ignored)
            labels = F.pad(labels[:, 1:], (0, 1), value=ignored)
        return super().forward(input_ids, attention_mask, labels, token_type_ids, **options)
