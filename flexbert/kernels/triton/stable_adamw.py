"""StableAdamW's two passes, each as one launch over any number of fp32 tensors.

A program finds its tensor in a table of addresses. Each block of the first pass writes a sum of its own, and a
segmented reduction adds them up, so there are no atomics.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from flexbert.kernels.triton.launch import Value, cdiv, launch

BLOCK, WARPS = 4096, 16  # with fewer warps, the addresses alone overflow the registers


@triton.jit
def _locate(table: Value, owners: Value, firsts: Value, column: tl.constexpr, BLOCK: tl.constexpr) -> Value:
    """Return pointers to this program's block, and their mask. `column` 0 to 3 is parameter, gradient or a moment."""
    owner = tl.load(owners + tl.program_id(0))
    offsets = (tl.program_id(0) - tl.load(firsts + owner)) * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(table + 5 * owner + column).to(tl.pointer_type(tl.float32))
    return start + offsets, offsets < tl.load(table + 5 * owner + 4)


@triton.jit
def _moments(
    table: Value, owners: Value, firsts: Value, weights: Value, sums: Value, floor: Value, BLOCK: tl.constexpr
) -> None:
    """Update both Adam moments of one block, and write its sum of gradient² / second moment to `sums`."""
    gradients, inside = _locate(table, owners, firsts, 1, BLOCK)
    means, _ = _locate(table, owners, firsts, 2, BLOCK)
    squares, _ = _locate(table, owners, firsts, 3, BLOCK)
    first, second = tl.load(weights), tl.load(weights + 1)
    gradient = tl.where(second > 0, tl.load(gradients, inside, 0.0), 0.0)  # a cancelled step's may be NaN
    mean, square = tl.load(means, inside, 0.0), tl.load(squares, inside, 0.0)
    square += second * (gradient * gradient - square)
    tl.store(means, mean + first * (gradient - mean), inside)
    tl.store(squares, square, inside)
    tl.store(sums + tl.program_id(0), tl.sum(gradient * gradient / tl.maximum(square, floor)))


@triton.jit
def _update(
    table: Value, owners: Value, firsts: Value, rates: Value, decay: Value, eps: Value, BLOCK: tl.constexpr
) -> None:
    """Apply weight decay and the Adam update to one block, at its tensor's learning rate in `rates`."""
    parameters, inside = _locate(table, owners, firsts, 0, BLOCK)
    means, _ = _locate(table, owners, firsts, 2, BLOCK)
    squares, _ = _locate(table, owners, firsts, 3, BLOCK)
    rate = tl.load(rates + tl.load(owners + tl.program_id(0)))
    step = tl.load(means, inside, 0.0) / (tl.sqrt(tl.load(squares, inside, 0.0)) + eps)
    tl.store(parameters, tl.load(parameters, inside, 0.0) * (1 - rate * decay) - rate * step, inside)


class FusedPasses:
    """The same interface as `optim.adamw.PlainPasses`."""

    def __init__(self, rows: list[tuple[Tensor, Tensor, Tensor, Tensor]]) -> None:
        device = rows[0][0].device
        table = [[*(tensor.data_ptr() for tensor in row), row[0].numel()] for row in rows]
        self.table = torch.tensor(table, pin_memory=device.type == "cuda").to(device, non_blocking=True)
        self.owners, self.firsts = _blocks(tuple(row[-1] for row in table), device)
        self._layout = self.table, self.owners, self.firsts

    def moments(self, weights: Tensor, eps: float) -> Tensor:
        """Update the moments by the gradient's `weights`. Return each tensor's sum of gradient² / second moment."""
        sums = torch.empty_like(self.owners, dtype=torch.float32)
        launch(_moments, (len(sums),), sums.device, *self._layout, weights, sums, eps**2, BLOCK, num_warps=WARPS)
        return torch.segment_reduce(sums, "sum", offsets=self.firsts, unsafe=True)

    def update(self, rates: Tensor, decay: float, eps: float) -> None:
        """Decay and update each parameter, at its own learning rate in `rates`."""
        launch(_update, (len(self.owners),), rates.device, *self._layout, rates, decay, eps, BLOCK, num_warps=WARPS)


@lru_cache(maxsize=256)
def _blocks(sizes: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Cut tensors of these sizes into blocks. Return each block's tensor index, and each tensor's first block."""
    counts = torch.tensor([0, *(max(1, cdiv(size, BLOCK)) for size in sizes)])
    return torch.repeat_interleave(counts[1:]).to(device), counts.cumsum(0).to(device)
