"""The loggers that come with flexbert. Each keeps one run for a run's folder, however often the job restarts."""

import os
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from flexbert.checkpoint.format import WANDB_ID_NAME
from flexbert.config.run import RunConfig
from flexbert.errors import FlexBertError, import_extra
from flexbert.registry import BUILT_IN, PLUG_INS, register
from flexbert.system.files import atomic_write
from flexbert.system.progress import phase
from flexbert.training.run import Callback, Run


class Tracker(Callback):
    """Sends each step's numbers together, under that step's number."""

    def __init__(self, **options: Any) -> None:
        self.options = options

    def send(self, step: int, metrics: dict[str, float]) -> None:
        raise NotImplementedError

    def after_step(self, run: Run) -> None:
        numbers = {key: value + 0 for key, value in run.metrics.items() if type(value) in (int, float, bool)}
        self.send(run.step, {key: value for key, value in numbers.items() if key not in ("step", "time")})

    def after_eval(self, run: Run) -> None:
        if "step" not in run.metrics:  # it is `eval_first`
            self.after_step(run)


@register("logger", "wandb")
class WandB(Tracker):
    """Weights & Biases."""

    def on_start(self, run: Run) -> None:
        wandb = import_extra("wandb", "wandb")
        given = {key: value for key, value in self.options.items() if value is not None and key != "init_kwargs"}
        identity = {"id": os.environ.get("WANDB_RUN_ID") or _run_id(run), "resume": "allow"}
        with phase("Connecting to W&B"):
            try:
                self.run = wandb.init(**{"name": run.config.run_name} | given | identity | self.options["init_kwargs"])
            except wandb.Error as error:
                raise FlexBertError(f"W&B did not start: {error} Log in, or set WANDB_MODE=offline.") from None
        self.run.config.update(run.config.to_dict(), allow_val_change=True)  # the layout may differ at each restart
        self.run.define_metric("*", step_metric="step")
        self._next_row = self.run.step

    def send(self, step: int, metrics: dict[str, float]) -> None:
        """W&B drops a row whose own number is not new. After a rollback those run ahead, so charts go by `step`."""
        row = max(step, self._next_row)
        self.run.log(metrics | {"step": step}, step=row, commit=True)
        self._next_row = row + 1

    def on_end(self, run: Run) -> None:
        self.run.finish()


@register("logger", "tensorboard")
class TensorBoard(Tracker):
    """TensorBoard's event files."""

    def on_start(self, run: Run) -> None:
        log_dir = self.options["log_dir"]
        self.folder = Path(log_dir) / run.config.run_name if log_dir else (run.folder or Path()) / "tensorboard"
        self._open(run.step)

    def _open(self, last_step: int) -> None:
        """Purging hides what was logged after the checkpoint that the run has gone back to."""
        writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
        self.writer = writer(str(self.folder), purge_step=last_step + 1 if last_step else 0, flush_secs=10)

    def after_rollback(self, run: Run) -> None:
        self.writer.close()
        self._open(run.step)

    def send(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)

    def on_end(self, run: Run) -> None:
        self.writer.close()


@register("logger", "mlflow")
class MLflow(Tracker):
    """MLflow. Its client sends from a thread, so that a step does not wait for the server."""

    def on_start(self, run: Run) -> None:
        self.mlflow = mlflow = import_extra("mlflow", "mlflow")
        options, identity = self.options, _run_id(run)
        with phase("Connecting to MLflow"):
            try:
                self.client = client = mlflow.MlflowClient(options["tracking_uri"])
                known = client.get_experiment_by_name(options["experiment_name"])
                experiment = known.experiment_id if known else client.create_experiment(options["experiment_name"])
                runs = client.search_runs([experiment], f"tags.flexbert_run = '{identity}'")
                name, tags = options["run_name"] or run.config.run_name, options["tags"] | {"flexbert_run": identity}
                self.id = (runs[0] if runs else client.create_run(experiment, tags=tags, run_name=name)).info.run_id
                client.update_run(self.id, "RUNNING")
                if not runs:  # MLflow refuses a new value for a parameter
                    settings = [mlflow.entities.Param(key, str(value)) for key, value in run.config.to_dict().items()]
                    client.log_batch(self.id, params=settings)
            except mlflow.MlflowException as error:
                raise FlexBertError(f"MLflow did not start: {error} Check loggers.mlflow.tracking_uri.") from None

    def send(self, step: int, metrics: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        rows = [self.mlflow.entities.Metric(name, value, now, step) for name, value in metrics.items()]
        self.client.log_batch(self.id, rows, synchronous=False)

    def on_end(self, run: Run) -> None:
        self.client.set_terminated(self.id, "FAILED" if isinstance(sys.exc_info()[1], Exception) else "FINISHED")


def _run_id(run: Run) -> str:
    if run.folder is None:
        return uuid.uuid4().hex[:12]
    if not (path := run.folder / WANDB_ID_NAME).exists():
        with atomic_write(path) as file:
            file.write(uuid.uuid4().hex[:12].encode())
    return path.read_text().strip()


def check_trackers_are_installed(config: RunConfig) -> None:
    for name in config.loggers.enabled().keys() & BUILT_IN["logger"].keys() - PLUG_INS["logger"].keys():
        import_extra(name, extra=name)
