"""How much of each step each source gets."""

import math

from flexbert.config.data import DatasetConfig
from flexbert.data.order.line import WINDOW_BLOCKS
from flexbert.data.order.phase import Shares
from flexbert.data.storage.index import Size

_FEWEST_WINDOW_BLOCKS = 4


def shares_of(dataset: DatasetConfig, sizes: dict[str, Size], packed: bool) -> Shares:
    """In the line's unit: tokens if `packed`, else samples."""
    samples = _samples_of(dataset, sizes)
    given = {name: stream.share for name, stream in (dataset.streams or {}).items() if stream.share is not None}
    tokens = given or {name: samples[name] * size.tokens / size.samples for name, size in sizes.items()}

    phases, temperature = {}, dataset.temperature
    for change in [None, *dataset.schedule]:
        if change and change.shares:
            tokens = {name: change.shares.get(name, 0.0) for name in sizes}
        temperature = (change and change.temperature) or temperature
        largest = max(tokens[name] for name in sizes)
        weights = {name: (tokens[name] / largest) ** (1 / temperature) for name in sizes}
        if not packed:
            weights = {name: weights[name] * size.samples / size.tokens for name, size in sizes.items()}
        start = change.at if change else 0
        total = sum(weights.values())
        # Rounded, so that no machine's last digit can change the order.
        phases[start] = {name: round(weight / total, 12) for name, weight in weights.items()}
    return tuple(phases.items())


def windows_of(shares: Shares) -> dict[str, int]:
    """The blocks in each source's window. They share one window, so a seek costs the same for any number of them.

    A block still makes up at most a thousandth of a step, as it does in the shuffle of a single source.
    """
    largest = {name: max(weights[name] for _, weights in shares) for name in shares[0][1]}
    return {name: max(_FEWEST_WINDOW_BLOCKS, math.ceil(share * WINDOW_BLOCKS)) for name, share in largest.items()}


def samples_in_an_epoch(dataset: DatasetConfig, sizes: dict[str, Size]) -> int:
    is_relative = any(stream.proportion is not None for stream in (dataset.streams or {}).values())
    counts = [size.samples for size in sizes.values()] if is_relative else _samples_of(dataset, sizes).values()
    return dataset.epoch_size or int(sum(counts))


def _samples_of(dataset: DatasetConfig, sizes: dict[str, Size]) -> dict[str, float]:
    """Upstream's three weights all count samples."""
    samples = {name: float(size.samples) for name, size in sizes.items()}
    for name, stream in (dataset.streams or {}).items():
        if name in samples:
            repeated = None if stream.repeat is None else stream.repeat * samples[name]
            weights = (stream.proportion, stream.choose, repeated, samples[name])
            samples[name] = next(weight for weight in weights if weight is not None)
    return samples
