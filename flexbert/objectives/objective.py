"""The seam between the trainer and what it teaches."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from flexbert.config.data import LoaderConfig
from flexbert.config.run import RunConfig
from flexbert.config.timeline import Clock
from flexbert.data.batch import Arrays, Microbatch, StepBatch
from flexbert.data.collate import Collator, DocumentCollator, Documents
from flexbert.data.order.plan import Plan
from flexbert.data.tokenizer import Tokenizer
from flexbert.model.baseline import baseline_states
from flexbert.system.ranks import sum_over_ranks

Means = Mapping[str, Tensor]
TARGET_LOSSES = "target_losses"  # among the means, but a loss for each of `target_indices`: it gives each source's loss


class Objective(nn.Module):
    """What is learnt. Write `collate` and `loss`. Modules that `setup` adds are trained and saved with the run."""

    tokenizer: Tokenizer
    stage: str | None = None  # when `follow` changes it, the batches that were made ahead are made again

    def __init__(self) -> None:
        """Its keyword arguments are the keys of the config's `objective`."""
        super().__init__()

    def setup(self, model: nn.Module, config: RunConfig) -> None:
        """Called once, when the model is built and `self.tokenizer` is set."""

    def follow(self, model: nn.Module, clock: Clock) -> None:
        """Called before each step. An objective that changes during a run sets its `stage` here, from the clock."""

    def collate(self, documents: Documents) -> Arrays:
        """A microbatch's `inputs`, as NumPy arrays. `labels` has a row for each target. It runs in loader workers."""
        raise NotImplementedError(f"{type(self).__name__} needs a method collate(self, documents).")

    def loss(self, model: nn.Module, batch: Microbatch) -> Tensor | Means:
        """The mean over the targets; or a dict of such means, always with the same keys, of which `loss` is one."""
        raise NotImplementedError(f"{type(self).__name__} needs a method loss(self, model, batch).")

    def collator(self, plan: Plan, loader: LoaderConfig) -> Collator:
        return DocumentCollator(plan, loader.dataset, len(self.tokenizer), self.collate)

    def rough_targets(self, batch: StepBatch) -> int:
        """Near a step's targets over all ranks, so that gradients have about their size before those are counted."""
        return batch.global_tokens

    def scores(self, source: Any, results: Iterable[tuple[Microbatch, Means]]) -> dict[str, float]:
        """A collective: an evaluation set's figures, from what `loss` gave for this rank's microbatches."""
        sums = Sums()
        for batch, means in results:
            sums.add(batch, means)
        *totals, targets = sum_over_ranks(torch.stack(list(sums.values()))).tolist()
        return {name: total / max(1, targets) for name, total in zip(sums, totals, strict=False)}


class Sums(dict[str, Tensor]):
    """Microbatches' means, each times its targets; and last, `targets`. They stay on the device."""

    def add(self, batch: Microbatch, means: Means) -> None:
        loss = means["loss"]
        wide = torch.float32 if loss.is_mps else torch.float64
        for name, mean in {**means, "targets": loss.new_ones(())}.items():
            if name == TARGET_LOSSES:
                continue
            total = mean.detach().to(wide) * batch.targets if batch.targets else loss.new_zeros((), dtype=wide)
            self[name] = self[name] + total if name in self else total


class Learner(nn.Module):
    """The model under its objective, as the one module that DDP or FSDP wraps."""

    def __init__(self, model: nn.Module, objective: Objective, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.objective = objective
        self.dtype = dtype

    def forward(self, batch: Microbatch, device: torch.device) -> Means:
        with torch.autocast(device.type, self.dtype) if self.dtype != torch.float32 else nullcontext():
            means = self.objective.loss(self.model, batch.to(device))
        return {"loss": means} if isinstance(means, Tensor) else means

    def hidden_states(self, batch: Microbatch, device: torch.device) -> Tensor:
        """The encoder's output, [tokens, hidden size]."""
        model: Any = self.model
        batch = batch.to(device)
        tokens = batch.inputs["input_ids"]
        with torch.autocast(device.type, self.dtype) if self.dtype != torch.float32 else nullcontext():
            if hasattr(model, "base_model"):
                return baseline_states(model, tokens, batch.packing)
            return model.bert(tokens, batch.packing)
