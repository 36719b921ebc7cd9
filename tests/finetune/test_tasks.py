"""Each task learns, resumes exactly, is scored as scikit-learn scores it, and exports."""

import csv
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import transformers
from scipy import stats
from seqeval.metrics import f1_score as entity_f1
from sklearn import metrics

from flexbert.config.task import TaskConfig
from flexbert.data.records import Record
from flexbert.data.tokenizer import load_tokenizer
from flexbert.errors import UserError
from flexbert.tasks.build import open_labelled_data
from tests.finetune.conftest import score, task_of, write_config, write_task
from tests.support import faults
from tests.support.project import ROOT, command

FILES = {"train": "train.jsonl", "eval": "eval.jsonl"}
KINDS = ["classification", "pair", "multi_label", "regression", "token_classification", "multiple_choice"]


def config_for(run, epochs=4, checkpoint="published", **task):
    return write_config(Path(run), checkpoint, FILES | task, {"lr": 1e-2}, epochs, 32, 17)


def oracle_scores(kind, truth, predicted):
    if kind == "regression":
        return {
            "spearman": stats.spearmanr(truth, predicted)[0],
            "pearson": stats.pearsonr(truth, predicted)[0],
            "mse": metrics.mean_squared_error(truth, predicted),
        }
    if kind == "multi_label":
        truth, predicted = (
            [[name in row for name in ("w5", "w6", "w7")] for row in rows] for rows in (truth, predicted)
        )
        return {f"{mean}_f1": metrics.f1_score(truth, predicted, average=mean) for mean in ("micro", "macro")}
    found = {}
    if kind == "token_classification":
        found["entity_f1"] = entity_f1(truth, predicted)
        truth, predicted = np.concatenate(truth), np.concatenate(predicted)
    truth, predicted = list(map(str, truth)), list(map(str, predicted))
    found["accuracy"] = metrics.accuracy_score(truth, predicted)
    if kind != "multiple_choice":
        found["macro_f1"] = metrics.f1_score(truth, predicted, average="macro")
        found["matthews"] = metrics.matthews_corrcoef(truth, predicted)
    return found


def by_transformers(kind, row):
    tokenizer, name = load_tokenizer("out"), json.loads(Path("out/config.json").read_text())["architectures"][0]
    model = getattr(transformers, name).from_pretrained("out")
    if kind == "multiple_choice":
        inputs = tokenizer([row["text"]] * len(row["choices"]), row["choices"], return_tensors="pt")
        return model(**{key: value[None] for key, value in inputs.items()}).logits.argmax().item()
    text = " ".join(row["text"]) if kind == "token_classification" else row["text"]
    logits, names = model(**tokenizer(text, row.get("text_pair"), return_tensors="pt")).logits[0], model.config.id2label
    if kind == "token_classification":
        return [names[number] for number in logits[1:-1].argmax(1).tolist()]
    if kind == "multi_label":
        return [names[number] for number, logit in enumerate(logits) if logit > 0]
    return pytest.approx(logits.item(), abs=1e-4) if kind == "regression" else names[logits.argmax().item()]


def predictions(model):
    return [json.loads(line)["prediction"] for line in command("predict", model, "eval.jsonl").splitlines()]


