"""RoPE, the gated MLP and add-and-norm in plain PyTorch: what a CPU runs, and what the Triton kernels must match."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flexbert.config.model import FlexBertConfig
from flexbert.kernels.layers import Projection

GLU_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": F.gelu, "silu": F.silu}


class QKV(NamedTuple):
    """The inputs from which Q, K and V are computed: `projection(x)`, cut into heads, with Q and K rotated."""

    x: Tensor
    projection: Projection
    heads: int
    table: Tensor | None  # from `rope_table`; None for no rotation
    position_ids: Tensor
    interleaved: bool = False  # a pair is two neighbours, instead of one from each half


Rope = Callable[[QKV], tuple[Tensor, ...]]


def rope_table(dim: int, base: float, length: int, device: torch.device) -> Tensor:
    """Return the cosine and sine of each angle, as [positions, 2, dim / 2], for at least `length` positions."""
    return _table(dim, base, max(8192, 1 << (length - 1).bit_length()), device)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _table(dim: int, base: float, length: int, device: torch.device) -> Tensor:
    """Compute and cache the RoPE cosines and sines for exactly `length` positions, as fp32 [length, 2, dim / 2]."""
    frequencies = 1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    angles = torch.arange(length, dtype=torch.float32)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1).to(device)


def rope(qkv: QKV) -> tuple[Tensor, ...]:
    """Project to Q, K and V, each [tokens, heads, head size], and rotate Q and K by their positions."""
    q, k, v = qkv.projection(qkv.x).unflatten(1, (3, qkv.heads, -1)).unbind(1)
    if qkv.table is None:
        return q, k, v
    dim = 2 * qkv.table.shape[-1]
    axis, shape = (-1, (-1, 2)) if qkv.interleaved else (-2, (2, -1))  # the two of a pair lie along `axis`
    cos, sin = qkv.table.index_select(0, qkv.position_ids)[:, :, None].unbind(1)  # each [tokens, 1, dim / 2]
    cos, sin = torch.stack([cos, cos], axis), torch.stack([-sin, sin], axis)

    def rotate(x: Tensor) -> Tensor:
        """Apply RoPE to the first `dim` channels of each head, and pass the rest through."""
        rotary, rest = x.split([dim, x.shape[-1] - dim], dim=-1) if dim < x.shape[-1] else (x, None)
        pairs = rotary.unflatten(-1, shape)
        rotated = (pairs * cos + pairs.flip(axis) * sin).flatten(-2).to(x.dtype)
        return rotated if rest is None else torch.cat([rotated, rest], dim=-1)

    return rotate(q), rotate(k), v


def glu(x: Tensor, Wi: Projection, Wo: Projection, activation: str) -> Tensor:
    """Return `Wo(activation(value) * gate)`, where `value` and `gate` are the halves of `Wi(x)`."""
    value, gate = Wi(x).chunk(2, dim=-1)
    return Wo(GLU_ACTIVATIONS[activation](value) * gate)


def stream_dtype(config: FlexBertConfig, matmuls: torch.dtype, weights: torch.dtype) -> torch.dtype:
    """Return the residual stream's type: the weights', unless the config asks for bf16 and matmuls are in bf16."""
    return matmuls if config.residual_dtype == "bf16" and matmuls == torch.bfloat16 else weights


def add_norm(
    stream: Tensor,
    update: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    dtype: torch.dtype,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Return `stream + dropout(update)` in the stream's type, and its LayerNorm or RMSNorm in `dtype`."""
    if update is not None:
        stream = stream + (F.dropout(update, dropout) if dropout else update).to(stream.dtype)
    x = stream if weight is None else stream.to(weight.dtype)
    normed = F.rms_norm(x, x.shape[-1:], weight, eps) if rms else F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return stream, normed.to(dtype)
