"""The projection to Q, K and V with RoPE: in the matmul's epilogue, or in place after cuBLAS."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from flexbert.config.model import FlexBertConfig
from flexbert.kernels import reference
from flexbert.kernels.custom_op import custom_op
from flexbert.kernels.layers import cast_like, linear_backward, matmul_operands
from flexbert.kernels.reference import QKV
from flexbert.kernels.triton.launch import (
    Tile,
    Value,
    add_bias,
    cdiv,
    corner,
    launch,
    load_tile,
    next_power_of_2,
    offered,
    store_tile,
    tiled,
    with_dense_rows,
)

PASS_ELEMENTS = 2048  # that a program of the separate pass takes from each of Q, K and V
DEPTH = 64  # of each step of a matmul's loop
TILES = [
    Tile(128, 128, 4, 3, tma=1),
    Tile(128, 256, 8, 3, tma=1),
    Tile(128, 128, 8, 3),
    Tile(64, 128, 4, 3),
    Tile(128, 128, 8, 4, tma=1),
]


def candidates(config: FlexBertConfig, generation: int, dtype: torch.dtype, wide: bool) -> dict[str, "Rope"]:
    """Return the variants to autotune, by name: cuBLAS and a separate RoPE pass, or our fused matmul by tile size."""
    whole = any(
        rotates_in_tiles(layer.rope_dim, config.head_size, config.rotary_emb_interleaved) for layer in config.layers
    )
    fusable = whole and (dtype.itemsize == 2 or not generation)  # in fp32, cuBLAS alone keeps every bit
    # A tile holds whole heads, and either values or none.
    tiles = [
        tile
        for tile in TILES
        if fusable and tile.columns % config.head_size == 2 * config.hidden_size % tile.columns == 0
    ]
    return {"triton": Rope()} | {f"triton {tile}": Rope(tile) for tile in offered(tiles, generation, wide)}


def rotates_in_tiles(dim: int, head_size: int, interleaved: bool) -> bool:
    """Return whether RoPE can be fused into a matmul's tile: it must cover the whole head, not interleaved."""
    return dim == head_size and not interleaved


@dataclass(frozen=True)
class Rope:
    """With a tile, our own matmul rotates its result. Without, a pass over Q and K follows cuBLAS."""

    tile: Sequence[int] = ()

    def __call__(self, qkv: QKV) -> tuple[Tensor, ...]:
        """Project to Q, K and V, each [tokens, heads, head size], and rotate Q and K by their positions."""
        if qkv.table is None:
            return reference.rope(qkv)
        operands = matmul_operands(qkv.x, qkv.projection)
        return _Rope.apply(*operands, qkv.table, qkv.position_ids, qkv.heads, qkv.interleaved, list(self.tile))


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        table: Tensor,
        position_ids: Tensor,
        heads: int,
        interleaved: bool,
        tile: list[int],
    ) -> tuple[Tensor, ...]:
        """Return Q, K and V from `x @ weight.T + bias`, with RoPE on Q and K. With no weight, `x` is the projection."""
        weight = cast_like(x, weight)
        ctx.save_for_backward(None if weight is None else x, weight, table, position_ids)
        ctx.interleaved = interleaved
        packed = project(x, weight, cast_like(x, bias), table, position_ids, heads, interleaved, tile)
        return packed.unflatten(1, (3, heads, -1)).unbind(1)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        """Undo RoPE on the gradients of Q and K, and backpropagate them with V's through the QKV projection."""
        x, weight, table, position_ids = ctx.saved_tensors
        grad = _pack_gradients(dq, dk, dv, table, position_ids, ctx.interleaved)
        return *linear_backward(grad, x, weight, ctx.needs_input_grad), None, None, None, None, None


def empty_projection(x: Tensor, weight: Tensor | None, *unused: Any) -> Tensor:
    """Allocate the packed QKV, [tokens, 3 x width]. It is also the fake kernel of `project`."""
    return x.new_empty(x.shape[0], x.shape[1] if weight is None else weight.shape[0])


