"""The parts of a step: a rank's forward and backward passes, and the metrics that one all-reduce shares."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flexbert.config.timeline import Clock
from flexbert.data.batch import Microbatch, StepBatch
from flexbert.errors import ExitCode, FlexBertError
from flexbert.system.progress import activity
from flexbert.system.ranks import rank, sum_over_ranks, world_size
from flexbert.tasks.task import Metrics, MetricSums
from flexbert.training.parallel import Parallel
from flexbert.training.source_losses import SourceLosses


class Stopped(FlexBertError):
    """Not a failure: the run was asked to stop, and has saved."""

    label = "stopped"

    def __init__(self, message: str, code: ExitCode) -> None:
        super().__init__(message)
        self.exit_code = code


class StepFlags(NamedTuple):
    """What the ranks must agree on. Each is true if it is true on any rank."""

    failed: bool = False
    stopped: bool = False  # by a signal
    paused: bool = False  # by a person
    ended: bool = False  # by a callback
    save_wanted: bool = False  # by wall time, which differs between the ranks

    @property
    def should_exit(self) -> bool:
        return self.stopped or self.paused or self.ended


class DeviceTimer:
    """Marks the time at which the device finishes the work that has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def seconds_since(self, earlier: "DeviceTimer") -> float:
        """Wait for the device to reach this mark, and return the time since an earlier one."""
        if not (self._event and earlier._event):
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


@dataclass
class RankStep:
    """One rank's share of a step. It implements `Step`, through which a task runs its passes."""

    microbatches: list[Microbatch]
    parallel: Parallel
    source_losses: SourceLosses
    estimated_targets: int
    loss_scale: Any  # fp16's, a tensor on the device; else 1
    sums: MetricSums = field(default_factory=MetricSums)
    forward_done: DeviceTimer = field(init=False)  # until then, no rank has waited for another

    def forward(self, batch: Microbatch, function: Callable[..., Any] | None = None, *, last: bool = False) -> Any:
        activity.mark("forward pass")
        with self.parallel.training(reduces_gradients=last):
            result = self.parallel(batch, function)
        self.forward_done = DeviceTimer(self.parallel.device)
        return result

    def backward(self, loss: Tensor, targets: int) -> None:
        activity.mark("backward pass")
        weight = targets * world_size() / self.estimated_targets  # the all-reduce takes the mean over the ranks
        (loss * (weight * self.loss_scale)).backward()

    def record(self, batch: Microbatch, metrics: Metrics) -> None:
        self.sums.add(batch, metrics)
        self.source_losses.add(batch, metrics)


class StepMetrics:
    """Named numbers from every rank, in a table of [ranks, names]. Making one is an all-reduce, on all ranks.

    Args:
        on_device: This rank's numbers that are on the device.
        on_host: Those that the host knows, such as flags.
        device: Where the table is.
        sums: A vector of which only the sum over the ranks is wanted.
    """

    def __init__(
        self,
        on_device: Mapping[str, Tensor],
        on_host: Mapping[str, float],
        device: torch.device,
        sums: Tensor | None = None,
    ) -> None:
        self.names = [*on_device, *on_host]
        dtype = torch.float32 if device.type == "mps" else torch.float64
        known = torch.tensor(list(on_host.values()), dtype=dtype, pin_memory=device.type == "cuda")
        self._cells = world_size() * len(self.names)
        self.values = torch.zeros(self._cells + (0 if sums is None else len(sums)), dtype=dtype, device=device)
        self.table[rank()] = torch.hstack([*on_device.values(), known.to(device, non_blocking=True)])
        if sums is not None:
            self.sums.copy_(sums)
        sum_over_ranks(self.values)

    @property
    def table(self) -> Tensor:
        return self.values[: self._cells].view(-1, len(self.names))

    @property
    def sums(self) -> Tensor:
        return self.values[self._cells :]

    def __getitem__(self, name: str) -> Tensor:
        """Return one number's sum over the ranks, on the device."""
        return self.table[:, self.names.index(name)].sum()

    def by_rank(self) -> dict[str, list[float]]:
        """Return each number's value on each rank. On a GPU, this waits for the device."""
        return dict(zip(self.names, self.table.T.tolist(), strict=True))

    def flags(self) -> StepFlags:
        values = self.by_rank()
        return StepFlags(*(any(values[name]) for name in StepFlags._fields))


@dataclass
class QueuedStep:
    """A step that has been queued on the device, whose numbers are on their way to the host."""

    batch: StepBatch
    before: Clock
    after: Clock
    metrics: StepMetrics
    task_metrics: list[str]  # the names in `metrics` that are the task's
    measurements: dict[str, Tensor]  # the gradient's norm, and what the monitors measured
    started: DeviceTimer
    forward_done: DeviceTimer
    waited: float = 0.0  # for its batch, in seconds
    seconds: float = field(init=False)

    def __post_init__(self) -> None:
        device = self.metrics.table.device
        self.metrics.values = self.metrics.values.to("cpu", non_blocking=device.type == "cuda")
        values = torch.stack(list(self.measurements.values())).to("cpu", non_blocking=device.type == "cuda")
        self.measurements = dict(zip(self.measurements, values, strict=True))
        self.ended = DeviceTimer(device)

    def read(self) -> dict[str, float]:
        """Wait for the device to finish this step, and return the task's metrics and the measurements."""
        self.seconds = max(self.ended.seconds_since(self.started), 1e-6)
        totals = {name: sum(values) for name, values in self.metrics.by_rank().items()}
        means = {name: totals[name] / max(1, totals["targets"]) for name in self.task_metrics if name != "targets"}
        logged = {name if name == "loss" or "/" in name else f"metrics/train/{name}": means[name] for name in means}
        return logged | {name: value.item() for name, value in self.measurements.items()}

    def not_finite(self) -> str | None:
        """Name what was not finite, for a message: the loss of some ranks, or the gradient. None if all was."""
        values = self.metrics.by_rank()
        if broken := [str(number) for number, loss in enumerate(values["loss"]) if not math.isfinite(loss)]:
            return f"loss on rank {', '.join(broken[:8])}"
        return None if math.isfinite(sum(values["gradient_squares"])) else "gradient"
