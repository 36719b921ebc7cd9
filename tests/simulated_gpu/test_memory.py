"""A GPU's memory: the choice of a microbatch, `flexbert plan`, and running out in mid-run."""

import json
import math
import re
from functools import partial
from pathlib import Path

import pytest
import torch

from flexbert.checkpoint.format import open_checkpoint
from flexbert.model.encoder import FlexBertModel
from flexbert.training import parallel
from flexbert.training.memory import DryRun
from tests import simulated_gpu
from tests.simulated_gpu import full_size
from tests.support import faults
from tests.support.jobs import Job
from tests.support.project import NO_DROPOUT

pytestmark = pytest.mark.gpu

SMALL = [
    *("device=gpu", "max_duration=6ba", "save_interval=2ba", "train_loader.num_workers=0"),
    *("global_train_batch_size=32", "device_train_microbatch_size=8", "train_loader.batch_size_warmup_tokens=null"),
]
BASE, LARGE = (full_size.RECIPES / f"{size}-pretrain.yaml" for size in ("base", "large"))
AUTO = "device_train_microbatch_size=auto"


@pytest.fixture(scope="module")
def real_size(tmp_path_factory):
    """A folder with data for the recipes."""
    if not simulated_gpu.is_active():
        pytest.skip("needs `make test-simulated-gpu`")
    folder = tmp_path_factory.mktemp("real-size")
    full_size.write_inputs(folder)
    return folder


def start_base(real_size, *overrides, rows=64, **options):
    settings = [*full_size.SETTINGS, *full_size.full_batches(rows, 3), *overrides]
    return Job(real_size, [str(BASE), *settings], **options)


def chosen_size(job):
    return int(re.search(r"device_train_microbatch_size is (\d+)", job.log)[1])


@pytest.mark.parametrize(
    ("gpu", "recipe", "overrides", "ranks"),
    [
        ("H100", BASE, [*full_size.full_batches(126, 4), AUTO], 1),
        ("4090", LARGE, [*full_size.full_batches(25, 4), AUTO], 1),
        ("A100", LARGE, [*full_size.full_batches(256, 3), "max_seq_len=8192", "device_train_microbatch_size=2"], 64),
    ],
    ids=["base", "large", "long documents on 64 ranks"],
)
def test_a_recipe_trains_with_headroom_in_the_memory_that_was_planned(real_size, gpu, recipe, overrides, ranks):
    run = full_size.measure_on(gpu, real_size, recipe, overrides, ranks)
    assert len(run["microbatch_sizes"]) == 1 and run["microbatch_sizes"][0] <= 64
    assert run["allocated"] <= run["reserved"] <= min(0.92 * run["total"], 1.05 * run["allocated"])
    assert run["planned"]["total"] == pytest.approx(run["allocated"], rel=0.1)


def note_the_peak():
    faults.before_step(3, lambda trainer: Path("peak").write_text(str(torch.cuda.max_memory_reserved())))


def test_auto_allows_for_ema_muon_and_a_teacher(real_size, simulate):
    simulate("4090", shapes_only=True, memory_mib=9000)
    teacher = ["save_folder=teacher", "max_duration=1ba", "model.model_config.num_hidden_layers=1"]
    start_base(real_size, *teacher, rows=2).succeeded()
    sizes = {}
    for name, setting in {
        "plain": "optimizer.name=adamw",
        "ema": "algorithms.ema.half_life=10ba",
        "muon": "optimizer.name=muon",
        "teacher": "objective={name: masked_lm, teacher: {path: teacher}}",
    }.items():
        job = start_base(real_size, AUTO, setting, "max_seq_len=256", rows=56, fault=note_the_peak)
        assert "ran out of" not in job.succeeded().log
        assert int((real_size / "peak").read_text()) < 0.91 * (9000 << 20)
        sizes[name] = chosen_size(job)
    assert max(sizes["ema"], sizes["teacher"]) < sizes["plain"] < sizes["muon"]


