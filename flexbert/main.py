"""The story of a run: config, data, starting point, model, trainer, training."""

import logging
import sys
from collections.abc import Sequence

from flexbert.config.load import load_config
from flexbert.config.run import RunConfig
from flexbert.errors import ExitCode, FlexBertError, UserError, exit_on_error
from flexbert.progress import log_to_stderr, phase
from flexbert.startup import quick_imports, shorten_openmp_spinning
from flexbert.watch import slurm
from flexbert.watch.watchdog import Watchdog

log = logging.getLogger("flexbert.main")


def main(arguments: Sequence[str]) -> None:
    log_to_stderr()
    shorten_openmp_spinning()
    with exit_on_error():
        try:
            if not arguments or arguments[0].startswith("-"):
                raise UserError("Name a config: composer train.py CONFIG.yaml [key=value ...]")
            config = load_config(arguments[0], arguments[1:])
            with Watchdog(config) as watchdog:
                train(config, watchdog)
        except FlexBertError as error:
            slurm.record_exit(error.exit_code)
            raise
    slurm.record_exit(ExitCode.FINISHED)


def train(config: RunConfig, watchdog: Watchdog) -> None:
    # Imported here, so that a mistake in the config shows at once, and a slow filesystem is named.
    with phase("Importing torch and Composer"), quick_imports():
        from composer.utils import dist

        from flexbert.checkpoint.remote_folder import run_folder_of
        from flexbert.checkpoint.start import choose_start
        from flexbert.training.callbacks.stopping import fit
        from flexbert.training.inputs import open_inputs
        from flexbert.training.modeling import build_task
        from flexbert.training.ranks import connect, disconnect, on_rank_zero
        from flexbert.training.restoring import restore
        from flexbert.training.run_plan import plan_run
        from flexbert.training.trainer import build_trainer
    watchdog.stop.take_signals()

    # Before connecting, so that no collective times out while an index is built.
    inputs = open_inputs(config)
    device = connect(config)

    folder = run_folder_of(config)
    with phase("Finding the starting point"):
        if folder:
            on_rank_zero(folder.lock)
        start = on_rank_zero(lambda: choose_start(config))
        run_plan = plan_run(config, inputs.train, start, dist.get_world_size())
        if folder:
            on_rank_zero(lambda: folder.set_aside_later_checkpoints(start.step, start.path, config.save_overwrite))
    if run_plan.is_finished:
        log.info(f"This run has already finished: step {start.step} is at or past max_duration, {config.max_duration}.")
        return
    if folder:
        watchdog.own_the_run()

    with phase("Building the model"):
        task = build_task(config, inputs, start, device)
    with phase("Building the trainer"):
        trainer = build_trainer(config, task, inputs, run_plan, folder, device, watchdog.stop)
        restore(trainer.state, start)

    log.info(f"Training from step {start.step + 1} until {run_plan.timeline}")
    fit(trainer, eval_first=config.eval_first and not start.resumes_itself)
    disconnect()
    log.info(f"Finished at step {trainer.state.timestamp.batch.value}.")


if __name__ == "__main__":
    main(sys.argv[1:])
