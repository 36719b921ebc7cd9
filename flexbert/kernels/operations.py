"""One record for each operation: its reference, how to try it, and its candidates for a model and a GPU."""

import logging
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flexbert.config.model import FlexBertConfig, LayerSpec
from flexbert.errors import UserError
from flexbert.kernels import reference
from flexbert.kernels.attention import AfterRope, AttentionOptions, alibi_slopes, load_flash
from flexbert.kernels.cross_entropy import cross_entropy_chunk, linear_cross_entropy
from flexbert.kernels.layers import Linear, Projection
from flexbert.kernels.packing import Packing
from flexbert.kernels.reference import Rope
from flexbert.kernels.sdpa import sdpa
from flexbert.kernels.trials import Trial, dropout_error

log = logging.getLogger(__name__)

_HALF = (torch.bfloat16, torch.float16)


class Candidate(NamedTuple):
    """One implementation of an operation."""

    run: Callable[..., Any]
    deterministic: bool = True


@dataclass(frozen=True)
class Operation:
    """A heavy part of the model that has several implementations."""

    name: str  # also its attribute in `Kernels`, and its key in a checkpoint
    reference: Callable[..., Any]
    triton_candidates: str  # `module.function` in kernels/triton
    build_trial: Callable[["_TrialBuilder"], Trial]
    autotune_seconds: float  # after compiling our candidates for this long, autotuning skips the rest of them
    is_used_by: Callable[[FlexBertConfig, LayerSpec], bool] = lambda config, layer: True
    further_error: Callable[..., float] = lambda *unused: 0.0  # what a comparison with the reference cannot show
    is_attention: bool = False

    def layers(self, config: FlexBertConfig) -> list[LayerSpec]:
        """Return the model's layers that use this operation."""
        return [layer for layer in config.layers if self.is_used_by(config, layer)]

    def trial(
        self,
        config: FlexBertConfig,
        lengths: list[int],
        device: torch.device,
        dtype: torch.dtype,
        rope: Rope | None = None,
    ) -> Trial:
        """Return random test inputs with this model's shapes, in documents of `lengths`, to check or time a kernel.

        Attention uses the implementation `rope`, if given.
        """
        kinds_of_layer = list(dict.fromkeys(self.layers(config)))
        return self.build_trial(_TrialBuilder(config, kinds_of_layer, lengths, device, dtype, rope or reference.rope))

    def candidates(
        self, config: FlexBertConfig, device: torch.device, dtype: torch.dtype, wide: bool = False
    ) -> dict[str, Candidate]:
        """Return the fast implementations by name, the safest first. With `wide`, there are more tile sizes."""
        generation = gpu_generation(device)
        interpreted = not generation and os.environ.get("TRITON_INTERPRET") == "1"
        if config.kernels == "triton" and not (generation or interpreted):
            raise UserError("kernels: triton needs a CUDA GPU, or TRITON_INTERPRET=1. Set it to auto.")
        wants_triton = config.kernels == "triton" or (config.kernels == "auto" and generation > 0)

        def ours(required: bool) -> dict[str, Candidate]:
            """Return our Triton candidates. If Triton cannot build here, return none, or raise if `required`."""
            if device.type == "cuda" and not triton_works(required or config.kernels == "triton"):
                return {}
            module, function = self.triton_candidates.split(".")
            offer = getattr(import_module(f"flexbert.kernels.triton.{module}"), function)
            return {name: Candidate(run) for name, run in offer(config, generation, dtype, wide).items()}

        if not self.is_attention:
            return ours(required=False) if wants_triton and dtype in (*_HALF, torch.float32) else {}

        forced = "triton" if config.cuda_graphs and device.type == "cuda" else config.attention_backend
        found: dict[str, Candidate] = {}
        for name, backend in BACKENDS.items():
            wanted = wants_triton if name == "triton" else config.use_fa2
            if not (name == forced or (forced == "auto" and wanted)):
                continue
            objection = backend.objection(config, 9 if interpreted and name == "triton" else generation, dtype)
            if not objection:
                found |= ours(required=name == forced) if name == "triton" else _flash_candidates(name)
            if name == forced and not found:
                key = "attention_backend is" if name == config.attention_backend else "cuda_graphs needs attention by"
                raise UserError(
                    f"{key} {name}, but {objection or 'it is not installed'}. Remove that key, to choose by auto."
                )
        return found


