import json
import math
import subprocess
import sys

import pytest

from flexbert.training.memory import most_rows_within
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


@pytest.mark.parametrize("most", [1, 2, 37, 64])
@pytest.mark.parametrize("fixed", [0, 30])
def test_the_search_finds_the_most_rows_that_fit_and_tries_at_most_one_more(most, fixed):
    for room in range(300):
        expected, tried = max(0, min(most, (room - fixed) // 4)), []
        assert most_rows_within(room, lambda rows: tried.append(rows) or fixed + 4 * rows, most) == expected  # noqa: B023
        assert max(tried) <= expected + 1
        assert most_rows_within(10**6, lambda rows: rows if rows <= room else math.inf, most) == min(room, most)  # noqa: B023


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
