"""What the `small` template spends outside forward, backward and update, and from launch to the end of its first step.

Name checkouts to compare, and they take turns. It counts CPU time, so other work on the machine matters less.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import web_lengths, write_corpus
from tests.support.corpus import write_tokenizer
from tests.support.project import BIN, ROOT

REPEATS = 3
SETTINGS = [ROOT / "yamls/small.yaml", "eval_interval=0", "autoresume=false"]
TIME_THE_STEPS = """
import sys, time, numpy, torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from flexbert import FlexBertForMaskedLM
from flexbert.main import main

inside, ends = [0.0], []
def enter(*_): inside[0] -= time.thread_time()
def leave(*_): inside[0] += time.thread_time()
def timed(method):
    return lambda *given, **named: (enter(), method(*given, **named), leave())[1]

FlexBertForMaskedLM.forward, torch.Tensor.backward = timed(FlexBertForMaskedLM.forward), timed(torch.Tensor.backward)
register_optimizer_step_pre_hook(enter)
register_optimizer_step_post_hook(lambda *_: (leave(), ends.append((time.thread_time(), inside[0]))) and None)
main(sys.argv[1:])
step, arithmetic = numpy.diff(ends[5:], axis=0).T * 1000
print(f"a step takes {numpy.median(step):.0f} ms, of which {numpy.median(step - arithmetic):.1f} ms are outside")
"""


def seconds_to_first_step(launcher, checkout, folder):
    with tempfile.TemporaryDirectory() as run:
        arguments = [BIN / launcher, checkout / "train.py", *SETTINGS, f"save_folder={run}"]
        job = psutil.Popen(arguments, cwd=folder, env=environment(checkout), stderr=subprocess.DEVNULL)
        metrics = Path(run) / "metrics.jsonl"
        while not (metrics.exists() and metrics.stat().st_size):
            assert job.poll() is None
            time.sleep(0.02)
        processes = [job, *job.children(recursive=True)]
        seconds = sum(sum(process.cpu_times()[:4]) for process in processes)
        for process in processes:
            process.kill()
        psutil.wait_procs(processes)
    return seconds


def environment(checkout):
    return os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}


def main(checkouts):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tokenizer(folder / "tokenizer", size=2048)
        write_corpus(folder / "data/train", web_lengths(20_000, mu=4.5), vocabulary=2048)
        for checkout in checkouts:
            print(checkout, end=": ", flush=True)
            arguments = [sys.executable, "-c", TIME_THE_STEPS, *SETTINGS, "max_duration=30ba", "save_folder=steps"]
            arguments.append("save_overwrite=true")
            subprocess.run(arguments, cwd=folder, env=environment(checkout), stderr=subprocess.DEVNULL, check=True)
        for launcher in ("python", "composer"):
            turns = [[seconds_to_first_step(launcher, each, folder) for each in checkouts] for _ in range(REPEATS)]
            for checkout, seconds in zip(checkouts, zip(*turns, strict=True), strict=True):
                print(f"{checkout}: `{launcher} train.py` ends its first step after {statistics.median(seconds):.1f} s")


if __name__ == "__main__":
    main([Path(each).resolve() for each in sys.argv[1:]] or [ROOT])
