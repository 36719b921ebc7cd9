"""Fine-tuning on the labels of a task."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from flexbert.config.data import LoaderConfig
from flexbert.config.run import RunConfig
from flexbert.data.batch import Microbatch, StepBatch
from flexbert.data.collate import Collator
from flexbert.data.order.plan import Plan
from flexbert.finetune.collate import ExampleCollator, logits_by_example
from flexbert.finetune.examples import Examples
from flexbert.model.classifier import label_loss
from flexbert.model.tasks import task_logits
from flexbert.objectives.objective import Means, Objective
from flexbert.registry import register
from flexbert.system.ranks import gather


@register("objective", "supervised")
class Supervised(Objective):
    """Predict each example's label. An evaluation set is scored as a whole, from the logits of all ranks."""

    class_weights: Tensor | None

    def setup(self, model: nn.Module, config: RunConfig) -> None:
        assert config.task is not None
        weights = config.task.class_weights
        self.register_buffer(
            "class_weights", torch.tensor([*weights.values()]) if isinstance(weights, dict) else None, persistent=False
        )

    def collator(self, plan: Plan, loader: LoaderConfig) -> Collator:
        (examples,) = plan.sources.values()
        return ExampleCollator(cast(Examples, examples))

    def loss(self, model: nn.Module, batch: Microbatch) -> Means:
        logits = task_logits(model, batch.inputs, batch.packing)
        if not self.training:
            return {"logits": logits}
        return {"loss": label_loss(logits, batch.inputs["labels"], model.config, self.class_weights)}

    def rough_targets(self, batch: StepBatch) -> int:
        return batch.global_samples

    def scores(self, source: Any, results: Iterable[tuple[Microbatch, Means]]) -> dict[str, float]:
        mine: dict[int, np.ndarray] = {}
        for batch, output in results:
            if numbers := batch.inputs["example_ids"].tolist():
                examples = [source.examples[number] for number in numbers]
                mine |= zip(numbers, logits_by_example(output["logits"], examples, source.task.kind), strict=True)
        return source.score(dict(sorted(item for theirs in gather(mine) for item in theirs.items())))
