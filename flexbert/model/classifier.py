"""FlexBERT with a head that labels documents, labels tokens, chooses among documents, or finds an answer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flexbert.config.model import FlexBertConfig
from flexbert.kernels.packing import Packing
from flexbert.kernels.select import Kernels
from flexbert.model.encoder import FlexBertModel
from flexbert.model.initialization import initialize
from flexbert.model.padded import Output, Unpadder, shaped
from flexbert.model.parts import ACTIVATIONS, Linear, Norm
from flexbert.model.savable import SavableModel

Encode = Callable[..., Tensor]
"""Runs the encoder on the batch: for all tokens, or for some `rows`."""


def pool(encode: Encode, packing: Packing, kind: str) -> Tensor:
    """[documents, hidden size]."""
    if kind == "cls":
        return encode(rows=packing.cu_seqlens[:-1])
    if kind == "last":
        return encode(rows=packing.cu_seqlens[1:] - 1)
    hidden = encode()
    return torch.segment_reduce(hidden.float(), kind, offsets=packing.cu_seqlens, unsafe=True).to(hidden.dtype)


def pick(logits: Tensor, indices: Tensor) -> Tensor:
    """From [n, outputs]. For rows of indices it gives [rows, outputs, places], with no chance where one is -1."""
    picked = logits.index_select(0, indices.clamp(min=0).flatten()).view(*indices.shape, logits.shape[1])
    return picked if indices.ndim == 1 else picked.masked_fill(indices[..., None] < 0, -torch.inf).transpose(1, 2)


def label_loss(logits: Tensor, labels: Tensor, config: Any, class_weights: Tensor | None = None) -> Tensor:
    """The mean over the labels, and zero if there are none. `config` is ours or transformers'."""
    kind, logits = config.problem_type, logits.float()
    if kind == "regression" or (kind is None and logits.shape[-1] == 1):
        errors = (logits - labels.float().view_as(logits)) / config.target_std
        return errors.square().sum() / max(1, logits.numel())
    if kind == "multi_label_classification" or (kind is None and labels.is_floating_point()):
        bits = labels.float().view_as(logits)
        total = F.binary_cross_entropy_with_logits(logits, bits, reduction="sum", pos_weight=class_weights)
        return total / max(1, logits.numel())
    total = F.cross_entropy(logits.flatten(0, -2), labels.flatten().long(), class_weights, reduction="sum")
    return total / (labels != -100).sum().clamp(min=1)


class ClassifierHead(nn.Module):
    """What stands between the encoder and the classifier."""

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__()
        self.dense = Linear(config.hidden_size, config.hidden_size, config.head_class_bias, "out")
        self.act = ACTIVATIONS[config.head_class_act]()
        self.norm = Norm(config, absent=not config.head_class_norm)
        self.drop = nn.Dropout(config.head_class_dropout)

    def forward(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        return self.drop(self.norm.plain(self.act(self.dense(hidden)), kernels))


class FlexBertForSequenceClassification(SavableModel):
    """The encoder with a head that labels or scores each document."""

    stored_name = "sequence_classification"
    transformers_suffix = "ForSequenceClassification"
    is_fine_tuned = True
    has_labels = True
    truncates = True

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__()
        self.bert = FlexBertModel(config)
        self.head = ClassifierHead(config)
        self.classifier = Linear(config.hidden_size, self._outputs(), True, "final")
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
        """For padded inputs: `.logits` in the shape that transformers gives, and `.loss` if given `labels`.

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

    def _outputs(self) -> int:
        return self.config.num_labels

    def _classify(self, hidden: Tensor) -> Tensor:
        logits, config = self.classifier(self.head(hidden, self.bert.kernels())), self.config
        is_standardized = (config.target_mean, config.target_std) != (0, 1)
        return logits.float() * config.target_std + config.target_mean if is_standardized else logits

    def _padded_logits(self, encode: Encode, rows: Unpadder) -> Tensor:
        return self._classify(pool(encode, rows.packing, self.config.pooling_type))

    def _target_logits(self, encode: Encode, packing: Packing, documents: Tensor) -> Tensor:
        return self._classify(pool(encode, packing, self.config.pooling_type).index_select(0, documents))


class FlexBertForTokenClassification(FlexBertForSequenceClassification):
    """The encoder with a head that labels each token."""

    stored_name = "token_classification"
    transformers_suffix = "ForTokenClassification"
    truncates = False

    @classmethod
    def comparable_outputs(cls, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        return model(**inputs).logits[inputs["attention_mask"].bool()]

    def _padded_logits(self, encode: Encode, rows: Unpadder) -> Tensor:
        return rows.pad(self._classify(encode()))

    def _target_logits(self, encode: Encode, packing: Packing, tokens: Tensor) -> Tensor:
        return self._classify(encode(rows=tokens))


class FlexBertForMultipleChoice(FlexBertForSequenceClassification):
    """Each choice is a document with one score."""

    stored_name = "multiple_choice"
    transformers_suffix = "ForMultipleChoice"
    has_labels = False

    @classmethod
    def comparable_outputs(cls, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """The rows are the choices of one question."""
        return model(**{name: tensor[None] for name, tensor in inputs.items()}).logits

    def _outputs(self) -> int:
        return 1

    def _padded_logits(self, encode: Encode, rows: Unpadder) -> Tensor:
        return super()._padded_logits(encode, rows).view(rows.real.shape[:-1])

    def _target_logits(self, encode: Encode, packing: Packing, documents: Tensor) -> Tensor:
        """`documents` has a row for each question, with -1 where it has no more choices."""
        scores = super()._target_logits(encode, packing, documents.clamp(min=0).flatten())
        return scores.view_as(documents).masked_fill(documents < 0, -torch.inf)


class FlexBertForQuestionAnswering(FlexBertForSequenceClassification):
    """It scores each token as an answer's start and as its end: [rows, 2, length]. `labels` are those two places."""

    stored_name = "question_answering"
    transformers_suffix = "ForQuestionAnswering"
    has_labels = False
    truncates = False
    exported_inputs = ("max_answer_tokens", "unanswerable")

    @classmethod
    def comparable_outputs(cls, model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        output = model(**inputs)
        return torch.stack([output.start_logits, output.end_logits], -1)[inputs["attention_mask"].bool()]

    def _outputs(self) -> int:
        return 2

    def _padded_logits(self, encode: Encode, rows: Unpadder) -> Tensor:
        return rows.pad(self._classify(encode())).masked_fill(~rows.real[..., None], -torch.inf).transpose(1, 2)

    def _target_logits(self, encode: Encode, packing: Packing, tokens: Tensor) -> Tensor:
        return pick(self._classify(encode()), tokens)
