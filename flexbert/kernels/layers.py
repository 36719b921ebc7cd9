"""The linear and embedding layers, and what a fused kernel needs to do a linear layer's matmul itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from flexbert.kernels import cpu

Projection = Callable[[Tensor], Tensor]


class Linear(nn.Linear):
    """A linear layer that uses the faster matmul library on a CPU. `role` and `layer` decide how it is initialized."""

    def __init__(
        self, inputs: int, outputs: int, bias: bool, role: Literal["in", "out", "final"], layer: int | None = None
    ) -> None:
        super().__init__(inputs, outputs, bias)
        self.role = role
        self.layer = layer

    def reset_parameters(self) -> None:
        """Do nothing: the model initializes its weights."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer. Large fp32 matmuls on an AMD CPU use oneDNN, in training or under `fastest_inference`."""
        if input.is_cpu and cpu.suits_onednn(input, self.weight) and (self.training or cpu.speed_comes_first.get()):
            return cpu.OneDNNLinear.apply(input, self.weight, self.bias)
        return nn.functional.linear(input, self.weight, self.bias)


def can_fuse(projection: Projection) -> TypeGuard[Linear]:
    """Return whether a kernel may read this projection's weights instead of calling it.

    It may not if the call could do anything else: for a subclass or a LoRA layer, a replaced `forward`, a hook, or
    a weight of a tensor subclass, such as a quantized one.
    """
    if type(projection) is not Linear or "forward" in projection.__dict__:
        return False
    return type(projection.weight) in (nn.Parameter, Tensor) and not (
        projection._forward_pre_hooks
        or projection._forward_hooks
        or projection._backward_pre_hooks
        or projection._backward_hooks
        or torch_modules._global_forward_pre_hooks
        or torch_modules._global_forward_hooks
        or torch_modules._global_backward_pre_hooks
        or torch_modules._global_backward_hooks
    )


def matmul_operands(x: Tensor, projection: Projection) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return (x, weight, bias) for a fused kernel, or (projection(x), None, None) if it cannot be fused."""
    if can_fuse(projection):
        return x, projection.weight, projection.bias
    return projection(x), None, None


def cast_like(x: Tensor, parameter: Tensor | None) -> Tensor | None:
    """Return `parameter` in the dtype of `x`, or None if it is None."""
    return None if parameter is None else parameter.to(x.dtype)


def linear_backward(grad: Tensor, x: Tensor, weight: Tensor | None, needed: Sequence[bool]) -> list[Tensor | None]:
    """Return the gradients of a linear layer's input, weight and bias, or None for each that is not `needed`.

    With no weight, the layer is the identity.
    """
    if weight is None:
        return [grad, None, None]
    return [
        grad.mm(weight) if needed[0] else None,
        grad.t().mm(x) if needed[1] else None,
        grad.sum(0) if needed[2] else None,
    ]


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """Turn on torch's deterministic algorithms for this block alone, since they slow much else."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


class Embedding(nn.Embedding):
    """An embedding whose gradient has the same bits in every run."""

    def forward(self, input: Tensor) -> Tensor:
        """Look up the embeddings. Off the CPU, the backward pass uses torch's deterministic algorithm."""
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
