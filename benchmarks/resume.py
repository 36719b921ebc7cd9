"""Time from a loaded checkpoint to the first batch, by the step that the run resumes at.

Each run is a real trainer in a new process. Its checkpoint is a real one, with the clock moved on.
Usage: python -m benchmarks.resume [PLOT.png]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.common import web_lengths, write_corpus
from tests.support.project import Project

STEPS, REPEATS = (10, 1_000, 1_000_000), 21
UPSTREAM_SECONDS_A_STEP = 0.08
SETTINGS = [
    *("max_seq_len=1024", "global_train_batch_size=576", "device_train_microbatch_size=96", "eval_interval=0"),
    *("train_loader.batch_size_warmup_tokens=null", "max_duration=2_000_000ba", "data_local=large"),
]


def resume_and_time(step):
    from flexbert.main import main
    from flexbert.training.trainer import Trainer

    restore = Trainer.restore

    def restore_then_start_the_clock(trainer, start):
        restore(trainer, start)
        loaded = time.perf_counter()

        def report(*unused):
            print(time.perf_counter() - loaded, flush=True)
            os._exit(0)

        Trainer.train_step = report

    Trainer.restore = restore_then_start_the_clock
    main(["config.yaml", *SETTINGS, f"load_path={step}.pt", "save_folder=null", "autoresume=false"])


def main():
    with tempfile.TemporaryDirectory() as name:
        project = Project(Path(name))
        write_corpus(project.folder / "large/train", web_lengths(3_000_000, mu=5), vocabulary=196)
        project.train(*SETTINGS, "global_train_batch_size=1", "max_duration=1ba")
        content = torch.load(project.folder / "run/latest-rank0.pt", weights_only=False)
        content["state"]["flexbert"]["eras"][0]["batch_size"] = 576
        for step in STEPS:
            content["state"]["timestamp"]["Timestamp"]["batch"] = step
            torch.save(content, project.folder / f"{step}.pt")

        times = {step: [] for step in STEPS}
        for step in STEPS * REPEATS:
            script = f"import os; from benchmarks.resume import *; os.chdir({name!r}); resume_and_time({step})"
            times[step].append(
                float(subprocess.check_output([sys.executable, "-c", script], stderr=subprocess.DEVNULL))
            )
    for step, seconds in times.items():
        print(
            f"step {step:>9,}: median {statistics.median(seconds):.3f} s, from {min(seconds):.3f} to {max(seconds):.3f}"
        )
    if len(sys.argv) > 1:
        plot({step: statistics.median(seconds) for step, seconds in times.items()}, sys.argv[1])


def plot(seconds, path):
    from matplotlib.figure import Figure

    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    axes.loglog(STEPS, [UPSTREAM_SECONDS_A_STEP * step for step in STEPS], "--", color="gray")
    axes.loglog(seconds.keys(), seconds.values(), "o-")
    axes.legend(
        [f"upstream, extrapolated from {UPSTREAM_SECONDS_A_STEP} s a step", "flexbert, measured"], frameon=False
    )
    axes.set_yticks([1, 60, 3600, 86400], ["1 s", "1 min", "1 h", "1 day"])
    axes.set(xlabel="Step that the run resumes at", ylabel="Wait for the first batch")
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


if __name__ == "__main__":
    main()
