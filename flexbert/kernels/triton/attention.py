"""FlashAttention over one flat stream, where each token sees one range of keys.

Documents, windows and causal masks are all just the bounds of that range, so the grid depends on the number of tokens
alone, and a CUDA graph can hold it. Each gradient is written once, by one program: there are no atomics, and every
run gives the same bits. The backward pass also undoes QK-norm and RoPE, while the gradients are in registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from flexbert.config.model import FlexBertConfig
from flexbert.kernels.attention import AttentionOptions
from flexbert.kernels.custom_op import custom_op
from flexbert.kernels.layers import cast_like, linear_backward, matmul_operands
from flexbert.kernels.packing import Packing
from flexbert.kernels.reference import QKV, Rope
from flexbert.kernels.triton import rope as our_rope
from flexbert.kernels.triton.launch import Tile, Value, cdiv, launch, load_tile, offered, store_tile, tiled
from flexbert.kernels.triton.rope import rotate_tile

UNLIMITED = 1 << 30  # a window, in tokens, that is longer than any document
QK_NORM_ELEMENTS = 4096  # that one program normalizes
NARROW_WINDOW = 256  # under this, nearly every tile touches the mask, so testing whether it does is not worth a branch

# For the forward pass, the gradient of Q, and that of K and V: a program's own rows, by those of a step of its loop.
LOCAL_TILES = (
    [Tile(64, 64, 4, 2), Tile(64, 64, 4, 2, tma=1), Tile(64, 32, 4, 3), Tile(128, 64, 8, 2, tma=1)],
    [Tile(64, 32, 4, 3), Tile(64, 64, 4, 2, tma=1), Tile(64, 64, 4, 2), Tile(64, 32, 4, 3, tma=1)],
    [Tile(64, 32, 4, 3), Tile(64, 64, 4, 2, tma=1), Tile(64, 32, 4, 2), Tile(64, 32, 4, 3, tma=1)],
)
GLOBAL_TILES = (
    [Tile(128, 64, 8, 3), Tile(64, 64, 4, 3, tma=1), Tile(128, 32, 4, 3), Tile(128, 128, 8, 2, tma=1)],
    [Tile(64, 64, 4, 3), Tile(128, 64, 8, 3, tma=1), Tile(128, 32, 8, 3), Tile(64, 64, 4, 3, tma=1)],
    [Tile(64, 32, 4, 3), Tile(64, 64, 4, 3, tma=1), Tile(128, 32, 8, 3), Tile(128, 64, 8, 3, tma=1)],
)
# Heads of 128, and fp32, each take twice the registers and shared memory. With both, only the smallest tile fits
# in the 99 kB of a GPU such as the RTX 4090.
_SMALLEST = Tile(32, 16, 4, 2)
LARGE_ROW_TILES = ([Tile(64, 32, 4, 2), _SMALLEST], [Tile(64, 16, 4, 2), _SMALLEST], [_SMALLEST])


def _candidates(
    config: FlexBertConfig, generation: int, dtype: torch.dtype, wide: bool, local: bool
) -> dict[str, "Attention"]:
    """Return a variant for each combination of forward, dQ and dK/dV tile sizes to autotune, by name."""
    tiles = LOCAL_TILES if local and config.sliding_window < 2 * NARROW_WINDOW else GLOBAL_TILES
    if generation and (config.head_size > 64 or dtype.itemsize > 2):
        tiles = LARGE_ROW_TILES
    choices = product(*(offered(each, generation, wide) for each in tiles))
    return {f"triton {' '.join(map(str, choice))}": Attention(*choice) for choice in choices}


global_candidates = partial(_candidates, local=False)
local_candidates = partial(_candidates, local=True)


@dataclass(frozen=True)
class Attention:
    """Self-attention with a tile for each of its three kernels."""

    forward: Tile
    dq: Tile
    dkdv: Tile

    def __call__(self, qkv: QKV, rope: Rope, packing: Packing, options: AttentionOptions) -> Tensor:
        """Return self-attention as [tokens, heads x head size]. With our RoPE, the QKV projection is fused in."""
        if options.dropout:
            raise NotImplementedError("Our attention has no dropout.")
        if isinstance(rope, our_rope.Rope):
            operands, table, rope_tile = matmul_operands(qkv.x, qkv.projection), qkv.table, list(rope.tile)
        else:
            operands, table, rope_tile = (torch.stack(rope(qkv), 1).flatten(1), None, None), None, []
        before = UNLIMITED if options.window is None else options.window
        return _SelfAttention.apply(
            *(*operands, table, qkv.position_ids, packing.with_spans().spans, options.slopes),
            *(qkv.heads, before, 0 if options.causal else before, qkv.interleaved, options.qk_norm_eps),
            [rope_tile, list(self.forward), list(self.dq), list(self.dkdv)],
        )


class _SelfAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        table: Tensor | None,
        position_ids: Tensor,
        spans: Tensor,
        slopes: Tensor | None,
        heads: int,
        before: int,
        after: int,
        interleaved: bool,
        qk_norm_eps: float | None,
        tiles: list[list[int]],
    ) -> Tensor:
        """Project to QKV, apply RoPE and QK-norm, and attend to `before` and `after` keys around each query."""
        weight = cast_like(x, weight)
        projection = x, weight, cast_like(x, bias), table, position_ids, heads, interleaved, tiles[0]
        if qk_norm_eps is None:
            qkv, qk_scales = our_rope.project(*projection), None
        else:
            qkv, qk_scales = _project_and_normalize(*projection, qk_norm_eps)
        out, log_sums = _forward(qkv, spans, slopes, heads, before, after, tiles[1])
        ctx.save_for_backward(
            None if weight is None else x, weight, qkv, out, log_sums, spans, slopes, qk_scales, table, position_ids
        )
        ctx.options = before, after, interleaved, tiles[2], tiles[3]
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input and of the QKV projection's weight and bias."""
        x, weight, *saved = ctx.saved_tensors
        grad = _backward(out_grad, *saved, *ctx.options)
        return *linear_backward(grad, x, weight, ctx.needs_input_grad), *[None] * 10


