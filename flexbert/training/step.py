"""What a step finds out: summed over the ranks by one collective, and read by the host a step late."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from flexbert.config.timeline import Clock
from flexbert.data.batch import StepBatch
from flexbert.errors import ExitCode, FlexBertError
from flexbert.system.ranks import rank, sum_over_ranks, world_size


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
    def leaves(self) -> bool:
        return self.stopped or self.paused or self.ended


class Tally:
    """Named numbers from every rank, in a table of [ranks, names]. Making one is a collective."""

    def __init__(
        self,
        on_device: Mapping[str, Tensor],
        on_host: Mapping[str, float],
        device: torch.device,
        sums: Tensor | None = None,
    ) -> None:
        """`sums` is a vector of which only the sum over the ranks is wanted."""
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
        """The sum over the ranks, on the device."""
        return self.table[:, self.names.index(name)].sum()

    def by_rank(self) -> dict[str, list[float]]:
        return dict(zip(self.names, self.table.T.tolist(), strict=True))

    def flags(self) -> StepFlags:
        found = self.by_rank()
        return StepFlags(*(any(found[name]) for name in StepFlags._fields))


class Moment:
    """The time at which the device gets through what has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def seconds_since(self, earlier: "Moment") -> float:
        """It waits for this moment."""
        if not (self._event and earlier._event):
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


@dataclass
class Step:
    """A step that has been queued on the device, whose numbers are on their way to the host."""

    batch: StepBatch
    before: Clock
    after: Clock
    tally: Tally
    means: list[str]  # the names in the tally that are the objective's
    figures: dict[str, Tensor]  # from the monitors
    started: Moment
    forward_done: Moment
    waited: float = 0.0  # for its batch, in seconds
    seconds: float = field(init=False)

    def __post_init__(self) -> None:
        device = self.tally.table.device
        self.tally.values = self.tally.values.to("cpu", non_blocking=device.type == "cuda")
        if self.figures:
            values = torch.stack(list(self.figures.values())).to("cpu", non_blocking=device.type == "cuda")
            self.figures = dict(zip(self.figures, values, strict=True))
        self.ended = Moment(device)

    def read(self) -> dict[str, float]:
        """Wait for the device to finish this step. Returns the objective's means and the monitors' figures."""
        self.seconds = max(self.ended.seconds_since(self.started), 1e-6)
        totals = {name: sum(values) for name, values in self.tally.by_rank().items()}
        means = {name: totals[name] / max(1, totals["targets"]) for name in self.means if name != "targets"}
        means = {name if name == "loss" or "/" in name else f"metrics/train/{name}": x for name, x in means.items()}
        return means | {name: value.item() for name, value in self.figures.items()}

    def not_finite(self) -> str | None:
        """Which ranks' loss was not finite, or else whether the gradient was."""
        found = self.tally.by_rank()
        if broken := [str(number) for number, loss in enumerate(found["loss"]) if not math.isfinite(loss)]:
            return f"loss on rank {', '.join(broken[:8])}"
        return None if math.isfinite(sum(found["gradient_squares"])) else "gradient"
