"""Whether two checkouts train alike: digests, rates, metric names, losses and final weights, on 1, 2 and 3 ranks.

Run `PYTHONPATH=CHECKOUT python benchmarks/gate.py record FOLDER` for each, then `compare FOLDER FOLDER`.
"""

import json
import os
import shutil
import sys
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

import pandas as pd
import torch
import transformers
import yaml
from scipy.stats import zscore

from tests.finetune.conftest import write_task
from tests.support.corpus import make_documents, write_dataset
from tests.support.models import save_small_modernbert
from tests.support.project import CONFIG, Project

MONITORS = ["speed_monitor", "lr_monitor", "memory_monitor", "runtime_estimator", "scheduled_gc", "dataloader_speed"]
WATCHED = [
    *(f"callbacks.{name}={{}}" for name in MONITORS),
    *(f"callbacks.{name}.batch_log_interval=3" for name in ("optimizer_monitor", "log_grad_norm")),
    *("callbacks.packing_efficiency.log_interval=3", "model.disable_train_metrics=false", "loggers.tensorboard={}"),
    *("eval_first=true", "model.model_config.loss_kwargs={lse_square_scale: 1e-3, return_z_loss: true}"),
]
HF_BERT = ["model.name=hf_bert", "model.pretrained_model_name=bert"]
STREAMS = "train_loader.dataset.streams={a: {local: data, split: train}, b: {local: data, split: other, repeat: 2}}"
CLIP = "algorithms.gradient_clipping={{clipping_type: {}, clipping_threshold: {}}}"
PRETRAINING = {
    "pretraining": WATCHED,
    "mixture": ["train_loader.dataset.local=null", "train_loader.dataset.split=null", STREAMS, "skip_steps=[3-4]"],
    "ema": ["algorithms.ema={half_life: 3ba, ema_start: 2ba}", "count_padding_tokens=true"],
    "rope": ["algorithms.rope_schedule={max_rope_theta: 40000, warmup_tokens: 900tok, batch_log_interval: 2}"],
    "clip_norm": [CLIP.format("norm", 0.1), "optimizer.name=stableadamw"],
    "clip_value": [CLIP.format("value", 0.002), "optimizer.name=adamw"],
    "clip_adaptive": [CLIP.format("adaptive", 0.05)],
    "mosaic_bert": ["model.name=mosaic_bert", "optimizer.name=decoupled_adamw", *WATCHED],
    "hf_bert": [*HF_BERT, "optimizer.name=adamw"],
    "hf_bert_surgery": [*HF_BERT, "algorithms.alibi.max_sequence_length=32", "algorithms.gated_linear_units={}"],
}
KINDS = ["classification", "pair", "multi_label", "regression", "token_classification", "multiple_choice"]
FINE_TUNING = """
model: {name: flex_bert, pretrained_checkpoint: published}
optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.01, filter_bias_norm_wd: true}
scheduler: {name: linear_decay_with_warmup, t_warmup: 2ba}
global_train_batch_size: 16
device_train_microbatch_size: 4
save_folder: "{run_name}"
"""
TIMED = ("time", "seconds", "second", "per_sec", "_ns", "_ms", "mfu")


def standardize(path):
    """Fine-tuning standardizes a regression's labels and af38490 does not, so give both labels that already are."""
    rows = pd.read_json(path, lines=True)
    rows.assign(label=zscore(rows.label)).to_json(path, orient="records", lines=True)


def record(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    project = Project(folder)
    write_dataset(folder / "data/other", make_documents(40, seed=5))
    plain = yaml.safe_load(CONFIG)
    plain["model"]["model_config"] = dict(list(plain["model"]["model_config"].items())[:5])
    Path("plain.yaml").write_text(yaml.safe_dump(plain))
    transformers.BertConfig().save_pretrained("bert")
    save_small_modernbert(folder / "published", num_hidden_layers=2, embedding_dropout=0.05)
    shutil.copytree("tokenizer", "published", dirs_exist_ok=True)
    Path("task.yaml").write_text(FINE_TUNING)

    cases = {name: ("plain.yaml" if "bert" in name else "config.yaml", keys) for name, keys in PRETRAINING.items()}
    for kind in KINDS:
        (folder / kind).mkdir()
        write_task(folder / kind, kind)
        cases[kind] = "task.yaml", [f"task={{train: {kind}/train.jsonl, eval: {kind}/eval.jsonl, max_seq_len: 16}}"]
    standardize(folder / "regression/train.jsonl")
    for name, (config, keys) in cases.items():
        for ranks in (1, 2, 3):
            run = [f"run_name={name}-{ranks}", "max_duration=16ba", "eval_interval=6ba"]
            project.train(*keys, *run, config=config, ranks=ranks)


def read(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    weights = torch.load(run / "latest-rank0.pt", weights_only=False)["state"]["model"]
    events = run / "tensorboard"
    return steps, weights, set(EventAccumulator(str(events)).Reload().Tags()["scalars"] if events.exists() else [])


def compare(old, new):
    """Prints a line for each run. A name that is new is listed, and one that is lost fails."""
    failures = 0
    for run in sorted(path.parent for path in old.glob("*/metrics.jsonl")):
        (before, old_weights, old_tags), (after, weights, tags) = read(run), read(new / run.name)
        pairs = list(zip(before, after, strict=True))
        lost = {key for a, b in pairs for key in a.keys() - b.keys()} | old_tags - tags
        added = {key for a, b in pairs for key in b.keys() - a.keys()}
        same = all(a[key] == b[key] for a, b in pairs for key in ("step", "tokens", "batch_digest", "lr", "epoch"))
        loss = max(abs(a["loss"] - b["loss"]) for a, b in pairs)
        other = max(
            (abs(a[key] - b[key]) / max(1, abs(a[key])), key)
            for a, b in pairs
            for key in a.keys() & b.keys() - {"batch_digest"}
            if not key.endswith(TIMED)
        )
        weight = max((old_weights[name] - weights[name]).abs().max().item() for name in old_weights)
        passed = same and not lost and loss <= 1e-5
        failures += not passed
        print(
            f"{'ok' if passed else 'FAILED'} {run.name}: loss {loss:.0e}, weights {weight:.0e}, "
            f"{other[1]} {other[0]:.0e}, lost {sorted(lost)}, new {sorted(added)}"
        )
    sys.exit(failures)


if __name__ == "__main__":
    {"record": record, "compare": compare}[sys.argv[1]](*(Path(each).resolve() for each in sys.argv[2:]))
