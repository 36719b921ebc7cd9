"""Evaluation: one finite pass with fixed masks, in which every rank gets the same number of batches."""

import torch
from composer import Evaluator, Event, State
from composer.utils import dist

from flexbert.config.data import DEFAULT_SOURCE
from flexbert.config.run import RunConfig
from flexbert.config.timeline import Timeline, clocks_of_step
from flexbert.data.loader import Loader, RankBatches
from flexbert.data.order.plan import Plan, first_phase
from flexbert.training.inputs import Inputs
from flexbert.training.task import data_spec


def label_of(source: str) -> str:
    return "eval" if source == DEFAULT_SOURCE else f"eval/{source}"


def build_evaluators(
    config: RunConfig,
    inputs: Inputs,
    timeline: Timeline,
    device: torch.device,
    train_microbatch_size: int,
) -> list[Evaluator]:
    if config.eval_loader is None or not inputs.evaluation:
        return []

    def is_due(state: State, event: Event) -> bool:
        if event != Event.BATCH_END or state.previous_timestamp is None:
            return False
        before, now = clocks_of_step(state)
        return timeline.is_due(config.eval_interval, before, now) or timeline.is_finished(now)

    batch_size = config.global_eval_batch_size or config.global_train_batch_size
    microbatch_size = config.device_eval_microbatch_size
    if not isinstance(microbatch_size, int):
        microbatch_size = train_microbatch_size
    rank, world_size = dist.get_global_rank(), dist.get_world_size()
    evaluators = []
    for name, source in inputs.evaluation.items():
        plan = Plan({name: source}, first_phase(config.eval_loader, {name: source}, batch_size))
        collate = inputs.collator(config, plan, config.eval_loader)
        batches = RankBatches(plan, collate, microbatch_size, rank, world_size, one_pass=True)
        steps = range(1, plan.steps_in_one_pass() + 1)
        if config.eval_subset_num_batches > 0:
            steps = steps[: config.eval_subset_num_batches]
        loader = Loader(batches, steps, config.eval_loader, pin_memory=device.type == "cuda")
        spec = data_spec(loader, device, count_padding=False)
        evaluators.append(
            Evaluator(label=label_of(name), dataloader=spec, eval_interval=is_due, device_eval_microbatch_size=1)
        )
    return evaluators
