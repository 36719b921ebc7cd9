"""The decoder and the loss as one operation, a chunk of targets at a time.

The logits never exist whole. Each chunk's are overwritten by their own gradient, which is at once
carried on to the hidden states and the decoder, so the backward pass only has to scale.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flexbert.kernels.cpu import matmul, row_argmax, weight_gradient

# On a GPU, each chunk costs a pass over the decoder's gradient, so chunks are large.
GPU_CHUNK_LOGITS = 1 << 28
CPU_CHUNK_LOGITS = 1 << 25

CrossEntropyChunk = Callable[[Tensor, Tensor, float, float, float, bool], Tensor]


class Totals(NamedTuple):
    """Sums over the targets."""

    loss: Tensor  # with the z-loss
    z_loss: Tensor
    correct: Tensor
    target_losses: Tensor  # not a sum: each target's cross-entropy, without the z-loss or a gradient


def cross_entropy_chunk(
    logits: Tensor, labels: Tensor, scale: float, smoothing: float, z_weight: float, grad: bool
) -> Tensor:
    """Return each row's loss (with z-loss), z-loss and whether its argmax is the label, as [3, rows].

    With `grad`, `logits` is overwritten by the summed loss's gradient. In fp32 it is overwritten even without.
    """
    x = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if scale != 1:
        x.mul_(scale)
    labels = labels.long()[:, None]
    expected = (1 - smoothing) * x.gather(1, labels)
    if smoothing:
        expected += smoothing * x.mean(1, keepdim=True)
    predicted = row_argmax(x)
    peak = x.gather(1, predicted)
    total = x.sub_(peak).exp_().sum(1, keepdim=True)
    log_total = peak + total.log()
    z_loss = z_weight * log_total.square()
    if grad:
        x.mul_(scale * (1 + 2 * z_weight * log_total) / total)
        if smoothing:
            x.sub_(scale * smoothing / x.shape[1])
        x.scatter_(1, labels, x.gather(1, labels) - scale * (1 - smoothing))
        logits.copy_(x)
    return torch.cat([log_total - expected + z_loss, z_loss, predicted == labels], dim=1).T


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    labels: Tensor,
    *,
    scale: float = 1.0,
    smoothing: float = 0.0,
    z_weight: float = 0.0,
    kernel: CrossEntropyChunk = cross_entropy_chunk,
) -> Totals:
    """Return the summed cross-entropy of `hidden @ weight.T + bias`, computing the logits a chunk at a time.

    With no weight, `hidden` holds the logits themselves, as `layers.matmul_operands` returns them for a hooked decoder.
    """
    options = (scale, smoothing, z_weight, torch.is_grad_enabled())
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        if weight is None:
            return Totals(*_CrossEntropy.apply(hidden, labels, kernel, options))
        return Totals(*_LinearCrossEntropy.apply(hidden, weight, bias, labels, kernel, options))


class _CrossEntropy(torch.autograd.Function):
    """The summed cross-entropy of ready logits. The forward pass computes their gradient too."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, kernel: CrossEntropyChunk, options: Any
    ) -> tuple[Tensor, ...]:
        """Return the fields of `Totals`, and save the gradient of the logits."""
        grad = logits.clone(memory_format=torch.contiguous_format)
        results = kernel(grad, labels, *options)
        loss, z_loss, correct = (row.sum() for row in results)
        target_losses = results[0] - results[1]
        ctx.save_for_backward(grad)
        ctx.mark_non_differentiable(z_loss, correct, target_losses)
        return loss, z_loss, correct, target_losses

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        """Scale the gradient that the forward pass has already computed."""
        return ctx.saved_tensors[0] * loss_grad.reshape(1), None, None, None


class _LinearCrossEntropy(torch.autograd.Function):
    """The decoder's matmul and the summed cross-entropy, in chunks. The forward pass computes all gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        kernel: CrossEntropyChunk,
        options: Any,
    ) -> tuple[Tensor, ...]:
        """Return the fields of `Totals`. If gradients are on, also compute and save those of the inputs."""
        grad = options[-1]
        exact = torch.promote_types(weight.dtype, torch.float32)
        decoder = weight.to(hidden.dtype)
        offset = None if bias is None else bias.to(hidden.dtype)
        totals, target_losses = hidden.new_zeros(3, dtype=exact), hidden.new_empty(len(hidden), dtype=exact)
        if grad:
            hidden_grad = torch.empty_like(hidden, memory_format=torch.contiguous_format)
            weight_grad = torch.zeros_like(weight, dtype=exact)
            bias_grad = totals.new_zeros(len(weight))

        rows = _chunk_rows(len(hidden), len(weight), hidden.device)
        for start in range(0, len(hidden), rows):
            chunk = hidden[start : start + rows]
            logits = matmul(chunk, decoder, offset)
            results = kernel(logits, labels[start : start + rows], *options)
            totals += results.sum(1)
            target_losses[start : start + rows] = results[0] - results[1]
            if grad:
                hidden_grad[start : start + rows] = matmul(logits, decoder.T)
                weight_grad += weight_gradient(logits, chunk)
                if bias is not None:
                    bias_grad += logits.sum(0, dtype=exact)
            del logits  # before the next chunk's are made

        if grad:
            ctx.save_for_backward(hidden_grad, weight_grad, None if bias is None else bias_grad)
        loss, z_loss, correct = (total.clone() for total in totals)
        ctx.mark_non_differentiable(z_loss, correct, target_losses)
        return loss, z_loss, correct, target_losses

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        """Scale the gradients that the forward pass has already computed."""
        # The scale goes in as a vector, or a bf16 gradient would round it to 8 bits first.
        grads = [None if grad is None else grad * loss_grad.reshape(1) for grad in ctx.saved_tensors]
        return *grads, None, None, None


def _chunk_rows(targets: int, vocabulary: int, device: torch.device) -> int:
    """Return the targets in a chunk, so that chunks are about equal and within the device's limit on logits."""
    most = max(1, (CPU_CHUNK_LOGITS if device.type == "cpu" else GPU_CHUNK_LOGITS) // vocabulary)
    chunks = max(1, -(-targets // most))
    return max(1, -(-targets // chunks))
