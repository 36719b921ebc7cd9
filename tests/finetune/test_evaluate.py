"""`flexbert evaluate`, on files with the columns and types of the real datasets."""

import json
import shutil
import statistics
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from flexbert.config.load import load_config
from flexbert.data.hashing import digest_of
from flexbert.data.tokenizer import load_tokenizer
from flexbert.errors import UserError
from flexbert.experiments import jobs
from flexbert.experiments.benchmarks import BENCHMARKS, TaskRun, plans_for
from flexbert.tasks.build import open_labelled_data
from tests.support.project import command, contents_of


def texts(*names):
    return lambda number: {name: f"w{5 + number} w{9 + place}" for place, name in enumerate(names)}


def labelled(row, classes=2):
    return lambda number: row(number) | {"label": number % classes, "idx": number}


SCHEMAS = {
    **dict.fromkeys(("cola", "sst2"), labelled(texts("sentence"))),
    **dict.fromkeys(("mrpc", "rte"), labelled(texts("sentence1", "sentence2"))),
    **dict.fromkeys(("mnli", "cb"), labelled(texts("premise", "hypothesis"), 3)),
    "qnli": labelled(texts("question", "sentence")),
    "qqp": labelled(texts("question1", "question2")),
    "stsb": lambda number: texts("sentence1", "sentence2")(number) | {"label": number / 2, "idx": number},
    "boolq": labelled(texts("question", "passage")),
    "copa": labelled(texts("premise", "choice1", "choice2", "question")),
    "multirc": lambda number: (
        labelled(texts("paragraph", "question", "answer"))(number)
        | {"idx": {"paragraph": 0, "question": number, "answer": 0}, "answer": "w5" * (number % 3)}
    ),
    "wic": labelled(texts("word", "sentence1", "sentence2")),
    "swag": labelled(texts("startphrase", "sent1", "sent2", "ending0", "ending1", "ending2", "ending3"), 4),
    "eurlex": lambda number: texts("text")(number) | {"labels": [number, 99]},
    "ultrafeedback": labelled(texts("prompt", "response_a", "response_b")),
    "mlmmlu_amateur_semipro": lambda number: {
        "question": f"w{5 + number}",
        "options": ["w6"] * (3 + number % 8),
        "answer": "B",
        "answer_index": 1,
    },
    "mlmmlu_rookie_reserve": lambda number: {
        "question": f"w{5 + number}",
        "choices": ["w6", "w7", "w8", "w9"],
        "answer": number % 4,
    },
}


def write_splits(folder, task):
    for split in ("train", *BENCHMARKS[task].eval_splits):
        path = folder / task / f"{split.replace(':', '/')}-00000-of-00001.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        numbers = range(10) if split == "train" else range(24, 34)
        pyarrow.parquet.write_table(pa.Table.from_pylist([SCHEMAS[task](number) for number in numbers]), path)


@pytest.fixture
def in_the_fork_server(project, monkeypatch):
    """Each run is still a process of its own, but starts in a moment."""
    started = []

    def run(arguments, stdout, **options):
        started.append(arguments[3])
        job = project.start(*arguments[4:], config=arguments[3]).wait()
        stdout.write(job.log)
        return job.codes[0]

    monkeypatch.setattr(jobs, "free_gpus", list)
    monkeypatch.setattr(subprocess, "call", run)
    return started


def config_of(task, data, width=768):
    return load_config(plans_for([task], [1], data)[task].config(TaskRun(Path("out"), "published", width, 1)))


@pytest.mark.parametrize("task", BENCHMARKS)
def test_each_row_reads_its_dataset_and_has_its_metric(project, task):
    write_splits(project.folder / "sets", task)
    settings = config_of(task, Path("sets")).task
    learner, train, sets = open_labelled_data(settings, load_tokenizer("tokenizer"))
    assert learner.deciding_metric(train) == BENCHMARKS[task].metric
    assert [len(each) for each in sets.values()] == [10] * len(BENCHMARKS[task].eval_splits)


def test_the_hubs_loading_code_and_the_large_models_settings(project):
    """`datasets` takes a folder with a repository's name and layout for the repository."""
    write_splits(project.folder / "nyu-mll/glue", "sst2")
    files = [{"split": split, "path": f"sst2/{split}-*"} for split in ("train", "validation")]
    Path("nyu-mll/glue/README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'sst2', 'data_files': files}])}\n---"
    )
    config = config_of("sst2", None, width=1024)
    assert config.task.train == ["dataset:nyu-mll/glue:sst2:train"] and config.optimizer.lr == 1e-5
    assert len(open_labelled_data(config.task, load_tokenizer("tokenizer")).train) == 10


