"""FlexBERT with a masked-language-model head."""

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

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__()
        self.config = config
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
