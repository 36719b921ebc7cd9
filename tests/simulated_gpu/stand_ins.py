"""A few lines of torch for each of flexbert's Triton kernels, under its name and with its arguments.

They make whole runs quick. The start-up check compares them with the references, as it would the real kernels.
"""

import ctypes

import torch
import torch.nn.functional as F

from tests.simulated_gpu import runtime
from tests.simulated_gpu.attention import Attention


def _linear(x, weight, bias):
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float())


def _rotate(x, table, positions, size, sign, interleaved=False):
    x, pairs = x.float().unflatten(1, (-1, size)).clone(), table.shape[2]
    cos, sin = table[positions.long(), 0, None], sign * table[positions.long(), 1, None]
    one = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    two = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    x[..., one], x[..., two] = x[..., one] * cos - x[..., two] * sin, x[..., two] * cos + x[..., one] * sin
    return x.flatten(1)


def rope_pass(q, k, v, q_out, k_out, v_out, table, positions, *sizes):
    size, _, interleaved, sign = sizes[4:8]
    q_out.copy_(_rotate(q, table, positions, size, sign, interleaved))
    if k is not None:
        k_out.copy_(_rotate(k, table, positions, size, sign, interleaved))
        v_out.copy_(v)


def rope_matmul(x, weight, packed, bias, table, positions, tokens, width, size, *tile):
    qk, v = _linear(x, weight, bias).split(2 * width, 1)
    packed.copy_(torch.cat([_rotate(qk, table, positions, size, 1), v], 1))


def _attention_pieces(qkv, spans, slopes, before, after, heads):
    """Yield rows and their attention: whole documents, about 256 tokens at a time."""
    start = 0
    while start < len(spans):
        end = int(spans[min(start + 256, len(spans)) - 1, 1])
        rows, places = slice(start, end), torch.arange(start, end)
        bias = torch.where((places >= spans[rows, :1]) & (places < spans[rows, 1:]), 0, -torch.inf)
        if slopes is not None:
            bias = bias - slopes[:, None, None] * (places - places[:, None]).abs()
        q, k, v = qkv[rows].unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
        yield rows, Attention(q, k, v, bias=bias, before=before, after=after)
        start = end


def attention_forward(qkv, qkv_tiled, spans, slopes, out, log_sums, tokens, before, after, heads, *tile):
    for rows, attention in _attention_pieces(qkv, spans, slopes, before, after, heads):
        out[rows] = attention.forward().transpose(0, 1).flatten(1)


def qk_norm_pass(qkv, scales, tokens, eps, heads, size, rows):
    qk = qkv.unflatten(1, (-1, size))[:, : 2 * heads]
    scales.copy_((qk.float().square().mean(2) + eps).rsqrt())
    qk.copy_(qk * scales[..., None])


def attention_dq(qkv, qkv_tiled, out, grad, spans, slopes, log_sums, deltas, qk_scales, table, positions, *rest):
    qkv_grad, _, before, after, heads, size = rest[:6]
    for rows, attention in _attention_pieces(qkv, spans, slopes, before, after, heads):
        dq, dk, dv = attention.backward(grad[rows].unflatten(1, (heads, size)).transpose(0, 1))
        if qk_scales is not None:
            pairs = zip((dq, dk), (attention.q, attention.k), qk_scales[rows].T[..., None].chunk(2), strict=True)
            dq, dk = (scale * (g - y * (g * y).mean(2, keepdim=True)) for g, y, scale in pairs)
        dq, dk, dv = (x.transpose(0, 1).flatten(1) for x in (dq, dk, dv))
        if table is not None:
            dq, dk = (_rotate(x, table, positions[rows], size, -1) for x in (dq, dk))
        qkv_grad[rows] = torch.cat([dq, dk, dv], 1)


def attention_dkdv(*unused):
    """`attention_dq` has written all three gradients."""


def _dropout(x, seed, p):
    if seed is None:
        return x
    return x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(int(seed))) >= p) / (1 - p)


def _standardize(x, eps, rms):
    x = x.float() if rms else x.float() - x.float().mean(1, keepdim=True)
    scale = (x.square().mean(1, keepdim=True) + eps).rsqrt()
    return x * scale, scale


