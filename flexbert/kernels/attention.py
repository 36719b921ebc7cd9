"""The interface of an attention back end, and varlen FlashAttention from torch or the flash-attn packages.

Self-attention is one operation from the block's normed input to the heads' outputs, so that a back end can take
RoPE's gradient into its own backward pass. The others get Q, K and V through `AfterRope`.

Every FlashAttention reads a window of (left, right) as the keys from `left` before the query to `right` after it, both
ends included. Each has a deterministic backward pass, and a faster one that sums with atomics.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flexbert.kernels.custom_op import custom_op
from flexbert.kernels.layers import deterministic_algorithms
from flexbert.kernels.packing import Packing
from flexbert.kernels.reference import QKV, Rope

FLASH_PACKAGES = {"flash2": ("flash_attn", 2), "flash3": ("flash_attn_interface", 3), "flash4": ("flash_attn.cute", 4)}


class AttentionOptions(NamedTuple):
    """Which keys of its document a query sees, and how it weighs them."""

    window: int | None = None  # how many on each side; None for all
    causal: bool = False  # none after itself
    slopes: Tensor | None = None  # ALiBi's, one for each head, in fp32
    dropout: float = 0.0
    qk_norm_eps: float | None = None  # if given, each head's Q and K are divided by their root mean square


SelfAttention = Callable[[QKV, Rope, Packing, AttentionOptions], Tensor]
"""Returns [tokens, heads x head size]."""

Attend = Callable[[Tensor, Tensor, Tensor, Packing, AttentionOptions], Tensor]
"""Q, K, V and the result are [tokens, heads, head size]."""


@dataclass(frozen=True)
class AfterRope:
    """Self-attention that projects to Q, K and V, applies RoPE and any QK-norm, and then calls `attend`."""

    attend: Attend

    def __call__(self, qkv: QKV, rope: Rope, packing: Packing, options: AttentionOptions) -> Tensor:
        """Return self-attention's output as [tokens, heads x head size], before the output projection."""
        q, k, v = rope(qkv)
        if options.qk_norm_eps is not None:
            with torch.autocast("cuda", enabled=False):  # which would keep fp32 copies for the backward pass
                q, k = (F.rms_norm(x, x.shape[-1:], eps=options.qk_norm_eps) for x in (q, k))
        return self.attend(q, k, v, packing, options).flatten(1)


def attend_to_first_tokens(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: AttentionOptions) -> Tensor:
    """Run SDPA on sequences of one length, masking all keys but the first `packing.key_counts` of each.

    Q, K, V and the result are [tokens, heads, head size]. The mask is explicit, so it suits only short texts.
    """
    assert packing.key_counts is not None
    positions = torch.arange(packing.max_seqlen, device=q.device)
    back = positions[:, None] - positions
    is_hidden = (positions >= packing.key_counts[:, None, None, None]) | ((back < 0) & options.causal)
    if options.window is not None:
        is_hidden |= back.abs() > options.window
    bias = q.new_zeros(()) if options.slopes is None else -options.slopes[:, None, None] * back.abs()
    q, k, v = (x.unflatten(0, (-1, packing.max_seqlen)).transpose(1, 2) for x in (q, k, v))
    mask = torch.where(is_hidden, -torch.inf, bias).to(q.dtype)
    return F.scaled_dot_product_attention(q, k, v, mask, options.dropout).transpose(1, 2).flatten(0, 1)


def alibi_slopes(heads: int) -> Tensor:
    """Return ALiBi's slope for each head (Press et al., 2022).

    They are a geometric series for the largest power of two in `heads`. The other heads fall between its terms.
    """
    power_of_two = 1 << heads.bit_length() - 1
    steps = [*range(1, power_of_two + 1), *(head + 0.5 for head in range(heads - power_of_two))]
    return torch.tensor([2 ** (-8 * step / power_of_two) for step in steps])


def load_flash(name: str, deterministic: bool) -> Attend | None:
    """Return the FlashAttention called `name`, or None if its package is not installed."""
    if name == "torch":
        return partial(torch_flash, deterministic=deterministic)
    module, version = FLASH_PACKAGES[name]
    try:
        package = import_module(module)
    except ModuleNotFoundError:
        return None
    # Version 4 alone leaves `flash_attn` an empty namespace.
    varlen = getattr(package, "flash_attn_varlen_func", None)
    return varlen and from_package(varlen, version, deterministic)


def from_package(varlen: Callable[..., Any], version: int, deterministic: bool) -> Attend:
    """Wrap the `flash_attn_varlen_func` of FlashAttention 2, 3 or 4 as an `Attend`. Only 2 has dropout and ALiBi."""
    unlimited = (None, None) if version == 4 else (-1, -1)

    def attend(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: AttentionOptions) -> Tensor:
        result = varlen(
            *(q, k, v),
            cu_seqlens_q=packing.cu_seqlens,
            cu_seqlens_k=packing.cu_seqlens,
            max_seqlen_q=packing.max_seqlen,
            max_seqlen_k=packing.max_seqlen,
            causal=options.causal,
            window_size=unlimited if options.window is None else _left_and_right_window(options.window, options.causal),
            deterministic=deterministic,
            **({"dropout_p": options.dropout, "alibi_slopes": options.slopes} if version == 2 else {}),
        )
        return result[0] if isinstance(result, tuple) else result  # some add the log-sum-exp

    # Only version 2 registers its kernels with torch. The others run between two compiled graphs.
    return attend if version == 2 else torch.compiler.disable(attend)


def torch_flash(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: AttentionOptions, deterministic: bool
) -> Tensor:
    """Run torch's built-in varlen FlashAttention. Q, K, V and the result are [tokens, heads, head size]."""
    arguments = (q, k, v, packing.cu_seqlens, packing.max_seqlen, options.dropout, options.causal, options.window)
    return _Deterministic.apply(*arguments) if deterministic else _forward(*arguments)[0]


class _Deterministic(torch.autograd.Function):
    """torch's FlashAttention with a backward pass that gives the same bits in every run."""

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


def _left_and_right_window(window: int | None, causal: bool) -> tuple[int | None, int | None]:
    """Return how many keys a query sees on its left and right, or None for no limit. A causal window's right is 0."""
    return window, 0 if causal and window is not None else window


def _forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, dropout: float, causal: bool, window: int | None
) -> tuple[Tensor, ...]:
    """Call ATen's FlashAttention with `bounds` as cu_seqlens. Return the output, log-sum-exp, RNG state and more."""
    left, right = _left_and_right_window(window, causal)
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
    """Return the gradients of Q, K and V from ATen's FlashAttention, in its deterministic mode."""
    (*results, bounds, random_state, offset), (left, right) = saved, _left_and_right_window(window, causal)
    with deterministic_algorithms():
        grads = torch.ops.aten._flash_attention_backward(
            *(grad.contiguous(), *results, bounds, bounds, longest, longest, dropout, causal, random_state, offset),
            window_size_left=left,
            window_size_right=right,
        )
    return [each.contiguous() for each in grads]
