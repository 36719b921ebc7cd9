import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from flexbert.experiments.run_config import save_config, task_config
from tests.support.models import save_small_modernbert

TOPICS = 40


def words(generator, fewest, most):
    return [f"w{number}" for number in generator.integers(85, 96, generator.integers(fewest, most + 1))]


def query(topic, generator):
    return " ".join([f"w{5 + topic}", *words(generator, 1, 3)])


def document(topic, generator):
    """It shares no word with its query that others lack, so only training finds it."""
    return " ".join(generator.permutation([f"w{45 + topic}"] * 2 + words(generator, 3, 9)))


def make_rows(count, negatives=0, scores=False, seed=0):
    generator, rows = np.random.default_rng(seed), []
    for number in range(count):
        topic = number % TOPICS
        rows.append({"query": query(topic, generator), "positive": document(topic, generator)})
        if negatives:
            others = (topic + generator.integers(1, TOPICS, negatives)) % TOPICS
            rows[-1]["negatives"] = [document(other, generator) for other in others]
        if scores:
            rows[-1]["scores"] = (generator.normal(size=1 + negatives) + 3 * (np.arange(1 + negatives) == 0)).tolist()
    return rows


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_beir(folder, queries, corpus, qrels, split="test"):
    (Path(folder) / "qrels").mkdir(parents=True, exist_ok=True)
    write_rows(f"{folder}/queries.jsonl", [{"_id": name, "text": text} for name, text in queries.items()])
    write_rows(f"{folder}/corpus.jsonl", [{"_id": name, "title": "", "text": text} for name, text in corpus.items()])
    lines = [f"{query}\t{name}\t{gain}\n" for query, gains in qrels.items() for name, gain in gains.items()]
    Path(f"{folder}/qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))


def write_config(out, kind="embedding", model="published", **keys):
    task = {"kind": kind, "train": "train.jsonl", "eval": "beir", "max_seq_len": 16} | keys
    return save_config(Path(out), task_config(Path(out), model, task, {"lr": 3e-3}, 1, 16, 17))


@pytest.fixture
def project(project):
    """With a small ModernBERT in `published`, rows with negatives in train.jsonl, and a BEIR folder."""
    save_small_modernbert(project.folder / "published", num_hidden_layers=2, spread=0.1)
    shutil.copytree("tokenizer", "published", dirs_exist_ok=True)
    write_rows("train.jsonl", make_rows(400, negatives=2))
    rows = make_rows(TOPICS, seed=1)
    queries, corpus = ({f"{key[0]}{n}": row[key] for n, row in enumerate(rows)} for key in ("query", "positive"))
    write_beir("beir", queries, corpus, {f"q{number}": {f"p{number}": 1} for number in range(TOPICS)})
    return project
