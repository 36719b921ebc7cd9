"""Exports that bring their own modeling file."""

import ast
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import flexbert
from flexbert.convert import huggingface, modeling_flexbert, remote_code
from flexbert.data.tokenizer import load_tokenizer
from flexbert.model.parts import ACTIVATIONS
from flexbert.tasks.heads import MODELS
from tests.convert.test_export import save
from tests.support.models import padded_batch, small_config
from tests.support.project import command

TRUST = {"trust_remote_code": True}
SWITCHES = "embed_norm final_norm skip_first_prenorm attn_qkv_bias attn_out_bias mlp_in_bias mlp_out_bias decoder_bias"
SWITCHES += " rotary_emb_interleaved tie_word_embeddings head_pred_bias head_pred_norm head_class_norm head_class_bias"
SWITCHES += " qk_norm"
CHOICES = {
    **dict.fromkeys(SWITCHES.split(), (False, True)),
    **dict.fromkeys(["head_pred_act", "head_class_act"], (None, "silu", "prelu")),
    **dict.fromkeys(["rotary_emb_dim", "local_attn_rotary_emb_dim"], (None, 4, 8)),
    "hidden_act": tuple(filter(None, ACTIVATIONS)),
    "normalization": ("rmsnorm", "layernorm"),
    "norm_kwargs": ({}, {"bias": False, "eps": 0.01}, {"elementwise_affine": False}),
    "embedding_layer": ("absolute_pos", "sans_pos"),
    "num_token_types": (0, 2),
    "global_attn_every_n_layers": (-1, 2),
    "local_attn_rotary_emb_base": (-1, 20.0),
    "pooling_type": ("cls", "mean", "max", "last"),
    "target_std": (1.0, 1.5),
    "loss_kwargs": ({}, {"logit_scale": 0.5}),
}
LAYERS = [
    *(
        (block, attention, mlp)
        for block in ("prenorm", "postnorm")
        for attention in ("base", "rope", "alibi")
        for mlp in ("mlp", "glu")
    ),
    *(("parallel_prenorm", attention, "parallel_glu") for attention in ("parallel", "rope_parallel")),
]


