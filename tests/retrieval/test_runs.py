"""Runs on several ranks, resumes, and pairs as token shards."""

import os
import signal
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import flexbert
from flexbert import registry
from flexbert.config.duration import Duration
from flexbert.config.load import load_config
from flexbert.config.timeline import Clock, Timeline
from flexbert.data import pairs
from flexbert.data.order.line import Order
from flexbert.data.order.phase import DataPhase
from flexbert.data.pairs import Pair, pair_in
from flexbert.data.records import Record
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.training.spike_guard import SpikeGuard
from tests import simulated_gpu
from tests.retrieval.conftest import make_rows, write_config, write_rows
from tests.support import faults
from tests.support.project import ROOT, command

DROPOUT = "model.model_config.attn_out_dropout_prob=0.1"
SHARDS = """
model: {name: flex_bert, pretrained_checkpoint: published}
objective: {name: embedding, query_prompt: "w84 "}
train_loader:
  dataset:
    streams: {plain: {local: plain}, hard: {local: hard}}
    split: train
    max_seq_len: 32
    shuffle: true
    one_source_a_step: true
eval_loader:
  dataset: {local: plain, split: validation, max_seq_len: 32}
optimizer: {name: adamw, lr: 3e-3}
scheduler: {name: constant_with_warmup, t_warmup: 1ba}
max_duration: 6ba
global_train_batch_size: 12
device_train_microbatch_size: 3
save_interval: 2ba
save_folder: "{run_name}"
autoresume: true
allow: [short_run]
"""


def kill(trainer):
    trainer.finish_saving()
    os.kill(os.getpid(), signal.SIGKILL)


def assert_resumes_exactly(project, config, *overrides, ranks):
    train = partial(project.start, *overrides, DROPOUT, "save_interval=2ba", config=config, ranks=ranks)
    train("run_name=whole", "save_folder=whole").succeeded()
    train("save_folder=killed", fault=partial(faults.before_step, 4, kill)).wait()
    assert project.checkpoints("killed")[-1] == 2
    train("save_folder=killed").succeeded()
    project.assert_identical("whole", "killed")


@pytest.mark.parametrize(("kind", "keys"), [("embedding", {}), ("colbert", {"attend_to_expansion_tokens": False})])
def test_the_global_batch_is_the_batch(project, kind, keys):
    config = write_config("config", kind, **keys)
    layouts = {"one": (1, 16, []), "two": (2, 1, ["fsdp_config={}"]), "three": (3, 2, [])}
    for name, (ranks, size, more) in layouts.items():
        sizes = [f"device_train_microbatch_size={size}", "global_train_batch_size=7", "max_duration=3ba"]
        project.train(f"save_folder={name}", *sizes, *more, config=config, ranks=ranks)
        for key in ("loss", "grad_norm"):
            assert project.column(key, name) == pytest.approx(project.column(key, "one"), rel=1e-4)
    scores = [{key: value for key, value in project.metrics(name)[-1].items() if "@" in key} for name in layouts]
    assert len(scores[0]) == 3 and scores[1] == pytest.approx(scores[0]) == scores[2]


@pytest.mark.gpu
@pytest.mark.parametrize("sharding", [[], ["fsdp_config={}"]], ids=["ddp", "fsdp"])
def test_a_killed_run_on_gpus_resumes_exactly(project, sharding):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    sizes = ["device_train_microbatch_size=2", "max_duration=5ba"]
    assert_resumes_exactly(project, write_config("config"), "device=gpu", *sizes, *sharding, ranks=2)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["embedding", "splade", "colbert", "reranker"])
