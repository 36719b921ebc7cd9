"""Dropout, a residual add, LayerNorm or RMSNorm, and the cast for the next matmul, in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flexbert.config.model import FlexBertConfig
from flexbert.kernels.custom_op import custom_op
from flexbert.kernels.triton.launch import Value, cdiv, launch, next_power_of_2


class Layout(NamedTuple):
    """How rows are spread. Each backward program sums the weight's gradient over its own, so there are no atomics."""

    rows: int  # that a program takes at once
    per_thread: int  # elements of those rows, in the backward pass; a row within one warp needs no barrier
    vector: int  # elements in one load; with 4, those in fp32 and in bf16 meet in the same thread
    programs: int  # of the backward pass


LAYOUTS = [
    Layout(1, 8, 8, 2048),
    Layout(1, 8, 4, 2048),
    Layout(1, 32, 4, 4096),
    Layout(2, 16, 8, 1024),
    Layout(1, 16, 4, 4096),
    Layout(2, 8, 4, 1024),
]
INTERPRETED = Layout(32, 8, 8, 4)  # the interpreter's time goes by the number of programs


def candidates(config: FlexBertConfig, generation: int, dtype: torch.dtype, wide: bool) -> dict[str, "AddNorm"]:
    """Return a variant for each layout of rows and threads to autotune, by name."""
    layouts = LAYOUTS[: None if wide else 3] if generation else [INTERPRETED]
    return {f"triton {'x'.join(map(str, layout))}": AddNorm(layout) for layout in layouts}


