"""The MLP with a gated linear unit."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from flexbert.kernels.linear import Projection

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": F.gelu, "silu": F.silu}


def glu(x: Tensor, Wi: Projection, Wo: Projection, activation: str) -> Tensor:
    """`Wo` of the activation of the first half of `Wi(x)`, times its second half."""
    value, gate = Wi(x).chunk(2, dim=-1)
    return Wo(ACTIVATIONS[activation](value) * gate)
