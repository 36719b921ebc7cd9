"""What an export gives to those who serve or publish it: ONNX graphs, the config's keys, and the model card."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import flexbert
from flexbert.convert import onnx
from tests.inference.conftest import make_texts
from tests.inference.test_embed import PAIRS
from tests.support.models import padded_batch, save_small_modernbert
from tests.support.project import command

# The fields that text-embeddings-inference's ModernBertConfig cannot do without, and their types.
NEEDED_BY_TEI = {
    int: "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads max_position_embeddings "
    "pad_token_id eos_token_id bos_token_id cls_token_id sep_token_id global_attn_every_n_layers local_attention",
    int | float: "initializer_range initializer_cutoff_factor norm_eps global_rope_theta local_rope_theta "
    "attention_dropout",
    bool: "norm_bias attention_bias",
    str: "hidden_activation classifier_activation",
}


def run_snippet(name):
    (snippet,) = re.findall(r"```python\n(.*?)```", Path(name, "README.md").read_text(), re.S)
    exec(snippet, {})


def test_the_graphs_give_our_logits_at_any_shape_and_the_config_has_what_servers_read(folder):
    assert "onnxruntime" in command("export", "classifier", "out", "--format", "onnx", "--int8")
    inputs, _ = padded_batch([150, 1, 37, 9, 80])
    with torch.no_grad():
        expected = flexbert.load_model("classifier")(**inputs).logits
    for name, tolerance in (("model", 1e-4), ("model_int8", 0.25)):
        session = onnxruntime.InferenceSession(f"out/onnx/{name}.onnx")
        (logits,) = session.run(["logits"], {key: value.numpy() for key, value in inputs.items()})
        assert np.abs(logits - expected.numpy()).max() < tolerance
    assert b"MatMulInteger" in Path("out/onnx/model_int8.onnx").read_bytes()
    assert b".py" not in Path("out/onnx/model.onnx").read_bytes()  # no path of this machine

    config = json.loads(Path("out/config.json").read_text())
    assert all(isinstance(config[key], kind) for kind, keys in NEEDED_BY_TEI.items() for key in keys.split())
    assert config["num_labels"] == 3 and config["layer_norm_eps"] == config["norm_eps"]  # for TEI, and for vLLM
    assert "--format onnx" in command("export", "classifier", "other", "--int8", code=2)


def test_a_graph_that_computes_something_else_is_not_written(folder, monkeypatch):
    monkeypatch.setattr(onnx, "_trace", lambda *arguments: None)
    monkeypatch.setattr(onnx, "_run", lambda *arguments: np.zeros(1))
    assert "nothing was written" in command("export", "classifier", "out", "--format", "onnx", code=1)
    assert not Path("out").exists()


def test_a_card_tells_each_stage_and_the_scores_and_names_no_path(project):
    pretraining = flexbert.train("config.yaml", "max_duration=10ba", "train_loader.num_workers=0")
    rows = [{"text": text, "label": "a|b" if "w5" in text else "<c>"} for text in make_texts(60)]
    tuned = flexbert.finetune(project.folder / "run", rows, out="tuned", epochs=1)
    command("export", "tuned", "out")
    card, best = ModelCard.load("out/README.md"), json.loads(Path("tuned/metrics.json").read_text())
    assert (card.data.pipeline_tag, card.data.base_model) == ("text-classification", None)
    assert f"| 1 | masked\\_lm | 10 | {pretraining.tokens:,} | 32 | data |" in card.text
    assert f"| 2 | classification | 2 | {tuned.tokens:,} | 512 | train-" in card.text
    assert f"| accuracy | {best['accuracy']:.4f} |" in card.text and r"\<c\>, a\|b" in card.text
    assert "from random weights" in card.text and project.folder.name not in card.text
    run_snippet("out")

    command("export", "run", "pretrained")
    assert f"| loss | {project.metrics()[-1]['metrics/eval/loss']:.4f} |" in Path("pretrained/README.md").read_text()
    run_snippet("pretrained")
    flexbert.train("config.yaml", "max_duration=11ba", "train_loader.num_workers=0")
    command("export", "tuned", "later")  # the run has gone on, so its last checkpoint is no longer the first stage
    assert "from run." in Path("later/README.md").read_text() and "masked" not in Path("later/README.md").read_text()


@pytest.mark.parametrize("head", ["Model", "ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice"])
def test_the_snippet_of_each_head_runs(folder, head, capsys):
    shutil.copytree("masked", "model")
    save_small_modernbert("model", getattr(transformers, f"ModernBert{head}"), num_hidden_layers=1)
    command("export", "model", "out")
    run_snippet("out")
    assert capsys.readouterr().out.endswith("\n")


@pytest.mark.parametrize("kind, tag", [("embedding", "sentence-similarity"), ("reranker", "text-ranking")])
def test_the_snippet_of_a_retriever_runs(folder, kind, tag):
    rows = [pair | {"negatives": ["w5"]} for pair in PAIRS]
    flexbert.finetune("masked", rows[4:], rows[:4], out="run", kind=kind, epochs=1)
    command("export", "run", "out")
    card = ModelCard.load("out/README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == ("sentence-transformers", tag) and "ndcg@10" in card.text
    run_snippet("out")
