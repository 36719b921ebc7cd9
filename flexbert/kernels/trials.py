"""A trial run of each operation, forward and backward: to compare a fast form with its reference, or to time it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flexbert.config.model import FlexBertConfig, LayerSpec
from flexbert.kernels.alibi import alibi_slopes
from flexbert.kernels.attention import AttentionOptions
from flexbert.kernels.candidates import REFERENCES, layers_of
from flexbert.kernels.cross_entropy import linear_cross_entropy
from flexbert.kernels.linear import Linear, Projection
from flexbert.kernels.norm import stream_dtype
from flexbert.kernels.packing import Packing
from flexbert.kernels.rope import QKV, Rope, rope_table

# Relative to the norm of the right answer: a few times each type's rounding error.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 2e-3}  # fp32 products may be TF32


@dataclass
class Trial:
    """Fixed inputs, and how to call an implementation on them."""

    inputs: Sequence[Tensor | None]
    call: Callable[..., Sequence[Tensor]]  # (implementation, *inputs) -> outputs
    _grads: list[Tensor] = field(default_factory=list)

    def run(self, implementation: Callable[..., Any], dtype: torch.dtype | None = None) -> list[Tensor]:
        """The outputs, then the inputs' gradients."""
        inputs = [None if x is None else nn.Parameter(x.to(dtype)) for x in self.inputs]
        outputs = self.call(implementation, *inputs)
        learning = [output for output in outputs if output.requires_grad]
        if not self._grads:  # drawn once, of numbers that every type holds exactly
            generator = torch.Generator(learning[0].device).manual_seed(1)
            draw = partial(torch.randint, -8, 8, generator=generator, device=generator.device, dtype=torch.int8)
            self._grads = [(draw(output.shape) + 0.5) / 4 for output in learning]
        self._grads = [grad.to(output.dtype) for grad, output in zip(self._grads, learning, strict=True)]
        grads = torch.autograd.grad(learning, [x for x in inputs if x is not None], self._grads)
        return [result.detach() for result in (*outputs, *grads)]

    def error(self, fast: Callable[..., Any], reference: Callable[..., Any]) -> float:
        """The distance from the reference in float64."""
        return distance(self.run(fast), self.run(reference, torch.float64))


