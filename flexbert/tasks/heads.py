"""The models that tasks train: the encoder with each kind of head."""

from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flexbert.config.model import FlexBertConfig
from flexbert.convert.export import SavableModel
from flexbert.data.tokenizer import Tokenizer, add_prefix_space
from flexbert.kernels.cross_entropy import linear_cross_entropy
from flexbert.kernels.layers import matmul_operands
from flexbert.kernels.packing import Packing
from flexbert.kernels.select import Kernels
from flexbert.model.encoder import FlexBertModel
from flexbert.model.initialization import initialize
from flexbert.model.padded import Encode, Output, Unpadder, pick, pool, shaped
from flexbert.model.parts import ACTIVATIONS, Linear, Norm

Head = TypeVar("Head", bound=type[SavableModel])

MODELS: dict[str, Any] = {}
"""The class for each stored name of a head. It is built from a `FlexBertConfig` alone."""


def register_head(head: Head) -> Head:
    """Add a class to `MODELS`, so that a stored model with its `stored_name` can be loaded and exported."""
    MODELS[head.stored_name] = head
    return head


def is_fine_tuned(head_name: str) -> bool:
    """Return whether a stored head predicts something other than tokens. A task's own head does."""
    return head_name not in MODELS or MODELS[head_name].is_fine_tuned


