"""The MLP with GeGLU or SwiGLU: the gate in the epilogue of our own matmuls, or in a pass beside cuBLAS's."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from flexbert.config.model import FlexBertConfig
from flexbert.kernels.custom_op import custom_op
from flexbert.kernels.layers import Projection, can_fuse, cast_like, linear_backward
from flexbert.kernels.triton.launch import (
    Tile,
    Value,
    add_bias,
    cdiv,
    corner,
    launch,
    load_tile,
    offered,
    store_tile,
    tiled,
    with_dense_rows,
)

# For the separate pass. 128 columns divide ModernBERT-base's 1,152, and leave half a tile of large's 2,624.
ROWS, COLUMNS = 16, 128

DEPTH = 64  # of each step of a matmul's loop
FORWARD_TILES = [
    Tile(128, 64, 4, 3, tma=1),
    Tile(128, 128, 8, 3, tma=1),
    Tile(128, 64, 8, 3),
    Tile(64, 64, 4, 3),
    Tile(128, 64, 8, 4, tma=1),
]
BACKWARD_TILES = [
    Tile(128, 64, 8, 3, tma=1),
    Tile(64, 64, 4, 3, tma=1),
    Tile(128, 64, 8, 3),
    Tile(64, 64, 4, 3),
    Tile(64, 128, 8, 3, tma=1),
]


def candidates(config: FlexBertConfig, generation: int, dtype: torch.dtype, wide: bool) -> dict[str, "GLU"]:
    """Return the variants to autotune, by name: each pass uses cuBLAS, or our fused matmul at some tile size."""
    aligned = config.hidden_size % 16 == config.intermediate_size % 16 == 0
    if not aligned or (generation and dtype.itemsize > 2):  # in fp32, cuBLAS alone keeps every bit
        return {"triton": GLU()}
    choices: Any = product(*([(), *offered(tiles, generation, wide)] for tiles in (FORWARD_TILES, BACKWARD_TILES)))
    fused = [(forward, backward) for forward, backward in choices if forward or backward]
    return {"triton": GLU()} | {
        f"triton {one or 'cuBLAS'} {other or 'cuBLAS'}": GLU(one, other) for one, other in fused
    }


@dataclass(frozen=True)
class GLU:
    """The gated MLP. Each pass has a tile size for our matmul with the gate fused in, or none for cuBLAS."""

    forward: Sequence[int] = ()
    backward: Sequence[int] = ()

    def __call__(self, x: Tensor, Wi: Projection, Wo: Projection, activation: str) -> Tensor:
        """Return `Wo(activation(value) * gate)`, where `value` and `gate` are the halves of `Wi(x)`."""
        gelu = {"gelu": True, "silu": False}[activation]
        if can_fuse(Wi) and can_fuse(Wo):
            return _MLP.apply(x, Wi.weight, Wi.bias, Wo.weight, Wo.bias, gelu, list(self.forward), list(self.backward))
        return Wo(_Gate.apply(Wi(x), gelu))


class _Gate(torch.autograd.Function):
    """The activation and gate alone, for projections that must be called and so cannot be fused."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, gelu: bool) -> Tensor:
        ctx.save_for_backward(projected)
        ctx.gelu = gelu
        return _gate(projected, None, gelu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _gate(ctx.saved_tensors[0], grad, ctx.gelu), None


class _MLP(torch.autograd.Function):
    """The whole gated MLP as one autograd node. An empty tile means cuBLAS and a separate pass for the gate."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight_in: Tensor,
        bias_in: Tensor | None,
        weight_out: Tensor,
        bias_out: Tensor | None,
        gelu: bool,
        forward_tile: list[int],
        backward_tile: list[int],
    ) -> Tensor:
        """Return the gated MLP's output, with GELU if `gelu`, or else SiLU. Weights are cast to the dtype of `x`."""
        weight_in, weight_out, bias_in = weight_in.to(x.dtype), weight_out.to(x.dtype), cast_like(x, bias_in)
        if forward_tile:
            projected, gated = _project_and_gate(x, weight_in, bias_in, gelu, forward_tile)
        else:
            projected = F.linear(x, weight_in, bias_in)
            gated = _gate(projected, None, gelu)
        ctx.save_for_backward(x, weight_in, weight_out, projected, gated)
        ctx.gelu, ctx.tile = gelu, backward_tile
        return F.linear(gated, weight_out, cast_like(x, bias_out))

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight_in, weight_out, projected, gated), needed = ctx.saved_tensors, ctx.needs_input_grad
        if ctx.tile:
            grad = _projected_gradient(projected, out_grad, weight_out, ctx.gelu, ctx.tile)
        else:
            grad = _gate(projected, out_grad.mm(weight_out), ctx.gelu)
        out_grads = linear_backward(out_grad, gated, weight_out, (False, needed[3], needed[4]))[1:]
        return *linear_backward(grad, x, weight_in, needed), *out_grads, None, None, None


