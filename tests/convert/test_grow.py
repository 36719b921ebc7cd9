import json

import pytest
import torch
from safetensors.torch import load_file

from flexbert import FlexBertConfig, FlexBertForMaskedLM
from flexbert.convert.warm_start import grow
from flexbert.errors import UserError
from tests.support.models import small_config

MODES = ["center_weights", "tile_weights_from_edge", "tile_weights_from_middle"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", ["prenorm_glu", "parallel"])
def test_tiling_is_upstreams_and_takes_the_final_norm_too(shared, case, mode):
    folder = shared / "reference/tiling" / case
    small, before, expected = (load_file(folder / f"{name}.safetensors") for name in ("small", "large_before", mode))
    grown = grow(small, before, FlexBertConfig(**json.loads((folder / "config.json").read_text())["large"]), mode)
    for name, tensor in expected.items():
        assert torch.equal(grown[name], tensor) != ("final_norm" in name), name


def weights_of(**options):
    config = small_config(**{"embedding_layer": "absolute_pos", "tie_word_embeddings": False} | options)
    return {name: torch.randn_like(tensor) for name, tensor in FlexBertForMaskedLM(config).state_dict().items()}, config


@pytest.mark.parametrize(("mode", "offset"), list(zip(MODES, [12, 0, 12], strict=True)))
def test_from_two_layers_to_four_with_position_embeddings(mode, offset):
    small, _ = weights_of(num_hidden_layers=2, max_position_embeddings=8)
    large, config = weights_of(num_hidden_layers=4, hidden_size=72, max_position_embeddings=20)
    grown, middle = grow(small, large, config, mode), slice(offset, offset + 48)
    FlexBertForMaskedLM(config).load_state_dict(grown)
    for name in ("bert.final_norm.weight", "bert.embeddings.position_embeddings.weight"):
        assert torch.equal(grown[name][..., middle][:8], small[name][:8])
    keys = grown["bert.encoder.layers.3.attn.Wqkv.weight"][72:144]
    assert torch.equal(keys[middle, middle], small["bert.encoder.layers.1.attn.Wqkv.weight"][48:96])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tie_word_embeddings": True}, "two token tables"),
        ({"hidden_size": 24}, "would shrink"),
        ({"vocab_size": 200}, "one vocab_size"),
        ({"mlp_in_bias": True}, "lacks"),
    ],
)
def test_what_cannot_grow(options, message):
    with pytest.raises(UserError, match=message):
        grow(weights_of()[0], *weights_of(**options), MODES[0])
