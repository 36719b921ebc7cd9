"""A race of recipes on real text. Usage: python -m benchmarks.recipes TRAIN.txt VALID.txt --out FOLDER [key=value ...]

Each optimizer runs at four rates, and then with more seeds at its best, for all of the steps and for half of them.
Finished runs are kept in the folder, so a race can be stopped, or given more recipes.
"""

import argparse
import json
import logging
import os
import time
from pathlib import Path

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import flexbert
from tests.support.project import ROOT, command

SETTINGS = [
    *("eval_loader.dataset.local=held-out", "eval_loader.dataset.split=train", "eval_interval=0.125dur"),
    *("train_loader.num_workers=0", "eval_loader.num_workers=0", "save_folder=null", "autoresume=false"),
    *("model.model_config.attn_out_dropout_prob=0", "optimizer.weight_decay=0", "log_to_console=false"),
    *("scheduler.t_warmup=0.1dur", "scheduler.t_decay=0.4dur", "global_eval_batch_size=128"),
    *("eval_subset_num_batches=3", "model.model_config.num_hidden_layers=2", "model.model_config.hidden_size=64"),
    *("model.model_config.intermediate_size=96", "model.model_config.num_attention_heads=2"),
    *("model.model_config.init_std=0.07", "device_train_microbatch_size=64"),
]
BASELINE = "stableadamw"
RECIPES = {  # an optimizer, and what is changed at that optimizer's best rate
    BASELINE: (BASELINE, []),
    "muon": ("muon", []),
    "normuon": ("normuon", []),
    "muon, causal first": ("muon", ["objective={name: masked_lm, causal_until: 0.25dur}"]),
    "muon, embeddings at 3x": ("muon", ["optimizer.groups.embedding.lr={thrice}"]),
}


class Recorder(flexbert.Callback):
    """The held-out loss by tokens, and the time in steps and in the optimizer."""

    def on_start(self, run):
        self.curve, self.seconds, self.optimizer_seconds = [], 0.0, 0.0
        self.on_gpu = next(run.model.parameters()).is_cuda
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

    def after_eval(self, run):
        if not run.model.config.causal_mask:  # a decoder's loss is another quantity
            self.curve.append((run.tokens, run.metrics["metrics/eval/loss"]))
        self.since = self.now()

    def on_end(self, run):
        for hook in self.hooks:
            hook.remove()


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
    """The tokenizer and the data, in the race's folder, which becomes the current one."""
    out = options.out = options.out.resolve()
    if not (out / "held-out").exists():
        command("tokenizer", options.train, "--out", out / "tokenizer", "--vocab-size", options.vocab_size)
        for text, name in ((options.train, "data"), (options.validation, "held-out")):
            sizes = "--max-seq-len", options.max_seq_len, "--validation", 0, "--workers", 1
            command("prepare", text, "--tokenizer", out / "tokenizer", "--out", out / name, *sizes)
    logging.basicConfig()
    logging.getLogger("flexbert").setLevel(logging.WARNING)
    os.chdir(out)


def trial(options, overrides, steps, seed):
    """One run's curve and times."""
    sizes = f"max_seq_len={options.max_seq_len}", f"model.model_config.vocab_size={options.vocab_size}"
    length = f"global_train_batch_size={options.batch_size}", f"max_duration={steps}ba"
    seeds = f"seed={seed}", f"train_loader.dataset.shuffle_seed={seed}"
    settings = [*SETTINGS, *sizes, *length, *seeds, *options.overrides, *overrides]
    path = options.out / "runs.jsonl"
    for result in map(json.loads, path.read_text().splitlines() if path.exists() else []):
        if result["settings"] == settings:
            return result
    flexbert.train(ROOT / "yamls/small.yaml", *settings, callbacks=[recorder := Recorder()])
    result = {"settings": settings, "curve": recorder.curve, "loss": recorder.curve[-1][1], "seconds": recorder.seconds}
    result["optimizer_share"] = recorder.optimizer_seconds / recorder.seconds
    with path.open("a") as file:
        print(json.dumps(result), file=file)
    print(f"{' '.join(overrides)}, {steps} steps, seed {seed}: {result['loss']:.3f} in {recorder.seconds:.0f} s")
    return result


def spread(results):
    losses = [result["loss"] for result in results]
    return f"{np.mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"


def race(options, recipe):
    """Its rate, and its runs there: the whole ones, and those whose schedule is half as long."""
    optimizer, changes = RECIPES[recipe]

    def at(rate, steps=options.steps, seed=0, changes=()):
        changes = [change.replace("{thrice}", f"{3 * rate:g}") for change in changes]
        return trial(options, [f"optimizer.name={optimizer}", f"optimizer.lr={rate}", *changes], steps, seed)

    best = min(options.rates, key=lambda rate: at(rate)["loss"])
    whole = [at(best, options.steps, seed, changes) for seed in range(options.seeds)]
    halves = range(0 if recipe == BASELINE or changes else options.seeds)
    return best, whole, [at(best, options.steps // 2, seed) for seed in halves]


def plot(races, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 4), layout="constrained").subplots()
    for recipe, (rate, whole, half) in races.items():
        tokens, losses = np.array([result["curve"] for result in whole]).T
        (line,) = axes.plot(tokens.mean(1) / 1e6, losses.mean(1), label=f"{recipe}, at {rate}")
        axes.fill_between(tokens.mean(1) / 1e6, losses.min(1), losses.max(1), color=line.get_color(), alpha=0.2)
        if half:
            tokens, loss = np.mean([result["curve"][-1] for result in half], 0)
            axes.plot(tokens / 1e6, loss, "o", color=line.get_color())
    axes.set(xlabel="millions of tokens", ylabel="held-out loss", title="Dots: a whole schedule in half the tokens")
    axes.legend()
    axes.figure.savefig(path, dpi=100)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[5e-3, 1e-2, 2e-2, 4e-2])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    prepare(options := parser.parse_intermixed_args())
    races = {recipe: race(options, recipe) for recipe in options.recipes}
    print("| Recipe | Best rate | Held-out loss | In half the tokens | Optimizer's share of the step |")
    for recipe, (rate, whole, half) in races.items():
        share = np.mean([result["optimizer_share"] for result in whole])
        print(f"| {recipe} | {rate} | {spread(whole)} | {spread(half) if half else ''} | {share:.1%} |")
    plot(races, options.out / "recipes.png")


if __name__ == "__main__":
    main()
