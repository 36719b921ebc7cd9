"""Starting on a GPU: the settings that flexbert makes, the precision, and GPUs that torch cannot use."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import flexbert
from flexbert import cli
from flexbert.checkpoint.format import open_checkpoint
from flexbert.training.step import SourceLosses
from tests.finetune.conftest import write_task
from tests.finetune.test_baselines import save_encoder
from tests.simulated_gpu import GPU
from tests.support.corpus import make_documents, write_dataset
from tests.support.project import ROOT, command

pytestmark = pytest.mark.gpu

QUICK = ["device=null", "max_duration=1ba", "train_loader.num_workers=0", "eval_interval=0"]
FINETUNE = ["--train", "train.jsonl", "--eval", "eval.jsonl", "--out", "tuned", "--max-seq-len", "32"]
ENTRY_POINTS = {
    "flexbert.train": lambda: flexbert.train("config.yaml", *QUICK),
    "train": ["train", "config.yaml", *QUICK],
    "doctor": ["doctor", "config.yaml", *QUICK],
    "bench": ["bench", "--shape", "tiny", "--documents", "2", "--max-seq-len", "16", "--vocab-size", "99"],
    "predict": ["predict", "tuned", "eval.jsonl"],
}
V100 = GPU("Tesla V100-SXM2-16GB", 70, 15_800, 96)


def run_instead(entry_point):
    """As a job's `fault`: run a command, or a key of ENTRY_POINTS, in place of training."""
    work = ENTRY_POINTS[entry_point] if isinstance(entry_point, str) else entry_point
    if callable(work):
        with flexbert.errors.exit_on_error():
            work()
    else:
        sys.argv = ["flexbert", *work]
        cli.main()
    sys.exit(0)


def note_the_settings_when_work_starts(entry_point):
    def note(*unused, **options):
        _large = torch.empty(1 << 26, device="cuda")
        segment = max(torch.cuda.memory_snapshot(), key=lambda segment: segment["total_size"])
        found = [segment["is_expandable"], os.environ["USE_HUB_KERNELS"], torch.backends.cuda.matmul.allow_tf32]
        Path("settings.json").write_text(json.dumps(found))
        os._exit(0)

    torch.nn.functional.linear = note  # in the first check of a kernel
    run_instead(entry_point)


def finetune(project, *overrides):
    write_task(project.folder, "classification")
    project.train(*QUICK)
    return project.train(fault=partial(run_instead, ["finetune", "run", *FINETUNE, "--epochs", "1", *overrides]))


@pytest.fixture(autouse=True)
def without_settings(monkeypatch):
    for name in ("USE_HUB_KERNELS", "NCCL_ALGO", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_every_entry_point_has_the_settings(project, entry_point):
    if entry_point == "predict":
        finetune(project)
    project.train(fault=partial(note_the_settings_when_work_starts, entry_point))
    assert json.loads(Path("settings.json").read_text()) == [True, "NO", True]


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_users_own_settings_stay(project, variable):
    theirs = {variable: "max_split_size_mb:512", "USE_HUB_KERNELS": "YES"}
    project.train(fault=partial(note_the_settings_when_work_starts, "train"), env=theirs)
    assert json.loads(Path("settings.json").read_text()) == [False, "YES", True]


def note_nccls_algorithms():
    def note(*unused, **options):
        Path("algorithms").write_text(os.environ.get("NCCL_ALGO", "all"))
        os._exit(0)

    dist.init_process_group = note


@pytest.mark.parametrize(
    ("deterministic", "env", "expected"),
    [(True, {}, "^NVLS,NVLSTree"), (False, {}, "all"), (True, {"NCCL_ALGO": "Ring"}, "Ring")],
)
def test_nvls_is_off_when_the_ranks_connect_if_determinism_is_wanted(project, deterministic, env, expected):
    setting = f"model.model_config.deterministic={deterministic}"
    project.train(*QUICK, setting, ranks=2, absent=[1], env=env, fault=note_nccls_algorithms)
    assert Path("algorithms").read_text() == expected


def test_a_transformers_model_trains_without_the_hub(project):
    save_encoder("eurobert")
    write_task(project.folder, "classification")
    arguments = ["finetune", "baseline", *FINETUNE, "--epochs", "0.2"]
    project.train(fault=partial(run_instead, arguments), env={"HF_HUB_OFFLINE": "1"})


@pytest.mark.parametrize(
    ("gpu", "driver", "problem", "build"),
    [
        ("H100", 12080, "its driver supports CUDA 12.8", "torch 2.14 for CUDA 12.6"),
        ("B200", 12080, "its driver supports CUDA 12.8", "torch 2.7 for CUDA 12.8"),
        (V100, 13000, "no kernels for the Tesla V100", "torch 2.14 for CUDA 12.6"),
    ],
)
@pytest.mark.parametrize("entry_point", ["train", "bench"])
def test_a_gpu_that_torch_cannot_use_is_refused_with_a_build_that_can(
    project, simulate, gpu, driver, problem, build, entry_point
):
    simulate(gpu, driver=driver)
    project.start(fault=partial(run_instead, entry_point)).failed(2, problem, build, "make setup TORCH_BUILD=cu")


def test_an_old_driver_never_trains_on_the_cpu_unless_asked(project, simulate):
    simulate(driver=12080)  # the fork server has counted its GPUs already, so this needs a new process
    refused = subprocess.run([sys.executable, ROOT / "train.py", "config.yaml", *QUICK], capture_output=True, text=True)
    assert refused.returncode == 2 and "torch 2.14 for CUDA 12.6" in refused.stderr
    project.train(*QUICK, "device=cpu")


def test_a_rank_without_a_gpu_is_named(project, simulate):
    simulate(count=1)
    project.start(*QUICK, ranks=2, absent=[0]).failed(2, "Local rank 1 has no GPU: 1 are visible")


def note_the_autocast_type(entry_point):
    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].is_cuda:
            dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else torch.float32
            Path("dtype").write_text(str(dtype))

    torch.nn.modules.module.register_module_forward_pre_hook(note)
    run_instead(entry_point)


