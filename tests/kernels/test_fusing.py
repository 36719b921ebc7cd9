"""A fused kernel reads a linear layer's weights only where calling the layer could do nothing else."""

import copy

import pytest
import torch
from torch.nn.utils import parametrize

pytest.importorskip("triton")

from flexbert import FlexBertForMaskedLM
from flexbert.kernels.layers import Linear, can_fuse
from tests.support.models import DEVICE, gradients, padded_batch, small_config

pytestmark = [pytest.mark.gpu] if DEVICE.type == "cuda" else []


class Doubling(Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Quantized(torch.Tensor):
    pass


def replace_forward(layer):
    layer.forward = lambda x: 2 * Linear.forward(layer, x)


CHANGES = {
    "subclass": lambda layer: setattr(layer, "__class__", Doubling),
    "forward": replace_forward,
    "hook": lambda layer: layer.register_forward_hook(lambda _, inputs, output: 2 * output),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
    "backward hook": lambda layer: layer.register_full_backward_hook(lambda *unused: None),
    "backward pre-hook": lambda layer: layer.register_full_backward_pre_hook(lambda *unused: None),
    "parametrization": lambda layer: parametrize.register_parametrization(layer, "weight", torch.nn.Tanh()),
    "tensor subclass": lambda layer: layer._parameters.update(weight=layer.weight.as_subclass(Quantized)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_layer_is_not_fused(change):
    layer = Linear(2, 2, False, "in")
    assert can_fuse(layer)
    CHANGES[change](layer)
    assert not can_fuse(layer)


def test_no_layer_is_fused_under_a_global_hook():
    with torch.nn.modules.module.register_module_forward_hook(lambda *unused: None):
        assert not can_fuse(Linear(2, 2, False, "in"))


def test_changed_layers_train_as_doubled_weights_do():
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 16}
    options = {"kernels": "triton", "tie_word_embeddings": False, "decoder_bias": False}
    changed = FlexBertForMaskedLM(small_config(**sizes, **options)).to(DEVICE)
    doubled = copy.deepcopy(changed)
    doubled.config.kernels = "reference"
    layers = {name: layer for name, layer in changed.named_modules() if isinstance(layer, Linear)}
    for (name, layer), change in zip(layers.items(), 2 * ["subclass", "forward", "hook"], strict=True):
        CHANGES[change](layer)
        doubled.get_submodule(name).weight.data *= 2

    batch, labels = padded_batch([13, 6])
    batch = {name: value.to(DEVICE) for name, value in (batch | {"labels": labels}).items()}
    losses = [model(**batch).loss for model in (changed, doubled)]
    sum(losses).backward()
    torch.testing.assert_close(*losses)
    expected = {
        name: grad * (2 if name.removesuffix(".weight") in layers else 1) for name, grad in gradients(doubled).items()
    }
    torch.testing.assert_close(gradients(changed), expected, atol=2e-5, rtol=1e-3)
