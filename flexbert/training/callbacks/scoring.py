"""What fine-tuning adds to a run: its scores, the best checkpoint and early stopping."""

import logging
import warnings
from typing import Any, cast

import numpy as np
import torch
from composer import Callback, Logger, State
from composer.utils import dist

from flexbert.checkpoint.format import BEST_NAME, SCORES_NAME
from flexbert.config.task import TaskConfig
from flexbert.config.timeline import Timeline
from flexbert.files import write_json
from flexbert.finetune.examples import Examples
from flexbert.finetune.metrics import LOWER_IS_BETTER, deciding_metric, score
from flexbert.model.padded import Output
from flexbert.training.callbacks.saving import Saver
from flexbert.training.evaluation import label_of
from flexbert.training.ranks import on_rank_zero

log = logging.getLogger(__name__)


class Scorer(Callback):
    """Scores each evaluation set as a whole, from the logits of all ranks."""

    def __init__(
        self, task: TaskConfig, sets: dict[str, Examples], outputs: int, timeline: Timeline, saver: Saver | None
    ) -> None:
        self.task = task
        self.sets = {label_of(name): (name, examples) for name, examples in sets.items()}
        self.timeline = timeline
        self.saver = saver
        self._deciding_set, first = next(iter(sets.items()))
        warnings.filterwarnings("ignore", module="torchmetrics")  # of classes that a small set lacks
        self.metric = deciding_metric(task, first.labels[:8], first.groups, outputs)
        self.best: dict[str, Any] = {}
        self.misses = 0
        self._scores: dict[str, dict[str, float]] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "misses": self.misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.misses = state["best"], state["misses"]

    def batch_start(self, state: State, logger: Logger) -> None:
        self._scores = {}

    def eval_start(self, state: State, logger: Logger) -> None:
        self._logits: dict[int, np.ndarray] = {}

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        _, examples = self.sets[str(state.dataloader_label)]
        if numbers := state.batch.inputs["example_ids"].tolist():
            by_word = self.task.kind == "token_classification"
            rows = [len(examples.labels[number]) if by_word else 1 for number in numbers]
            logits = cast(Output, state.outputs).logits
            assert logits is not None
            self._logits |= dict(zip(numbers, map(torch.Tensor.numpy, logits.float().cpu().split(rows)), strict=True))

    def eval_end(self, state: State, logger: Logger) -> None:
        name, examples = self.sets[str(state.dataloader_label)]
        found = dict(sorted(item for logits in dist.all_gather_object(self._logits) for item in logits.items()))
        labels = [examples.labels[number] for number in found]
        groups = examples.groups and [examples.groups[number] for number in found]
        scores = self._scores[name] = score(self.task, list(found.values()), labels, groups)
        logger.log_metrics({f"metrics/{state.dataloader_label}/{key}": value for key, value in scores.items()})

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        if len(self._scores) < len(self.sets):
            return
        scores = self._scores[self._deciding_set]
        sign = -1 if self.metric in LOWER_IS_BETTER else 1
        if self.best and sign * scores[self.metric] <= sign * self.best[self.metric]:
            self.misses += 1
        else:
            self.misses, step = 0, state.timestamp.batch.value
            self.best = {**scores, "metric": self.metric, "step": step, "sets": self._scores}
            if saver := self.saver:
                saver.save_weights(state, BEST_NAME)
                on_rank_zero(lambda: write_json(saver.folder.path / SCORES_NAME, self.best))
        if self.misses == self.task.patience and not self.timeline.is_finished(state.timestamp.state_dict()):
            log.info(f"Stopping early: {self.metric} was best at step {self.best['step']}.")
            self.timeline.ended_early = True
            state.stop_training()
