"""Resolve and check all stages of a recipe, also those whose starting checkpoint has yet to be trained."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from flexbert.checkpoint.format import Checkpoint, RunDescription, SavedState
from flexbert.checkpoint.remote import fetch
from flexbert.checkpoint.start import choose_start
from flexbert.config.run import RunConfig
from flexbert.config.stages import Stage, stages_left
from flexbert.convert.read import from_checkpoint, read_model
from flexbert.convert.stored import check_weights, weights_digest
from flexbert.convert.warm_start import adopt_weights, grow
from flexbert.errors import UserError
from flexbert.system.progress import only_warnings_and_progress
from flexbert.system.ranks import gather
from flexbert.system.remote import Remote, is_url
from flexbert.training.checks import check_run
from flexbert.training.modeling import new_model
from flexbert.training.resolve import ResolvedRun, open_inputs, resolve_run
from flexbert.training.step import Stopped
from flexbert.training.trackers import check_trackers_are_installed
from flexbert.watch import metrics_file
from flexbert.watch.stop import StopRequests

log = logging.getLogger(__name__)


def resolve_stages(stages: list[Stage], world_size: int) -> Iterator[tuple[Stage, ResolvedRun]]:
    """Yield each stage with its checked run. A finished stage whose data or checkpoints are gone is left out."""
    yield from finished_stages(stages, world_size)
    expected = None
    for stage in stages_left(stages):
        with _checking(stage):
            inputs = open_inputs(stage.config, expected)
            run = resolve_run(inputs, choose_start(inputs.config, verify=False, expected=expected), world_size)
            check_weights_fit(run, expected)
            check_run(run)
        yield stage, run
        expected = expected_end(run) if stage is not stages[-1] else None


def check_stages(stages: list[Stage], world_size: int) -> None:
    """Raise a `UserError` if any stage would be refused when its turn came."""
    for stage, run in resolve_stages(stages, world_size):
        check_trackers_are_installed(stage.config)
        if not run.start.resumes_itself:
            with _naming_in_errors(stage):
                run.inputs.task.setup(_model_without_weights(run), run.config)  # which opens a teacher, say


def finished_stages(stages: list[Stage], world_size: int) -> Iterator[tuple[Stage, ResolvedRun]]:
    """Yield the stages before the last one that has begun. Raise unless that one started from what they now give."""
    current = stages_left(stages)[0]
    done = stages[: stages.index(current)]
    fix = f"To train it again, move away the folders of the stages after it, such as {current.config.save_folder}."
    for stage in done:
        with _checking(stage):
            run = _resolve_finished(stage, world_size)
            if not (run.is_finished if run else _has_logged_its_end(stage.config)):
                raise UserError(f"It has not reached its max_duration, but stage {current.name} has begun. {fix}")
            if run:
                check_run(run)
        if run:
            yield stage, run
    if done and done[-1].has_begun and current.config.load_path in (None, done[-1].config.save_folder):
        checkpoint = choose_start(current.config, verify=False).checkpoint
        began_from = checkpoint and checkpoint.saved and checkpoint.saved.run.input_digests.get("weights")
        if began_from and began_from != weights_digest(read_model(str(done[-1].config.save_folder)).weights):
            raise UserError(
                f"Stage {current.name} began from other weights than those that stage {done[-1].name} now ends with. "
                f"To train it again, move away {current.config.save_folder}."
            )


def _resolve_finished(stage: Stage, world_size: int) -> ResolvedRun | None:
    """Return a past stage's run, or None if its checkpoints or its data have been deleted since."""
    if not stage.has_begun:
        log.warning(f"{stage.config.save_folder} holds no checkpoint, so its settings cannot be checked.")
        return None
    try:
        inputs = open_inputs(stage.config)
    except UserError as error:
        log.warning(f"The settings of stage {stage.name} cannot be checked: {error}")
        return None
    return resolve_run(inputs, choose_start(inputs.config, verify=False), world_size)


def _has_logged_its_end(config: RunConfig) -> bool:
    """Return whether the run's metrics.jsonl, fetched first if it is remote, reaches `max_duration`."""
    folder, url = config.run_folder, config.save_folder
    if folder and url and is_url(url) and metrics_file.NAME in (entries := Remote(url).listing()):
        fetch(Remote(url), entries, metrics_file.NAME, folder)
    return bool(folder and next(metrics_file.read_backwards(folder), {}).get("done", 0) >= 1)


def _model_without_weights(run: ResolvedRun) -> torch.nn.Module:
    with torch.device("meta"):
        return new_model(run.inputs)


def expected_end(run: ResolvedRun) -> Checkpoint | None:
    """Return the checkpoint that the run will end with, holding its weights' shapes only. None if it exists already."""
    if run.is_finished:
        return None
    inputs, end = run.inputs, run.clocks.end
    weights = _model_without_weights(run).state_dict(prefix="model.")
    model = inputs.stored_model().description()
    description = RunDescription(run.config.to_dict(), model, inputs.tokenizer_files, run.phases, {})
    saved = SavedState(description, finished=True, cursors=run.plan.cursors_after(end.step))
    state = {"model": weights, "timestamp": {"Timestamp": end.to_timestamp(0)}, "flexbert": saved.to_dict()}
    return Checkpoint(Path(str(run.config.run_folder), "latest-rank0.pt"), state)


def expected_start(stages: list[Stage], world_size: int) -> Checkpoint | None:
    """Return the checkpoint that the last of these stages will start from. None if it needs none, or that exists."""
    if len(stages) == 1 or stages[-1].has_begun:
        return None
    *_, (_, previous) = resolve_stages(stages[:-1], world_size)
    return expected_end(previous)


def check_weights_fit(run: ResolvedRun, expected: Checkpoint | None) -> None:
    """Raise unless the run's model can start from its checkpoint, or from the `expected` end of the stage before."""
    inputs, start, growth = run.inputs, run.start, run.config.init_from_checkpoint
    if not (start.checkpoint or expected):
        return
    model = _model_without_weights(run)
    if start.checkpoint:
        check_weights(model, start.checkpoint.weights, start.path)
    elif expected and growth:
        inputs.check_tokenizer_of(from_checkpoint(expected), "Set model.tokenizer_name to that one.")
        grow(expected.weights, model.state_dict(), inputs.model_config, growth.mode)
    elif inputs.pretrained and not inputs.hf_config:
        adopt_weights(model, inputs.pretrained, inputs.tokenizer, inputs.task.added_modules)


def stop_if_asked(stage: Stage, stop: StopRequests) -> None:
    """Raise `Stopped` if any rank was asked to stop while the previous stage was ending. Call it on all ranks."""
    if codes := [code for code in gather(stop.code) if code]:
        raise Stopped(f"The job stopped before stage {stage.name}. Start it again to go on.", max(codes))


@contextmanager
def _checking(stage: Stage) -> Iterator[None]:
    """Log the stage's name and then only warnings, since the rest is logged when it starts. A lone run logs all."""
    if not stage.name:
        yield
        return
    log.info(f"Checking stage {stage.name}")
    with _naming_in_errors(stage), only_warnings_and_progress():
        yield


@contextmanager
def _naming_in_errors(stage: Stage) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Stage {stage.name}: {error}") from error
