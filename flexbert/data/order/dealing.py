"""Sharing a step's samples among ranks and microbatches. Every rank works out the same answer."""

import heapq
import math

import numpy as np

TOLERANCE = 1.01


def deal(
    lengths: np.ndarray, world_size: int, microbatch_tokens: int, costs: np.ndarray | None = None
) -> list[list[np.ndarray]]:
    """For each rank, for each microbatch, its places in `lengths`.

    Ranks get equal `costs`, which are integers that grow with the lengths, or else equal tokens. All get the same
    number of microbatches: the fewest that keeps each within 1% of `microbatch_tokens`, since users tune that size
    to fill their memory.
    """
    hands = _to_lightest(np.argsort(-lengths, kind="stable"), lengths if costs is None else costs, world_size)
    limit = microbatch_tokens * TOLERANCE
    count = max(1, math.ceil(max(lengths[hand].sum() for hand in hands) / limit))
    while True:
        dealt = [_to_lightest(hand, lengths, count) for hand in hands]
        if all(len(part) <= 1 or lengths[part].sum() <= limit for parts in dealt for part in parts):
            return dealt
        count += 1


def _to_lightest(longest_first: np.ndarray, lengths: np.ndarray, count: int) -> list[np.ndarray]:
    if count == 1:
        return [longest_first]
    # An entry is load * count + pile, because a heap of plain integers is the fastest.
    loads, piles = list(range(count)), []
    for weight in (lengths[longest_first].astype(np.int64) * count).tolist():
        piles.append(heapq.heapreplace(loads, loads[0] + weight))
    pile_of = np.array(piles, np.int64) % count
    ends = np.cumsum(np.bincount(pile_of, minlength=count))
    return np.split(longest_first[np.argsort(pile_of, kind="stable")], ends[:-1])
