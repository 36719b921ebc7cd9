"""The parts of a step: a rank's forward and backward passes, and the metrics that one all-reduce shares."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flexbert.config.timeline import Clock
from flexbert.data.batch import Microbatch, StepBatch
from flexbert.data.order.plan import Plan
from flexbert.errors import ExitCode, FlexBertError
from flexbert.system.progress import activity
from flexbert.system.ranks import rank, sum_over_ranks, world_size
from flexbert.tasks.task import TARGET_LOSSES, Metrics, MetricSums
from flexbert.training.parallel import Parallel

# A GPU's `index_add_` sums in any order. Multiples of this add up exactly in float64, so the order does not matter.
_LOSS_UNIT = 2.0**-24


class SourceLosses:
    """Sums each source's losses: on the device during a step, then on the host until that source is logged."""

    def __init__(self, plan: Plan, is_mixture: bool, device: torch.device) -> None:
        self.plan = plan
        self.names = plan.names if is_mixture else []
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self._step_sums = torch.zeros(2, len(self.names), dtype=dtype, device=device)  # the losses, and the targets
        self._unlogged = np.zeros((2, len(self.names)))

    def add(self, batch: Microbatch, means: Metrics) -> None:
        """Add the loss of each of a microbatch's targets to the sum of its source."""
        if batch.sources is not None and TARGET_LOSSES in means:
            losses = means[TARGET_LOSSES].detach().to(self._step_sums.dtype)
            losses = (losses / _LOSS_UNIT).round() * _LOSS_UNIT
            sources = batch.sources.to(losses.device, non_blocking=True)
            self._step_sums.index_add_(1, sources, torch.stack([losses, torch.ones_like(losses)]))

    def take(self) -> Tensor:
        """Return this rank's sums for the step as one vector, and start again from zero."""
        sums, self._step_sums = self._step_sums, torch.zeros_like(self._step_sums)
        return sums.flatten()

    def metrics(self, step: int, sums: Tensor) -> dict[str, float]:
        """Add a step's sums over all ranks, and return the mean loss of each source that is logged at this step."""
        if not self.names:
            return {}
        self._unlogged += sums.numpy().reshape(2, -1)
        due = list(self.plan.sources_reported_at(step))
        losses, targets = self._unlogged[:, due].tolist()
        self._unlogged[:, due] = 0
        found = zip(due, losses, targets, strict=True)
        return {f"data/{self.names[number]}/loss": round(loss / count, 6) for number, loss, count in found if count}

    def state_dict(self) -> dict[str, Any]:
        # One string and one tensor, since thousands of small values are slow to load.
        return {"names": "\0".join(self.names), "sums": torch.from_numpy(self._unlogged)} if self.names else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = dict(zip(state["names"].split("\0"), state["sums"].T.tolist(), strict=True)) if state else {}
        self._unlogged = np.array([stored.get(name, [0.0, 0.0]) for name in self.names]).reshape(-1, 2).T.copy()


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
    """One rank's forward and backward passes of a step. It implements `Step`, through which a task runs them."""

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
        """Every rank's numbers, [ranks, names]."""
        return self.values[: self._cells].view(-1, len(self.names))

    @property
    def sums(self) -> Tensor:
        """The `sums` vector, summed over the ranks."""
        return self.values[self._cells :]

    def __getitem__(self, name: str) -> Tensor:
        """Return one number's sum over the ranks, on the device."""
        return self.table[:, self.names.index(name)].sum()

    def by_rank(self) -> dict[str, list[float]]:
        """Return each number's value on each rank. On a GPU, this waits for the device."""
        return dict(zip(self.names, self.table.T.tolist(), strict=True))

    def flags(self) -> StepFlags:
        """Return the step's flags, each true if any rank set it. On a GPU, this waits for the device."""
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
        """Start copying the step's numbers to the host without blocking, and mark its end on the device."""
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
