"""The built-in loggers: W&B, TensorBoard and MLflow. None can end or hold up a run that has begun."""

import logging
import os
import queue
import re
import sys
import threading
import time
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

from flexbert.checkpoint.format import WANDB_ID_NAME
from flexbert.config.run import RunConfig
from flexbert.config.task import Names
from flexbert.errors import UserError, import_extra, is_outage, summarize
from flexbert.redact import redact
from flexbert.registry import BUILT_IN, PLUG_INS, register
from flexbert.system.files import atomic_write
from flexbert.system.progress import activity, phase
from flexbert.training.run import Callback, Run

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 20.0  # the longest wait for a tracker: before a run's first step, and at the end of a job
MAX_UNSENT_ROWS = 10_000
_ROWS_PER_REQUEST = 200

Outcome = Literal["finished", "interrupted", "failed"]


class Row(NamedTuple):
    """A step's metrics. A row without metrics says that the run has rolled back to `step`."""

    step: int
    metrics: dict[str, float]
    time: float


class Tracker(Callback):
    """A logger whose `connect`, `send` and `close` run in a thread, so that training never waits for them.

    While the service is down, the newest `MAX_UNSENT_ROWS` rows wait in memory, and the thread keeps trying.
    """

    title = ""
    module = ""
    extra = ""
    advice = ""

    def connect(self, run: Run) -> None:
        """Open the service's run. Every job of one training run must get the same one."""
        raise NotImplementedError

    def send(self, rows: list[Row]) -> None:
        """Send rows, oldest first. After an outage, it is called again with the same rows."""
        raise NotImplementedError

    def close(self, outcome: Outcome) -> None:
        """Tell the service how the job ended."""
        raise NotImplementedError

    def abandon(self) -> None:
        """Called at the end of a job if `close` did not succeed in time."""

    def on_start(self, run: Run) -> None:
        """Start the sending thread, and wait briefly for it to connect."""
        self.library = import_extra(self.module, self.extra)
        self.run_id, self.first_step = _run_id(run), run.step + 1
        self._is_closed, self._is_checking = False, run.step == 0
        self._unsent: deque[Row] = deque(maxlen=MAX_UNSENT_ROWS)
        self._outcome: Outcome | None = None
        self._has_work = threading.Event()
        self._has_ended = threading.Event()
        self._connection_errors: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._send_loop, args=[run], name=self.title, daemon=True)
        self._thread.start()
        self._wait_for_connection()

    def after_step(self, run: Run) -> None:
        """Queue the step's numeric metrics for the sending thread."""
        numbers = {key: value + 0 for key, value in run.metrics.items() if type(value) in (int, float, bool)}
        metrics = {key: value for key, value in numbers.items() if key not in ("step", "time")}
        if metrics:
            self._queue_row(Row(run.step, metrics, time.time()))

    def after_eval(self, run: Run) -> None:
        if "step" not in run.metrics:  # `eval_first` has no step of its own
            self.after_step(run)

    def after_rollback(self, run: Run) -> None:
        self._queue_row(Row(run.step, {}, time.time()))

    def on_end(self, run: Run) -> None:
        """Wait up to `PATIENCE_SECONDS` for the thread to send what is queued and close; else warn and give up."""
        if sys.exc_info()[1]:
            self._end("failed")
        elif activity.asked_to_stop and run.metrics.get("done", 0) < 1:
            self._end("interrupted")
        else:
            self._end("finished")
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(0.2)
            activity.ticks += 1  # this wait has its own limit, so it is no stall
        if not self._is_closed:
            log.warning(f"{self.title} does not answer, so it may lack the last steps. metrics.jsonl has them all.")
            self.abandon()

    def _wait_for_connection(self) -> None:
        """Wait a while for the first attempt to connect. Before a run's first step, raise if it is refused.

        A resumed run waits too, briefly: a loader worker that is forked during the client's imports could deadlock.
        """
        deadline = time.monotonic() + (PATIENCE_SECONDS if self._is_checking else PATIENCE_SECONDS / 4)
        with phase(f"Connecting to {self.title}") as connecting:
            while self._connection_errors.empty() and time.monotonic() < deadline:
                time.sleep(0.01)
                connecting.advance()
        may_refuse, self._is_checking = self._is_checking, False
        if self._connection_errors.empty():
            log.warning(f"{self.title} has not answered yet. Training starts, and its metrics follow when it does.")
            return
        error = self._connection_errors.get()
        if may_refuse and error and not self.is_outage(error):
            self._end("failed")
            raise UserError(f"{self.title} did not start ({summarize(error)}). {self.advice}")

    def is_outage(self, error: Exception) -> bool:
        """Return whether a call that raised `error` may succeed later."""
        return is_outage(error)

    def _queue_row(self, row: Row) -> None:
        self._unsent.append(row)
        self._has_work.set()

    def _end(self, outcome: Outcome) -> None:
        """Tell the sending thread how the job ended, so that it sends what is queued and closes."""
        self._outcome = outcome
        self._has_ended.set()
        self._has_work.set()

    def _send_loop(self, run: Run) -> None:
        """Connect, send rows until the job ends, and close. What fails at the end is not tried again."""
        is_connected, failures = False, 0
        rows: list[Row] = []
        while True:
            self._has_work.clear()
            outcome = self._outcome  # read before the rows, so that none is left behind
            try:
                if not is_connected:
                    self.connect(run)
                    is_connected = True
                    self._connection_errors.put(None)
                rows = rows or [self._unsent.popleft() for _ in range(min(len(self._unsent), _ROWS_PER_REQUEST))]
                if rows:
                    self.send(rows)
                    rows, failures = [], 0
                elif outcome:
                    self.close(outcome)
                    self._is_closed = True
                    return
                else:
                    self._has_work.wait()
            except Exception as error:
                failures += 1
                if failures == 1:
                    if not self._is_checking or self.is_outage(error):
                        log.warning(f"{self.title} failed ({summarize(error)}). Training does not depend on it.")
                    self._connection_errors.put(error)
                if rows and not self.is_outage(error):
                    rows = []  # the service would refuse them again
                elif outcome:
                    return
                else:
                    self._has_ended.wait(2 ** min(failures - 1, 8))