@dataclass(frozen=True)
class AddNorm:
    """Add-and-norm in one kernel. Its dropout draws one seed from torch's generator, and stores no mask."""

    layout: Layout

    def __call__(
        self,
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
        result = _AddNorm.apply(stream, update, weight, bias, eps, rms, dtype, dropout, list(self.layout))
        return (stream, result) if update is None else result


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        update: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        rms: bool,
        dtype: torch.dtype,
        dropout: float,
        layout: list[int],
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the sum and its norm, or only the norm if there is no `update`."""
        normed, total, seed = _pad_with_none(_forward(stream, update, weight, bias, eps, rms, dtype, dropout, layout))
        ctx.save_for_backward(stream if total is None else total, weight, seed)
        # Where the stream and the update have the same gradient, it is written once.
        ctx.update_dtype = None if update is None or (update.dtype == stream.dtype and not dropout) else update.dtype
        ctx.options = eps, rms, dropout, bias is not None, layout
        return normed if total is None else (total, normed)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        total_grad, normed_grad = grads if len(grads) == 2 else (None, grads[0])
        (total, weight, seed), needed = ctx.saved_tensors, ctx.needs_input_grad
        results = _backward(total, weight, seed, total_grad, normed_grad, ctx.update_dtype, *ctx.options)
        sums, stream_grad, update_grad = results[0], results[1], results[-1]
        weight_grad, bias_grad = sums[0] if needed[2] else None, sums[1] if needed[3] else None
        return stream_grad, update_grad if needed[1] else None, weight_grad, bias_grad, None, None, None, None, None


def _pad_with_none(results: list[Tensor]) -> list[Any]:
    """Pad a list of results to three with None, which a custom op cannot return."""
    return [*results, None, None][:3]


def _forward_outputs(stream: Tensor, update: Tensor | None, *others: Any) -> list[Tensor]:
    """Allocate the norm and any sum, and draw any dropout seed. It is also the custom op's fake kernel."""
    *_, dtype, dropout, _ = others
    results = [stream.new_empty(stream.shape, dtype=dtype)]
    if update is not None:
        results.append(stream.new_empty(stream.shape))
        if dropout:
            # Drawn inside the op, a compiled block gets the seed that an eager one would. It lies on the device, where
            # a CUDA graph can change it.
            results.append(torch.randint(1 << 62, (1,), device=stream.device))
    return results


@custom_op("add_norm", _forward_outputs)
def _forward(
    stream: Tensor,
    update: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    dtype: torch.dtype,
    dropout: float,
    layout: Sequence[int],
) -> list[Tensor]:
    """Return the norm; with an update, also the sum; and with dropout, also its seed."""
    results, (tokens, width) = _forward_outputs(stream, update, dtype, dropout, layout), stream.shape
    (rows, _, vector, _), block = layout, max(8, next_power_of_2(width))
    launch(
        add_norm_forward,
        (cdiv(tokens, rows),),
        stream.device,
        *(stream.contiguous(), _contiguous(update), weight, bias, *_pad_with_none(results), tokens, eps),
        *(dropout, rms, width, rows, block, vector),
        num_warps=_warps(rows * block, 8),
    )
    return results


def _backward_outputs(total: Tensor, update_dtype: torch.dtype | None) -> list[Tensor]:
    """Allocate the stream's gradient, and a separate one for the update if `update_dtype` is given."""
    dtypes = [total.dtype] if update_dtype is None else [total.dtype, update_dtype]
    return [total.new_empty(total.shape, dtype=dtype) for dtype in dtypes]


def _backward_results(total: Tensor, *others: Any) -> list[Tensor]:
    """Allocate what `_backward` returns, as its fake kernel for torch.compile."""
    *_, update_dtype, _, _, _, has_bias, _ = others
    return [total.new_empty(1 + has_bias, total.shape[1], dtype=torch.float32), *_backward_outputs(total, update_dtype)]


@custom_op("add_norm_backward", _backward_results)
def _backward(
    total: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    total_grad: Tensor | None,
    normed_grad: Tensor,
    update_dtype: torch.dtype | None,
    eps: float,
    rms: bool,
    dropout: float,
    has_bias: bool,
    layout: Sequence[int],
) -> list[Tensor]:
    """Return the gradients of the weight and bias together, of the stream, and of the update."""
    (tokens, width), (rows, per_thread, vector, most) = total.shape, layout
    block, programs = max(8, next_power_of_2(width)), min(most, cdiv(tokens, rows))
    partial_sums = total.new_empty(programs, 1 + has_bias, width, dtype=torch.float32)
    grads = _backward_outputs(total, update_dtype)
    launch(
        add_norm_backward,
        (programs,),
        total.device,
        *(total.contiguous(), weight, seed, _contiguous(total_grad), normed_grad.contiguous()),
        *(*_pad_with_none([partial_sums, *grads]), tokens, eps, dropout, rms, has_bias, width, rows, block, vector),
        num_warps=_warps(rows * block, per_thread),
        maxnreg=255,
    )
    return [partial_sums.sum(0), *grads]


def _warps(elements: int, per_thread: int) -> int:
    """Return the number of warps, from 1 to 16, that gives each thread about `per_thread` of the `elements`."""
    return min(16, max(1, elements // (32 * per_thread)))


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


@triton.jit
def _dropout(x: Value, seed: Value, rows: Value, P: tl.constexpr) -> Value:
    """Apply a mask that depends only on the seed, row and column, so that the backward pass can draw it again."""
    EIGHTH: tl.constexpr = x.shape[1] // 8
    a, b, c, d = tl.randint4x(tl.load(seed), rows.to(tl.int32) * EIGHTH + tl.arange(0, EIGHTH)[None, :])
    words = tl.join(tl.join(a, b), tl.join(c, d)).to(tl.uint32)
    draws = tl.reshape(tl.join(words & 0xFFFF, words >> 16), x.shape[0], x.shape[1])  # eight from one call of Philox
    return tl.where(draws.to(tl.float32) >= P * 65536, x * (1 / (1 - P) if P < 1 else 0.0), 0.0)


@triton.jit
def _standardize(x: Value, inside: Value, eps: Value, WIDTH: tl.constexpr, RMS: tl.constexpr) -> tuple[Value, Value]:
    """Return each row normalized by LayerNorm or RMSNorm, without weight or bias, and the factor that scaled it."""
    if not RMS:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    return x * scale, scale


@triton.jit(do_not_specialize=["tokens"])
def add_norm_forward(
    stream: Value, update: Value, weight: Value, bias: Value, normed: Value, total: Value, seed: Value,
    tokens: Value, eps: Value, P: tl.constexpr, RMS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """For ROWS tokens, write `stream + dropout(update)` to `total`, and its LayerNorm or RMSNorm to `normed`."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.max_contiguous(tl.arange(0, BLOCK), VECTOR)[None, :]
    at, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
    x = tl.load(stream + at, inside, 0.0).to(tl.float32)
    if update is not None:
        added = tl.load(update + at, inside, 0.0).to(tl.float32)
        if seed is not None:
            added = _dropout(added, seed, rows, P)
        summed = (x + added).to(total.dtype.element_ty)
        tl.store(total + at, summed, inside)
        x = summed.to(tl.float32)  # as rounded, which is what the backward pass will see
    y, _ = _standardize(x, inside, eps, WIDTH, RMS)
    if weight is not None:
        y *= tl.load(weight + columns, columns < WIDTH).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + columns, columns < WIDTH).to(tl.float32)
    tl.store(normed + at, y, inside)


@triton.jit(do_not_specialize=["tokens"])
def add_norm_backward(
    total: Value, weight: Value, seed: Value, total_grad: Value, normed_grad: Value,
    partial_sums: Value, stream_grad: Value, update_grad: Value, tokens: Value, eps: Value,
    P: tl.constexpr, RMS: tl.constexpr, BIAS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of the stream and the update, and this program's sums for those of weight and bias."""
    columns = tl.max_contiguous(tl.arange(0, BLOCK), VECTOR)[None, :]
    gain = tl.full([1, BLOCK], 1.0, tl.float32)
    if weight is not None:
        gain = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    weight_sum, bias_sum = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)

    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
        x = tl.load(total + at, inside, 0.0)  # all loads come first, so that they wait together
        grad = tl.load(normed_grad + at, inside, 0.0).to(tl.float32)
        if total_grad is not None:
            passed = tl.load(total_grad + at, inside, 0.0)
        y, scale = _standardize(x.to(tl.float32), inside, eps, WIDTH, RMS)
        weight_sum += grad * y
        if BIAS:
            bias_sum += grad
        grad *= gain
        x_grad = grad - y * (tl.sum(grad * y, 1, keep_dims=True) / WIDTH)
        if not RMS:
            x_grad -= tl.sum(grad, 1, keep_dims=True) / WIDTH
        x_grad *= scale
        if total_grad is not None:
            x_grad += passed.to(tl.float32)
        tl.store(stream_grad + at, x_grad, inside)
        if seed is not None:
            x_grad = _dropout(x_grad, seed, rows, P)
        if update_grad is not None:
            tl.store(update_grad + at, x_grad, inside)

    sums = partial_sums + tl.program_id(0) * (2 * WIDTH if BIAS else WIDTH) + columns
    tl.store(sums, tl.sum(weight_sum, 0, keep_dims=True), columns < WIDTH)
    if BIAS:
        tl.store(sums + WIDTH, tl.sum(bias_sum, 0, keep_dims=True), columns < WIDTH)
