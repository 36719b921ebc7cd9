"""The hashes behind the data order, the masks, and the names of stored things.

These may never change: a resumed run must see the order that it started with. That is also why
NumPy's generators are not used, as their streams may differ between versions.
"""

import hashlib
import json

import numpy as np

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def key_of(*parts: int | str) -> np.uint64:
    """Hash `parts` into a 64-bit seed for `draw`."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def draw(key: np.uint64 | np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return 64 random bits for each of `indices`: those outputs of splitmix64, seeded with `key`.

    Under one key, different indices give different values.
    """
    state = indices.astype(np.uint64)
    state += np.uint64(1)
    state *= GOLDEN_GAMMA
    state += key
    state ^= state >> np.uint64(30)
    state *= np.uint64(0xBF58476D1CE4E5B9)
    state ^= state >> np.uint64(27)
    state *= np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return state


def digest_of(value: object) -> str:
    """Return a short hash of a JSON value. Some digests are stored, so the name of a class must not enter one."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()
