"""Fitting a run into a GPU's memory: trial passes at start-up, and a smaller microbatch if it runs out later."""

import gc
import json
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from flexbert.config.run import RunConfig
from flexbert.data.batch import StepBatch
from flexbert.data.collate import Collator
from flexbert.data.order.dealing import TOLERANCE
from flexbert.errors import FlexBertError, UserError, check_format
from flexbert.optim.groups import layer_of
from flexbert.optim.muon import block_matrices
from flexbert.system.files import write_json
from flexbert.system.progress import phase
from flexbert.system.ranks import gather, rank, world_size
from flexbert.tasks.task import Learner

log = logging.getLogger(__name__)

HEADROOM = 0.1  # the share of a GPU's memory that `auto` leaves for NCCL, fragmentation and uneven microbatches
GPU_MICROBATCH_TOKENS = 65_536  # past this, a microbatch's fixed costs are too small a part of its time to matter
CPU_MICROBATCH_TOKENS = 8192  # a CPU gains nothing from more, and cannot survive running out of memory
LIMIT_FILE, LIMIT_FORMAT = "microbatch-limit.json", 1

_SHRINK = 0.75  # what is left of a microbatch after it has run out of memory
_MUON_STACK_COPIES = 5  # its update holds about this many fp32 copies of a stack of matrices


