"""The parts of the encoder: norms, attention, the MLP, and the three kinds of block that they make.

A block takes and returns the residual stream as two terms, `stream + update`, because the next norm adds them for free
as it reads them. After its attention, it computes only `context.rows`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from flexbert.config.model import FlexBertConfig, LayerSpec
from flexbert.kernels.attention import AfterRope, AttentionOptions, alibi_slopes, attend_to_first_tokens
from flexbert.kernels.layers import Linear
from flexbert.kernels.packing import Packing
from flexbert.kernels.reference import GLU_ACTIVATIONS, QKV
from flexbert.kernels.select import Kernels

ACTIVATIONS: dict[str | None, Callable[[], nn.Module]] = {
    None: nn.Identity, "celu": nn.CELU, "elu": nn.ELU, "gelu": nn.GELU, "gelu_tanh": partial(nn.GELU, "tanh"),
    "hardshrink": nn.Hardshrink, "hardsigmoid": nn.Hardsigmoid, "hardswish": nn.Hardswish, "hardtanh": nn.Hardtanh,
    "leaky_relu": nn.LeakyReLU, "logsigmoid": nn.LogSigmoid, "mish": nn.Mish, "prelu": nn.PReLU, "relu": nn.ReLU,
    "relu6": nn.ReLU6, "rrelu": nn.RReLU, "selu": nn.SELU, "sigmoid": nn.Sigmoid, "silu": nn.SiLU,
    "softmin": partial(nn.Softmin, -1), "softplus": nn.Softplus, "softshrink": nn.Softshrink,
    "softsign": nn.Softsign, "swish": nn.SiLU, "tanh": nn.Tanh, "tanhshrink": nn.Tanhshrink,
}  # fmt: skip


@dataclass(frozen=True)
class Context:
    """What a block needs besides its input."""

    kernels: Kernels
    packing: Packing
    rope_table: Tensor | None
    rows: Tensor | None = None  # in the last block: the only tokens whose outputs are wanted

    def keep(self, x: Tensor) -> Tensor:
        """Return the tokens `self.rows` of `x`, or all of `x` if that is None. Only the last block drops tokens."""
        return x if self.rows is None else x.index_select(0, self.rows)


class Norm(nn.Module):
    """Adds an update to the residual stream, and normalizes the sum. If `absent`, it only adds."""

    def __init__(self, config: FlexBertConfig, absent: bool = False) -> None:
        super().__init__()
        options = config.norm_kwargs
        self.absent = absent
        self.eps = options.eps
        self.rms = config.normalization == "rmsnorm"
        affine = not absent and (self.rms or options.elementwise_affine)
        self.weight = nn.Parameter(torch.ones(config.hidden_size)) if affine else None
        self.bias = nn.Parameter(torch.zeros(config.hidden_size)) if affine and options.bias and not self.rms else None

    def forward(
        self,
        stream: Tensor,
        update: Tensor | None,
        kernels: Kernels,
        dropout: float = 0.0,
        dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return `stream + dropout(update)`, and its norm in `dtype`, which is by default that of the matmuls."""
        dtype = dtype or kernels.dtype
        if self.absent:
            stream = stream if update is None else stream + nn.functional.dropout(update, dropout).to(stream.dtype)
            return stream, stream.to(dtype)
        return kernels.add_norm(stream, update, self.weight, self.bias, self.eps, self.rms, dtype, dropout)

    def plain(self, x: Tensor, kernels: Kernels) -> Tensor:
        """Return the norm of `x`, with nothing added, in the type of the matmuls."""
        return self(x, None, kernels)[1]

    def in_stream(self, stream: Tensor, update: Tensor | None, kernels: Kernels, dropout: float = 0.0) -> Tensor:
        """Return the norm of `stream + dropout(update)` in the residual stream's dtype, for a post-norm block."""
        return self(stream, update, kernels, dropout, stream.dtype)[1]


