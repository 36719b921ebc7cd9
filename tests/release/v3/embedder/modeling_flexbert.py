"""FlexBERT for transformers, on padded batches. It needs only torch and transformers 4.48 or later.

`flexbert export` puts this file beside the weights of a model that ModernBERT cannot express.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel, modeling_outputs


class FlexBertConfig(PretrainedConfig):
    """Its attributes are the keys of config.json, which are those of flexbert's `model_config`."""

    model_type = "flexbert"

    def __init__(self, tie_word_embeddings: bool = True, pad_token_id: int | None = None, **options: Any) -> None:
        super().__init__(tie_word_embeddings=tie_word_embeddings, pad_token_id=pad_token_id, **options)

    def kind_of(self, part: str, layer: int) -> str:
        initial = getattr(self, f"initial_{part}_layer") if layer < self.num_initial_layers else None
        return initial or getattr(self, f"{part}_layer")


def activation(name: str | None) -> nn.Module:
    if name == "gelu_tanh":
        return nn.GELU("tanh")
    if name == "softmin":
        return nn.Softmin(-1)
    classes = {each.lower(): each for each in dir(nn) if each[0].isupper()} | {"swish": "SiLU"}
    return getattr(nn, classes[(name or "identity").replace("_", "")])()


def norm(config: FlexBertConfig, is_present: bool = True) -> nn.Module:
    if not is_present:
        return nn.Identity()
    if config.normalization == "rmsnorm":
        return nn.RMSNorm(config.hidden_size, config.norm_kwargs["eps"])
    return nn.LayerNorm(config.hidden_size, **config.norm_kwargs)


class Embeddings(nn.Module):
    """A token's embedding, with those of its position and type if the model has them."""

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__()
        width, types = config.hidden_size, config.num_token_types
        positions = config.max_position_embeddings if config.embedding_layer == "absolute_pos" else 0
        self.tok_embeddings = nn.Embedding(config.vocab_size, width, config.pad_token_id)
        self.position_embeddings = nn.Embedding(positions, width) if positions else None
        self.token_type_embeddings = nn.Embedding(types, width) if types else None
        self.norm = norm(config, config.embed_norm)
        self.drop = nn.Dropout(config.embed_dropout_prob)

    def forward(self, x: Tensor, positions: Tensor, types: Tensor | None) -> Tensor:
        if self.position_embeddings is not None:
            x = x + self.position_embeddings(positions)
        if self.token_type_embeddings is not None:
            x = x + self.token_type_embeddings(torch.zeros_like(positions) if types is None else types)
        return self.drop(self.norm(x))


