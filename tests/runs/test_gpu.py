"""Whole runs on the fast kernels: on a card, each in fresh processes, and one in Triton's interpreter."""

import contextlib
import os
import re
import subprocess
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from flexbert.checkpoint.format import open_checkpoint
from tests.finetune.conftest import write_config, write_task
from tests.support.interpreter import patch_once_a_launch
from tests.support.jobs import free_port, wait_until
from tests.support.models import save_small_modernbert
from tests.support.project import BIN, ROOT

MODEL = "model.model_config."
ON_A_CARD = ["device=gpu", "precision=amp_bf16", "max_duration=600ba", "save_interval=50ba", "eval_interval=200ba"]
WIDE = [f"{MODEL}hidden_size=128", f"{MODEL}intermediate_size=192", "global_train_batch_size=32"]
PATIENCE = 600
two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA cards")


class Launch:
    """`composer train.py`, as a user starts it. A fork of this process could not use CUDA."""

    def __init__(self, *settings, config="config.yaml", ranks=1):
        self.path, port = Path(f"launch-{free_port()}.log"), str(free_port())
        command = [BIN / "composer", "-n", str(ranks), "--master_port", port, ROOT / "train.py", config, *settings]
        with self.path.open("w") as log:
            environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo"}
            self.process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)

    @property
    def log(self):
        return self.path.read_text()

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, lambda: self.log, PATIENCE)
        assert condition(), self.log
        return self

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [*self.process.children(recursive=True), self.process]
            for each in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            psutil.wait_procs(family, timeout=10)

    def succeeded(self):
        assert self.process.wait(PATIENCE) == 0, self.log
        return self


@pytest.fixture
def launch(project):
    started = []
    yield lambda *settings, **options: started.append(Launch(*settings, **options)) or started[-1]
    for each in started:
        each.kill()


def kernels_of(project, run="run"):
    return open_checkpoint(project.folder / run / "latest-rank0.pt").saved.kernels["names"]


def assert_resumes_exactly(project, start):
    """`start` takes further settings. Returns the kernels that ran."""
    unbroken = start("run_name=unbroken", "save_folder=unbroken").succeeded().log
    start().wait_for(project.checkpoints).kill()
    assert project.step() < project.step("unbroken"), "it ended before it was killed"
    for file in Path(os.environ["FLEXBERT_CACHE"]).glob("kernels/*"):
        file.unlink()  # so that the choice can come from the checkpoint alone
    resumed = start().succeeded().log

    assert "Autotuning the kernels" in unbroken and "Autotuning the kernels" not in resumed
    assert int(re.search(r"Resumed at step (\d+)", resumed)[1]) > 0
    assert "failed its check" not in unbroken + resumed and "may differ" not in resumed
    project.assert_identical("run", "unbroken")
    kernels = kernels_of(project)
    assert kernels == kernels_of(project, "unbroken")
    assert all(f"{operation}: {name}" in resumed for operation, name in kernels.items())
    assert {"rope", "attention", "local_attention", "add_norm", "glu", "cross_entropy_chunk"} == set(kernels)
    assert all(name.startswith("triton") for operation, name in kernels.items() if "attention" not in operation)
    return kernels


def assert_learns(project):
    losses = project.column("loss")
    assert sum(losses[-20:]) < 0.9 * sum(losses[:20])


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEXBERT_CACHE", str(tmp_path / "cache"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "attention"),
    [
        (["device_train_microbatch_size=auto"], "triton|torch|flash"),
        ([f"{MODEL}attention_backend=triton", f"{MODEL}residual_dtype=bf16"], "triton"),
        ([f"{MODEL}attention_backend=triton", "precision=amp_fp16", "model.gradient_checkpointing=true"], "triton"),
        ([f"{MODEL}attention_backend=torch", f"{MODEL}attention_probs_dropout_prob=0.1"], "torch$"),
        ([f"{MODEL}attention_backend=triton", f"{MODEL}compile_model=true"], "triton"),
        ([f"{MODEL}cuda_graphs=true"], "triton"),
        (["precision=fp32"], "triton"),
    ],
)
def test_a_card_trains_and_resumes_exactly(project, launch, settings, attention):
    kernels = assert_resumes_exactly(project, partial(launch, *ON_A_CARD, *WIDE, *settings))
    assert re.match(attention, kernels["attention"]) and re.match(attention, kernels["local_attention"])
    assert_learns(project)


@pytest.mark.gpu
@two_cards
@pytest.mark.parametrize("settings", [[], ["fsdp_config.sharding_strategy=FULL_SHARD"], [f"{MODEL}cuda_graphs=true"]])
def test_two_cards_train_over_nccl_and_resume_exactly(project, launch, settings):
    assert_resumes_exactly(project, partial(launch, *ON_A_CARD, *WIDE, *settings, ranks=2))
    assert open_checkpoint(project.folder / "run/latest-rank0.pt").state["metadata"]["world_size"] == 2
    assert_learns(project)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_a_card_fine_tunes_and_resumes_exactly(project, launch, graphs):
    save_small_modernbert(project.folder / "published", spread=0.02, hidden_size=128, intermediate_size=192)
    for file in Path("tokenizer").iterdir():
        (project.folder / "published" / file.name).write_bytes(file.read_bytes())
    write_task(project.folder, "classification")
    config = write_config(
        Path("run"), "published", {"train": "train.jsonl", "eval": "eval.jsonl"}, {"lr": 1e-3}, 60, 32, 17
    )
    settings = ["device=gpu", "save_interval=50ba", "progress_bar=false", f"{MODEL}cuda_graphs={graphs}"]
    assert_resumes_exactly(project, partial(launch, *settings, config=config))
    assert_learns(project)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off where there is a card")
def test_two_interpreted_ranks_share_one_race_and_resume_exactly(project):
    pytest.importorskip("triton")
    settings = [f"{MODEL}kernels=triton", f"{MODEL}num_attention_heads=1", "max_duration=4ba", "save_interval=1ba"]
    settings += ["global_train_batch_size=2", "train_loader.batch_size_warmup_min_size=1", "eval_loader=null"]
    jobs = []

    def start(*more):
        jobs.append(project.start(*settings, *more, ranks=2, fault=patch_once_a_launch))
        return jobs[-1]

    assert assert_resumes_exactly(project, start)["attention"].startswith("triton")
    for job in (jobs[0], jobs[-1]):
        first, second = (re.findall(r"Kernels on .*", log) for log in job.logs)
        assert first == second and len(first) == 1


def test_cuda_graphs_refuse_what_they_cannot_hold(project):
    project.start(f"{MODEL}cuda_graphs=true", "model.gradient_checkpointing=true").failed(
        2, "cuda_graphs cannot be combined"
    )
