"""Work is skipped only if its inputs are the same and its outputs are whole, and a refusal changes nothing."""

import csv
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import flexbert
from flexbert.config.load import load_config
from flexbert.errors import UserError
from flexbert.system.locks import Lock
from tests.finetune.conftest import write_task
from tests.support.project import command, contents_of

FINETUNE = ["finetune", "run", "--train", "train.jsonl", "--eval", "eval.jsonl", "--epochs", 0.2, "--out"]
QUICK = ["train_loader.num_workers=0", "eval_interval=0"]


def test_a_finished_run_names_what_has_changed(project):
    settings = ["config.yaml", "max_duration=4ba", *QUICK]
    flexbert.train(*settings)
    before = contents_of("run")
    assert flexbert.train(*settings, "progress_bar=true", "save_interval=1ba").step == 4
    with pytest.raises(UserError, match=r"optimizer\.lr was 0\.003 and is now 0\.0001") as refusal:
        flexbert.train(*settings, "optimizer.lr=1e-4")
    assert contents_of("run") == before
    advice = str(refusal.value).removesuffix(".").split(" add ")[1].split()
    assert flexbert.train(*settings, "optimizer.lr=1e-4", "save_folder=other", *advice).metrics["step"] == 4


def test_finetune_checks_its_inputs_and_its_outputs(project):
    write_task(project.folder, "pair")
    flexbert.train("config.yaml", "max_duration=4ba", *QUICK)
    table, before = command(*FINETUNE, "tuned"), contents_of("tuned")
    Path("tuned/metrics.json").write_text("{")
    assert command(*FINETUNE, "tuned") == table

    for name, what in (("eval.jsonl", "evaluation"), ("train.jsonl", "training")):
        text = Path(name).read_text()
        Path(name).write_text(text.replace('"label": 0', '"label": 1', 1))
        assert f"the {what} data has changed" in command(*FINETUNE, "tuned", code=2)
        Path(name).write_text(text)
    assert "optimizer.lr was 5e-05 and is now 0.1" in command(*FINETUNE, "tuned", "optimizer.lr=0.1", code=2)
    assert "seed was 17 and is now 3" in command(*FINETUNE, "tuned", "--seed", 3, code=2)
    shutil.copytree("run", "as-it-was")
    flexbert.train("config.yaml", "max_duration=5ba", *QUICK)
    assert "the model that it started from has changed" in command(*FINETUNE, "tuned", code=2)
    assert contents_of("tuned") == before

    shutil.rmtree("run")
    Path("as-it-was").rename("run")
    Path("tuned/best-rank0.pt").unlink()
    assert "best checkpoint is lost" in command(*FINETUNE, "tuned", code=2)


def test_patience_starts_to_count_after_the_warmup(project):
    write_task(project.folder, "pair")
    arguments = ["finetune", "published", "--train", "train.jsonl", "--eval", "eval.jsonl", "--out", "tuned"]
    command(
        *arguments,
        "--lr",
        1e-12,
        "--patience",
        2,
        "scheduler.t_warmup=0.1dur",
        "max_duration=50ba",
        "eval_interval=1ba",
    )
    assert project.step("tuned") == 6  # the score never changes, and the warmup ends with step 5


def test_fine_tuning_that_diverges_fails_each_time(project):
    write_task(project.folder, "pair")
    arguments = ["finetune", "published", "--train", "train.jsonl", "--eval", "eval.jsonl", "--out", "tuned"]
    for _ in range(2):
        assert "The run has diverged" in command(*arguments, "--lr", 1.9, "--epochs", 2, code=6)


def test_a_second_finetune_leaves_the_first_ones_config(project, monkeypatch):
    write_task(project.folder, "pair")
    Path("published").rename("run")
    Path("tuned").mkdir()
    Path("tuned/config.yaml").write_text("seed: 1")
    Path("tuned/metrics.jsonl").touch()
    monkeypatch.setattr("flexbert.checkpoint.folder.LOCK_PATIENCE_SECONDS", 0)
    (lock := Lock(Path("tuned/.lock"))).acquire(0)
    assert "Another job" in command(*FINETUNE, "tuned", code=2)
    lock.release()
    assert Path("tuned/config.yaml").read_text() == "seed: 1"


@pytest.mark.parametrize("out", ["1e-3", "a${b}{c}\\${d}"])
def test_paths_stay_text_and_predict_keeps_every_column(project, out):
    write_task(project.folder, "pair")
    Path("train.jsonl").rename("a${b}.jsonl")
    command("finetune", "published", "--train", "a${b}.jsonl", "--eval", "eval.jsonl", "--epochs", 0.1, "--out", out)
    config = load_config(Path(out) / "config.yaml")
    assert (config.save_folder, config.task.train) == (out, ["a${b}.jsonl"])

    columns = {"text": ["w5", "w6"], "text_pair": "w7", "probability": [0.5, 2.0], "prediction": "mine", "x": 1}
    pd.DataFrame(columns).rename(columns={"x": "prediction"}).to_csv("new.csv")
    command("predict", out, "new.csv", "--out", "said.csv")
    given, said = (list(csv.reader(Path(name).read_text("utf-8-sig").splitlines())) for name in ("new.csv", "said.csv"))
    assert [row[:6] for row in said[1:]] == given[1:] and {row[6] for row in said[1:]} <= {"0", "1", "2"}
    assert said[0] == [*given[0][:5], "prediction.1", "prediction.2", "probability.1", "probabilities"]
    assert json.loads((Path(out) / "metrics.json").read_text())["step"] == 1
