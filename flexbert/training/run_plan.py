"""What this job will train: from which checkpoint, on which documents, at which rates, until when."""

import logging
from dataclasses import dataclass

from flexbert.checkpoint.history import data_history
from flexbert.checkpoint.start import Start
from flexbert.config.duration import Duration
from flexbert.config.run import RunConfig
from flexbert.config.timeline import Timeline
from flexbert.data.order.mixture import samples_in_an_epoch
from flexbert.data.order.phase import DataPhase
from flexbert.data.order.plan import Plan, sizes_of
from flexbert.data.sources import Sources
from flexbert.errors import UserError
from flexbert.optim.schedules import Schedule

log = logging.getLogger(__name__)


@dataclass
class RunPlan:
    start: Start
    phases: list[DataPhase]
    plan: Plan
    timeline: Timeline
    schedule: Schedule

    @property
    def is_finished(self) -> bool:
        return self.start.continued is not None and self.timeline.is_finished(self.start.continued.timestamp)


def plan_run(config: RunConfig, sources: Sources, start: Start, world_size: int) -> RunPlan:
    phases, unseen = data_history(config, sources, start, world_size)
    plan = Plan(sources, phases[-1], unseen)
    plan.samples(start.step + 1)  # the seek, which the loader's workers will inherit
    epoch = Duration(samples_in_an_epoch(config.train_loader.dataset, sizes_of(sources, plan.phase.order)), "sp")
    if any(line.epoch_size == line.order.epoch_limit for line in plan.lines):
        epoch = Duration(config.train_subset_num_batches, "ba")
    ended_early = start.resumes_itself and start.checkpoint and start.checkpoint.flexbert_state.get("ended_early")
    timeline = Timeline(config.max_duration, epoch, bool(ended_early))
    run_plan = RunPlan(start, phases, plan, timeline, Schedule(config.scheduler, timeline))
    if run_plan.is_finished and start.path and not _is_in_run_folder(start, config):
        raise UserError(
            f"{start.path} is already past max_duration ({config.max_duration}). "
            "Raise max_duration, or set reset_time: true to start a new stage."
        )
    if not config.task:
        _log_sources(plan)
    return run_plan


def _log_sources(plan: Plan) -> None:
    for line in plan.lines:
        meta = line.index.meta
        log.info(
            f"{plan.sources[line.source].origin}: {meta.documents:,} documents and {line.tokens:,} tokens an epoch; "
            f"the cut at {line.order.max_seq_len} leaves out {1 - line.tokens / meta.tokens:.1%}"
        )


def _is_in_run_folder(start: Start, config: RunConfig) -> bool:
    return bool(start.path and config.run_folder and start.path.resolve().parent == config.run_folder.resolve())
