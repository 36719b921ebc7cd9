"""The projection to Q, K and V, with rotary position embeddings by position id."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from flexbert.kernels.linear import Projection


class QKV(NamedTuple):
    """Q, K and V before they are computed: `projection(x)`, cut into heads, with Q and K rotated."""

    x: Tensor
    projection: Projection
    heads: int
    table: Tensor | None  # from `rope_table`; None for no rotation
    position_ids: Tensor
    interleaved: bool = False  # a pair is two neighbours, instead of one from each half


Rope = Callable[[QKV], tuple[Tensor, ...]]


def rope_table(dim: int, base: float, length: int, device: torch.device) -> Tensor:
    """[positions, 2, dim / 2]: the cosine and sine of each angle, for at least `length` positions."""
    return _table(dim, base, max(8192, 1 << (length - 1).bit_length()), device)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _table(dim: int, base: float, length: int, device: torch.device) -> Tensor:
    frequencies = 1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    angles = torch.arange(length, dtype=torch.float32)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1).to(device)


def rope(qkv: QKV) -> tuple[Tensor, ...]:
    """Q, K and V, each [tokens, heads, head size]."""
    q, k, v = qkv.projection(qkv.x).unflatten(1, (3, qkv.heads, -1)).unbind(1)
    if qkv.table is None:
        return q, k, v
    dim = 2 * qkv.table.shape[-1]
    axis, shape = (-1, (-1, 2)) if qkv.interleaved else (-2, (2, -1))  # along `axis` lie the two of a pair
    cos, sin = qkv.table.index_select(0, qkv.position_ids)[:, :, None].unbind(1)  # each [tokens, 1, dim / 2]
    cos, sin = torch.stack([cos, cos], axis), torch.stack([-sin, sin], axis)

    def turn(x: Tensor) -> Tensor:
        turning, rest = x.split([dim, x.shape[-1] - dim], dim=-1) if dim < x.shape[-1] else (x, None)
        pairs = turning.unflatten(-1, shape)
        turned = (pairs * cos + pairs.flip(axis) * sin).flatten(-2).to(x.dtype)
        return turned if rest is None else torch.cat([turned, rest], dim=-1)

    return turn(q), turn(k), v
