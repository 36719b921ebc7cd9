"""What this job will train: from which checkpoint, on which documents, at which rates, until when."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flexbert import registry
from flexbert.checkpoint.history import data_history
from flexbert.checkpoint.start import Start
from flexbert.config.data import DEFAULT_SOURCE
from flexbert.config.duration import Duration
from flexbert.config.run import RunConfig
from flexbert.config.timeline import Clock, Timeline
from flexbert.data.batch import StepBatch
from flexbert.data.order.mixture import samples_in_an_epoch
from flexbert.data.order.phase import DataPhase
from flexbert.data.order.plan import Plan, sizes_of
from flexbert.data.sources import Sources
from flexbert.errors import UserError
from flexbert.optim.schedules import Schedule

log = logging.getLogger(__name__)

_SOURCES_LISTED = 20


@dataclass
class RunPlan:
    """It follows from the config and the checkpoint alone, so every rank works out the same."""

    start: Start
    phases: list[DataPhase]
    plan: Plan
    timeline: Timeline
    schedule: Callable[[Clock], float]
    ended_early: bool

    @property
    def is_finished(self) -> bool:
        last = self.start.continued
        return last is not None and (self.ended_early or Clock.from_timestamp(self.timeline, last.timestamp).done >= 1)

    def stage_at(self, step: int, config: RunConfig, *learning: Any) -> list[Any]:
        """It changes where the config gives the loss a reason to: at another mixture, masking rate or objective.

        `learning` is what else changes how the run learns, such as the objective's own stage.
        """
        phase, corpus = self.plan.phase, config.train_loader.corpus
        position = phase.position_after(step - 1)
        changes = sum(change.at <= position for change in corpus.schedule) if corpus else 0
        data = [phase.steps_before, changes, corpus and corpus.mlm_probability]
        return [*data, config.chosen_objective.name, *filter(None, learning)]

    def clock_after(self, clock: Clock, batch: StepBatch, count_padding: bool) -> Clock:
        phase = self.plan.phase
        tokens = phase.batch_size_at(batch.step) * phase.order.max_seq_len if count_padding else batch.global_tokens
        return clock.after(batch.step, batch.global_samples, tokens, int(self.plan.epochs_after(batch.step)))


def plan_run(config: RunConfig, sources: Sources, start: Start, world_size: int) -> RunPlan:
    phases, unseen = data_history(config, sources, start, world_size)
    plan = Plan(sources, phases[-1], unseen)
    plan.samples(start.step + 1)  # the seek, which the loader's workers will inherit
    sizes, corpus = sizes_of(sources, plan.phase.order), config.train_loader.corpus
    epoch = Duration(samples_in_an_epoch(corpus, sizes) if corpus else sizes[DEFAULT_SOURCE].samples, "sp")
    if any(line.epoch_size == line.order.epoch_limit for line in plan.lines):
        epoch = Duration(config.train_subset_num_batches, "ba")
    ended_early = start.resumes_itself and start.checkpoint and start.checkpoint.flexbert_state.get("ended_early")
    timeline = Timeline(config.max_duration, epoch)
    schedule = registry.build("scheduler", config.scheduler.name, config.scheduler.arguments())
    if isinstance(schedule, Schedule):
        schedule(Clock(timeline))  # so that a mistake shows before the model is built
    run_plan = RunPlan(start, phases, plan, timeline, schedule, bool(ended_early))
    if run_plan.is_finished and start.path and not start.is_in(config.run_folder):
        raise UserError(
            f"{start.path} is already past max_duration ({config.max_duration}). "
            "Raise max_duration, or set reset_time: true to start a new stage."
        )
    if not config.task:
        _log_sources(plan)
    return run_plan


def _log_sources(plan: Plan) -> None:
    groups = [(plan.sources[line.source].origin, [line]) for line in plan.lines]
    for name, lines in groups if len(groups) <= _SOURCES_LISTED else [(f"{len(groups):,} sources", plan.lines)]:
        documents, tokens = sum(line.index.meta.documents for line in lines), sum(line.tokens for line in lines)
        left_out = 1 - tokens / sum(line.index.meta.tokens for line in lines)
        log.info(
            f"{name}: {documents:,} documents and {tokens:,} tokens an epoch; "
            f"the cut at {plan.phase.order.max_seq_len} leaves out {left_out:.1%}"
        )
