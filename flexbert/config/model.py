"""The architecture, under upstream's option names."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from flexbert.config.section import Probability, Section


def _drop_padding_prefix(name: Any) -> Any:
    return name.removeprefix("unpadded_").removeprefix("padded_") if isinstance(name, str) else name


def _drop_triton_prefix(name: Any) -> Any:
    return name.removeprefix("triton_") if isinstance(name, str) else name


Activation = Literal[
    "celu", "elu", "gelu", "gelu_tanh", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu",
    "logsigmoid", "mish", "prelu", "relu", "relu6", "rrelu", "selu", "sigmoid", "silu", "softmin", "softplus",
    "softshrink", "softsign", "swish", "tanh", "tanhshrink",
]  # fmt: skip
HeadActivation = Annotated[Activation | None, BeforeValidator(lambda name: name or None)]
AttentionKind = Annotated[
    Literal["base", "rope", "parallel", "rope_parallel", "alibi"], BeforeValidator(_drop_padding_prefix)
]
BlockKind = Annotated[Literal["prenorm", "postnorm", "parallel_prenorm"], BeforeValidator(_drop_padding_prefix)]
MlpKind = Literal["mlp", "glu", "parallel_glu"]
NormKind = Annotated[Literal["layernorm", "rmsnorm"], BeforeValidator(_drop_triton_prefix)]


class NormOptions(Section):
    """The options of every norm."""

    eps: PositiveFloat = 1e-5
    """Added to the variance."""
    bias: bool = True
    """Whether LayerNorm has a bias. RMSNorm never has one."""
    elementwise_affine: bool = True
    """Whether LayerNorm has parameters at all."""


class LossOptions(Section):
    """The options of the masked-LM loss."""

    no_effect = frozenset({"inplace_backward"})

    reduction: Literal["mean"] = "mean"
    """The loss is the mean over all targets of the global batch."""
    ignore_index: int = -100
    """The label of positions that are not targets."""
    label_smoothing: Probability = 0.0
    """The share of each label that is spread over the vocabulary."""
    logit_scale: float = 1.0
    """Multiplies the logits inside the loss."""
    lse_square_scale: float = Field(0.0, ge=0)
    """The weight of the z-loss, the square of the logits' log-sum-exp."""
    return_z_loss: bool = False
    """Log the z-loss by itself too."""


class LayerSpec(NamedTuple):
    """What one layer is, once the per-layer options are worked out."""

    block: str
    attention: str
    mlp: str
    window: int | None  # how many tokens it sees on each side; None for all
    rope_dim: int  # 0 for no RoPE
    rope_base: float
    causal: bool = False  # whether it sees no later token


