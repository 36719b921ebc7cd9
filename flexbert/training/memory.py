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
from functools import cache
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

    def peak_bytes(self, rows: int, length: int, training: bool = True) -> float:
        """Return the GPU memory that torch holds at the peak of a full microbatch, or infinity if it runs out.

        Args:
            rows: The microbatch's size, in documents.
            length: Each document's length.
            training: False tries a forward pass as in evaluation.
        """
        whole, rest = divmod(int(rows * length * TOLERANCE), length)
        lengths = [length] * whole + ([rest] if rest > 1 else [])
        release_memory()
        torch.cuda.reset_peak_memory_stats(self.device)
        try:
            for _ in range(2 if training else 1):  # a step's later microbatches run beside its gradients
                self._run(self.learner, lengths, training)
        except torch.OutOfMemoryError:
            return math.inf
        finally:
            self.learner.zero_grad()
        return torch.cuda.max_memory_reserved(self.device)

    def _run(self, module: nn.Module, lengths: list[int], training: bool = True) -> None:
        """Run a microbatch of dummy documents forward, and backward if `training`. The task's state is restored."""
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
        stored: The `state_dict` in the checkpoint that the run resumes, if any. The size decides the order of the
            sums, so an exact resume needs the same one.
    """

    def __init__(self, config: RunConfig, dry_run: DryRun, stored: dict[str, Any]) -> None:
        self.config, self.max_seq_len = config, dry_run.max_seq_len
        self._setup: dict[str, Any] = {}  # all that the choice on GPUs depends on
        self._is_kept = False  # whether a resume takes it over
        configured = config.device_train_microbatch_size
        self.rows = auto_limit(config, self.max_seq_len, world_size(), False) if configured == "auto" else configured
        if dry_run.device.type == "cuda":
            with phase("Fitting the microbatch to the GPU's memory"):
                self._fit_to_gpu(dry_run, stored)
        if configured == "auto":
            log.info(f"device_train_microbatch_size is {self.rows}.")

        self._rows_by_rank = gather(self.rows)
        self.shared_rows = min(self._rows_by_rank)  # evaluation and the probes need as many passes on every rank
        configured_for_eval = config.device_eval_microbatch_size
        self.eval_rows = configured_for_eval if isinstance(configured_for_eval, int) else self.shared_rows
        if dry_run.device.type == "cuda":
            self._fit_evaluation(dry_run)
            release_memory()
            torch.cuda.reset_peak_memory_stats(dry_run.device)

    def state_dict(self) -> dict[str, Any]:
        """Return every rank's size for a checkpoint, or `{}` if a resume should choose anew. Call it on all ranks."""
        if not self._setup:
            return {}
        before, self._rows_by_rank = self._rows_by_rank, gather(self.rows)
        for number, rows in enumerate(self._rows_by_rank):
            if rank() == 0 and number > 0 and rows < before[number]:  # a launcher may show only rank 0's log
                log.warning(f"Rank {number} ran out of GPU memory, and has gone on with microbatches of {rows} rows.")
        return {"setup": self._setup, "rows": self._rows_by_rank} if self._is_kept else {}

    def shrink(self, batch: StepBatch) -> bool:
        """Lower the size after `batch` has run out of memory. Return False if it is already one row."""
        if self.rows == 1:
            return False
        tokens = max(len(microbatch.packing.position_ids) for microbatch in batch.microbatches())
        before, self.rows = self.rows, _shrink_rows(min(self.rows, math.ceil(tokens / self.max_seq_len)))
        log.warning(
            f"Step {batch.step} ran out of GPU memory. It starts again with device_train_microbatch_size {self.rows} "
            f"in place of {before}, which the run keeps. Its batches stay the same."
        )
        return True

    @contextmanager
    def limiting_the_next_job(self) -> Iterator[None]:
        """Turn a GPU out-of-memory error into one with advice, and save a smaller microbatch size for the restart."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            problem = f"The GPU ran out of memory with device_train_microbatch_size {self.rows}. {_oom_details(error)}"
            if self.rows == 1:
                raise FlexBertError(f"{problem} {_advice_for_one_row(self.config)}") from error
            rows = _shrink_rows(min(self.rows, _max_rows_per_rank(self.config.global_train_batch_size, world_size())))
            folder = self.config.run_folder
            if not folder:
                raise FlexBertError(f"{problem} Set it to {rows}.") from error
            write_json(folder / LIMIT_FILE, {"format_version": LIMIT_FORMAT, "setup": self._setup, "rows": rows})
            raise FlexBertError(
                f"{problem} Started again, the run uses {rows}, as {folder / LIMIT_FILE} now says. "
                "A Slurm job requeues itself."
            ) from error

    def _fit_to_gpu(self, dry_run: DryRun, stored: dict[str, Any]) -> None:
        """Set `rows` to the stored or configured size if it fits in GPU memory, and else search by trial passes."""
        config, gpu = self.config, torch.cuda.get_device_properties(dry_run.device)
        self._setup = {
            "configured": config.device_train_microbatch_size,
            "batch_size": config.global_train_batch_size,
            "max_seq_len": self.max_seq_len,
            "precision": config.precision,
            "gradient_checkpointing": config.recomputes_blocks,
            "gpus": dict(Counter(gather(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"))),
        }
        is_same_setup = stored.get("setup") == self._setup
        wanted = stored["rows"][rank()] if is_same_setup else config.device_train_microbatch_size
        most = _max_rows_per_rank(config.global_train_batch_size, world_size())
        peak_bytes = cache(lambda rows: dry_run.peak_bytes(min(rows, most), self.max_seq_len))

        one_row = peak_bytes(1)  # first, since it loads the kernels, which take memory outside torch's
        room = _bytes_available_for_trial(config, dry_run)
        learner = dry_run.learner
        update = _weight_and_gradient_bytes(learner) + update_bytes(config, learner)
        if not all(gather(max(one_row, update) <= room)):
            raise _too_large_error(config, has_run_before=is_same_setup)

        self._is_kept = True
        if wanted != "auto" and all(gather(peak_bytes(wanted) <= room)):
            self.rows = wanted
        else:
            limit = auto_limit(config, self.max_seq_len, world_size(), True)
            limit = limit if wanted == "auto" else min(limit, wanted)
            self.rows = max(1, min(gather(most_rows_within(room - HEADROOM * gpu.total_memory, peak_bytes, limit))))
            if wanted != "auto":
                log.warning(
                    f"device_train_microbatch_size {wanted} does not fit on the {gpu.name}, so this job uses "
                    f"{self.rows}. Its batches stay the same."
                )
                self._is_kept = not is_same_setup  # it fitted before, so the shortage may pass
        self._apply_limit_file()

    def _apply_limit_file(self) -> None:
        """Lower `rows` to the size that an earlier job with the same setup saved when it ran out of memory."""
        folder = self.config.run_folder
        if not (folder and (folder / LIMIT_FILE).exists()):
            return
        path = folder / LIMIT_FILE
        limit = json.loads(path.read_bytes())
        check_format(str(path), limit["format_version"], LIMIT_FORMAT)
        if limit["setup"] == self._setup and limit["rows"] < self.rows:
            self.rows = limit["rows"]
            log.warning(f"An earlier job ran out of memory, so device_train_microbatch_size is {self.rows}, by {path}.")

    def _fit_evaluation(self, dry_run: DryRun) -> None:
        """Lower `eval_rows` to what fits in GPU memory. Only a microbatch larger than training's is tried."""
        config = self.config
        corpus = config.loaders_in_use[-1].corpus
        length = corpus.max_seq_len if corpus else self.max_seq_len
        if len(config.loaders_in_use) == 1 or (self.eval_rows <= self.shared_rows and length <= self.max_seq_len):
            return
        batch_size = config.global_eval_batch_size or config.global_train_batch_size
        limit = min(self.eval_rows, _max_rows_per_rank(batch_size, world_size()))
        room = _bytes_available_for_trial(config, dry_run) - HEADROOM * torch.cuda.mem_get_info(dry_run.device)[1]
        rows = min(gather(most_rows_within(room, lambda rows: dry_run.peak_bytes(rows, length, False), limit)))
        if not rows:
            raise UserError(
                f"Not even device_eval_microbatch_size 1, of {length:,} tokens, fits on the GPU. "
                "Lower eval_loader.dataset.max_seq_len."
            )
        if rows < limit:
            log.warning(
                f"device_eval_microbatch_size {self.eval_rows} does not fit on the GPU, so this job uses {rows}."
            )
            self.eval_rows = rows


