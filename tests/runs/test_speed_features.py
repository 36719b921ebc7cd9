import json
import subprocess
import sys

import pytest
import torch

from flexbert import FlexBertForMaskedLM
from flexbert.data.tokenizer import load_tokenizer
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
    from flexbert.objectives.masked import MaskedLM
    from flexbert.objectives.objective import Learner
    from flexbert.training.dry_run import DryRun
    from tests.data.test_batches import batches_of

    def run_out_of_memory(module, inputs):
        if len(inputs[0]) > memory:
            raise torch.OutOfMemoryError

    model = FlexBertForMaskedLM(project.config().model.architecture)
    model.bert.register_forward_pre_hook(run_out_of_memory)
    objective = MaskedLM()
    objective.tokenizer = load_tokenizer("tokenizer")
    objective.setup(model, project.config())
    collate = batches_of(project, microbatch_size=1).collate
    dry_run = DryRun(Learner(model, objective, torch.float32), collate, 32, torch.device("cpu"))
    assert dry_run.search_memory(most=37) == expected
    assert all(parameter.grad is None for parameter in model.parameters())


def test_training_logs_real_tokens_a_second_and_mfu(project):
    assert (
        "MFU"
        in project.train(*SHORT, "callbacks.speed_monitor.gpu_flops_available=1e9", "count_padding_tokens=true").log
    )
    for record in project.metrics():
        assert record["tokens_per_second"] * record["seconds"] == pytest.approx(record["batch_tokens"], rel=1e-3)
        assert 6 * 12_800 < record["mfu"] * 1e9 / record["tokens_per_second"] < 2 * 6 * 12_800  # the blocks' weights


def test_bench_runs_without_composer_or_the_hub():
    script = "import sys; sys.modules['composer'] = None; from flexbert.cli import main; main()"
    options = ["--shape", "tiny", "--max-seq-len", "200", "--documents", "3", "--vocab-size", "99", "--seconds", "0"]
    command = ["env", "HF_HUB_OFFLINE=1", sys.executable, "-c", script, "bench", *options, "--json"]
    results = json.loads(subprocess.check_output(command))
    assert {"attention", "rope", "add_norm", "glu", "cross_entropy_chunk"} < set(results["kernels"])
    trainer = results["trainer"]
    assert trainer["tokens_per_second"] > 0 and {"matrix products", "attention", "add and norm"} < set(trainer["parts"])
    ours, *others = results["steps"].values()
    assert ours["peak_bytes"] > 0 and all(
        step["first_loss"] == pytest.approx(ours["first_loss"], abs=2e-2) for step in others
    )
