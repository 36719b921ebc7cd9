"""What a person sees: phases, sizes and durations, the run's log, and `status`."""

import json
import logging
from pathlib import Path

import pytest

import flexbert
from flexbert.system import progress
from flexbert.system.progress import format_bytes, format_count, format_seconds, phase
from tests.support.jobs import wait_until
from tests.support.project import command


def test_only_a_slow_phase_is_logged(caplog, monkeypatch):
    logging.getLogger("flexbert").setLevel(logging.INFO)
    with phase("Quick work"):
        pass
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    with phase("Slow work"):
        wait_until(lambda: "Slow work ..." in caplog.text, "the phase to be named")
    assert "Slow work took" in caplog.text and "Quick" not in caplog.text


@pytest.mark.parametrize(
    ("function", "examples"),
    [
        (format_seconds, {0.04: "40 ms", 2.54: "2.5 s", 59.7: "1 min", 200: "3 min 20 s", 3599.9: "1 h"}),
        (format_seconds, {90_000: "25 h", 187_200: "2 days 4 h", 86_400 * 1000: "1,000 days"}),
        (format_bytes, {0: "0 B", 512: "512 B", 999_999: "1.0 MB", 1_540_000: "1.5 MB", 2.4e11: "240 GB"}),
        (format_count, {5120: "5,120", 12_345_678: "12.3M", 1.719e12: "1.7T"}),
    ],
)
def test_numbers_are_written_as_people_write_them(function, examples):
    assert {value: function(value) for value in examples} == examples


def test_status_shows_scores_and_the_checkpoint_of_a_run_or_a_folder_of_runs(project):
    for steps in (2, 3):
        flexbert.train("config.yaml", f"max_duration={steps}ba", f"run_name=all/{steps}", "train_loader.num_workers=0")
    loss = project.metrics("all/3")[-1]["metrics/eval/loss"]
    shown = command("status", "all/3")
    assert f"Scores at step 3: eval/loss {loss:.4f}" in shown and "Last checkpoint: all/3/ep0-ba3-rank0.pt" in shown
    assert {name: run["step"] for name, run in json.loads(command("status", "all", "--json")).items()} == {
        "2": 2,
        "3": 3,
    }
    assert command("status", "all").count("finished") == 2
    log = Path("all/3/flexbert.log").read_text()
    assert "Opening the data" in log and log.count("Finished at step") == 1
