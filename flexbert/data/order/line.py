"""A source's "line": the endless stream of its documents, shuffled anew in each epoch and laid end to end.

An offset or cursor on it counts tokens with sequence packing, and samples without. A block is 1,024 consecutive
documents. A window is a set of blocks whose documents are shuffled together.

Finding an offset takes no pass over the corpus. The epoch comes by division, the window by
bisecting the windows' sums, and the document by bisecting that one window.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flexbert.data.hashing import draw, key_of
from flexbert.data.order.unseen import UnseenDocuments
from flexbert.data.storage.index import BLOCK, Cut, LengthIndex, Size

WINDOW_BLOCKS = 1024  # blocks of documents that are shuffled together
PIECE_BITS = 24  # the low bits of a sample's id, which number the pieces of a split document

SAMPLE = np.dtype([("source", "<i4"), ("epoch", "<i8"), ("index", "<i8"), ("piece", "<i4"), ("length", "<i4")])
"""A document, or one piece of a split document, as it stands on the line."""


@dataclass(frozen=True)
class Order:
    """The settings that decide the order of a source's documents."""

    max_seq_len: int
    sequence_packing: bool = True  # whether a sample takes its length on the line, or 1
    shuffle: bool = True
    shuffle_seed: int = 9176
    long_documents: str = "cut"
    epoch_limit: int | None = None  # an epoch ends at this offset, whatever is left

    @property
    def cut(self) -> Cut:
        """How documents longer than `max_seq_len` become samples: truncated, or split."""
        return Cut(self.max_seq_len, split=self.long_documents == "split")


class _Epoch(NamedTuple):
    number: int
    blocks: np.ndarray  # [windows, blocks in a window]; past the last block where a window has fewer
    starts: np.ndarray  # [windows + 1] offsets in the epoch
    before: np.ndarray  # [2, windows + 1]: the epoch's tokens and samples before each window


class _Window(NamedTuple):
    place: tuple[int, int]  # epoch, window
    names: np.ndarray  # index << PIECE_BITS | piece
    lengths: np.ndarray
    starts: np.ndarray  # [samples + 1] offsets in the epoch