@dataclass
class DryRun:
    """Passes over made-up documents. They leave no gradients, and no change in the objective's state."""

    learner: Learner
    collate: Collator
    max_seq_len: int
    device: torch.device

    def warm_up(self, module: nn.Module) -> bool:
        """Run one small microbatch through the learner or its wrapper. Return whether a parameter got no gradient."""
        short = max(2, self.max_seq_len // 4)
        self._run(module, [max(2, self.max_seq_len - short), short])
        has_unused = any(each.requires_grad and each.grad is None for each in module.parameters())
        module.zero_grad()
        return has_unused

    def microbatch_size(self, config: RunConfig) -> int:
        return MicrobatchSize(config, self).rows

    def fits(self, rows: int, length: int, held_back: int, update_bytes: int = 0, training: bool = True) -> bool:
        """Return whether the fullest microbatch of a size fits in the device's memory.

        Args:
            rows: The microbatch's size, in documents.
            length: Each document's length.
            held_back: Bytes to keep out of its reach.
            update_bytes: What the optimizer's update needs beside the gradients.
            training: False tries a forward pass as in evaluation.
        """
        whole, rest = divmod(int(rows * length * TOLERANCE), length)
        lengths = [length] * whole + ([rest] if rest > 1 else [])
        release_memory()
        try:
            _held_back = torch.empty(held_back, dtype=torch.uint8, device=self.device)
            self._run(self.learner, lengths, training)
            if training:
                self._run(self.learner, lengths)  # a step's later microbatches run beside its gradients
                torch.empty(update_bytes, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError:
            return False
        finally:
            self.learner.zero_grad()
        return True

    def _run(self, module: nn.Module, lengths: list[int], training: bool = True) -> None:
        objective = self.learner.task
        state = deepcopy(objective.state_dict())
        try:
            with torch.set_grad_enabled(training):
                means = module.train(training)(StepBatch.single(self.collate.filler(np.array(lengths))), self.device)
            if training:
                means["loss"].backward()
        finally:
            objective.load_state_dict(state)


class MicrobatchSize:
    """The rows of `max_seq_len` tokens in this rank's microbatches. Create it on all ranks, before DDP or FSDP.

    Args:
        config: The run's config.
        dry_run: Tries the sizes.
        stored: The `state_dict` in the checkpoint that the run resumes. The size decides the order of the sums, so
            an exact resume needs the same one.
    """

    def __init__(self, config: RunConfig, dry_run: DryRun, stored: dict[str, Any] | None = None) -> None:
        self.config, self.max_seq_len, self.device = config, dry_run.max_seq_len, dry_run.device
        configured, configured_for_eval = config.device_train_microbatch_size, config.device_eval_microbatch_size
        self.rows = self.shared_rows = 0
        self._setup: dict[str, Any] = {}  # all that the choice on GPUs depends on
        if self.device.type == "cuda":
            with phase("Fitting the microbatch to the GPU's memory"):
                self._fit_to_gpu(dry_run, stored or {})
        else:
            self.rows = (
                auto_limit(config, self.max_seq_len, world_size(), False) if configured == "auto" else configured
            )
            self.shared_rows = self.rows
            self.eval_rows = configured_for_eval if isinstance(configured_for_eval, int) else self.rows
        if configured == "auto":
            log.info(f"device_train_microbatch_size is {self.rows}.")

    def state_dict(self) -> dict[str, Any]:
        """Return every rank's size, for a checkpoint. Call it on all ranks."""
        return {"setup": self._setup, "rows": gather(self.rows)} if self._setup else {}

    def shrink(self, batch: StepBatch) -> bool:
        """Lower the size after `batch` has run out of memory. Return False if it is already one row."""
        if self.rows == 1:
            return False
        tokens = max(len(microbatch.packing.position_ids) for microbatch in batch.microbatches())
        before, self.rows = self.rows, _smaller(min(self.rows, math.ceil(tokens / self.max_seq_len)))
        log.warning(
            f"Step {batch.step} ran out of GPU memory. It starts again with device_train_microbatch_size {self.rows} "
            f"in place of {before}, which the run keeps. Its batches stay the same."
        )
        return True

    @contextmanager
    def limiting_the_next_start(self) -> Iterator[None]:
        """Turn running out of memory into an error that names the fix, and leave a smaller size for the next job."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            problem = f"The GPU ran out of memory with device_train_microbatch_size {self.rows}. {_asked_for(error)}"
            if self.rows == 1:
                raise FlexBertError(f"{problem} {_advice_for_one_row(self.config)}") from error
            rows = _smaller(min(self.rows, _most_rows(self.config.global_train_batch_size, world_size())))
            folder = self.config.run_folder
            if not folder:
                raise FlexBertError(f"{problem} Set it to {rows}.") from error
            write_json(folder / LIMIT_FILE, {"format_version": LIMIT_FORMAT, "setup": self._setup, "rows": rows})
            raise FlexBertError(
                f"{problem} Started again, the run uses {rows}, as {folder / LIMIT_FILE} now says. "
                "A Slurm job requeues itself."
            ) from error

    def _fit_to_gpu(self, dry_run: DryRun, stored: dict[str, Any]) -> None:
        config, gpu = self.config, torch.cuda.get_device_properties(self.device)
        self._setup = {
            "configured": config.device_train_microbatch_size,
            "batch_size": config.global_train_batch_size,
            "max_seq_len": self.max_seq_len,
            "dtype": str(dry_run.learner.dtype),
            "gradient_checkpointing": config.recomputes_blocks,
            "gpus": dict(Counter(gather(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"))),
        }
        # The trials hold whole weights and gradients. The rest of the state does not exist yet.
        learner = dry_run.learner
        present = sum(each.nbytes * (1 + each.requires_grad) for each in learner.parameters())
        to_come = max(0, sum(state_bytes(config, learner, world_size()).values()) - present)
        headroom, workspace = int(HEADROOM * gpu.total_memory), update_bytes(config, learner)

        def fits(rows: int, spare: int = 0) -> bool:
            rows = min(rows, _most_rows(config.global_train_batch_size, world_size()))
            return dry_run.fits(rows, self.max_seq_len, to_come + spare, workspace)

        # Nothing is held back in this first pass, so that a teacher reaches the GPU whole.
        if not all(gather(dry_run.fits(1, self.max_seq_len, 0) and fits(1))):
            raise UserError(
                f"Not even device_train_microbatch_size 1, of {self.max_seq_len:,} tokens, fits on the {gpu.name}. "
                f"{_advice_for_one_row(config)}"
            )
        wanted = stored["rows"][rank()] if stored.get("setup") == self._setup else config.device_train_microbatch_size
        if wanted != "auto" and all(gather(fits(wanted))):
            self.rows = wanted
        else:
            limit = auto_limit(config, self.max_seq_len, world_size(), True)
            limit = limit if wanted == "auto" else min(limit, wanted)
            self.rows = max(1, min(gather(largest(lambda rows: fits(rows, headroom), limit))))
            if wanted != "auto":
                log.warning(
                    f"device_train_microbatch_size {wanted} does not fit on the {gpu.name}, so the run uses "
                    f"{self.rows}. Its batches stay the same."
                )
        self._apply_limit_file()
        self.shared_rows = min(gather(self.rows))
        self.eval_rows = self._fit_evaluation(dry_run, to_come + headroom)
        release_memory()
        torch.cuda.reset_peak_memory_stats(self.device)

    def _apply_limit_file(self) -> None:
        path = self.config.run_folder and self.config.run_folder / LIMIT_FILE
        rows = self.rows
        if path and path.exists():
            limit = json.loads(path.read_bytes())
            check_format(str(path), limit["format_version"], LIMIT_FORMAT)
            rows = limit["rows"] if limit["setup"] == self._setup else rows
        if rows < self.rows:
            log.warning(f"An earlier job ran out of memory, so device_train_microbatch_size is {rows}, by {path}.")
            self.rows = rows

    def _fit_evaluation(self, dry_run: DryRun, held_back: int) -> int:
        """Return the rows of an evaluation microbatch. Only one with more tokens than in training needs a trial."""
        config = self.config
        configured = config.device_eval_microbatch_size
        wanted = configured if isinstance(configured, int) else self.shared_rows
        corpus = config.loaders_in_use[-1].corpus
        length = corpus.max_seq_len if corpus else self.max_seq_len
        if len(config.loaders_in_use) == 1 or (wanted <= self.shared_rows and length <= self.max_seq_len):
            return wanted
        most = min(wanted, _most_rows(config.global_eval_batch_size or config.global_train_batch_size, world_size()))
        rows = min(gather(largest(lambda rows: dry_run.fits(rows, length, held_back, training=False), most)))
        if not rows:
            raise UserError(
                f"Not even device_eval_microbatch_size 1, of {length:,} tokens, fits on the GPU. "
                "Lower eval_loader.dataset.max_seq_len."
            )
        if rows < most:
            log.warning(f"device_eval_microbatch_size {wanted} does not fit on the GPU, so evaluation uses {rows}.")
        return rows


def auto_limit(config: RunConfig, max_seq_len: int, ranks: int, on_gpu: bool) -> int:
    """Return the microbatch size that `auto` takes if memory is no limit."""
    tokens = GPU_MICROBATCH_TOKENS if on_gpu else CPU_MICROBATCH_TOKENS
    return min(_most_rows(config.global_train_batch_size, ranks), max(1, tokens // max_seq_len))


def state_bytes(config: RunConfig, model: nn.Module, ranks: int) -> dict[str, int]:
    """Return the bytes that each rank holds throughout a run, whatever the microbatch, by what they are for."""
    weights = sum(each.nbytes for each in model.parameters())
    trained = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    moments = 2 * trained - sum(each.nbytes for each in _muon_matrices(config, model))  # Muon keeps one, not two
    shards = config.fsdp_config.shards(ranks) if config.fsdp_config else 1
    if shards > 1:  # the parameters outside the blocks are gathered, and so are their gradients
        communication = 2 * sum(each.nbytes for name, each in model.named_parameters() if layer_of(name) is None)
    else:  # DDP's buckets
        communication = trained if ranks > 1 else 0
    return {
        "weights": (weights + (trained if config.algorithms.ema else 0)) // shards,
        "gradients": trained // shards + communication,
        "optimizer": moments // shards,
    }


def update_bytes(config: RunConfig, model: nn.Module) -> int:
    """Return the memory that the optimizer's update needs for a moment. Only Muon's is large."""
    stacks: Counter[torch.Size] = Counter()
    for matrix in _muon_matrices(config, model):
        stacks[matrix.shape] += matrix.nbytes
    return _MUON_STACK_COPIES * max(stacks.values(), default=0)


def largest(fits: Callable[[int], bool], most: int) -> int:
    """Return the largest size up to `most` that fits, or 0 if none does. It tries `most` first, and then bisects."""
    good, bad = (most, most + 1) if fits(most) else (0, most)
    while bad - good > 1:
        size = (good + bad) // 2
        good, bad = (size, bad) if fits(size) else (good, size)
    return good


def release_memory() -> None:
    """Give the GPU's unused memory back to the driver. NCCL allocates from there, and not from torch's cache."""
    gc.collect()
    torch.cuda.empty_cache()


def _muon_matrices(config: RunConfig, model: nn.Module) -> list[torch.Tensor]:
    matrices = block_matrices(model) if config.optimizer.name in ("muon", "normuon") else {}
    return [matrix for matrix in matrices if matrix.requires_grad]


def _most_rows(batch_size: int, ranks: int) -> int:
    return math.ceil(batch_size / ranks) + 1  # a rank may get a little more than its share


def _smaller(rows: int) -> int:
    return max(1, int(rows * _SHRINK))


def _asked_for(error: torch.OutOfMemoryError) -> str:
    """Return the sentences of torch's message that say what was asked for and what was free."""
    return " ".join(f"{sentence}." for sentence in str(error).split(". ")[1:3])


def _advice_for_one_row(config: RunConfig) -> str:
    fixes = (
        "Lower max_seq_len" if config.recomputes_blocks else "Set model.gradient_checkpointing: true, lower max_seq_len"
    )
    return f"{fixes}, or check with nvidia-smi that no other process holds the GPU's memory."
