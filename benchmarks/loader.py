"""From shards to masked batches on one core, against mosaicml-streaming with transformers' collator.

Run it with .venv-streaming/bin/python.
"""

import tempfile
import time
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
from flexbert.data.tokenizer import load_tokenizer, masker_for
from tests.support.corpus import masking_collator

LENGTH, ROWS, RANKS = 1024, 576, 8


def ours(folder, tokenizer):
    dataset = {"local": str(folder), "max_seq_len": LENGTH, "shuffle": True, "mlm_probability": 0.3}
    config = LoaderConfig(dataset=dataset, sequence_packing=True)
    sources = open_sources(config)
    plan = Plan(sources, first_phase(config, sources, ROWS * RANKS))
    batches = RankBatches(
        plan, masking_collator(plan, config.dataset, masker_for(tokenizer)), 96, rank=0, world_size=RANKS
    )
    real = computed = 0
    started = time.perf_counter()
    for step in range(1, 41):
        batch = batches[step]
        real, computed = real + batch.lengths.sum(), computed + sum(sizes["input_ids"] for sizes in batch.sizes)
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
    with tempfile.TemporaryDirectory() as name:
        folder = write_corpus(Path(name), web_lengths(500_000))
        for contender in (ours, theirs):
            speed, padding = contender(folder, tokenizer)
            print(f"{contender.__name__}: {speed / 1e6:.2f}M real tokens/s, {padding:.2%} padding")


if __name__ == "__main__":
    main()
