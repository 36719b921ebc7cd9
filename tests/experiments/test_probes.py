"""Probes."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeCV
from sklearn.metrics import ndcg_score
from sklearn.preprocessing import StandardScaler

import flexbert
from flexbert.data.tokenizer import load_tokenizer
from flexbert.errors import UserError
from flexbert.tasks.probes import PENALTIES, fit_ridge, open_probes
from tests.support.project import command

LABELLED = "probes.topic={train: train.jsonl, eval: eval.jsonl}"
RETRIEVAL = "probes.search={queries: queries.jsonl, passages: passages.jsonl}"
SHORT = ["max_duration=6ba", "eval_interval=2ba", "train_loader.num_workers=0", "device_train_microbatch_size=8"]


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def words(draw, low=5, high=96, count=None):
    return " ".join(f"w{draw.randrange(low, high)}" for _ in range(count or draw.randrange(2, 12)))


@pytest.fixture
def files(project):
    draw = random.Random(0)

    def labelled(count):
        return [
            {"text": words(draw, 5 + 20 * (row % 3), 45 + 20 * (row % 3)), "label": "abc"[row % 3]}
            for row in range(count)
        ]

    passages = [{"id": f"p{number}", "text": words(draw)} for number in range(40)]
    queries = [
        {"text": f"{each['text'][:11].rpartition(' ')[0]} {words(draw)}", "relevant": [each["id"], "p39"]}
        for each in passages[:15]
    ]
    rows = {"train": labelled(90), "eval": labelled(60), "passages": passages, "queries": queries}
    return {name: write_rows(f"{name}.jsonl", own) for name, own in rows.items()}


def mean_states(model, rows):
    """A text at a time, by the model's public, padded interface."""
    tokenizer = load_tokenizer("tokenizer")
    with torch.no_grad():
        outputs = [model(**tokenizer(row["text"], return_tensors="pt"), output_hidden_states=True) for row in rows]
    return np.array([output.hidden_states[-1][0].mean(0).double().numpy() for output in outputs])


def test_the_scores_are_scikit_learns_and_the_run_is_as_it_was(project, files):
    flexbert.train("config.yaml", *SHORT, "run_name=plain")
    run = flexbert.train("config.yaml", *SHORT, LABELLED, RETRIEVAL, "eval_first=true")
    project.assert_identical("run", "plain")
    records = project.metrics()
    assert [record["step"] for record in records if "probe/topic/accuracy" in record] == [2, 4, 6]
    assert "initial/probe/search/ndcg@10" in records[0]

    train, held_out, queries, passages = (
        mean_states(run.model, files[name]) for name in ("train", "eval", "queries", "passages")
    )
    scaler = StandardScaler().fit(train)
    head = RidgeCV(PENALTIES).fit(scaler.transform(train), 2 * np.eye(3)[np.arange(90) % 3] - 1)
    accuracy = np.mean(head.predict(scaler.transform(held_out)).argmax(1) == np.arange(60) % 3)
    assert records[-1]["probe/topic/accuracy"] == pytest.approx(accuracy) and accuracy > 0.4
    truth = [[passage["id"] in query["relevant"] for passage in files["passages"]] for query in files["queries"]]
    cosines = queries @ (passages / np.linalg.norm(passages, axis=1, keepdims=True)).T
    assert records[-1]["probe/search/ndcg@10"] == pytest.approx(ndcg_score(truth, cosines, k=10))

    assert f"{accuracy:.4f}" in command("report", "run", "plain", "--out", "a.svg")
    assert "probe/search/ndcg@10" in Path("a.svg").read_text()
    assert "The probes add about" in command("plan", "config.yaml", *SHORT, LABELLED, "run_name=new")
    write_rows("eval.jsonl", files["eval"][1:])
    with pytest.raises(UserError, match="the data of the probe topic has changed"):
        flexbert.train("config.yaml", *SHORT, LABELLED, RETRIEVAL, "eval_first=true")


def test_sharded_ranks_score_as_one_does_and_train_as_without(project, files):
    sharded = [*SHORT, "max_duration=3ba", "fsdp_config={sharding_strategy: FULL_SHARD}", "eval_loader=null"]
    project.train(*sharded, "run_name=plain", ranks=2)
    project.train(*sharded, LABELLED, RETRIEVAL, ranks=2)
    project.assert_identical("run", "plain")
    alone = ["load_path=run", "load_weights_only=true", "eval_first=true", "run_name=alone", "max_duration=1ba"]
    found = flexbert.train("config.yaml", *SHORT, LABELLED, RETRIEVAL, *alone).metrics
    for key in ("probe/topic/accuracy", "probe/search/ndcg@10"):
        assert project.metrics()[-1][key] == pytest.approx(found[f"initial/{key}"])


