"""The training loss of each source of a mixture."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexbert.data.batch import Microbatch
from flexbert.data.order.plan import Plan
from flexbert.tasks.task import TARGET_LOSSES, Metrics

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

    def figures(self, step: int, sums: Tensor) -> dict[str, float]:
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
