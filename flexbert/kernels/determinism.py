"""torch's own backward passes that sum with atomics, in their deterministic forms.

Its switch is global and slows much else, so it is on for these calls alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


class Embedding(nn.Embedding):
    """An embedding whose gradient has the same bits in every run."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu:
            return super().forward(input)
        return _Lookup.apply(self.weight, input, -1 if self.padding_idx is None else self.padding_idx)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.rows, ctx.padding = len(weight), padding
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (ids,) = ctx.saved_tensors
        with deterministic_algorithms():
            return torch.ops.aten.embedding_dense_backward(grad, ids, ctx.rows, ctx.padding, False), None, None
