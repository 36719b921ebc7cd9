"""Garbage planted in real text, against the spike guard. Usage: python -m benchmarks.spikes TRAIN.txt VALID.txt"""

import logging
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import flexbert
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.watch.metrics_file import read_backwards
from flexbert.watch.spikes import SpikeLog
from tests.support.corpus import write_dataset
from tests.support.project import ROOT, command

STEPS, STEP_TOKENS, VOCABULARY = 2000, 8 * 128, 1024
SETTINGS = [
    "model.model_config={num_hidden_layers: 2, hidden_size: 64, intermediate_size: 96, num_attention_heads: 2}",
    *("train_loader.dataset.shuffle=false", "train_loader.num_workers=0", "eval_loader.num_workers=0"),
    *("eval_loader.dataset.local=held-out", "eval_loader.dataset.split=train", "eval_interval=1dur"),
    *(f"max_duration={STEPS}ba", "save_interval=50ba", "global_train_batch_size=8"),
    f"model.model_config.vocab_size={VOCABULARY}",
]
GARBAGE = {
    "random tokens": lambda chance, count: chance.integers(5, VOCABULARY, count),
    "rare tokens": lambda chance, count: chance.integers(VOCABULARY - 64, VOCABULARY, count),
    "one token": lambda chance, count: np.full(count, VOCABULARY - 1),
}
# The first step, the number of steps, and the kind. One burst outlasts the guard's patience.
BURSTS = [
    *((300, 1, "random tokens"), (550, 5, "one token"), (800, 10, "rare tokens"), (1100, 25, "random tokens")),
    *((1500, 3, "rare tokens"), (1700, 8, "one token")),
]


def write_corpora(train, validation):
    """Both are stored shuffled, with documents of the same lengths, so that their runs differ in the garbage alone."""
    command("tokenizer", train, "--out", "tokenizer", "--vocab-size", VOCABULARY)
    for text, out in ((train, "text"), (validation, "held-out")):
        command("prepare", text, "--tokenizer", "tokenizer", "--out", out, "--max-seq-len", 128, "--validation", 0)
    text, chance = NoStreamingDataset(Path("text/train")), np.random.default_rng(0)
    epochs = 1 + STEPS * STEP_TOKENS // text.index.meta.tokens
    documents = [text[index].copy() for _ in range(epochs) for index in chance.permutation(len(text))]
    write_dataset(Path("clean/train"), documents, shard_bytes=1 << 24)
    steps = np.cumsum([0, *map(len, documents[:-1])]) // STEP_TOKENS + 1
    for first, count, kind in BURSTS:
        for index in np.flatnonzero((first <= steps) & (steps < first + count)):
            documents[index][1:-1] = GARBAGE[kind](chance, len(documents[index]) - 2)
    write_dataset(Path("dirty/train"), documents, shard_bytes=1 << 24)


def train(data, action):
    """Returns the steps' records, newest first, and the guard's decisions."""
    folder = Path(tempfile.mkdtemp(dir="."))
    settings = [f"train_loader.dataset.local={data}", f"spike_guard.action={action}", f"save_folder={folder}"]
    flexbert.train(ROOT / "yamls/small.yaml", *SETTINGS, *settings)
    return list(read_backwards(folder)), SpikeLog.read(folder) or SpikeLog()


def main(texts):
    write_corpora(*texts)
    logging.basicConfig()
    logging.getLogger("flexbert").setLevel(logging.WARNING)
    planted = {first + offset for first, count, _ in BURSTS for offset in range(count)}
    clean = None
    for data, action in (("clean", "skip"), ("dirty", "skip"), ("dirty", "rollback"), ("dirty", "warn")):
        records, decisions = train(data, action)
        loss, skipped = records[0]["metrics/eval/loss"], {each["step"] for each in records if each.get("skipped")}
        clean = clean or loss
        garbage = planted if data == "dirty" else set()
        trained = garbage & {each["step"] for each in records} - skipped
        print(
            f"{data}, {action}: validation loss {loss:.4f} ({loss / clean - 1:+.2%}); trained on {len(trained)} of "
            f"{len(garbage)} steps of garbage; skipped {len(skipped - garbage)} clean steps; "
            f"{len(decisions.spikes)} spikes, {len(decisions.rollbacks)} rollbacks",
            flush=True,
        )


if __name__ == "__main__":
    paths = [Path(each).resolve() for each in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        main(paths)
