"""Which documents of its epoch an upstream run had used, from their lengths and its counters alone.

Upstream permutes the documents by PCG64DXSM(shuffle_seed + epoch) and strides them over the ranks.
Without packing, the sample counter is then exact. With packing, every rank has filled the same
number of rows, so each has used the start of its own sequence, up to its share of the tokens.
Only the documents in its packing buffer at the time are in doubt.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np

from flexbert.data.order.line import Order
from flexbert.data.storage.index import LengthIndex
from flexbert.errors import UserError

_CHUNK = 1 << 22  # documents at a time
_SIMULATED_DOCUMENTS = 200_000  # at most, to estimate upstream's padding


@dataclass(frozen=True)
class UpstreamRun:
    """The settings of an upstream run, and its counters within the epoch."""

    order: Order
    epoch: int
    samples: int
    tokens: int
    world_size: int
    microbatch_size: int
    device_batch_size: int
    counts_padding: bool

    @property
    def row_tokens(self) -> int:
        """The capacity in tokens of one of upstream's packed rows, which is a whole microbatch."""
        return self.microbatch_size * self.order.max_seq_len

    @property
    def buffer_size(self) -> int:
        """The number of documents that upstream's packer buffers on each rank."""
        return 5 * self.device_batch_size


def used_documents(run: UpstreamRun, index: LengthIndex) -> tuple[np.ndarray, int]:
    """Return whether the run had used each document, and about how many answers may be wrong in each direction."""
    count = index.meta.documents
    sequence = np.arange(count, dtype=np.min_scalar_type(count))
    if run.order.shuffle:
        np.random.Generator(np.random.PCG64DXSM(run.order.shuffle_seed + run.epoch)).shuffle(sequence)
    used = np.zeros(count, bool)
    if not run.order.sequence_packing or not run.tokens:
        if run.samples > count + run.world_size:
            raise _sample_count_error(run, count)
        used[sequence[: run.samples]] = True
        return used, 0

    narrow = np.min_scalar_type(run.order.max_seq_len)
    lengths = np.concatenate([np.minimum(chunk, run.order.max_seq_len).astype(narrow) for chunk in index.chunks()])
    rank_tokens = run.tokens / run.world_size
    doubt = run.world_size * run.buffer_size
    rows = run.tokens / run.row_tokens
    if run.counts_padding:
        sample = lengths[sequence[:: run.world_size][:_SIMULATED_DOCUMENTS]]
        fill = _share_of_rows_filled(run, sample.tolist(), rank_tokens)
        rank_tokens *= fill
        doubt += int(0.1 * (1 - fill) * run.samples)  # the padding is known to about a tenth
    for rank in range(run.world_size):
        _mark_first_tokens(sequence[rank :: run.world_size], lengths, rank_tokens, used)

    # The sample counter also counts the padding of a row, if it has any.
    found = int(np.count_nonzero(used))
    slack = doubt + 0.02 * run.samples
    if not run.samples - 1.1 * rows - slack <= found <= run.samples + slack:
        raise _sample_count_error(run, found)
    return used, doubt


def _mark_first_tokens(sequence: np.ndarray, lengths: np.ndarray, tokens: float, used: np.ndarray) -> None:
    """Set `used` for the leading documents of `sequence` whose lengths sum to at most `tokens`."""
    for start in range(0, len(sequence), _CHUNK):
        documents = sequence[start : start + _CHUNK]
        ends = np.cumsum(lengths[documents], dtype=np.int64)
        used[documents[: np.searchsorted(ends, tokens, side="right")]] = True
        tokens -= int(ends[-1])
        if tokens <= 0:
            return


def _share_of_rows_filled(run: UpstreamRun, lengths: list[int], token_limit: float) -> float:
    """Return the fraction of upstream's packed rows that is not padding, by simulating its best-fit packer."""
    rows = max(1, run.device_batch_size // run.microbatch_size)
    source = 0
    waiting: list[int] = []
    capacity = padding = 0
    while capacity < token_limit and (source < len(lengths) or not capacity):
        spaces = [run.row_tokens] * rows
        queue = waiting[::-1]
        waiting = []
        while True:
            for length in queue:
                row = bisect_left(spaces, length)
                if row == rows:
                    waiting.append(length)
                else:
                    insort(spaces, spaces.pop(row) - length)
            # It draws whole batches, for as long as those that did not fit leave room for one.
            batches = min(run.buffer_size - len(waiting), run.buffer_size - 1) // run.device_batch_size
            queue = lengths[source : source + batches * run.device_batch_size]
            source += len(queue)
            if not queue:
                break
        capacity, padding = capacity + rows * run.row_tokens, padding + sum(spaces)
    return 1 - padding / capacity


def _sample_count_error(run: UpstreamRun, found: int) -> UserError:
    return UserError(
        f"The checkpoint counts {run.samples:,} samples in this epoch, but by this config it would have used "
        f"{found:,} documents. Use the data, max_seq_len, sequence_packing and count_padding_tokens that upstream "
        "trained with, or set reset_data: true to start the data over."
    )