@pytest.mark.parametrize("kind", KINDS)
def test_a_task_learns_resumes_exactly_and_exports(project, kind):
    rows, settings = write_task(project.folder, kind), ["save_interval=6ba", "device=cpu"]
    log = project.train(*settings, config=config_for("unbroken")).log
    assert "New: classifier. Not used: decoder." in log
    project.start(*settings, config=config_for("run"), fault=partial(faults.die_in_save, 24)).wait()
    assert "Resumed at step 18" in project.train(*settings, config=config_for("run")).log
    project.assert_identical("run", "unbroken")

    best = json.loads(Path("run/metrics.json").read_text())
    assert best == json.loads(Path("unbroken/metrics.json").read_text()) and best[best["metric"]] > 0.9
    command("export", "run", "out")
    exported = predictions("out")  # with a regression's scale folded into its weights
    assert predictions("run") == (pytest.approx(exported, abs=1e-6) if kind == "regression" else exported)
    expected = [by_transformers(kind, row) for row in rows[:8]]
    assert predictions("run")[:8] == (list(map(int, expected)) if kind == "pair" else expected)  # as labelled


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_the_metrics_are_scikit_learns_on_an_odd_number_of_samples(project, kind, ranks):
    """After a step or two, so that the model is still often wrong."""
    rows = write_task(project.folder, kind)
    if kind == "multiple_choice":  # one step can be enough to learn it
        rows = [row | {"label": 0} if number % 3 else row for number, row in enumerate(rows)]
        Path("eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    project.train(
        "global_eval_batch_size=8",
        "device=cpu",
        config=config_for("run", epochs=0.1 if "choice" in kind else 0.2),
        ranks=ranks,
    )
    found, expected = (
        json.loads(Path("run/metrics.json").read_text()),
        oracle_scores(kind, [row["label"] for row in rows], predictions("run")),
    )
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert found[found["metric"]] < 1 and project.metrics()[-1]["metrics/eval/samples"] == 41


def test_a_users_task_trains_on_two_ranks_resumes_predicts_and_is_scored(project):
    example, generator = ROOT / "examples/task.py", np.random.default_rng(0)
    assert len(example.read_text().splitlines()) < 60
    for name, count in (("train", 200), ("eval", 31)):
        pairs = [generator.choice(range(5, 12), 2, replace=False) for _ in range(count)]
        rows = [{"first": f"w{a}", "second": f"w{b}", "label": "first" if a > b else "second"} for a, b in pairs]
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings, task = [f"imports={example}", "save_interval=6ba", "device=cpu"], {"kind": "preference", "margin": 0.5}
    project.train(*settings, config=config_for("unbroken", **task), ranks=2)
    job = project.start(*settings, config=config_for("run", **task), ranks=2, fault=partial(faults.die_in_save, 18))
    job.wait_for(lambda: job.codes[0] is not None).kill()
    assert "Resumed at step 12" in project.train(*settings, config=config_for("run", **task), ranks=2).log
    project.assert_identical("run", "unbroken")

    assert "Unknown task 'preference'" in command("predict", "run", "eval.jsonl", code=2)
    said = map(json.loads, command("predict", "run", "eval.jsonl", "--imports", example).splitlines())
    scores = json.loads(command("evaluate", "run", "--test", "eval.jsonl", "--imports", example, "--json"))
    accuracy = np.mean([row["prediction"] == row["label"] for row in said])
    assert 0.9 < accuracy == scores["accuracy"] == json.loads(Path("run/metrics.json").read_text())["accuracy"]


