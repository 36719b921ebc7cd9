"""Fine-tuning on the labels of a task."""

from collections.abc import Iterable
from itertools import groupby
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
from flexbert.finetune.metrics import score
from flexbert.objectives.objective import Means, Objective
from flexbert.ranks import gather
from flexbert.registry import register


@register("objective", "supervised")
class Supervised(Objective):
    """Predict each example's label. An evaluation set is scored as a whole, from the logits of all ranks."""

    def setup(self, model: nn.Module, config: RunConfig) -> None:
        assert config.task is not None
        self.task, self.architecture = config.task, config.model.architecture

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
        mine: dict[int, np.ndarray] = {}
        for batch, output in results:
            if numbers := batch.inputs["example_ids"].tolist():
                by_word = self.task.kind == "token_classification"
                rows = [len(source.labels[number]) if by_word else 1 for number in numbers]
                logits = output["logits"].float().cpu().split(rows)
                mine |= {number: each.numpy() for number, each in zip(numbers, logits, strict=True)}
        found = dict(sorted(item for theirs in gather(mine) for item in theirs.items()))
        # A row's windows are joined again, since an entity may cross from one into the next.
        by_row = {row: list(windows) for row, windows in groupby(found, source.rows.__getitem__)}
        outputs, labels = (
            [np.concatenate([arrays[number] for number in windows]) for windows in by_row.values()]
            for arrays in (found, source.labels)
        )
        return score(self.task, outputs, labels, source.groups and [source.groups[row] for row in by_row])
