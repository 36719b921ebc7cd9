import json
import shutil

import numpy as np
import pytest

from flexbert.config.task import TaskConfig
from flexbert.data.records import Record
from flexbert.experiments.run_config import save_config, task_config
from flexbert.tasks.build import build_supervised_task
from flexbert.tasks.examples import Example, Examples
from flexbert.tasks.rows import Rows
from tests.support.models import save_small_modernbert

LOW, HIGH = ["w5", "w6", "w7"], ["w8", "w9", "w10"]


def make_row(kind, generator):
    words = [str(word) for word in generator.choice(LOW + HIGH, generator.integers(2, 6))]
    text, highs = " ".join(words), sum(word in HIGH for word in words)
    if kind == "classification":
        return {"text": text, "label": "has w5" if "w5" in words else "has none"}
    if kind == "pair":
        other = str(generator.choice(LOW))
        return {"text": text, "text_pair": other, "label": LOW.index(other)}
    if kind == "multi_label":
        return {"text": text, "label": sorted(set(words) & set(LOW))}
    if kind == "regression":
        return {"text": text, "label": highs / len(words)}
    if kind == "token_classification":
        return {"text": words, "label": [{"w5": "B-X", "w6": "I-X", "w8": "B-Y"}.get(word, "O") for word in words]}
    choices = [str(word) for word in generator.permutation(["w20", *LOW[: generator.integers(1, 4)]])]
    return {"text": text, "choices": choices, "label": choices.index("w20")}


def task_of(kind, tokenizer=None, **keys):
    return build_supervised_task(TaskConfig(train="train", eval="eval", kind=kind, **keys), tokenizer)


def score(task, outputs, labels, groups=None):
    """The task's scores for rows with these outputs and labels."""
    rows = Rows("rows", (Record("", {"group": group}) for group in groups or [""] * len(labels)))
    labelled = ((row, Example([np.zeros((2, 1), np.int32)]), label) for row, label in enumerate(labels))
    return task.defined_scores(Examples(rows, labelled, None, task.scored_content), dict(enumerate(outputs)))


def write_config(out, *settings):
    return save_config(out, task_config(out, *settings))


def write_task(folder, kind):
    generator = np.random.default_rng(0)
    for name, count in (("train", 320), ("eval", 41)):
        rows = [make_row(kind, generator) for _ in range(count)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


@pytest.fixture
def project(project):
    """With a small ModernBERT in `published`."""
    save_small_modernbert(project.folder / "published", num_hidden_layers=2, embedding_dropout=0.05)
    shutil.copytree("tokenizer", "published", dirs_exist_ok=True)
    return project
