"""Varlen FlashAttention, from torch itself or from the flash-attn packages.

All of them read a window of (left, right) as the keys from `left` before the query to `right` after it, both ends
included. Each has a deterministic backward pass, and a faster one that sums with atomics.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from flexbert.kernels.attention import Attend, AttentionOptions
from flexbert.kernels.custom_op import custom_op
from flexbert.kernels.determinism import deterministic_algorithms
from flexbert.kernels.packing import Packing

PACKAGES = {"flash2": ("flash_attn", 2), "flash3": ("flash_attn_interface", 3), "flash4": ("flash_attn.cute", 4)}


def load(name: str, deterministic: bool) -> Attend | None:
    """None for a package that is not installed."""
    if name == "torch":
        return partial(torch_flash, deterministic=deterministic)
    module, version = PACKAGES[name]
    try:
        package = import_module(module)
    except ModuleNotFoundError:
        return None
    # Version 4 alone leaves `flash_attn` an empty namespace.
    varlen = getattr(package, "flash_attn_varlen_func", None)
    return varlen and from_package(varlen, version, deterministic)


def from_package(varlen: Callable[..., Any], version: int, deterministic: bool) -> Attend:
    """Adapt the `flash_attn_varlen_func` of FlashAttention 2, 3 or 4."""
    unlimited = (None, None) if version == 4 else (-1, -1)

    def attend(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: AttentionOptions) -> Tensor:
        result = varlen(
            *(q, k, v),
            cu_seqlens_q=packing.cu_seqlens,
            cu_seqlens_k=packing.cu_seqlens,
            max_seqlen_q=packing.max_seqlen,
            max_seqlen_k=packing.max_seqlen,
            causal=options.causal,
            window_size=unlimited if options.window is None else _sides(options.window, options.causal),
            deterministic=deterministic,
            **({"dropout_p": options.dropout, "alibi_slopes": options.slopes} if version == 2 else {}),
        )
        return result[0] if isinstance(result, tuple) else result  # some add the log-sum-exp

    # Only version 2 registers its kernels with torch. The others run between two compiled graphs.
    return attend if version == 2 else torch.compiler.disable(attend)


def torch_flash(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: AttentionOptions, deterministic: bool
) -> Tensor:
    arguments = (q, k, v, packing.cu_seqlens, packing.max_seqlen, options.dropout, options.causal, options.window)
    return _Deterministic.apply(*arguments) if deterministic else _forward(*arguments)[0]


class _Deterministic(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bounds: Tensor,
        longest: int,
        dropout: float,
        causal: bool,
        window: int | None,
    ) -> Tensor:
        out, log_sums, random_state, offset, _ = _forward(q, k, v, bounds, longest, dropout, causal, window)
        ctx.save_for_backward(q, k, v, out, log_sums, bounds, random_state, offset)
        ctx.options = longest, dropout, causal, window
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_deterministic_backward(grad, list(ctx.saved_tensors), *ctx.options), None, None, None, None, None


def _sides(window: int | None, causal: bool) -> tuple[int | None, int | None]:
    return window, 0 if causal and window is not None else window


def _forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, dropout: float, causal: bool, window: int | None
) -> tuple[Tensor, ...]:
    left, right = _sides(window, causal)
    return torch.ops.aten._flash_attention_forward(
        *(q, k, v, bounds, bounds, longest, longest, dropout, causal),
        return_debug_mask=False,
        window_size_left=left,
        window_size_right=right,
    )


@custom_op("flash_backward", lambda grad, *unused: [grad.new_empty(grad.shape) for _ in "qkv"])
def _deterministic_backward(
    grad: Tensor, saved: list[Tensor], longest: int, dropout: float, causal: bool, window: int | None
) -> list[Tensor]:
    (*results, bounds, random_state, offset), (left, right) = saved, _sides(window, causal)
    with deterministic_algorithms():
        grads = torch.ops.aten._flash_attention_backward(
            *(grad.contiguous(), *results, bounds, bounds, longest, longest, dropout, causal, random_state, offset),
            window_size_left=left,
            window_size_right=right,
        )
    return [each.contiguous() for each in grads]