class FlexBertConfig(Section):
    """Every option of the encoder and its heads. Defaults are upstream's."""

    model_config = ConfigDict(frozen=False)  # users may change it before they build a model, as in transformers

    no_effect = frozenset({
        # How to pad and what to compute: we never pad, and predict only the targets.
        "padding", "unpad_embeddings", "pad_logits", "masked_prediction", "sparse_prediction",
        "use_sdpa_attn_mask", "encoder_layer",
        # Upstream's FlexBERT takes these and does not read them.
        "activation_function", "max_position_embedding", "hidden_dropout_prob", "classifier_dropout",
        "initializer_range", "layer_norm_eps", "position_embedding_type", "type_vocab_size", "use_cache",
        "gradient_checkpointing", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id",
    })  # fmt: skip

    vocab_size: PositiveInt = 30522
    """Rows of the embedding table. Training rounds it up to a multiple of 8."""
    hidden_size: PositiveInt = 768
    """The width of the residual stream."""
    num_hidden_layers: PositiveInt = 12
    """The number of blocks."""
    num_attention_heads: PositiveInt = 12
    """The number of attention heads, which must divide `hidden_size`."""
    intermediate_size: PositiveInt = 3072
    """The MLP's inner width. A GLU projects to twice this."""
    pad_token_id: NonNegativeInt | None = 0
    """The padding token, whose embedding gets no gradient from lookups. Training takes it from the tokenizer."""
    allow_embedding_resizing: bool = False
    """Grow `vocab_size` to fit a larger tokenizer."""

    embedding_layer: Literal["absolute_pos", "sans_pos"] = "absolute_pos"
    """Whether learned position embeddings are added."""
    max_position_embeddings: PositiveInt = 512
    """The longest document, for `absolute_pos`."""
    num_token_types: NonNegativeInt = 0
    """Rows of the token type table; 0 for none."""
    embed_norm: bool = True
    """Normalize the embeddings."""
    embed_dropout_prob: Probability = 0.0
    """Dropout on the embeddings."""

    bert_layer: BlockKind = "prenorm"
    """The kind of block."""
    attention_layer: AttentionKind = "base"
    """How attention sees positions. The `parallel` kinds go with `parallel_prenorm`."""
    mlp_layer: MlpKind = "mlp"
    """The kind of MLP. `parallel_glu` goes with `parallel_prenorm`."""
    num_initial_layers: NonNegativeInt = 1
    """How many layers the `initial_*` options cover."""
    initial_bert_layer: BlockKind | None = None
    """Replaces `bert_layer` in the first layers."""
    initial_attention_layer: AttentionKind | None = None
    """Replaces `attention_layer` in the first layers."""
    initial_mlp_layer: MlpKind | None = None
    """Replaces `mlp_layer` in the first layers."""
    normalization: NormKind = "rmsnorm"
    """The kind of every norm. In a YAML file the default is `layernorm`."""
    norm_kwargs: NormOptions = Field(default_factory=NormOptions)
    skip_first_prenorm: bool = False
    """With `embed_norm`, leave out the first block's first norm."""
    final_norm: bool = False
    """Normalize the last block's output."""

    qk_norm: bool = False
    """Divide each head's Q and K by their root mean square, with `norm_kwargs.eps`. It adds no parameters."""
    attn_qkv_bias: bool = False
    """A bias on the projection to Q, K and V."""
    attn_out_bias: bool = False
    """A bias on attention's output projection."""
    attention_probs_dropout_prob: Probability = 0.0
    """Dropout on the attention weights."""
    attn_out_dropout_prob: Probability = 0.0
    """Dropout on attention's output."""
    sliding_window: int = Field(-1, ge=-1)
    """Local layers see half this many tokens on each side; -1 for no local layers."""
    global_attn_every_n_layers: int = Field(-1, ge=-1)
    """With a window, layers 0, n, 2n, ... see the whole document."""
    causal_mask: bool = False
    """No token sees a later one. `causal_lm` and `masked_lm` set it themselves."""
    rotary_emb_base: PositiveFloat = 10000.0
    """RoPE's theta."""
    rotary_emb_dim: PositiveInt | None = None
    """How many of a head's dimensions RoPE turns; all by default."""
    rotary_emb_interleaved: bool = False
    """Pair neighbouring dimensions, instead of the two halves."""
    rotary_emb_scale_base: float | None = None
    """Must be null: xPos is not supported."""
    local_attn_rotary_emb_base: float = -1
    """RoPE's theta in local layers; -1 for `rotary_emb_base`."""
    local_attn_rotary_emb_dim: PositiveInt | None = None
    """Replaces `rotary_emb_dim` in local layers."""

    hidden_act: Activation = "gelu"
    """The MLP's activation."""
    mlp_in_bias: bool = False
    """A bias on the MLP's first projection."""
    mlp_out_bias: bool = False
    """A bias on the MLP's second projection."""
    mlp_dropout_prob: Probability = 0.0
    """Dropout after the activation."""

    head_pred_act: HeadActivation = "silu"
    """The masked-LM head's activation."""
    head_pred_bias: bool = False
    """A bias on the masked-LM head's projection."""
    head_pred_norm: bool = True
    """A norm in the masked-LM head."""
    head_pred_dropout: Probability = 0.0
    """Has no effect, as in upstream."""
    tie_word_embeddings: bool = True
    """The decoder shares the embedding table."""
    decoder_bias: bool = True
    """A bias on the decoder."""
    loss_function: Literal["cross_entropy", "fa_cross_entropy"] = "cross_entropy"
    """The masked-LM loss. Both values give the same cross-entropy."""
    loss_kwargs: LossOptions = Field(default_factory=LossOptions)

    num_labels: PositiveInt = 2
    """The classifier's outputs."""
    problem_type: Literal["single_label_classification", "multi_label_classification", "regression"] | None = None
    """The classifier's loss. By default it follows from `num_labels` and the labels' type."""
    target_mean: float = 0.0
    """For regression, added to the classifier's output. Fine-tuning sets it to the mean of the training labels."""
    target_std: PositiveFloat = 1.0
    """For regression, multiplies the classifier's output. Fine-tuning sets it to the labels' standard deviation."""
    pooling_type: Literal["cls", "mean", "max", "last"] = "cls"
    """How the classifier sums up a document. `last`, its last token, is for a decoder."""
    head_class_act: HeadActivation = "silu"
    """The classifier head's activation."""
    head_class_bias: bool = False
    """A bias on the classifier head's projection."""
    head_class_norm: bool = False
    """A norm in the classifier head."""
    head_class_dropout: Probability = 0.0
    """Dropout before the classifier."""

    init_method: Literal["default", "normal", "mitchell", "kaiming_normal", "fan_in", "full_megatron"] = "default"
    """How new weights are drawn."""
    init_std: PositiveFloat = 0.02
    """The standard deviation of new weights, where `init_method` takes one."""
    init_cutoff_factor: PositiveFloat | None = 2.0
    """Where `normal` and `full_megatron` truncate, in standard deviations."""
    init_small_embedding: bool = False
    """Draw embeddings uniformly within 1e-4 of zero."""

    residual_dtype: Literal["fp32", "bf16"] = "fp32"
    """The residual stream's type under `amp_bf16`. `bf16` moves fewer bytes, and rounds at every add."""
    compile_model: bool = False
    """Run each block through `torch.compile`."""
    attention_backend: Literal["auto", "flash4", "flash3", "flash2", "triton", "torch", "sdpa"] = "auto"
    """Forces one implementation of attention. With `auto`, local and global layers each get their fastest."""
    kernels: Literal["auto", "triton", "reference"] = "auto"
    """`auto` uses our Triton kernels on CUDA, `triton` requires them, and `reference` uses plain PyTorch."""
    use_fa2: bool = True
    """`false` leaves flash-attn and torch's FlashAttention out of `attention_backend: auto`."""
    deterministic: bool = True
    """Use only kernels that give the same bits in every run. `false` lets autotuning also choose those with atomics."""
    deterministic_fa2: bool = False
    """`true` overrides `deterministic: false`."""
    cuda_graphs: bool = False
    """Replay the blocks as CUDA graphs in training, for microbatches of up to 8,192 tokens."""

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def mlp_activation(self) -> str:
        return "silu" if self.hidden_act == "swish" else self.hidden_act

    @property
    def qk_norm_eps(self) -> float | None:
        return self.norm_kwargs.eps if self.qk_norm else None

    @property
    def wants_determinism(self) -> bool:
        return self.deterministic or self.deterministic_fa2

    def for_any_machine(self) -> "FlexBertConfig":
        """Return a copy with compiling and CUDA graphs off, and the attention backend and kernels on `auto`."""
        plain = {"compile_model": False, "cuda_graphs": False, "attention_backend": "auto", "kernels": "auto"}
        return self.model_copy(update=plain)

    def changes_to(self, other: "FlexBertConfig") -> list[str]:
        """Return a message for each option of attention, activation or norm kind that differs in `other`.

        These make the same weights compute something else, though their shapes may still fit.
        """
        keys = ["num_attention_heads", "hidden_act", "head_pred_act", "bert_layer", "attention_layer", "normalization"]
        keys += [key for key in type(self).model_fields if re.search("rotary|sliding|global_attn|causal|qk_norm", key)]
        values = {key: (getattr(self, key), getattr(other, key)) for key in keys}
        return [f"{key} goes from {old} to {new}" for key, (old, new) in values.items() if old != new]

    def layer(self, index: int) -> LayerSpec:
        """Return the block, attention and MLP kinds, window and RoPE settings of the layer `index`, from 0."""
        initial = index < self.num_initial_layers
        attention = (initial and self.initial_attention_layer) or self.attention_layer
        period = self.global_attn_every_n_layers
        local = self.sliding_window > 0 and (period <= 0 or index % period != 0)
        rope_dim = (local and self.local_attn_rotary_emb_dim) or self.rotary_emb_dim or self.head_size
        own_base = local and self.local_attn_rotary_emb_base > 0
        return LayerSpec(
            block=(initial and self.initial_bert_layer) or self.bert_layer,
            attention=attention,
            mlp=(initial and self.initial_mlp_layer) or self.mlp_layer,
            window=self.sliding_window // 2 if local else None,
            rope_dim=rope_dim if "rope" in attention else 0,
            rope_base=self.local_attn_rotary_emb_base if own_base else self.rotary_emb_base,
            causal=self.causal_mask,
        )

    @property
    def layers(self) -> list[LayerSpec]:
        return [self.layer(index) for index in range(self.num_hidden_layers)]

    @model_validator(mode="after")
    def _check_options_fit_together(self) -> "FlexBertConfig":
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) must divide hidden_size ({self.hidden_size})."
            )
        if self.sliding_window != -1 and (self.sliding_window == 0 or self.sliding_window % 2):
            raise ValueError("sliding_window must be a positive even number, or -1 for no window.")
        if self.sliding_window == -1 and self.global_attn_every_n_layers > 0:
            raise ValueError("global_attn_every_n_layers needs a sliding_window. Set one, or remove it.")
        if self.rotary_emb_scale_base is not None:
            raise ValueError(
                "rotary_emb_scale_base (xPos) is not supported, because its scale grows without bound "
                "when a token attends to later ones. Set it to null."
            )
        if self.cuda_graphs and self.attention_backend not in ("auto", "triton"):
            raise ValueError(
                f"cuda_graphs cannot be combined with attention_backend: {self.attention_backend}. Set it to auto."
            )
        if self.init_small_embedding and self.init_method == "full_megatron":
            raise ValueError("init_small_embedding cannot be combined with init_method: full_megatron. Drop one.")
        if self.loss_kwargs.return_z_loss and not self.loss_kwargs.lse_square_scale:
            raise ValueError("loss_kwargs.return_z_loss needs a loss_kwargs.lse_square_scale above 0.")
        for index, layer in enumerate(self.layers):
            if len({"parallel" in part for part in (layer.block, layer.attention, layer.mlp)}) > 1:
                raise ValueError(
                    f"Layer {index} has bert_layer: {layer.block}, attention_layer: {layer.attention} and "
                    f"mlp_layer: {layer.mlp}. Make all three parallel, or none."
                )
            if layer.rope_dim % 2 or layer.rope_dim > self.head_size:
                raise ValueError(
                    f"RoPE turns {layer.rope_dim} dimensions in layer {index}. Set rotary_emb_dim to an "
                    f"even number, at most the head size ({self.head_size})."
                )
        return self
