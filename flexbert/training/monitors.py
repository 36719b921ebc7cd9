"""Watching a run: the built-in callbacks, whose metrics have Composer's names, and the check for slow ranks."""

import gc
import logging
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from flexbert.optim.adamw import DecoupledAdamW
from flexbert.optim.optimizer import share_of_norm
from flexbert.registry import register
from flexbert.system.progress import activity
from flexbert.system.ranks import copies_of, gather, rank, sum_over_ranks, world_size
from flexbert.training.run import Callback, Run
from flexbert.training.step import QueuedStep
from flexbert.watch import slurm

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from flexbert.training.state import TrainState
    from flexbert.training.step import QueuedStep

HOUR = 3600

SLOW_BELOW = 0.75  # of the usual rank's speed, as in nvidia-resiliency-ext
STEPS_IN_A_ROUND, ROUNDS = 8, 3  # a rank must be slow in every round, so one hiccup does not count
_LEAST_DELAY = 0.05  # of a step's time


class Monitor(Callback):
    """A callback that adds metrics to each step's record."""

    def measure(self, step: int, state: "TrainState") -> dict[str, Tensor]:
        """Return metrics as tensors on the device. It runs after the update, while the gradients exist."""
        return {}

    def metrics(self, step: "QueuedStep", state: "TrainState") -> dict[str, float]:
        """Return metrics as numbers. It runs when the step is logged."""
        return {}


@register("callback", "speed_monitor")
class SpeedMonitor(Monitor):
    """Logs throughput over a window of steps, and the hours spent.

    Args:
        window_size: The steps to average over.
        gpu_flops_available: A device's peak FLOP/s, for the MFU of a GPU that flexbert does not know.
    """

    def __init__(self, window_size: PositiveInt = 1, gpu_flops_available: PositiveFloat | None = None) -> None:
        self.window: deque[tuple[float, ...]] = deque(maxlen=window_size + 1)  # a job's first step is slow
        self.evaluating = 0.0

    def metrics(self, step: "QueuedStep", state: "TrainState") -> dict[str, float]:
        """Return the hours spent and, once the window is full, the steps, samples and tokens a second."""
        self._reported_at = time.monotonic()
        self.window.append((state.seconds, step.after.step, step.after.samples, step.after.tokens))
        hours = {"train": state.seconds, "val": self.evaluating, "total": state.seconds + self.evaluating}
        values = {f"time/{name}": spent / HOUR for name, spent in hours.items()}
        if len(self.window) == self.window.maxlen:
            seconds, *counts = (last - first for first, last in zip(self.window[0], self.window[-1], strict=True))
            for name, count in zip(("batches", "samples", "tokens"), counts, strict=True):
                values[f"throughput/{name}_per_sec"] = count / seconds
                values[f"throughput/device/{name}_per_sec"] = count / seconds / world_size()
        return values

    def on_start(self, run: Run) -> None:
        self._reported_at = time.monotonic()

    def after_eval(self, run: Run) -> None:
        self.evaluating += time.monotonic() - self._reported_at

    def state_dict(self) -> dict[str, Any]:
        return {"total_eval_wct": self.evaluating}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evaluating = state["total_eval_wct"]


@register("callback", "lr_monitor")
class RateMonitor(Monitor):
    """Logs each parameter group's learning rate."""

    def metrics(self, step: "QueuedStep", state: "TrainState") -> dict[str, float]:
        name, groups = type(state.optimizer).__name__, state.optimizer.param_groups
        return {f"lr-{name}/group{number}": group["lr"] for number, group in enumerate(groups)}


@register("callback", "memory_monitor")
class MemoryMonitor(Monitor):
    """Logs what torch's allocator holds on the GPU, in GB."""

    def metrics(self, step: "QueuedStep", state: "TrainState") -> dict[str, float]:
        """Return the allocator's current and peak memory in GB, or nothing on a CPU."""
        if state.device.type != "cuda":
            return {}
        found = torch.cuda.memory_stats()
        kinds = {"allocated": "allocated", "active": "active", "inactive": "inactive_split", "reserved": "reserved"}
        return {"memory/alloc_retries": found["num_alloc_retries"]} | {
            f"memory/{when}_{name}_mem": round(found[f"{kind}_bytes.all.{when}"] / 1e9, 4)
            for when in ("current", "peak")
            for name, kind in kinds.items()
        }