def distance(found: Sequence[Tensor], right: Sequence[Tensor]) -> float:
    """The largest error of any of the tensors, relative to its norm."""
    errors = []
    for one, other in zip(found, right, strict=True):
        other = other.to(torch.promote_types(other.dtype, torch.float32))
        # Some gradients are zero, such as Q's in a document of one token. Their error is taken as it is.
        errors.append(((one - other).norm() / other.norm().where(other.norm() > 1e-9, 1.0)).float())
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def make_trial(
    operation: str,
    config: FlexBertConfig,
    lengths: list[int],
    device: torch.device,
    dtype: torch.dtype,
    rope: Rope = REFERENCES["rope"],
) -> Trial:
    """With the shapes and options that this model will use. Attention is tried together with `rope`."""
    generator = torch.Generator(device).manual_seed(0)  # the run's own random state is left alone
    tokens, width, inner, heads = sum(lengths), config.hidden_size, config.intermediate_size, config.num_attention_heads
    layers, packing = layers_of(operation, config), Packing.of_lengths(lengths).to(device).with_spans()

    def random(*shape: int, dtype: torch.dtype = dtype, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, generator=generator, device=device)).to(dtype)

    def parameters(inputs: int, outputs: int, bias: bool) -> list[Tensor | None]:
        return [random(outputs, inputs, scale=inputs**-0.5), random(outputs, scale=0.3) if bias else None]

    def qkv(layer: LayerSpec, x: Tensor, *weights: Any) -> QKV:
        table = rope_table(layer.rope_dim, layer.rope_base, max(lengths), device) if layer.rope_dim else None
        return QKV(x, projection(layer, *weights), heads, table, packing.position_ids, config.rotary_emb_interleaved)

    def projection(layer: LayerSpec, weight: Any, bias: Any) -> Projection:
        linear = linear_with(weight, bias)
        return linear.forward if "parallel" in layer.block else linear  # such a block does its own product

    if operation == "rope":
        return Trial(
            [random(tokens, width), *parameters(width, 3 * width, config.attn_qkv_bias)],
            lambda rope, *inputs: rope(qkv(layers[-1], *inputs)),
        )
    if "attention" in operation:
        slopes = alibi_slopes(heads).to(device)

        def attend(attention: Any, layer: LayerSpec, x: Tensor, *weights: Any) -> Tensor:
            options = AttentionOptions(layer.window, layer.causal, slopes if layer.attention == "alibi" else None)
            rotate = REFERENCES["rope"] if x.dtype == torch.float64 else rope
            return attention(qkv(layer, x, *weights), rotate, packing, options)

        return Trial(
            [random(tokens, width), *parameters(width, 3 * width, config.attn_qkv_bias)],
            lambda attention, *inputs: [attend(attention, layer, *inputs) for layer in layers],
        )
    if operation == "glu":

        def mlp(glu: Any, x: Tensor, *weights: Any) -> list[Tensor]:
            Wi, Wo = projection(layers[-1], *weights[:2]), projection(layers[-1], *weights[2:])
            return [glu(x, Wi, Wo, config.mlp_activation)]

        weights = parameters(width, 2 * inner, config.mlp_in_bias) + parameters(inner, width, config.mlp_out_bias)
        return Trial([random(tokens, width), *weights], mlp)
    if operation == "add_norm":
        rms, exact = config.normalization == "rmsnorm", torch.float32
        stream = random(tokens, width, dtype=stream_dtype(config, dtype, exact))
        bias = random(width, dtype=exact) if config.norm_kwargs.bias and not rms else None
        return Trial(
            [stream, random(tokens, width), random(width, dtype=exact), bias],
            lambda add_norm, *inputs: add_norm(*inputs, 1e-5, rms, inputs[1].dtype),
        )

    targets, loss = max(1, int(0.3 * tokens)), config.loss_kwargs
    labels = torch.randint(config.vocab_size, (targets,), generator=generator, device=device, dtype=torch.int32)
    return Trial(
        [random(targets, width), random(config.vocab_size, width, dtype=torch.float32, scale=width**-0.5)],
        lambda kernel, hidden, weight: linear_cross_entropy(
            hidden, weight, None, labels, smoothing=loss.label_smoothing, z_weight=1e-4, kernel=kernel
        )[:2],
    )


def linear_with(weight: Any, bias: Any) -> Linear:
    linear = Linear(1, 1, bias=False).eval()
    linear.weight, linear.bias = weight, bias
    return linear


def dropout_error(
    add_norm: Callable[..., Any], config: FlexBertConfig, device: torch.device, dtype: torch.dtype
) -> float:
    """Whether dropout drops its share, scales the rest, and uses the same mask in both passes.

    Its masks are its own, so no reference can show that.
    """
    p, shape = config.attn_out_dropout_prob, (64, config.hidden_size)
    stream = torch.zeros(shape, device=device, dtype=stream_dtype(config, dtype, torch.float32))
    update, weight = torch.ones_like(stream, dtype=dtype, requires_grad=True), torch.ones(shape[1], device=device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        factor, _ = add_norm(stream, update, weight, None, 1e-5, config.normalization == "rmsnorm", dtype, p)
    (grad,) = torch.autograd.grad(factor, update, torch.ones_like(factor))
    if abs((factor == 0).float().mean().item() - p) > 3 / factor.numel() ** 0.5:  # six standard deviations or more
        return torch.inf
    return distance([factor.detach(), grad], [(factor != 0) / max(1 - p, 1e-9)] * 2)


def seconds(work: Callable[[], object], device: torch.device, budget: float, warm: bool = False) -> float:
    """The best time of `work`, repeated for about `budget` seconds. Other load only ever adds to a time."""
    if not warm:
        work()
    # A GPU gets several calls between two clocks, as in training, where launches overlap with work.
    calls = 5 if device.type == "cuda" else 1
    times = list[float]()
    while not times or sum(times) * calls < budget:
        wait_for(device)
        started = time.perf_counter()
        for _ in range(calls):
            work()
        wait_for(device)
        times.append((time.perf_counter() - started) / calls)
    return min(times)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
