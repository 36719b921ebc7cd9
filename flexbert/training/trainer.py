"""Assembling Composer's trainer."""

import warnings
from collections.abc import Callable
from typing import Any, cast

from composer import Callback, Trainer
from composer.devices import Device
from composer.loggers import LoggerDestination
from composer.utils import dist

from flexbert.checkpoint.folder import RunFolder
from flexbert.config.run import RunConfig
from flexbert.data.loader import Loader, RankBatches, Steps
from flexbert.data.tokenizer import portable_files
from flexbert.finetune.examples import Examples
from flexbert.training.algorithms import build_algorithms
from flexbert.training.callbacks.agreement import Agreement
from flexbert.training.callbacks.marks import EvaluationProgress, Marks
from flexbert.training.callbacks.monitors import build_callbacks
from flexbert.training.callbacks.rehearsal import DryRun
from flexbert.training.callbacks.reporting import Reporter
from flexbert.training.callbacks.saving import Saver
from flexbert.training.callbacks.scoring import Scorer
from flexbert.training.callbacks.stepping import Stepping
from flexbert.training.callbacks.stopping import Stopper
from flexbert.training.callbacks.trackers import build_trackers
from flexbert.training.evaluation import build_evaluators
from flexbert.training.fsdp import parallelism_config
from flexbert.training.inputs import Inputs
from flexbert.training.optimizer import build_optimizer
from flexbert.training.ranks import on_rank_zero, precision_on
from flexbert.training.run_plan import RunPlan
from flexbert.training.task import Task, data_spec
from flexbert.watch.metrics_file import MetricsFile
from flexbert.watch.stop import StopRequests


def build_trainer(
    config: RunConfig,
    task: Task,
    inputs: Inputs,
    run_plan: RunPlan,
    folder: RunFolder | None,
    device: Device,
    stop: StopRequests,
) -> Trainer:
    place = device._device
    precision = precision_on(device, config)
    plan = run_plan.plan
    timeline = run_plan.timeline
    assert place is not None
    collate = inputs.collator(config, plan, config.train_loader)
    rehearsal = DryRun(collate, plan.phase.order.max_seq_len, place, precision)
    microbatch_size = rehearsal.microbatch_size(config, device.module_to_device(task))
    batches = RankBatches(plan, collate, microbatch_size, dist.get_global_rank(), dist.get_world_size())
    loader = Loader(
        batches, Steps(run_plan.start.step + 1, config.skip_steps), config.train_loader, device.name == "gpu"
    )

    agreement = Agreement(stop)
    reporter = Reporter(config, task.architecture, plan, timeline, agreement)
    loggers = _start_logging(config, reporter, folder, run_plan.start.step)
    saver = scorer = None
    if folder:
        extras = _extras(config, task, inputs, run_plan)
        saver = Saver(folder, config.save_interval, timeline, agreement, extras, before_save=reporter.flush)
    if config.task:
        sets = cast(dict[str, Examples], inputs.evaluation)
        scorer = Scorer(config.task, sets, config.model.architecture.num_labels, timeline, saver)
    # The order matters: a step is measured, then recorded, then saved, and only then may the run stop.
    callbacks: list[Callback | None] = [
        Marks(),
        rehearsal,
        Stepping(plan, run_plan.schedule),
        agreement,
        EvaluationProgress(),
        *build_callbacks(config.callbacks),
        scorer,
        reporter if loggers else None,
        saver,
        Stopper(agreement, timeline),
    ]

    warnings.filterwarnings("ignore", "Specified `eval_interval|The memory monitor only works")
    return Trainer(
        run_name=config.run_name,
        seed=config.seed,
        model=task,
        device=device,
        precision=precision,
        parallelism_config=parallelism_config(config, device),
        dist_timeout=config.dist_timeout,
        optimizers=build_optimizer(config.optimizer, task, sharded=config.fsdp_config is not None),
        max_duration=str(timeline.end),
        train_dataloader=data_spec(loader, place, config.count_padding_tokens),
        eval_dataloader=build_evaluators(config, inputs, timeline, place, microbatch_size) or None,
        device_train_microbatch_size=1,  # not used: the loader has already split each batch
        accumulate_train_batch_on_tokens=True,
        spin_dataloaders=False,
        algorithms=build_algorithms(config, task, timeline),
        callbacks=[callback for callback in callbacks if callback],
        loggers=loggers,
        progress_bar=False,
        python_log_level=config.python_log_level,
    )


def _start_logging(
    config: RunConfig, reporter: Reporter, folder: RunFolder | None, last_step: int
) -> list[LoggerDestination]:
    """A collective. Only rank 0 gets any loggers."""
    loggers: list[LoggerDestination] = []

    def start() -> None:
        reporter.file = MetricsFile(folder.path, last_step) if folder else None
        loggers.extend([reporter.collector, *build_trackers(config, last_step)])

    on_rank_zero(start)
    return loggers


def _extras(config: RunConfig, task: Task, inputs: Inputs, run_plan: RunPlan) -> Callable[[int], dict[str, Any]]:
    """What our checkpoints hold besides Composer's state. Only the model's description can change during a run."""
    tokenizer = portable_files(inputs.tokenizer) if inputs.tokenizer.is_fast else {}
    fixed = {"config": config.to_dict(), "eras": [phase.to_dict() for phase in run_plan.phases], "tokenizer": tokenizer}
    return lambda step: {**fixed, "cursors": run_plan.plan.cursors_after(step), "model": task.description()}
