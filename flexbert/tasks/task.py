"""`Task`: everything that differs between one thing to learn and another. The trainer knows only this class."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from flexbert.config.data import LoaderConfig
from flexbert.config.model import FlexBertConfig
from flexbert.config.run import RunConfig
from flexbert.config.timeline import Clock
from flexbert.convert.stored import StoredModel
from flexbert.data.batch import Arrays, Microbatch, StepBatch
from flexbert.data.collate import Collator, DocumentCollator, Documents
from flexbert.data.hashing import digest_of
from flexbert.data.order.plan import Plan
from flexbert.data.tokenizer import Tokenizer
from flexbert.model.adapter import TransformersAdapter
from flexbert.model.flops import training_flops
from flexbert.system.ranks import sum_over_ranks
from flexbert.tasks.heads import MODELS

Metrics = Mapping[str, Tensor]
"""A microbatch's means over its targets, by name. `loss` is one of them."""

TARGET_LOSSES = "target_losses"  # an optional entry of Metrics: each target's loss, for the loss of each source


class Step(Protocol):
    """One rank's forward and backward passes of a training step, as `Task.forward_backward` gets them."""

    microbatches: list[Microbatch]

    def forward(self, batch: Microbatch, function: Callable[..., Any] | None = None, *, last: bool = False) -> Any:
        """Return `function(model, batch)`, run on the device under autocast and DDP or FSDP.

        Args:
            batch: One of `microbatches`.
            function: The task's `loss` by default.
            last: Set it for the forward pass of the step's last backward pass, which then reduces the gradients.
        """

    def backward(self, loss: Tensor, targets: int) -> None:
        """Backpropagate a loss that is a mean over this many targets. Each target of the step weighs the same."""

    def record(self, batch: Microbatch, metrics: Metrics) -> None:
        """Add a microbatch's metrics, and its count of targets, to the step's."""


