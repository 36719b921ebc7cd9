"""Retrieval on XQuAD, where a question is to find its paragraph. XQUAD is xquad.en.json.

Usage:
    python -m benchmarks.retrieval quality XQUAD [ARTICLES]   ModernBERT-base, before and after `finetune`
    python -m benchmarks.retrieval versus XQUAD               beside sentence-transformers' trainer
    python -m benchmarks.retrieval resume                     the resume of a run on 100,000 and on 10M pairs
    python -m benchmarks.retrieval memory                     a step of 16,384 pairs on a simulated GPU
"""

import json
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from flexbert.data import pairs
from flexbert.data.storage.mds_writer import ShardWriter, encode_sample, write_index
from tests.retrieval.conftest import write_beir, write_rows
from tests.support.project import Project, command

MODEL = "answerdotai/ModernBERT-base"
VERSUS_RATE = 3e-4


def questions_of(articles):
    paragraphs = (paragraph for article in articles for paragraph in article["paragraphs"])
    return [{"query": each["question"], "positive": own["context"]} for own in paragraphs for each in own["qas"]]


def write_test(folder, articles):
    rows = questions_of(articles)
    names = {text: f"p{number}" for number, text in enumerate(dict.fromkeys(row["positive"] for row in rows))}
    queries = {f"q{number}": row["query"] for number, row in enumerate(rows)}
    qrels = {f"q{number}": {names[row["positive"]]: 1} for number, row in enumerate(rows)}
    write_beir(folder, queries, {name: text for text, name in names.items()}, qrels)


def evaluate(model, test):
    scores = json.loads(command("evaluate", model, "--test", test, "--json"))
    return ", ".join(f"{name} {value:.3f}" for name, value in scores.items() if "@" in name)


def quality(folder, xquad, count=8):
    """Train on the first articles, with a tenth of their questions held out, and test on the last 24."""
    articles = json.loads(Path(xquad).read_text())["data"]
    rows = questions_of(articles[: int(count)])
    write_test(folder / "test", articles[24:])
    train = write_rows(folder / "train.jsonl", rows)
    command("finetune", MODEL, "--kind", "embedding", "--train", train, "--out", folder / "run")
    print(f"Trained on {len(rows)} pairs in {time.process_time():.0f} s of CPU", flush=True)
    print("After:", evaluate(folder / "run", folder / "test"), flush=True)
    print("Before:", evaluate(MODEL, folder / "test"))


def versus(folder, xquad, *cases):
    """One epoch on the first 24 articles, at batch 32, from one random ModernBERT of 6 layers and width 256."""
    import torch
    import transformers

    articles = json.loads(Path(xquad).read_text())["data"]
    rows = questions_of(articles[:24])
    write_test(folder / "test", articles[24:])
    write_test(folder / "dev", articles[:1])
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 6, "num_attention_heads": 4}
    transformers.ModernBertModel(transformers.ModernBertConfig(**sizes)).save_pretrained(folder / "first")
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "first")
    for case in cases or ("before", "flexbert", "library", "flexbert-cached", "library-cached"):
        if case == "before":
            print("Before:", evaluate(folder / "first", folder / "test"), flush=True)
            continue
        train = train_by_flexbert if case.startswith("flexbert") else train_by_library
        step = np.median(np.diff(train(folder, rows, folder / case, case.endswith("cached"))))
        print(f"{case}: {step:.2f} s of CPU a step;", evaluate(folder / case, folder / "test"), flush=True)


def train_by_flexbert(folder, rows, out, is_cached):
    """Return the CPU time at the end of each step."""
    import flexbert
    from flexbert.experiments.run_config import task_config

    class Times(flexbert.Callback):
        def after_step(self, run):
            times.append(time.process_time())

    times = []
    task = {"kind": "embedding", "train": write_rows(folder / "train.jsonl", rows), "eval": str(folder / "dev")}
    config = task_config(out, str(folder / "first"), task, {"lr": VERSUS_RATE}, 1, 32, 17)
    flexbert.train(config, f"device_train_microbatch_size={2 if is_cached else 32}", callbacks=[Times()])
    return times


