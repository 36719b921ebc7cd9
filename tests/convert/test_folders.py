"""Folders as transformers, its Trainer, sentence-transformers and peft save them. Those libraries are the oracles."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import flexbert
from flexbert.convert.read import read_model
from flexbert.convert.warm_start import adopt_weights
from flexbert.data.tokenizer import load_tokenizer, tokenizer_from
from flexbert.errors import UserError
from tests.support.corpus import SPECIALS, write_tokenizer
from tests.support.models import save_small_modernbert, small_config
from tests.support.project import command

IDS = torch.arange(5, 45)[None]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name="model", kind=transformers.ModernBertForMaskedLM, **options):
    write_tokenizer(Path(name))
    return save_small_modernbert(name, kind, **options)


def edit_json(path, **changes):
    """A value of `...` removes its key."""
    content = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def ids_of(name, text):
    return tokenizer_from(read_model(name).tokenizer_files)(text).input_ids


@pytest.mark.parametrize("is_lowercase", [False, True])
def test_a_wordpiece_vocabulary_without_tokenizer_json_is_read(is_lowercase):
    save_small_modernbert("model")
    Path("model/vocab.txt").write_text("\n".join([*SPECIALS, "red", "Red", "fox", "##es"]))
    options = {"tokenizer_class": "BertTokenizer", "do_lower_case": is_lowercase}
    Path("model/tokenizer_config.json").write_text(json.dumps(options))
    assert ids_of("model", "Red foxes") == [2, 5 if is_lowercase else 6, 7, 8, 3]


def test_a_byte_level_vocabulary_without_tokenizer_json_is_read():
    save_small_modernbert("model")
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "a", "b", "Ġ", "ab", "Ġab"]
    Path("model/vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    Path("model/merges.txt").write_text("#version: 0.2\na b\nĠ ab\n", "utf-8")
    options = {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": True}
    Path("model/tokenizer_config.json").write_text(json.dumps(options))
    assert ids_of("model", "ab ba") == [0, 9, 7, 6, 5, 2]


def test_a_tokenizer_config_without_a_vocabulary_is_no_tokenizer():
    save()
    Path("model/tokenizer.json").unlink()
    edit_json("model/tokenizer_config.json", tokenizer_class="BertTokenizer")
    assert "holds no tokenizer" in command("export", "model", "out", code=2)
    with pytest.raises(UserError, match=r"no tokenizer.json or other vocabulary"):
        load_tokenizer("model")


@pytest.mark.parametrize("file", ["vocab.txt", "tokenizer.json"])
def test_a_vocabulary_that_cannot_be_read_is_an_error(file):
    save_small_modernbert("model")
    Path("model", file).write_text("red\nfox\n")
    with pytest.raises(UserError, match="tokenizer 'model'"):
        read_model("model")


def test_weights_without_a_tokenizer_are_not_resized_to_another():
    save_small_modernbert("model")
    stored = read_model("model")
    larger = flexbert.FlexBertForMaskedLM(stored.config.model_copy(update={"vocab_size": 200}))
    with pytest.raises(UserError, match="96 embeddings and holds no tokenizer"):
        adopt_weights(larger, stored, load_tokenizer(str(write_tokenizer(Path("other"), 200))))


def test_two_tables_under_a_tied_config_stay_two():
    theirs = save(tie_word_embeddings=False)
    edit_json("model/config.json", tie_word_embeddings=True)
    command("export", "model", "out")
    for model in (flexbert.load_model("model"), transformers.AutoModelForMaskedLM.from_pretrained("out")):
        torch.testing.assert_close(model(IDS).logits, theirs(IDS).logits, **CLOSE)

    stored = read_model("model")
    tied = flexbert.FlexBertForMaskedLM(stored.config.model_copy(update={"tie_word_embeddings": True}))
    with pytest.raises(UserError, match="tie_word_embeddings to false"):
        adopt_weights(tied, stored, load_tokenizer("model"))


@pytest.mark.parametrize(
    ("saved", "changes"),
    [
        ({"global_attn_every_n_layers": 1}, {"local_attention": -1}),
        ({"global_attn_every_n_layers": 1}, {"global_attn_every_n_layers": -1, "layer_types": ...}),
        ({}, {"local_attention": 9}),
        ({}, {"architectures": ...}),
        ({"local_rope_theta": 160000.0}, {"local_rope_theta": None, "rope_parameters": ...}),
    ],
)
def test_other_ways_to_write_a_config_give_transformers_logits(saved, changes):
    theirs = save(**saved)
    edit_json("model/config.json", **changes)
    torch.testing.assert_close(flexbert.load_model("model")(IDS).logits, theirs(IDS).logits, **CLOSE)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"auto_map": {"AutoModel": "sparse.SparseModel"}}, "auto_map .* sparse.SparseModel"),
        ({"architectures": ["GatedModernBertForMaskedLM"]}, "custom class GatedModernBertForMaskedLM"),
        ({"model_type": "bert", "architectures": ["BertForRanking"]}, "custom class BertForRanking"),
        ({"rope_parameters": {"rope_theta": 500.0}}, "rope_parameters .* not by layer type"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "scales its RoPE"),
        ({"quantization_config": {"load_in_8bit": True}}, "quantized"),
        ({"hidden_activation": "relu2"}, "hidden_activation: relu2"),
        ({"local_attention": -1}, "its local_attention is -1"),
        ({"model_type": ...}, "no model_type"),
        ({"pad_token_id": ...}, "pad_token_id"),
        ({"num_hidden_layers": 3, "layer_types": ...}, "layers.3.* does not describe its weights"),
        ({"tie_word_embeddings": False}, "lacks decoder.weight"),
        ({"architectures": ["ModernBertForTokenClassification"]}, "lacks classifier.weight"),
    ],
)
def test_a_config_that_we_would_misread_is_refused_by_its_own_key(changes, named):
    save()
    edit_json("model/config.json", **changes)
    with pytest.raises(UserError, match=named) as caught:
        flexbert.load_model("model")
    assert "model_config" not in str(caught.value)


def test_a_key_that_only_transformers_acts_on_is_found_by_comparing(monkeypatch):
    save()
    edit_json("model/config.json", doubles_the_mlp=True)
    flexbert.load_model("model")  # neither acts on it
    mlp = transformers.models.modernbert.modeling_modernbert.ModernBertMLP
    monkeypatch.setattr(mlp, "forward", lambda self, x, forward=mlp.forward: 2 * forward(self, x))
    with pytest.raises(UserError, match=r"differ from transformers'.*doubles_the_mlp"):
        flexbert.load_model("model")


def test_half_precision_and_stored_buffers_load_and_export():
    theirs = save().bfloat16()
    theirs.save_pretrained("model")
    weights = load_file("model/model.safetensors") | {"model.layers.0.attn.rotary_emb.inv_freq": torch.ones(8)}
    save_file(weights, "model/model.safetensors", {"format": "pt"})
    command("export", "model", "out")
    theirs = transformers.AutoModelForMaskedLM.from_pretrained("model", torch_dtype=torch.float32)
    torch.testing.assert_close(flexbert.load_model("out")(IDS).logits, theirs(IDS).logits, **CLOSE)


def test_a_path_that_is_not_a_whole_model_says_what_it_is():
    save("work/final")
    assert "work/final" in command("export", "work", "out", code=2)
    assert "Name its folder" in command("export", "work/final/model.safetensors", "out", code=2)
    Path("work/final/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in command("export", "work/final", "out", code=2)
    Path("work/final/model.safetensors").rename("work/final/model.onnx")
    assert "only model.onnx" in command("export", "work/final", "out", code=2)


@pytest.mark.parametrize("family", ["modernbert", "bert"])
def test_a_model_without_a_head_loads_and_exports(family):
    theirs = save(kind=transformers.ModernBertModel)
    if family == "bert":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
        theirs = transformers.BertModel(transformers.BertConfig(vocab_size=96, **sizes), False).eval()
        theirs.save_pretrained("model")
    command("export", "model", "out")
    for model in (flexbert.load_model("model"), transformers.AutoModel.from_pretrained("out")):
        torch.testing.assert_close(model(IDS).last_hidden_state, theirs(IDS).last_hidden_state, **CLOSE)
    if family == "bert":
        with pytest.raises(UserError, match="is a bert model, so its weights do not fit"):
            adopt_weights(flexbert.FlexBertForMaskedLM(small_config()), read_model("model"), load_tokenizer("model"))
    assert load_file("out/model.safetensors").keys() == load_file("model/model.safetensors").keys()


def test_a_sentence_transformers_folder_keeps_its_modules_and_its_lowercasing():
    library = pytest.importorskip("sentence_transformers")
    modules = pytest.importorskip("sentence_transformers.models")
    save(kind=transformers.ModernBertModel)
    parts = [modules.Transformer("model"), modules.Pooling(32, "cls"), modules.Dense(32, 8)]
    library.SentenceTransformer(modules=parts, device="cpu").save("embedder", create_model_card=False)
    edit_json("embedder/sentence_bert_config.json", do_lower_case=True)
    Path("embedder/0_Transformer").mkdir()  # as older versions saved it
    for pattern in ("config.json", "model.safetensors", "tokenizer*", "sentence_bert_config.json"):
        for path in Path("embedder").glob(pattern):
            shutil.move(path, "embedder/0_Transformer")
    listed = json.loads(Path("embedder/modules.json").read_text())
    Path("embedder/modules.json").write_text(json.dumps([listed[0] | {"path": "0_Transformer"}, *listed[1:]]))

    assert ids_of("embedder", "W7 w9") == [2, 7, 9, 3]
    command("export", "embedder", "out")
    expected, found = (
        library.SentenceTransformer(name, device="cpu").encode(["W7 w9"]) for name in ("embedder", "out")
    )
    assert expected.shape == (1, 8) and found == pytest.approx(expected, abs=1e-5)


def test_a_trainers_folder_gives_its_best_checkpoint_or_else_its_newest():
    write_tokenizer(Path("run"))
    models = {step: save_small_modernbert(f"run/checkpoint-{step}", spread=1 / step) for step in (9, 10)}
    torch.testing.assert_close(flexbert.load_model("run")(IDS).logits, models[10](IDS).logits, **CLOSE)
    state = {"best_model_checkpoint": "/before/it/moved/checkpoint-9"}
    Path("run/checkpoint-10/trainer_state.json").write_text(json.dumps(state))
    torch.testing.assert_close(flexbert.load_model("run")(IDS).logits, models[9](IDS).logits, **CLOSE)
    assert ids_of("run", "w7") == [2, 7, 3]


def save_adapter(kind, task_type, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type=task_type, r=2, target_modules=["Wqkv"], init_lora_weights=False)
    adapted = peft.get_peft_model(kind.from_pretrained("base", **options), config).eval()
    adapted.save_pretrained("adapter")
    return adapted


@pytest.mark.parametrize(
    ("kind", "task_type", "options"),
    [
        (transformers.AutoModelForSequenceClassification, "SEQ_CLS", {"num_labels": 3}),
        (transformers.AutoModelForMaskedLM, None, {}),
    ],
)
def test_an_adapter_is_merged_into_its_base(kind, task_type, options):
    save("base")
    adapted = save_adapter(kind, task_type, **options)
    command("export", "adapter", "out")
    for model in (flexbert.load_model("adapter"), kind.from_pretrained("out")):
        torch.testing.assert_close(model(IDS).logits, adapted(IDS).logits, **CLOSE)


def test_an_adapter_gets_no_weights_drawn_at_random():
    save("base", transformers.ModernBertModel)
    save_adapter(transformers.AutoModelForSequenceClassification, "SEQ_CLS")
    with pytest.raises(UserError, match=r"adapter .* has head.dense.weight"):
        read_model("adapter")
    save("base")
    edit_json("adapter/adapter_config.json", target_modules=["Wqkv", "Wi"])
    with pytest.raises(UserError, match=r"adapter .* missing adapter keys"):
        read_model("adapter")
