"""Attention by PyTorch's SDPA: the reference, and what CPUs, Apple GPUs and GPUs before Ampere run.

A CPU takes one document at a time, with no padding. A GPU takes a few padded batches, since launches are its cost.
Under a sliding window, tiles of queries see only the keys near them, so time and memory are linear in the length.
"""

from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flexbert.kernels.attention import AttentionOptions
from flexbert.kernels.custom_op import custom_op
from flexbert.kernels.packing import Packing

# ModernBERT-base turns a change in the order of a sum into 1e-3 in its logits. So inference on a
# CPU takes documents up to this length in one piece, as transformers does, and gets the same bits.
_WHOLE_IN_INFERENCE = 1024
_SMALLEST_TILE = 64  # tokens
_ALIGNMENT = 16  # SDPA copies a mask whose rows are not a multiple of this


def without_cudnn_attention() -> AbstractContextManager[Any]:
    """Return a context in which SDPA does not use cuDNN, which spends up to a second on a plan for each new shape.

    Under gradient checkpointing, the backward pass needs it too, since that runs the forward pass again.
    """
    enabled = {
        SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: True,
    }
    return sdpa_kernel([backend for backend, is_enabled in enabled.items() if is_enabled])


def sdpa(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: AttentionOptions) -> Tensor:
    """Return attention within each document. Q, K, V and the result are [tokens, heads, head size]."""
    if q.device.type != "cpu":
        return _batched(q, k, v, packing, options)
    if options.dropout:
        return _tile_by_tile(q, k, v, packing, options)
    whole = 0 if torch.is_grad_enabled() else _WHOLE_IN_INFERENCE
    return _OnCPU.apply(q, k, v, packing.host_cu_seqlens, options.slopes, options.window, options.causal, whole)


@torch.compiler.disable
def _batched(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: AttentionOptions) -> Tensor:
    """Run SDPA off the CPU: on padded documents, or on banded tiles if the sliding window is shorter than one."""
    with without_cudnn_attention():
        if options.window is None or options.window + 1 >= packing.max_seqlen:
            return _attend_in_length_groups(q, k, v, packing, options)
        return _attend_in_sliding_window(q, k, v, packing, options, options.window)


def _attend_in_length_groups(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: AttentionOptions) -> Tensor:
    """Attend over whole documents, with one call for each group whose lengths are within a factor of two."""
    bounds = packing.host_cu_seqlens.numpy()
    lengths = np.diff(bounds)
    starts, lengths = bounds[:-1][lengths > 0], lengths[lengths > 0]
    groups = np.log2(np.maximum(lengths.max() / np.maximum(lengths, _SMALLEST_TILE), 1)).astype(int)
    padded_tokens = []  # for each group, [documents, padded length], with -1 for padding
    for members in (groups == group for group in np.unique(groups)):
        positions = np.arange(_round_up(lengths[members].max(), _ALIGNMENT))
        padded_tokens.append(np.where(positions < lengths[members, None], starts[members, None] + positions, -1))
    tokens = np.concatenate([each.ravel() for each in padded_tokens])
    places = tokens.argsort()[-len(q) :]  # where each token lies among the padded ones
    tokens, places = (torch.from_numpy(x).to(q.device, non_blocking=True) for x in (tokens, places))

    sizes = [each.size for each in padded_tokens]
    qs, ks, vs = (x.index_select(0, tokens.clamp(min=0)).split(sizes) for x in (q, k, v))
    outputs = []
    for group, is_token, *qkv in zip(padded_tokens, (tokens >= 0).split(sizes), qs, ks, vs, strict=True):
        seen, ahead = is_token.view(len(group), 1, -1), None
        if options.causal or options.slopes is not None:
            columns = torch.arange(group.shape[1], device=q.device)
            ahead = (columns - columns[:, None])[None]
        outputs.append(_attend([x.unflatten(0, group.shape) for x in qkv], seen, ahead, options))
    return torch.cat(outputs).index_select(0, places)