@register("callback", "runtime_estimator")
class RuntimeEstimator(Monitor):
    """Logs the hours left, at this job's pace since its first step."""

    _first: tuple[float, float] | None = None

    def metrics(self, step: "QueuedStep", state: "TrainState") -> dict[str, float]:
        now, done = time.monotonic(), step.after.done
        then, done_then = self._first = self._first or (now, done)
        left = (now - then) * max(0, 1 - done) / HOUR
        return {"time/remaining_estimate": left / (done - done_then)} if done > done_then else {}


@register("callback", "log_grad_norm")
@dataclass
class GradientNorms(Monitor):
    """Logs the L1 and L2 norms of the whole gradient, after clipping.

    Args:
        log_optimizer_metrics: `false` turns the callback off.
        batch_log_interval: The steps between measurements.
    """

    log_optimizer_metrics: bool = True
    batch_log_interval: PositiveInt = 10

    def measure(self, step: int, state: "TrainState") -> dict[str, Tensor]:
        if not self.log_optimizer_metrics or step % self.batch_log_interval:
            return {}
        gradients = [parameter.grad for parameter in state.names if parameter.grad is not None]
        l1, squares = sum_over_ranks(torch.stack([share_of_norm(gradients, order) for order in (1, 2)]))
        return {"gradient_norms/l1_norm": l1, "gradient_norms/l2_norm": squares.sqrt()}


@register("callback", "optimizer_monitor")
class OptimizerMonitor(GradientNorms):
    """Logs each parameter's gradient norm.

    Args:
        log_optimizer_metrics: With `decoupled_adamw`, also log the norms of its weights, moment and update.
        batch_log_interval: The steps between measurements.
    """

    @torch.no_grad()
    def measure(self, step: int, state: "TrainState") -> dict[str, Tensor]:
        """At every `batch_log_interval`-th step, return the L2 norms of each parameter, over all ranks."""
        if step % self.batch_log_interval:
            return {}
        optimizer, squares = state.optimizer, dict[str, Tensor]()
        for parameter, name in state.names.items():
            if parameter.grad is not None:
                name = f"module.{name}" if copies_of(parameter) == world_size() > 1 else name  # DDP's name for it
                tensors = {"grad": parameter.grad}
                if self.log_optimizer_metrics and isinstance(optimizer, DecoupledAdamW):
                    tensors |= optimizer.parts_of_update(parameter)
                squares |= {f"l2_norm/{kind}/{name}": share_of_norm([each]) for kind, each in tensors.items()}
        squares["l2_norm/grad/global"] = torch.stack([squares[key] for key in squares if "/grad/" in key]).sum()
        return dict(zip(squares, sum_over_ranks(torch.stack(list(squares.values()))).sqrt(), strict=True))


@register("callback", "scheduled_gc")
@dataclass
class ScheduledGarbageCollector(Callback):
    """Collects garbage at the same steps on all ranks, so that none waits for another.

    Args:
        batch_interval: The steps between full collections.
    """

    batch_interval: PositiveInt = 100_000

    def on_start(self, run: Run) -> None:
        """Turn off Python's automatic garbage collection."""
        gc.disable()

    def after_step(self, run: Run) -> None:
        # The young generation is small, and left alone it would grow for the length of the interval.
        gc.collect(2 if run.step % self.batch_interval == 0 else 0)

    def on_end(self, run: Run) -> None:
        gc.enable()


@register("callback", "dataloader_speed")
class LoaderMonitor(Monitor):
    """Logs how long the step waited for its batch."""

    def metrics(self, step: "QueuedStep", state: "TrainState") -> dict[str, float]:
        waited = round(step.waited * 1e9)
        return {"throughput/batch_serve_time_ns": waited, "throughput/batch_serve_time_ms": waited / 1e6}


