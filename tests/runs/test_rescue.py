"""Going on from upstream's checkpoints."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import flexbert
from flexbert.checkpoint.format import open_checkpoint
from flexbert.config.load import load_config
from flexbert.config.optimization import OptimizerConfig
from flexbert.kernels.packing import Packing
from tests.support.project import command

CHECKPOINT = "checkpoints/tiny/ep0-ba20-rank0.pt"


@pytest.fixture
def legacy(project, shared):
    for name in ("data", "tokenizer"):
        shutil.rmtree(project.folder / name)
    shutil.copytree(shared / "reference/legacy_run", project.folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for folder in [project.folder, *(path for path in project.folder.rglob("*") if path.is_dir())]:
        folder.chmod(0o755)
    shutil.copy("train.yaml", "config.yaml")
    return json.loads((project.folder / "steps.json").read_text())


def test_load_path_goes_on_at_step_21_with_the_rest_of_the_epoch(project, legacy):
    settings = [f"load_path={CHECKPOINT}", "device=cpu", "max_duration=70000tok", "save_num_checkpoints_to_keep=1"]
    log = project.train(*settings).log
    assert "Resumed at step 20, 20,297 tokens" in log and "up to about 80 documents" in log
    metrics = project.metrics("checkpoints/tiny")
    assert (metrics[0]["step"], metrics[0]["lr"]) == (21, 0.003) and metrics[0]["loss"] < 5.3
    state = open_checkpoint(project.folder / "checkpoints/tiny").state
    assert state["optimizers"]["StableAdamW"]["param_groups"][0]["step"] == metrics[-1]["step"]
    assert project.checkpoints("checkpoints/tiny")[0] == 20

    documents = [each for record in metrics for each in project.batch(record["step"], *settings)["documents"]]
    rest = [each["index"] for each in documents if each["epoch"] == 0]
    before = {index for step in legacy[:20] for row in step["sample_indices"] for index in row}
    repeated, missed = before & set(rest), set(range(2000)) - before - set(rest)
    print(f"{len(repeated)} repeated, {len(missed)} missed")
    assert len(rest) == len(set(rest)) and len(repeated) < 80 and len(missed) < 80


def test_fed_upstreams_batches_we_give_its_losses(project, legacy):
    from flexbert.optim.optimizer import build_optimizer

    model, batches = flexbert.load_model(CHECKPOINT).train(), load_file("batches.safetensors")
    optimizer = build_optimizer(load_config("train.yaml").optimizer, model)
    stored = open_checkpoint(project.folder / CHECKPOINT).state["optimizers"]["StableAdamW"]
    optimizer.load_state_dict(stored)
    for step in legacy[20:40]:
        number, total = step["step"] - 1, 0
        for row, segments in enumerate(step["microbatch_segments"]):
            bounds, labels = batches["cu_seqlens"][number, row], batches["labels"][number, row].long()
            targets, packing = (labels != -100).nonzero()[:, 0], Packing.of_lengths(bounds[bounds >= 0].diff().long())
            output = model(
                batches["input_ids"][number, row].long(),
                labels=labels[targets],
                packing=packing,
                target_indices=targets,
            )
            total += output.loss * segments / sum(step["microbatch_segments"])
        assert total.item() == pytest.approx(step["loss_resumed_fp32_attention"], abs=1e-4)
        total.backward()
        for group in optimizer.param_groups:
            group["lr"] = step["lr"]
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("name", ["stableadamw", "decoupled_stableadamw"])
def test_the_optimizers_steps_are_upstreams(shared, name):
    from flexbert.optim.optimizer import build_optimizer

    path = shared / "reference/stableadamw.safetensors"
    recorded, settings = load_file(path), json.loads(safe_open(path, "pt").metadata()["hyperparameters"])
    multipliers = settings.pop("lr_multipliers")
    model = torch.nn.ParameterDict({part: recorded[f"init.{part}"] for part in ("weight", "bias")})
    optimizer = build_optimizer(OptimizerConfig(name=name, **settings), model)
    for step, multiplier in enumerate(multipliers, start=1):
        for group in optimizer.param_groups:
            group["lr"] = settings["lr"] * multiplier
        for part, parameter in model.items():
            parameter.grad = recorded[f"grad.{step}.{part}"]
        optimizer.step()
        for part, parameter in model.items():
            torch.testing.assert_close(parameter.data, recorded[f"{name}.{step}.{part}"])


def test_an_upstream_checkpoint_can_be_inspected_and_exported(project, legacy):
    assert "step: 20\ntokens: 20297" in command("inspect", CHECKPOINT)
    assert "within" in command("export", CHECKPOINT, "out")


@pytest.fixture
def stuck(project):
    """An upstream folder, made from a checkpoint of ours: two ranks, 40 documents into epoch 2, without packing."""
    project.train("max_duration=4ba", "run_name=source")
    content = torch.load("source/latest-rank0.pt", weights_only=False)
    del content["state"]["flexbert"]
    content["state"]["metadata"] |= {"world_size": 2, "device_train_microbatch_size": 2}
    content["state"]["timestamp"]["Timestamp"] |= {"epoch": 2, "batch": 35, "sample_in_epoch": 40, "token": 9000}
    (project.folder / "run").mkdir()
    torch.save(content, "run/ep2-ba35-rank0.pt")
    return ["train_loader.sequence_packing=false", "max_duration=50ba", "scheduler.t_decay=0ba", "reset_time=true"]


def test_autoresume_in_upstreams_folder_from_many_ranks_in_a_later_epoch(project, stuck):
    assert "flexbert has not trained here yet" in command("status", "run")
    job = project.train(*stuck, "max_duration=38ba", "save_num_checkpoints_to_keep=1", ranks=3)
    assert job.log.count("Working out which documents upstream had used ...") == 1
    assert "Working out" not in project.train(*stuck, ranks=2).log and project.checkpoints()[0] == 35

    shown = [project.batch(step, *stuck) for step in range(36, 51)]
    assert [each["batch_digest"] for each in shown] == project.column("batch_digest")
    rest = [document["index"] for each in shown for document in each["documents"] if document["epoch"] == 2]
    assert sorted(rest) == sorted(np.random.Generator(np.random.PCG64DXSM(9178)).permutation(120)[40:])


def test_the_rest_goes_with_the_run_to_a_new_folder_and_is_missed_if_lost(project, stuck):
    project.train(*stuck, "max_duration=38ba")
    project.train(*stuck, "reset_time=false", "load_path=run", "run_name=moved", "max_duration=39ba")
    (rest,) = project.folder.glob("moved/*.rest")
    assert project.column("batch_digest", "moved") == [project.batch(39, *stuck)["batch_digest"]]
    rest.unlink()
    project.start(*stuck, "run_name=moved").failed(2, f"needs {rest.name}")


def test_an_order_that_cannot_be_known_needs_reset_data(project, stuck):
    project.start(*stuck, "train_loader.dataset.streaming=true").failed(2, "reset_data: true")
    project.train(*stuck, "train_loader.dataset.streaming=true", "reset_data=true", "max_duration=36ba")
    assert project.column("step") == [36]
