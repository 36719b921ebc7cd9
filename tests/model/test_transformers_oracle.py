import inspect
import textwrap

import pytest
import torch
import transformers

import flexbert
from flexbert.convert.huggingface import weights_from
from flexbert.kernels.autotune import autotune_kernels
from tests.support.models import DEVICE, gradients, padded_batch, save_small_modernbert

CLOSE = {"atol": 1e-4, "rtol": 1e-4} if DEVICE.type == "cuda" else {}  # a GPU sums in another order


@torch.no_grad()
def test_modernbert_base_gives_transformers_logits(modernbert_base):
    source = inspect.getsource(textwrap)
    tokenizer = transformers.AutoTokenizer.from_pretrained(modernbert_base)
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(modernbert_base)
    ours = flexbert.load_model("answerdotai/ModernBERT-base")

    # A text at a time: these weights magnify rounding, so that padding alone moves transformers' own logits.
    for text in (source[:1200], source[3000:3900]):
        input_ids = tokenizer(text, return_tensors="pt").input_ids
        assert input_ids.numel() > 140  # longer than the window
        assert (ours(input_ids).logits - theirs(input_ids).logits).abs().max() < 1e-3

    batch = tokenizer([source[:300], "Paris is the [MASK] of France."], padding=True, return_tensors="pt")
    logits = ours(batch.input_ids, batch.attention_mask).logits
    assert tokenizer.decode(logits[batch.input_ids == tokenizer.mask_token_id].argmax(-1)) == " capital"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "attention_bias": True,
            "mlp_bias": True,
            "norm_bias": True,
            "classifier_bias": True,
            "tie_word_embeddings": False,
        },
    ],
)
def test_the_loss_and_gradients_agree(tmp_path, options):
    theirs, ours = save_small_modernbert(tmp_path, **options), flexbert.load_model(tmp_path)
    batch, labels = padded_batch([150, 1, 37, 5, 64])
    on_device = {name: value.to(DEVICE) for name, value in (batch | {"labels": labels}).items()}
    losses = [ours.to(DEVICE)(**on_device).loss.cpu(), theirs(**batch, labels=labels).loss]
    sum(losses).backward()

    torch.testing.assert_close(*losses, **CLOSE)
    expected = weights_from(gradients(theirs), ours.config)
    for name, gradient in gradients(ours).items():
        torch.testing.assert_close(gradient.cpu(), expected[name], atol=CLOSE.get("atol", 1e-5), rtol=1e-3)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_a_classifier_agrees(tmp_path, pooling):
    kind = transformers.ModernBertForSequenceClassification
    theirs = save_small_modernbert(tmp_path, kind, num_labels=3, classifier_pooling=pooling)
    batch = padded_batch([20, 3, 9])[0] | {"labels": torch.tensor([2, 0, 1])}
    found = flexbert.load_model(tmp_path).to(DEVICE)(**{name: value.to(DEVICE) for name, value in batch.items()})
    expected = theirs(**batch)
    torch.testing.assert_close((found.logits.cpu(), found.loss.cpu()), (expected.logits, expected.loss), **CLOSE)


@pytest.mark.parametrize("kind", [transformers.ModernBertForMaskedLM, transformers.ModernBertForSequenceClassification])
def test_the_hidden_states_are_the_embeddings_output_and_then_each_blocks(tmp_path, kind):
    theirs, (batch, _) = save_small_modernbert(tmp_path, kind), padded_batch([20, 3, 9])
    expected, real = [], batch["attention_mask"].bool()
    for part in (theirs.model.embeddings, *theirs.model.layers[:-1], theirs.model.final_norm):
        part.register_forward_hook(lambda part, inputs, out: expected.append(out[0] if isinstance(out, tuple) else out))
    logits = theirs(**batch).logits

    ours, batch = flexbert.load_model(tmp_path).to(DEVICE), {name: value.to(DEVICE) for name, value in batch.items()}
    found = ours(**batch, output_hidden_states=True)
    assert len(found.hidden_states) == 5 and ours(**batch).hidden_states is None
    for state, right in zip(found.hidden_states, expected, strict=True):
        torch.testing.assert_close(state.cpu(), right * real[..., None], atol=1e-4, rtol=1e-4)
    right = theirs.model(**{name: value.cpu() for name, value in batch.items()}).last_hidden_state
    torch.testing.assert_close(found.last_hidden_state.cpu()[real], right[real], atol=1e-4, rtol=1e-4)
    rows = real if logits.ndim == 3 else ...
    torch.testing.assert_close(found.logits.cpu()[rows], logits[rows], atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("residual", "dtype"), [("fp32", torch.bfloat16), ("bf16", torch.bfloat16), ("fp32", torch.float16)]
)
def test_the_autotuned_kernels_give_transformers_gradients(tmp_path, residual, dtype):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "local_attention": 128}
    theirs, loaded = save_small_modernbert(tmp_path, spread=0.03, **sizes), flexbert.load_model(tmp_path)
    ours = flexbert.FlexBertForMaskedLM(loaded.config.model_copy(update={"residual_dtype": residual})).to(DEVICE)
    ours.load_state_dict(loaded.state_dict())
    batch, labels = padded_batch(lengths := [700, 1, 129, 64])
    kernels = autotune_kernels(ours.config, DEVICE, dtype, lengths).kernels
    assert not kernels.failures and not {"sdpa", "reference"} & set(kernels.names.values())
    ours.bert.use_kernels(kernels, DEVICE)

    with torch.autocast("cuda", dtype):
        loss = ours(**{name: value.to(DEVICE) for name, value in (batch | {"labels": labels}).items()}).loss
    (256 * loss).backward()
    theirs(**batch, labels=labels).loss.backward()
    expected = weights_from(gradients(theirs), ours.config)
    for name, gradient in gradients(ours).items():
        assert (gradient.cpu() / 256 - expected[name]).norm() < 0.05 * expected[name].norm(), name
