"""Evaluation: one finite pass over each set with fixed masks, and for a task, which scores are the best so far."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, cast

from flexbert.config.data import LoaderConfig
from flexbert.config.run import RunConfig
from flexbert.data.batch import Microbatch, StepBatch
from flexbert.data.loader import Loader, RankBatches
from flexbert.data.order.plan import Plan, first_phase
from flexbert.finetune.examples import Examples
from flexbert.finetune.metrics import LOWER_IS_BETTER, deciding_metric
from flexbert.objectives.objective import Means
from flexbert.system.progress import activity, phase
from flexbert.system.ranks import rank, world_size
from flexbert.training.inputs import Inputs
from flexbert.training.parallel import Parallel

Scores = dict[str, dict[str, float]]  # by set


class _CutShort(Exception):
    pass


class Evaluator:
    """Every rank gets the same number of microbatches, so that none waits for a collective that never comes."""

    def __init__(self, config: RunConfig, inputs: Inputs, parallel: Parallel, train_microbatch_size: int) -> None:
        self.parallel, self.sources = parallel, inputs.evaluation
        size = config.device_eval_microbatch_size
        size = size if isinstance(size, int) else train_microbatch_size
        self.loaders: dict[str, Loader] = {}
        batch_size = config.global_eval_batch_size or config.global_train_batch_size
        for name, source in self.sources.items():
            loader = cast(LoaderConfig, config.eval_loader)
            plan = Plan({name: source}, first_phase(loader, {name: source}, batch_size))
            collate = parallel.learner.objective.collator(plan, loader)
            batches = RankBatches(plan, collate, size, rank(), world_size(), one_pass=True)
            most = config.eval_subset_num_batches
            steps = range(1, plan.steps_in_one_pass() + 1)[: most if most > 0 else None]
            self.loaders[name] = Loader(batches, steps, loader, pin_memory=parallel.device.type == "cuda")

    def __call__(self, goes_on: Callable[[StepBatch], bool]) -> Scores:
        """A collective. `goes_on` is asked after each batch."""
        try:
            with self.parallel.evaluating():
                return {name: self._score(name, goes_on) for name in self.loaders}
        except _CutShort:
            return {}

    def _score(self, name: str, goes_on: Callable[[StepBatch], bool]) -> dict[str, float]:
        loader, samples = self.loaders[name], 0

        def results() -> Iterator[tuple[Microbatch, Means]]:
            nonlocal samples
            for batch in loader:
                for microbatch in batch.microbatches():
                    activity.mark("forward pass")
                    yield microbatch, self.parallel(microbatch)
                activity.mark("end of the batch")
                if not goes_on(batch):
                    raise _CutShort
                samples += batch.global_samples
                evaluating.advance()

        count = len(cast(range, loader.steps))
        with closing(loader), phase("Evaluating", count, "batches", stage="evaluation") as evaluating:
            return self.parallel.learner.objective.scores(self.sources[name], results()) | {"samples": samples}


class BestScores:
    """A task's best evaluation so far, by the deciding metric of its first set."""

    def __init__(self, config: RunConfig, inputs: Inputs) -> None:
        assert config.task is not None
        first = cast(Examples, next(iter(inputs.evaluation.values())))
        self.metric = deciding_metric(config.task, first.labels[:8], first.groups)
        self.sign = -1 if self.metric in LOWER_IS_BETTER else 1
        self.patience = config.task.patience
        self.best: dict[str, Any] = {}
        self.misses = 0

    @property
    def has_run_out_of_patience(self) -> bool:
        return self.misses == self.patience

    def take(self, scores: Scores, step: int) -> bool:
        """Whether these are the best."""
        sets = {name: {key: each[key] for key in each if key != "samples"} for name, each in scores.items()}
        first = next(iter(sets.values()))
        if self.best and self.sign * (first[self.metric] - self.best[self.metric]) <= 0:
            self.misses += 1
            return False
        self.best, self.misses = {**first, "metric": self.metric, "step": step, "sets": sets}, 0
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "misses": self.misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.misses = state["best"], state["misses"]