def note_the_free_memory_and_stop():
    def note(*unused, **options):
        free, total = torch.cuda.mem_get_info()
        raise SystemExit(0 if free > 0.9 * total else f"{free:,} bytes are free")

    parallel.DistributedDataParallel = note


def test_the_search_leaves_its_memory_to_nccl(real_size, simulate):
    simulate("4090", shapes_only=True, count=2)
    start_base(real_size, AUTO, rows=200, ranks=2, fault=note_the_free_memory_and_stop).succeeded()


def test_a_size_that_does_not_fit_is_lowered_before_the_first_step(real_size, simulate):
    simulate("4090", shapes_only=True)
    evaluation = ["eval_interval=3ba", "eval_loader.num_workers=0", "device_eval_microbatch_size=2000"]
    evaluation += ["eval_loader.dataset.max_seq_len=8192", "global_eval_batch_size=400"]
    log = start_base(real_size, *evaluation, rows=96).succeeded().log
    assert re.search(r"microbatch_size 96 does not fit on the NVIDIA GeForce RTX 4090, so this job uses 3\d", log)
    assert "device_eval_microbatch_size 2000 does not fit" in log and "ran out of" not in log


@pytest.mark.parametrize("memory_mib", [300, 2500], ids=["the weights", "one row"])
def test_what_cannot_fit_is_refused_with_a_fix(real_size, simulate, memory_mib):
    simulate("4090", shapes_only=True, memory_mib=memory_mib)
    start_base(real_size, AUTO, rows=2).failed(2, "device_train_microbatch_size", "gradient_checkpointing: true")


def take_memory(gigabytes, trainer):
    trainer.taken_by_the_test = torch.empty(gigabytes << 30, dtype=torch.uint8, device="cuda")


def test_a_run_goes_on_when_something_else_takes_its_memory(real_size, simulate):
    simulate("4090", shapes_only=True)
    job = start_base(real_size, AUTO, rows=70, fault=partial(faults.before_step, 2, partial(take_memory, 10)))
    assert "Step 2 ran out of GPU memory. It starts again" in job.succeeded().log


def run_out_of_memory(step, tokens, on_rank=None, when="forward"):
    """From that step on, a pass over more tokens than this fails."""

    def fail(*unused):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1.00 GiB free. More.")

    def forward(self, input_ids, *args, **options):  # not a global hook, under which Linears are not fused
        output = original(self, input_ids, *args, **options)
        if len(input_ids) > tokens:
            if when == ("forward" if self.training else "evaluation"):
                fail()
            if when == "backward" and self.training:
                output.register_hook(fail)
        return output

    original = FlexBertModel.forward
    faults.before_step(step, lambda _: setattr(FlexBertModel, "forward", forward), on_rank)


def stored_sizes(run="run"):
    return open_checkpoint(Path(run, "latest-rank0.pt")).saved.microbatch["rows"]


