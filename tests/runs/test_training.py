import json
import re
import subprocess
from itertools import pairwise

import numpy as np
import pytest
import torch

import flexbert
from flexbert.checkpoint.format import open_checkpoint
from flexbert.data.loader import RankBatches
from flexbert.data.order.plan import Plan, first_phase
from flexbert.data.sources import open_sources
from flexbert.watch.metrics_file import MetricsFile
from tests.support.corpus import make_documents, masking_collator, write_dataset
from tests.support.project import BIN, NO_DROPOUT, ROOT, command

NO_WARMUP = "train_loader.batch_size_warmup_tokens=null"


def score_in_one_piece(project, checkpoint, loader, batch_size, step):
    sources = open_sources(loader)
    plan = Plan(sources, first_phase(loader, sources, batch_size))
    collate = masking_collator(plan, loader.dataset)
    (batch,) = RankBatches(plan, collate, 999, one_pass=True)[step].microbatches()
    model = flexbert.load_model(project.folder / "run" / checkpoint)
    return model, model(**batch.inputs, packing=batch.packing)


def test_the_composer_launcher_trains_a_model_that_learns(project):
    arguments = ["max_duration=90ba", "save_interval=1ep", "optimizer.lr=1e-2", "model.disable_train_metrics=false"]
    run = subprocess.run(
        [BIN / "composer", "-n", "2", ROOT / "train.py", "config.yaml", *arguments], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    for phase in ("Opening the data", "Connecting 2 ranks", "Building the model", "Evaluating", "Saving"):
        assert re.search(f"{phase}.* took ", run.stderr)
    losses = project.column("loss")
    assert np.mean(losses[-10:]) < losses[0] - 0.5
    assert project.metrics()[-1]["metrics/train/masked_accuracy"] > 0
    assert [path.name[:4] for path in sorted(project.folder.glob("run/ep*"))][:3] == ["ep1-", "ep2-", "ep3-"]


def test_the_loss_and_gradient_are_of_the_mean_over_the_global_batch(project):
    settings = [NO_DROPOUT, NO_WARMUP, "callbacks.log_grad_norm.batch_log_interval=1", "device_train_microbatch_size=1"]
    project.train(*settings, "max_duration=5ba", ranks=3)
    model, output = score_in_one_piece(project, "ep0-ba4-rank0.pt", project.config().train_loader, 8, step=5)
    output.loss.backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    record = project.metrics()[4]
    assert record["loss"] == pytest.approx(output.loss.item(), abs=1e-5)
    assert record["gradient_norms/l2_norm"] == pytest.approx(gradient.norm().item(), rel=1e-4)
    assert record["gradient_norms/l1_norm"] == pytest.approx(gradient.abs().sum().item(), rel=1e-4)


@pytest.mark.parametrize(("samples", "ranks"), [(3, 4), (11, 2)])
def test_evaluation_counts_every_sample_once_on_any_number_of_ranks(project, samples, ranks):
    write_dataset(project.folder / "data/validation", make_documents(samples, seed=1))
    project.train("max_duration=2ba", "global_eval_batch_size=4", "global_train_batch_size=1", ranks=ranks)
    _, output = score_in_one_piece(project, "latest-rank0.pt", project.config().eval_loader, 999, step=1)
    record = project.metrics()[-1]
    assert record["metrics/eval/samples"] == samples
    assert record["metrics/eval/loss"] == pytest.approx(output.loss.item(), abs=1e-5)
    assert record["metrics/eval/masked_accuracy"] == pytest.approx(output.accuracy.item())


def test_a_step_uses_the_rate_at_what_was_trained_before_it(project):
    schedule = ["scheduler.name=linear_decay_with_warmup", "scheduler.t_warmup=0tok", "scheduler.alpha_f=0"]
    project.train(*schedule, NO_WARMUP, "count_padding_tokens=true", "max_duration=1280tok", "optimizer.lr=0.01")
    assert project.column("tokens") == [256, 512, 768, 1024, 1280]
    assert project.column("lr") == pytest.approx([0.01, 0.008, 0.006, 0.004, 0.002])


def test_a_step_with_no_targets_makes_no_update(project):
    rarely = "train_loader.dataset.mlm_probability=0.004"  # one token of a full batch, on average
    project.train("max_duration=12ba", "save_interval=1ba", "save_num_checkpoints_to_keep=-1", rarely, ranks=2)
    weights = [open_checkpoint(next(project.folder.glob(f"run/*-ba{step}-*"))).weights for step in range(2, 13)]
    stayed = [all(torch.equal(before[name], after[name]) for name in before) for before, after in pairwise(weights)]
    assert stayed == [loss == 0 for loss in project.column("loss")[2:]]
    assert set(stayed) == {True, False}


def test_saving_by_wall_time(project):
    project.train("max_duration=4ba", "save_interval=0.001s", ranks=2)
    project.train("max_duration=8ba", "save_interval=1h")
    assert project.checkpoints() == [1, 2, 3, 4, 8]


def test_wandb_sees_one_run_across_restarts(project):
    project.train("loggers.wandb.project=test", "max_duration=4ba")
    project.train("loggers.wandb.project=test", "max_duration=6ba", "device_train_microbatch_size=1", ranks=2)
    files = list(project.folder.glob("wandb/offline-run-*/run-*.wandb"))
    assert len(files) == 2 and len({file.name for file in files}) == 1
    assert all(b"loss/train/total" in file.read_bytes() for file in files)


def test_a_torn_line_of_metrics_is_dropped(tmp_path):
    lines = [json.dumps({"step": step, "filler": "x" * 5000}) + "\n" for step in range(1, 9)]
    for last_step in (0, 3, 8):
        (tmp_path / "metrics.jsonl").write_text("".join(lines) + '{"step": 9, "lo')
        MetricsFile(tmp_path, last_step)
        assert (tmp_path / "metrics.jsonl").read_text() == "".join(lines[:last_step])


@pytest.mark.parametrize("name", ["base-load-path.yaml", "large-64-gpus.yaml"])
def test_upstream_users_configs_run_with_only_paths_sizes_and_durations_changed(project, shared, name):
    write_dataset(project.folder / "data/val", make_documents(5))
    sizes = {
        "vocab_size": 96,
        "num_hidden_layers": 4,
        "hidden_size": 32,
        "intermediate_size": 16,
        "num_attention_heads": 2,
    }
    overrides = [f"model.model_config.{key}={value}" for key, value in sizes.items()]
    overrides += [
        f"data_local={'data' if 'base' in name else 'data/train'}",
        "tokenizer_name=tokenizer",
        "max_seq_len=32",
    ]
    overrides += [
        "global_train_batch_size=8",
        "device_train_microbatch_size=2",
        "scheduler.t_warmup=200tok",
        "device=cpu",
    ]
    config, run = shared / "configs" / name, f"checkpoints/modernbert-{name.split('-')[0]}-pretrain"

    log = project.train(*overrides, "max_duration=800tok", "load_path=null", config=config).log
    assert "Training in fp32" in log
    log = project.train(*overrides, "max_duration=1600tok", f"load_path={run}", config=config).log
    assert "Resumed at step" in log and project.column("tokens", run)[-1] >= 1600


def test_the_demo(tmp_path):
    assert "The resume was exact" in command("demo", "--out", tmp_path / "demo", "--steps", 20)