class Task(nn.Module):
    """What a run learns. To learn from a corpus, write `collate` and `loss`; for labelled files, see `SupervisedTask`.

    The keyword arguments of `__init__` are the task's config keys. Modules that `setup` adds are trained, and saved in
    the run's checkpoints.
    """

    name: str  # in the registry
    tokenizer: Tokenizer
    head_name = "masked_lm"  # the model's head, by the name that model files store
    added_modules: tuple[str, ...] = ()  # from `add_layers`; taken from a pretrained model that has them too
    is_causal: bool | None = None  # whether it needs a decoder; None leaves that to the config
    stage: str | None = None  # when `follow` changes it, the prefetched batches are made again
    couples_microbatches = False  # whether `forward_backward` exchanges data between the ranks
    lower_is_better: tuple[str, ...] = ("loss", "mse")

    def __init__(self) -> None:
        super().__init__()

    # Before training

    def check_config(self, config: RunConfig) -> None:
        """Raise a `UserError` if the rest of the config does not suit this task."""

    def learn_from_sources(self, sources: Mapping[str, Any]) -> None:
        """Check the opened datasets of a run on a corpus, and resolve what follows from them."""

    @classmethod
    def keys_of_model(cls, stored: StoredModel, files: Sequence[str] = ()) -> dict[str, Any] | None:
        """Return the task's keys that a stored model fixes, such as its pooling; or None if it is not this task's.

        A run takes them as defaults from the model that it starts from.

        Args:
            stored: The model, which may have been trained elsewhere.
            files: What it is asked to label or score, if anything.
        """
        return None

    def model_options(self, model_config: Any, stated: Mapping[str, Any], pretrained: StoredModel | None) -> dict:
        """Return the options of the model's config that the task decides, such as `num_labels`.

        Args:
            model_config: The config so far: a `FlexBertConfig`, or one of transformers.
            stated: The options that the user wrote.
            pretrained: The model that the run starts from, if any.
        """
        return {}

    def options_to_keep(self, model_config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options of a checkpoint's model that a run from it must keep, such as the labels' scale."""
        return {}

    def new_model(self, architecture: FlexBertConfig) -> nn.Module:
        """Return an encoder with this task's head, with random weights."""
        return MODELS[self.head_name].for_config(architecture)(architecture)

    def add_layers(self, model: Any, pretrained: StoredModel | None) -> None:
        """Add the task's own layers to a new model of any family, with any weights that `pretrained` has for them."""

    @classmethod
    def module_files_of(cls, stored: StoredModel) -> dict[str, bytes]:
        """Return the files that every export of a model that this task trained holds beside transformers' own."""
        return stored.module_files

    @classmethod
    def export(cls, stored: StoredModel, folder: Path, write: Callable[[StoredModel], float]) -> float:
        """Export a model that this task trained, and return the largest error that a check of the folder found.

        Args:
            stored: The model.
            folder: An empty folder.
            write: Fills it for transformers, and returns that error.
        """
        return write(stored)

    def describe_model(self, stored: StoredModel) -> StoredModel:
        """Return `stored` with what a saved model needs to be used again, such as its labels."""
        return stored

    def frozen_bytes(self) -> int:
        """Return the memory that the task's frozen helpers, such as a teacher, take on each device."""
        return 0

    def first_weights(self, model: nn.Module) -> dict[str, Tensor] | None:
        """Return the weights that a new run starts from, if the task supplies them."""
        return None

    def input_digests(self) -> dict[str, str]:
        """Return a digest of each other file that the task reads, by a name for messages."""
        return {}

    def setup(self, model: nn.Module, config: RunConfig) -> None:
        """Called once, when the model is built and `self.tokenizer` is set."""

    # Batches

    def collate(self, documents: Documents) -> Arrays:
        """Return a microbatch's `inputs` as NumPy arrays, with a row of `labels` for each target.

        It runs in the loader's workers.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method collate(self, documents).")

    def collator(self, plan: Plan, loader: LoaderConfig) -> Collator:
        """Return the object that reads a plan's samples and makes microbatches of them."""
        return DocumentCollator(plan, loader.dataset, len(self.tokenizer), self.collate)

    # The step

    def follow(self, model: nn.Module, clock: Clock) -> None:
        """Called before each step. A task that changes during a run sets its `stage` here, from the clock."""

    def begin_step(self, batch: StepBatch, device: torch.device) -> None:
        """Called once on every rank before a step's passes, even if they run again. It may use a collective."""

    def loss(self, model: Any, batch: Microbatch) -> Tensor | Metrics:
        """Return the mean loss over the targets; or a dict of such means, with the same keys each time."""
        raise NotImplementedError(f"{type(self).__name__} needs a method loss(self, model, batch).")

    def forward_backward(self, step: Step) -> None:
        """Compute the gradients of this rank's microbatches. Override it if microbatches depend on each other."""
        for batch in step.microbatches:
            metrics = step.forward(batch, last=batch is step.microbatches[-1])
            step.backward(metrics["loss"], batch.targets)
            step.record(batch, metrics)

    def estimate_targets(self, batch: StepBatch) -> int:
        """Estimate the global number of targets, to scale the loss before the all-reduce gives the true one."""
        return batch.global_tokens

    def updating(self, model: nn.Module) -> AbstractContextManager[None]:
        """Return a context in which the optimizer steps. A task that derives some weights from others does so here."""
        return nullcontext()

    def training_flops(self, model: Any, batch: StepBatch) -> float:
        """Return the matmul FLOPs of this rank's passes over a batch, for a FlexBERT's MFU."""
        return sum(training_flops(model.config, batch.lengths, batch.targets).values())

    # Evaluation

    def evaluate(self, source: Any, batches: Iterable[Microbatch], forward: Callable[..., Any]) -> dict[str, float]:
        """Return the scores on one evaluation set. Call it on all ranks.

        Args:
            source: The set.
            batches: This rank's microbatches. Every rank has as many, and must run each.
            forward: Takes a microbatch and optionally a function, as `Step.forward` does.
        """
        sums = MetricSums()
        for batch in batches:
            sums.add(batch, forward(batch))
        *totals, targets = sum_over_ranks(torch.stack(list(sums.values()))).tolist()
        return {name: total / max(1, targets) for name, total in zip(sums, totals, strict=False)}

    def source_digest(self, source: Any) -> str:
        """Return a digest of all that decides the scores on an evaluation set."""
        return digest_of((source.index.meta.fingerprint, None))

    def deciding_metric(self, source: Any) -> str | None:
        """Return the score on this set that picks the best checkpoint, or None to keep no best one."""
        return None

    # Models of transformers

    def adapt(self, model: nn.Module) -> Any:
        """Return the model with FlexBERT's call signature, whether it is ours or transformers'."""
        return TransformersAdapter(model, self.transformers_logits) if hasattr(model, "base_model") else model

    @staticmethod
    def transformers_logits(model: Any, **inputs: Tensor) -> Tensor:
        """Run transformers' model for this task on padded rows. Return its logits for each row, or each token."""
        return model(**inputs).logits


Objective = Task  # a task that learns from a corpus is chosen by the config's `objective`


class MetricSums(dict[str, Tensor]):
    """Each metric summed over the targets of several microbatches, on the device. The last entry is `targets`."""

    def add(self, batch: Microbatch, metrics: Metrics) -> None:
        """Add a microbatch's mean metrics, each multiplied by its number of targets, and that number."""
        loss = metrics["loss"]
        dtype = torch.float32 if loss.is_mps else torch.float64
        for name, mean in {**metrics, "targets": loss.new_ones(())}.items():
            if name == TARGET_LOSSES:
                continue
            total = mean.detach().to(dtype) * batch.targets if batch.targets else loss.new_zeros((), dtype=dtype)
            self[name] = self[name] + total if name in self else total


class Learner(nn.Module):
    """The model and its task as one module, which is what DDP or FSDP wraps."""

    def __init__(self, model: nn.Module, task: Task, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.objective = task  # checkpoints store the optimizer state of a task's parameters under this name
        self.dtype = dtype

    @property
    def task(self) -> Task:
        return self.objective

    def forward(self, batch: Microbatch, device: torch.device, function: Callable[..., Any] | None = None) -> Any:
        """Return `function(model, batch)` under autocast; by default, the task's metrics."""
        with torch.autocast(device.type, self.dtype) if self.dtype != torch.float32 else nullcontext():
            result = (function or self.task.loss)(self.task.adapt(self.model), batch.to(device))
        return {"loss": result} if function is None and isinstance(result, Tensor) else result
