"""What the attention back ends have in common.

Self-attention is one operation from the block's normed input to the heads' outputs, so that a back end can take
RoPE's gradient into its own backward pass. The others get Q, K and V through `AfterRope`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from flexbert.kernels.packing import Packing
from flexbert.kernels.rope import QKV, Rope


class AttentionOptions(NamedTuple):
    """Which keys of its document a query sees, and how it weighs them."""

    window: int | None = None  # how many on each side; None for all
    causal: bool = False  # none after itself
    slopes: Tensor | None = None  # ALiBi's, one for each head, in fp32
    dropout: float = 0.0


SelfAttention = Callable[[QKV, Rope, Packing, AttentionOptions], Tensor]
"""Gives [tokens, heads x head size]."""

Attend = Callable[[Tensor, Tensor, Tensor, Packing, AttentionOptions], Tensor]
"""Q, K, V and the result are [tokens, heads, head size]."""


@dataclass(frozen=True)
class AfterRope:
    """Self-attention by a back end that starts from Q, K and V."""

    attend: Attend

    def __call__(self, qkv: QKV, rope: Rope, packing: Packing, options: AttentionOptions) -> Tensor:
        q, k, v = rope(qkv)
        return self.attend(q, k, v, packing, options).flatten(1)
