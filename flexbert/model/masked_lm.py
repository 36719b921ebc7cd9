"""FlexBERT as a language model, masked or causal, and without a head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flexbert.config.model import FlexBertConfig
from flexbert.kernels.cross_entropy import linear_cross_entropy
from flexbert.kernels.packing import Packing
from flexbert.kernels.select import Kernels
from flexbert.model.encoder import FlexBertModel
from flexbert.model.initialization import initialize
from flexbert.model.padded import Output, Unpadder, shaped
from flexbert.model.parts import ACTIVATIONS, Linear, Norm
from flexbert.model.savable import SavableModel


class PredictionHead(nn.Module):
    """What stands between the encoder and the decoder."""

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__()
        self.dense = Linear(config.hidden_size, config.hidden_size, config.head_pred_bias, "in")
        self.act = ACTIVATIONS[config.head_pred_act]()
        self.norm = Norm(config, absent=not config.head_pred_norm)

    def forward(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        return self.norm.plain(self.act(self.dense(hidden)), kernels)


class FlexBertForMaskedLM(SavableModel):
    """The encoder with a head that predicts tokens."""

    stored_name = "masked_lm"
    transformers_suffix = "ForMaskedLM"

    @classmethod
    def for_config(cls, config: FlexBertConfig) -> type[SavableModel]:
        """The masked and the causal model have the same weights, so `causal_mask` decides between them."""
        return FlexBertForCausalLM if config.causal_mask else FlexBertForMaskedLM

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__()
        self.bert = FlexBertModel(config)
        self.head = PredictionHead(config)
        self.decoder = Linear(config.hidden_size, config.vocab_size, config.decoder_bias, "final")
        initialize(self, config)
        if config.tie_word_embeddings:
            self.decoder.weight = self.bert.embeddings.tok_embeddings.weight

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        packing: Packing | None = None,
        target_indices: Tensor | None = None,
        output_hidden_states: bool = False,
    ) -> Output:
        """For [rows, length] inputs: `.logits`, zero at padding; or, given `labels`, only `.loss`.

        The trainer passes a flat stream instead, with its `packing`, and `labels` for `target_indices` alone.
        """
        rows, states = None, list[Tensor]() if output_hidden_states else None
        if packing is None:
            rows = Unpadder(input_ids, attention_mask)
            packing = rows.packing
            input_ids = input_ids[rows.real]
            token_type_ids = rows.flatten(token_type_ids)
            if labels is None:
                hidden = self.bert(input_ids, packing, token_type_ids, hidden_states=states)
                logits = self.decoder(self.head(hidden, self.bert.kernels()))
                return Output(logits=rows.pad(logits), hidden_states=shaped(states, rows))
            labels = labels[rows.real]
            target_indices = (labels != self.config.loss_kwargs.ignore_index).nonzero()[:, 0]
            labels = labels[target_indices]
        assert labels is not None and target_indices is not None
        output = self._loss(
            self.bert(input_ids, packing, token_type_ids, rows=target_indices, hidden_states=states), labels
        )
        output.hidden_states = shaped(states, rows)
        return output

    def _loss(self, hidden: Tensor, labels: Tensor) -> Output:
        """The head sees only the targets, and their logits never exist whole."""
        kernels = self.bert.kernels()
        options = self.config.loss_kwargs
        totals = linear_cross_entropy(
            self.head(hidden, kernels),
            self.decoder.weight,
            self.decoder.bias,
            labels,
            scale=options.logit_scale,
            smoothing=options.label_smoothing,
            z_weight=options.lse_square_scale,
            kernel=kernels.cross_entropy_chunk,
        )
        loss, z_loss, accuracy = (total / max(1, len(labels)) for total in totals[:3])
        return Output(loss=loss, z_loss=z_loss, accuracy=accuracy, target_losses=totals.target_losses)


class FlexBertForCausalLM(FlexBertForMaskedLM):
    """It has the masked model's parameters, so either goes on from the other. No token sees a later one."""

    stored_name = "causal_lm"
    transformers_suffix = "ForCausalLM"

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


class FlexBertEncoder(SavableModel):
    """The encoder without a head, as transformers' `AutoModel` and sentence-transformers save it."""

    stored_name = "encoder"
    transformers_suffix = ""

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__()
        self.bert = FlexBertModel(config)
        initialize(self, config)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        output_hidden_states: bool = False,
    ) -> Output:
        """Return `.last_hidden_state` for [rows, length] inputs. It is zero at padding."""
        rows = Unpadder(input_ids, attention_mask)
        states: list[Tensor] | None = [] if output_hidden_states else None
        last = self.bert(input_ids[rows.real], rows.packing, rows.flatten(token_type_ids), hidden_states=states)
        return Output(hidden_states=shaped(states or [last], rows))

    @classmethod
    def comparable_outputs(cls, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        return model(**inputs).last_hidden_state[inputs["attention_mask"].bool()]