def train_by_library(folder, rows, out, is_cached):
    """The same settings. Its cached passes take 12 texts, which is about what 2 x 1,024 tokens hold."""
    import sentence_transformers as library
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses
    from transformers import TrainerCallback

    class Times(TrainerCallback):
        def on_step_end(self, *arguments, **options):
            times.append(time.process_time())

    times = []
    model = library.SentenceTransformer(str(folder / "first"), device="cpu")
    model.max_seq_length = 512
    loss = losses.MultipleNegativesRankingLoss(model)
    if is_cached:
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=12)
    settings = library.SentenceTransformerTrainingArguments(
        str(out),
        num_train_epochs=1,
        per_device_train_batch_size=32,
        batch_sampler="no_duplicates",
        learning_rate=VERSUS_RATE,
        warmup_steps=1,
        weight_decay=0.01,
        adam_beta2=0.98,
        adam_epsilon=1e-6,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    library.SentenceTransformerTrainer(model, settings, Dataset.from_list(rows), loss=loss, callbacks=[Times()]).train()
    model.save(str(out), create_model_card=False)
    return times


def write_pairs(folder, count, query_tokens, document_tokens, vocabulary):
    """Write shards of random pairs, in which 65,536 different ones take turns."""
    generator, dtype, prompts = np.random.default_rng(0), pairs.packed_dtype(vocabulary), pairs.prompts_checksum("", "")

    def text(length):
        return generator.integers(5, vocabulary, generator.integers(length // 2, length * 3 // 2 + 1))

    different = (pairs.Pair(text(query_tokens), [text(document_tokens)], 1) for _ in range(min(count, 65_536)))
    writer = ShardWriter(folder, dtype)
    for sample in islice(cycle(encode_sample(pairs.pack(pair, prompts, dtype)) for pair in different), count):
        writer.add(sample)
    writer.flush()
    write_index(folder, writer.entries)


def pair_settings(data):
    dataset = f"train_loader={{num_workers: 0, dataset: {{local: {data}, check_tokenizer: false}}}}"
    no_warmup = [f"train_loader.batch_size_warmup_{key}=null" for key in ("tokens", "min_size", "global_min_size")]
    return ["objective.name=embedding", dataset, "train_loader.sequence_packing=false", *no_warmup, "eval_interval=0"]


def memory(folder):
    """One step of 16,384 pairs, with 32 and 256 tokens on average, on a simulated A100 that computes only shapes."""
    from tests.simulated_gpu.full_size import RECIPES, measure_on, write_inputs

    write_inputs(folder)
    write_pairs(folder / "pairs/train", 16_384, 32, 256, 50_000)
    step = ["global_train_batch_size=16384", "device_train_microbatch_size=auto", "max_duration=1ba"]
    settings = [*pair_settings("pairs"), *step, "scheduler.t_warmup=0ba", "scheduler.t_decay=0ba"]
    run = measure_on("A100", folder, RECIPES / "base-pretrain.yaml", settings)
    assert run["steps"] == 1 and "ran out of" not in run["log"], run["log"]
    peaks = ", ".join(f"{name} {run[name] / 1e9:.1f} GB" for name in ("allocated", "reserved", "total"))
    print(f"Microbatches of {run['microbatch_sizes'][0]} x 1,024 tokens: {peaks}")


_RESUME = """
import os, sys, time
from flexbert.main import main
from flexbert.training.trainer import Trainer

def report(trainer, batch):
    peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
    seconds = time.process_time() - imported
    print(f"step {batch.step} after {seconds:.2f} s of CPU, in {int(peak) / 1000:.0f} MB", flush=True)
    os._exit(0)

Trainer.train_step = report
imported = time.process_time()
main(sys.argv[1:])
"""


def resume(folder):
    """From the end of the imports to a resumed run's first batch of 1,024 pairs, in a new process with no workers."""
    project = Project(folder)
    for count in (100_000, 10_000_000):
        write_pairs(folder / f"pairs{count}/train", count, 6, 16, 96)
        settings = [*pair_settings(f"pairs{count}"), f"run_name=run{count}", "global_train_batch_size=1024"]
        settings += ["device_train_microbatch_size=256", "scheduler.t_warmup=0ba"]
        project.train(*settings, "max_duration=2ba")
        arguments = [sys.executable, "-c", _RESUME, "config.yaml", *settings, "max_duration=10000ba"]
        print(f"{count:,} pairs:", subprocess.check_output(arguments, cwd=folder, text=True), end="", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        globals()[sys.argv[1]](Path(scratch), *sys.argv[2:])
