"""The peak memory of base and large on each simulated GPU, against what `flexbert plan` says.

Usage: python -m benchmarks.gpu_memory [STEPS]. It prints the figures of the table in docs/gpus.md.
"""

import sys
import tempfile
from pathlib import Path

from tests.simulated_gpu import GPUS
from tests.simulated_gpu.full_size import RECIPES, full_batches, growing_batches, measure_on, write_inputs


def cases(steps):
    """Yield a label, the GPU, the recipe, its overrides, and the number of ranks."""
    for gpu, about in GPUS.items():
        gib = about.memory_mib / 1024
        for size, rows in (("base", 4 * (gib - 3)), ("large", 1.9 * (gib - 7))):
            rows = min(136, round(rows))  # just over two full microbatches
            yield size, gpu, size, [*growing_batches(rows, steps), "device_train_microbatch_size=auto"], 1
    for microbatch in (2, "auto"):
        overrides = [*full_batches(256, steps), "max_seq_len=8192", f"device_train_microbatch_size={microbatch}"]
        yield f"large at 8,192, one rank of 64, size `{microbatch}`", "A100", "large", overrides, 64


def main(steps=100):
    print("| GPU | Its GB | Model | Microbatch | Allocated | Reserved | `plan` | Against allocated |")
    print("| --- " * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder))
        for label, gpu, size, overrides, ranks in cases(steps):
            run = measure_on(gpu, folder, RECIPES / f"{size}-pretrain.yaml", overrides, ranks)
            assert run["steps"] == steps and "ran out of" not in run["log"], run["log"]
            planned = run["planned"]["total"]
            peaks = " | ".join(f"{each / 1e9:.1f}" for each in (run["allocated"], run["reserved"], planned))
            print(
                f"| {gpu} | {run['total'] / 1e9:.1f} | {label} | {run['microbatch_sizes'][0]} | {peaks} "
                f"| {planned / run['allocated'] - 1:+.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
