"""A folder as a user has it: a config, a tokenizer and data."""

import contextlib
import io
import json
import logging
import sys
from pathlib import Path
from unittest import mock

import torch

from flexbert import cli
from flexbert.checkpoint.format import open_checkpoint
from flexbert.config.load import load_config
from flexbert.watch.metrics_file import read_backwards
from tests.support.corpus import make_documents, write_dataset, write_tokenizer
from tests.support.jobs import Job

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
STREAMING_PYTHON = ROOT / ".venv-streaming/bin/python"
NO_DROPOUT = "model.model_config.attn_out_dropout_prob=0"
SHORT_RUN = ["max_duration=12ba", "global_eval_batch_size=4"]

# An epoch is 13 steps, of which the first 4 are batch-size warmup on one rank.
CONFIG = """
run_name: run
max_seq_len: 32
data_local: data
model:
  name: flex_bert
  tokenizer_name: tokenizer
  disable_train_metrics: true
  model_config:
    vocab_size: 96
    num_hidden_layers: 2
    hidden_size: 32
    intermediate_size: 24
    num_attention_heads: 2
    attention_layer: rope
    mlp_layer: glu
    embedding_layer: sans_pos
    skip_first_prenorm: true
    final_norm: true
    head_pred_act: gelu
    norm_kwargs: {bias: false}
    sliding_window: 8
    global_attn_every_n_layers: 2
    attn_out_dropout_prob: 0.1
train_loader:
  dataset:
    local: ${data_local}
    split: train
    max_seq_len: ${max_seq_len}
    shuffle: true
    mlm_probability: 0.3
    streaming: false
  num_workers: 1
  sequence_packing: true
  batch_size_warmup_min_size: 2
  batch_size_warmup_tokens: 600tok
eval_loader:
  dataset: {local: data, split: validation, max_seq_len: 32, mlm_probability: 0.15}
  num_workers: 0
optimizer: {name: decoupled_stableadamw, lr: 3e-3, weight_decay: 1e-5, filter_bias_norm_wd: true}
scheduler: {name: warmup_stable_decay, t_warmup: 2ba, t_decay: 0.25dur, alpha_f: 0.1}
max_duration: 24ba
global_train_batch_size: 8
device_train_microbatch_size: 2
count_padding_tokens: false
device: cpu
eval_interval: 10ba
save_interval: 4ba
save_folder: "{run_name}"
autoresume: true
allow: [short_run]  # many tests end within the warmups
spike_guard: {action: warn}  # so that tests of faults meet no rollback, and no save before the first step
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.documents = make_documents(120)
        write_tokenizer(folder / "tokenizer")
        write_dataset(folder / "data" / "train", self.documents)
        write_dataset(folder / "data" / "validation", make_documents(11, seed=1))
        (folder / "config.yaml").write_text(CONFIG)

    def config(self, *overrides):
        return load_config(self.folder / "config.yaml", overrides)

    def start(self, *overrides, config="config.yaml", **options):
        return Job(self.folder, [str(config), *overrides], **options)

    def train(self, *overrides, **options):
        return self.start(*overrides, **options).succeeded()

    def metrics(self, run="run"):
        return [json.loads(line) for line in (self.folder / run / "metrics.jsonl").read_text().splitlines()]

    def column(self, key, run="run"):
        return [record[key] for record in self.metrics(run)]

    def step(self, run="run"):
        return next(read_backwards(self.folder / run), {"step": 0})["step"]

    def checkpoints(self, run="run"):
        """The steps that have one."""
        return sorted(int(path.name.split("-")[1][2:]) for path in (self.folder / run).glob("ep*-rank0.pt"))

    def weights(self, run="run"):
        return open_checkpoint(self.folder / run / "latest-rank0.pt").weights

    def batch(self, step, *arguments):
        return json.loads(command("batch", self.folder / "config.yaml", "--step", step, "--json", *arguments))

    def assert_identical(self, run, other):
        for key in ("step", "tokens", "batch_digest", "lr", "loss"):
            assert self.column(key, run) == self.column(key, other), key
        torch.testing.assert_close(self.weights(run), self.weights(other), rtol=0, atol=0)


def command(*arguments, code=0, both=False):
    """Run `flexbert ...` in this process. Returns what it printed, or its error if `code` is not 0, or `both`."""
    out, err = io.StringIO(), io.StringIO()
    found = 0
    with (
        mock.patch.object(sys, "argv", ["flexbert", *map(str, arguments)]),
        mock.patch.object(logging.getLogger("flexbert"), "handlers", []),
        mock.patch.object(logging.getLogger("flexbert"), "propagate", True),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            cli.main()
        except SystemExit as stop:
            found = stop.code or 0
    assert found == code, out.getvalue() + err.getvalue()
    return out.getvalue() + err.getvalue() if both else err.getvalue() if code else out.getvalue()


def contents_of(folder):
    """Each file's bytes, but for heartbeats and the lock, which tell of any job that was started there."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and not {".watch", ".lock"} & set(path.parts))
    return {path: path.read_bytes() for path in files}
