"""Training until the end, or until a stop is asked for; and stopping in good order."""

from composer import Callback, Event, Logger, State, Trainer
from composer.utils import dist

from flexbert.config.timeline import Timeline
from flexbert.data.loader import Loader
from flexbert.errors import ExitCode, FlexBertError
from flexbert.progress import activity
from flexbert.training.callbacks.agreement import Agreement
from flexbert.watch import slurm


class Stopped(FlexBertError):
    label = "stopped"

    def __init__(self, message: str, code: ExitCode) -> None:
        super().__init__(message)
        self.exit_code = code


class Stopper(Callback):
    """Comes last among the callbacks. A stop skips or cuts short the step's evaluation, unless it is the final one."""

    def __init__(self, agreement: Agreement, timeline: Timeline) -> None:
        self.agreement = agreement
        self.timeline = timeline

    def batch_end(self, state: State, logger: Logger) -> None:
        has_trained = state.previous_timestamp is not None
        if self.agreement.stop and has_trained and not self.timeline.is_finished(state.timestamp.state_dict()):
            requeues = self.agreement.stop == ExitCode.STOPPED and slurm.stop_file()
            then = "Its job requeues itself, unless it was cancelled." if requeues else "Start it again to go on."
            message = f"The run stopped after step {state.timestamp.batch.value}. {then}"
            raise Stopped(message, self.agreement.stop)

    eval_batch_end = batch_end


def fit(trainer: Trainer, eval_first: bool) -> None:
    """Train to the end, or to a requested stop and its checkpoint."""
    loaders = [trainer.state.dataloader, *(evaluator.dataloader.dataloader for evaluator in trainer.state.evaluators)]
    stopped = None
    try:
        try:
            if eval_first and trainer.state.evaluators:
                trainer.eval()
            trainer.fit()
        except Stopped as stop:
            stopped = stop
            trainer.engine.run_event(Event.BATCH_CHECKPOINT)
    except FlexBertError:
        _close(trainer, loaders)
        raise
    _close(trainer, loaders)
    dist.barrier()  # or a launcher might kill rank 0, for another's exit code, while it is still logging
    if stopped:
        raise stopped


def _close(trainer: Trainer, loaders: list) -> None:
    activity.stage = "save"
    activity.mark("closing the loaders and logs")
    for loader in loaders:
        assert isinstance(loader, Loader)
        loader.close()
    trainer.engine.close()
