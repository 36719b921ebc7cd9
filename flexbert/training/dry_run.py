"""Forward and backward passes over made-up documents, before training starts."""

import gc
import logging
import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from flexbert.config.run import RunConfig
from flexbert.data.batch import StepBatch
from flexbert.data.collate import Collator
from flexbert.data.order.dealing import TOLERANCE
from flexbert.errors import UserError
from flexbert.objectives.objective import Learner
from flexbert.system.progress import phase
from flexbert.system.ranks import gather, world_size

log = logging.getLogger(__name__)

_HEADROOM = 0.05  # of a GPU's memory, for fragmentation and NCCL's buffers
_CPU_MICROBATCH_TOKENS = 8192  # a CPU gains nothing from more, and cannot survive running out of memory


@dataclass
class DryRun:
    """It leaves no gradients, and no change in the objective's state."""

    learner: Learner
    collate: Collator
    max_seq_len: int
    device: torch.device

    def warm_up(self, module: nn.Module) -> bool:
        """`module` is the learner or its wrapper. Returns whether the loss leaves some parameter unused."""
        self._run(module, np.array([self.max_seq_len, 1 + self.max_seq_len // 3]))
        has_unused = any(each.requires_grad and each.grad is None for each in module.parameters())
        module.zero_grad()
        return has_unused

    def microbatch_size(self, config: RunConfig) -> int:
        """A collective."""
        if config.device_train_microbatch_size != "auto":
            return config.device_train_microbatch_size
        if self.device.type == "cuda":
            with phase("Finding the largest microbatch that fits"):
                size = min(gather(self.search_memory(_most_rows(config, world_size()))))
        else:
            size = cpu_microbatch_size(config, self.max_seq_len, world_size())
        if not size:
            raise UserError(
                f"Not even one document of {self.max_seq_len} tokens fits on the GPU. "
                "Set model.gradient_checkpointing: true, or lower max_seq_len."
            )
        log.info(f"device_train_microbatch_size is {size}.")
        return size

    def search_memory(self, most: int) -> int:
        model = self.learner
        # Held back for what does not exist yet: the optimizer's two moments, and DDP's buckets.
        reserve = 3 * sum(parameter.nbytes for parameter in model.parameters())
        if self.device.type == "cuda":
            reserve += int(_HEADROOM * torch.cuda.get_device_properties(self.device).total_memory)

        def fits(size: int) -> bool:
            rows, rest = divmod(int(size * self.max_seq_len * TOLERANCE), self.max_seq_len)
            gc.collect()
            torch.cuda.empty_cache()
            try:
                _held_back = torch.empty(reserve, dtype=torch.uint8, device=self.device)
                for _ in range(2):  # the second pass runs beside the first one's gradients
                    self._run(model, np.array([self.max_seq_len] * rows + [rest] * (rest > 0)))
            except torch.OutOfMemoryError:
                return False
            finally:
                model.zero_grad()
            return True

        return largest(fits, most)

    def _run(self, module: nn.Module, lengths: np.ndarray) -> None:
        objective = self.learner.objective
        state = deepcopy(objective.state_dict())
        module.train()(StepBatch.single(self.collate.filler(lengths)), self.device)["loss"].backward()
        objective.load_state_dict(state)


def cpu_microbatch_size(config: RunConfig, max_seq_len: int, ranks: int) -> int:
    return min(_most_rows(config, ranks), max(1, _CPU_MICROBATCH_TOKENS // max_seq_len))


def _most_rows(config: RunConfig, ranks: int) -> int:
    return math.ceil(config.global_train_batch_size / ranks) + 1  # a rank may get a little more than its share


def largest(fits: Callable[[int], bool], most: int) -> int:
    """By doubling, then bisecting; 0 if not even 1 fits."""
    good, bad = 0, most + 1
    while bad - good > 1:
        size = min(max(1, 2 * good), most) if bad > most else (good + bad) // 2
        good, bad = (size, bad) if fits(size) else (good, size)
    return good