@pytest.fixture(autouse=True)
def private_modules(tmp_path, monkeypatch):
    """transformers copies a folder's code into its cache."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))


def random_inputs(task):
    batch, labels = padded_batch([21, 9, 14, 21])
    batch["token_type_ids"] = (torch.arange(21) > 6) * batch["attention_mask"]
    batch = {name: torch.cat([each[:2], each[2:].flip(1)]) for name, each in batch.items()}  # some pad on the left
    real = batch["attention_mask"].bool()
    if task == "multiple_choice":
        return {name: each.view(2, 2, -1) for name, each in batch.items()} | {"labels": torch.tensor([1, 0])}, ...
    if task == "sequence_classification":
        return batch | {"labels": torch.tensor([1, 0, 0, 1])}, ...
    labels = batch["input_ids"].masked_fill(~real | (real.cumsum(1) == 1), -100)
    return batch | {"labels": labels.where(labels < 0, labels % 2)}, real


@pytest.mark.parametrize("task", [name for name in MODELS if name != "encoder"])
@settings(max_examples=15)
@given(st.randoms(use_true_random=False).map(lambda random: random.getrandbits(30)))
@torch.no_grad()
def test_any_architecture_gives_our_logits_and_loss(task, seed):
    torch.manual_seed(seed)

    def pick(values):
        return values[torch.randint(len(values), ())]

    options = {name: pick(values) for name, values in CHOICES.items()}
    for prefix in ("", "initial_"):
        options |= zip([f"{prefix}{part}_layer" for part in ("bert", "attention", "mlp")], pick(LAYERS), strict=True)
    options["causal_mask"] = task == "causal_lm" or (task != "masked_lm" and pick([False, True]))
    ours = MODELS[task](config := small_config(**options)).eval()
    for parameter in ours.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    stored = remote_code.config_for(config, MODELS[task], [], None)
    theirs = getattr(modeling_flexbert, stored["architectures"][0])(modeling_flexbert.FlexBertConfig(**stored)).eval()
    theirs.load_state_dict(
        huggingface.weights_for(ours.state_dict(), config.model_copy(update={"tie_word_embeddings": False}))
    )

    inputs, real = random_inputs(task)
    if task == "question_answering":
        places = torch.tensor([[0, 0], [0, 0], [20, 20], [20, 20]])
        del inputs["labels"]
        found, expected = (
            theirs(**inputs, start_positions=places[:, 0], end_positions=places[:, 1]),
            ours(**inputs, labels=places),
        )
        for ends, logits in zip(expected.logits.unbind(1), (found.start_logits, found.end_logits), strict=True):
            torch.testing.assert_close(logits[real], ends[real], atol=2e-4, rtol=1e-4)
        return torch.testing.assert_close(found.loss, expected.loss, atol=1e-4, rtol=1e-4)
    found, expected = theirs(**inputs), ours(**{name: inputs[name] for name in list(inputs)[:3]})
    torch.testing.assert_close(found.logits[real], expected.logits[real], atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(found.loss, ours(**inputs).loss, atol=1e-4, rtol=1e-4)


def test_the_modeling_file_imports_only_torch_and_transformers():
    nodes = ast.walk(ast.parse(Path(modeling_flexbert.__file__).read_text()))
    names = [
        getattr(each, "module", each.names[0].name) for each in nodes if isinstance(each, ast.Import | ast.ImportFrom)
    ]
    assert {name.split(".")[0] for name in names} == {"typing", "torch", "transformers"}


def test_an_export_opens_in_transformers_is_saved_again_and_comes_back_without_running_its_code(project):
    model, (batch, _) = save(project, normalization="rmsnorm", num_token_types=2), padded_batch([40])
    command("export", "saved", "out")
    assert "trust_remote_code=True" in Path("out/README.md").read_text()
    assert "token_type_ids" in transformers.AutoTokenizer.from_pretrained("out", **TRUST)("w5", "w6")

    theirs = transformers.AutoModelForMaskedLM.from_pretrained("out", **TRUST)
    assert theirs.decoder.weight is theirs.get_input_embeddings().weight
    theirs.save_pretrained("again")
    shutil.copytree("tokenizer", "again", dirs_exist_ok=True)
    Path("again/modeling_flexbert.py").write_text("raise SystemExit('it ran')")
    for other in (theirs, flexbert.load_model("again")):
        torch.testing.assert_close(other(**batch).logits, model(**batch).logits, atol=1e-4, rtol=0)
    assert len(load_tokenizer("again")) == 96

    classifier = transformers.AutoModelForSequenceClassification.from_pretrained("out", num_labels=3, **TRUST)
    torch.testing.assert_close(classifier.head.state_dict(), model.head.state_dict())
    assert classifier.classifier.weight.std().item() == pytest.approx(0.2, rel=0.3)
    classifier.save_pretrained("classifier")
    torch.testing.assert_close(flexbert.load_model("classifier")(**batch).logits, classifier(**batch).logits)


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_decoder_generates(project, use_cache):
    model, text = (
        save(project, normalization="rmsnorm", causal_mask=True, tie_word_embeddings=False),
        torch.arange(5, 17)[None],
    )
    command("export", "saved", "out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out", **TRUST)
    generated = theirs.generate(text, max_new_tokens=4, use_cache=use_cache, eos_token_id=-1)
    assert generated[0, 12:].tolist() == model(generated).logits[0, 11:15].argmax(1).tolist()


@pytest.mark.skipif(not find_spec("sentence_transformers"), reason="needs sentence-transformers")
def test_it_works_in_sentence_transformers(project):
    from sentence_transformers import SentenceTransformer

    model, texts = save(project, normalization="rmsnorm", final_norm=False), ["w5 w9 w7 w30 w8 w6 w5 w5", "w9"]
    command("export", "saved", "out")
    SentenceTransformer("out", device="cpu", **TRUST).save("embedder")
    found = SentenceTransformer("embedder", device="cpu", **TRUST).encode(texts, convert_to_tensor=True)
    rows = [load_tokenizer("tokenizer")(text, return_tensors="pt").input_ids for text in texts]
    expected = torch.cat([model(row, output_hidden_states=True).hidden_states[-1].mean(1) for row in rows])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "option",
    [{"normalization": "rmsnorm"}, {"rotary_emb_dim": 8}, {"attn_out_bias": True}, {"initial_mlp_layer": "mlp"}],
)
def test_the_log_names_what_modernbert_cannot_express(tmp_path, caplog, option):
    flexbert.FlexBertForMaskedLM(small_config(**option)).save_pretrained(tmp_path)
    assert f"cannot express {next(iter(option))}" in caplog.text and (tmp_path / "modeling_flexbert.py").exists()
