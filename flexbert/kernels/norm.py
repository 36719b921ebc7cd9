"""Dropout and a residual add, then LayerNorm or RMSNorm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from flexbert.config.model import FlexBertConfig


def stream_dtype(config: FlexBertConfig, products: torch.dtype, weights: torch.dtype) -> torch.dtype:
    """The residual stream has the weights' type, unless the config asks for bf16 and the products are in bf16."""
    return products if config.residual_dtype == "bf16" and products == torch.bfloat16 else weights


def add_norm(
    stream: Tensor,
    update: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    dtype: torch.dtype,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`stream + dropout(update)` in the stream's type, and its norm in `dtype`."""
    if update is not None:
        stream = stream + (F.dropout(update, dropout) if dropout else update).to(stream.dtype)
    x = stream if weight is None else stream.to(weight.dtype)
    normed = F.rms_norm(x, x.shape[-1:], weight, eps) if rms else F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return stream, normed.to(dtype)