class Attention(nn.Module):
    """Multi-head self-attention within each document, with its two projections."""

    slopes: Tensor | None

    def __init__(self, config: FlexBertConfig, spec: LayerSpec, layer: int) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.window, self.causal = spec.window, spec.causal
        self.interleaved = config.rotary_emb_interleaved
        self.qk_norm_eps = config.qk_norm_eps
        self.weights_dropout = config.attention_probs_dropout_prob
        slopes = alibi_slopes(self.heads) if spec.attention == "alibi" else None
        self.register_buffer("slopes", slopes, persistent=False)
        parallel = "parallel" in spec.attention  # then the block has already projected
        self.Wqkv = nn.Identity() if parallel else Linear(width, 3 * width, config.attn_qkv_bias, "in")
        self.Wo = Linear(width, width, config.attn_out_bias, "out", layer)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Return attention over the packed [tokens, width] input, projected. The last block returns `context.rows`."""
        kernels, packing = context.kernels, context.packing
        qkv = QKV(x, self.Wqkv, self.heads, context.rope_table, packing.position_ids, self.interleaved)
        slopes = None if self.slopes is None else self.slopes.float()
        dropout = self.weights_dropout if self.training else 0.0
        options = AttentionOptions(self.window, self.causal, slopes, dropout, self.qk_norm_eps)
        attend = kernels.attention if self.window is None else kernels.local_attention
        if packing.key_counts is not None:
            attend = AfterRope(attend_to_first_tokens)
        return self.Wo(context.keep(attend(qkv, kernels.rope, packing, options)))


class MLP(nn.Module):
    """Two projections with an activation between them, which a GLU multiplies by a gate."""

    def __init__(self, config: FlexBertConfig, spec: LayerSpec, layer: int) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.gated = "glu" in spec.mlp
        self.act_name = config.mlp_activation
        projected = 2 * inner if self.gated else inner
        self.Wi = nn.Identity() if "parallel" in spec.mlp else Linear(width, projected, config.mlp_in_bias, "in")
        self.act = ACTIVATIONS[self.act_name]()
        self.drop = nn.Dropout(config.mlp_dropout_prob)
        self.Wo = Linear(inner, width, config.mlp_out_bias, "out", layer)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Apply the MLP. GeGLU and SwiGLU use the chosen, possibly fused, kernel."""
        if self.gated and self.act_name in GLU_ACTIVATIONS:
            drops = self.training and self.drop.p > 0
            return context.kernels.glu(x, self.Wi, self._drop_and_project if drops else self.Wo, self.act_name)
        if not self.gated:
            return self._drop_and_project(self.act(self.Wi(x)))
        value, gate = self.Wi(x).chunk(2, dim=-1)
        return self._drop_and_project(self.act(value) * gate)

    def _drop_and_project(self, x: Tensor) -> Tensor:
        return self.Wo(self.drop(x))


class Block(nn.Module):
    """Attention and an MLP. The kinds differ in where the norms stand."""

    def __init__(self, config: FlexBertConfig, layer: int) -> None:
        super().__init__()
        self.input_is_normed = layer == 0 and config.skip_first_prenorm and config.embed_norm
        self.attn_dropout = config.attn_out_dropout_prob
        self.attn = Attention(config, config.layer(layer), layer)
        self.mlp = MLP(config, config.layer(layer), layer)

    @property
    def dropout(self) -> float:
        """The dropout rate of attention's output. The norm that adds that output applies it."""
        return self.attn_dropout if self.training else 0.0


class PreNormBlock(Block):
    """A norm before attention, and one before the MLP, as in ModernBERT."""

    def __init__(self, config: FlexBertConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.attn_norm = Norm(config, absent=self.input_is_normed)
        self.mlp_norm = Norm(config)

    def forward(self, stream: Tensor, update: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        """Add the previous block's `update` to the residual `stream`, and run this block.

        Return the stream and the MLP's output, which the next norm adds to it.
        """
        stream, x = self.attn_norm(stream, update, context.kernels)
        stream, x = self.mlp_norm(context.keep(stream), self.attn(x, context), context.kernels, self.dropout)
        return stream, self.mlp(x, context)


class PostNormBlock(Block):
    """A norm of the stream itself after attention, and one after the MLP, as in BERT."""

    def __init__(self, config: FlexBertConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.attn_norm = Norm(config)
        self.mlp_norm = Norm(config)

    def forward(self, stream: Tensor, update: Tensor | None, context: Context) -> tuple[Tensor, None]:
        """Run the block on `stream + update`. Return the normalized result, and None as nothing is left to add."""
        kernels, x = context.kernels, stream if update is None else stream + update.to(stream.dtype)
        x = self.attn_norm.in_stream(context.keep(x), self.attn(x.to(kernels.dtype), context), kernels, self.dropout)
        return self.mlp_norm.in_stream(x, self.mlp(x.to(kernels.dtype), context), kernels), None


class ParallelBlock(Block):
    """Attention and the MLP side by side, from one projection."""

    def __init__(self, config: FlexBertConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.widths = [3 * config.hidden_size, 2 * config.intermediate_size]
        self.norm = Norm(config, absent=self.input_is_normed)
        self.Wqkvff = Linear(config.hidden_size, sum(self.widths), config.attn_qkv_bias, "in")

    def forward(self, stream: Tensor, update: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        """Add the previous block's `update` to the residual `stream`, and run this block.

        Return the stream and the sum of attention and the MLP, which the next norm adds to it.
        """
        stream, x = self.norm(stream, update, context.kernels)
        qkv, inner = self.Wqkvff(x).split(self.widths, dim=1)
        mixed = nn.functional.dropout(self.attn(qkv, context), self.dropout)
        return context.keep(stream), mixed + self.mlp(context.keep(inner), context)


BLOCKS = {"prenorm": PreNormBlock, "postnorm": PostNormBlock, "parallel_prenorm": ParallelBlock}
