"""Evaluation: one pass over each set with fixed masks, the probes, and the best scores so far."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, cast

import numpy as np
from torch import Tensor

from flexbert.config.data import LoaderConfig
from flexbert.data.batch import Microbatch, StepBatch
from flexbert.data.loader import Loader, RankBatches
from flexbert.data.order.dealing import deal
from flexbert.data.order.plan import Plan, first_phase
from flexbert.system.progress import activity, phase
from flexbert.system.ranks import rank, sum_over_ranks, world_size
from flexbert.tasks.probes import microbatch_features
from flexbert.training.memory import MicrobatchSize
from flexbert.training.parallel import Parallel
from flexbert.training.resolve import Inputs, ResolvedRun

Scores = dict[str, dict[str, float]]  # by the name of the set or probe


class _Interrupted(Exception):
    """The run was asked to stop during an evaluation."""


class Evaluator:
    """Scores the model on the evaluation sets and the probes. It takes no gradient and draws no random number."""

    def __init__(self, run: ResolvedRun, parallel: Parallel, microbatch: MicrobatchSize) -> None:
        config, self.inputs, self.parallel = run.config, run.inputs, parallel
        self.probe_tokens = microbatch.shared_rows * run.plan.phase.order.max_seq_len
        batch_size = config.global_eval_batch_size or config.global_train_batch_size
        limit = config.eval_subset_num_batches if config.eval_subset_num_batches > 0 else None
        self.loaders: dict[str, Loader] = {}
        for name, source in self.inputs.evaluation.items():
            loader = cast(LoaderConfig, config.eval_loader)
            plan = Plan({name: source}, first_phase(loader, {name: source}, batch_size))
            collate = self.inputs.task.collator(plan, loader)
            batches = RankBatches(plan, collate, microbatch.eval_rows, rank(), world_size(), one_pass=True)
            steps = range(1, plan.steps_in_one_pass() + 1)[:limit]
            self.loaders[name] = Loader(batches, steps, loader, pin_memory=parallel.device.type == "cuda")

    def score_sets(self, should_go_on: Callable[[StepBatch], bool]) -> Scores:
        """Return each set's scores, or `{}` if `should_go_on` returns False after some batch. Call it on all ranks."""
        try:
            with self.parallel.evaluating():
                return {name: self._score_set(name, should_go_on) for name in self.loaders}
        except _Interrupted:
            return {}

    def _score_set(self, name: str, should_go_on: Callable[[StepBatch], bool]) -> dict[str, float]:
        """Return the task's metrics and the number of `samples` on one set. Raise `_Interrupted` if asked to stop."""
        loader, samples = self.loaders[name], 0

        def microbatches() -> Iterator[Microbatch]:
            """Yield the set's microbatches, counting samples and checking for a stop request after each batch."""
            nonlocal samples
            for batch in loader:
                for microbatch in batch.microbatches():
                    activity.mark("forward pass")
                    yield microbatch
                activity.mark("end of the batch")
                if not should_go_on(batch):
                    raise _Interrupted
                samples += batch.global_samples
                progress.advance()

        count = len(cast(range, loader.steps))
        with closing(loader), phase("Evaluating", count, "batches", stage="evaluation") as progress:
            scores = self.inputs.task.evaluate(self.inputs.evaluation[name], microbatches(), self.parallel)
        return {"samples": samples} | scores

    def score_probes(self) -> Scores:
        """Return each probe's metric, its standard error, and the seconds that it took. Call it on all ranks."""
        scores = {}
        for name, probe in self.inputs.probes.items():
            started = time.perf_counter()
            with phase(f"Probing {name}", stage="evaluation"), self.parallel.evaluating():
                value, error = probe(self._embed)
            scores[name] = {probe.metric: value} | ({"standard_error": error} if math.isfinite(error) else {})
            scores[name]["seconds"] = round(time.perf_counter() - started, 3)
        return scores

    def _embed(self, sequences: list[np.ndarray], positions: list[np.ndarray] | None) -> Tensor:
        """Return [rows, hidden] on the CPU: each sequence's mean hidden state, or its states at `positions`.

        The sequences are split among the ranks, and every rank gets all rows. Call it on all ranks.
        """
        lengths = np.array([len(sequence) for sequence in sequences])
        rows = np.cumsum([0, *(map(len, positions) if positions else [1] * len(sequences))])
        features = None
        for numbers in deal(lengths, world_size(), self.probe_tokens)[rank()]:
            activity.mark("forward pass")
            run = numbers.tolist() or [0]  # FSDP needs as many passes on every rank
            found = microbatch_features(self.parallel, run, sequences, positions)
            if features is None:
                features = found[0].new_zeros(int(rows[-1]), found[0].shape[1])
            for number, states in zip(numbers, found, strict=False):
                features[rows[number] : rows[number + 1]] = states
        assert features is not None
        return sum_over_ranks(features).cpu()


class BestScores:
    """Keeps the best evaluation so far, by one metric of the first set, and counts the worse ones since."""

    def __init__(self, metric: str, lower_is_better: bool, patience: int | None) -> None:
        self.metric, self.patience = metric, patience
        self.sign = -1 if lower_is_better else 1
        self.best: dict[str, Any] = {}
        self.misses = 0

    @classmethod
    def of_run(cls, inputs: Inputs) -> "BestScores | None":
        """Return a tracker of the metric that picks the best checkpoint, or None without one or an evaluation set."""
        first_set = next(iter(inputs.evaluation.values()), None)
        metric = None if first_set is None else inputs.task.deciding_metric(first_set)
        patience = inputs.config.task.patience if inputs.config.task else None
        return cls(metric, metric in inputs.task.lower_is_better, patience) if metric else None

    @property
    def has_run_out_of_patience(self) -> bool:
        """Whether to stop early: the last `patience` evaluations were all no better than the best."""
        return self.misses == self.patience

    def update(self, scores: Scores, step: int) -> bool:
        """Record an evaluation, and return whether it is the best. One that leaves the metric undefined is not."""
        sets = {name: {key: each[key] for key in each if key != "samples"} for name, each in scores.items()}
        first = next(iter(sets.values()))
        if self.metric not in first or (self.best and self.sign * (first[self.metric] - self.best[self.metric]) <= 0):
            self.misses += 1
            return False
        self.best, self.misses = {**first, "metric": self.metric, "step": step, "sets": sets}, 0
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "misses": self.misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.misses = state["best"], state["misses"]
