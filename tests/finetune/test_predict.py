"""What a finished model gives: entities, probabilities, and scores by class. And class weights."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from seqeval.metrics import classification_report as entity_report
from sklearn.metrics import classification_report
from sklearn.utils.class_weight import compute_class_weight

import flexbert
from flexbert.data.tokenizer import load_tokenizer
from flexbert.tasks.entities import word_spans
from tests.finetune.conftest import write_task
from tests.finetune.test_answers import predicted
from tests.finetune.test_evaluate import in_the_fork_server  # noqa: F401
from tests.support.project import command

FILES = ["--train", "train.jsonl", "--eval", "eval.jsonl", "--lr", 1e-2]


@pytest.mark.parametrize(
    "words",
    [
        "Ada| |Lovelace|'s| |notes| |(|London|,| |1843|)|.",
        "The| |U.S.| |didn't| |pay| |1,000.50| |to| |Jean-Luc| |at| |example.com|...",
        "他|在|北|京|。|नई| |दिल्ली|।",
    ],
)
def test_raw_text_is_split_as_tagged_corpora_are(words):
    text = words.replace("|", "")
    assert [text[start:end] for start, end in word_spans(text)] == words.replace("| |", "|").split("|")


def test_entities_have_their_words_and_offsets_in_raw_text(project):
    write_task(project.folder, "token_classification")
    command("finetune", "published", *FILES, "--out", "run")
    Path("raw.jsonl").write_text('{"text": " w7  (w5\\tw6), w9 w8."}\n{"text": ["w9", "w5", "w6"]}')
    raw, listed = predicted("run", "raw.jsonl")
    assert raw["prediction"] == ["O", "B-X", "I-X", "O", "B-Y"]
    wanted = [("X", "w5\tw6", 6, 11), ("Y", "w8", 17, 19), ("X", "w5 w6", 3, 8)]
    found = [tuple(each.values())[:4] for each in raw["entities"] + listed["entities"]]
    assert set(wanted) <= set(found) and all(0.2 < each["probability"] <= 1 for each in raw["entities"])


@pytest.mark.parametrize("kind", ["pair", "multi_label", "token_classification"])
def test_the_scores_of_each_class_are_scikit_learns_and_seqevals(project, kind):
    """After a step or two, so that the model is still often wrong."""
    truth = [row["label"] for row in write_task(project.folder, kind)]
    command("finetune", "published", *FILES, "--out", "run", "--epochs", 0.2)
    rows = predicted("run", "eval.jsonl")
    said, options = [row["prediction"] for row in rows], {"output_dict": True, "zero_division": 0}
    if kind == "multi_label":
        names = ["w5", "w6", "w7"]
        bits = ([[name in row for name in names] for row in each] for each in (truth, said))
        expected = classification_report(*bits, target_names=names, **options)
        command("export", "run", "out")
        inputs = load_tokenizer("out")(rows[0]["text"], return_tensors="pt")
        chances = transformers.AutoModelForSequenceClassification.from_pretrained("out")(**inputs).logits[0].sigmoid()
        assert rows[0]["probabilities"] == pytest.approx(dict(zip(names, chances.tolist(), strict=True)), abs=1e-5)
    elif kind == "pair":
        expected = classification_report(truth, said, **options)
    else:
        expected = entity_report(truth, said, **options)

    assert "Support" in command("evaluate", "run", "--test", "eval.jsonl", "--out", "scores")
    found, best = (json.loads(Path(name).read_text()) for name in ("scores/test.json", "run/metrics.json"))
    assert found[best["metric"]] == best[best["metric"]] < 1 and found["rows"] == 41
    assert found["classes"].keys() == {name for name in expected if "avg" not in name and name != "accuracy"}
    for name, figures in found["classes"].items():
        assert [*figures.values()] == pytest.approx([*expected[name].values()])


def test_class_weights_are_scikit_learns_and_multiply_each_rows_loss(project):
    rows = pd.DataFrame({"text": ["w5 w6", "w7", "w8 w9", "w6"] * 4, "label": ["a", "a", "a", "b"] * 4})
    rows.to_csv("rows.csv")
    arguments = ["published", "--train", "rows.csv", "--eval", "rows.csv", "--epochs", 1, "--lr", 1e-12]
    arguments += ["model.model_config.embed_dropout_prob=0", "device_train_microbatch_size=1", "--max-seq-len", 8]
    command("finetune", *arguments, "--out", "run", "--class-weights", "balanced")
    weights = torch.tensor(compute_class_weight("balanced", classes=np.array(["a", "b"]), y=rows.label)).float()
    logits = flexbert.load_model("run")(
        **load_tokenizer("tokenizer")([*rows.text], padding=True, return_tensors="pt")
    ).logits
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(rows.label == "b").long(), weights)
    assert project.column("loss") == [pytest.approx(loss.item(), abs=1e-5)]
    assert "labels are 'a', 'b'" in command("finetune", *arguments, "--out", "x", "--class-weights", "c=2", code=2)
    assert "like spam=5" in command("finetune", *arguments, "--out", "x", "--class-weights", "1,2", code=2)


def test_evaluate_takes_a_folder_of_splits_and_a_yaml_file_as_tasks(project, in_the_fork_server):  # noqa: F811
    Path("mine").mkdir()
    write_task(Path("mine"), "pair")
    write_task(project.folder, "regression")
    Path("scale.yaml").write_text("task: {train: train.jsonl, eval: eval.jsonl, metric: mse}\nmax_duration: 2ba")
    arguments = ["evaluate", "published", "--out", "scores", "--seeds", 1, "optimizer.lr=1e-2", "--tasks"]
    table = command(*arguments, "mine,scale.yaml")
    mine, scale = json.loads(Path("scores/results.json").read_text())
    assert (mine["task"], mine["metric"], scale["task"], scale["metric"]) == ("mine", "accuracy", "scale", "mse")
    assert mine["mean"] > 0.9 and table.split()[-2:] == ["mean", f"{100 * mine['mean']:.1f}"]
    assert "needs train.*" in command(*arguments, "tokenizer", code=2)
    assert "no task 'sst'" in command(*arguments, "sst", code=2)
