import json
import shutil
import weakref

import pytest
import torch
import transformers

import flexbert
from flexbert import FlexBertForMaskedLM
from flexbert.convert import huggingface, warm_start
from flexbert.convert.read import read_model
from flexbert.convert.stored import StoredModel
from flexbert.convert.warm_start import adopt_weights
from flexbert.data.tokenizer import load_tokenizer, portable_files
from flexbert.errors import UserError
from tests.support.corpus import write_tokenizer
from tests.support.models import padded_batch, small_config
from tests.support.project import command


def save(project, name="saved", **options):
    config = small_config(**{"vocab_size": 96, "init_std": 0.2} | options)
    model = FlexBertForMaskedLM(config).eval()
    files = portable_files(load_tokenizer("tokenizer"))
    StoredModel(name, model.state_dict(), config, tokenizer_files=files).save(project.folder / name)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"rotary_emb_base": 50.0},  # with no local base of its own, upstream's export gave NaN
        {"head_pred_act": "silu", "hidden_act": "gelu_tanh", "local_attn_rotary_emb_base": 20.0},
        {"sliding_window": -1, "global_attn_every_n_layers": -1, "tie_word_embeddings": False, "head_pred_act": None},
    ],
)
def test_an_export_gives_our_logits_in_transformers_and_comes_back(project, options):
    model, (batch, _) = save(project, **options), padded_batch([40])
    command("export", "saved", "out")
    for other in (transformers.AutoModelForMaskedLM.from_pretrained("out"), flexbert.load_model("out")):
        torch.testing.assert_close(other(**batch).logits, model(**batch).logits, atol=1e-4, rtol=1e-4)
    config = json.loads((project.folder / "out/config.json").read_text())
    assert [config[f"{role}_token_id"] for role in ("pad", "cls", "sep")] == [0, 2, 3] and "auto_map" not in config
    assert "already exists" in command("export", "saved", "out", code=2)


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_a_folder_gives_the_weights_that_transformers_loads_and_no_stray_files(project, shard_size):
    model, _ = save(project), save(project, "older")
    for name in ("saved", "older"):
        command("export", name, f"{name}-out")
    transformers.AutoModelForMaskedLM.from_pretrained("saved-out").save_pretrained("copy", max_shard_size=shard_size)
    files = sorted((project.folder / "copy").glob("*.safetensors"))
    for stray in ("model_old.safetensors", "model.fp16.safetensors"):
        shutil.copy("older-out/model.safetensors", f"copy/{stray}")
    torch.testing.assert_close(flexbert.load_model("copy").state_dict(), model.state_dict())
    files[-1].unlink()
    with pytest.raises(UserError, match=f"{files[-1].name} is missing" if files[1:] else "has neither"):
        flexbert.load_model("copy")


def test_our_own_format_opens_with_load_model(project):
    model, (batch, _) = save(project, normalization="rmsnorm"), padded_batch([20])
    command("export", "saved", "out", "--format", "flexbert")
    torch.testing.assert_close(flexbert.load_model("out")(**batch).logits, model(**batch).logits)


def test_an_export_that_fails_its_check_leaves_nothing(project, monkeypatch):
    save(project)
    right = huggingface.config_for
    monkeypatch.setattr(huggingface, "config_for", lambda *given: right(*given) | {"local_rope_theta": 2.0})
    assert "logits differ" in command("export", "saved", "out", code=1)
    assert not list(project.folder.glob("*out*"))


def test_averaging(project):
    first, second, _ = save(project, "a"), save(project, "b"), save(project, "c", hidden_size=24)
    command("average", "a", "b", "--out", "mean")
    mean = {name: (tensor + second.state_dict()[name]) / 2 for name, tensor in first.state_dict().items()}
    torch.testing.assert_close(flexbert.load_model("mean").state_dict(), mean)
    assert "one shape" in command("average", "a", "c", "--out", "other", code=2)
    save(project, "d", num_attention_heads=2)
    assert "num_attention_heads goes from 3 to 2" in command("average", "a", "d", "--out", "other", code=2)


def test_averaging_a_run_leaves_out_step_zero_and_counts_a_linked_checkpoint_once(project):
    flexbert.train("config.yaml", "max_duration=2ba", "save_interval=1ba")
    shutil.copy("run/ep0-ba1-rank0.pt", "run/ep0-ba0-rank0.pt")
    steps = [read_model(f"run/ep0-ba{step}-rank0.pt").weights for step in range(3)]
    mean = {name: (steps[1][name] + steps[2][name]) / 2 for name in steps[0]}
    for out, names in {"of-run": ["run"], "of-files": sorted(map(str, project.folder.glob("run/*.pt")))}.items():
        command("average", *names, "--out", out)
        torch.testing.assert_close(read_model(out).weights, mean, atol=1e-7, rtol=0)


def test_averaging_holds_only_a_few_models_at_once(project, monkeypatch):
    save(project)
    opened, most_alive = [], []

    def read_and_count(name):
        stored = read_model(name)
        opened.append(weakref.ref(stored.weights["decoder.weight"]))
        most_alive.append(sum(each() is not None for each in opened))
        return stored

    monkeypatch.setattr(warm_start, "read_model", read_and_count)
    warm_start.average_models(["saved"] * 10)
    assert len(opened) == 10 and max(most_alive) <= 3


def test_a_changed_vocabulary_keeps_each_tokens_embedding(project):
    old = save(project)
    folder = write_tokenizer(project.folder / "other", size=104)
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(text.replace('"w7"', '"w50 w60"').replace('"w100"', '"w7"'))
    new = FlexBertForMaskedLM(small_config(vocab_size=104))
    adopt_weights(new, read_model("saved"), load_tokenizer("other"))
    before, after = old.decoder.weight, new.decoder.weight
    torch.testing.assert_close(after[[9, 100, 7]], torch.stack([before[9], before[7], before[[50, 60]].mean(0)]))


def test_save_pretrained_writes_a_model_with_its_tokenizer_and_replaces_an_older_one(project):
    model, input_ids = flexbert.train("config.yaml", "max_duration=2ba").model, torch.arange(5, 30)[None]
    model.save_pretrained("saved")
    (project.folder / "saved/README.md").write_text("Mine")
    again = flexbert.load_model("saved")
    again.decoder.bias.data += 1
    again.save_pretrained("saved")
    theirs = transformers.AutoModelForMaskedLM.from_pretrained("saved")
    torch.testing.assert_close(theirs(input_ids).logits, model(input_ids).logits + 1)
    assert len(transformers.AutoTokenizer.from_pretrained("saved")) == 96
    assert (project.folder / "saved/README.md").read_text() == "Mine"


@pytest.mark.parametrize("normalization", ["layernorm", "rmsnorm"])
def test_save_pretrained_takes_any_architecture_with_no_tokenizer(project, normalization):
    config = project.config(f"model.model_config.normalization={normalization}").model.architecture
    model, input_ids = flexbert.FlexBertForSequenceClassification(config).eval(), torch.arange(5, 30)[None]
    model.save_pretrained("saved")
    torch.testing.assert_close(flexbert.load_model("saved")(input_ids).logits, model(input_ids).logits)
