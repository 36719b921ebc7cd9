"""Gathering each step's figures into one record, for `metrics.jsonl` and the console."""

import time
from typing import Any

from composer import Callback, Logger, State
from composer.callbacks.speed_monitor import get_gpu_flops_available
from composer.loggers import LoggerDestination

from flexbert.config.model import FlexBertConfig
from flexbert.config.run import RunConfig
from flexbert.config.timeline import Timeline, clocks_of_step
from flexbert.data.order.plan import Plan
from flexbert.errors import FlexBertError
from flexbert.model.flops import training_flops
from flexbert.training.callbacks.agreement import Agreement
from flexbert.training.callbacks.console import Console
from flexbert.watch.metrics_file import MetricsFile

_COMPOSER_BOOKKEEPING = ("time/", "trainer/device_", "loss/train/total")


class Collector(LoggerDestination):
    """Keeps what has been logged since the last record."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {}

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        wanted = {key: value for key, value in metrics.items() if not key.startswith(_COMPOSER_BOOKKEEPING)}
        self.values |= {key: value if isinstance(value, int) else float(value) for key, value in wanted.items()}


class Reporter(Callback):
    """Runs on rank 0. It is not a logger, because Composer runs those after the save."""

    def __init__(
        self,
        config: RunConfig,
        architecture: FlexBertConfig | None,
        plan: Plan,
        timeline: Timeline,
        agreement: Agreement,
    ) -> None:
        self.config = config
        self.architecture = architecture
        self.plan = plan
        self.timeline = timeline
        self.agreement = agreement
        self.file: MetricsFile | None = None
        self.console = Console(config, timeline)
        self.collector = Collector()

    def fit_start(self, state: State, logger: Logger) -> None:
        monitor = self.config.callbacks.speed_monitor
        self._peak_flops = (monitor and monitor.gpu_flops_available) or get_gpu_flops_available(state)
        self._resumed = state.timestamp.batch.value > 0

    def batch_end(self, state: State, logger: Logger) -> None:
        batch, clock = state.batch, state.timestamp
        seconds = max(clock.batch_wct.total_seconds(), 1e-6)
        speed = {"tokens_per_second": round(batch.global_tokens / seconds, 1)}
        if self._peak_flops and self.architecture:
            flops = training_flops(self.architecture, batch.lengths, batch.targets)
            speed["mfu"] = sum(flops.values()) / seconds / self._peak_flops
        logger.log_metrics(speed)
        if self.config.train_loader.dataset.streams:
            logger.log_metrics(self.plan.progress_by_source(batch.step))
        self._record = {
            "step": batch.step,
            "tokens": clock.token.value,
            "loss": state.total_loss_dict["loss/train/total"],
            "lr": state.optimizers[0].param_groups[0]["lr"],
            "batch_digest": batch.digest,
            "batch_tokens": batch.global_tokens,
            "samples": clock.sample.value,
            "epoch": round(self.plan.epochs_after(batch.step), 6),
            "done": round(self.timeline.fraction_done(clock.state_dict()), 9),
            "seconds": round(seconds, 6),
            "time": round(time.time(), 3),
            **({"resumed": True} if self._resumed else {}),
        }
        self._resumed = False

    def eval_end(self, state: State, logger: Logger) -> None:
        prefix = f"metrics/{state.dataloader_label}/"
        logger.log_metrics({f"{prefix}samples": state.eval_timestamp.sample.value})
        logged = self.collector.values
        scores = {key.removeprefix(prefix): value for key, value in logged.items() if key.startswith(prefix)}
        self.console.evaluation(str(state.dataloader_label), state.timestamp.batch.value, scores)

    def eval_standalone_end(self, state: State, logger: Logger) -> None:
        """`eval_first` has no step of its own, so its scores go on the first step's line."""
        self.collector.values = {f"initial/{key}": value for key, value in self.collector.values.items()}

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        """After the step's evaluation, and before its checkpoint."""
        record = self._record | self.collector.values
        self.collector.values = {}
        self.console.step(record, *clocks_of_step(state))
        if self.file and not self.agreement.error:
            try:
                self.file.append(record)
            except FlexBertError as error:
                self.agreement.error = error

    def flush(self) -> None:
        """A checkpoint must not get ahead of the lines on disk, or a resume would leave a gap."""
        if self.agreement.error:
            raise self.agreement.error
        if self.file:
            self.file.sync()

    def close(self, state: State, logger: Logger) -> None:
        self.console.close()
