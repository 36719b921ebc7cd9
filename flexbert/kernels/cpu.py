"""What makes training fast on a CPU: the quicker of torch's two matmul libraries, and memory that is reused."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_SMALLEST_MATMUL = 1 << 24  # multiply-adds; below this, setting up oneDNN for a new shape costs more than it saves
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # mallopt's parameters, from glibc's malloc.h

speed_comes_first = ContextVar("speed_comes_first", default=False)


@cache
def prefers_onednn() -> bool:
    """Return whether this is an AMD processor with AVX-512, where torch's default, MKL, is half as fast as oneDNN.

    With only AVX2, MKL is the faster of the two.
    """
    with suppress(OSError), Path("/proc/cpuinfo").open() as processors:
        amd = "AuthenticAMD" in processors.read(256) and torch.backends.cpu.get_cpu_capability() == "AVX512"
        return amd and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return False


@contextmanager
def fastest_inference() -> Iterator[None]:
    """Within the block, let `Linear` use oneDNN in eval mode too. It may round differently from transformers."""
    token = speed_comes_first.set(True)
    try:
        yield
    finally:
        speed_comes_first.reset(token)


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    """Return whether `left @ right.T` should use oneDNN: a large, eager, 2-D fp32 matmul on an AMD CPU."""
    return (
        not torch.compiler.is_compiling()
        and left.device.type == "cpu"
        and left.dtype == right.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and left.ndim == 2
        and left.numel() * len(right) >= _SMALLEST_MATMUL
        and prefers_onednn()
    )


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right.T + bias`, by oneDNN where `suits_onednn` says so. Use it only outside autograd."""
    if suits_onednn(left, right):
        dense = right if right.T.is_contiguous() else right.contiguous()
        return torch.ops.mkldnn._linear_pointwise(left, dense, bias, "none", [], "")
    return torch.nn.functional.linear(left, right, bias)


def weight_gradient(output_grad: Tensor, inputs: Tensor) -> Tensor:
    """Return a linear layer's weight gradient, `output_grad.T @ inputs`, by oneDNN where that is quicker."""
    if suits_onednn(output_grad.T, inputs.T) and output_grad.shape[1] > inputs.shape[1]:
        return matmul(inputs.T, output_grad.T).T  # oneDNN copies the left side to transpose it
    return matmul(output_grad.T, inputs.T)


def row_argmax(x: Tensor) -> Tensor:
    """Return each row's argmax, as [rows, 1]. On a CPU, NumPy's takes half the time of torch's."""
    if x.device.type == "cpu" and not torch.compiler.is_compiling():
        return torch.from_numpy(x.detach().numpy().argmax(1, keepdims=True))
    return x.argmax(1, keepdim=True)


class OneDNNLinear(torch.autograd.Function):
    """A linear layer whose three matmuls go to oneDNN where that is quicker."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        return (
            matmul(grad, weight.T) if needed[0] else None,
            weight_gradient(grad, x) if needed[1] else None,
            grad.sum(0) if needed[2] else None,
        )


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the OS, which then faults every page in again at the next step."""
    # oneDNN would keep a kernel for each of the last 1,024 shapes. Each step brings new ones, which fragment that heap.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "0")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")  # torch's own cache of them
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
