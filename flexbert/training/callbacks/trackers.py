"""Experiment trackers. They run on rank 0."""

import os
import uuid
from pathlib import Path
from typing import Any

from composer import Logger, State
from composer.loggers import LoggerDestination

from flexbert.checkpoint.format import WANDB_ID_NAME
from flexbert.config.monitoring import TensorBoardOptions, WandBOptions
from flexbert.config.run import RunConfig
from flexbert.errors import FlexBertError, import_extra
from flexbert.files import atomic_write
from flexbert.progress import phase


class Tracker(LoggerDestination):
    """Sends each step's figures together, under that step's number."""

    def __init__(self) -> None:
        self._pending: dict[str, Any] = {}

    def send(self, step: int, metrics: dict[str, Any]) -> None:
        raise NotImplementedError

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        self._pending |= metrics

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        pending, self._pending = self._pending, {}
        self.send(state.timestamp.batch.value, pending)

    eval_standalone_end = batch_checkpoint


class WandB(Tracker):
    """One W&B run for each run folder, however often the job restarts."""

    def __init__(self, options: WandBOptions, config: RunConfig) -> None:
        super().__init__()
        wandb = import_extra("wandb", "wandb")
        arguments = {"name": config.run_name, **options.model_dump(exclude_none=True, exclude={"init_kwargs"})}
        arguments |= {"id": os.environ.get("WANDB_RUN_ID") or _run_id(config), "resume": "allow"}
        with phase("Connecting to W&B"):
            try:
                self.run = wandb.init(**arguments | options.init_kwargs)
            except wandb.Error as error:
                raise FlexBertError(f"W&B did not start: {error} Log in, or set WANDB_MODE=offline.") from None
        self.run.config.update(config.to_dict(), allow_val_change=True)  # the layout may differ at each restart
        self._first_new_step = self.run.step

    def send(self, step: int, metrics: dict[str, Any]) -> None:
        if step >= self._first_new_step:  # W&B already has the steps between the checkpoint and the kill
            self.run.log(metrics, step=step, commit=True)

    def close(self, state: State, logger: Logger) -> None:
        self.run.finish()


class TensorBoard(Tracker):
    def __init__(self, options: TensorBoardOptions, config: RunConfig, last_step: int) -> None:
        super().__init__()
        writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
        folder = (config.run_folder or Path()) / "tensorboard"
        if options.log_dir:
            folder = Path(options.log_dir) / config.run_name
        # Purging hides what was logged between the checkpoint and the kill.
        self.writer = writer(str(folder), purge_step=last_step + 1 if last_step else 0, flush_secs=10)

    def send(self, step: int, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)

    def close(self, state: State, logger: Logger) -> None:
        self.writer.close()


def _run_id(config: RunConfig) -> str:
    if config.run_folder is None:
        return uuid.uuid4().hex[:12]
    path = config.run_folder / WANDB_ID_NAME
    if not path.exists():
        with atomic_write(path) as file:
            file.write(uuid.uuid4().hex[:12].encode())
    return path.read_text().strip()


def check_trackers_are_installed(config: RunConfig) -> None:
    for name in config.loggers.enabled():
        import_extra(name, extra=name)


def build_trackers(config: RunConfig, last_step: int) -> list[Tracker]:
    chosen, trackers = config.loggers, list[Tracker]()
    if chosen.wandb:
        trackers.append(WandB(chosen.wandb, config))
    if chosen.tensorboard:
        trackers.append(TensorBoard(chosen.tensorboard, config, last_step))
    return trackers