@pytest.mark.parametrize(("rows", "width"), [(200, 8), (12, 30)])
def test_the_head_is_scikit_learns(rows, width):
    generator = np.random.default_rng(rows)
    x, others = generator.normal(3, np.arange(1, width + 1), (2, rows, width))
    y, scaler = x[:, :2] + generator.normal(size=(rows, 2)), StandardScaler().fit(x)
    theirs = RidgeCV(PENALTIES).fit(scaler.transform(x), y).predict(scaler.transform(others))
    np.testing.assert_allclose(fit_ridge(torch.tensor(x), torch.tensor(y))(torch.tensor(others)), theirs, atol=1e-6)


def one_hot(sequences, places):
    """A model whose hidden state is the token itself, so that a right probe gets a full score."""
    states = [torch.eye(96)[torch.from_numpy(ids).long()] for ids in sequences]
    return torch.cat(
        [each[at] for each, at in zip(states, places, strict=True)]
        if places
        else [each.mean(0)[None] for each in states]
    )


def tagged(draw):
    text = words(draw, 5, 9, count=draw.randrange(3, 70)).split()  # some need several windows
    return {"text": text, "label": [{"w5": "B-PER", "w6": "B-LOC"}.get(word, "O") for word in text]}


def choice(draw):
    choices = [words(draw, 10, 15, 1) for _ in range(draw.randrange(2, 5))]
    choices[(right := draw.randrange(len(choices)))] = "w9"
    return {"text": "w5", "choices": choices, "label": right}


KINDS = {
    "entity_f1": tagged,
    "accuracy": choice,
    "micro_f1": lambda draw: {"text": (text := words(draw, 5, 9, 2)), "label": sorted(set(text.split()))},
    "spearman": lambda draw: {"text": (text := words(draw, 5, 15, 1)), "label": 100.5 + int(text[1:])},
}


def test_the_standard_error_of_an_accuracy_is_about_the_binomial_one(project):
    draw = random.Random(0)
    for name in ("train", "eval"):
        labels = [draw.randrange(2) for _ in range(900)]
        write_rows(f"{name}.jsonl", [{"text": f"w{5 + (y ^ (draw.random() < 0.25))}", "label": y} for y in labels])
    (probe,) = open_probes(project.config(LABELLED), load_tokenizer("tokenizer")).values()
    accuracy, error = probe(one_hot)
    assert accuracy == pytest.approx(0.75, abs=0.04)
    assert error == pytest.approx((accuracy * (1 - accuracy) / 900) ** 0.5, rel=0.35)


@pytest.mark.parametrize("metric", KINDS)
def test_each_kind_has_its_own_metric(project, metric):
    draw = random.Random(0)
    for name in ("train", "eval"):
        write_rows(f"{name}.jsonl", [KINDS[metric](draw) for _ in range(200)])
    (probe,) = open_probes(
        project.config(LABELLED, "probes.topic.max_examples=150"), load_tokenizer("tokenizer")
    ).values()
    assert (probe.metric, probe(one_hot)[0], len(probe.eval.rows)) == (metric, pytest.approx(1), 150)
    assert np.isnan(probe(lambda *arguments: one_hot(*arguments) / 0)).all()


def test_beirs_files_have_graded_gains_and_titles(project):
    write_rows("queries.jsonl", [{"_id": "1", "text": "w5"}, {"_id": "2", "text": "not judged"}])
    texts = [("w5", ""), ("", "w5 w6"), ("w7", "w8")]
    write_rows("passages.jsonl", [{"_id": at, "title": title, "text": text} for at, (title, text) in enumerate(texts)])
    Path("qrels.tsv").write_text("query-id\tcorpus-id\tscore\n1\t0\t1\n1\t1\t0\n1\t2\t3\n")
    (probe,) = open_probes(
        project.config(RETRIEVAL, "probes.search.qrels=qrels.tsv"), load_tokenizer("tokenizer")
    ).values()
    assert probe(one_hot)[0] == pytest.approx(ndcg_score([[1, 0, 3]], [[3, 2, 1]]))


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        (["probes.topic={train: train.jsonl}"], "Give `train` and `eval`"),
        ([LABELLED, "probes.topic.label=tag"], "probes.topic: train.jsonl, line 1: There is no column 'tag'"),
        ([LABELLED, "probes.topic.metric=auroc"], "Set probes.topic.metric to"),
        ([RETRIEVAL, "probes.search.passages=few.jsonl"], "Its passage 'p1' is not in few.jsonl"),
    ],
)
def test_a_mistake_shows_before_training(project, files, settings, phrase):
    write_rows("few.jsonl", files["passages"][:1])
    assert phrase in command("plan", "config.yaml", *settings, code=2)