class _TrialBuilder:
    """Makes each operation's trial, from random inputs that leave the run's own random state alone."""

    def __init__(
        self,
        config: FlexBertConfig,
        layers: list[LayerSpec],
        lengths: list[int],
        device: torch.device,
        dtype: torch.dtype,
        rope: Rope,
    ) -> None:
        self.config, self.layers, self.device, self.dtype, self.chosen_rope = config, layers, device, dtype, rope
        self.tokens, self.width = sum(lengths), config.hidden_size
        self.packing = Packing.of_lengths(lengths).to(device).with_spans()
        self.generator = torch.Generator(device).manual_seed(0)

    def rope(self) -> Trial:
        """Return test inputs and a call for the QKV projection with RoPE."""
        return Trial(self._qkv_inputs(), lambda rope, *inputs: rope(self._qkv(self.layers[-1], *inputs)))

    def attention(self) -> Trial:
        """Return test inputs and a call that runs attention once for each kind of layer."""
        slopes = alibi_slopes(self.config.num_attention_heads).to(self.device)

        def attend(attention: Any, layer: LayerSpec, x: Tensor, *weights: Any) -> Tensor:
            alibi = slopes if layer.attention == "alibi" else None
            options = AttentionOptions(layer.window, layer.causal, alibi, qk_norm_eps=self.config.qk_norm_eps)
            rope = reference.rope if x.dtype == torch.float64 else self.chosen_rope
            return attention(self._qkv(layer, x, *weights), rope, self.packing, options)

        return Trial(self._qkv_inputs(), lambda run, *inputs: [attend(run, layer, *inputs) for layer in self.layers])

    def add_norm(self) -> Trial:
        """Return test inputs and a call for the residual add and norm."""
        rms = self.config.normalization == "rmsnorm"
        stream_dtype = reference.stream_dtype(self.config, self.dtype, torch.float32)
        stream = self._random(self.tokens, self.width, dtype=stream_dtype)
        bias = self._random(self.width, dtype=torch.float32) if self.config.norm_kwargs.bias and not rms else None
        return Trial(
            [stream, self._random(self.tokens, self.width), self._random(self.width, dtype=torch.float32), bias],
            lambda add_norm, *inputs: add_norm(*inputs, 1e-5, rms, inputs[1].dtype),
        )

    def glu(self) -> Trial:
        """Return test inputs and a call for the gated MLP."""
        config, layer, inner = self.config, self.layers[-1], self.config.intermediate_size

        def mlp(glu: Any, x: Tensor, *weights: Any) -> list[Tensor]:
            return [glu(x, _projection(layer, *weights[:2]), _projection(layer, *weights[2:]), config.mlp_activation)]

        weights = self._random_weight_and_bias(self.width, 2 * inner, config.mlp_in_bias)
        weights += self._random_weight_and_bias(inner, self.width, config.mlp_out_bias)
        return Trial([self._random(self.tokens, self.width), *weights], mlp)

    def cross_entropy(self) -> Trial:
        """Return test inputs and a call for the decoder and loss, with 30% of the tokens as targets."""
        targets, vocabulary = max(1, int(0.3 * self.tokens)), self.config.vocab_size
        labels = torch.randint(vocabulary, (targets,), generator=self.generator, device=self.device, dtype=torch.int32)
        smoothing = self.config.loss_kwargs.label_smoothing

        def loss(kernel: Any, hidden: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
            return linear_cross_entropy(
                hidden, weight, None, labels, smoothing=smoothing, z_weight=1e-4, kernel=kernel
            )[:2]

        hidden = self._random(targets, self.width)
        return Trial([hidden, self._random(vocabulary, self.width, dtype=torch.float32, scale=self.width**-0.5)], loss)

    def _random(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
        """Return seeded normal values with standard deviation `scale`, by default in the matmuls' dtype."""
        return (scale * torch.randn(shape, generator=self.generator, device=self.device)).to(dtype or self.dtype)

    def _random_weight_and_bias(self, inputs: int, outputs: int, bias: bool) -> list[Tensor | None]:
        return [self._random(outputs, inputs, scale=inputs**-0.5), self._random(outputs, scale=0.3) if bias else None]

    def _qkv_inputs(self) -> list[Tensor | None]:
        """Return random hidden states, and the weight and bias of the QKV projection."""
        x = self._random(self.tokens, self.width)
        return [x, *self._random_weight_and_bias(self.width, 3 * self.width, self.config.attn_qkv_bias)]

    def _qkv(self, layer: LayerSpec, x: Tensor, *weights: Any) -> reference.QKV:
        """Bundle hidden states, the projection's weight and bias, and the layer's RoPE table as a `QKV`."""
        table = None
        if layer.rope_dim:
            table = reference.rope_table(layer.rope_dim, layer.rope_base, self.packing.max_seqlen, self.device)
        heads, interleaved = self.config.num_attention_heads, self.config.rotary_emb_interleaved
        return reference.QKV(x, _projection(layer, *weights), heads, table, self.packing.position_ids, interleaved)


def linear_with(weight: Any, bias: Any) -> Linear:
    """Return a linear layer that has these parameters."""
    linear = Linear(1, 1, False, "in").eval()
    linear.weight, linear.bias = weight, bias
    return linear


def _projection(layer: LayerSpec, weight: Any, bias: Any) -> Projection:
    """Return a linear layer with these parameters. For a parallel block, return its `forward`, which is never fused."""
    linear = linear_with(weight, bias)
    return linear.forward if "parallel" in layer.block else linear  # a parallel block's matmul is never fused


# RoPE comes first, since attention is tried with the RoPE that was chosen.
_OPERATIONS = [
    Operation(
        "rope",
        reference.rope,
        "rope.candidates",
        _TrialBuilder.rope,
        autotune_seconds=10,
        is_used_by=lambda config, layer: layer.rope_dim > 0,
    ),
    Operation(
        "attention",
        AfterRope(sdpa),
        "attention.global_candidates",
        _TrialBuilder.attention,
        autotune_seconds=20,
        is_used_by=lambda config, layer: layer.window is None,
        is_attention=True,
    ),
    Operation(
        "local_attention",
        AfterRope(sdpa),
        "attention.local_candidates",
        _TrialBuilder.attention,
        autotune_seconds=20,
        is_used_by=lambda config, layer: layer.window is not None,
        is_attention=True,
    ),
    Operation(
        "add_norm",
        reference.add_norm,
        "norm.candidates",
        _TrialBuilder.add_norm,
        autotune_seconds=10,
        further_error=dropout_error,
    ),
    Operation(
        "glu",
        reference.glu,
        "glu.candidates",
        _TrialBuilder.glu,
        autotune_seconds=15,
        is_used_by=lambda config, layer: "glu" in layer.mlp and config.mlp_activation in reference.GLU_ACTIVATIONS,
    ),
    Operation(
        "cross_entropy_chunk",
        cross_entropy_chunk,
        "cross_entropy.candidates",
        _TrialBuilder.cross_entropy,
        autotune_seconds=10,
    ),
]
OPERATIONS = {operation.name: operation for operation in _OPERATIONS}


def operations_of(config: FlexBertConfig) -> list[Operation]:
    """Return the operations that this model uses."""
    return [operation for operation in OPERATIONS.values() if operation.layers(config)]


class Backend(NamedTuple):
    """What an attention back end supports."""

    generations: range  # see `gpu_generation`
    head_sizes: range | tuple[int, ...]
    dropout: bool = False
    alibi: bool = False
    dtypes: tuple[torch.dtype, ...] = _HALF

    def objection(self, config: FlexBertConfig, generation: int, dtype: torch.dtype) -> str | None:
        """Return why this back end cannot run the model, or None if it can."""
        objections = {
            "it needs a CUDA GPU": generation == 0,
            f"it does not run on compute capability {generation}.x": generation not in self.generations,
            "it needs precision amp_bf16 or amp_fp16": dtype not in self.dtypes,
            f"it has no head size {config.head_size}": config.head_size not in self.head_sizes,
            "it has no attention dropout": config.attention_probs_dropout_prob and not self.dropout,
            "it has no ALiBi": any(layer.attention == "alibi" for layer in config.layers) and not self.alibi,
        }
        return next((objection for objection, holds in objections.items() if holds), None)


# In order of preference, for a model that is not autotuned.
BACKENDS = {
    "flash3": Backend(range(9, 10), range(8, 129, 8)),
    "flash4": Backend(range(9, 12), range(8, 129, 8)),
    "flash2": Backend(range(8, 13), range(8, 257, 8), dropout=True, alibi=True),
    "triton": Backend(range(8, 13), (16, 32, 64, 128), alibi=True, dtypes=(*_HALF, torch.float32)),
    "torch": Backend(range(8, 13), range(8, 193, 8), dropout=True),
}


def gpu_generation(device: torch.device) -> int:
    """Return the major compute capability: 7 for a T4, 8 for Ampere and Ada, 9 for Hopper, and 0 for no GPU.

    The meta device stands in for an H100.
    """
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0]
    return 9 if device.type == "meta" else 0


def triton_works(required: bool = False) -> bool:
    """Return whether Triton can build kernels here. If not, warn once, or raise if the config `required` them."""
    problem = _triton_problem()
    if problem and required:
        raise UserError(f"{problem} Or set kernels and attention_backend to auto, and cuda_graphs to false.")
    if problem:
        _warn_once(f"{problem} Until then, slower PyTorch kernels run in place of ours.")
    return not problem


@cache
def _triton_problem() -> str | None:
    """Return why Triton cannot build kernels here, or None. It tries by building Triton's C driver extension."""
    try:
        import_module("triton.runtime").driver.active.get_current_target()
    except ImportError as error:
        return f"Triton does not import ({error}). Install the version that your torch asks for."
    except (RuntimeError, AssertionError, OSError, subprocess.CalledProcessError) as error:
        if isinstance(error, OSError) and error.filename != os.environ.get("CC", ""):
            return None  # a fault of the cache folder, which `attempt` handles
        cause = "the compiler failed" if isinstance(error, subprocess.CalledProcessError) else str(error).split(". ")[0]
        return (
            f"Triton cannot build kernels here ({cause}). It needs a C compiler and Python's headers: "
            "install them, as by `apt install gcc python3-dev`, or set CC to your compiler."
        )
    return None


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _flash_candidates(name: str) -> dict[str, Candidate]:
    """Return the deterministic and the atomic variant of the FlashAttention `name`, or none if it is missing."""
    try:
        loaded = {(name, True): load_flash(name, True), (f"{name} with atomics", False): load_flash(name, False)}
    except Exception as error:  # a package that was built for another torch can fail in any way
        return {name: _failed_import(error)}
    return {title: Candidate(AfterRope(attend), exact) for (title, exact), attend in loaded.items() if attend}


def _failed_import(error: Exception) -> Candidate:
    """Return a candidate that fails its check with `error`, and so is reported like any other."""

    def run(*unused: Any) -> None:
        raise ImportError(f"it did not import: {error}") from error

    return Candidate(run)