def test_on_a_gpu_a_step_has_the_cpus_loss_and_never_waits(project, simulate, monkeypatch, kind):
    config = write_config("config", kind, eval=write_rows("dev.jsonl", make_rows(5, 2, seed=1)))
    settings = ["device_train_microbatch_size=4", "max_duration=2ba"]
    task, waits = registry.entries("task")[kind], []
    forward_backward = task.forward_backward

    def recorded(self, step):
        with simulated_gpu.record_waits() as found:
            forward_backward(self, step)
        waits.append(list(found))

    flexbert.train(config, *settings, "device=cpu", "save_folder=cpu")
    monkeypatch.setattr(task, "forward_backward", recorded)
    flexbert.train(config, *settings, "device=gpu", "save_folder=gpu")
    assert project.column("loss", "gpu") == pytest.approx(project.column("loss", "cpu"), rel=0.05)
    assert waits[-1] == []


@pytest.fixture
def shards(project):
    prepare = partial(command, "prepare", "--pairs", "--tokenizer", "tokenizer", "--workers", 1, "--validation", 0.2)
    prepare(write_rows("plain.jsonl", make_rows(200)), "--out", "plain", "--query-prompt", "w84 ")
    prepare("train.jsonl", "--out", "hard")
    Path("shards.yaml").write_text(SHARDS)
    return project


def test_shards_resume_exactly_with_one_source_a_step(shards):
    assert_resumes_exactly(shards, "shards.yaml", ranks=2)
    assert any("ndcg@10" in key for key in shards.metrics("whole")[-1])
    batches = [command("batch", "shards.yaml", "--step", step, "--json") for step in range(1, 7)]
    assert Counter((each.count('"plain"'), each.count('"hard"')) for each in batches) == {(12, 0): 2, (0, 12): 4}
    command("export", "whole", "export")
    assert '"query": "w84 "' in Path("export/config_sentence_transformers.json").read_text()
    assert "6" in command("plan", "shards.yaml")


def test_the_spike_guard_knows_each_sources_level(shards):
    def new_guard():
        return SpikeGuard(load_config("shards.yaml"))

    def spikes_in(guard, source, losses):
        guard.follow_source(source)
        found = [bool(guard.is_spike(torch.tensor(loss), torch.tensor(loss))) for loss in losses]
        guard.judge(Clock(Timeline(Duration(99, "ba"), Duration(99, "ba"))), losses[0], losses[0], found[0])
        return found

    guard = new_guard()
    for source, loss in [*[("easy", 0.1)] * 30, ("hard", 4.0)] * 2:
        assert spikes_in(guard, source, [loss]) == [False] and not guard.diverged_at
    resumed = new_guard()
    resumed.load_state_dict(guard.state_dict())
    assert spikes_in(resumed, "easy", [0.1, 4.0]) == spikes_in(resumed, "hard", [4.0, 40.0]) == [False, True]


def test_shards_give_the_loss_that_their_file_gives(shards):
    write_rows("train.jsonl", make_rows(12, negatives=2, scores=True))
    command("prepare", "train.jsonl", "--pairs", "--tokenizer", "tokenizer", "--out", "all", "--validation", 0)
    whole = ["max_duration=1ba", "global_train_batch_size=12"]
    shards.train(*whole, config=write_config("file"))
    dataset = "train_loader.dataset={local: all, streams: null, max_seq_len: 64}"
    shards.train(*whole, dataset, "objective.query_prompt=''", "run_name=run", config="shards.yaml")
    assert shards.column("loss") == pytest.approx(shards.column("loss", "file"))
    assert pairs.unpack(NoStreamingDataset(Path("all/train"))[0]).scores == pytest.approx(
        make_rows(1, 2, True)[0]["scores"]
    )


def test_shards_that_do_not_suit_the_run_are_refused(shards):
    shards.start("objective.query_prompt=other", config="shards.yaml").failed(2, "no source was prepared with them")
    shards.start("train_loader.dataset.streams.plain.local=data", config="shards.yaml").failed(2, "holds no pairs")
    shards.start("data_local=plain").failed(2, "is a pair")


