"""Run a model on tokenized examples: packed by tokens, and a chunk ahead of the host on a GPU."""

import gc
import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, NamedTuple, Protocol, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor, nn

from flexbert.convert.read import read_model
from flexbert.convert.stored import StoredModel
from flexbert.data.batch import Arrays, Microbatch, StepBatch
from flexbert.data.tokenizer import Tokenizer, tokenizer_from
from flexbert.errors import UserError
from flexbert.kernels.cpu import fastest_inference, keep_freed_memory
from flexbert.system.node import keep_compiler_caches_apart
from flexbert.system.processes import usable_cores
from flexbert.system.ranks import local_world_size
from flexbert.system.startup import Precision, choose_device, dtype_of, supported_precision
from flexbert.tasks.examples import Example
from flexbert.tasks.task import Learner, Task

log = logging.getLogger(__name__)

Tag = TypeVar("Tag")
ModelOrName = str | PathLike[str] | nn.Module | StoredModel

_GPU_MICROBATCH_TOKENS = 32_768
_CPU_MICROBATCH_TOKENS = 2_048  # larger ones fall out of the cache


class Forward(Protocol):
    """The three steps from examples to the model's output for each. A `SupervisedTask` has them."""

    def model_inputs(self, examples: list[Example]) -> Arrays: ...
    def outputs(self, model: Any, batch: Microbatch) -> Tensor: ...
    def split_outputs(self, outputs: Tensor, examples: list[Example]) -> list[np.ndarray]: ...


class Compute(NamedTuple):
    """How to run a model. By default: in the precision of its training, in microbatches that suit the device."""

    precision: Precision | None = None
    microbatch_tokens: int | None = None


@dataclass
class OpenedModel:
    """A stored model with its tokenizer, and the module itself if the caller has loaded it."""

    stored: StoredModel
    tokenizer: Tokenizer
    module: nn.Module | None


def open_model(model: ModelOrName) -> OpenedModel:
    """Read a model by its path or name; or take one that `load_model` or a run has returned."""
    module = model if isinstance(model, nn.Module) else None
    if isinstance(model, nn.Module):
        origin = getattr(model, "origin", None)
        if not isinstance(origin, StoredModel):
            raise UserError("This model has no tokenizer or task. Load it with flexbert.load_model, or pass its path.")
        stored = replace(origin, config=model.config) if origin.config else origin  # type: ignore[arg-type]
    else:
        stored = model if isinstance(model, StoredModel) else read_model(os.fspath(model))
    if not stored.tokenizer_files:
        raise UserError(f"{stored.origin} holds no tokenizer. Put the model's own tokenizer files beside it.")
    tokenizer = tokenizer_from(stored.tokenizer_files)
    stored.check_tokenizer(tokenizer, "Put its own tokenizer back.")
    return OpenedModel(stored, tokenizer, module)


def set_up_process() -> None:
    """Divide the CPU threads among the node's ranks, and tune the allocator and GC. It changes the whole process."""
    keep_compiler_caches_apart()
    gc.set_threshold(100_000)  # a chunk's rows are many small objects, none of them in a cycle
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // local_world_size())))
    if not torch.cuda.is_available():
        keep_freed_memory()


