"""flexbert sweep, on this machine. tests/runs/test_slurm.py has the job array."""

import subprocess
from pathlib import Path

import pytest

import flexbert
from flexbert.experiments.sweep import grid_jobs
from tests.data.test_prepare import bytes_in
from tests.support.corpus import make_documents, write_dataset
from tests.support.project import command

SWEEP = ["sweep", "config.yaml", "max_duration=5ba", "train_loader.num_workers=0", "device_train_microbatch_size=8"]


def finish_the_first_of(grid):
    """In this process, which spares a test the imports of another."""
    flexbert.train(*grid_jobs(Path("config.yaml"), [*SWEEP[2:], grid], Path("sweep"))[0].arguments)


@pytest.fixture
def started(project, monkeypatch):
    """The names of the runs that were started. They train in this process, and nothing is drawn."""
    names = []

    def call(arguments, stdout, **options):
        names.append(next(each for each in arguments if each.startswith("run_name=")).removeprefix("run_name="))
        if "seed=13" in arguments:
            print("Out of luck.", file=stdout)
            return 1
        flexbert.train(*arguments[3:])
        return 0

    monkeypatch.setattr(subprocess, "call", call)
    monkeypatch.setattr("flexbert.experiments.plots.plot_curves", lambda *arguments, **options: None)
    return names


def test_a_grid_trains_as_its_runs_would_alone_and_ends_with_the_report(project):
    finish_the_first_of("seed=1,2")
    printed = command(*SWEEP, "seed=1,2")
    flexbert.train(*SWEEP[1:], "seed=2")
    project.assert_identical("run", "sweep/seed=2")
    assert ["seed", "1", "2"] in [line.split() for line in printed.splitlines()]
    assert f"{project.metrics()[-1]['metrics/eval/loss']:.4f}" in printed
    assert Path("sweep/report.png").read_bytes().startswith(b"\x89PNG")


def test_only_what_is_not_done_or_not_whole_is_trained(project, started):
    error = command(*SWEEP, "seed=1,13,2", code=1)
    assert "1 of 3 runs did not finish" in error and "seed=13/log.txt ends: Out of luck." in error
    weights = {name: tensor.clone() for name, tensor in project.weights("sweep/seed=2").items()}
    with Path("sweep/seed=2/latest-rank0.pt").open("r+b") as file:
        file.seek(100_000)
        file.write(b"rot" * 999)
    command(*SWEEP, "seed=3,2,1", "stall_timeout=99")
    assert started == ["seed=1", "seed=13", "seed=2", "seed=3", "seed=2"]
    assert all(tensor.equal(weights[name]) for name, tensor in project.weights("sweep/seed=2").items())

    Path("sweep/seed=1/metrics.jsonl").write_text("")
    assert "seed=1 has finished, but has lost its last metrics" in command(*SWEEP, "seed=1,2", code=2)


def test_other_settings_or_inputs_are_refused_and_nothing_changes(project, started):
    Path("mine.py").write_text("")
    Path("config.yaml").write_text(Path("config.yaml").read_text() + "imports: [mine.py]")
    command(*SWEEP, "seed=1,2")
    before = bytes_in(Path("sweep"))
    assert "optimizer.lr was 0.003 and is now 0.0001" in command(*SWEEP, "seed=0,1", "optimizer.lr=1e-4", code=2)
    assert "seed: Input should be greater" in command(*SWEEP, "seed=0,-1", code=2)
    assert "Cannot read no.sbatch" in command(*SWEEP, "seed=0,1", "--slurm", "no.sbatch", code=2)
    write_dataset(project.folder / "data/validation", make_documents(11, seed=2))
    assert "the evaluation data has changed" in command(*SWEEP, "seed=0,1", code=2)
    Path("mine.py").write_text("RATE = 2")
    assert "the plug-in mine.py has changed" in command(*SWEEP, "seed=0,1", code=2)
    assert bytes_in(Path("sweep")) == before and not Path("sweep/seed=0").exists() and len(started) == 2


def test_commas_in_brackets_or_quotes_make_no_axis_and_every_folder_has_its_own_name():
    overrides = ["optimizer.betas=[0.9,0.98],[0.9,0.99]", "a.path=x/y,x_y", "note='a,b'", "b={c: 1, d: 2}"]
    jobs = grid_jobs(Path("c.yaml"), overrides, Path("out"))
    assert len({job.folder for job in jobs}) == 4 and {job.folder.parent for job in jobs} == {Path("out")}
    assert jobs[-1].arguments[:5] == ["c.yaml", "optimizer.betas=[0.9,0.99]", "a.path=x_y", *overrides[2:]]


@pytest.mark.parametrize("overrides", [["seed=1"], ["seed=1,1"], ["seed=1,"], ["seed=1,2", "save_folder=x"], ["seed"]])
def test_a_grid_that_cannot_be_meant_is_refused(project, overrides):
    command("sweep", "config.yaml", *overrides, code=2)
    assert not Path("sweep").exists()