def _gate_output(projected: Tensor, grad: Tensor | None, *unused: Any) -> Tensor:
    """Allocate the gated activations, or with `grad` the gradient of `projected`. It is also a fake kernel."""
    return projected.new_empty(projected.shape[0], projected.shape[1] // (2 if grad is None else 1))


@custom_op("glu", _gate_output)
def _gate(projected: Tensor, grad: Tensor | None, gelu: bool) -> Tensor:
    """Return the gated activations; or, given their `grad`, the gradient of `projected`."""
    result, projected, tokens, inner = _gate_output(projected, grad), with_dense_rows(projected), *projected.shape
    launch(
        glu_pass,
        (cdiv(tokens, ROWS), cdiv(inner // 2, COLUMNS)),
        projected.device,
        *(projected, result, None if grad is None else grad.contiguous(), tokens, projected.stride(0)),
        *(inner // 2, gelu, ROWS, COLUMNS),
        num_warps=8,
    )
    return result


def _matmul_outputs(x: Tensor, weight: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    """Allocate what `_project_and_gate` returns. It is also the custom op's fake kernel."""
    return x.new_empty(x.shape[0], weight.shape[0]), x.new_empty(x.shape[0], weight.shape[0] // 2)


@custom_op("project_and_gate", _matmul_outputs)
def _project_and_gate(
    x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, tile: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return `x @ weight.T + bias` and its gated activations, from one fused matmul."""
    projected, gated = _matmul_outputs(x, weight)
    _launch_matmul(glu_matmul, tile, x, weight, (tile[1], DEPTH), [*projected.chunk(2, 1), gated], [bias], gelu)
    return projected, gated


@custom_op("project_and_gate_backward", _gate_output)
def _projected_gradient(projected: Tensor, out_grad: Tensor, weight: Tensor, gelu: bool, tile: Sequence[int]) -> Tensor:
    """Return the gradient of `projected`, from one kernel for `out_grad @ weight` and the gate's backward."""
    grad = _gate_output(projected, out_grad)
    halves = [*projected.chunk(2, 1), *grad.chunk(2, 1)]
    _launch_matmul(glu_matmul_backward, tile, out_grad, weight, (DEPTH, tile[1]), halves, [], gelu)
    return grad


def _launch_matmul(
    kernel: Any,
    tile: Sequence[int],
    left: Tensor,
    weight: Tensor,
    weight_tile: tuple[int, int],
    halves: list[Tensor],
    others: list[Tensor | None],
    gelu: bool,
) -> None:
    """Launch a fused GLU matmul of `left` and `weight`. `halves` are the [tokens, inner] tensors of its epilogue."""
    (rows, columns, warps, stages, tma), (tokens, width), inner = tile, left.shape, halves[0].shape[1]
    launch(
        kernel,
        (cdiv(tokens, rows) * cdiv(inner, columns),),
        left.device,
        tiled(left.contiguous(), rows, DEPTH, tma),
        tiled(weight.contiguous(), *weight_tile, tma),
        *[tiled(half, rows, columns, tma) for half in halves],
        *(*others, tokens, width, inner, gelu, rows, columns, DEPTH, bool(tma)),
        num_warps=warps,
        num_stages=stages,
    )


@triton.jit
def _factor(x: Value, GELU: tl.constexpr) -> tuple[Value, Value]:
    """Return the factor by which the activation multiplies x, the normal CDF or the sigmoid, and its slope."""
    if GELU:
        # One exponential serves both. Abramowitz and Stegun, 26.2.17: within 1e-7.
        slope = 0.3989422804014327 * tl.exp2(-0.7213475204444817 * x * x)
        t = 1 / (1 + 0.2316419 * tl.abs(x))
        tail = slope * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
        factor = tl.where(x > 0, 1 - tail, tail)
    else:
        factor = tl.sigmoid(x)
        slope = factor * (1 - factor)
    return factor, slope


@triton.jit(do_not_specialize=["tokens"])
def glu_pass(
    projected: Value, result: Value, grad: Value, tokens: Value, stride: Value,
    INNER: tl.constexpr, GELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write `activation(value) * gate` for a tile; or, given `grad`, the gradients of the value and the gate."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < tokens) & (columns < INNER)
    value = tl.load(projected + rows * stride + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(projected + rows * stride + INNER + columns, inside, 0.0).to(tl.float32)
    factor, slope = _factor(value, GELU)
    if grad is None:
        tl.store(result + rows * INNER + columns, value * factor * gate, inside)
    else:
        incoming = tl.load(grad + rows * INNER + columns, inside, 0.0).to(tl.float32)
        tl.store(result + rows * 2 * INNER + columns, incoming * gate * (factor + value * slope), inside)
        tl.store(result + rows * 2 * INNER + INNER + columns, incoming * value * factor, inside)


@triton.jit(do_not_specialize=["tokens"])
def glu_matmul(
    x: Value, weight: Value, values: Value, gates: Value, gated: Value, bias: Value, tokens: Value,
    WIDTH: tl.constexpr, INNER: tl.constexpr, GELU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    """Compute a tile of the input projection, and write its values, its gates and `activation(value) * gate`."""
    row, column = corner(INNER, ROWS, COLUMNS)
    value, gate = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for k in range(0, WIDTH, DEPTH):
        inputs = load_tile(x, row, k, tokens, WIDTH, WIDTH, ROWS, DEPTH, TMA)
        value_weights = load_tile(weight, column, k, 2 * INNER, WIDTH, WIDTH, COLUMNS, DEPTH, TMA)
        gate_weights = load_tile(weight, INNER + column, k, 2 * INNER, WIDTH, WIDTH, COLUMNS, DEPTH, TMA)
        value = tl.dot(inputs, value_weights.T, value)
        gate = tl.dot(inputs, gate_weights.T, gate)
    if bias is not None:
        value, gate = add_bias(value, bias, column, INNER), add_bias(gate, bias + INNER, column, INNER)
    store_tile(values, value, row, column, tokens, INNER, 2 * INNER, TMA)
    store_tile(gates, gate, row, column, tokens, INNER, 2 * INNER, TMA)
    factor, _ = _factor(value, GELU)
    store_tile(gated, value * factor * gate, row, column, tokens, INNER, INNER, TMA)


@triton.jit(do_not_specialize=["tokens"])
def glu_matmul_backward(
    out_grad: Value, weight: Value, values: Value, gates: Value, values_grad: Value, gates_grad: Value, tokens: Value,
    WIDTH: tl.constexpr, INNER: tl.constexpr, GELU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    """Compute a tile of `out_grad @ weight`, and from it write the gradients of the values and the gates."""
    row, column = corner(INNER, ROWS, COLUMNS)
    grad = tl.zeros([ROWS, COLUMNS], tl.float32)
    for k in range(0, WIDTH, DEPTH):
        incoming = load_tile(out_grad, row, k, tokens, WIDTH, WIDTH, ROWS, DEPTH, TMA)
        grad = tl.dot(incoming, load_tile(weight, k, column, WIDTH, INNER, INNER, DEPTH, COLUMNS, TMA), grad)
    value = load_tile(values, row, column, tokens, INNER, 2 * INNER, ROWS, COLUMNS, TMA).to(tl.float32)
    gate = load_tile(gates, row, column, tokens, INNER, 2 * INNER, ROWS, COLUMNS, TMA).to(tl.float32)
    factor, slope = _factor(value, GELU)
    store_tile(gates_grad, grad * value * factor, row, column, tokens, INNER, 2 * INNER, TMA)
    store_tile(values_grad, grad * gate * (factor + value * slope), row, column, tokens, INNER, 2 * INNER, TMA)