def add_norm_forward(stream, update, weight, bias, normed, total, seed, tokens, eps, p, rms, *layout):
    x = stream if update is None else total.copy_(stream.float() + _dropout(update.float(), seed, p))
    normed.copy_(_standardize(x, eps, rms)[0] * (1 if weight is None else weight) + (0 if bias is None else bias))


def add_norm_backward(total, weight, seed, total_grad, grad, sums, stream_grad, update_grad, *options):
    eps, p, rms, has_bias = options[1:5]
    (y, scale), grad = _standardize(total, eps, rms), grad.float()
    sums.zero_()[0] = torch.stack([(grad * y).sum(0), grad.sum(0)][: 1 + has_bias])
    grad = grad * (1 if weight is None else weight)
    x_grad = scale * (grad - y * (grad * y).mean(1, keepdim=True) - (0 if rms else grad.mean(1, keepdim=True)))
    x_grad += 0 if total_grad is None else total_grad
    stream_grad.copy_(x_grad)
    if update_grad is not None:
        update_grad.copy_(_dropout(x_grad, seed, p))


def _gate(value, gate, gelu):
    return (F.gelu if gelu else F.silu)(value.float()) * gate.float()


def _gate_backward(value, gate, grad, gelu):
    activation_backward = torch.ops.aten.gelu_backward if gelu else torch.ops.aten.silu_backward
    return activation_backward(grad.float() * gate.float(), value.float()), _gate(value, grad, gelu)


def glu_pass(projected, result, grad, tokens, stride, inner, gelu, *tile):
    value, gate = projected.chunk(2, 1)
    result.copy_(_gate(value, gate, gelu) if grad is None else torch.cat(_gate_backward(value, gate, grad, gelu), 1))


def glu_matmul(x, weight, values, gates, gated, bias, tokens, width, inner, gelu, *tile):
    value, gate = _linear(x, weight, bias).chunk(2, 1)
    values.copy_(value)
    gates.copy_(gate)
    gated.copy_(_gate(value, gate, gelu))


def glu_matmul_backward(grad, weight, values, gates, values_grad, gates_grad, tokens, width, inner, gelu, *tile):
    found = _gate_backward(values, gates, grad.float() @ weight.float(), gelu)
    values_grad.copy_(found[0])
    gates_grad.copy_(found[1])


def cross_entropy_rows(logits, labels, results, rows, scale, smoothing, z_weight, vocabulary, smooth, grad, block):
    known, x = labels < vocabulary, logits.float() * scale
    target = F.one_hot(labels.long().where(known, 0), vocabulary) * (1 - smoothing) + smoothing / vocabulary
    log_total = x.logsumexp(1)
    z_loss = z_weight * log_total**2
    loss = (log_total - (target * x).sum(1) + z_loss).where(known, torch.nan)
    results.copy_(torch.stack([loss, z_loss, x.argmax(1) == labels]))
    if grad:
        logits.copy_(scale * (x.softmax(1) * (1 + 2 * z_weight * log_total[:, None]) - target))


def _tensor_at(address, size):
    if not size:
        return torch.empty(0)
    assert runtime().simulated_is_device_memory(ctypes.c_void_p(address))
    return torch.frombuffer((ctypes.c_float * size).from_address(address), dtype=torch.float32)


def table_rows(table):
    return [[_tensor_at(address, size) for address in addresses] for *addresses, size in table.tolist()]


def _moments(table, owners, firsts, weights, sums, floor, block):
    sums.zero_()
    for first, (_, gradient, mean, square) in zip(firsts[:-1], table_rows(table), strict=True):
        gradient = gradient.where(weights[1] > 0, 0)
        mean.lerp_(gradient, weights[0])
        square.lerp_(gradient.square(), weights[1])
        sums[first] = (gradient.square() / square.clamp(min=floor)).sum()


def _update(table, owners, firsts, rates, decay, eps, block):
    for rate, (parameter, _, mean, square) in zip(rates, table_rows(table), strict=True):
        parameter.mul_(1 - rate * decay).sub_(rate * mean / (square.sqrt() + eps))
