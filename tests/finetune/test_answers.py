"""Question answering: SQuAD's files, windows, the span that is picked, and the scores."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.text import squad

from flexbert.config.task import TaskConfig
from flexbert.data.tokenizer import load_tokenizer
from flexbert.errors import UserError
from flexbert.tasks.build import open_labelled_data
from flexbert.tasks.question_answering import squad_scores
from tests.support.project import command

SQUAD_MODEL = "distilbert/distilbert-base-cased-distilled-squad"


def questions(count, seed=0, unanswerable=True):
    """The answer is `w20 w21`, among up to 50 other words."""
    generator, rows = np.random.default_rng(seed), []
    for number in range(count):
        before, after = (
            "".join(f"w{word} " for word in generator.integers(5, 10, generator.integers(25))) for _ in range(2)
        )
        texts = [] if unanswerable and number % 5 == 4 else ["w20 w21"]
        answers = {"text": texts, "answer_start": [len(before)] * len(texts)}
        context = f"{before}{''.join(texts) or 'w5'} {after}".strip()
        rows.append({"id": f"q{number}", "question": "w30 w31", "context": context, "answers": answers})
    return rows


def write_squad(name, rows, indent=None):
    def paragraph(row):
        answers = [{"text": text, "answer_start": at} for text, at in zip(*row["answers"].values(), strict=True)]
        qa = {"id": row["id"], "question": row["question"], "answers": answers, "is_impossible": not answers}
        return {"qas": [qa], "context": row["context"]}

    content = {"version": "v2.0", "data": [{"title": "T", "paragraphs": [*map(paragraph, rows)]}]}
    Path(name).write_text(json.dumps(content, indent=indent))


def read(name, **keys):
    return open_labelled_data(
        TaskConfig(train=name, eval=name, max_seq_len=24, **keys), load_tokenizer("tokenizer")
    ).train


def predicted(*arguments):
    return [json.loads(line) for line in command("predict", *arguments).splitlines()]


def test_each_way_of_saving_gives_the_same_windows_and_each_answer_is_in_one(project):
    rows = questions(20)
    write_squad("squad.json", rows)
    write_squad("indented.json", rows, indent=2)
    Path("flat.json").write_text(json.dumps({"data": rows}))
    pd.DataFrame(rows).to_json("lines.jsonl", orient="records", lines=True)
    pd.DataFrame(rows).to_parquet("table.parquet")
    pd.DataFrame(rows).to_csv("lists.csv")
    pd.read_parquet("table.parquet").to_csv("arrays.csv")
    pd.DataFrame([row | {"answers": row["answers"]["text"]} for row in rows]).to_csv("texts.csv")
    clean = read("squad.json")
    for name in ("indented.json", "flat.json", "lines.jsonl", "table.parquet", "lists.csv", "arrays.csv", "texts.csv"):
        assert read(name).fingerprint == clean.fingerprint, name

    assert len(clean) > 30
    seen, answered = [set() for _ in rows], set()
    for row, window, ((first, last),) in zip(clean.row_numbers, clean, clean.labels, strict=True):
        tokens = window.sequences[0][0].tolist()
        assert tokens[:4] == [2, 30, 31, 3] and tokens[-1] == 3 and len(tokens) <= 24
        assert tokens[first : last + 1] == ([20, 21] if {20, 21} <= set(tokens) else [2])
        seen[row] |= set(window.positions[4:-1, 0].tolist())
        answered |= {row} if first else set()
    assert [len(each) for each in seen] == [len(row["context"].split()) for row in rows] and len(answered) == 16


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"text": ["w9"], "answer_start": [0]}, "not in the context"),
        ({"text": ["w5"], "answer_start": [1]}, "not at character 1"),
        ({"text": ["w5"], "answer_start": []}, "Cannot read the answers"),
        ({"text": [], "answer_start": []}, "No question"),
        ("", "The answer is empty"),
    ],
)
def test_an_answer_that_does_not_fit_is_named(project, answers, message):
    Path("bad.jsonl").write_text(json.dumps({"question": "w7", "context": "w5 w6 w5", "answers": answers}))
    with pytest.raises(UserError, match=message):
        read("bad.jsonl")


ANSWERS = st.lists(st.sampled_from(["The", "a", "cat", "Cat,", "an", "U.S.", "théa", "-", "7"]), max_size=4).map(
    " ".join
)


@given(ANSWERS, st.lists(ANSWERS, max_size=3))
def test_the_scores_are_torchmetrics(said, answers):
    def by_torchmetrics(said, answers):
        scores = squad({"id": "", "prediction_text": said}, {"id": "", "answers": {"text": answers}})
        return {name: value.item() / 100 for name, value in scores.items()}

    # SQuAD 2.0 drops an answer of which nothing is left, and has one empty answer if there is no other.
    truth = [answer for answer in answers if not by_torchmetrics("", [answer])["exact_match"]] or [""]
    assert squad_scores([said], [answers]) == pytest.approx(by_torchmetrics(said, truth))


def test_it_learns_to_answer_in_long_contexts_and_to_abstain_and_exports(project):
    write_squad("train.json", questions(200))
    write_squad("dev.json", rows := questions(21, seed=1))
    files = ["--train", "train.json", "--eval", "dev.json", "--max-seq-len", 24]
    command("finetune", "published", *files, "--out", "qa", "--lr", 1e-2, "--epochs", 3)
    best = json.loads(Path("qa/metrics.json").read_text())
    assert best["metric"] == "f1" and best["exact_match"] > 0.9

    found = predicted("qa", "dev.json")
    right = [each["prediction"] == "".join(row["answers"]["text"]) for each, row in zip(found, rows, strict=True)]
    assert np.mean(right) == best["exact_match"] and found[4]["prediction"] == "" and found[0]["id"] == "q0"
    assert all(each["context"][each["start"] : each["end"]] == each["prediction"] for each in found)
    scores = json.loads(command("evaluate", "qa", "--test", "dev.json", "--json"))
    assert (scores["f1"], scores["loss"]) == pytest.approx((best["f1"], best["loss"]), abs=1e-5)

    command("export", "qa", "out")
    assert predicted("out", "dev.json", "--max-seq-len", 24) == found
    assert type(transformers.AutoModelForQuestionAnswering.from_pretrained("out")).__name__.startswith("ModernBert")

    again = ["save_folder=two", "load_path=qa/best-rank0.pt", "load_weights_only=true", "optimizer.lr=1e-9"]
    project.train(*again, "max_duration=1ba", "global_eval_batch_size=7", config="qa/config.yaml", ranks=2)
    assert json.loads(Path("two/metrics.json").read_text())["loss"] == pytest.approx(best["loss"], abs=1e-4)


def test_a_published_models_answers_are_those_of_transformers_logits(project):
    try:
        model = transformers.AutoModelForQuestionAnswering.from_pretrained(SQUAD_MODEL)
    except OSError as error:
        pytest.skip(f"needs {SQUAD_MODEL} from the hub: {error}")
    context = "Zoë Marsh opened the mill in 1854, on the River Tees. It made paper until a flood ruined it."
    asked = ["Who opened the mill?", "When was it opened?", "Where was the mill?", "What ruined it?"]
    rows = [{"question": question, "context": context} for question in asked]
    rows.append({"question": asked[0], "context": "The weather was mild, and little happened. " * 12 + context})
    pd.DataFrame(rows).to_csv("questions.csv", index=False)
    *found, far = predicted(SQUAD_MODEL, "questions.csv", "--max-seq-len", 64)

    for question, ours in zip(asked, found, strict=True):
        inputs = transformers.AutoTokenizer.from_pretrained(SQUAD_MODEL)(question, context, return_tensors="pt")
        with torch.no_grad():
            starts, ends = (x[0].softmax(0) for x in model(inputs.input_ids).values())
        inside = [place for place, part in enumerate(inputs.sequence_ids()) if part == 1]
        chance, first, last = max((starts[a] * ends[b], a, b) for a in inside for b in inside if a <= b)
        assert (ours["start"], ours["end"]) == (inputs.token_to_chars(first).start, inputs.token_to_chars(last).end)
        assert ours["probability"] == pytest.approx(chance.item(), abs=1e-4)
    assert found[0]["prediction"] == far["prediction"] == "Zoë Marsh" and far["start"] == 12 * 43
