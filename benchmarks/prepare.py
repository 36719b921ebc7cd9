"""`flexbert prepare` against the bare tokenizer and against datasets.map with MDSWriter; and index building.

Usage: .venv-streaming/bin/python -m benchmarks.prepare TEXT_FILE. Every entrant gets one core.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import web_lengths, write_corpus
from flexbert.config.prepare import PrepareConfig
from flexbert.data.prepare.job import Job
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.data.tokenizer import fast_backend, load_tokenizer

TOKENIZER = "answerdotai/ModernBERT-base"
COPIES, ROUNDS, INDEXED_DOCUMENTS = 16, 3, 3_000_000


def timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def by_tokenizer(tokenizer, texts):
    backend = fast_backend(tokenizer)
    for start in range(0, len(texts), 1000):
        backend.encode_batch_fast(texts[start : start + 1000])


def by_flexbert(tokenizer, corpus, out):
    Job(PrepareConfig(inputs=[str(corpus)], tokenizer=TOKENIZER, out=str(out), shard_mb=4), tokenizer).run(workers=1)


def by_datasets(tokenizer, corpus, out):
    from datasets import Dataset
    from streaming import MDSWriter

    rows = Dataset.from_json(str(corpus), cache_dir=f"{out}-cache")
    rows = rows.map(lambda batch: {"ids": tokenizer(batch["text"]).input_ids}, batched=True, remove_columns="text")
    with MDSWriter(out=str(out), columns={"input_ids": "ndarray:uint16"}) as writer:
        for row in rows:
            writer.write({"input_ids": np.array(row["ids"], np.uint16)})


def peak_megabytes(corpus, out):
    script = f"from benchmarks.prepare import *; print(own_peak({str(corpus)!r}, {str(out)!r}))"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def own_peak(corpus, out):
    by_flexbert(load_tokenizer(TOKENIZER), corpus, out)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def write_copies(path, texts, copies):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts) * copies)
    return path


def main(text_file):
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    texts = [line for line in Path(text_file).read_text().splitlines() if line.strip()]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for copies in (3, 30):
            corpus = write_copies(folder / f"{copies}.jsonl", texts, copies)
            print(f"{corpus.stat().st_size / 1e6:.0f} MB of text: {peak_megabytes(corpus, f'{corpus}-out'):.0f} MB")

        import datasets, streaming  # noqa: E401, F401, I001  (imported off the clock)

        tokenizer, corpus = load_tokenizer(TOKENIZER), write_copies(folder / "corpus.jsonl", texts, COPIES)
        rounds = [
            {
                "the tokenizer alone": timed(by_tokenizer, tokenizer, texts * COPIES),
                "flexbert prepare": timed(by_flexbert, tokenizer, corpus, folder / f"ours{number}"),
                "datasets.map and MDSWriter": timed(by_datasets, tokenizer, corpus, folder / f"theirs{number}"),
            }
            for number in range(ROUNDS)
        ]
        seconds = {who: np.median([each[who] for each in rounds]) for who in rounds[0]}
        for who, taken in seconds.items():
            print(
                f"{who}: {corpus.stat().st_size / taken / 1e6:.2f} MB/s, {seconds['the tokenizer alone'] / taken:.0%}"
            )

        shards = write_corpus(folder / "shards", web_lengths(INDEXED_DOCUMENTS, mu=4))
        print(f"index: {INDEXED_DOCUMENTS / timed(NoStreamingDataset, shards, 1) / 1e6:.1f}M documents/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
