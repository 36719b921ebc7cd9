"""Each score is scikit-learn's, scipy's or seqeval's, on any scale, and counts every word."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from seqeval import metrics as seqeval
from seqeval import scheme as schemes
from sklearn import metrics

import flexbert
from flexbert.data.records import Record
from flexbert.data.tokenizer import load_tokenizer
from tests.finetune.conftest import score, task_of, write_config, write_task
from tests.support.project import command

FILES = {"train": "train.jsonl", "eval": "eval.jsonl"}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the oracles', of scores that are undefined


def predictions(*arguments):
    return [json.loads(line)["prediction"] for line in command("predict", *arguments).splitlines()]


@pytest.mark.parametrize(("roles", "scheme"), [("BI", None), ("IE", None), ("BIES", "IOBES"), ("BILU", "BILOU")])
def test_entities_are_seqevals_in_each_scheme(roles, scheme):
    names, generator = ["O", *(f"{role}-{kind}" for role in roles for kind in ("X", "Y-Z"))], np.random.default_rng(0)
    options = {"mode": "strict", "scheme": getattr(schemes, scheme)} if scheme else {}
    for _ in range(20):
        truth = [generator.integers(len(names), size=generator.integers(1, 12)) for _ in range(30)]
        said = [np.where(generator.random(len(row)) < 0.8, row, generator.permutation(row)) for row in truth]
        task = task_of("token_classification", label_names=names)
        found = score(task, [np.eye(len(names))[row] for row in said], truth)
        tags = [[[names[tag] for tag in row] for row in rows] for rows in (truth, said)]
        for name in ("precision", "recall", "f1"):
            assert found[f"entity_{name}"] == pytest.approx(getattr(seqeval, f"{name}_score")(*tags, **options))


@pytest.mark.parametrize("seed", range(12))
def test_few_rows_ties_and_absent_classes_are_scored_as_scikit_learn_does(seed):
    generator, classes = np.random.default_rng(seed), 2 + seed % 3
    logits, truth = generator.integers(-2, 3, (7, 1, classes)) * 20.0, generator.permutation(7)[:, None] % 2
    said, found = logits.argmax(2), score(task_of("classification"), list(logits), list(truth))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(truth, said, average="macro"))
    assert found["matthews"] == pytest.approx(metrics.matthews_corrcoef(truth, said))
    if classes == 2:
        assert found["auroc"] == pytest.approx(metrics.roc_auc_score(truth, logits[..., 1] - logits[..., 0]))

    bits = generator.random((7, classes)) < 0.2
    found = score(task_of("multi_label"), list(logits), list(bits[:, None].astype(int)))
    for mean in ("micro", "macro"):
        assert found[f"{mean}_f1"] == pytest.approx(metrics.f1_score(bits, logits[:, 0] > 0, average=mean))

    scale = 10.0 ** (3 * seed - 12)
    said, truth = logits[..., :1] * scale, (1000 + generator.permutation(7)[:, None] // 2) * scale
    found = score(task_of("regression"), list(said), list(truth))
    assert found["pearson"] == pytest.approx(stats.pearsonr(said.ravel(), truth.ravel())[0])
    assert found["spearman"] == pytest.approx(stats.spearmanr(said.ravel(), truth.ravel())[0])


def test_a_metric_that_a_set_leaves_undefined_has_no_score():
    logits = list(np.random.default_rng(0).normal(size=(9, 1, 2)))
    assert set(score(task_of("classification"), logits, [np.array([1])] * 9)) == {"loss", "accuracy", "macro_f1", "f1"}
    assert set(score(task_of("regression"), [np.ones((1, 1))] * 3, list(np.eye(3)[:, :1]))) == {"loss", "mse"}


def test_an_undefined_metric_cannot_pick_the_best_checkpoint(project):
    rows = write_task(project.folder, "classification")
    Path("eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows if row["label"] == "has w5"))
    with pytest.raises(flexbert.UserError, match="picked by 'auroc', but on eval"):
        flexbert.train(write_config(Path("run"), "published", FILES | {"metric": "auroc"}, {"lr": 1e-2}, 1, 32, 17))


def test_windows_tag_each_word_once_at_its_own_token(project):
    tokenizer, generator = load_tokenizer("tokenizer"), np.random.default_rng(0)
    for _ in range(60):
        words = [f"w{each}" for each in generator.integers(5, 90, generator.integers(1, 80))]
        task = task_of("token_classification", tokenizer, max_seq_len=int(generator.integers(5, 40)))
        (windows,) = task.encode([Record("", {"text": words})])
        tagged = np.concatenate([each.sequences[0][0][each.positions[:, 0]] for each in windows])
        assert tokenizer.convert_ids_to_tokens(tagged.tolist()) == words
        assert max(each.length for each in windows) <= task.options.max_seq_len


def test_words_past_max_seq_len_are_tagged_and_scored(project):
    rows = write_task(project.folder, "token_classification")
    long = [{key: [each for row in rows[:count] for each in row[key]] for key in rows[0]} for count in (9, 41)]
    Path("eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in long))
    flexbert.train(write_config(Path("run"), "published", FILES | {"max_seq_len": 12}, {"lr": 1e-2}, 0.3, 32, 17))
    found, said = json.loads(Path("run/metrics.json").read_text()), predictions("run", "eval.jsonl")
    truth = [row["label"] for row in long]
    assert 0 < found["entity_f1"] == pytest.approx(seqeval.f1_score(truth, said))
    assert 1 > found["accuracy"] == pytest.approx(seqeval.accuracy_score(truth, said))


@pytest.mark.parametrize(("low", "span"), [(90.5, 140), (1e-7, 1e-6)])
def test_regression_learns_on_any_scale_and_every_reader_undoes_it(project, low, span):
    write_task(project.folder, "regression")
    for name in FILES.values():
        rows = [json.loads(line) for line in Path(name).read_text().splitlines()]
        Path(name).write_text("".join(json.dumps(row | {"label": low + span * row["label"]}) + "\n" for row in rows))
    run = flexbert.train(write_config(Path("run"), "published", FILES, {"lr": 1e-2}, 3, 32, 17))
    truth, said = [low + span * row["label"] for row in rows], predictions("run", "eval.jsonl")
    assert metrics.r2_score(truth, said) > 0.9
    mse = json.loads(Path("run/metrics.json").read_text())["mse"]
    assert mse == pytest.approx(metrics.mean_squared_error(truth, said), rel=1e-3, abs=0)

    command("export", "run", "out")
    inputs = load_tokenizer("out")(rows[0]["text"], return_tensors="pt")
    exported = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    with torch.no_grad():
        assert exported(**inputs).logits.item() == pytest.approx(said[0], abs=1e-4 * span)
        assert run.model(**inputs).logits.item() == pytest.approx(truth[0], abs=0.2 * span)
