"""flexbert plan."""

import json
import random
import shutil

import numpy as np
import pytest

import flexbert
from flexbert.checkpoint.start import Start
from flexbert.config.timeline import Clock
from flexbert.data.order import line
from flexbert.training.resolve import open_inputs, resolve_run
from tests.support.corpus import make_documents, write_dataset
from tests.support.project import command

QUICK = ["train_loader.num_workers=0", "eval_interval=0", "device_train_microbatch_size=8"]
MIXTURE = [
    "train_loader.dataset.local=null",
    "train_loader.dataset.split=null",
    "train_loader.dataset.streams={web: {local: data/train, share: 0.5}, tiny: {local: data/validation, share: 0.5}}",
]
CHANGE = "train_loader.dataset.schedule=[{at: 320tok, mlm_probability: 0.15, shares: {web: 0.2, tiny: 0.8}}]"


def plan(*arguments):
    return json.loads(command("plan", "config.yaml", *arguments, "--json"))


@pytest.mark.parametrize(
    "settings",
    [
        ["max_duration=3000tok", *MIXTURE, CHANGE, "skip_steps=[5-6]", "save_num_checkpoints_to_keep=1"],
        ["max_duration=1ep", "count_padding_tokens=true", "train_loader.sequence_packing=false", "algorithms.ema={}"],
    ],
)
def test_the_plan_is_what_the_run_then_does(project, settings):
    found = plan(*QUICK, *settings, "--tokens-per-second", 10)
    assert not (project.folder / "run").exists()
    run = flexbert.train("config.yaml", *QUICK, *settings)
    records = {record["step"]: record for record in project.metrics()}
    assert (found["steps"], found["tokens"], found["samples"]) == (run.step, run.tokens, run.metrics["samples"])
    assert found["parameters"] == sum(parameter.numel() for parameter in run.model.parameters())
    trained = sum(project.column("batch_tokens"))
    assert sum(source["tokens"] for source in found["sources"].values()) == trained
    assert found["hours"] == pytest.approx(trained / 10 / 3600)
    assert len(found["schedule"]) > 8
    for row in found["schedule"]:
        assert (row["tokens"], row["lr"]) == (records[row["step"]]["tokens"], pytest.approx(records[row["step"]]["lr"]))
    if CHANGE in settings:
        assert {row["mask_rate"] for row in found["schedule"]} == {0.3, 0.15}
        assert found["sources"]["tiny"]["epochs"] == run.metrics["data/tiny/epochs"]
    else:
        assert found["disk"]["saves"] == len(set(project.checkpoints()) - {0})
    size = (project.folder / "run/latest-rank0.pt").stat().st_size
    assert size - 100_000 < found["disk"]["checkpoint"] < size  # a file also holds names and the tokenizer

    assert "The run has finished." in command("plan", "config.yaml", *QUICK, *settings)
    later = plan(*QUICK, *settings, "max_duration=30ba")
    assert later["first_step"] == run.step + 1
    assert later["tokens_per_second"] == np.median(project.column("tokens_per_second"))
    assert later["tokens"] == flexbert.train("config.yaml", *QUICK, *settings, "max_duration=30ba").tokens


@pytest.mark.parametrize("seed", range(30))
def test_the_seek_agrees_with_listing_every_step(project, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(line, "WINDOW_BLOCKS", 1)
    write_dataset(project.folder / "long", make_documents(draw.choice([50, 2500]), seed), shard_bytes=1 << 20)
    mixes, packs = draw.random() < 0.5, draw.random() < 0.6
    config = project.config(
        *([each.replace("data/train", "long") for each in MIXTURE] if mixes else ["train_loader.dataset.local=long"]),
        "train_loader.dataset.split=null",
        f"train_loader.dataset.order_version={draw.choice([1, 2]) if mixes else 'null'}",
        f"train_loader.dataset.long_documents={draw.choice(['cut', 'split'])}",
        f"train_loader.sequence_packing={packs}",
        f"train_subset_num_batches={-1 if mixes else draw.choice([-1, 7])}",
        f"count_padding_tokens={draw.random() < 0.3}",
        f"global_train_batch_size={draw.randrange(40, 200)}",
        f"max_duration={draw.choice(['2ep', '37ba', '3001sp', '70001tok'])}",
        f"skip_steps={draw.choice(['[]', '[1-2, 9]', '[20-50]'])}",
    )
    run_plan = resolve_run(open_inputs(config), Start(), draw.choice([1, 3]))
    clock, step, tokens = Clock(run_plan.timeline), 0, np.zeros(1 + mixes)
    while clock.done < 1:
        step += 1
        if not any(first <= step <= last for first, last in config.skip_steps):
            samples = run_plan.plan.samples(step)
            tokens += np.bincount(samples["source"], samples["length"], len(tokens))
            rows = run_plan.plan.phase.batch_size_at(step)
            clock = clock.after(
                step, len(samples), 32 * rows if config.count_padding_tokens else samples["length"].sum(), 0
            )
    clocks = run_plan.clocks
    assert (clocks.end.step, clocks.end.samples, clocks.end.tokens) == (clock.step, clock.samples, clock.tokens)
    assert clocks.trained(step)[:, 0].tolist() == tokens.tolist()


def test_a_trillion_tokens_need_no_walk_and_doctor_gives_the_same_warnings(project, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=10**9))
    settings = [*MIXTURE, "max_duration=1_000_000_000_000tok"]
    found = plan(*settings, "scheduler.name=constant_with_warmup")
    assert 0 <= found["tokens"] - 10**12 < 300 and found["hours"] is None
    repeats, disk = found["warnings"]
    assert f"'tiny' {found['sources']['tiny']['epochs']:,.1f} times" in repeats
    assert "1.0 GB are free" in disk
    printed = command("doctor", "config.yaml", *settings, "scheduler.name=constant_with_warmup")
    assert all(warning in printed for warning in found["warnings"])
    assert plan()["warnings"] == []


def test_memory_follows_the_devices_and_the_settings(project):
    whole, gpus = plan("device=gpu")["memory"], ["device=gpu", "--devices", 4]
    assert whole["total"] == sum(size for name, size in whole.items() if name != "total")
    assert whole["optimizer"] == 2 * whole["gradients"] == 8 * plan()["parameters"]
    assert plan(*gpus)["memory"]["optimizer"] == whole["optimizer"]
    assert plan(*gpus, "fsdp_config={sharding_strategy: FULL_SHARD}")["memory"]["optimizer"] == whole["optimizer"] / 4
    deep = ["device=gpu", "model.model_config.num_hidden_layers=16"]
    kept, recomputed = (plan(*deep, f"model.gradient_checkpointing={each}")["memory"] for each in (False, True))
    assert recomputed["activations"] < kept["activations"] / 2
    assert "has no steps yet" in command("plan", "config.yaml", "--rate-from", "data", code=2)
