"""Compare the vectors of queries and documents, and find each query's best documents, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BLOCK_CELLS = 1 << 24  # the most dot products that exist at once


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for it."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def bounds_of(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return where consecutive groups of these sizes start, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


class Vectors(NamedTuple):
    """The vectors of some texts: one for each text, or one for each of its tokens."""

    values: Tensor  # [vectors, dimensions]
    bounds: np.ndarray  # [texts + 1], on the host: text i has the vectors from bounds[i] to bounds[i + 1]

    @classmethod
    def joined(cls, parts: Sequence["Vectors"]) -> "Vectors":
        """Concatenate the vectors of several groups of texts."""
        counts = np.concatenate([np.diff(part.bounds) for part in parts])
        return cls(torch.cat([part.values for part in parts]), bounds_of(counts))

    @property
    def texts(self) -> int:
        """The number of texts."""
        return len(self.bounds) - 1

    def take(self, texts: np.ndarray) -> "Vectors":
        """Return the vectors of the texts with these numbers."""
        counts = np.diff(self.bounds)[texts]
        bounds = bounds_of(counts)
        rows = np.arange(bounds[-1]) + np.repeat(self.bounds[texts] - bounds[:-1], counts)
        return Vectors(self.values.index_select(0, to_device(rows, self.values.device)), bounds)


Similarity = Callable[[Vectors, Vectors], Tensor]
"""Takes queries and documents, and returns their scores as [queries, documents]."""


def query_blocks(vector_counts: np.ndarray, documents: int) -> Iterator[slice]:
    """Yield slices of the queries, each small enough that its vectors times `documents` fit in `BLOCK_CELLS`."""
    size = max(1, BLOCK_CELLS // (documents * int(vector_counts.max(initial=1))))
    return (slice(start, start + size) for start in range(0, len(vector_counts), size))


def best_dot_products(probes: Tensor, texts: Vectors) -> Tensor:
    """Return [probes, texts]: the largest dot product of each row of `probes` with any vector of each text.

    Texts of about one length are taken together, a block at a time. The backward pass keeps only where each maximum
    was, so the dot products never exist whole.
    """
    lengths = np.diff(texts.bounds)
    longest_first = np.argsort(-lengths, kind="stable")
    blocks, start = [], 0
    while start < len(lengths):
        length = int(lengths[longest_first[start]])
        group = longest_first[start : start + max(1, BLOCK_CELLS // (length * len(probes)))]
        group = group[2 * lengths[group] > length]
        # A shorter text repeats its last vector, which changes no maximum.
        rows = texts.bounds[group, None] + np.minimum(np.arange(length), lengths[group, None] - 1)
        values = texts.values[to_device(rows.ravel(), probes.device)]
        parts = probes.split(max(1, BLOCK_CELLS // rows.size))
        blocks.append(torch.cat([(part @ values.T).unflatten(1, rows.shape).max(2).values for part in parts]))
        start += len(group)
    return torch.cat(blocks, 1).index_select(1, to_device(longest_first.argsort(), probes.device))


class TopK:
    """Each query's best documents among those added so far, by exact search.

    Args:
        queries: Their vectors.
        k: How many documents to keep for each.
        similarity: The task's method of that name.
        ceilings: For each query, the highest score to keep. A document above it scores minus infinity.
    """

    def __init__(self, queries: Vectors, k: int, similarity: Similarity, ceilings: Tensor | None = None) -> None:
        self.queries, self.k, self.similarity, self.ceilings = queries, k, similarity, ceilings
        self.scores = queries.values.new_empty(queries.texts, 0)  # [queries, up to k], the best first
        self.numbers = self.scores.long()  # of those documents

    @torch.no_grad()
    def add(self, documents: Vectors, numbers: np.ndarray) -> None:
        """Score more documents, which are known by these `numbers`. It does not wait for the device."""
        new_numbers = to_device(numbers.astype(np.int64), self.scores.device)
        kept_scores, kept_numbers = [], []
        for block in query_blocks(np.diff(self.queries.bounds), documents.texts):
            queries = self.queries.take(np.arange(self.queries.texts)[block])
            scores = torch.cat([self.scores[block], self.similarity(queries, documents)], 1)
            if self.ceilings is not None:
                scores = scores.masked_fill(scores > self.ceilings[block, None], -torch.inf)
            candidates = torch.cat([self.numbers[block], new_numbers.expand(queries.texts, -1)], 1)
            best = scores.topk(min(self.k, scores.shape[1]))
            kept_scores.append(best.values)
            kept_numbers.append(candidates.gather(1, best.indices))
        self.scores, self.numbers = torch.cat(kept_scores), torch.cat(kept_numbers)
