"""Does a small model learn more than word frequencies, and do probes show it?

Usage: python -m benchmarks.wikitext TRAIN.txt VALID.txt, of WikiText. The probes are made of VALID's articles: which
article a sentence is from, and which paragraph a sentence was taken out of.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from flexbert.data.storage.dataset import NoStreamingDataset
from tests.support.project import BIN, ROOT

ARTICLES = 20
PROBES = "probes={article: {train: train.jsonl, eval: eval.jsonl}, paragraph: {queries: q.jsonl, passages: p.jsonl}}"


def pretrain(folder, train, validation, overrides=()):
    """Returns the run's seconds."""

    def flexbert(*arguments):
        subprocess.run([BIN / "flexbert", *map(str, arguments)], cwd=folder, check=True)

    flexbert("tokenizer", train, "--out", "tokenizer", "--vocab-size", 2048)
    for text, out in ((train, "data"), (validation, "held-out")):
        flexbert("prepare", text, "--tokenizer", "tokenizer", "--out", out, "--max-seq-len", 128, "--validation", 0)
    settings = ["eval_loader.dataset.local=held-out", "eval_loader.dataset.split=train", "max_duration=2000ba"]
    started = time.perf_counter()
    flexbert("train", ROOT / "yamls/small.yaml", *settings, *overrides)
    return time.perf_counter() - started


def write_probes(folder, text):
    articles = sorted(re.split(r"(?m)^ = [^=]+ = $", text), key=len)[-ARTICLES:]
    paragraphs = [(name, line.strip().split(" . ")) for name, each in enumerate(articles) for line in each.splitlines()]
    paragraphs = [(name, sentences) for name, sentences in paragraphs if len(sentences) > 2]
    random.Random(0).shuffle(paragraphs)
    files = {"train": [], "eval": [], "q": [], "p": []}
    for number, (name, sentences) in enumerate(paragraphs):
        files["eval" if number % 2 else "train"] += [{"text": each, "label": f"article {name}"} for each in sentences]
        files["q"].append({"text": sentences[0], "relevant": [number]})
        files["p"].append({"id": number, "text": " . ".join(sentences[1:])})
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(train, validation):
    with tempfile.TemporaryDirectory() as name:
        write_probes(folder := Path(name), validation.read_text())
        seconds = pretrain(folder, train.resolve(), validation.resolve(), [PROBES, "eval_first=true"])
        dataset = NoStreamingDataset(folder / "held-out/train")
        counts = np.bincount(np.concatenate(dataset.files.read(np.arange(len(dataset)))))[5:]  # no special tokens
        shares = counts[counts > 0] / counts.sum()
        records = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    last = records[-1]
    print(f"unigram entropy of the validation tokens: {-(shares * np.log(shares)).sum():.3f} nats")
    print(f"validation loss {last['metrics/eval/loss']:.3f}, accuracy {last['metrics/eval/masked_accuracy']:.3f}")
    for key in (key for key in last if key.startswith("probe/")):
        values = [records[0][f"initial/{key}"], *(record[key] for record in records if key in record)]
        is_time = key.endswith("seconds")
        print(key, f"{sum(values) / seconds:.1%} of {seconds:.0f} s" if is_time else np.round(values, 3))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