@pytest.mark.parametrize(("ranks", "when"), [(1, "forward"), (1, "backward"), (2, "forward"), (2, "backward")])
def test_a_step_that_runs_out_starts_again_and_a_resume_is_exact(project, ranks, when):
    settings = [*SMALL, NO_DROPOUT, "precision=fp32", "global_train_batch_size=48"]
    project.train(*settings, "run_name=plain", ranks=ranks)
    job = project.train(*settings, ranks=ranks, fault=partial(run_out_of_memory, 3, 150, ranks - 1, when))
    assert "Step 3 ran out of GPU memory" in job.logs[-1]
    assert ranks == 1 or "Rank 1 ran out of GPU memory" in job.logs[0]
    assert stored_sizes()[:-1] == [8] * (ranks - 1) and stored_sizes()[-1] <= 4
    assert project.column("batch_digest") == project.column("batch_digest", "plain")
    for key in ("loss", "grad_norm"):
        assert project.column(key) == pytest.approx(project.column(key, "plain"), rel=1e-3)

    (checkpoint,) = Path("run").glob("ep*-ba4-rank0.pt")
    project.train(*settings, "run_name=resumed", f"load_path={checkpoint}", ranks=ranks)
    torch.testing.assert_close(project.weights("resumed"), project.weights(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ranks", "when", "setting"),
    [
        (2, "backward", "global_train_batch_size=14"),  # the one microbatch is the one that reduces the gradients
        (2, "forward", "fsdp_config.sharding_strategy=FULL_SHARD"),
        (1, "evaluation", "eval_interval=3ba"),
    ],
)
def test_where_a_step_cannot_start_again_the_next_job_has_a_smaller_size(project, ranks, when, setting):
    fault = partial(run_out_of_memory, 3, 32 * 6 + 2, ranks - 1, when)
    job = project.start(*SMALL, setting, ranks=ranks, fault=fault)
    job.wait_for(lambda: job.codes[-1] is not None).kill()
    assert job.codes[-1] == 1 and "Traceback" not in job.logs[-1]  # the job script requeues on this code
    assert "with device_train_microbatch_size 8. Tried to allocate 2.00 GiB." in job.logs[-1]
    assert json.loads(Path("run/microbatch-limit.json").read_text())["rows"] == 6

    assert "An earlier job ran out of memory" in project.train(*SMALL, setting, ranks=ranks, fault=fault).log
    assert project.column("step") == [1, 2, 3, 4, 5, 6] and stored_sizes() == [6] * ranks


def test_running_out_at_one_row_names_what_else_to_change(project):
    job = project.start(*SMALL, fault=partial(run_out_of_memory, 2, 0))
    job.failed(1, "device_train_microbatch_size 1", "model.gradient_checkpointing: true")


def fit_at_most(rows):
    DryRun.peak_bytes = lambda self, size, *unused: 1 if size <= rows else math.inf


def test_a_resume_keeps_autos_choice_unless_the_gpus_have_changed(project, simulate):
    simulate("H100")
    project.train(*SMALL, AUTO, "run_name=whole", fault=partial(fit_at_most, 5))
    (checkpoint,) = Path("whole").glob("ep*-ba2-rank0.pt")
    assert chosen_size(project.train(*SMALL, AUTO, f"load_path={checkpoint}")) == 5
    torch.testing.assert_close(project.weights(), project.weights("whole"), rtol=0, atol=0)

    # A GPU that is short of memory for one job does not slow the later ones.
    short = [*SMALL, AUTO, "run_name=short", f"load_path={checkpoint}"]
    assert "5 does not fit" in project.train(*short, "max_duration=3ba", fault=partial(fit_at_most, 2)).log
    assert chosen_size(project.train(*short, fault=partial(fit_at_most, 5))) == 5
    simulate("A100")
    assert chosen_size(project.train(*SMALL, AUTO, "run_name=moved", f"load_path={checkpoint}")) == 33


def note_the_reduced_types():
    all_reduce = torch.distributed.all_reduce

    def note(tensor, *args, **options):
        if tensor.numel() > 1000:
            Path(f"reduced-{tensor.dtype}").touch()
        return all_reduce(tensor, *args, **options)

    torch.distributed.all_reduce = note


def test_gradients_can_be_reduced_in_bf16(project):
    project.train(*SMALL, "run_name=plain", ranks=2)
    project.train(*SMALL, "reduce_dtype=bf16", ranks=2, fault=note_the_reduced_types)
    assert [path.name for path in Path().glob("reduced-*")] == ["reduced-torch.bfloat16"]
    norms = project.column("grad_norm")
    assert norms != project.column("grad_norm", "plain") == pytest.approx(norms, rel=0.02)

    (checkpoint,) = Path("run").glob("ep*-ba2-rank0.pt")
    project.train(*SMALL, "reduce_dtype=bf16", "run_name=resumed", f"load_path={checkpoint}", ranks=2)
    torch.testing.assert_close(project.weights("resumed"), project.weights(), rtol=0, atol=0)
