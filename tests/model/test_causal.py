"""The decoder: what each token sees, and its twin in transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

import flexbert
from flexbert.data.collate import Documents, stream_layout
from flexbert.kernels.packing import Packing
from flexbert.model.flops import training_flops
from flexbert.tasks.causal_lm import next_token_targets
from tests.support.models import DEVICE, padded_batch, small_config

needs_the_decoder = pytest.mark.skipif(not hasattr(transformers, "ModernBertDecoderConfig"), reason="needs 4.54")
ALIBI = {"attention_layer": "alibi", "bert_layer": "postnorm"}


def new_decoder(**options):
    torch.manual_seed(0)
    return flexbert.FlexBertForCausalLM(small_config(**{"vocab_size": 96, "init_std": 0.2} | options)).eval()


@pytest.mark.parametrize("options", [{}, ALIBI, {"attention_backend": "triton", "num_hidden_layers": 2}])
@torch.no_grad()
def test_no_token_depends_on_a_later_one_or_on_another_document(options):
    model, packing = new_decoder(**options).to(DEVICE), Packing.of_lengths(torch.tensor([7, 30, 5])).to(DEVICE)
    tokens = torch.arange(5, 47, device=DEVICE)
    changed = tokens.index_fill(0, torch.tensor([20], device=DEVICE), 90)
    differs = (model.bert(tokens, packing) != model.bert(changed, packing)).any(1)
    assert differs.nonzero()[:, 0].tolist() == list(range(20, 37))


def test_the_labels_are_the_next_token_targets_within_each_document():
    layout = stream_layout(np.array([3, 1, 2]))
    arrays = next_token_targets(Documents(np.arange(10, 16), *layout.values(), np.zeros(6, np.uint64), 0.0))
    assert (arrays["target_indices"].tolist(), arrays["labels"].tolist()) == ([0, 1, 4], [11, 12, 15])


def test_its_flops_count_only_the_keys_that_it_sees():
    pairs = sum(min(place, window) + 1 for window in (99, 4, 99) for place in range(30))
    assert training_flops(new_decoder().config, np.array([30]), 0)["attention"] == 12 * 48 * pairs


@needs_the_decoder
@pytest.mark.parametrize("options", [{}, {"tie_word_embeddings": False, "attn_qkv_bias": True, "attn_out_bias": True}])
def test_it_exports_to_transformers_decoder_and_comes_back(tmp_path, options):
    model, (batch, _) = new_decoder(local_attn_rotary_emb_base=30.0, **options), padded_batch([50, 17])
    model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.py"))
    theirs, again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), flexbert.load_model(tmp_path)
    assert type(theirs) is transformers.ModernBertDecoderForCausalLM and again.config.layers == model.config.layers
    real, expected = batch["attention_mask"].bool(), model(**batch).logits
    labels = batch["input_ids"].masked_fill(~real, -100)
    for other in (theirs, again):
        torch.testing.assert_close(other(**batch).logits[real], expected[real], atol=1e-4, rtol=0)
        torch.testing.assert_close(other(**batch, labels=labels).loss, model(**batch, labels=labels).loss)


@needs_the_decoder
@pytest.mark.parametrize("kind", ["CausalLM", "SequenceClassification"])
@pytest.mark.parametrize("stated_window", [None, 6])
def test_it_imports_transformers_decoder(tmp_path, kind, stated_window):
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 2}
    tokens = {f"{role}_token_id": 0 for role in ("pad", "cls", "bos", "sep", "eos")}
    config = transformers.ModernBertDecoderConfig(
        **sizes | tokens, num_hidden_layers=4, local_attention=8, initializer_range=0.3
    )
    torch.manual_seed(0)
    (model_class := getattr(transformers, f"ModernBertDecoderFor{kind}"))(config).save_pretrained(tmp_path)
    if stated_window:
        stored = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(stored | {"sliding_window": stated_window}))
    batch, _ = padded_batch([50, 17])
    ours, theirs = (each(tmp_path)(**batch).logits for each in (flexbert.load_model, model_class.from_pretrained))
    real = batch["attention_mask"].bool() if kind == "CausalLM" else ...
    torch.testing.assert_close(ours[real], theirs[real], atol=1e-4, rtol=0)
