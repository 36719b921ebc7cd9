"""The loss of a chunk of logits: one pass for its value, and one that overwrites them with its gradient."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from flexbert.config.model import FlexBertConfig
from flexbert.kernels.triton.launch import Value, launch, next_power_of_2

BLOCKS = [(8192, 16), (4096, 8), (8192, 8), (16384, 32), (2048, 4)]  # logits at once, and warps


def candidates(
    config: FlexBertConfig, generation: int, dtype: torch.dtype, wide: bool
) -> dict[str, "CrossEntropyChunk"]:
    """Return a variant for each block size and number of warps to autotune, by name."""
    blocks = BLOCKS if wide else BLOCKS[: 3 if generation else 1]
    return {f"triton {block}w{warps}": CrossEntropyChunk(block, warps) for block, warps in blocks}


@dataclass(frozen=True)
class CrossEntropyChunk:
    """The fused form of `cross_entropy_chunk`, with one program for each row."""

    block: int
    warps: int

    @torch.compiler.disable
    def __call__(
        self, logits: Tensor, labels: Tensor, scale: float, smoothing: float, z_weight: float, grad: bool
    ) -> Tensor:
        """Return each row's loss, z-loss and correctness, as [3, rows]. With `grad`, `logits` becomes its gradient."""
        rows, vocabulary = logits.shape
        results = logits.new_empty(3, rows, dtype=torch.float32)
        launch(
            cross_entropy_rows,
            (rows,),
            logits.device,
            *(logits, labels.contiguous(), results, rows, float(scale), float(smoothing), float(z_weight)),
            *(vocabulary, bool(smoothing), grad, min(self.block, next_power_of_2(vocabulary))),
            num_warps=self.warps,
        )
        return results


@triton.jit
def _logits(row: Value, columns: Value, scale: Value, VOCABULARY: tl.constexpr) -> Value:
    """Load these columns of a row of logits as fp32, times `scale`, with -inf past the vocabulary."""
    x = scale * tl.load(row + columns, columns < VOCABULARY).to(tl.float32)
    return tl.where(columns < VOCABULARY, x, float("-inf"))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["labels"])
def cross_entropy_rows(
    logits: Value, labels: Value, results: Value, rows: Value, scale: Value, smoothing: Value, z_weight: Value,
    VOCABULARY: tl.constexpr, SMOOTH: tl.constexpr, GRAD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write one row's loss, z-loss and correctness. With GRAD, overwrite its logits with their gradient."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    label = tl.load(labels + row)
    known = (label >= 0) & (label < VOCABULARY)
    labelled = tl.where(known, scale * tl.load(logits + label, known).to(tl.float32), float("nan"))

    # A block costs one reduction, for its peak. The sums are relative to the highest so far, and reduced at the end.
    peak = float("-inf")
    peak_block = 0
    sums, plain_sums = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = _logits(logits, columns, scale, VOCABULARY)
        if SMOOTH:
            plain_sums += tl.where(columns < VOCABULARY, x, 0.0)
        new_peak = tl.maximum(peak, tl.max(x))
        peak_block = tl.where(new_peak > peak, start // BLOCK, peak_block)
        sums, peak = sums * tl.exp(peak - new_peak) + tl.exp(x - new_peak), new_peak

    columns = peak_block * BLOCK + tl.arange(0, BLOCK)
    predicted = tl.min(tl.where(_logits(logits, columns, scale, VOCABULARY) == peak, columns, VOCABULARY))
    log_total = peak + tl.log(tl.sum(sums))
    z_loss = z_weight * log_total * log_total
    expected = (1 - smoothing) * labelled
    if SMOOTH:
        expected += smoothing * tl.sum(plain_sums) / VOCABULARY
    tl.store(results + row, log_total - expected + z_loss)
    tl.store(results + rows + row, z_loss)
    tl.store(results + 2 * rows + row, tl.where(predicted == label, 1.0, 0.0))

    if GRAD:
        tl.debug_barrier()  # every thread has read what another is about to overwrite
        for start in range(0, VOCABULARY, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            grad = tl.exp(_logits(logits, columns, scale, VOCABULARY) - log_total) * (1 + 2 * z_weight * log_total)
            grad -= smoothing / VOCABULARY + tl.where(columns == label, 1 - smoothing, 0.0)
            tl.store(logits + columns, scale * grad, columns < VOCABULARY)
