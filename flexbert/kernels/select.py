"""Choosing each operation's implementation for a device, and checking it there before it is trusted."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from flexbert.config.model import FlexBertConfig
from flexbert.errors import FlexBertError, UserError
from flexbert.kernels.attention import SelfAttention
from flexbert.kernels.candidates import REFERENCES, Candidate, candidates, operations_of
from flexbert.kernels.cross_entropy import CrossEntropyChunk
from flexbert.kernels.rope import Rope
from flexbert.kernels.trials import TOLERANCES, Trial, distance, dropout_error, make_trial, wait_for

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Kernels:
    """The implementations that a model runs on one device, in one precision."""

    dtype: torch.dtype  # of the matrix products
    rope: Rope
    attention: SelfAttention
    local_attention: SelfAttention
    add_norm: Callable[..., tuple[Tensor, Tensor]]
    glu: Callable[..., Tensor]
    cross_entropy_chunk: CrossEntropyChunk
    names: dict[str, str]  # of the operations that the model uses
    failures: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return ", ".join(f"{operation}: {name}" for operation, name in self.names.items())


def choose_kernels(config: FlexBertConfig, device: torch.device, dtype: torch.dtype) -> Kernels:
    """The first candidate of each operation that passes its check. Training holds a race instead."""
    selection = Selection(config, device, dtype)
    for operation in operations_of(config):
        check = Check(selection, operation)
        for name, candidate in candidates(operation, config, device, dtype).items():
            if not candidate.deterministic:
                continue
            if failure := check.failure(name, candidate):
                selection.report(operation, name, failure)
            else:
                selection.take(operation, name, candidate)
                break
    return selection.finish()


@dataclass
class Selection:
    """A choice in the making. An operation for which nothing is taken keeps its reference."""

    config: FlexBertConfig
    device: torch.device
    dtype: torch.dtype
    chosen: dict[str, Any] = field(default_factory=REFERENCES.copy)
    names: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def take(self, operation: str, name: str, candidate: Candidate) -> None:
        self.chosen[operation], self.names[operation] = candidate.run, name

    def report(self, operation: str, name: str, failure: str) -> None:
        self.failures.append(f"{operation} by {name} failed its check ({failure})")
        log.warning(f"{self.failures[-1]}. Another implementation takes its place.")

    def trial(self, operation: str, lengths: list[int]) -> Trial:
        return make_trial(operation, self.config, lengths, self.device, self.dtype, self.chosen["rope"])

    def finish(self) -> Kernels:
        config, on_card = self.config, self.device.type == "cuda"
        names = {
            operation: self.names.get(operation, "sdpa" if "attention" in operation else "reference")
            for operation in operations_of(config)
        }
        if "sdpa" in names.values():
            if config.attention_backend not in ("auto", "sdpa") or (config.cuda_graphs and on_card):
                raise UserError(
                    f"The attention back end that the config asks for cannot run: {'; '.join(self.failures)}. "
                    "Set attention_backend: auto and cuda_graphs: false."
                )
            if on_card:
                log.warning(
                    "Attention runs by SDPA, a document at a time: many times slower, and not bit-reproducible. The "
                    "other back ends need an Ampere or later card. With attention dropout they also need amp_bf16 or "
                    "amp_fp16, and with ALiBi besides, flash-attn."
                )
        kernels = Kernels(self.dtype, **self.chosen, names=names, failures=self.failures)
        log.info(f"Kernels on {self.device} in {str(self.dtype).removeprefix('torch.')}: {kernels}")
        return kernels


@dataclass
class Check:
    """Compares candidates with their reference in float64, on a few short documents."""

    selection: Selection
    operation: str

    def failure(self, name: str, candidate: Candidate) -> str | None:
        config, device, dtype = self.selection.config, self.selection.device, self.selection.dtype
        if device.type == "meta":
            return None

        def compare() -> None:
            trial, right = self._trial_and_answer
            error = distance(trial.run(candidate.run), right)
            if self.operation == "add_norm" and config.attn_out_dropout_prob:
                error = max(error, dropout_error(candidate.run, config, device, dtype))
            if error > TOLERANCES[dtype]:
                raise ArithmeticError(f"it is {error:.2g} away from its reference")

        return attempt(compare, f"{self.operation} by {name}", device)[1]

    @cached_property
    def _trial_and_answer(self) -> tuple[Trial, list[Tensor]]:
        # For attention, a document longer than the window and than a tile. None is of a round length.
        longest = max(self.selection.config.sliding_window, 64) + 67 if "attention" in self.operation else 11
        trial = self.selection.trial(self.operation, [longest, 1, 5])
        return trial, trial.run(REFERENCES[self.operation], torch.float64)


def attempt(work: Callable[[], T], what: str, device: torch.device, retry: bool = True) -> tuple[T | None, str | None]:
    """The result of a trial, or why it failed. It runs apart from whatever mode the caller is in."""
    result, failure = None, None
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            result = work()
    except OSError as error:  # the compile cache's fault, which must not cost this run a kernel
        if retry:
            return attempt(work, what, device, retry=False)
        raise FlexBertError(
            f"Cannot build {what}: {error}. Check the C compiler, and set TRITON_CACHE_DIR to a local folder."
        ) from error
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
