"""Trial runs of an operation, forward and backward: to compare an implementation with its reference, or to time it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from flexbert.config.model import FlexBertConfig
from flexbert.errors import FlexBertError
from flexbert.kernels.reference import stream_dtype

T = TypeVar("T")

# Relative to the norm of the right answer: a few times each type's rounding error.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 2e-3}  # fp32 matmuls may be TF32


@dataclass
class Trial:
    """Fixed inputs, and how to call an implementation on them."""

    inputs: Sequence[Tensor | None]
    call: Callable[..., Sequence[Tensor]]  # (implementation, *inputs) -> outputs
    _grads: list[Tensor] = field(default_factory=list)

    def run(self, implementation: Callable[..., Any], dtype: torch.dtype | None = None) -> list[Tensor]:
        """Return the outputs, then the inputs' gradients. With `dtype`, the inputs are cast to it first."""
        inputs = [None if x is None else nn.Parameter(x.to(dtype)) for x in self.inputs]
        outputs = self.call(implementation, *inputs)
        differentiable = [output for output in outputs if output.requires_grad]
        if not self._grads:  # drawn once, of numbers that every type holds exactly
            generator = torch.Generator(differentiable[0].device).manual_seed(1)
            draw = partial(torch.randint, -8, 8, generator=generator, device=generator.device, dtype=torch.int8)
            self._grads = [(draw(output.shape) + 0.5) / 4 for output in differentiable]
        self._grads = [grad.to(output.dtype) for grad, output in zip(self._grads, differentiable, strict=True)]
        grads = torch.autograd.grad(differentiable, [x for x in inputs if x is not None], self._grads)
        return [result.detach() for result in (*outputs, *grads)]

    def error(self, fast: Callable[..., Any], reference: Callable[..., Any]) -> float:
        """Return the largest relative error of `fast`'s outputs and gradients, against `reference` run in float64."""
        return distance(self.run(fast), self.run(reference, torch.float64))


def distance(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest relative L2 error among the pairs of tensors. A NaN counts as infinity."""
    errors = []
    for one, other in zip(found, expected, strict=True):
        other = other.to(torch.promote_types(other.dtype, torch.float32))
        # Some gradients are zero, such as Q's in a document of one token. Their error is absolute.
        errors.append(((one - other).norm() / other.norm().where(other.norm() > 1e-9, 1.0)).float())
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def dropout_error(
    add_norm: Callable[..., Any], config: FlexBertConfig, device: torch.device, dtype: torch.dtype
) -> float:
    """Return the relative error of `add_norm`'s dropout scaling in both passes, or infinity if its rate is wrong.

    It draws its own masks, so a comparison with the reference cannot show this.
    """
    p, shape = config.attn_out_dropout_prob, (64, config.hidden_size)
    if not p:
        return 0.0
    stream = torch.zeros(shape, device=device, dtype=stream_dtype(config, dtype, torch.float32))
    update, weight = torch.ones_like(stream, dtype=dtype, requires_grad=True), torch.ones(shape[1], device=device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        factor, _ = add_norm(stream, update, weight, None, 1e-5, config.normalization == "rmsnorm", dtype, p)
    (grad,) = torch.autograd.grad(factor, update, torch.ones_like(factor))
    if abs((factor == 0).float().mean().item() - p) > 3 / factor.numel() ** 0.5:  # six standard deviations or more
        return torch.inf
    return distance([factor.detach(), grad], [(factor != 0) / max(1 - p, 1e-9)] * 2)


def attempt(work: Callable[[], T], what: str, device: torch.device, retry: bool = True) -> tuple[T | None, str | None]:
    """Run `work` with gradients on and autocast off. Return its result and None, or None and why it failed.

    It raises if Triton's cache folder fails twice, or if the GPU is left unusable.
    """
    result, failure = None, None
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            result = work()
    except OSError as error:  # a fault of Triton's cache folder, for which no kernel should be given up
        if retry:
            return attempt(work, what, device, retry=False)
        raise FlexBertError(f"Cannot build {what}: {error}. Set TRITON_CACHE_DIR to a local folder.") from error
    except Exception as error:  # a compiler or a driver can fail in any way
        failure = f"{type(error).__name__}: {error}"
    try:
        wait_for(device)
    except RuntimeError as error:  # after a bad access, CUDA refuses all further work
        raise FlexBertError(
            f"{what} left {device} unusable ({error}). Please report it. To train meanwhile, set "
            "model.model_config.kernels: reference, and attention_backend: torch beside it."
        ) from error
    return result, failure


def seconds(work: Callable[[], object], device: torch.device, budget: float, warm: bool = False) -> float:
    """Return the best time of `work`, repeated for about `budget` seconds. Unless `warm`, it runs once untimed."""
    if not warm:
        work()
    # A GPU gets several calls between two readings of the clock, as in training, where launches overlap with work.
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
    """Block until the GPU has finished its queued work. On a CPU, do nothing."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