@register("callback", "packing_efficiency")
@dataclass
class PackingEfficiency(Monitor):
    """Logs the share of computed tokens that are real.

    Args:
        log_interval: The steps between measurements.
    """

    log_interval: PositiveInt = 10

    def metrics(self, step: "QueuedStep", state: "TrainState") -> dict[str, float]:
        if step.batch.step % self.log_interval:
            return {}
        computed = sum(len(each.packing.position_ids) for each in step.batch.microbatches())
        return {"trainer/packing_efficiency": float(step.batch.lengths.sum() / computed)}


class SlowRanks:
    """Warns of a rank that is slower than the others. Create it on all ranks.

    All ranks wait for the slowest, so their steps take equally long. It compares the time before the first wait.
    """

    def __init__(self) -> None:
        self.hosts = gather(socket.gethostname())
        self.own = {"own_seconds": 0.0, "own_tokens": 0.0}  # sent to the other ranks with the next step's metrics
        self._steps: list[np.ndarray] = []
        self._named: set[int] = set()

    def observe(self, step: QueuedStep) -> None:
        """Record every rank's time for the previous step, which this step's all-reduce carried, and time this one."""
        found = step.metrics.by_rank()
        self.add(found["own_seconds"], found["own_tokens"], step.seconds)
        seconds = step.forward_done.seconds_since(step.started)
        self.own = {"own_seconds": seconds, "own_tokens": float(step.batch.lengths.sum())}

    @contextmanager
    def counting(self, holds_the_others_up: bool) -> Iterator[None]:
        """Add the `with` block's wall time to this rank's step time, if `holds_the_others_up`."""
        started = time.perf_counter()
        yield
        self.own["own_seconds"] += (time.perf_counter() - started) * holds_the_others_up

    def add(self, own_seconds: list[float], tokens: list[float], step_seconds: float) -> None:
        """Record each rank's seconds to the end of its last forward pass, and its tokens. Check every 8 steps."""
        if rank() > 0 or len(self.hosts) == 1 or not all(tokens):
            return
        self._steps.append(np.array([own_seconds, tokens, [step_seconds] * len(tokens)]))
        if len(self._steps) == ROUNDS * STEPS_IN_A_ROUND:
            self._report_slow_ranks(
                *np.reshape(self._steps, (ROUNDS, STEPS_IN_A_ROUND, 3, -1)).sum(axis=1).swapaxes(0, 1)
            )
            del self._steps[:STEPS_IN_A_ROUND]

    def _report_slow_ranks(self, seconds: np.ndarray, tokens: np.ndarray, whole: np.ndarray) -> None:
        """Warn of ranks that are slow both in total and per token, and tell train.sbatch of them.

        Each argument is [rounds, ranks], summed over a round of `STEPS_IN_A_ROUND` steps: the rank's own seconds, its
        tokens, and the seconds of the `whole` steps.
        """
        speed = np.maximum(_lower_quartile(seconds) / seconds, _lower_quartile(seconds / tokens) / (seconds / tokens))
        lags = (speed < SLOW_BELOW) & (seconds - _lower_quartile(seconds) > _LEAST_DELAY * whole)
        slow = [
            each for each in range(len(self.hosts)) if lags[:, each].sum() >= (1 if each in self._named else ROUNDS)
        ]
        activity.slow_ranks = [
            f"rank {each} on {self.hosts[each]}, at {np.median(speed[:, each]):.0%} of the others' speed"
            for each in slow
        ]
        for each, text in zip(slow, activity.slow_ranks, strict=True):
            if each not in self._named:
                log.warning(f"A slow rank: {text}. Check its device's clocks and temperature, and its host's load.")
                slurm.blame([each])
        for each in self._named.difference(slow):
            log.info(f"Rank {each} on {self.hosts[each]} keeps up again.")
        self._named = set(slow)


def _lower_quartile(times: np.ndarray) -> np.ndarray:
    """Return the lower quartile over the ranks: still a healthy rank's time if one node of two is slow."""
    return np.quantile(times, 0.25, axis=1, method="lower", keepdims=True)
