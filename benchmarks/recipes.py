"""Recipes at equal compute, by held-out loss and by scores after fine-tuning.

Usage: python -m benchmarks.recipes TRAIN.txt VALID.txt --out DIR --banking77 DIR --sst2 DIR --xquad FILE [key=value]...

The budget is the FLOPs of the baseline's `--steps`. Each recipe gets as many steps as fit in it, by the count behind
`mfu` and Muon's own matmuls. Finished runs are kept in the folder, so it can be stopped, or given more recipes.
"""

import argparse
import csv
import json
import logging
import os
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import flexbert
from benchmarks.retrieval import questions_of, write_test
from flexbert.data.hashing import digest_of
from flexbert.optim.muon import block_matrices
from tests.retrieval.conftest import write_rows
from tests.support.project import ROOT, command

SETTINGS = [
    *("eval_loader.dataset.local=held-out", "eval_loader.dataset.split=train", "eval_interval=0.125dur"),
    *("train_loader.num_workers=0", "eval_loader.num_workers=0", "save_folder=null", "autoresume=false"),
    *("model.model_config.attn_out_dropout_prob=0", "optimizer.weight_decay=0", "log_to_console=false"),
    *("scheduler.t_warmup=0.1dur", "scheduler.t_decay=0.4dur", "global_eval_batch_size=128"),
    *("eval_subset_num_batches=3", "model.model_config.num_hidden_layers=2", "model.model_config.hidden_size=64"),
    *("model.model_config.intermediate_size=96", "model.model_config.num_attention_heads=2"),
    *("model.model_config.init_std=0.07", "device_train_microbatch_size=64"),
    "callbacks.speed_monitor.gpu_flops_available=1",  # so that `mfu` is FLOPs a second
]
WEIGHT_DECAY = "optimizer.weight_decay=0.3"  # with none, the weights grow large and fine-tune worse
PILOT_STEPS = 16
SCORES = {"banking77": "Banking77 accuracy", "sst2": "SST-2 accuracy", "xquad": "XQuAD nDCG@10"}


@dataclass(frozen=True)
class Recipe:
    """How to pretrain. With `short_first`, the first half of the steps has documents of a quarter of the length."""

    optimizer: str
    rate: float
    causal_first: bool = False
    short_first: bool = False
    changes: tuple[str, ...] = ()
    compute: float = 1.0  # its share of the budget


BASELINE = "StableAdamW"
FAST = Recipe("muon", 0.02, causal_first=True)
RECIPES = {
    "no pretraining": Recipe("stableadamw", 0.01, compute=0),
    BASELINE: Recipe("stableadamw", 0.01),
    "Muon": Recipe("muon", 0.02),
    "Muon, causal first": FAST,
    "Muon, causal first, QK-norm": replace(FAST, rate=0.01, changes=("model.model_config.qk_norm=true",)),
    "Muon, causal first, short first": replace(FAST, short_first=True),
    "Muon, ELECTRA": Recipe(
        "muon", 0.005, changes=("objective.name=electra", "train_loader.dataset.mlm_probability=0.15")
    ),
    "Muon, causal first, half the compute": replace(FAST, compute=0.5),
}


class Recorder(flexbert.Callback):
    """The held-out loss by tokens, the FLOPs, and the time in steps and in the optimizer."""

    def on_start(self, run):
        self.curve, self.flops, self.seconds, self.optimizer_seconds = [], 0.0, 0.0, 0.0
        self.on_gpu = next(run.model.parameters()).is_cuda
        self.optimizer_flops = newton_schulz_flops(run.model) if "muon" in run.config.optimizer.name else 0
        self.hooks = register_optimizer_step_pre_hook(self.enter), register_optimizer_step_post_hook(self.leave)
        self.since = self.now()

    def now(self):
        if not self.on_gpu:
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    def enter(self, *_):
        self.entered = self.now()

    def leave(self, *_):
        self.optimizer_seconds += self.now() - self.entered
        self.seconds, self.since = self.seconds + self.now() - self.since, self.now()

    def after_step(self, run):
        self.flops += run.metrics["mfu"] * run.metrics["seconds"] + self.optimizer_flops

    def after_eval(self, run):
        if not run.model.config.causal_mask:  # a decoder's loss is another quantity
            self.curve.append((run.tokens, run.metrics["metrics/eval/loss"]))
        self.since = self.now()

    def on_end(self, run):
        for hook in self.hooks:
            hook.remove()