class Runner:
    """A model on its device.

    Args:
        opened: Where the model came from. One that the caller loaded stays on its device.
        model: The module to run.
        task: The task whose head it has.
        compute: The precision and the size of a microbatch.
    """

    def __init__(self, opened: OpenedModel, model: nn.Module, task: Task, compute: Compute) -> None:
        self.stored, self.origin = replace(opened.stored, weights={}), opened.stored.origin
        if opened.module is None:
            self.device = choose_device(index=int(os.environ.get("LOCAL_RANK", 0)))
        else:
            self.device = next(opened.module.parameters()).device
        self.on_gpu = self.device.type == "cuda"
        if compute.precision not in (None, *get_args(Precision)):
            raise UserError(
                f"There is no precision {compute.precision!r}. Choose from {', '.join(get_args(Precision))}."
            )
        wanted = compute.precision or opened.stored.precision
        # Where a GPU has no bf16, fp16 is no stand-in: a model that was trained in bf16 may overflow it.
        self.precision: Precision = wanted if supported_precision(wanted, self.device) == wanted else "fp32"
        self.microbatch_tokens = compute.microbatch_tokens or (
            _GPU_MICROBATCH_TOKENS if self.on_gpu else _CPU_MICROBATCH_TOKENS
        )
        self.learner = Learner(model, task, dtype_of(self.precision)).to(self.device)
        self.on_progress: Callable[[float], None] | None = None  # a CPU tells it what share of a chunk is done
        log.info(f"Running {self.origin} on {self.device} in {self.precision}.")

    def run(
        self, forward: Forward, chunks: Iterable[tuple[Tag, list[Example]]]
    ) -> Iterator[tuple[Tag, list[np.ndarray]]]:
        """Yield each chunk's tag with the outputs for its examples, in order.

        A GPU works on one chunk while the host writes the one before it, and reads and tokenizes the one after.
        """
        in_flight: deque[tuple[Tag, _Launched]] = deque()
        for tag, examples in chunks:
            in_flight.append((tag, self._launch(forward, examples)))
            if len(in_flight) > self.on_gpu:
                oldest, launched = in_flight.popleft()
                yield oldest, self._collect(forward, launched)
        for tag, launched in in_flight:
            yield tag, self._collect(forward, launched)

    def __call__(self, batch: Microbatch, function: Any) -> Any:
        """Return `function(model, batch)`, run on the device in eval mode, with no gradients."""
        with self._evaluating():
            return self.learner(batch, self.device, function)

    def _launch(self, forward: Forward, examples: list[Example]) -> "_Launched":
        """Start the forward passes, and the copies of their outputs to the host. It does not wait for the device."""
        lengths = np.array([example.length for example in examples])
        groups = pack_by_tokens(lengths, self.microbatch_tokens)
        arrays = [forward.model_inputs([examples[number] for number in group]) for group in groups]
        packed = StepBatch.pack(arrays, [len(group) for group in groups])
        outputs, tokens_done = [], 0
        with self._evaluating():
            for batch in (packed.pin_memory() if self.on_gpu else packed).microbatches():
                output = self.learner(batch, self.device, forward.outputs)
                outputs.append(output.to("cpu", non_blocking=self.on_gpu))
                tokens_done += len(batch.packing.position_ids)
                if self.on_progress and not self.on_gpu:
                    self.on_progress(tokens_done / lengths.sum())
        copied = torch.cuda.current_stream(self.device).record_event() if self.on_gpu else None
        return _Launched(examples, groups, outputs, copied)

    def _collect(self, forward: Forward, launched: "_Launched") -> list[np.ndarray]:
        """Wait for a chunk's outputs, and return each example's."""
        if launched.copied:
            launched.copied.synchronize()
        found: dict[int, np.ndarray] = {}
        for group, output in zip(launched.groups, launched.outputs, strict=True):
            if output.isnan().any():
                other_fix = ", or pass --precision fp32" if self.precision == "amp_fp16" else ""
                raise UserError(
                    f"{self.origin} gives outputs that are NaN. Name a checkpoint from before it diverged{other_fix}."
                )
            examples = [launched.examples[number] for number in group]
            found.update(zip(group, forward.split_outputs(output, examples), strict=True))
        return [found[number] for number in range(len(found))]

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Run the block in eval mode, and then give a model that the caller is training its modes back."""
        in_training = [module for module in self.learner.modules() if module.training]
        for module in in_training:
            module.training = False
        try:
            with torch.no_grad(), fastest_inference():
                yield
        except torch.OutOfMemoryError:
            raise UserError(
                f"{self.device} is out of memory at {self.microbatch_tokens:,} tokens a microbatch. "
                "Lower --microbatch-tokens, or --max-seq-len."
            ) from None
        finally:
            for module in in_training:
                module.training = True


@dataclass
class _Launched:
    """A chunk whose outputs are on their way to the host."""

    examples: list[Example]
    groups: list[list[int]]  # the numbers of each microbatch's examples
    outputs: list[Tensor]
    copied: Any  # on a GPU, the event that follows the last copy


def pack_by_tokens(lengths: np.ndarray, most_tokens: int) -> list[list[int]]:
    """Group examples' indices, longest first, into microbatches. Only a lone example may exceed `most_tokens`."""
    order = np.argsort(-lengths, kind="stable")
    ends = np.cumsum(lengths[order])
    groups, start = [], 0
    while start < len(order):
        limit = ends[start] - lengths[order[start]] + most_tokens
        end = max(start + 1, int(np.searchsorted(ends, limit, side="right")))
        groups.append(order[start:end].tolist())
        start = end
    return groups
