import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from flexbert.data.tokenizer import load_tokenizer
from tests.inference.processes import SMALL_SIZES
from tests.support.corpus import write_tokenizer
from tests.support.models import save_small_modernbert

LABELS = ["low", "mid", "high"]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Small models with random weights, as transformers saves them."""
    folder = tmp_path_factory.mktemp("models")
    heads = {
        "classifier": (transformers.ModernBertForSequenceClassification, {"id2label": dict(enumerate(LABELS))}),
        "scorer": (transformers.ModernBertForSequenceClassification, {"num_labels": 1}),
        "masked": (transformers.ModernBertForMaskedLM, {}),
    }
    for name, (kind, options) in heads.items():
        write_tokenizer(folder / name)
        save_small_modernbert(folder / name, kind, num_hidden_layers=2, classifier_pooling="mean", **options)
    return folder


@pytest.fixture
def folder(tmp_path, monkeypatch, models):
    """The working directory, with the models in it."""
    shutil.copytree(models, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def small_chunks(monkeypatch):
    for module, name, value in SMALL_SIZES:
        monkeypatch.setattr(module, name, value)


def make_texts(count, seed=0, longest=20):
    generator = np.random.default_rng(seed)
    lengths = generator.integers(1, longest, count)
    return [" ".join(f"w{word}" for word in generator.integers(5, 90, length)) for length in lengths]


def write_rows(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def read_rows(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def write_corpus(sizes=(70, 9, 50, 45)):
    """Write files of these many rows to `corpus`, and return all rows."""
    rows = [{"id": number, "text": text} for number, text in enumerate(make_texts(sum(sizes)))]
    for number, end in enumerate(np.cumsum(sizes)):
        write_rows(f"corpus/{number}.jsonl", rows[end - sizes[number] : end])
    return rows


@torch.no_grad()
def logits_by_transformers(model, texts):
    inputs = load_tokenizer(model)(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    return transformers.AutoModelForSequenceClassification.from_pretrained(model)(**inputs).logits