@pytest.mark.parametrize(
    ("gpu", "overrides", "precision", "dtype"),
    [
        ("T4", [], "amp_fp16", torch.float16),
        ("A100", [], "amp_bf16", torch.bfloat16),
        ("A100", ["precision=fp32"], "fp32", torch.float32),
    ],
)
def test_the_precision_in_force_is_recorded_and_predicts(project, simulate, gpu, overrides, precision, dtype):
    simulate(gpu)
    job = finetune(project, *overrides)
    assert ("Training in amp_fp16" in job.log) == (gpu == "T4")
    for run in ["tuned"] if overrides else ["tuned", "run"]:
        state = open_checkpoint(Path(run, "latest-rank0.pt")).state
        assert state["metadata"]["precision"] == state["flexbert"]["config"]["precision"] == precision
        assert bool(state["scaler"]["ClosureGradScaler"]) == (gpu == "T4")
    assert "already finished" in project.train(*QUICK).log  # the configured precision has not changed
    command("export", "tuned", "exported")
    for model in ("tuned", "exported"):
        project.train(fault=partial(note_the_autocast_type, ["predict", model, "eval.jsonl"]))
        assert Path("dtype").read_text() == str(dtype)
        Path("dtype").unlink()


def test_each_sources_loss_is_the_same_to_the_last_bit_in_every_run(project):
    for seed, name in enumerate(("web", "code")):
        write_dataset(project.folder / "data" / name, make_documents(300, seed))
    streams = [f"train_loader.dataset.streams.{name}={{split: {name}}}" for name in ("web", "code")]
    settings = [*QUICK, *streams, "max_duration=6ba", "global_train_batch_size=64", "device_train_microbatch_size=32"]
    project.train(*settings, "run_name=whole", "save_interval=3ba")
    project.train(*settings, "load_path=whole/ep0-ba3-rank0.pt")
    for name in ("web", "code"):
        assert project.column(f"data/{name}/loss") == project.column(f"data/{name}/loss", "whole")[3:]


def test_the_sums_by_source_do_not_depend_on_the_order_of_the_atomics():
    generator = torch.Generator().manual_seed(0)
    losses = (10 * torch.rand(20_000, generator=generator) ** 8).cuda()
    batch = SimpleNamespace(sources=torch.randint(2, (20_000,), generator=generator))
    sums = SourceLosses(SimpleNamespace(names=["web", "code"]), True, losses.device)
    found = [(sums.add(batch, {"target_losses": losses}), sums.take().tolist())[1] for _ in range(5)]
    assert all(each == found[0] for each in found)
    assert found[0][0] == pytest.approx(losses.cpu().double()[batch.sources == 0].sum().item(), rel=1e-8)
