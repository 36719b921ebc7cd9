"""A fine-tuned model's export gives `predict`'s results under transformers' usual calls."""

import json
import random
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

import flexbert
from flexbert.convert.read import read_model
from flexbert.convert.stored import StoredModel
from flexbert.errors import UserError
from tests.support.models import save_small_modernbert
from tests.support.project import ROOT, command

TAGS = {"the": "O", "boat": "O", "sails": "O", "Bergen": "B-LOC", "Ida": "B-PER", "\u6771\u4eac": "B-LOC"}
FINETUNE = ["finetune", "model", "--train", "rows.jsonl", "--eval", "rows.jsonl", "--out", "run", "--batch-size", 16]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_byte_level_model(template=None):
    """Its tokenizer knows the common words whole, and the names only in pieces."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["the boat sails the Be I"], trainer)
    if template:
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained("model")
    save_small_modernbert("model", vocab_size=288, num_hidden_layers=2, spread=0.02)


def predictions_after_training(rows, *options):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command(*FINETUNE, *options)
    command("export", "run", "out")
    command("predict", "run", "rows.jsonl", "--out", "said.jsonl")
    return [json.loads(line) for line in Path("said.jsonl").read_text().splitlines()]


def test_a_tagger_gives_the_same_entities_for_split_words_and_in_the_pipeline():
    save_byte_level_model("<s> $A </s>")
    draw = random.Random(0)
    sentences = [draw.choices(list(TAGS), k=4) for _ in range(48)]
    rows = [{"text": words, "label": [TAGS[word] for word in words]} for words in sentences]
    names = ["--label-names", "O,B-LOC,I-LOC,B-PER,I-PER"]
    said = predictions_after_training(rows, "--lr", 1e-2, "--epochs", 12, *names, "task.metric=loss")

    tagger = transformers.pipeline("token-classification", "out", aggregation_strategy="simple", device="cpu")
    for row in said[:12]:
        assert row["prediction"] == row["label"]
        found = [(each["entity_group"], each["start"], each["end"]) for each in tagger(" ".join(row["text"]))]
        assert found == [(each["label"], each["start"], each["end"]) for each in row["entities"]]

        encoded = tagger.tokenizer(row["text"], is_split_into_words=True, return_tensors="pt")
        best = tagger.model(**encoded).logits[0].softmax(-1).amax(-1)
        firsts = [encoded.word_ids().index(word) for word, tag in enumerate(row["label"]) if tag != "O"]
        assert best[firsts].tolist() == pytest.approx([each["probability"] for each in row["entities"]], abs=1e-4)


def test_a_pair_is_separated_and_cut_alike_in_training_and_in_the_export():
    save_byte_level_model()
    pairs = [("7", "6543"), ("7654", "3"), ("76" * 9, "5")]
    rows = [{"text": first, "text_pair": second, "label": at} for at, (first, second) in enumerate(pairs)] * 6
    said = predictions_after_training(
        rows, "--lr", 1e-3, "--epochs", 1, "--max-seq-len", 12, "--kind", "classification"
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    assert [tokenizer(*pair).input_ids.index(1) for pair in pairs[:2]] == [1, 4]
    for row, pair in zip(said, pairs, strict=False):
        logits = model(**tokenizer(*pair, truncation=True, return_tensors="pt")).logits
        assert logits.softmax(-1).max().item() == pytest.approx(row["probability"], abs=1e-5)
    assert read_model("out").task_inputs == {"label_type": "integer"}
    assert "other special tokens" in command("export", "run", "again", "--tokenizer", "model", code=2)


def test_a_model_without_a_tokenizer_gets_none_from_elsewhere():
    save_small_modernbert("model")
    Path("rows.jsonl").write_text('{"text": "w5", "label": "a"}\n{"text": "w6", "label": "b"}\n')
    assert "model holds no tokenizer" in command(*FINETUNE, code=2)


def test_a_tasks_own_head_is_built_by_that_task_if_it_is_registered():
    save_byte_level_model()
    base, head = read_model("model"), torch.randn(1, 32)
    weights = {name: x for name, x in base.weights.items() if name.startswith("bert.")} | {"task_head.weight": head}
    stored = StoredModel("", weights, base.config, task="custom", tokenizer_files=base.tokenizer_files)
    stored.task_inputs = {"kind": "another_preference", "margin": 0.5}
    stored.save(Path("judge"))
    with pytest.raises(UserError, match="another_preference, which is not registered"):
        flexbert.load_model("judge")
    command("export", "judge", "copy", "--format", "flexbert")

    source = (ROOT / "examples/task.py").read_text()
    Path("plug_in.py").write_text(source.replace('"preference"', '"another_preference"'))
    runpy.run_path("plug_in.py")
    assert torch.equal(flexbert.load_model("copy").task_head.weight, head)
    assert "--format flexbert" in command("export", "judge", "out", code=2)
