"""Make each step's record, and hand it to the callbacks, the console, `metrics.jsonl` and the loggers."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from flexbert.config.data import DEFAULT_SOURCE
from flexbert.config.plugins import NamedEntries
from flexbert.data.order.plan import Plan
from flexbert.errors import FlexBertError, UserError
from flexbert.model.flops import peak_flops
from flexbert.system.ranks import on_rank_zero, rank
from flexbert.training.console import Console
from flexbert.training.monitors import Monitor
from flexbert.training.run import Callback, Run
from flexbert.training.state import TrainState
from flexbert.training.step import QueuedStep
from flexbert.watch.metrics_file import MetricsFile
from flexbert.watch.spikes import Rollback, SpikeLog

log = logging.getLogger(__name__)

_FOR_TRACKERS_ONLY = ("time/", "trainer/device_", "loss/train/total")  # Composer's names for what a record has


class Reporter:
    """Callbacks run on every rank, in the order given. The rest runs on rank 0, once the record is complete."""

    def __init__(self, run: Run, state: TrainState, plan: Plan, given: Sequence[Callback] = ()) -> None:
        self.run, self.state, self.plan = run, state, plan
        callbacks = _build_callbacks(run.config.callbacks, "callback")
        for callback in given:
            name = type(callback).__qualname__
            callbacks[f"{name} {len(callbacks)}" if name in callbacks else name] = _require_callback(callback, name)
        loggers: dict[str, Callback] = {}
        on_rank_zero(lambda: loggers.update(_build_callbacks(run.config.loggers, "logger")))
        self.callbacks, self.loggers, self.by_name = (
            list(callbacks.values()),
            list(loggers.values()),
            callbacks | loggers,
        )
        self.monitors = [callback for callback in self.callbacks if isinstance(callback, Monitor)]
        self.console = Console(run.config)
        self.error: FlexBertError | None = None  # on rank 0; the next step tells the others
        self._file: MetricsFile | None = None
        self._step: QueuedStep | None = None
        self._initial: dict[str, float] = {}
        stated = dict(run.config.callbacks).get("speed_monitor", {}).get("gpu_flops_available")
        self._peak_flops = stated or peak_flops(state.device, state.learner.dtype)

    @contextmanager
    def open(self) -> Iterator[None]:
        """Start the callbacks and the loggers, and end them when the block does. Call it on all ranks."""
        with ExitStack() as ends:

            def start(callbacks: list[Callback]) -> None:
                """Call each callback's `on_start`, and register its `on_end` for when the block exits."""
                for callback in callbacks:
                    callback.on_start(self.run)
                    ends.callback(callback.on_end, self.run)

            ends.callback(self.console.close)
            on_rank_zero(lambda: start(self.loggers))
            start(self.callbacks)
            yield

    def rewind(self, resumes_itself: bool) -> None:
        """Go back to the state's clock, dropping any later lines of `metrics.jsonl`. Call it on all ranks."""
        run, clock = self.run, self.state.clock
        run.step, run.tokens, run.metrics, self._step = clock.step, clock.tokens, {}, None

        decisions = self.state.guard.log

        def reopen() -> list[Rollback]:
            """Truncate and reopen `metrics.jsonl`, rewrite `spikes.json`, and return the run's rollbacks."""
            if run.folder:
                self._file = MetricsFile(run.folder, run.step)
                if resumes_itself and (stored := SpikeLog.read(run.folder)):
                    decisions.rollbacks = stored.rollbacks  # the last may be newer than the checkpoint
                decisions.write(run.folder)
            return decisions.rollbacks

        decisions.rollbacks = on_rank_zero(reopen)

    def measure(self, step: int) -> dict[str, Tensor]:
        """Return the monitors' measurements, on the device. Call it on all ranks, while the gradients exist."""
        return {name: value for each in self.monitors for name, value in each.measure(step, self.state).items()}

    def after_step(self, step: QueuedStep, values: dict[str, float]) -> None:
        """Make a step's record in `run.metrics`, and call the callbacks."""
        run, batch, clock = self.run, step.batch, step.after
        if batch.step > step.before.step + 1:
            log.info(f"Passed over steps {step.before.step + 1} to {batch.step - 1}, by skip_steps or a rollback.")
        run.step, run.tokens = clock.step, clock.tokens
        if not math.isfinite(values["grad_norm"]):  # fp16 overflows now and then, and JSON has no word for that
            del values["grad_norm"]
        run.metrics = {
            "step": clock.step,
            "tokens": clock.tokens,
            "loss": values["loss"],
            "lr": self.state.optimizer.param_groups[0]["lr"],
            "batch_digest": batch.digest,
            "batch_tokens": batch.global_tokens,
            "samples": clock.samples,
            "epoch": round(self.plan.epochs_after(batch.step), 6),
            "done": round(clock.done, 9),
            "seconds": round(step.seconds, 6),
            "time": round(time.time(), 3),
            **({"resumed": True} if step.before.step and not self._step else {}),
            **self._initial,
            **values,
            **self._throughput_metrics(step),
            **(self.plan.progress_by_source(batch.step) if run.config.train_loader.is_mixture else {}),
            **{f"time/{name}": count for name, count in step.before.counters().items()},
            "loss/train/total": values["loss"],
            "trainer/device_train_microbatch_size": self.state.microbatch.rows,
        }
        self._step, self._initial = step, {}
        for monitor in self.monitors:
            run.metrics |= monitor.metrics(step, self.state)
        for callback in self.callbacks:
            callback.after_step(run)

    def after_eval(self, scores: dict[str, dict[str, float]], probed: dict[str, dict[str, float]]) -> None:
        """Add the sets' and probes' scores to `run.metrics`, log them, and call the callbacks and the loggers."""
        sets = {"metrics/eval" if name == DEFAULT_SOURCE else f"metrics/eval/{name}": scores[name] for name in scores}
        for label, values in (sets | {f"probe/{name}": probed[name] for name in probed}).items():
            self.run.metrics |= {f"{label}/{key}": value for key, value in values.items()}
            if rank() == 0:
                self.console.evaluation(label.removeprefix("metrics/"), self.run.step, values)
        for callback in (*self.callbacks, *self.loggers):
            callback.after_eval(self.run)
        if self._step is None:  # `eval_first` has no step of its own, so its scores go on the first step's line
            self._initial = {f"initial/{key}": value for key, value in self.run.metrics.items()}

    def log_step(self) -> None:
        """On rank 0, write the finished record to the console, `metrics.jsonl` and the loggers."""
        if rank() > 0 or self._step is None:
            return
        self.run.metrics = record = {key: _to_python_value(value) for key, value in self.run.metrics.items()}
        self.console.step(record, self._step.before, self._step.after)
        try:
            if self._file and not self.error:
                self._file.append({key: record[key] for key in record if not key.startswith(_FOR_TRACKERS_ONLY)})
            if "spike" in record and self.run.folder:
                self.state.guard.log.write(self.run.folder)
            for logger in self.loggers:
                logger.after_step(self.run)
        except FlexBertError as error:
            self.error = error

    def flush(self) -> None:
        """Sync `metrics.jsonl` to disk. A checkpoint must not get ahead of it, or a resume would leave a gap."""
        if self.error:
            raise self.error
        if self._file:
            self._file.sync()

    def after_save(self) -> None:
        for callback in (*self.callbacks, *self.loggers):
            callback.after_save(self.run)

    def after_rollback(self) -> None:
        for callback in (*self.callbacks, *self.loggers):
            callback.after_rollback(self.run)

    def _throughput_metrics(self, step: QueuedStep) -> dict[str, float]:
        """Return the step's `tokens_per_second`, and its `mfu` where the model's and the GPU's FLOPs are known."""
        batch, speed = step.batch, {"tokens_per_second": round(step.batch.global_tokens / step.seconds, 1)}
        if self._peak_flops and self.run.config.model.name != "hf_bert":
            flops = self.state.learner.task.training_flops(self.run.model, batch)
            speed["mfu"] = flops / step.seconds / self._peak_flops
        return speed


def _build_callbacks(section: NamedEntries, kind: str) -> dict[str, Callback]:
    return {name: _require_callback(callback, name) for name, callback in section.build(kind).items()}


def _require_callback(callback: Any, name: str) -> Callback:
    if not isinstance(callback, Callback):
        raise UserError(f"{name} must be an instance of a subclass of flexbert.Callback, not {callback!r}.")
    return callback


def _to_python_value(value: Any) -> Any:
    """Turn a tensor or a NumPy number that a callback has logged into a Python value."""
    return value.tolist() if hasattr(value, "tolist") else value