def test_a_runs_folder_several_seeds_the_warm_start_and_no_run_twice(project, in_the_fork_server):
    project.train("max_duration=8ba")
    shutil.copy("run/ep0-ba4-rank0.pt", "run/ep0-ba0-rank0.pt")  # as a run keeps it to roll back to
    write_splits(project.folder / "sets", "mnli")
    arguments = ["evaluate", "run", "--out", "scores", "--tasks", "rte", "--seeds", 2, "--data", "sets"]
    assert "4 runs failed" in command(*arguments, code=1) and len(in_the_fork_server) == 2 + 4

    write_splits(project.folder / "sets", "rte")
    table = command(*arguments)
    assert command(*arguments) == table and len(in_the_fork_server) == 2 + 4 + 4
    assert (
        "from scores/ep0-ba4-rank0/mnli/seed1/best-rank0.pt. New: classifier"
        in Path("scores/ep0-ba4-rank0/rte/seed2/log.txt").read_text()
    )
    rows = json.loads(Path("scores/results.json").read_text())
    scores = [
        json.loads(Path(f"scores/ep0-ba8-rank0/rte/seed{seed}/metrics.json").read_text())["accuracy"] for seed in (1, 2)
    ]
    assert [row["checkpoint"] for row in rows] == ["ep0-ba4-rank0", "ep0-ba8-rank0"]
    assert (rows[1]["mean"], rows[1]["std"]) == (statistics.mean(scores), statistics.stdev(scores))
    assert f"{100 * rows[1]['mean']:.1f}" in table and not list(Path("scores").glob("*/rte/*/*.pt"))


def test_a_real_subprocess_on_each_free_gpu(project, monkeypatch):
    """The GPUs are made up, so torch finds none of them and trains on the CPU."""
    smi = project.folder / "nvidia-smi"
    smi.write_text("#!/bin/sh\nprintf '0, GPU-a, 70000\\n1, GPU-b, 4\\n2, GPU-c, 4\\n'")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(project.folder), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert jobs.free_gpus() == ["GPU-b", "GPU-c"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(UserError, match="Every GPU is in use"):
        jobs.free_gpus()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    write_splits(project.folder / "sets", "sst2")
    assert "sst2" in command(
        "evaluate", "published", "--out", "scores", "--tasks", "sst2", "--seeds", 1, "--data", "sets"
    )


def test_two_runs_at_one_step_stay_apart_and_what_is_done_is_checked(project, in_the_fork_server):
    for name in ("one", "two"):
        project.train("max_duration=4ba", f"run_name={name}", f"seed={len(in_the_fork_server)}")
        write_splits(project.folder / "sets", "sst2")
        command(
            "evaluate", name, *(arguments := ["--out", "scores", "--tasks", "sst2", "--seeds", 1, "--data", "sets"])
        )
    rows = json.loads(Path("scores/results.json").read_text())
    assert [row["checkpoint"] for row in rows] == ["ep0-ba4-rank0", "two-ep0-ba4-rank0"]

    Path("scores/two-ep0-ba4-rank0/sst2/seed1/metrics.json").write_text("{}")
    command("evaluate", "two", *arguments)
    assert json.loads(Path("scores/results.json").read_text()) == rows and len(in_the_fork_server) == 3

    before = contents_of("scores")
    assert "optimizer.lr was" in command("evaluate", "two", *arguments, "optimizer.lr=1", code=2)
    shutil.copy("one/ep0-ba4-rank0.pt", "two")
    assert "the model that it started from has changed" in command("evaluate", "two", *arguments, code=2)
    pyarrow.parquet.write_table(pa.Table.from_pylist([SCHEMAS["sst2"](0)]), "sets/sst2/validation-more.parquet")
    assert "the set validation has changed" in command("evaluate", "one", *arguments, code=2)
    assert contents_of("scores") == before


def test_the_done_file_of_the_first_release_still_counts(project, in_the_fork_server):
    write_splits(project.folder / "sets", "sst2")
    arguments = ["evaluate", "published", "--out", "scores", "--tasks", "sst2", "--seeds", 1, "--data", "sets"]
    table, folder = command(*arguments), Path("scores/published/sst2/seed1")
    (folder / "done").write_text(digest_of(((folder / "config.yaml").read_text(), [])))
    assert command(*arguments) == table and len(in_the_fork_server) == 1
    assert "other settings" in command(*arguments, "optimizer.lr=1", code=2)
