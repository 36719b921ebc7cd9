"""Whole runs on the fast kernels, on a real or a simulated GPU."""

import contextlib
import os
import re
import shutil
import subprocess
from collections import Counter
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import transformers
import yaml

import flexbert
from flexbert.checkpoint.format import open_checkpoint
from tests import simulated_gpu
from tests.finetune.conftest import write_config, write_task
from tests.support.jobs import free_port, wait_until
from tests.support.models import save_small_modernbert
from tests.support.project import BIN, NO_DROPOUT, ROOT

pytestmark = pytest.mark.gpu

MODEL = "model.model_config."
STEPS = 16 if simulated_gpu.is_active() else 600  # enough for a run to be killed midway
WIDE = [f"{MODEL}hidden_size=128", f"{MODEL}intermediate_size=192"]
ON_A_GPU = ["device=gpu", "precision=amp_bf16", *WIDE, "device_train_microbatch_size=4"]
ON_A_GPU += [f"max_duration={STEPS}ba", f"save_interval={STEPS // 4}ba", f"eval_interval={STEPS}ba"]
PATIENCE = 600
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


class Composer:
    """`composer train.py` on two GPUs, as a user starts it."""

    def __init__(self, *settings):
        self.path = Path(f"launch-{free_port()}.log")
        command = [BIN / "composer", "-n", "2", "--master_port", str(free_port()), ROOT / "train.py", "config.yaml"]
        environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo"}
        with self.path.open("w") as log:
            self.process = psutil.Popen([*command, *settings], stdout=log, stderr=subprocess.STDOUT, env=environment)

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
            psutil.wait_procs(family, timeout=1)

    def succeeded(self):
        assert self.process.wait(PATIENCE) == 0, self.log
        return self


@pytest.fixture
def composer():
    with contextlib.ExitStack() as stack:

        def start(*settings):
            job = Composer(*settings)
            stack.callback(job.kill)
            return job

        yield start


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEXBERT_CACHE", str(tmp_path / "cache"))


def kernels_of(project, run="run"):
    return open_checkpoint(project.folder / run / "latest-rank0.pt").saved.kernels["names"]


def assert_resumes_exactly(project, start, interrupted_by=None):
    """Train once unbroken, and once killed and resumed. `start` takes further settings. Return the kernels that ran."""
    unbroken = start("run_name=unbroken", "save_folder=unbroken").succeeded().log
    while "to the next new run" in unbroken:  # only a finished choice is cached, for the other run to share
        shutil.rmtree("unbroken")
        unbroken = start("run_name=unbroken", "save_folder=unbroken").succeeded().log
    (interrupted_by or start)().wait_for(project.checkpoints).kill()
    assert project.step() < project.step("unbroken"), "it ended before it was killed"
    shutil.rmtree(Path(os.environ["FLEXBERT_CACHE"], "kernels"))  # so that the choice can only be the checkpoint's
    resumed = (interrupted_by or start)().succeeded().log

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
    """A simulated GPU's runs are too short for this. `test_a_gpu_computes_the_losses_of_a_cpu` covers them."""
    losses = project.column("loss")
    assert simulated_gpu.is_active() or sum(losses[-20:]) < 0.9 * sum(losses[:20])


@pytest.mark.parametrize(
    ("gpu", "precision", "attention"),
    [(None, "amp_bf16", "triton|torch|flash"), ("A100", "amp_bf16", "triton"), ("T4", "amp_fp16", "sdpa")],
)
def test_a_gpu_computes_the_losses_of_a_cpu(project, request, gpu, precision, attention):
    if gpu:
        request.getfixturevalue("simulate")(gpu)
    settings = [*ON_A_GPU, NO_DROPOUT, "max_duration=10ba", "eval_loader=null"]
    project.train(*settings, "device=cpu", "precision=fp32", "run_name=cpu")
    project.train(*settings, f"precision={precision}")
    assert project.column("loss") == pytest.approx(project.column("loss", "cpu"), abs=0.02)
    kernels = kernels_of(project)
    assert re.match(attention, kernels.get("attention", "sdpa"))
    if gpu == "T4":  # the name of one of our matmuls would go on with its tile
        assert kernels["rope"] == kernels["glu"] == "triton"


