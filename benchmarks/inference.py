"""What the inference job costs besides the model: its rows a second beside the bare tokenizer's, and its memory.

Usage: python -m benchmarks.inference speed|memory SHORT_CSV XQUAD_JSON [--real], where the CSV has a column `text`.
The model is tiny, with ModernBERT's tokenizer. Its pass is stubbed, unless --real. Times are CPU seconds on one thread.
"""

import csv
import json
import os
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}

import pandas  # noqa: F401  (pyarrow imports it at its first array, which is no cost of the rows)
import psutil
import torch

from flexbert import cli
from flexbert.data.tokenizer import fast_backend, load_tokenizer, portable_files
from flexbert.inference.job import Job
from flexbert.system.files import write_files
from flexbert.tasks.task import Learner

WIDTH = 32


def save_models(folder):
    import transformers

    tokenizer = load_tokenizer("answerdotai/ModernBERT-base")
    config = transformers.ModernBertConfig(
        hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=1, num_attention_heads=1
    )
    for name, kind in (("predict", "ModernBertForSequenceClassification"), ("embed", "ModernBertModel")):
        getattr(transformers, kind)(config).save_pretrained(folder / name)
        write_files(folder / name, portable_files(tokenizer))
    return fast_backend(tokenizer)


def write_texts(path, texts, count):
    with path.open("w") as file:
        file.writelines(
            json.dumps({"id": number, "text": text}) + "\n" for number, text in enumerate(islice(cycle(texts), count))
        )


def run_job(command, model, source, out, is_stubbed=True):
    """Run a command in this process, and return the CPU seconds that it takes once its model is loaded."""
    outputs, seconds = torch.randn(1 << 15, 2 if command == "predict" else WIDTH), []
    forward, run = Learner.forward, Job.run

    def timed(*arguments):
        started = time.process_time()
        counts = run(*arguments)
        seconds.append(time.process_time() - started)
        return counts

    Job.run = timed
    if is_stubbed:
        Learner.forward = lambda self, batch, *unused: outputs[: batch.samples]
    try:
        cli.app([command, str(model), str(source), "--out", str(out)], standalone_mode=False)
    finally:
        Learner.forward, Job.run = forward, run
    return seconds[0]


def speed(folder, backend, sets):
    for name, (texts, count) in sets.items():
        write_texts(folder / f"{name}.jsonl", texts, count)
        repeated = list(islice(cycle(texts), count))
        for command, suffix in (("predict", "jsonl"), ("predict", "csv"), ("predict", "parquet"), ("embed", "npy")):
            started = time.process_time()
            for start in range(0, count, 2048):
                [each.ids for each in backend.encode_batch(repeated[start : start + 2048])]
            bare = count / (time.process_time() - started)
            job = count / run_job(command, folder / command, folder / f"{name}.jsonl", folder / f"{name}-out.{suffix}")
            print(
                f"{command}, {name}, to .{suffix}: {job:,.0f} rows/s, {job / bare:.0%} of the bare {bare:,.0f}",
                flush=True,
            )


def memory(folder, texts, flags):
    for count in (100_000, 1_000_000):
        write_texts(folder / "rows.jsonl", texts, count)
        arguments = ["predict", folder / "predict", folder / "rows.jsonl", folder / f"{count}.csv", *flags]
        child, peak = psutil.Popen([sys.executable, "-m", "benchmarks.inference", "one", *map(str, arguments)]), 0
        while child.poll() is None:
            used = child.memory_info()
            peak = max(peak, used.rss - used.shared)  # without libraries' pages, which the kernel drops at will
            time.sleep(0.05)
        assert child.returncode == 0
        print(f"predict, {count:,} rows to .csv: a peak of {peak / 2**20:,.0f} MiB of its own", flush=True)


def main():
    what, short, xquad, *flags = sys.argv[1:]
    with open(short, newline="") as file:
        questions = [row["text"] for row in csv.DictReader(file)]
    passages = [
        each["context"] for article in json.loads(Path(xquad).read_text())["data"] for each in article["paragraphs"]
    ]
    with tempfile.TemporaryDirectory() as folder:
        backend = save_models(Path(folder))
        if what == "speed":
            speed(Path(folder), backend, {"short": (questions, 60_000), "passages": (passages, 3_000)})
        else:
            memory(Path(folder), questions, flags)


if __name__ == "__main__":
    if sys.argv[1] == "one":
        run_job(*sys.argv[2:6], is_stubbed="--real" not in sys.argv)
    else:
        main()