def newton_schulz_flops(model):
    """The FLOPs of one Muon step: five iterations of three matmuls, for each matrix in the blocks."""
    shapes = [sorted((rows, matrix.shape[1])) for matrix, parts in block_matrices(model).items() for rows in parts]
    return sum(5 * 2 * short**2 * (2 * long + short) for short, long in shapes)


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("train", type=Path)
    parser.add_argument("validation", type=Path)
    parser.add_argument("overrides", nargs="*", help="key=value over yamls/small.yaml, for a larger model or a GPU")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--vocab-size", type=int, default=1024)
    parser.add_argument("--max-seq-len", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    return parser


def prepare(options):
    """The tokenizer and the data, in the benchmark's folder, which becomes the current one."""
    out = options.out = options.out.resolve()
    if not (out / "held-out").exists():
        command("tokenizer", options.train, "--out", out / "tokenizer", "--vocab-size", options.vocab_size)
        for text, name in ((options.train, "data"), (options.validation, "held-out")):
            sizes = "--max-seq-len", options.max_seq_len, "--validation", 0, "--workers", 1
            command("prepare", text, "--tokenizer", out / "tokenizer", "--out", out / name, *sizes)
    logging.basicConfig()
    logging.getLogger("flexbert").setLevel(logging.WARNING)
    os.chdir(out)


def recorded(options, settings, measure):
    """What `measure` returns, from runs.jsonl if it has been called for these settings."""
    path = options.out / "runs.jsonl"
    for result in map(json.loads, path.read_text().splitlines() if path.exists() else []):
        if result["settings"] == settings:
            return result
    result = {"settings": settings} | measure()
    with path.open("a") as file:
        print(json.dumps(result), file=file)
    return result


def trial(options, overrides, steps, seed, saves=False):
    """One run's curve, FLOPs and times; with `saves`, also the folder of its last checkpoint."""
    sizes = f"max_seq_len={options.max_seq_len}", f"model.model_config.vocab_size={options.vocab_size}"
    length = f"global_train_batch_size={options.batch_size}", f"max_duration={steps}ba"
    seeds = f"seed={seed}", f"train_loader.dataset.shuffle_seed={seed}"
    settings = [*SETTINGS, *sizes, *length, *seeds, *options.overrides, *overrides]
    folder = f"runs/{digest_of(settings)}" if saves else None
    settings += [f"save_folder={folder}"] if saves else []

    def measure():
        if folder:
            shutil.rmtree(folder, ignore_errors=True)  # an unfinished run's
        flexbert.train(ROOT / "yamls/small.yaml", *settings, callbacks=[recorder := Recorder()])
        loss, seconds = recorder.curve[-1][1], recorder.seconds
        print(f"{' '.join(overrides)}, {steps} steps, seed {seed}: {loss:.3f} in {seconds:.0f} s", flush=True)
        result = {"curve": recorder.curve, "loss": loss, "flops": recorder.flops, "seconds": seconds, "folder": folder}
        return result | {"optimizer_share": recorder.optimizer_seconds / seconds}

    return recorded(options, settings, measure)


def spread(results, key="loss", digits=3):
    values = [result[key] for result in results]
    return f"{np.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def pretrain(options, recipe, steps, seed):
    """A recipe's last run, with the FLOPs and seconds of all its runs."""
    settings = [WEIGHT_DECAY, f"optimizer.name={recipe.optimizer}", f"optimizer.lr={recipe.rate}", "eval_interval=1dur"]
    settings += recipe.changes
    if not steps:  # the first step of a warmup has a rate of 0
        settings += ["scheduler.t_warmup=1ba", "scheduler.t_decay=0ba", "allow=[short_run]"]
        return trial(options, settings, 1, seed, saves=True)
    causal = [f"objective={{name: masked_lm, causal_until: {steps // 4}ba}}"] if recipe.causal_first else []
    if not recipe.short_first:
        return trial(options, [*settings, *causal], steps, seed, saves=True)

    # Two runs, which together have the others' schedule and their tokens in a step.
    short = [
        f"train_loader.dataset.max_seq_len={options.max_seq_len // 4}",
        "train_loader.dataset.long_documents=split",
    ]
    short += [f"{key}={4 * options.batch_size}" for key in ("global_train_batch_size", "device_train_microbatch_size")]
    short += ["scheduler.t_warmup=0.2dur", "scheduler.t_decay=0ba"]
    first = trial(options, [*settings, *causal, *short], steps // 2, seed, saves=True)
    full = [f"load_path={first['folder']}", "reset_time=true", "scheduler.t_warmup=0ba", "scheduler.t_decay=0.8dur"]
    second = trial(options, [*settings, *full], steps - steps // 2, seed, saves=True)
    return second | {key: first[key] + second[key] for key in ("flops", "seconds")}


def steps_in_budget(options, recipe):
    """The steps of this recipe that take its share of the baseline's FLOPs, by a short run of each."""
    own, baseline = (pretrain(options, each, PILOT_STEPS, 0)["flops"] for each in (recipe, RECIPES[BASELINE]))
    return round(recipe.compute * options.steps * baseline / own)


def write_tasks(options):
    """Write the tasks' files, and add their unlabelled training texts to the corpus. Return each task's arguments.

    That, and keeping only every tenth label of Banking77, gives pretraining its best chance to show in a small model.
    XQuAD trains on 24 articles, and is tested on the rest. No test set is in the corpus.
    """
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with (options.banking77 / "train.csv").open() as file:
        intents = [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]
    with (options.banking77 / "test.csv").open() as file:
        write_rows(out / "banking77-test.jsonl", [row | {"label": row["category"]} for row in csv.DictReader(file)])
    write_rows(out / "banking77.jsonl", intents[::10])
    articles = json.loads(options.xquad.read_text())["data"]
    pairs = questions_of(articles[:24])
    write_rows(out / "xquad.jsonl", pairs)
    if not (out / "xquad-test").exists():
        write_test(out / "xquad-test", articles[24:])

    texts = [row["text"] for row in intents]
    texts += [line.split("\t")[0] for line in (options.sst2 / "train.tsv").read_text().splitlines()]
    texts += dict.fromkeys(text for pair in pairs for text in pair.values())
    (out / "corpus.txt").write_text("\n".join([options.train.read_text(), *(" ".join(each.split()) for each in texts)]))
    options.train = out / "corpus.txt"

    sst2 = {"train": str(options.sst2 / "train.tsv"), "eval": str(options.sst2 / "dev.tsv")}
    return {
        "banking77": {"train": "banking77.jsonl", "eval": "banking77-test.jsonl", "metric": "accuracy", "epochs": 8},
        "sst2": sst2 | {"columns": ["text", "label"], "metric": "accuracy", "epochs": 1},
        "xquad": {"train": "xquad.jsonl", "eval": "xquad-test", "kind": "embedding", "metric": "ndcg@10", "epochs": 2},
    }


def score(options, folder, task, seed):
    """A task's metric in percent after fine-tuning. Only the last step is evaluated, so the test set picks nothing."""
    arguments = task | {"lr": options.finetune_rate, "seed": seed}
    overrides = ["eval_interval=1dur", "progress_bar=false"]
    overrides += ["log_to_console=false", "train_loader.num_workers=0", "eval_loader.num_workers=0"]

    def measure():
        shutil.rmtree("fine-tuned", ignore_errors=True)
        started = time.process_time()
        run = flexbert.finetune(folder, out="fine-tuned", overrides=overrides, **arguments)
        value = 100 * run.metrics[f"metrics/eval/{task['metric']}"]
        print(f"{folder} on {task['train']}: {value:.1f} in {time.process_time() - started:.0f} s", flush=True)
        return {"score": value}

    return recorded(options, [folder, arguments], measure)["score"]


def compare(options, recipe, tasks):
    """A recipe's steps, loss, FLOPs, seconds and scores, for each seed."""
    steps, results = steps_in_budget(options, recipe), []
    for seed in range(options.seeds):
        result = pretrain(options, recipe, steps, seed) | {"steps": steps}
        results.append(result | {name: score(options, result["folder"], task, seed) for name, task in tasks.items()})
    return results


def print_table(rows, scores):
    print("| Recipe | Steps | TFLOP | Seconds | Held-out loss |", *(f"{SCORES[name]} |" for name in scores))
    for name, results in rows.items():
        steps, flops, seconds = (np.mean([each[key] for each in results]) for key in ("steps", "flops", "seconds"))
        cells = [f"{steps:.0f}", f"{flops / 1e12:.2f}", f"{seconds:.0f}", spread(results)]
        print("|", " | ".join([name, *cells, *(spread(results, key, 1) for key in scores)]), "|")


def plot(rows, scores, path):
    """Draw a panel for the loss and for each score, with a dot for each seed and a bar at their mean."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    titles = {"loss": "Held-out masked-LM loss"} | {name: f"{SCORES[name]}, %" for name in scores}
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        for place, (name, results) in enumerate(rows.items()):
            values = [result[key] for result in results]
            if key == "loss" and ("ELECTRA" in name or not results[0]["steps"]):
                continue
            axes.plot(values, [place] * len(values), "o", color=f"C{place}", alpha=0.5)
            axes.plot(np.mean(values), place, "|", color=f"C{place}", markersize=16, markeredgewidth=2)
            if name == BASELINE:
                axes.axvline(np.mean(values), color="grey", linestyle=":")
        axes.set(title=title, yticks=range(len(rows)), yticklabels=list(rows), ylim=(len(rows) - 0.5, -0.5))
        axes.grid(axis="y", alpha=0.2)
    figure.supxlabel("A dot for each seed, and a bar at their mean. The dotted line is the baseline's mean.", size=10)
    figure.savefig(path, dpi=100)


def main():
    parser = arguments(__doc__)
    absolute = {"type": lambda name: Path(name).resolve(), "required": True}
    parser.add_argument("--banking77", help="a folder with train.csv and test.csv", **absolute)
    parser.add_argument("--sst2", help="a folder with train.tsv and dev.tsv, which have no header", **absolute)
    parser.add_argument("--xquad", help="xquad.en.json", **absolute)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--rates", type=float, nargs="+", help="try each of these in place of a recipe's own rate")
    parser.add_argument("--finetune-rate", type=float, default=3e-3)
    parser.add_argument("--scores", nargs="*", choices=SCORES, default=list(SCORES), help="the tasks to fine-tune on")
    options = parser.parse_intermixed_args()
    tasks = {name: task for name, task in write_tasks(options).items() if name in options.scores}
    prepare(options)
    rows = {}
    for name in options.recipes:
        for rate in options.rates or [RECIPES[name].rate]:
            label = f"{name}, at {rate}" if options.rates else name
            rows[label] = compare(options, replace(RECIPES[name], rate=rate), tasks)
    print_table(rows, tasks)
    plot(rows, tasks, options.out / "recipes.png")


if __name__ == "__main__":
    main()
