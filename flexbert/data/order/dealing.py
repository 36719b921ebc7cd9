"""Divide a step's samples among ranks and microbatches. Every rank computes the same answer."""

import heapq
import math

import numpy as np

TOLERANCE = 1.01  # a microbatch may exceed its token budget by this factor


def deal(
    lengths: np.ndarray, world_size: int, microbatch_tokens: int, costs: np.ndarray | None = None
) -> list[list[np.ndarray]]:
    """Return, for each rank and each of its microbatches, the indices of its samples in `lengths`.

    Ranks get equal `costs`, which are integers that grow with the lengths, or else equal tokens. All get the same
    number of microbatches: the fewest that keeps each within 1% of `microbatch_tokens`, since users tune that size
    to fill their memory.
    """
    shares = _balance(np.argsort(-lengths, kind="stable"), lengths if costs is None else costs, world_size)
    limit = microbatch_tokens * TOLERANCE
    count = max(1, math.ceil(max(lengths[share].sum() for share in shares) / limit))
    while True:
        dealt = [_balance(share, lengths, count) for share in shares]
        if all(len(part) <= 1 or lengths[part].sum() <= limit for parts in dealt for part in parts):
            return dealt
        count += 1


def _balance(longest_first: np.ndarray, lengths: np.ndarray, count: int) -> list[np.ndarray]:
    """Return `count` bins of the sample indices `longest_first`, giving each in turn to the least loaded."""
    if count == 1:
        return [longest_first]
    # An entry is load * count + bin, because a heap of plain integers is the fastest.
    loads, bins = list(range(count)), []
    for weight in (lengths[longest_first].astype(np.int64) * count).tolist():
        bins.append(heapq.heapreplace(loads, loads[0] + weight))
    bin_of = np.array(bins, np.int64) % count
    ends = np.cumsum(np.bincount(bin_of, minlength=count))
    return np.split(longest_first[np.argsort(bin_of, kind="stable")], ends[:-1])
