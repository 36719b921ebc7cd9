"""Choosing each operation's implementation for a device, and checking it there before it is used."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from flexbert.config.model import FlexBertConfig
from flexbert.errors import UserError
from flexbert.kernels.attention import SelfAttention
from flexbert.kernels.cross_entropy import CrossEntropyChunk
from flexbert.kernels.operations import OPERATIONS, Candidate, Operation, operations_of
from flexbert.kernels.reference import Rope
from flexbert.kernels.trials import TOLERANCES, Trial, attempt, distance

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kernels:
    """The implementations that a model runs on one device, in one precision."""

    dtype: torch.dtype  # of the matmuls
    rope: Rope
    attention: SelfAttention
    local_attention: SelfAttention
    add_norm: Callable[..., tuple[Tensor, Tensor]]
    glu: Callable[..., Tensor]
    cross_entropy_chunk: CrossEntropyChunk
    names: dict[str, str]  # of the chosen candidates, for the operations that the model uses
    failures: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return ", ".join(f"{operation}: {name}" for operation, name in self.names.items())


def choose_kernels(config: FlexBertConfig, device: torch.device, dtype: torch.dtype) -> Kernels:
    """Return each operation's first deterministic candidate that passes its check. Training autotunes instead."""
    selection = Selection(config, device, dtype)
    for operation in operations_of(config):
        for name, candidate in selection.candidates(operation).items():
            if not candidate.deterministic:
                continue
            failure = selection.check(operation, name, candidate)
            if not failure:
                selection.take(operation, name, candidate)
                break
            selection.report(operation, name, failure)
    return selection.finish()


def is_fault(failure: str | None) -> bool:
    """Return whether a failed check is worth a warning. A tile too large for this GPU's shared memory is not."""
    return failure is not None and "OutOfResources" not in failure


class Selection:
    """The kernels chosen so far. An operation for which none is taken keeps its reference."""

    def __init__(self, config: FlexBertConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        self.chosen: dict[str, Any] = {name: operation.reference for name, operation in OPERATIONS.items()}
        self.names: dict[str, str] = {}
        self.failures: list[str] = []
        self._short_trials: dict[str, tuple[Trial, list[Tensor]]] = {}

    def candidates(self, operation: Operation, wide: bool = False) -> dict[str, Candidate]:
        """Return the operation's fast implementations for this model and device, by name. `wide` adds tile sizes."""
        return operation.candidates(self.config, self.device, self.dtype, wide)

    def trial(self, operation: Operation, lengths: list[int]) -> Trial:
        """Return test inputs for the operation, in documents of `lengths`. Attention uses the RoPE chosen so far."""
        return operation.trial(self.config, lengths, self.device, self.dtype, self.chosen["rope"])

    def check(self, operation: Operation, name: str, candidate: Candidate) -> str | None:
        """Compare a candidate with the reference in float64, on short documents. Return why it failed, if it did."""
        if self.device.type == "meta":
            return None

        def compare() -> None:
            """Raise an error if the candidate's outputs or gradients differ too much from the reference."""
            trial, expected = self._short_trial(operation)
            error = distance(trial.run(candidate.run), expected)
            error = max(error, operation.further_error(candidate.run, self.config, self.device, self.dtype))
            if error > TOLERANCES[self.dtype]:
                raise ArithmeticError(f"it is {error:.2g} away from its reference")

        return attempt(compare, f"{operation.name} by {name}", self.device)[1]

    def take(self, operation: Operation, name: str, candidate: Candidate) -> None:
        """Select `candidate` as the operation's implementation."""
        self.chosen[operation.name] = candidate.run
        self.names[operation.name] = name

    def report(self, operation: Operation, name: str, failure: str | None) -> None:
        """Record and warn of a failed check, unless the kernel only needs more shared memory than this GPU has."""
        if is_fault(failure):
            self.failures.append(f"{operation.name} by {name} failed its check ({failure})")
            log.warning(f"{self.failures[-1]}. Another implementation takes its place.")

    def finish(self) -> Kernels:
        """Log and return the choice. Raise if the attention back end that the config forces was not taken."""
        config, on_gpu = self.config, self.device.type == "cuda"
        names = {
            operation.name: self.names.get(operation.name, "sdpa" if operation.is_attention else "reference")
            for operation in operations_of(config)
        }
        if "sdpa" in names.values():
            if config.attention_backend not in ("auto", "sdpa") or (config.cuda_graphs and on_gpu):
                cause = "; ".join(self.failures) or "it needs more shared memory than this GPU has"
                raise UserError(
                    f"The attention back end that the config asks for cannot run: {cause}. "
                    "Set attention_backend: auto and cuda_graphs: false."
                )
            if on_gpu:
                log.warning(
                    "Attention runs by SDPA, on padded batches: slower, and not bit-reproducible. The other back "
                    "ends need an Ampere or later GPU. With attention dropout they also need amp_bf16 or amp_fp16, "
                    "and with ALiBi besides, flash-attn."
                )
        self._short_trials.clear()
        kernels = Kernels(self.dtype, **self.chosen, names=names, failures=self.failures)
        log.info(f"Kernels on {self.device} in {str(self.dtype).removeprefix('torch.')}: {kernels}")
        return kernels

    def _short_trial(self, operation: Operation) -> tuple[Trial, list[Tensor]]:
        """Return the small test inputs that `check` uses, and the reference's float64 results. The latest is cached."""
        if operation.name not in self._short_trials:
            # For attention, a document longer than the window and than a tile. None is of a round length.
            longest = max(self.config.sliding_window, 64) + 67 if operation.is_attention else 11
            trial = self.trial(operation, [longest, 1, 5])
            self._short_trials = {operation.name: (trial, trial.run(operation.reference, torch.float64))}
        return self._short_trials[operation.name]