def _normalized_outputs(x: Tensor, weight: Tensor | None, *others: Any) -> tuple[Tensor, Tensor]:
    """Allocate what `_project_and_normalize` returns, as its fake kernel for torch.compile."""
    _, _, _, heads, *_ = others
    return our_rope.empty_projection(x, weight), x.new_empty(x.shape[0], 2 * heads, dtype=torch.float32)


@custom_op("project_and_normalize_qk", _normalized_outputs)
def _project_and_normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    table: Tensor | None,
    position_ids: Tensor,
    heads: int,
    interleaved: bool,
    tile: Sequence[int],
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Return Q, K and V with each head of Q and K normalized, and the factors that did so, as [tokens, 2 x heads]."""
    qkv = our_rope.project(x, weight, bias, table, position_ids, heads, interleaved, tile)
    tokens, size = qkv.shape[0], qkv.shape[1] // (3 * heads)
    scales, rows = qkv.new_empty(tokens, 2 * heads, dtype=torch.float32), QK_NORM_ELEMENTS // size
    launch(
        qk_norm_pass,
        (cdiv(scales.numel(), rows),),
        qkv.device,
        qkv,
        scales,
        tokens,
        eps,
        heads,
        size,
        rows,
        num_warps=4,
    )
    return qkv, scales


def _forward_outputs(qkv: Tensor, spans: Tensor, slopes: Any, heads: int, *unused: Any) -> tuple[Tensor, Tensor]:
    """Allocate the attention output and the zero-padded log-sum-exp. It is also the custom op's fake kernel."""
    tokens, width = qkv.shape[0], qkv.shape[1] // 3
    return qkv.new_empty(tokens, width), qkv.new_zeros(heads, (tokens // 128 + 2) * 128, dtype=torch.float32)


@custom_op("attention", _forward_outputs)
def _forward(
    qkv: Tensor, spans: Tensor, slopes: Tensor | None, heads: int, before: int, after: int, tile: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Launch attention on packed `qkv`. Return the output, and the base-2 log-sum-exp of each head and query."""
    out, log_sums = _forward_outputs(qkv, spans, slopes, heads)
    _launch(attention_forward, tile, [qkv], (spans, slopes, out, log_sums), heads, before, after)
    return out, log_sums


@custom_op("attention_backward", lambda out_grad, qkv, *unused: qkv.new_empty(qkv.shape))
def _backward(
    out_grad: Tensor,
    qkv: Tensor,
    out: Tensor,
    log_sums: Tensor,
    spans: Tensor,
    slopes: Tensor | None,
    qk_scales: Tensor | None,
    table: Tensor | None,
    position_ids: Tensor,
    before: int,
    after: int,
    interleaved: bool,
    dq_tile: Sequence[int],
    dkdv_tile: Sequence[int],
) -> Tensor:
    """Launch the dQ and dK/dV kernels. Return the gradient of the packed QKV as it was before RoPE and QK-norm."""
    heads, out_grad, grad = log_sums.shape[0], out_grad.contiguous(), qkv.new_empty(qkv.shape)
    inside = table is not None and our_rope.rotates_in_tiles(2 * table.shape[2], out.shape[1] // heads, interleaved)
    deltas = log_sums.new_zeros(log_sums.shape)
    shared = (spans, slopes, log_sums, deltas, qk_scales, table if inside else None, position_ids.contiguous(), grad)
    _launch(attention_dq, dq_tile, [qkv], (out, out_grad, *shared), heads, before, after)
    _launch(attention_dkdv, dkdv_tile, [qkv, out_grad], shared, heads, after, before)  # a key looks the other way
    if table is not None and not inside:
        our_rope.rotate_in_place(grad, table, position_ids, heads, interleaved, -1)
    return grad


def _launch(
    kernel: Any, tile: Sequence[int], looped: list[Tensor], others: Any, heads: int, before: int, after: int
) -> None:
    """Launch an attention kernel, with a program for each head and tile. Its loop reads the matrices in `looped`."""
    qkv, (own, step, warps, stages, tma) = looped[0], tile
    tokens, size = qkv.shape[0], qkv.shape[1] // (3 * heads)
    launch(
        kernel,
        (cdiv(tokens, own) * heads,),
        qkv.device,
        *(qkv, *[tiled(matrix, step, size, tma) for matrix in looped], *others, tokens, before, after),
        *(heads, size, own, step, max(before, after) >= NARROW_WINDOW, bool(tma)),
        num_warps=warps,
        num_stages=stages,
    )


@triton.jit(do_not_specialize=["tokens"])
def qk_norm_pass(
    qkv: Value, scales: Value, tokens: Value, eps: Value, HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Normalize Q and K in place. Each row is one of their heads, of one token."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = (rows // (2 * HEADS)).to(tl.int64), rows % (2 * HEADS)
    at = qkv + (token * 3 * HEADS + head) * SIZE + tl.arange(0, SIZE)[None, :]
    x = tl.load(at, token < tokens, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
    tl.store(at, x * scale, token < tokens)
    tl.store(scales + rows, scale, token < tokens)


@triton.jit
def _qk_norm_backward(
    grad: Value, normed: Value, scales: Value, first: Value, tokens: Value, STRIDE: tl.constexpr
) -> Value:
    """Return the gradient of a tile of Q or K before its norm. `scales` points to this head's first factor."""
    scale = tl.load(scales + tl.minimum(first + tl.arange(0, grad.shape[0]), tokens - 1) * STRIDE)
    normed = normed.to(tl.float32)
    return scale[:, None] * (grad - normed * (tl.sum(grad * normed, 1, keep_dims=True) / grad.shape[1]))


@triton.jit
def _program_rows_and_ranges(
    spans: Value, tokens: Value, before: Value, after: Value, HEADS: tl.constexpr, OWN: tl.constexpr
) -> tuple[Value, Value, Value, Value]:
    """Return this program's head and first row, and the half-open range of tokens that each of its rows sees."""
    head, first = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * OWN
    rows = tl.minimum(first + tl.arange(0, OWN), tokens - 1)
    low = tl.maximum(tl.load(spans + 2 * rows), rows - before)
    high = tl.minimum(tl.load(spans + 2 * rows + 1), rows + after + 1)
    return head, first, low, high


@triton.jit
def _statistics_offset(head: Value, tokens: Value) -> Value:
    """Return the offset of a head's row in `log_sums` or `deltas`. Zeros follow it, for a tile to overrun."""
    return head * (tokens // 128 + 2) * 128


@triton.jit
def _dot(left: Value, right: Value, total: Value) -> Value:
    """Return `total + left @ right`, in tf32x3 for fp32, and else with `left` cast to the dtype of `right`."""
    if right.dtype == tl.float32:
        total = tl.dot(left, right, total, input_precision="tf32x3")  # on the tensor cores, with fp32's accuracy
    else:
        total = tl.dot(left.to(right.dtype), right, total)
    return total


@triton.jit
def _row_dot_products(own: Value, others: Value) -> Value:
    return _dot(own, others.T, tl.zeros([own.shape[0], others.shape[0]], tl.float32))


@triton.jit
def _scores(
    own: Value, others: Value, slopes: Value, head: Value, first: Value, start: Value,
    low: Value, high: Value, all_low: Value, all_high: Value, SKIP: tl.constexpr,
) -> Value:  # fmt: skip
    """Return unscaled scores, -inf outside each row's range. With SKIP, a tile inside every range is not masked."""
    STEP: tl.constexpr = others.shape[0]
    scores, columns = _row_dot_products(own, others), tl.arange(0, STEP)[None, :]
    if slopes is not None:
        distance = tl.abs(columns + (start - first - tl.arange(0, own.shape[0]))[:, None])
        scores -= tl.load(slopes + head) * own.shape[1] ** 0.5 * distance
    if not SKIP or (start < all_low) | (start + STEP > all_high):
        # An unsigned comparison tests both ends at once.
        seen = (columns + (start - low)[:, None]).to(tl.uint32) < (high - low).to(tl.uint32)[:, None]
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit(do_not_specialize=["tokens", "before", "after"])
def attention_forward(
    qkv: Value, qkv_tiled: Value, spans: Value, slopes: Value, out: Value, log_sums: Value,
    tokens: Value, before: Value, after: Value,
    HEADS: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    SKIP: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    """Write the output and log-sum-exp of OWN queries of one head, by online softmax over STEP keys at a time."""
    WIDTH: tl.constexpr = HEADS * SIZE
    SCALE: tl.constexpr = SIZE**-0.5 * 1.4426950408889634  # to base 2, since exp2 is one instruction
    head, first, low, high = _program_rows_and_ranges(spans, tokens, before, after, HEADS, OWN)
    column, all_low, all_high = head * SIZE, tl.max(low), tl.min(high)
    q = load_tile(qkv, first, column, tokens, 3 * WIDTH, 3 * WIDTH, OWN, SIZE, False)
    peak = tl.full([OWN], -1e30, tl.float32)  # finite, since a row may see no key of a tile
    total, output = tl.zeros([OWN], tl.float32), tl.zeros([OWN, SIZE], tl.float32)
    for start in range(tl.min(low), tl.max(high), STEP):
        k = load_tile(qkv_tiled, start, WIDTH + column, tokens, 3 * WIDTH, 3 * WIDTH, STEP, SIZE, TMA)
        v = load_tile(qkv_tiled, start, 2 * WIDTH + column, tokens, 3 * WIDTH, 3 * WIDTH, STEP, SIZE, TMA)
        scores = _scores(q, k, slopes, head, first, start, low, high, all_low, all_high, SKIP)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights, rescale = tl.exp2(scores * SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * rescale + tl.sum(weights, 1), new_peak
        output = _dot(weights, v, output * rescale[:, None])
    store_tile(out, output * (1 / total)[:, None], first, column, tokens, WIDTH, WIDTH, False)
    rows = first + tl.arange(0, OWN)
    tl.store(log_sums + _statistics_offset(head, tokens) + rows, peak + tl.log2(total), rows < tokens)


@triton.jit(do_not_specialize=["tokens", "before", "after"])
def attention_dq(
    qkv: Value, qkv_tiled: Value, out: Value, out_grad: Value, spans: Value, slopes: Value,
    log_sums: Value, deltas: Value, qk_scales: Value, table: Value, position_ids: Value, qkv_grad: Value,
    tokens: Value, before: Value, after: Value,
    HEADS: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    SKIP: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradient of Q, and each row's `out . out_grad` to `deltas`, for the next kernel."""
    WIDTH: tl.constexpr = HEADS * SIZE
    SCALE: tl.constexpr = SIZE**-0.5 * 1.4426950408889634
    head, first, low, high = _program_rows_and_ranges(spans, tokens, before, after, HEADS, OWN)
    column, all_low, all_high = head * SIZE, tl.max(low), tl.min(high)
    q = load_tile(qkv, first, column, tokens, 3 * WIDTH, 3 * WIDTH, OWN, SIZE, False)
    incoming = load_tile(out_grad, first, column, tokens, WIDTH, WIDTH, OWN, SIZE, False)
    output = load_tile(out, first, column, tokens, WIDTH, WIDTH, OWN, SIZE, False)
    own = _statistics_offset(head, tokens) + first + tl.arange(0, OWN)
    log_sum, delta = tl.load(log_sums + own), tl.sum(incoming.to(tl.float32) * output.to(tl.float32), 1)
    tl.store(deltas + own, delta)
    dq = tl.zeros([OWN, SIZE], tl.float32)
    for start in range(tl.min(low), tl.max(high), STEP):
        k = load_tile(qkv_tiled, start, WIDTH + column, tokens, 3 * WIDTH, 3 * WIDTH, STEP, SIZE, TMA)
        v = load_tile(qkv_tiled, start, 2 * WIDTH + column, tokens, 3 * WIDTH, 3 * WIDTH, STEP, SIZE, TMA)
        weights_grad = _row_dot_products(incoming, v)
        scores = _scores(q, k, slopes, head, first, start, low, high, all_low, all_high, SKIP)
        weights = tl.exp2(scores * SCALE - log_sum[:, None])
        dq = _dot(weights * (weights_grad - delta[:, None]), k, dq)
    dq *= SIZE**-0.5
    if qk_scales is not None:
        dq = _qk_norm_backward(dq, q, qk_scales + head, first, tokens, 2 * HEADS)
    if table is not None:
        dq = rotate_tile(dq, table, position_ids, first, tokens, SIZE, -1)
    store_tile(qkv_grad, dq, first, column, tokens, 3 * WIDTH, 3 * WIDTH, False)


@triton.jit(do_not_specialize=["tokens", "before", "after"])
def attention_dkdv(
    qkv: Value, qkv_tiled: Value, grad_tiled: Value, spans: Value, slopes: Value,
    log_sums: Value, deltas: Value, qk_scales: Value, table: Value, position_ids: Value, qkv_grad: Value,
    tokens: Value, before: Value, after: Value,
    HEADS: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    SKIP: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of K and V. A program's rows are keys, and their ranges are the queries that see them."""
    WIDTH: tl.constexpr = HEADS * SIZE
    SCALE: tl.constexpr = SIZE**-0.5 * 1.4426950408889634
    head, first, low, high = _program_rows_and_ranges(spans, tokens, before, after, HEADS, OWN)
    column, all_low, all_high = head * SIZE, tl.max(low), tl.min(high)
    k = load_tile(qkv, first, WIDTH + column, tokens, 3 * WIDTH, 3 * WIDTH, OWN, SIZE, False)
    v = load_tile(qkv, first, 2 * WIDTH + column, tokens, 3 * WIDTH, 3 * WIDTH, OWN, SIZE, False)
    dk, dv = tl.zeros([OWN, SIZE], tl.float32), tl.zeros([OWN, SIZE], tl.float32)
    for start in range(tl.min(low) // 4 * 4, tl.max(high), STEP):  # aligned, so that the statistics load as vectors
        q = load_tile(qkv_tiled, start, column, tokens, 3 * WIDTH, 3 * WIDTH, STEP, SIZE, TMA)
        incoming = load_tile(grad_tiled, start, column, tokens, WIDTH, WIDTH, STEP, SIZE, TMA)
        others = _statistics_offset(head, tokens) + tl.multiple_of(start, 4) + tl.arange(0, STEP)
        log_sum, delta = tl.load(log_sums + others), tl.load(deltas + others)
        weights_grad = _row_dot_products(v, incoming)
        scores = _scores(k, q, slopes, head, first, start, low, high, all_low, all_high, SKIP)
        weights = tl.exp2(scores * SCALE - log_sum[None, :])
        dv = _dot(weights, incoming, dv)
        dk = _dot(weights * (weights_grad - delta[None, :]), q, dk)
    store_tile(qkv_grad, dv, first, 2 * WIDTH + column, tokens, 3 * WIDTH, 3 * WIDTH, False)
    dk *= SIZE**-0.5
    if qk_scales is not None:
        dk = _qk_norm_backward(dk, k, qk_scales + HEADS + head, first, tokens, 2 * HEADS)
    if table is not None:
        dk = rotate_tile(dk, table, position_ids, first, tokens, SIZE, -1)
    store_tile(qkv_grad, dk, first, WIDTH + column, tokens, 3 * WIDTH, 3 * WIDTH, False)