@pytest.mark.parametrize(
    ("settings", "attention"),
    [
        (
            ["device_train_microbatch_size=auto", f"{MODEL}residual_dtype=bf16", f"{MODEL}qk_norm=true"],
            "triton|torch|flash",
        ),
        ([f"{MODEL}attention_backend=triton", "precision=amp_fp16", "model.gradient_checkpointing=true"], "triton"),
        ([f"{MODEL}attention_backend=torch", f"{MODEL}attention_probs_dropout_prob=0.1"], "torch$"),
        ([f"{MODEL}cuda_graphs=true", "algorithms.ema={half_life: 3ba}"], "triton"),
        (["precision=fp32", "optimizer.name=normuon"], "triton"),
        pytest.param(
            [f"{MODEL}attention_backend=triton", f"{MODEL}compile_model=true"],
            "triton",
            marks=pytest.mark.skipif(simulated_gpu.is_active(), reason="Inductor is not simulated"),
        ),
    ],
    ids=["auto", "fp16", "torch attention", "graphs and EMA", "fp32 and Muon", "compiled"],
)
def test_one_gpu_trains_and_resumes_exactly(project, settings, attention):
    kernels = assert_resumes_exactly(project, partial(project.start, *ON_A_GPU, *settings))
    assert re.match(attention, kernels["attention"]) and re.match(attention, kernels["local_attention"])
    assert_learns(project)


@two_gpus
def test_composer_on_two_gpus_is_killed_and_resumes_exactly(project, composer):
    assert_resumes_exactly(project, partial(project.start, *ON_A_GPU, ranks=2), partial(composer, *ON_A_GPU))
    assert open_checkpoint(project.folder / "run/latest-rank0.pt").state["metadata"]["world_size"] == 2
    assert_learns(project)


@two_gpus
@pytest.mark.parametrize(
    "settings",
    [
        ["fsdp_config.sharding_strategy=FULL_SHARD", "algorithms.ema={half_life: 3ba}"],
        ["fsdp_config.sharding_strategy=SHARD_GRAD_OP", "optimizer.name=normuon"],
        [f"{MODEL}cuda_graphs=true"],
    ],
    ids=["FSDP and EMA", "FSDP and Muon", "DDP and graphs"],
)
def test_two_gpus_train_and_resume_exactly(project, settings):
    assert_resumes_exactly(project, partial(project.start, *ON_A_GPU, *settings, ranks=2))
    assert_learns(project)


@pytest.mark.parametrize("graphs", [False, True])
def test_fine_tuning_resumes_exactly(project, graphs):
    save_small_modernbert(Path("published"), spread=0.02, num_hidden_layers=2, hidden_size=128, intermediate_size=192)
    shutil.copytree("tokenizer", "published", dirs_exist_ok=True)
    write_task(project.folder, "classification")
    files = {"train": "train.jsonl", "eval": "eval.jsonl"}
    config = write_config(Path("run"), "published", files, {"lr": 1e-3}, STEPS // 8, 32, 17)
    settings = ["device=gpu", f"save_interval={STEPS // 4}ba", "progress_bar=false", f"{MODEL}cuda_graphs={graphs}"]
    assert_resumes_exactly(project, partial(project.start, *settings, config=config))
    assert_learns(project)


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["precision=amp_fp16", "optimizer.name=normuon", "algorithms.ema={half_life: 3ba}"],
        [f"{MODEL}attention_backend=sdpa", "algorithms.gradient_clipping={clipping_type: norm, clipping_threshold: 1}"],
    ],
    ids=["default", "fp16, Muon and EMA", "SDPA and clipping"],
)
def test_a_step_waits_for_the_gpu_only_to_read_the_step_before(project, simulate, settings):
    counts = {}

    class Count(flexbert.Callback):
        def after_step(self, run):
            counts[run.step] = len(waits)

    with simulated_gpu.record_waits() as waits:
        flexbert.train(
            "config.yaml", *ON_A_GPU, "max_duration=8ba", "save_interval=9ba", *settings, callbacks=[Count()]
        )
    # Two events that the step before recorded: for its metrics, and for its time. Neither empties the GPU's queue.
    assert Counter(kind for kind, _ in waits[counts[2] : counts[6]]) == {"event": 2 * 4}, waits[counts[2] :]


