"""Forward and backward passes over made-up documents, before training starts."""

import gc
import logging
import math
from collections.abc import Callable

import numpy as np
import torch
from composer import Callback, Logger, State
from composer.core import get_precision_context
from composer.utils import dist
from torch import nn

from flexbert.config.run import RunConfig
from flexbert.data.batch import StepBatch
from flexbert.data.collate import Collator
from flexbert.data.order.dealing import TOLERANCE
from flexbert.errors import UserError
from flexbert.progress import phase

log = logging.getLogger(__name__)

_HEADROOM = 0.05  # of a GPU's memory, for fragmentation and NCCL's buffers
_CPU_MICROBATCH_TOKENS = 8192  # a CPU gains nothing from more, and cannot survive running out of memory


class DryRun(Callback):
    def __init__(self, collate: Collator, max_seq_len: int, device: torch.device, precision: str) -> None:
        self.collate = collate
        self.device = device
        self.precision = precision
        self.max_seq_len = max_seq_len

    def fit_start(self, state: State, logger: Logger) -> None:
        # This also makes a resume exact: after its first backward pass DDP regroups its buckets,
        # which changes the order of its sums.
        with phase("Checking the kernels and warming up"):
            self._run(state.model, np.array([self.max_seq_len, 1 + self.max_seq_len // 3]))
            state.model.zero_grad()

    def microbatch_size(self, config: RunConfig, model: nn.Module) -> int:
        """A collective."""
        if config.device_train_microbatch_size != "auto":
            return config.device_train_microbatch_size
        most = math.ceil(config.global_train_batch_size / dist.get_world_size()) + 1  # a rank may get a little more
        if self.device.type == "cuda":
            with phase("Finding the largest microbatch that fits"):
                size = min(dist.all_gather_object(self.search_memory(model, most)))
        else:
            size = min(most, max(1, _CPU_MICROBATCH_TOKENS // self.max_seq_len))
        if not size:
            raise UserError(
                f"Not even one document of {self.max_seq_len} tokens fits on the GPU. "
                "Set model.gradient_checkpointing: true, or lower max_seq_len."
            )
        log.info(f"device_train_microbatch_size is {size}.")
        return size

    def search_memory(self, model: nn.Module, most: int) -> int:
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

    def _run(self, model: nn.Module, lengths: np.ndarray) -> None:
        microbatch = StepBatch.single(self.collate.filler(lengths, with_targets=True))
        model.train()
        with get_precision_context(self.precision):
            loss = model(microbatch.to(self.device)).loss
        loss.backward()


def largest(fits: Callable[[int], bool], most: int) -> int:
    """By doubling, then bisecting; 0 if not even 1 fits."""
    good, bad = 0, most + 1
    while bad - good > 1:
        size = min(max(1, 2 * good), most) if bad > most else (good + bad) // 2
        good, bad = (size, bad) if fits(size) else (good, size)
    return good
