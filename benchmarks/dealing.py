"""How evenly a step falls on ranks and microbatches, when it is dealt by tokens and by cost."""

import time
from pathlib import Path

import numpy as np

from benchmarks.common import web_lengths
from flexbert.config.load import load_config
from flexbert.data.order.dealing import deal
from flexbert.data.order.line import Line, Order
from flexbert.data.storage.index import IndexInMemory
from flexbert.model.flops import document_costs, training_flops

RECIPES = Path(__file__).parents[1] / "yamls/modernbert"
STEPS = 30
# The model, length, global batch, ranks, microbatch, and the mu of the log-normal lengths.
SHAPES = {
    "base on 8 GPUs, web lengths": ("base", 1024, 4608, 8, 96, 6),
    "large on 64 GPUs, web lengths": ("large", 8192, 256, 64, 2, 6),
    "large on 64 GPUs, long documents": ("large", 8192, 256, 64, 2, 8.5),
    "base on 64 GPUs, its recipe's batch, long documents": ("base", 8192, 576, 64, 12, 8.5),
    "base on 64 GPUs, a small batch, documents of middling length": ("base", 8192, 128, 64, 2, 7.5),
}


def excess(model, lengths, dealt):
    """The busiest rank's FLOPs over the mean."""
    hands = [lengths[np.concatenate(rank)] for rank in dealt]
    flops = [sum(training_flops(model, hand, int(0.3 * hand.sum())).values()) for hand in hands]
    return max(flops) / np.mean(flops) - 1


def main():
    for name, (size, length, rows, ranks, microbatch, mu) in SHAPES.items():
        model = load_config(RECIPES / f"{size}-pretrain.yaml").model.architecture
        line = Line("default", IndexInMemory(web_lengths(300_000, mu=mu)), Order(length))
        steps = [line.take(step * rows * length, (step + 1) * rows * length)["length"] for step in range(STEPS)]
        print(name)
        for way in ("tokens", "cost"):
            started = time.process_time()
            costs = [document_costs(model, lengths) if way == "cost" else None for lengths in steps]
            deals = [
                deal(lengths, ranks, microbatch * length, each) for lengths, each in zip(steps, costs, strict=True)
            ]
            milliseconds = 1e3 * (time.process_time() - started) / STEPS
            pairs = list(zip(steps, deals, strict=True))
            over = [excess(model, *pair) for pair in pairs]
            sizes = [
                lengths[part].sum() / (microbatch * length)
                for lengths, dealt in pairs
                for rank in dealt
                for part in rank
            ]
            print(
                f"  by {way}: the busiest rank is {np.mean(over):.2%} over the mean ({max(over):.2%} at worst); "
                f"{len(sizes) / STEPS / ranks:.2f} microbatches a rank, {min(sizes):.1%} to {max(sizes):.1%} "
                f"of their size; {milliseconds:.1f} ms"
            )


if __name__ == "__main__":
    main()