def test_heads_of_128_in_fp32_fit_in_the_shared_memory_of_an_rtx_4090(simulate):
    simulate("4090", kernels="compiler")
    script = """
import torch, flexbert
from flexbert.kernels.select import choose_kernels
options = {"hidden_size": 256, "num_attention_heads": 2, "kernels": "reference", "attention_backend": "triton"}
kernels = choose_kernels(flexbert.FlexBertConfig(**options), torch.device("cuda", 0), torch.float32)
print(kernels.names["attention"], kernels.failures)
"""
    assert (
        subprocess.check_output([BIN / "python", "-c", script], text=True)
        == "triton 32x16w4s2 32x16w4s2 32x16w4s2 []\n"
    )


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_transformers_model_trains_without_cudnn_attention(project, simulate, checkpointing):
    x = torch.ones(1, 2, 8, 64, device="cuda", dtype=torch.bfloat16)
    torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert simulated_gpu.calls.pop("_scaled_dot_product_cudnn_attention")  # torch's own choice on an H100

    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.BertConfig(vocab_size=96, **sizes).save_pretrained("bert")
    config = yaml.safe_load(Path("config.yaml").read_text())
    config["model"] = {"name": "hf_bert", "pretrained_model_name": "bert", "tokenizer_name": "tokenizer"}
    Path("bert.yaml").write_text(yaml.safe_dump(config))
    simulated_gpu.calls.clear()
    settings = ["device=gpu", "precision=amp_bf16", "max_duration=4ba", f"model.gradient_checkpointing={checkpointing}"]
    flexbert.train("bert.yaml", *settings)
    backends = [name for name in simulated_gpu.calls if name.startswith("_scaled_dot_product")]
    assert backends and not any("cudnn" in name for name in backends)


def test_cuda_graphs_refuse_gradient_checkpointing(project):
    job = project.start(*ON_A_GPU, f"{MODEL}cuda_graphs=true", "model.gradient_checkpointing=true")
    job.failed(2, "cuda_graphs cannot be combined")


@pytest.mark.parametrize("fault", ["no compiler", "a wrong CC", "a compiler that fails"])
def test_without_a_c_compiler_one_message_says_so(project, simulate, tmp_path, fault):
    changes = {
        "no compiler": {"PATH": "/none"},
        "a wrong CC": {"CC": "/none"},
        "a compiler that fails": {"CC": "false"},
    }
    env = changes[fault] | {"TRITON_CACHE_DIR": tmp_path / "triton"}
    log = project.train(*ON_A_GPU, "max_duration=4ba", env=env).log
    (warning,) = [line for line in log.splitlines() if "warning" in line and "tokenizer" not in line]
    assert "C compiler" in warning and "gcc" in warning
    assert kernels_of(project) == {"attention": "torch", "local_attention": "torch"}
    project.start(*ON_A_GPU, f"{MODEL}kernels=triton", "run_name=forced", env=env).failed(2, "C compiler")
    if fault == "no compiler":  # what was chosen without it does not outlast the fault
        project.train(*ON_A_GPU, "max_duration=4ba", "run_name=mended")
        assert kernels_of(project, "mended")["attention"].startswith("triton")
