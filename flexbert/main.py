"""The story of a run: config, data, starting point, model, trainer, training."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

from flexbert.config.run import RunConfig
from flexbert.config.stages import Stage, load_stages, stages_left
from flexbert.errors import ExitCode, FlexBertError, UserError, exit_on_error
from flexbert.system.progress import log_to_stderr, phase
from flexbert.system.startup import quick_imports, set_library_defaults
from flexbert.watch import slurm
from flexbert.watch.metrics_file import read_backwards
from flexbert.watch.watchdog import Watchdog

if TYPE_CHECKING:
    from flexbert.training.run import Callback, Run

log = logging.getLogger("flexbert.main")


def train(
    config: str | os.PathLike[str] | Mapping[str, Any], *overrides: str, callbacks: Sequence["Callback"] = ()
) -> "Run":
    """Train, and return the run. It raises errors and never exits, so it suits a notebook.

    Args:
        config: A YAML file, or its content. Of a recipe, all stages are trained, and the last one is returned.
        overrides: Changes to the config, each as `key=value`.
        callbacks: More callbacks, beside those that the config names.
    """
    if not log.hasHandlers():
        log_to_stderr()
    set_library_defaults()
    return run_stages(load_stages(config, overrides), callbacks, owns_process=False)


def main(
    arguments: Sequence[str], content: Mapping[str, Any] | None = None, callbacks: Sequence["Callback"] = ()
) -> None:
    """Train as a batch job: a stall ends the process, and its exit code tells what happened.

    Args:
        arguments: The config's file, then `key=value` overrides.
        content: The config itself, in place of a file.
        callbacks: More callbacks, beside those that the config names.
    """
    log_to_stderr()
    set_library_defaults()
    with exit_on_error():
        try:
            if not content and (not arguments or arguments[0].startswith("-")):
                raise UserError("Name a config: composer train.py CONFIG.yaml [key=value ...]")
            run_stages(load_stages(content or arguments[0], arguments[1:]), callbacks, owns_process=True)
        except FlexBertError as error:
            slurm.record_exit(error.exit_code)
            raise
    slurm.record_exit(ExitCode.FINISHED)


def run_stages(stages: list[Stage], callbacks: Sequence["Callback"], owns_process: bool) -> "Run":
    """Train the stages that are left, one after another, and return the last run. Call it on all ranks."""
    left, watchdog = stages_left(stages), None
    while True:
        stage, is_first = left.pop(0), watchdog is None
        with Watchdog(stage.config, owns_process, earlier=watchdog) as watchdog:
            # Only now, so that a mistake in the config shows at once, and a slow filesystem is named.
            with phase("Importing torch"), quick_imports() if owns_process and is_first else nullcontext():
                import flexbert.training.trainer  # noqa: F401
                from flexbert.training.memory import release_memory
                from flexbert.training.parallel import disconnect
                from flexbert.training.stages import check_stages, stop_if_asked

            if not is_first:
                stop_if_asked(stage, watchdog.stop)
                release_memory()
            elif len(stages) > 1 and not slurm.is_requeued():  # or its first attempt has checked them
                check_stages(stages, int(os.environ.get("WORLD_SIZE", 1)))
            if stage.name:
                number = len(stages) - len(left)
                log.info(f"Stage {number} of {len(stages)}: {stage.name}, in {stage.config.save_folder}")
            result = run(stage.config, watchdog, callbacks)
            if not (left and result.is_finished):
                if owns_process:
                    disconnect()
                return result
            del result  # and with it the model, whose memory the next stage needs


def run(config: RunConfig, watchdog: Watchdog, callbacks: Sequence["Callback"] = ()) -> "Run":
    """Resolve the run, build its trainer, restore its checkpoint, and train. Call it on all ranks.

    A run that has already finished is returned with its saved weights, and nothing is trained.
    """
    from flexbert.checkpoint.remote import run_folder_of
    from flexbert.checkpoint.start import choose_start
    from flexbert.system.ranks import on_rank_zero, world_size
    from flexbert.training.checks import check_run
    from flexbert.training.memory import explaining_out_of_memory
    from flexbert.training.modeling import build_learner
    from flexbert.training.parallel import connect
    from flexbert.training.resolve import open_inputs, resolve_run
    from flexbert.training.run import Run
    from flexbert.training.trackers import check_trackers_are_installed
    from flexbert.training.trainer import Trainer

    check_trackers_are_installed(config)
    inputs = open_inputs(config)  # before connecting, so that no collective times out while an index is built
    config = inputs.config
    device = connect(config)

    with ExitStack() as cleanup:
        folder = run_folder_of(config)
        with phase("Finding the starting point"):
            if folder:
                cleanup.callback(folder.unlock)
                on_rank_zero(folder.lock)
            start = on_rank_zero(lambda: choose_start(config))
            resolved = resolve_run(inputs, start, world_size())
            on_rank_zero(lambda: check_run(resolved))
            if folder:
                on_rank_zero(lambda: folder.set_aside_later_checkpoints(start.step, start.path, config.save_overwrite))

        last = start.checkpoint
        if resolved.is_finished and last and folder:
            why = (
                "where it stopped early" if resolved.ended_early else f"at or past max_duration, {config.max_duration}"
            )
            log.info(f"This run has already finished: step {last.step} is {why}.")
            model = build_learner(resolved, device).model
            model.load_state_dict(last.weights)
            metrics = next(read_backwards(folder.path), {})
            tokens, model = last.timestamp["token"], model.to(device).eval()
            return Run(resolved.config, model, folder.path, last.step, tokens, metrics, is_finished=True)
        if folder:
            watchdog.own_the_run()

        with phase("Building the model"):
            learner = build_learner(resolved, device)
        with phase("Building the trainer"), explaining_out_of_memory(config, has_run_before=start.resumes_itself):
            trainer = Trainer(resolved, learner, device, folder, watchdog.stop, callbacks)
            trainer.restore(start)
        if folder:
            on_rank_zero(lambda: folder.write_config(resolved.description.config))

        log.info(f"Training from step {start.step + 1} until {resolved.timeline}")
        trainer.fit(eval_first=config.eval_first and not start.resumes_itself)
    log.info(f"{'Finished' if trainer.state.is_finished else 'A callback stopped the run'} at step {trainer.run.step}.")
    trainer.run.model.eval()
    trainer.run.is_finished = trainer.state.is_finished
    return trainer.run


if __name__ == "__main__":
    main(sys.argv[1:])