@custom_op("project_qkv", empty_projection)
def project(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    table: Tensor | None,
    position_ids: Tensor,
    heads: int,
    interleaved: bool,
    tile: Sequence[int],
) -> Tensor:
    """Return Q, K and V as [tokens, 3 x width], with Q and K rotated. With no weight, `x` is already projected."""
    if weight is None:
        if table is None:
            return x.clone(memory_format=torch.contiguous_format)
        packed = empty_projection(x, None)
        _rotate(with_dense_rows(x).chunk(3, 1), packed.chunk(3, 1), table, position_ids, heads, interleaved, 1)
        return packed

    tokens, width = x.shape
    if tile and table is not None and rotates_in_tiles(2 * table.shape[2], width // heads, interleaved):
        (rows, columns, warps, stages, tma), packed = tile, empty_projection(x, weight)
        launch(
            rope_matmul,
            (cdiv(tokens, rows) * cdiv(3 * width, columns),),
            x.device,
            tiled(x.contiguous(), rows, DEPTH, tma),
            tiled(weight.contiguous(), columns, DEPTH, tma),
            tiled(packed, rows, columns, tma),
            *(bias, table, position_ids.contiguous(), tokens, width, width // heads, rows, columns, DEPTH, bool(tma)),
            num_warps=warps,
            num_stages=stages,
        )
        return packed

    packed = torch.nn.functional.linear(x, weight, bias)
    if table is not None:
        rotate_in_place(packed, table, position_ids, heads, interleaved, 1)
    return packed


def _empty_qkv_gradient(dq: Tensor, *unused: Any) -> Tensor:
    return dq.new_empty(dq.shape[0], 3 * dq.shape[1] * dq.shape[2])


@custom_op("pack_qkv_gradients", _empty_qkv_gradient)
def _pack_gradients(
    dq: Tensor, dk: Tensor, dv: Tensor, table: Tensor, position_ids: Tensor, interleaved: bool
) -> Tensor:
    """Undo RoPE on the gradients of Q and K, and return them with that of V as [tokens, 3 x width]."""
    packed, grads = _empty_qkv_gradient(dq), [grad.contiguous().flatten(1) for grad in (dq, dk, dv)]
    _rotate(grads, packed.chunk(3, 1), table, position_ids, dq.shape[1], interleaved, -1)
    return packed


def rotate_in_place(
    packed: Tensor, table: Tensor, position_ids: Tensor, heads: int, interleaved: bool, sign: int
) -> None:
    """Apply RoPE in place to Q and K in `packed`, [tokens, 3 x width]. A `sign` of -1 rotates backwards."""
    both = [packed[:, : packed.shape[1] // 3 * 2], None, None]
    _rotate(both, both, table, position_ids, 2 * heads, interleaved, sign)


def _rotate(
    sources: Any, targets: Any, table: Tensor, position_ids: Tensor, heads: int, interleaved: bool, sign: int
) -> None:
    """Launch the RoPE pass from the Q, K and V in `sources` to those in `targets`. A `sign` of -1 rotates backwards."""
    (tokens, width), pairs = sources[0].shape, table.shape[2]
    size_block = next_power_of_2(width // heads)
    rows = max(1, PASS_ELEMENTS // size_block)
    launch(
        rope_pass,
        (cdiv(tokens * heads, rows),),
        table.device,
        *(*sources, *targets, table, position_ids.contiguous(), tokens, sources[0].stride(0), targets[0].stride(0)),
        *(heads, width // heads, pairs, interleaved, sign, rows, next_power_of_2(pairs), size_block),
        num_warps=4,
    )


@triton.jit
def rotate_tile(
    tile: Value, table: Value, position_ids: Value, row: Value, tokens: Value, SIZE: tl.constexpr, SIGN: tl.constexpr
) -> Value:
    """Return a tile of whole heads, from token `row` on, with RoPE applied in registers. SIGN -1 undoes it."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    positions = tl.load(position_ids + tl.minimum(row + tl.arange(0, ROWS), tokens - 1))
    angles = table + positions[:, None, None] * SIZE + tl.arange(0, SIZE // 2)[None, None, :]
    cos, sin = tl.load(angles), SIGN * tl.load(angles + SIZE // 2)
    x, y = tl.split(tl.permute(tl.reshape(tile, ROWS, COLUMNS // SIZE, 2, SIZE // 2), 0, 1, 3, 2))
    return tl.reshape(tl.permute(tl.join(x * cos - y * sin, y * cos + x * sin), 0, 1, 3, 2), ROWS, COLUMNS)


@triton.jit(do_not_specialize=["tokens"])
def rope_matmul(
    x: Value,
    weight: Value,
    packed: Value,
    bias: Value,
    table: Value,
    position_ids: Value,
    tokens: Value,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Compute a tile of the QKV projection, apply RoPE if it is of Q or K, and write it to `packed`."""
    row, column = corner(3 * WIDTH, ROWS, COLUMNS)
    tile = tl.zeros([ROWS, COLUMNS], tl.float32)
    for k in range(0, WIDTH, DEPTH):
        inputs = load_tile(x, row, k, tokens, WIDTH, WIDTH, ROWS, DEPTH, TMA)
        weights = load_tile(weight, column, k, 3 * WIDTH, WIDTH, WIDTH, COLUMNS, DEPTH, TMA)
        tile = tl.dot(inputs, weights.T, tile)
    if bias is not None:
        tile = add_bias(tile, bias, column, 3 * WIDTH)
    if column < 2 * WIDTH:
        tile = rotate_tile(tile, table, position_ids, row, tokens, SIZE, 1)
    store_tile(packed, tile, row, column, tokens, 3 * WIDTH, 3 * WIDTH, TMA)


@triton.jit
def _rotate_heads(
    source: Value, target: Value, real: Value, cos: Value, sin: Value, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> None:
    """Rotate one head in each row. The target may be the source, so all threads read before any writes."""
    ROWS: tl.constexpr = cos.shape[0]
    BLOCK: tl.constexpr = cos.shape[1]
    if INTERLEAVED:
        columns = tl.arange(0, 2 * BLOCK)[None, :]
        inside = real & (columns < 2 * PAIRS)
        x, y = tl.split(tl.reshape(tl.load(source + columns, inside).to(tl.float32), ROWS, BLOCK, 2))
        tl.debug_barrier()
        tl.store(target + columns, tl.reshape(tl.join(x * cos - y * sin, y * cos + x * sin), ROWS, 2 * BLOCK), inside)
    else:
        columns = tl.arange(0, BLOCK)[None, :]
        inside = real & (columns < PAIRS)
        x = tl.load(source + columns, inside).to(tl.float32)
        y = tl.load(source + PAIRS + columns, inside).to(tl.float32)
        tl.debug_barrier()
        tl.store(target + columns, x * cos - y * sin, inside)
        tl.store(target + PAIRS + columns, y * cos + x * sin, inside)


@triton.jit
def _copy(
    source: Value, target: Value, real: Value, FIRST: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Copy columns FIRST to SIZE of each row where `real` is true, for the channels that RoPE leaves alone."""
    columns = tl.arange(0, BLOCK)[None, :]
    inside = real & (columns >= FIRST) & (columns < SIZE)
    tl.store(target + columns, tl.load(source + columns, inside), inside)


@triton.jit(do_not_specialize=["tokens"])
def rope_pass(
    q: Value, k: Value, v: Value, q_out: Value, k_out: Value, v_out: Value, table: Value, position_ids: Value,
    tokens: Value, in_stride: Value, out_stride: Value,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, SIGN: tl.constexpr,
    ROWS: tl.constexpr, PAIR_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Rotate Q and K, and copy V. Each row is one head of one token. Without `k` and `v` it works in place."""
    rows, pairs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PAIR_BLOCK)[None, :]
    token, column = (rows // HEADS).to(tl.int64), rows % HEADS * SIZE
    real, read, write = token < tokens, token * in_stride + column, token * out_stride + column
    angles = table + tl.load(position_ids + token, real, 0) * 2 * PAIRS + pairs
    cos, sin = tl.load(angles, pairs < PAIRS), SIGN * tl.load(angles + PAIRS, pairs < PAIRS)
    _rotate_heads(q + read, q_out + write, real, cos, sin, PAIRS, INTERLEAVED)
    if k is not None:
        _rotate_heads(k + read, k_out + write, real, cos, sin, PAIRS, INTERLEAVED)
        _copy(v + read, v_out + write, real, 0, SIZE, SIZE_BLOCK)
        if 2 * PAIRS < SIZE:
            _copy(q + read, q_out + write, real, 2 * PAIRS, SIZE, SIZE_BLOCK)
            _copy(k + read, k_out + write, real, 2 * PAIRS, SIZE, SIZE_BLOCK)