@register("logger", "wandb")
@dataclass(eq=False)
class WandB(Tracker):
    """Logs to Weights & Biases, as one run across restarts.

    Args:
        project: The W&B project.
        entity: The W&B user or team that owns the project.
        group: The W&B group to put the run in.
        name: The run's name; `run_name` by default.
        tags: The run's tags.
        init_kwargs: Further arguments of `wandb.init`.
    """

    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: Names | None = None
    init_kwargs: dict[str, Any] | None = None

    no_effect = frozenset({"log_artifacts", "rank_zero_only"})
    title, module, extra = "W&B", "wandb", "wandb"
    advice = "Log in, check loggers.wandb, or set WANDB_MODE=offline."

    def connect(self, run: Run) -> None:
        """Open or resume the W&B run, or start a new one if it was deleted there, and send it the config."""
        try:
            self.run = self._init(run, os.environ.get("WANDB_RUN_ID") or self.run_id)
        except self.library.Error as error:
            if not re.search(r"deleted|\b410\b", str(error)):
                raise
            log.warning("This run was deleted in W&B, which never reuses an id. Logging to a new run there.")
            self.run_id = _run_id(run, renew=True)
            self.run = self._init(run, self.run_id)
        self.run.config.update(redact(run.config.to_dict()), allow_val_change=True)  # a restart may change it
        self.run.define_metric("*", step_metric="step")
        self._next_row = self.run.step

    def _init(self, run: Run, run_id: str) -> Any:
        """Call `wandb.init`, resuming the W&B run `run_id` if it exists, and return that run."""
        arguments = {"project": self.project, "entity": self.entity, "group": self.group, "tags": self.tags}
        arguments |= {"name": self.name or run.config.run_name, "id": run_id, "resume": "allow"}
        return self.library.init(**arguments | (self.init_kwargs or {}))

    def send(self, rows: list[Row]) -> None:
        # W&B drops a row whose own number is not new. After a rollback those run ahead, so charts go by `step`.
        for row in rows:
            if row.metrics:
                number = max(row.step, self._next_row)
                self.run.log(row.metrics | {"step": row.step}, step=number, commit=True)
                self._next_row = number + 1

    def close(self, outcome: Outcome) -> None:
        if outcome == "interrupted":
            self.run.mark_preempting()
        self.run.finish(exit_code=0 if outcome == "finished" else 1)

    def abandon(self) -> None:
        """Let this process exit. W&B's exit hook waits for its helper process, which waits for ever for the server."""

        def end_the_helper() -> None:
            """Kill the `wandb-core` child process 3 s after Python has begun to exit."""
            threading.main_thread().join()  # it returns as Python begins to exit
            time.sleep(3)
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    if child.name() == "wandb-core":
                        child.kill()

        threading.Thread(target=end_the_helper, name=self.title, daemon=True).start()


