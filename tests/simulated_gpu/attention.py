"""Attention in plain PyTorch, for the kernels that exist only on CUDA. torch still picks SDPA's back end itself."""

from itertools import pairwise
from types import SimpleNamespace

import torch


class Attention:
    """Both passes in fp32, on tensors of [..., heads, tokens, head size]. `before` and `after` bound the window."""

    def __init__(self, q, k, v, *, bias=None, before=None, after=None, scale=None, dropout=0.0, generator=None):
        self.q, self.k, self.v = q.float(), k.float(), v.float()
        self.scale = scale or q.shape[-1] ** -0.5
        scores = self.q @ self.k.mT * self.scale + (0 if bias is None else bias)
        ahead = torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None]
        if before is not None:
            scores.masked_fill_(-ahead > before, -torch.inf)
        if after is not None:
            scores.masked_fill_(ahead > after, -torch.inf)
        self.weights = scores.softmax(-1)
        self.kept = (torch.rand(scores.shape, generator=generator) >= dropout) / (1 - dropout) if dropout else 1

    def forward(self):
        return (self.weights * self.kept) @ self.v

    def backward(self, grad):
        weights_grad = grad.float() @ self.v.mT * self.kept
        scores_grad = self.weights * (weights_grad - (weights_grad * self.weights).sum(-1, keepdim=True)) * self.scale
        return scores_grad @ self.k, scores_grad.mT @ self.q, (self.weights * self.kept).mT @ grad.float()


def _forward(op, *args, **kwargs):
    call, results = _bind(op, args, kwargs), _empty_results(op, args, kwargs)
    seed = int(torch.randint(1 << 20, ()))
    results[1].fill_(seed)  # only the backward pass reads the log-sum-exp, so it can carry dropout's seed
    for select, attention in _documents(call, seed):
        select(results[0]).copy_(attention.forward())
    return results


def _backward(op, grad, *args, **kwargs):
    call, results = _bind(op, (grad, *args), kwargs), _empty_results(op, (grad, *args), kwargs)
    for select, attention in _documents(call, int(call.logsumexp.max())):
        for result, found in zip(results[:3], attention.backward(select(grad)), strict=True):
            select(result).copy_(found)
    return results


def _documents(call, seed):
    """Yield a function that selects a part of a tensor, and that part's attention. SDPA's batch is one part."""
    q, k, v = call.query, call.key, call.value
    selections = [lambda x: x]
    if q.ndim == 3:
        bounds = call.cum_seq_q
        assert q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2, "FlashAttention only supports fp16 and bf16"
        assert q.stride(2) == k.stride(2) == v.stride(2) == 1 and q.shape[2] % 8 == 0
        assert bounds.dtype == torch.int32 and bounds.is_contiguous() and call.max_q >= bounds.diff().max()
        selections = [lambda x, rows=rows: x[slice(*rows)].transpose(0, 1) for rows in pairwise(bounds.tolist())]
    before, after = (None if side == -1 else side for side in (call.window_size_left, call.window_size_right))
    options = {"bias": call.attn_bias, "before": before, "after": 0 if call.is_causal else after, "scale": call.scale}
    generator = torch.Generator().manual_seed(seed)
    for select in selections:
        yield select, Attention(select(q), select(k), select(v), **options, dropout=call.dropout_p, generator=generator)


def _bind(op, args, kwargs):
    """Return the call's arguments by name."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    absent = dict.fromkeys(["attn_bias", "window_size_left", "window_size_right"])
    return SimpleNamespace(**absent | defaults | dict(zip(defaults, args, strict=False)) | kwargs)


def _empty_results(op, args, kwargs):
    """Return results with the shapes and strides that torch declares for CUDA."""

    def empty(x, device):
        if not torch.is_tensor(x):
            return x
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    return tuple(empty(result, "cpu") for result in op(*(empty(x, "meta") for x in args), **kwargs))


SDPA_BACKENDS = [f"_scaled_dot_product_{backend}_attention" for backend in ("efficient", "flash", "cudnn")]
KERNELS = {
    **dict.fromkeys(["_flash_attention_forward", *SDPA_BACKENDS], _forward),
    **dict.fromkeys(["_flash_attention_backward", *(f"{name}_backward" for name in SDPA_BACKENDS)], _backward),
}
