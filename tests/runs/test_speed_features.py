import json
import subprocess
import sys
from functools import partial

import pytest
import torch

from flexbert import FlexBertForMaskedLM
from flexbert.kernels.stable_adamw import StableAdamW, fused_step_works
from tests.support import faults
from tests.support.project import NO_DROPOUT

SHORT = ["max_duration=4ba", NO_DROPOUT]


@pytest.mark.parametrize(
    "override",
    ["device_train_microbatch_size=auto", "model.gradient_checkpointing=true", "compile_config.backend=aot_eager"],
)
def test_an_option_for_speed_changes_neither_batches_nor_losses(project, override):
    project.train(*SHORT, "run_name=plain")
    project.train(*SHORT, override)
    assert project.column("batch_digest") == project.column("batch_digest", "plain")
    assert project.column("loss") == pytest.approx(project.column("loss", "plain"), abs=1e-5)


@pytest.mark.parametrize(("memory", "expected"), [(20, 0), (33, 1), (32 * 21, 20), (10**6, 37)])
def test_auto_finds_the_largest_microbatch_that_fits(project, memory, expected):
    from flexbert.training.callbacks.rehearsal import DryRun
    from flexbert.training.task import MaskedLMTask
    from tests.data.test_batches import batches_of

    def run_out_of_memory(module, inputs):
        if len(inputs[0]) > memory:
            raise torch.OutOfMemoryError

    model = FlexBertForMaskedLM(project.config().model.architecture)
    model.bert.register_forward_pre_hook(run_out_of_memory)
    rehearsal = DryRun(batches_of(project, microbatch_size=1).collate, 32, torch.device("cpu"), "fp32")
    assert rehearsal.search_memory(MaskedLMTask(model, False), most=37) == expected
    assert all(parameter.grad is None for parameter in model.parameters())


def test_gradients_are_reduced_once_a_step(project):
    settings = [*SHORT, "device_train_microbatch_size=1", "train_loader.batch_size_warmup_tokens=null"]
    job = project.train(*settings, ranks=2, fault=partial(faults.before_step, 1, faults.report_reductions))
    assert [log.count("reducing gradients") for log in job.logs] == [4, 4]


def test_training_logs_real_tokens_a_second_and_mfu(project):
    assert (
        "MFU"
        in project.train(*SHORT, "callbacks.speed_monitor.gpu_flops_available=1e9", "count_padding_tokens=true").log
    )
    for record in project.metrics():
        assert record["tokens_per_second"] * record["seconds"] == pytest.approx(record["batch_tokens"], rel=1e-3)
        assert 6 * 12_800 < record["mfu"] * 1e9 / record["tokens_per_second"] < 2 * 6 * 12_800  # the blocks' weights


@pytest.mark.parametrize("saved_fused", [False, True])
def test_optimizer_state_moves_between_the_fused_and_the_plain_step(saved_fused):
    """Without a GPU, Triton's interpreter runs the fused one."""
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    gradients, results = torch.randn(4, 300, device=device) * torch.tensor([[1], [9], [1], [30]], device=device), []
    for first, second in ((False, False), (saved_fused, not saved_fused)):
        parameter, state = torch.nn.Parameter(torch.ones(300, device=device)), None
        for fused, some in ((first, gradients[:2]), (second, gradients[2:])):
            optimizer = StableAdamW([parameter], lr=0.1, fused=fused)
            if state:
                optimizer.load_state_dict(state)
            for parameter.grad in some.clone():
                optimizer.step()
            state = optimizer.state_dict()
            assert state["param_groups"][0]["triton"] == fused
        results.append(parameter)
    torch.testing.assert_close(*results)


def test_the_fused_optimizer_step_is_checked_before_use(monkeypatch, caplog):
    pytest.importorskip("triton")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    assert fused_step_works(device)
    monkeypatch.setattr(sys.modules["optimi.stableadamw"], "_triton_stableadamw", lambda *given, **named: None)
    assert not fused_step_works(device) and "failed its check" in caplog.text


def test_bench_runs_without_composer_or_the_hub():
    script = "import sys; sys.modules['composer'] = None; from flexbert.cli import main; main()"
    options = ["--shape", "tiny", "--max-seq-len", "200", "--documents", "3", "--vocab-size", "99", "--seconds", "0"]
    command = ["env", "HF_HUB_OFFLINE=1", sys.executable, "-c", script, "bench", *options, "--json"]
    results = json.loads(subprocess.check_output(command))
    assert {"attention", "rope", "add_norm", "glu", "score"} < set(results["kernels"])
    ours, *others = results["steps"].values()
    assert ours["peak_bytes"] > 0 and all(
        step["first_loss"] == pytest.approx(ours["first_loss"], abs=2e-2) for step in others
    )


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["amp_bf16", "amp_fp16"])
def test_a_gpu_trains_and_resumes(project, precision):
    settings = ["device=gpu", f"precision={precision}", "model.model_config.compile_model=true"]
    settings += ["device_train_microbatch_size=auto", "max_duration=60ba"]
    log = project.train(*settings, "run_name=unbroken").log
    assert "rope: triton" in log and "failed its check" not in log
    project.start(*settings).wait_for(lambda: project.step() >= 6).kill()
    project.train(*settings)
    assert project.column("batch_digest") == project.column("batch_digest", "unbroken")
    assert project.column("loss") == pytest.approx(project.column("loss", "unbroken"), abs=0.05)
    assert project.column("loss")[-1] < project.column("loss")[0]