@register("logger", "tensorboard")
@dataclass(eq=False)
class TensorBoard(Tracker):
    """Writes TensorBoard's event files.

    Args:
        log_dir: Events go in its subfolder `run_name`. By default they go to `tensorboard` in `save_folder`.
    """

    log_dir: str | None = None

    no_effect = frozenset({"flush_interval", "rank_zero_only"})
    title, module, extra = "TensorBoard", "torch.utils.tensorboard", "tensorboard"
    advice = "Check loggers.tensorboard.log_dir."

    def connect(self, run: Run) -> None:
        log_dir = self.log_dir
        self.folder = os.path.join(log_dir, run.config.run_name) if log_dir else (run.folder or Path()) / "tensorboard"
        self._open(self.first_step)

    def _open(self, first_step: int) -> None:
        """Start a new event file, and hide what earlier ones hold from `first_step` on."""
        purge_step = first_step if first_step > 1 else 0
        self.writer = self.library.SummaryWriter(str(self.folder), purge_step=purge_step, flush_secs=10)

    def send(self, rows: list[Row]) -> None:
        for row in rows:
            if not row.metrics:
                self.writer.close()
                self._open(row.step + 1)
            for name, value in row.metrics.items():
                self.writer.add_scalar(name, value, row.step, row.time)

    def close(self, outcome: Outcome) -> None:
        self.writer.close()


@register("logger", "mlflow")
@dataclass(eq=False)
class MLflow(Tracker):
    """Logs to MLflow, as one run across restarts.

    Args:
        tracking_uri: The server or database. By default `MLFLOW_TRACKING_URI`, or else MLflow's local store.
        experiment_name: The experiment, which is created if it does not exist.
        run_name: The run's name in MLflow; the top-level `run_name` by default.
        tags: The run's tags.
    """

    tracking_uri: str | None = None
    experiment_name: str = "flexbert"
    run_name: str | None = None
    tags: dict[str, str] | None = None

    title, module, extra = "MLflow", "mlflow", "mlflow"
    advice = "Check loggers.mlflow.tracking_uri."

    def connect(self, run: Run) -> None:
        """Find or create the MLflow experiment and run, and log the config once."""
        run_id = self.run_id
        self.client = client = self.library.MlflowClient(self.tracking_uri)
        known = client.get_experiment_by_name(self.experiment_name)
        experiment = known.experiment_id if known else client.create_experiment(self.experiment_name)
        found = client.search_runs([experiment], f"tags.flexbert_run = '{run_id}'")
        name, tags = self.run_name or run.config.run_name, (self.tags or {}) | {"flexbert_run": run_id}
        tracked = found[0] if found else client.create_run(experiment, tags=tags, run_name=name)
        self.id = tracked.info.run_id
        client.update_run(self.id, "RUNNING")
        if not tracked.data.params:  # MLflow refuses a new value for a parameter
            settings = redact(run.config.to_dict()).items()
            params = [self.library.entities.Param(key, str(value)[:6000]) for key, value in settings]
            client.log_batch(self.id, params=params)

    def send(self, rows: list[Row]) -> None:
        metrics = [
            self.library.entities.Metric(mlflow_name(name), value, int(row.time * 1000), row.step)
            for row in rows
            for name, value in row.metrics.items()
        ]
        self.client.log_batch(self.id, metrics, synchronous=True)

    def close(self, outcome: Outcome) -> None:
        status = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}[outcome]
        self.client.set_terminated(self.id, status)

    def is_outage(self, error: Exception) -> bool:
        status = error.get_http_status_code() if hasattr(error, "get_http_status_code") else 0
        return status == 429 or status >= 500 or is_outage(error)


def mlflow_name(name: str) -> str:
    """Return a metric's name with each character that MLflow refuses written in hex: `c++` is `c_2b_2b`.

    MLflow also reads a name as a path, so a slash or dot that would make it another path is escaped too.
    """
    refused = r"[^\w\-. /]|^[./]|/(?=[./]|$)"
    return re.sub(refused, lambda match: f"_{ord(match[0]):x}", name)[:250]


def check_trackers_are_installed(config: RunConfig) -> None:
    """Raise if the library of a built-in logger that the config names is missing."""
    for name in config.loggers.enabled().keys() & BUILT_IN["logger"].keys() - PLUG_INS["logger"].keys():
        import_extra(name, extra=name)


def _run_id(run: Run, renew: bool = False) -> str:
    """Return the id that the run's folder keeps for trackers, creating it if it is missing or `renew` is set."""
    new_id = uuid.uuid4().hex[:12]
    if run.folder is None:
        return new_id
    path = run.folder / WANDB_ID_NAME
    if renew or not path.exists():
        with atomic_write(path) as file:
            file.write(new_id.encode())
    return path.read_text().strip()
