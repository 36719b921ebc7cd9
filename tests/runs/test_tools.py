"""doctor and report."""

import os
import subprocess

from tests.support.corpus import write_dataset
from tests.support.jobs import free_port
from tests.support.project import BIN, command


def test_doctor_on_two_ranks(project):
    project.train("max_duration=4ba")
    launch = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    arguments = [BIN / "python", "-m", "flexbert.cli", "doctor", "config.yaml", "train_loader.num_workers=999"]
    ranks = [
        subprocess.Popen(arguments, env=os.environ | launch | {"RANK": rank, "LOCAL_RANK": rank}, stdout=-1, text=True)
        for rank in "01"
    ]
    output = ranks[0].communicate()[0]
    assert [rank.wait() for rank in ranks] == [0, 0]
    for phrase in ("start at step 5, from run/ep0-ba4", "GB/s", "attention: sdpa", "GB are free", "/dev/shm"):
        assert phrase in output
    assert "warning workers: 2 ranks with 999" in output and "set train_loader.num_workers" in output
    assert project.checkpoints() == [4]


def test_doctor_reports_every_problem_with_its_fix(project):
    from flexbert.experiments.doctor import Doctor

    project.train("max_duration=4ba")
    write_dataset(project.folder / "data/validation", [[2, 500, 3]])
    config = project.config("model.model_config.hidden_size=16", "model.model_config.attention_backend=flash2")
    errors = {topic: finding.text for topic, finding in Doctor(config).examine() if finding.level == "error"}
    assert set(errors) == {"data", "start", "kernels"}
    assert "token id 500" in errors["data"] and "does not fit" in errors["start"] and "auto" in errors["kernels"]


def test_report_marks_restarts(project):
    project.train("max_duration=4ba")
    assert "restart" not in (project.folder / command("report", "run", "--out", "a.svg").strip()).read_text()
    project.train("max_duration=8ba")
    assert "restart" in (project.folder / command("report", "run", "--out", "a.svg").strip()).read_text()
    assert (project.folder / command("report", "run").strip()).read_bytes().startswith(b"\x89PNG")
    assert "no steps yet" in command("report", "data", code=2)
