"""Attention by PyTorch's SDPA, one document at a time: the reference, and for CPUs, Apple GPUs and older cards.

Under a sliding window, a document is cut into tiles that each see themselves and their two
neighbours, so time and memory are linear in its length.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flexbert.kernels.attention import AttentionOptions
from flexbert.kernels.custom_op import custom_op
from flexbert.kernels.packing import Packing

# ModernBERT-base turns a change in the order of a sum into 1e-3 in its logits. So inference on a
# CPU takes documents up to this length in one piece, as transformers does, and gets the same bits.
_WHOLE_IN_INFERENCE = 1024


def sdpa(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: AttentionOptions) -> Tensor:
    if q.device.type == "cpu" and not options.dropout:
        whole = 0 if torch.is_grad_enabled() else _WHOLE_IN_INFERENCE
        return _OnCPU.apply(q, k, v, packing.host_cu_seqlens, options.slopes, options.window, options.causal, whole)
    return _with_autograd(q, k, v, packing, options)


class _Tile(NamedTuple):
    queries: slice
    keys: slice
    neighbours: slice  # the tiles that make up `keys`
    bias: Tensor | None
    is_causal: bool  # SDPA's own flag, for a whole document with no bias


def _tiles(
    q: Tensor, cu_seqlens: Tensor, slopes: Tensor | None, window: int | None, causal: bool, whole: int = 0
) -> list[_Tile]:
    longest = max(1, int(cu_seqlens.diff().max()))
    if window is not None and window + 1 >= longest:
        window = None
    # Small tiles waste the least arithmetic; on a GPU, large ones save launches.
    size = longest if window is None else max(window, 64 if q.device.type == "cpu" else 512)
    reach = 0 if window is None else size
    span = min(longest, max(whole, size + 2 * reach))  # a document no longer than this is one tile
    biases = _biases(span, slopes, window, causal, q)

    tiles: list[_Tile] = []
    for start, end in pairwise(cu_seqlens.tolist()):
        step = span if end - start <= span else size
        for first in range(start, end, step):
            last = min(first + step, end)
            keys = slice(max(first - reach, start), min(first + step + reach, end))
            rows = slice(first - keys.start, last - keys.start)
            columns = slice(keys.stop - keys.start)
            neighbours = slice(len(tiles) - (keys.start < first), len(tiles) + 1 + (keys.stop > last))
            bias = None if biases is None else biases[:, :, rows, columns]
            tiles.append(_Tile(slice(first, last), keys, neighbours, bias, causal and bias is None))
    return tiles


def _biases(span: int, slopes: Tensor | None, window: int | None, causal: bool, like: Tensor) -> Tensor | None:
    """[1, heads or 1, span, span]: what is added to the score of each pair of positions."""
    if window is None and slopes is None:
        return None
    positions = torch.arange(span, device=like.device)
    distance = (positions - positions[:, None]).abs()
    biases = torch.zeros_like(distance)[None] if slopes is None else -slopes[:, None, None] * distance
    biases = biases.to(like.dtype)[None]
    if causal:
        biases = biases.masked_fill(positions > positions[:, None], -torch.inf)
    return biases if window is None else biases.masked_fill(distance > window, -torch.inf)


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]  # [1, heads, tokens, ...]


@torch.compiler.disable
def _with_autograd(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: AttentionOptions) -> Tensor:
    tiles = _tiles(q, packing.host_cu_seqlens, options.slopes, options.window, options.causal)
    # Split, not sliced: the gradient of each slice would be as large as the whole stream.
    sizes = [tile.queries.stop - tile.queries.start for tile in tiles]
    qs, ks, vs = (_heads_first(x).split(sizes, dim=2) for x in (q, k, v))
    outputs = [
        F.scaled_dot_product_attention(
            queries,
            torch.cat(ks[tile.neighbours], dim=2),
            torch.cat(vs[tile.neighbours], dim=2),
            attn_mask=None if tile.bias is None else tile.bias.clone(),  # CUDA wants it aligned
            dropout_p=options.dropout,
            is_causal=tile.is_causal,
        )[0].transpose(0, 1)
        for queries, tile in zip(qs, tiles, strict=True)
    ]
    return torch.cat(outputs)


class _OnCPU(torch.autograd.Function):
    """Calls SDPA's own two kernels, which saves autograd's copies."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens: Tensor,
        slopes: Tensor | None,
        window: int | None,
        causal: bool,
        whole: int,
    ) -> Tensor:
        out, log_sums = _cpu_forward(q, k, v, cu_seqlens, slopes, window, causal, whole)
        ctx.save_for_backward(q, k, v, out, log_sums, cu_seqlens, slopes)
        ctx.mask = window, causal
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_cpu_backward(grad, *ctx.saved_tensors, *ctx.mask), None, None, None, None, None


def _forward_outputs(q: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float32))


def _backward_outputs(grad: Tensor, *unused: Any) -> tuple[Tensor, Tensor, Tensor]:
    return grad.new_zeros(grad.shape), grad.new_zeros(grad.shape), grad.new_zeros(grad.shape)


@custom_op("sdpa", _forward_outputs)
def _cpu_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    slopes: Tensor | None,
    window: int | None,
    causal: bool,
    whole: int,
) -> tuple[Tensor, Tensor]:
    results = _forward_outputs(q)
    tiles = _tiles(q, cu_seqlens, slopes, window, causal, whole)
    q, k, v, out, log_sums = map(_heads_first, (q, k, v, *results))
    for rows, keys, _, bias, is_causal in tiles:
        out[:, :, rows], log_sums[:, :, rows] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q[:, :, rows], k[:, :, keys], v[:, :, keys], is_causal=is_causal, attn_mask=bias
        )
    return results


@custom_op("sdpa_backward", _backward_outputs)
def _cpu_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    cu_seqlens: Tensor,
    slopes: Tensor | None,
    window: int | None,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    results = _backward_outputs(grad)
    tiles = _tiles(q, cu_seqlens, slopes, window, causal)
    grad, q, k, v, out, log_sums, dq, dk, dv = map(_heads_first, (grad.contiguous(), q, k, v, out, log_sums, *results))
    for rows, keys, _, bias, is_causal in tiles:
        tile_grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], out[:, :, rows], log_sums[:, :, rows]),
            dropout_p=0.0,
            is_causal=is_causal,
            attn_mask=bias,
        )
        for total, part in zip((dq[:, :, rows], dk[:, :, keys], dv[:, :, keys]), tile_grads, strict=True):
            total += part
    return results
