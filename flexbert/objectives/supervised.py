"""Fine-tuning on the labels of a task."""

import warnings
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
from torch import nn

from flexbert.config.data import LoaderConfig
from flexbert.config.run import RunConfig
from flexbert.data.batch import Microbatch, StepBatch
from flexbert.data.collate import Collator
from flexbert.data.order.plan import Plan
from flexbert.finetune.collate import ExampleCollator
from flexbert.finetune.examples import Examples
from flexbert.objectives.objective import Means, Objective
from flexbert.ranks import gather
from flexbert.registry import register


@register("objective", "supervised")
class Supervised(Objective):
    """Predict each example's label. An evaluation set is scored as a whole, from the logits of all ranks."""

    def setup(self, model: nn.Module, config: RunConfig) -> None:
        assert config.task is not None
        self.task, self.architecture = config.task, config.model.architecture
        warnings.filterwarnings("ignore", module="torchmetrics")  # of classes that a small set lacks

    def collator(self, plan: Plan, loader: LoaderConfig) -> Collator:
        (examples,) = plan.sources.values()
        return ExampleCollator(cast(Examples, examples), self.task, self.architecture)

    def loss(self, model: nn.Module, batch: Microbatch) -> Means:
        inputs = {name: value for name, value in batch.inputs.items() if name != "example_ids"}
        output = model(**inputs, packing=batch.packing)
        return {"loss": output.loss} if self.training else {"logits": output.logits}

    def rough_targets(self, batch: StepBatch) -> int:
        return batch.global_samples

    def scores(self, source: Any, results: Iterable[tuple[Microbatch, Means]]) -> dict[str, float]:
        from flexbert.finetune.metrics import score  # torchmetrics takes seconds to import

        mine: dict[int, np.ndarray] = {}
        for batch, output in results:
            if numbers := batch.inputs["example_ids"].tolist():
                by_word = self.task.kind == "token_classification"
                rows = [len(source.labels[number]) if by_word else 1 for number in numbers]
                logits = output["logits"].float().cpu().split(rows)
                mine |= {number: each.numpy() for number, each in zip(numbers, logits, strict=True)}
        found = dict(sorted(item for theirs in gather(mine) for item in theirs.items()))
        groups = source.groups and [source.groups[number] for number in found]
        return score(self.task, list(found.values()), [source.labels[number] for number in found], groups)