def _attend_in_sliding_window(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: AttentionOptions, window: int
) -> Tensor:
    """Run sliding-window attention in one SDPA call, batching tiles of queries with the keys within their reach."""
    tokens, spans = len(q), packing.with_spans().spans
    assert spans is not None
    reach = _round_up(window, _ALIGNMENT)
    tile = max(reach, _SMALLEST_TILE)
    band, padding = tile + 2 * reach, -tokens % tile

    rows = torch.arange(tokens + padding, device=q.device).clamp(max=tokens - 1)  # padding repeats the last token
    first, end = spans.index_select(0, rows).view(-1, tile, 2).split(1, dim=2)
    rows = rows.view(-1, tile, 1)
    columns = rows[:, :1] + torch.arange(-reach, tile + reach, device=q.device)
    ahead = columns - rows
    seen = (columns >= first) & (columns < end) & (ahead.abs() <= window)

    q = F.pad(q, (0, 0, 0, 0, 0, padding)).unflatten(0, (-1, tile))
    k, v = (F.pad(x, (0, 0, 0, 0, reach, reach + padding)).unfold(0, band, tile).movedim(3, 1) for x in (k, v))
    return _attend([q, k, v], seen, ahead, options)[:tokens]


def _attend(qkv: list[Tensor], seen: Tensor, ahead: Tensor | None, options: AttentionOptions) -> Tensor:
    """Run SDPA on [batch, length, heads, head size], and return [batch x length, heads, head size].

    `seen` says which keys a query sees, and `ahead` how far after it they lie. Both are [batch, queries, keys].
    """
    q, k, v = (x.transpose(1, 2) for x in qkv)
    if options.causal and ahead is not None:
        seen = seen & (ahead <= 0)
    mask = seen[:, None]
    if options.slopes is not None and ahead is not None:
        mask = torch.where(mask, (-options.slopes[:, None, None] * ahead[:, None].abs()).to(q.dtype), -torch.inf)
    return F.scaled_dot_product_attention(q, k, v, mask, options.dropout).transpose(1, 2).flatten(0, 1)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


class _Tile(NamedTuple):
    """A run of one document's queries, with the keys that they may see."""

    queries: slice
    keys: slice
    neighbours: slice  # the tiles that make up `keys`
    bias: Tensor | None
    is_causal: bool  # SDPA's own flag, for a whole document with no bias


def _tiles(
    q: Tensor, cu_seqlens: Tensor, slopes: Tensor | None, window: int | None, causal: bool, whole: int = 0
) -> list[_Tile]:
    """Split each document into tiles of queries, each with its range of keys and additive mask, for CPU attention.

    A document is one tile if there is no sliding window, or if it has at most `whole` tokens.
    """
    longest = max(1, int(cu_seqlens.diff().max()))
    if window is not None and window + 1 >= longest:
        window = None
    size = longest if window is None else max(window, _SMALLEST_TILE)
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
    """Return the additive mask (ALiBi, window, causal) as [1, heads or 1, span, span]; None with no ALiBi or window."""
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
    """View [tokens, heads, ...] as [1, heads, tokens, ...], which SDPA takes."""
    return x.transpose(0, 1)[None]  # [1, heads, tokens, ...]


@torch.compiler.disable
def _tile_by_tile(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: AttentionOptions) -> Tensor:
    """Run SDPA on each tile of queries in turn, under autograd. It is the CPU path for attention dropout."""
    tiles = _tiles(q, packing.host_cu_seqlens, options.slopes, options.window, options.causal)
    # Split, not sliced: the gradient of each slice would be as large as the whole stream.
    sizes = [tile.queries.stop - tile.queries.start for tile in tiles]
    qs, ks, vs = (_heads_first(x).split(sizes, dim=2) for x in (q, k, v))
    outputs = [
        F.scaled_dot_product_attention(
            queries,
            torch.cat(ks[tile.neighbours], dim=2),
            torch.cat(vs[tile.neighbours], dim=2),
            attn_mask=tile.bias,
            dropout_p=options.dropout,
            is_causal=tile.is_causal,
        )[0].transpose(0, 1)
        for queries, tile in zip(qs, tiles, strict=True)
    ]
    return torch.cat(outputs)


class _OnCPU(torch.autograd.Function):
    """Tile-by-tile attention through SDPA's own two CPU kernels, which saves autograd's copies."""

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
    """Allocate the attention output and each query's log-sum-exp. It is also the custom op's fake kernel."""
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float32))


def _backward_outputs(grad: Tensor, *unused: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate zeroed gradients of Q, K and V. It is also the custom op's fake kernel."""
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
    """Run SDPA's CPU kernel on each tile of queries. Return the output, and the log-sum-exp as [tokens, heads]."""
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
    """Return the gradients of Q, K and V, summed over the tiles from SDPA's CPU backward kernel."""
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