@contextmanager
def explaining_out_of_memory(config: RunConfig, has_run_before: bool) -> Iterator[None]:
    """Turn running out of GPU memory before the first step into an error that names the fix."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise _too_large_error(config, has_run_before, _oom_details(error)) from error


def auto_limit(config: RunConfig, max_seq_len: int, ranks: int, on_gpu: bool) -> int:
    """Return the microbatch size, in rows of `max_seq_len` tokens, that `auto` takes if memory is no limit."""
    tokens = GPU_MICROBATCH_TOKENS if on_gpu else CPU_MICROBATCH_TOKENS
    return min(_max_rows_per_rank(config.global_train_batch_size, ranks), max(1, tokens // max_seq_len))


def state_bytes(config: RunConfig, model: nn.Module, ranks: int) -> dict[str, int]:
    """Return the bytes of `weights`, `gradients` and `optimizer` state that each rank holds throughout a run."""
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
    """Estimate the temporary bytes that the optimizer's step needs. It is 0 for all optimizers but Muon's."""
    stacks: Counter[torch.Size] = Counter()
    for matrix in _muon_matrices(config, model):
        stacks[matrix.shape] += matrix.nbytes
    return _MUON_STACK_COPIES * max(stacks.values(), default=0)


def most_rows_within(room: float, bytes_for: Callable[[int], float], limit: int) -> int:
    """Return the largest microbatch size, up to `limit`, that needs no more than `room` bytes; 0 if there is none.

    It works up from one row. Memory grows at most in proportion to the rows, so the trials seldom run out of it.
    """
    good, bad, rows = 0, limit + 1, 1
    while rows > good:
        needed = bytes_for(rows)
        if needed <= room:
            good = rows
            rows = min(bad - 1, max(rows + 1, int(rows * room / needed)))
        else:
            bad = rows
            rows = (good + bad) // 2
    return good


def release_memory() -> None:
    """Give the GPU's unused memory back to the driver. NCCL allocates from there, and not from torch's cache."""
    gc.collect()
    torch.cuda.empty_cache()


def _bytes_available_for_trial(config: RunConfig, dry_run: DryRun) -> int:
    """Return the GPU bytes that a trial pass may use: all that is available, less the optimizer's and DDP's state."""
    free, total = torch.cuda.mem_get_info(dry_run.device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(dry_run.device))
    available = min(allowed, free + torch.cuda.memory_reserved(dry_run.device))
    state = sum(state_bytes(config, dry_run.learner, world_size()).values())
    return available - max(0, state - _weight_and_gradient_bytes(dry_run.learner))


def _weight_and_gradient_bytes(model: nn.Module) -> int:
    return sum(each.nbytes * (2 if each.requires_grad else 1) for each in model.parameters())


def _muon_matrices(config: RunConfig, model: nn.Module) -> list[torch.Tensor]:
    """Return the trainable matrices that Muon updates, or `[]` with any other optimizer."""
    matrices = block_matrices(model) if config.optimizer.name in ("muon", "normuon") else {}
    return [matrix for matrix in matrices if matrix.requires_grad]


def _max_rows_per_rank(batch_size: int, ranks: int) -> int:
    """Return the most rows of a global batch that one rank can get: an even split rounded up, plus one."""
    return math.ceil(batch_size / ranks) + 1  # a rank may get a little more than its share


def _shrink_rows(rows: int) -> int:
    """Return the microbatch size to try after running out of memory: three quarters of `rows`, and at least 1."""
    return max(1, int(rows * _SHRINK))


def _oom_details(error: torch.OutOfMemoryError) -> str:
    """Return the sentences of torch's message that say what was asked for and what was free."""
    return " ".join(f"{sentence}." for sentence in str(error).split(". ")[1:3])


def _too_large_error(config: RunConfig, has_run_before: bool, *details: str) -> FlexBertError:
    """Return the error for a GPU on which even a microbatch of one row does not fit.

    If the run has fitted before, it is not a `UserError`, so that Slurm requeues the job.
    """
    problem = "The GPU has no room for the model, even with device_train_microbatch_size 1."
    message = " ".join([problem, *details, _advice_for_one_row(config)])
    return FlexBertError(message) if has_run_before else UserError(message)


def _advice_for_one_row(config: RunConfig) -> str:
    """Return what to try when even a microbatch of one row runs out of GPU memory."""
    first = "" if config.recomputes_blocks else "Set model.gradient_checkpointing: true. "
    return f"{first}Lower max_seq_len, or check with nvidia-smi that no other process holds the GPU's memory."
