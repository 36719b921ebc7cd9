"""Every option of the architecture, against upstream's outputs where we have them."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import flexbert
from flexbert import FlexBertConfig, FlexBertForMaskedLM
from flexbert.config.model import Activation
from tests.conftest import SHARED
from tests.support.models import DEVICE, gradients, padded_batch, small_config

CASES = sorted(path.name for path in (SHARED / "reference/forward").glob("*")) or ["absent"]


@pytest.mark.parametrize("case", CASES)
def test_the_logits_are_upstreams(shared, case):
    folder = shared / "reference/forward" / case
    recorded, model = load_file(folder / "io.safetensors"), flexbert.load_model(folder)
    inputs = {name: recorded[name] for name in ("input_ids", "attention_mask", "token_type_ids") if name in recorded}
    logits = model.to(DEVICE)(**{name: value.to(DEVICE) for name, value in inputs.items()}).logits.cpu()
    difference = logits - recorded.get("logits_without_padding", recorded["logits"])
    assert difference[inputs["attention_mask"].bool() if difference.ndim == 3 else ...].abs().max() < 1e-4

    stored = json.loads((folder / "config.json").read_text())
    if stored["model_name"] == "flex_bert":  # the defaults are upstream's too
        ours = FlexBertConfig(**stored["model_config"]).to_dict()
        worked_out = {"rotary_emb_dim", "norm_kwargs", "loss_kwargs", *stored["model_config"]}
        assert all(
            ours[key] == value for key, value in stored["resolved_config"].items() if key in ours.keys() - worked_out
        )


layers = st.sampled_from(
    [
        *(
            (block, attention, mlp)
            for block in ("prenorm", "postnorm")
            for attention in ("base", "rope", "alibi")
            for mlp in ("mlp", "glu")
        ),
        *(("parallel_prenorm", attention, "parallel_glu") for attention in ("parallel", "rope_parallel")),
    ]
)
SWITCHES = [name for name, field in FlexBertConfig.model_fields.items() if field.annotation is bool]
SWITCHES = sorted(set(SWITCHES) - {"compile_model", "init_small_embedding"})


@given(
    layers,
    layers,
    st.fixed_dictionaries(
        {
            **dict.fromkeys(SWITCHES, st.booleans()),
            "hidden_act": st.sampled_from(Activation.__args__),
            "normalization": st.sampled_from(["layernorm", "triton_rmsnorm"]),
            "embedding_layer": st.sampled_from(["absolute_pos", "sans_pos"]),
            "num_token_types": st.sampled_from([0, 2]),
        }
    ),
)
def test_the_parts_compose_and_every_parameter_is_used(first, rest, options):
    """DDP would hang on a parameter that has no gradient."""
    names = ("bert_layer", "attention_layer", "mlp_layer")
    options |= dict(zip(names, rest, strict=True)) | {
        f"initial_{name}": kind for name, kind in zip(names, first, strict=True)
    }
    model, (batch, labels) = FlexBertForMaskedLM(small_config(**options)).eval(), padded_batch([12, 5])
    model(**batch, labels=labels).loss.backward()
    assert all(gradient is not None and gradient.isfinite().all() for gradient in gradients(model).values())
    torch.testing.assert_close(
        model(**batch).logits[1, :5], model(batch["input_ids"][1:, :5]).logits[0], atol=1e-4, rtol=1e-4
    )


def truncated(cutoff):
    """The standard deviation of a unit normal cut off there."""
    return math.sqrt(
        1 - 2 * cutoff * math.exp(-(cutoff**2) / 2) / math.sqrt(2 * math.pi) / math.erf(cutoff / math.sqrt(2))
    )


@pytest.mark.parametrize(
    ("method", "embedding", "mlp_in", "last_mlp_out", "decoder"),
    [
        ("default", 0.02, 0.02, 0.02, 0.02),
        ("normal", *[0.02 * truncated(2)] * 4),
        ("fan_in", 1 / 16, 1 / 16, 1 / 8, 1 / 16),
        ("kaiming_normal", *(2**0.5 / size for size in (16, 16, 8, 16))),
        ("mitchell", *(truncated(3) / size for size in (16, 16, 8 * 2, 16))),
        ("full_megatron", *(truncated(2) * std for std in (0.02, 0.02, 0.01, 1 / 16))),
    ],
)
def test_each_init_method(method, embedding, mlp_in, last_mlp_out, decoder):
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = FlexBertConfig(**sizes, vocab_size=200, init_method=method, tie_word_embeddings=False, mlp_in_bias=True)
    model = FlexBertForMaskedLM(config)
    mlp = model.bert.blocks[1].mlp
    found = [part.weight.std().item() for part in (model.bert.embeddings.tok_embeddings, mlp.Wi, mlp.Wo, model.decoder)]
    assert found == pytest.approx([embedding, mlp_in, last_mlp_out, decoder], rel=0.03)
    assert not mlp.Wi.bias.any()


def test_small_embeddings():
    weight = FlexBertForMaskedLM(small_config(init_small_embedding=True)).bert.embeddings.tok_embeddings.weight
    assert 0.9e-4 < weight.abs().max() <= 1e-4
