"""Inference from Python, filtering a corpus, and scoring language models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers

import flexbert
from flexbert.data.storage.dataset import NoStreamingDataset
from flexbert.data.tokenizer import load_tokenizer
from flexbert.inference.scores import PretrainedModel
from tests.inference.conftest import LABELS, make_texts, read_rows, write_corpus, write_rows
from tests.support.project import command

pytestmark = pytest.mark.usefixtures("folder")


def test_predict_returns_the_rows_that_the_command_writes():
    rows = write_corpus([30])
    command("predict", "classifier", "corpus", "--out", "o.jsonl")
    written, model = read_rows("o.jsonl"), flexbert.load_model("classifier").train()
    assert flexbert.predict("classifier", rows) == flexbert.predict(model, pd.DataFrame(rows)) == written
    assert flexbert.predict(model, (row["text"] for row in rows))[3] | {"id": 3} == written[3]
    assert all(module.training for module in model.modules()) and flexbert.predict(model, []) == []
    assert model.labels == LABELS and model.tokenizer("w5 w6")["input_ids"] == [2, 5, 6, 3]
    halves = [{"a": "w5", "b": "w6"}]
    assert (
        flexbert.predict(model, halves, text="{a} {b}")[0]["probability"]
        == flexbert.predict(model, ["w5 w6"])[0]["probability"]
    )
    for bad, message in [
        ("w5", r"\[row\]"),
        (["w5", None], r"rows\[1\]"),
        (halves, "no column 'text'"),
        ([" "], "empty"),
    ]:
        with pytest.raises(flexbert.UserError, match=message):
            flexbert.predict(model, bad)


def test_finetune_takes_rows_in_memory_and_labels_keep_their_type():
    rows = [{"text": text, "label": np.int64(10 * ("w5" in text))} for text in make_texts(116, longest=12)]
    run = flexbert.finetune("masked", rows[20:], pd.DataFrame(rows[:20]), out="run", epochs=1, kind="classification")
    assert run.model.labels == ["0", "10"]
    found = flexbert.predict(run.model, rows[:5])
    assert found == flexbert.predict("run", rows[:5])
    for row in found:
        assert type(row["prediction"]) is int and sum(row["probabilities"].values()) == pytest.approx(1, abs=1e-5)
        assert row["probabilities"][str(row["prediction"])] == row["probability"] >= 0.5
    again = flexbert.finetune("masked", rows[20:], pd.DataFrame(rows[:20]), out="run", epochs=1, kind="classification")
    assert again.step == run.step == 3
    with pytest.raises(flexbert.UserError, match="training data has changed"):
        flexbert.finetune("masked", rows[21:], rows[:20], out="run", epochs=1, kind="classification")


def test_a_foreign_answering_model_is_scored_as_it_predicts():
    from tests.support.models import save_small_modernbert

    shutil.copytree("masked", "answerer")
    save_small_modernbert("answerer", transformers.ModernBertForQuestionAnswering, num_hidden_layers=1)
    rows = [{"question": "w7", "context": text, "answers": []} for text in make_texts(30, longest=4)]
    for flags in ([], ["--unanswerable"]):
        write_rows("test.jsonl", rows[:15] + [row | {"answers": [row["context"].split()[0]]} for row in rows[15:]])
        said = [json.loads(line) for line in command("predict", "answerer", "test.jsonl", *flags).splitlines()]
        right = np.mean([row["prediction"] == "".join(row["answers"]) for row in said])
        assert (
            json.loads(command("evaluate", "answerer", "--test", "test.jsonl", "--json", *flags))["exact_match"]
            == right
        )
        assert any(not row["prediction"] for row in said) == bool(flags)


@pytest.mark.parametrize("model, column", [("scorer", "prediction"), ("classifier", "probabilities.high")])
def test_a_corpus_is_filtered_by_predict_and_then_prepare(model, column):
    rows = write_corpus()
    scores = pd.json_normalize(flexbert.predict(model, rows))[column]
    threshold = scores.sort_values().iloc[99:101].mean()
    command("predict", model, "corpus", "--out", "scored")
    flags = ["--tokenizer", model, "--out", "data", "--validation", 0, "--workers", 1]
    command("prepare", "scored", "--keep", f"{column}>={threshold}", *flags)
    dataset, kept = (
        NoStreamingDataset(Path("data/train")),
        [rows[at]["text"] for at in np.flatnonzero(scores >= threshold)],
    )
    assert [dataset[number].tolist() for number in range(len(dataset))] == load_tokenizer(model)(kept)["input_ids"]


def test_a_language_models_loss_is_transformers_on_masks_that_no_layout_changes(monkeypatch):
    texts = make_texts(20, longest=300)
    Path("text.txt").write_text("\n\n".join(texts))
    seen, masked = [], PretrainedModel._masked
    monkeypatch.setattr(PretrainedModel, "_masked", lambda *arguments: seen.append(masked(*arguments)) or seen[-1])
    found = json.loads(command("evaluate", "masked", "--test", "text.txt", "--json", "--microbatch-tokens", 1))

    model, documents = transformers.AutoModelForMaskedLM.from_pretrained("masked"), []
    for arrays in seen:
        with torch.no_grad():
            logits = model(torch.tensor(arrays["input_ids"])[None].long()).logits[0, arrays["target_indices"]]
        labels = torch.tensor(arrays["labels"]).long()
        losses, right = F.cross_entropy(logits, labels, reduction="none"), logits.argmax(1) == labels
        documents += [(len(arrays["input_ids"]), *each) for each in zip(losses.tolist(), right.tolist(), strict=True)]
    table = pd.DataFrame(documents, columns=["length", "loss", "masked_accuracy"])
    assert found["rows"] == 20 and found["targets"] == len(table) == pytest.approx(
        0.15 * len(" ".join(texts).split()), rel=0.15
    )
    assert [found["loss"], found["masked_accuracy"]] == pytest.approx([*table.mean()][1:], abs=1e-5)
    by_length = table.groupby(
        pd.cut(table.length, [0, 128, 256, 512], labels=[128, 256, 512]), observed=True
    ).loss.mean()
    assert {each["up_to"]: each["loss"] for each in found["by_length"]} == pytest.approx(by_length.to_dict(), abs=1e-5)

    both = command("evaluate", "masked", "masked", "--test", "text.txt", "--out", "scores", both=True)
    assert "up to 256 tokens" in both and "cannot be compared" not in both
    for each in json.loads(Path("scores/test.json").read_text()):
        assert each["loss"] == pytest.approx(found["loss"], abs=1e-5) and each["targets"] == found["targets"]


def test_other_tokenizers_are_called_out_and_probes_run():
    shutil.copytree("masked", "other")
    path = Path("other/tokenizer.json")
    path.write_text(path.read_text().replace('"w5"', '"x"').replace('"w6"', '"w5"').replace('"x"', '"w6"'))
    rows = [{"text": f"w{5 + number % 2} " * (1 + number % 5), "label": "ab"[number % 2]} for number in range(40)]
    write_rows("rows.jsonl", rows)
    Path("probes.yaml").write_text("probes: {parity: {train: rows.jsonl, eval: rows.jsonl}}")
    arguments = ["evaluate", "masked", "other", "--test", "rows.jsonl", "--probes", "probes.yaml", "--out", "scores"]
    assert "cannot be compared" in command(*arguments, both=True)
    assert [each["probes"]["parity"]["accuracy"] for each in json.loads(Path("scores/test.json").read_text())] == [1, 1]
    assert "parity: accuracy" in command("evaluate", "classifier", "--probes", "probes.yaml")
    assert "--label does not apply" in command("evaluate", "masked", "--test", "rows.jsonl", "--label", "x", code=2)