@pytest.mark.parametrize("name", ["nomic-stage1", "nomic-stage2"])
def test_the_recipes_train(shards, name):
    path = ROOT / f"yamls/retrieval/{name}.yaml"
    streams = [
        f"train_loader.dataset.streams.{each}.local=hard" for each in load_config(path, []).train_loader.dataset.streams
    ]
    small = ["global_train_batch_size=8", "max_duration=2ba", "scheduler.t_warmup=1ba", "objective.matryoshka=[8]"]
    prompts = ["objective.query_prompt=''", "objective.document_prompt=''"]
    shards.train(
        *streams,
        *small,
        *prompts,
        "model.pretrained_checkpoint=published",
        "save_folder=run",
        "eval_interval=0",
        config=path,
    )
    assert shards.step() == 2


@given(st.lists(st.integers(0, 50), min_size=2, max_size=12).filter(any), st.integers(0, 10**7))
def test_sources_take_whole_steps_by_their_weights(weights, step):
    shares = {str(number): weight / sum(weights) for number, weight in enumerate(weights)}
    later = (10**9, dict.fromkeys(shares, 1.0))
    phase = DataPhase(Order(4, False), 8, ((64, 2),), ((0, shares), later), {}, dict.fromkeys(shares, 0), version=3)
    before, after = phase.cursors_after(step), phase.cursors_after(step + 1)
    assert [after[name] - before[name] for name in shares if after[name] != before[name]] == [
        phase.batch_size_at(step + 1)
    ]
    for name, share in shares.items():
        assert abs(before[name] - share * sum(before.values())) <= 8 * (1 + len(shares) * share)


@pytest.mark.parametrize(
    "row",
    [
        {"query": "q", "positive": "t p", "negatives": ["m", "n"]},
        {"Query": "q", "positive": "t p", "negatives": "['m', 'n']"},
        {"anchor": "q", "positive": "t p", "negative_1": "m", "negative_2": "n", "negative_3": None},
        {"query": "q", "pos": ["t p"], "neg": ["m", "n"], "prompt": "unused"},
        {"query": "q", "docs": ["m", "t p", "n"], "labels": [0, 1, 0]},
        {
            "query_id": 1,
            "query": "q",
            "positive_passages": [{"docid": "1", "title": "t", "text": "p"}],
            "negative_passages": [{"title": "", "text": "m"}, {"text": "n"}],
        },
    ],
)
def test_other_tools_columns(row):
    pair = pair_in(Record("", row))
    assert (*pair[:3], list(pair.scores)) == ("q", ["t p", "m", "n"], 1, [])


@pytest.mark.parametrize("vocabulary", [96, 65_535, 65_536, 250_000])
def test_a_packed_pair_reads_back(vocabulary):
    texts = [np.array([vocabulary - 1, 0]), np.arange(7), np.array([3])]
    sample = pairs.pack(Pair(texts[0], texts[1:], 1, [0.5, -3.25]), 7, pairs.packed_dtype(vocabulary))
    found = pairs.unpack(sample)
    assert pairs.is_packed(sample) and sample[0] >= vocabulary and (found.positives, found.scores) == (1, [0.5, -3.25])
    assert [text.tolist() for text in found.texts] == [text.tolist() for text in texts]


def test_upstreams_colbert_config_trains(project):
    Path("beir/small").mkdir()
    for name in ("corpus.jsonl", "queries.jsonl", "qrels"):
        Path("beir", name).rename(f"beir/small/{name}")
    Path("triples").mkdir()
    Path("triples/queries.train.colbert.tsv").write_text("0\tw5\n1\tw6\n")
    Path("triples/corpus.train.colbert.tsv").write_text("0\tw50 w7\n1\tw51\n2\tw52\n")
    write_rows("triples/triples.train.colbert.jsonl", [[0, 0, 2], [1, 1, 2]] * 4)
    Path("colbert.yaml").write_text(
        "run_name: run\nmodel_name_or_path: published\ntrain_dataset_id: triples\nn_gpu: 1\ntmp_dir: tmp\n"
        "train_params: {lr: 3e-5, use_ib_negatives: true, bsize: 4}\neval_datasets: [beir/small/test]\n"
    )
    project.train("save_folder=run", config="colbert.yaml")
    assert project.column("lr") == [3e-5] * 2 and any("ndcg@10" in key for key in project.metrics()[-1])
