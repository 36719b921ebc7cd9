"""The three kinds of transformer block.

A block takes and returns the residual stream as two terms, `stream + update`, because the next
norm adds them for free as it reads them. After its attention, it goes on with `context.rows` alone.
"""

from torch import Tensor, nn

from flexbert.config.model import FlexBertConfig
from flexbert.model.parts import MLP, Attention, Context, Linear, Norm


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
        """On attention's output. The norm that adds it applies it."""
        return self.attn_dropout if self.training else 0.0


class PreNormBlock(Block):
    """A norm before attention, and one before the MLP, as in ModernBERT."""

    def __init__(self, config: FlexBertConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.attn_norm = Norm(config, absent=self.input_is_normed)
        self.mlp_norm = Norm(config)

    def forward(self, stream: Tensor, update: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        stream, x = self.attn_norm(stream, update, context.kernels)
        stream, x = self.mlp_norm(context.keep(stream), self.attn(x, context), context.kernels, self.dropout)
        return stream, self.mlp(x, context)


class PostNormBlock(Block):
    """A norm of the stream itself after each, as in BERT."""

    def __init__(self, config: FlexBertConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.attn_norm = Norm(config)
        self.mlp_norm = Norm(config)

    def forward(self, stream: Tensor, update: Tensor | None, context: Context) -> tuple[Tensor, None]:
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
        stream, x = self.norm(stream, update, context.kernels)
        qkv, inner = self.Wqkvff(x).split(self.widths, dim=1)
        mixed = nn.functional.dropout(self.attn(qkv, context), self.dropout)
        return context.keep(stream), mixed + self.mlp(context.keep(inner), context)


BLOCKS = {"prenorm": PreNormBlock, "postnorm": PostNormBlock, "parallel_prenorm": ParallelBlock}
