"""From shards to masked batches on one core, against mosaicml-streaming with transformers' collator.

Run it with .venv-streaming/bin/python.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from streaming.base.local import LocalDataset
from transformers import DataCollatorForLanguageModeling

from benchmarks.common import web_lengths, write_corpus
from flexbert.config.data import LoaderConfig
from flexbert.data.loader import RankBatches
from flexbert.data.order.plan import Plan, first_phase
from flexbert.data.sources import open_sources
from flexbert.data.storage.checksums import write_checksums
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.data.tokenizer import load_tokenizer, masker_for
from tests.support.corpus import masking_collator

LENGTH, ROWS, RANKS = 1024, 576, 8


def ours(folder, tokenizer, masking):
    dataset = {"local": str(folder), "max_seq_len": LENGTH, "shuffle": True, "mlm_probability": 0.3}
    config = LoaderConfig(dataset=dataset | {"masking": masking}, sequence_packing=True)
    sources = open_sources(config)
    plan = Plan(sources, first_phase(config, sources, ROWS * RANKS))
    batches = RankBatches(
        plan,
        masking_collator(plan, config.dataset, masker_for(tokenizer, config.dataset)),
        96,
        rank=0,
        world_size=RANKS,
    )
    real = computed = 0
    started = time.perf_counter()
    for step in range(1, 41):
        batch = batches[step]
        real += batch.lengths.sum()
        computed += sum(len(each.inputs["input_ids"]) for each in batch.microbatches())
    return real / (time.perf_counter() - started), 1 - real / computed


def theirs(folder, tokenizer):
    dataset, collate = LocalDataset(str(folder)), DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3)
    order = np.random.default_rng(0).permutation(len(dataset))
    real = computed = 0
    started = time.perf_counter()
    for rows in order[: 6 * ROWS].reshape(-1, ROWS):
        batch = collate([{"input_ids": dataset[int(row)]["input_ids"][:LENGTH].astype(np.int64)} for row in rows])
        real, computed = real + int(batch["attention_mask"].sum()), computed + batch["input_ids"].numel()
    return real / (time.perf_counter() - started), 1 - real / computed


def main():
    torch.set_num_threads(1)
    tokenizer = load_tokenizer("answerdotai/ModernBERT-base")
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_corpus(Path(scratch), web_lengths(500_000))
        dataset = NoStreamingDataset(folder)
        write_checksums(dataset.files, dataset.index, workers=1)  # as prepared data has them
        contenders = {f"ours, by {kind}": partial(ours, masking=kind) for kind in ("tokens", "words", "spans")}
        for name, contender in (contenders | {"theirs": theirs}).items():
            speed, padding = contender(folder, tokenizer)
            print(f"{name}: {speed / 1e6:.2f}M real tokens/s, {padding:.2%} padding")


if __name__ == "__main__":
    main()