def test_the_binary_and_group_metrics(project):
    logits, truth = np.random.default_rng(0).normal(size=(30, 1, 2)), np.arange(30)[:, None] % 3 // 2
    found = score(
        task_of("classification", load_tokenizer("tokenizer"), group="group"),
        list(logits),
        list(truth),
        [str(n // 2) for n in range(30)],
    )
    assert found["f1"] == pytest.approx(metrics.f1_score(truth, logits.argmax(2)))
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(truth, logits[..., 1] - logits[..., 0]))
    assert found["exact_match"] == (logits.argmax(2) == truth).reshape(15, 2).all(1).mean()


def test_early_stopping_keeps_the_best_and_stays_finished(project):
    write_task(project.folder, "pair")
    config = config_for("run", epochs=30, patience=2)
    assert "Stopping early" in project.train(config=config).log
    best = json.loads(Path("run/metrics.json").read_text())
    assert project.step() == best["step"] + 20 < 300 and project.checkpoints() == [project.step()]
    assert json.loads(command("inspect", "run/best-rank0.pt", "--json"))["step"] == best["step"]
    assert "already finished" in project.train(config=config).log


def test_the_short_form_from_a_checkpoint_of_ours_and_predictions_that_stay_text(project):
    import subprocess

    from tests.support.project import BIN

    project.train("max_duration=2ba", "run_name=pretrained")
    Path("train.tsv").write_text("w5 w6\t=good\nw7\tbad\n" * 40)
    files = ["--train", "train.tsv", "--eval", "train.tsv", "--columns", "text,label", "--lr", "0.01"]
    output = subprocess.check_output([BIN / "flexbert", "finetune", "pretrained", *files, "--out", "tuned"], text=True)
    assert "accuracy" in output and json.loads(Path("tuned/metrics.json").read_text())["accuracy"] == 1

    Path("new.csv").write_text('id;Text\n-1;w5 w6\n@2;"=1+1 é"\n')
    command("predict", "tuned", "new.csv", "--out", "labelled.csv")
    header, first, second = csv.reader(Path("labelled.csv").read_text("utf-8-sig").splitlines())
    assert header == ["id", "text", "prediction", "probability", "probabilities"]
    assert (first[:3], second[:2]) == (["-1", "w5 w6", "'=good"], ["'@2", "'=1+1 é"])
    assert "not a fine-tuned model" in command("predict", "pretrained", "new.csv", code=2)
    assert "other settings" in command("finetune", "pretrained", *files, "--out", "tuned", "--epochs", 9, code=2)


def test_an_encoder_that_does_not_fit_is_an_error(project):
    write_task(project.folder, "pair")
    project.start("model.model_config.num_hidden_layers=3", config=config_for("run")).failed(
        2, "lacks bert.encoder.layers.2"
    )


@pytest.mark.parametrize(
    ("train", "evaluation", "task", "message"),
    [
        ("w5,a\nw6,b", "w5,a\nw6,c", {}, "eval.csv, line 3: The label 'c' is not one of the training data's, 'a', 'b'"),
        ("w5,a\n ,b", "", {}, "train.csv, line 3: The text in 'text' is empty"),
        ("w5,a\nw6,", "", {}, "train.csv, line 3: The label is empty"),
        ("w5,a\nw6,b", "", {"label": "stars"}, "train.csv, line 1: There is no column 'stars'"),
        ("w5,O\nw6 w7,B-X", "", {"kind": "token_classification"}, "train.csv, line 3: There are 2 words and 1 tags"),
        ("w5,Yes\nw6,yes", "", {}, "train.csv, line 3: The label 'yes' is 'Yes' elsewhere"),
        ("w5,yes\nw6,\uff59es", "", {}, "train.csv, line 3: The label .* is 'yes' elsewhere"),
        ('w5,1.5\nw6,"2,5"', "", {}, "train.csv, line 3: The label '2,5' is not a number"),
        ("w5,a\nw6,a", "", {}, "nothing to learn"),
        ("w5,a\nw6,b", "", {}, "eval.csv has no rows"),
    ],
)
def test_a_bad_row_is_named(project, train, evaluation, task, message):
    for name, rows in (("train", train), ("eval", evaluation)):
        Path(f"{name}.csv").write_text(f"text,label\n{rows}\n")
    with pytest.raises(UserError, match=message):
        open_labelled_data(TaskConfig(train="train.csv", eval="eval.csv", **task), load_tokenizer("tokenizer"))


def test_an_accent_is_one_label_however_it_is_stored_and_a_lone_label_is_pointed_out(project, caplog):
    Path("train.csv").write_text("text,label\nw5,caf\u00e9\nw6,cafe\u0301\nw7,tea\nw8,tea\nw9,tea\nw9,tea.\n")
    task = open_labelled_data(TaskConfig(train="train.csv", eval="train.csv"), load_tokenizer("tokenizer")).task
    assert task.options.label_names == ["caf\u00e9", "tea", "tea."]
    assert "train.csv, line 7: The label 'tea.' occurs only once." in caplog.text


def test_a_word_is_tagged_at_its_first_token(modernbert_base):
    tokenizer = load_tokenizer(modernbert_base)
    words = ["Zürich", "'s", "antidisestablishment", "东京", ".", "cut", "off"]
    task = task_of("token_classification", tokenizer, max_seq_len=len(tokenizer(" ".join(words[:5])).input_ids))
    [(example, _)] = task.encode([Record("", {"text": words})])
    pieces = np.split(example.sequences[0][0][:-1], example.positions[:, 0])[1:]
    assert [tokenizer.decode(piece).strip() for piece in pieces[:-1]] == words[: len(pieces) - 1] and len(pieces) > 2