class Line:
    """Random access to one source's shuffled stream of samples. Document lengths are read only when needed."""

    def __init__(
        self,
        source: str,
        index: LengthIndex,
        order: Order,
        unseen: UnseenDocuments | None = None,
        window_blocks: int | None = None,
        shuffle_key: str | None = None,
    ) -> None:
        """`unseen` resumes an upstream run: its epoch holds only the documents that upstream had not used.

        `shuffle_key` seeds the shuffle in place of the source's name.
        """
        self.source = source
        self.shuffle_key = shuffle_key or source
        self.index = index
        self.order = order
        self.unseen = unseen
        self.window_blocks = window_blocks or WINDOW_BLOCKS
        self.tokens, self.samples = index.size(order.cut)
        self._blocks = -(-index.meta.documents // BLOCK)
        self._whole_size = self.tokens if order.sequence_packing else self.samples
        self.epoch_size = min(self._whole_size, order.epoch_limit or self._whole_size)
        self._last_epoch: _Epoch | None = None
        self._last_window: _Window | None = None

    def take(self, start: int, stop: int) -> np.ndarray:
        """Return the `SAMPLE` records that start at offsets [start, stop), in tokens if packing or else samples."""
        return self.spans(start, stop)[0] if start < stop else np.empty(0, SAMPLE)

    def spans(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the samples that start at stream offsets [start, stop), and their [samples + 1] boundary offsets."""
        parts: list[np.ndarray] = []
        bounds: list[np.ndarray] = []
        while True:
            epoch, offset = divmod(start, self.epoch_size)
            window = self._window_at(epoch, offset)
            end = min(offset + stop - start, int(window.starts[-1]), self.epoch_size)
            first, last = window.starts.searchsorted([offset, end])
            part = np.zeros(last - first, SAMPLE)
            part["epoch"] = epoch
            part["index"], part["piece"] = np.divmod(window.names[first:last], 1 << PIECE_BITS)
            part["length"] = window.lengths[first:last]
            parts.append(part)
            offsets = start - offset + np.minimum(window.starts[first : last + 1], self.epoch_size)
            start += end - offset
            if start >= stop:
                return (np.concatenate(parts), np.concatenate([*bounds, offsets])) if bounds else (part, offsets)
            bounds.append(offsets[:-1])

    def next_start(self, offset: int) -> int:
        """Return the offset of the first sample that starts at or after `offset`."""
        return int(self.spans(offset, offset)[1][0])

    def size_before(self, offset: int) -> Size:
        """Count the tokens and samples that start before `offset`, without listing them."""
        epoch, offset = divmod(offset, self.epoch_size)
        is_limited = self.epoch_size < self._whole_size  # then no two epochs hold the same samples
        total = np.array([self.tokens, self.samples]) * (0 if is_limited else epoch)
        for number in range(0 if is_limited else epoch, epoch + bool(offset)):
            end = offset if number == epoch else self.epoch_size
            window = self._window_at(number, end)
            taken = window.lengths[: window.starts.searchsorted(end)]
            total += self._epoch(number).before[:, window.place[1]] + [taken.sum(dtype=np.int64), len(taken)]
        return Size(*total.tolist())

    def start_of(self, epoch: int) -> int:
        """Return the stream offset of the first sample of `epoch`."""
        return epoch * self.epoch_size + int(self._epoch(epoch).starts[0])

    def continuing(self, other: "Line", cursor: int) -> int:
        """Convert `cursor`, an offset in the stream `other`, to the offset of the same next sample in this stream.

        The two streams hold one source under different settings, such as another `max_seq_len`.
        """
        upcoming = other.take(cursor, cursor + other.order.max_seq_len)[:1]
        epoch = int(upcoming["epoch"][0])
        number = int(np.argwhere(self._epoch(epoch).blocks == upcoming["index"][0] // BLOCK)[0, 0])
        window = self._window(epoch, number)
        passed = self._sort_keys(epoch, window.names) < self._sort_keys(epoch, names_of(upcoming))
        return epoch * self.epoch_size + int(window.starts[passed.sum()])

    def _epoch(self, number: int) -> _Epoch:
        """Return which blocks of documents each shuffle window of an epoch holds, and the windows' offsets."""
        if self._last_epoch and self._last_epoch.number == number:
            return self._last_epoch
        totals = self.index.block_totals(self.order.cut)
        if self.unseen and self.unseen.epoch == number:
            totals = self.unseen.block_totals(self.index, self.order.cut)
        count = totals.shape[1]
        windows = -(-count // self.window_blocks)
        if self.order.shuffle:
            # Each window takes one block from every stratum of `windows` consecutive blocks, so it
            # is a fair sample even of a corpus that is stored source after source.
            strata = np.arange(-(-count // windows) * windows).reshape(-1, windows)
            ranks = np.argsort(draw(self._key("blocks", number), strata), axis=1)
            blocks = (ranks + strata[:, :1]).T
        else:
            blocks = np.arange(windows * self.window_blocks).reshape(windows, -1)
        sizes = np.pad(totals, [(0, 0), (0, blocks.size - count)]).take(blocks, axis=1).sum(axis=2)
        before = np.column_stack([[self.tokens, self.samples] - sizes.sum(axis=1), sizes]).cumsum(axis=1)
        self._last_epoch = _Epoch(number, blocks, before[0 if self.order.sequence_packing else 1], before)
        return self._last_epoch

    def _window_at(self, epoch: int, offset: int) -> _Window:
        """Return the shuffle window that contains `offset`, counted from the start of `epoch`."""
        return self._window(epoch, int(np.searchsorted(self._epoch(epoch).starts, offset, side="right")) - 1)

    def _window(self, epoch_number: int, number: int) -> _Window:
        """Read and shuffle the samples of one shuffle window of an epoch. The last result is cached."""
        if self._last_window and self._last_window.place == (epoch_number, number):
            return self._last_window
        epoch = self._epoch(epoch_number)
        blocks = epoch.blocks[number]
        blocks = blocks[blocks < self._blocks]
        lengths = self.index.read_blocks(blocks)
        documents = (blocks[:, None] * BLOCK + np.arange(BLOCK)).ravel()[: len(lengths)]
        if self.unseen and self.unseen.epoch == epoch_number:
            lengths = np.where(self.unseen.is_used(documents), 0, lengths)
        names, lengths = _cut_into_samples(documents, lengths, self.order.cut)
        shuffled = np.argsort(self._sort_keys(epoch_number, names))
        names, lengths = names[shuffled], lengths[shuffled]
        sizes = lengths if self.order.sequence_packing else np.ones_like(lengths)
        starts = np.cumsum(np.concatenate([epoch.starts[number : number + 1], sizes]))
        self._last_window = _Window((epoch_number, number), names, lengths, starts)
        return self._last_window

    def _sort_keys(self, epoch: int, names: np.ndarray) -> np.ndarray:
        """Return the keys that sort the sample ids `names` into this epoch's order: random ones, if shuffling."""
        return draw(self._key("documents", epoch), names) if self.order.shuffle else names

    def _key(self, purpose: str, epoch: int) -> np.uint64:
        """Return the seed for shuffling this source's "blocks" or "documents" in `epoch`."""
        return key_of(purpose, self.order.shuffle_seed, self.shuffle_key, epoch)


def names_of(samples: np.ndarray) -> np.ndarray:
    """Return an id for each sample, unique within its source: its document's index and piece number in one integer."""
    return samples["index"] << PIECE_BITS | samples["piece"]


def _cut_into_samples(documents: np.ndarray, lengths: np.ndarray, cut: Cut) -> tuple[np.ndarray, np.ndarray]:
    """Truncate or split documents to `max_seq_len`, and drop empty ones. Return the samples' ids and lengths."""
    counts = cut.samples(lengths)
    if not cut.split:
        return documents[counts] << PIECE_BITS, cut.tokens(lengths[counts]).astype(np.int32)
    pieces = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    left = np.repeat(lengths, counts) - pieces * cut.max_seq_len
    return np.repeat(documents, counts) << PIECE_BITS | pieces, np.minimum(left, cut.max_seq_len).astype(np.int32)