class Attention(nn.Module):
    """Global or in a sliding window, with RoPE, ALiBi or neither."""

    def __init__(self, config: FlexBertConfig, layer: int) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.kind, period = config.kind_of("attention", layer), config.global_attn_every_n_layers
        self.is_local = config.sliding_window > 0 and (period <= 0 or layer % period != 0)
        self.Wqkv = nn.Identity() if "parallel" in self.kind else nn.Linear(width, 3 * width, config.attn_qkv_bias)
        self.Wo = nn.Linear(width, width, config.attn_out_bias)
        self.drop = nn.Dropout(config.attn_out_dropout_prob)

    def forward(self, x: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        qkv = self.Wqkv(x).unflatten(2, (3, self.config.num_attention_heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each [rows, heads, length, head size]
        if "rope" in self.kind:
            q, k = self.rotate(q, positions), self.rotate(k, positions)
        if self.config.qk_norm:
            q, k = (F.rms_norm(x, x.shape[-1:], eps=self.config.norm_kwargs["eps"]).to(v.dtype) for x in (q, k))
        dropout = self.config.attention_probs_dropout_prob if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, self.mask(positions, real, v.dtype), dropout)
        return self.drop(self.Wo(mixed.transpose(1, 2).flatten(2)))

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        config = self.config
        dim = (self.is_local and config.local_attn_rotary_emb_dim) or config.rotary_emb_dim or x.shape[-1]
        has_own_base = self.is_local and config.local_attn_rotary_emb_base > 0
        base = config.local_attn_rotary_emb_base if has_own_base else config.rotary_emb_base
        angles = positions[:, None, :, None] * (1.0 / base ** (torch.arange(0, dim, 2, device=x.device) / dim))
        axis, shape = (-1, (-1, 2)) if config.rotary_emb_interleaved else (-2, (2, -1))
        first, second = x[..., :dim].unflatten(-1, shape).unbind(axis)
        turned = [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()]
        return torch.cat([torch.stack(turned, axis).flatten(-2).to(x.dtype), x[..., dim:]], -1)

    def mask(self, positions: Tensor, real: Tensor, dtype: torch.dtype) -> Tensor:
        """Which keys each query sees; or with ALiBi, what is added to their scores."""
        config, seen = self.config, real[:, None, None, :]
        if not (self.is_local or config.causal_mask or self.kind == "alibi"):
            return seen
        back = positions[:, None, :, None] - positions[:, None, None, :]
        if self.is_local:
            seen = seen & (back.abs() <= config.sliding_window // 2)
        if config.causal_mask:
            seen = seen & (back >= 0)
        seen = seen | ~real[:, None, :, None]  # padding that saw nothing would give NaN
        if self.kind != "alibi":
            return seen
        heads = config.num_attention_heads
        whole = 2 ** (heads.bit_length() - 1)  # past a power of two, the slopes fall between the others
        steps = torch.cat([torch.arange(whole) + 1.0, torch.arange(heads - whole) + 0.5]).to(real.device)
        biases = -(2 ** (-8 * steps / whole))[:, None, None] * back.abs()
        return torch.where(seen, biases.to(dtype), -torch.inf)


class MLP(nn.Module):
    """Plain or gated."""

    def __init__(self, config: FlexBertConfig, layer: int) -> None:
        super().__init__()
        kind, width, inner = config.kind_of("mlp", layer), config.hidden_size, config.intermediate_size
        self.is_gated = kind != "mlp"
        projected = inner * (1 + self.is_gated)
        self.Wi = nn.Identity() if "parallel" in kind else nn.Linear(width, projected, config.mlp_in_bias)
        self.act = activation(config.hidden_act)
        self.drop = nn.Dropout(config.mlp_dropout_prob)
        self.Wo = nn.Linear(inner, width, config.mlp_out_bias)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.Wi(x).chunk(2, -1) if self.is_gated else (self.Wi(x), 1)
        return self.Wo(self.drop(self.act(value) * gate))


class Block(nn.Module):
    """Attention and an MLP: with norms before them, with norms after them, or side by side."""

    def __init__(self, config: FlexBertConfig, layer: int) -> None:
        super().__init__()
        self.kind = config.kind_of("bert", layer)
        self.attn, self.mlp = Attention(config, layer), MLP(config, layer)
        is_normed = layer == 0 and config.skip_first_prenorm and config.embed_norm
        first_norm = norm(config, self.kind == "postnorm" or not is_normed)
        if self.kind == "parallel_prenorm":
            self.widths = [3 * config.hidden_size, 2 * config.intermediate_size]
            self.norm, self.Wqkvff = first_norm, nn.Linear(config.hidden_size, sum(self.widths), config.attn_qkv_bias)
        else:
            self.attn_norm, self.mlp_norm = first_norm, norm(config)

    def forward(self, x: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        if self.kind == "prenorm":
            x = x + self.attn(self.attn_norm(x), positions, real)
            return x + self.mlp(self.mlp_norm(x))
        if self.kind == "postnorm":
            x = self.attn_norm(x + self.attn(x, positions, real))
            return self.mlp_norm(x + self.mlp(x))
        qkv, inner = self.Wqkvff(self.norm(x)).split(self.widths, -1)
        return x + self.attn(qkv, positions, real) + self.mlp(inner)


class Head(nn.Module):
    """What stands before the last projection. `kind` is `pred` for a language model, and else `class`."""

    def __init__(self, config: FlexBertConfig, kind: str) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, getattr(config, f"head_{kind}_bias"))
        self.act = activation(getattr(config, f"head_{kind}_act"))
        self.norm = norm(config, getattr(config, f"head_{kind}_norm"))
        self.drop = nn.Dropout(config.head_class_dropout if kind == "class" else 0.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(self.norm(self.act(self.dense(x))))


class FlexBertPreTrainedModel(PreTrainedModel):
    """One `forward` for all models. Each says what it makes of the encoder's states, and what its loss is.

    It takes no `**kwargs`, from which Trainer would conclude that the loss is scaled for gradient accumulation.
    """

    config_class = FlexBertConfig
    base_model_prefix = "model"
    _supports_sdpa = True
    _no_split_modules = ("Block",)
    output_class: Any

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=self.config.init_std)
            if getattr(module, "bias", None) is not None:
                nn.init.zeros_(module.bias)  # type: ignore[arg-type]
        elif isinstance(module, nn.LayerNorm | nn.RMSNorm | nn.PReLU):
            module.reset_parameters()

    def get_input_embeddings(self) -> nn.Module:
        return self.base_model.embeddings.tok_embeddings

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.base_model.embeddings.tok_embeddings = value

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        if output_attentions:
            raise ValueError("This model attends by SDPA, which keeps no attention weights.")
        x = self.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
        real = torch.ones_like(x[..., 0], dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        last, states = self.base_model.encode(x, real, token_type_ids)
        fields = self.predict(last, real)
        if labels is not None:
            fields["loss"] = self.loss(fields["logits"].float(), labels)
        if self.config.output_hidden_states if output_hidden_states is None else output_hidden_states:
            fields["hidden_states"] = states
        output = self.output_class(**fields)
        return output.to_tuple() if return_dict is False else output

    def predict(self, hidden: Tensor, real: Tensor) -> dict[str, Any]:
        raise NotImplementedError

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


class FlexBertModel(FlexBertPreTrainedModel):
    """The encoder without a head."""

    output_class = modeling_outputs.BaseModelOutput

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__(config)
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.final_norm = norm(config, config.final_norm)
        self.post_init()

    def encode(self, x: Tensor, real: Tensor, types: Tensor | None) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the last hidden state, and all of them: the embeddings', then each block's, the last one normed."""
        shape, real = x.shape, real.flatten(0, -2)  # multiple choice has one more dimension
        positions = (real.cumsum(1) - 1).clamp(min=0)  # padding takes no position, wherever it is
        states = [self.embeddings(x.flatten(0, -3), positions, None if types is None else types.flatten(0, -2))]
        for block in self.layers:
            states.append(block(states[-1], positions, real))
        states[-1] = self.final_norm(states[-1])
        return states[-1].view(shape), tuple(states)

    def predict(self, hidden: Tensor, real: Tensor) -> dict[str, Any]:
        return {"last_hidden_state": hidden}


class FlexBertForMaskedLM(FlexBertPreTrainedModel):
    """Predicts hidden tokens."""

    output_class: Any = modeling_outputs.MaskedLMOutput
    _tied_weights_keys = {"decoder.weight": "model.embeddings.tok_embeddings.weight"}  # noqa: RUF012

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__(config)
        self.model, self.head = FlexBertModel(config), Head(config, "pred")
        self.decoder: nn.Module = nn.Linear(config.hidden_size, config.vocab_size, config.decoder_bias)
        self.post_init()

    def get_output_embeddings(self) -> nn.Module:
        return self.decoder

    def set_output_embeddings(self, value: nn.Module) -> None:
        self.decoder = value

    def predict(self, hidden: Tensor, real: Tensor) -> dict[str, Any]:
        return {"logits": self.decoder(self.head(hidden))}

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super().loss(logits * self.config.loss_kwargs["logit_scale"], labels)


class FlexBertForCausalLM(FlexBertForMaskedLM, GenerationMixin):
    """Predicts the next token."""

    output_class = modeling_outputs.CausalLMOutput

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super().loss(logits[:, :-1], labels[:, 1:])

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **unused: Any
    ) -> dict[str, Any]:
        """There is no cache of keys and values, so each new token reads the whole text."""
        return {"input_ids": input_ids, "attention_mask": attention_mask}


class FlexBertForTokenClassification(FlexBertPreTrainedModel):
    """Labels each token."""

    output_class: Any = modeling_outputs.TokenClassifierOutput
    outputs: int | None = None  # where they are not the labels

    def __init__(self, config: FlexBertConfig) -> None:
        super().__init__(config)
        self.model, self.head = FlexBertModel(config), Head(config, "class")
        self.classifier = nn.Linear(config.hidden_size, self.outputs or config.num_labels)
        self.post_init()

    def predict(self, hidden: Tensor, real: Tensor) -> dict[str, Any]:
        return {"logits": self.classifier(self.head(hidden))}


class FlexBertForQuestionAnswering(FlexBertForTokenClassification):
    """Scores each token as an answer's start and as its end."""

    output_class = modeling_outputs.QuestionAnsweringModelOutput
    outputs = 2

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        inputs = input_ids, attention_mask, token_type_ids, inputs_embeds
        fields = dict(super().forward(*inputs, output_hidden_states=output_hidden_states))
        if start_positions is not None and end_positions is not None:
            logits = torch.stack([fields["start_logits"], fields["end_logits"]]).float()
            fields["loss"] = self.loss(logits, torch.stack([start_positions, end_positions]))
        output = self.output_class(**fields)
        return output.to_tuple() if return_dict is False else output

    def predict(self, hidden: Tensor, real: Tensor) -> dict[str, Any]:
        logits = super().predict(hidden, real)["logits"]
        starts, ends = logits.masked_fill(~real[..., None], torch.finfo(logits.dtype).min).unbind(-1)
        return {"start_logits": starts, "end_logits": ends}


class FlexBertForSequenceClassification(FlexBertForTokenClassification):
    """Labels or scores each text."""

    output_class: Any = modeling_outputs.SequenceClassifierOutput

    def predict(self, hidden: Tensor, real: Tensor) -> dict[str, Any]:
        kind, count = self.config.pooling_type, real.cumsum(-1)
        if kind == "max":
            return super().predict(hidden.masked_fill(~real[..., None], -torch.inf).amax(-2), real)
        pooled = (real if kind == "mean" else real & (count == (1 if kind == "cls" else count[..., -1:])))[..., None]
        return super().predict(((hidden.float() * pooled).sum(-2) / pooled.sum(-2)).to(hidden.dtype), real)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        kind = self.config.problem_type
        if kind == "regression" or (not kind and logits.shape[-1] == 1):
            return F.mse_loss(logits, labels.view_as(logits).float())
        if kind == "multi_label_classification" or (not kind and labels.is_floating_point()):
            return F.binary_cross_entropy_with_logits(logits, labels.float())
        return super().loss(logits, labels)


class FlexBertForMultipleChoice(FlexBertForSequenceClassification):
    """Scores each of [questions, choices, length]."""

    output_class = modeling_outputs.MultipleChoiceModelOutput
    outputs = 1

    def predict(self, hidden: Tensor, real: Tensor) -> dict[str, Any]:
        return {"logits": super().predict(hidden, real)["logits"][..., 0]}

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels)