class PredictionHead(nn.Module):
    """The hidden layer between the encoder and the projection to the vocabulary."""

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__()
        self.dense = Linear(config.hidden_size, config.hidden_size, config.head_pred_bias, "in")
        self.act = ACTIVATIONS[config.head_pred_act]()
        self.norm = Norm(config, absent=not config.head_pred_norm)

    def forward(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        return self.norm.plain(self.act(self.dense(hidden)), kernels)


@register_head
class FlexBertForMaskedLM(SavableModel):
    """The encoder with a head that predicts tokens."""

    stored_name = "masked_lm"
    transformers_suffix = "ForMaskedLM"

    @classmethod
    def for_config(cls, config: FlexBertConfig) -> type[SavableModel]:
        """Return the causal LM class if `config.causal_mask` is set, and else the masked one. They share weights."""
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
        """Return `.logits` for [rows, length] inputs, zero at padding; or, given `labels`, only `.loss`.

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
        """Return the loss of the targets' hidden states, computing their logits a chunk at a time."""
        kernels = self.bert.kernels()
        options = self.config.loss_kwargs
        totals = linear_cross_entropy(
            *matmul_operands(self.head(hidden, kernels), self.decoder),
            labels,
            scale=options.logit_scale,
            smoothing=options.label_smoothing,
            z_weight=options.lse_square_scale,
            kernel=kernels.cross_entropy_chunk,
        )
        loss, z_loss, accuracy = (total / max(1, len(labels)) for total in totals[:3])
        return Output(loss=loss, z_loss=z_loss, accuracy=accuracy, target_losses=totals.target_losses)


@register_head
class FlexBertForCausalLM(FlexBertForMaskedLM):
    """A decoder: no token sees a later one. It has the masked model's parameters, so either can start the other."""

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
        """Return logits, or the next-token loss. Padded `labels` line up with `input_ids`, and are shifted here."""
        if labels is not None and options.get("packing") is None:
            ignored = self.config.loss_kwargs.ignore_index
            labels = labels if attention_mask is None else torch.where(attention_mask.bool(), labels, ignored)
            labels = F.pad(labels[:, 1:], (0, 1), value=ignored)
        return super().forward(input_ids, attention_mask, labels, token_type_ids, **options)


@register_head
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


def label_loss(logits: Tensor, labels: Tensor, config: FlexBertConfig) -> Tensor:
    """Return the mean loss over the labels by `config.problem_type`, or zero if there are none."""
    kind, logits = config.problem_type, logits.float()
    if kind == "regression" or (kind is None and logits.shape[-1] == 1):
        errors = (logits - labels.float().view_as(logits)) / config.target_std
        return errors.square().sum() / max(1, logits.numel())
    if kind == "multi_label_classification" or (kind is None and labels.is_floating_point()):
        bits = labels.float().view_as(logits)
        total = F.binary_cross_entropy_with_logits(logits, bits, reduction="sum")
        return total / max(1, logits.numel())
    total = F.cross_entropy(logits.flatten(0, -2), labels.flatten().long(), reduction="sum")
    return total / (labels != -100).sum().clamp(min=1)


class ClassifierHead(nn.Module):
    """The hidden layer between the encoder and the classifier."""

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__()
        self.dense = Linear(config.hidden_size, config.hidden_size, config.head_class_bias, "out")
        self.act = ACTIVATIONS[config.head_class_act]()
        self.norm = Norm(config, absent=not config.head_class_norm)
        self.drop = nn.Dropout(config.head_class_dropout)

    def forward(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        return self.drop(self.norm.plain(self.act(self.dense(hidden)), kernels))


@register_head
class FlexBertForSequenceClassification(SavableModel):
    """The encoder with a head that labels or scores each document."""

    stored_name = "sequence_classification"
    transformers_suffix = "ForSequenceClassification"
    is_fine_tuned = True
    has_labels = True
    truncates = True
    exported_inputs: ClassVar[tuple[str, ...]] = ("label_type",)

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__()
        self.bert = FlexBertModel(config)
        self.head = ClassifierHead(config)
        self.classifier = Linear(config.hidden_size, self._num_outputs(), True, "final")
        initialize(self, config)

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
        """Return `.logits` for padded inputs, in the shape that transformers gives, and `.loss` if given `labels`.

        The trainer passes a flat stream instead, with its `packing`. It gets logits for `target_indices` alone.
        """
        rows, states = None, list[Tensor]() if output_hidden_states else None
        encode = partial(self.bert, hidden_states=states)
        if packing is None:
            rows = Unpadder(input_ids, attention_mask)
            logits = self._padded_logits(
                partial(encode, input_ids[rows.real], rows.packing, rows.flatten(token_type_ids)), rows
            )
        else:
            assert target_indices is not None
            logits = self._target_logits(partial(encode, input_ids, packing, token_type_ids), packing, target_indices)
        loss = None if labels is None else label_loss(logits, labels, self.config)
        return Output(logits, loss, hidden_states=shaped(states, rows))

    @classmethod
    def comparable_outputs(cls, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        return model(**inputs).logits

    def _num_outputs(self) -> int:
        return self.config.num_labels

    def _classify(self, hidden: Tensor) -> Tensor:
        """Return the classifier's outputs for hidden states. A regression's are scaled back to the labels' units."""
        logits, config = self.classifier(self.head(hidden, self.bert.kernels())), self.config
        is_standardized = (config.target_mean, config.target_std) != (0, 1)
        return logits.float() * config.target_std + config.target_mean if is_standardized else logits

    def _padded_logits(self, encode: Encode, rows: Unpadder) -> Tensor:
        """Return the logits for padded inputs, in the shape that transformers gives. `encode` runs the encoder."""
        return self._classify(pool(encode, rows.packing, self.config.pooling_type))

    def _target_logits(self, encode: Encode, packing: Packing, documents: Tensor) -> Tensor:
        """Return the logits of a packed batch at its `target_indices`, which for this head are document indices."""
        return self._classify(pool(encode, packing, self.config.pooling_type).index_select(0, documents))


@register_head
class FlexBertForTokenClassification(FlexBertForSequenceClassification):
    """The encoder with a head that labels each token."""

    stored_name = "token_classification"
    transformers_suffix = "ForTokenClassification"
    truncates = False

    @classmethod
    def export(cls, model: Any, tokenizer: Tokenizer | None, folder: Path) -> float:
        """Export the tagger. If flexbert trained it, first set its tokenizer to put a space before the first word."""
        if tokenizer and "kind" in model.origin.task_inputs:
            add_prefix_space(tokenizer.backend_tokenizer)
        return super().export(model, tokenizer, folder)

    @classmethod
    def comparable_outputs(cls, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        return model(**inputs).logits[inputs["attention_mask"].bool()]

    def _padded_logits(self, encode: Encode, rows: Unpadder) -> Tensor:
        return rows.pad(self._classify(encode()))

    def _target_logits(self, encode: Encode, packing: Packing, tokens: Tensor) -> Tensor:
        """Return [targets, labels]: the logits at these token indices of a packed batch."""
        return self._classify(encode(rows=tokens))


@register_head
class FlexBertForMultipleChoice(FlexBertForSequenceClassification):
    """The encoder with a head that gives each choice, as a document, one score."""

    stored_name = "multiple_choice"
    transformers_suffix = "ForMultipleChoice"
    has_labels = False

    @classmethod
    def comparable_outputs(cls, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """Return the logits to compare with an export's, treating the input rows as the choices of one question."""
        return model(**{name: tensor[None] for name, tensor in inputs.items()}).logits

    def _num_outputs(self) -> int:
        return 1

    def _padded_logits(self, encode: Encode, rows: Unpadder) -> Tensor:
        return super()._padded_logits(encode, rows).view(rows.real.shape[:-1])

    def _target_logits(self, encode: Encode, packing: Packing, documents: Tensor) -> Tensor:
        """Return [questions, choices] scores. `documents` has their document indices, and -1 there scores -inf."""
        scores = super()._target_logits(encode, packing, documents.clamp(min=0).flatten())
        return scores.view_as(documents).masked_fill(documents < 0, -torch.inf)


@register_head
class FlexBertForQuestionAnswering(FlexBertForSequenceClassification):
    """Scores each token as an answer's start and as its end: [rows, 2, length]. `labels` are those two places."""

    stored_name = "question_answering"
    transformers_suffix = "ForQuestionAnswering"
    has_labels = False
    truncates = False
    exported_inputs = ("max_answer_tokens", "unanswerable")

    @classmethod
    def comparable_outputs(cls, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        output = model(**inputs)
        return torch.stack([output.start_logits, output.end_logits], -1)[inputs["attention_mask"].bool()]

    def _num_outputs(self) -> int:
        return 2

    def _padded_logits(self, encode: Encode, rows: Unpadder) -> Tensor:
        return rows.pad(self._classify(encode())).masked_fill(~rows.real[..., None], -torch.inf).transpose(1, 2)

    def _target_logits(self, encode: Encode, packing: Packing, tokens: Tensor) -> Tensor:
        """Return [windows, 2, length] start and end logits. `tokens` has each window's token indices, padded by -1."""
        return pick(self._classify(encode()), tokens)
