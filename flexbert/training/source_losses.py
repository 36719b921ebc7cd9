"""The training loss of each source of a mixture."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexbert.data.batch import Microbatch
from flexbert.data.order.plan import Plan
from flexbert.objectives.objective import TARGET_LOSSES, Means


class SourceLosses:
    """Sums them on the device during a step, and on the host until it is a source's turn to be logged."""

    def __init__(self, plan: Plan, is_mixture: bool, device: torch.device) -> None:
        self.plan = plan
        self.names = plan.names if is_mixture else []
        self._of_the_step = torch.zeros(2, len(self.names), device=device)  # the losses, and the targets
        self._unlogged = np.zeros((2, len(self.names)))

    def add(self, batch: Microbatch, means: Means) -> None:
        if batch.sources is not None and TARGET_LOSSES in means:
            losses = means[TARGET_LOSSES].detach().float()
            sources = batch.sources.to(losses.device, non_blocking=True)
            self._of_the_step.index_add_(1, sources, torch.stack([losses, torch.ones_like(losses)]))

    def take(self) -> Tensor:
        """This rank's sums for the step, as one vector."""
        sums, self._of_the_step = self._of_the_step, torch.zeros_like(self._of_the_step)
        return sums.flatten()

    def figures(self, step: int, sums: Tensor) -> dict[str, float]:
        """Given all ranks' sums for a step: for each source whose turn it is, its mean loss since its last turn."""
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
