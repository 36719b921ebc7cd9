import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import flexbert
from flexbert import FlexBertForMaskedLM, FlexBertForSequenceClassification
from flexbert.errors import UserError
from tests.support.models import DEVICE, gradients, padded_batch, small_config


def test_a_document_is_unaffected_by_its_neighbours_and_by_padding():
    model, (batch, _) = FlexBertForMaskedLM(small_config()).eval(), padded_batch([70, 3, 20])
    together = model(**batch).logits
    torch.testing.assert_close(together[2, :20], model(batch["input_ids"][2:, :20]).logits[0])
    left_padded = model(**{name: value.roll(50, 1)[2:] for name, value in batch.items()}).logits
    torch.testing.assert_close(left_padded[0, 50:], together[2, :20])
    assert not together[1, 3:].any()


@pytest.mark.parametrize("pooling", ["cls", "mean", "max"])
def test_pooling_leaves_padding_out(pooling):
    model = FlexBertForSequenceClassification(small_config(pooling_type=pooling)).eval()
    batch, _ = padded_batch([30, 4])
    torch.testing.assert_close(model(**batch).logits[1], model(batch["input_ids"][1:, :4]).logits[0])


def test_the_loss_is_the_mean_over_targets():
    model, (batch, labels) = FlexBertForMaskedLM(small_config()).eval(), padded_batch([30, 9])
    expected = F.cross_entropy(model(**batch).logits.flatten(0, 1), labels.flatten())
    torch.testing.assert_close(model(**batch, labels=labels).loss, expected)


def test_with_no_targets_the_loss_is_zero_and_every_parameter_has_a_gradient():
    model, (batch, labels) = FlexBertForMaskedLM(small_config()), padded_batch([5])
    loss = model(**batch, labels=torch.full_like(labels, -100)).loss
    loss.backward()
    assert loss == 0 and all(not gradient.any() for gradient in gradients(model).values())


def test_gradient_checkpointing_changes_nothing():
    model, (batch, labels) = FlexBertForMaskedLM(small_config(attn_out_dropout_prob=0.2)), padded_batch([30, 9])
    results = []
    for model.bert.gradient_checkpointing in (False, True):
        torch.manual_seed(0)
        model.zero_grad()
        model(**batch, labels=labels).loss.backward()
        results.append(gradients(model))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bert_layer": "postnorm"},
        {"bert_layer": "parallel_prenorm", "attention_layer": "rope_parallel", "mlp_layer": "parallel_glu"},
    ],
)
def test_dropping_the_other_rows_after_the_last_attention_changes_nothing(options):
    model, (batch, labels) = FlexBertForMaskedLM(small_config(**options)), padded_batch([30, 9])
    rows, results = [], []
    model.bert.blocks[-1].mlp.register_forward_hook(lambda mlp, inputs, output: rows.append(len(output)))
    for all_rows in (False, True):
        model.zero_grad()
        model(**batch, labels=labels, output_hidden_states=all_rows).loss.backward()
        results.append(gradients(model))
    assert rows == [(labels != -100).sum(), 39]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kernels", ["reference", "triton"])
def test_a_layer_that_wraps_a_projection_is_called_and_not_fused_away(kernels):
    """As LoRA's does, it shows the weight of the layer inside."""

    class Doubled(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.weight, self.bias = inner, inner.weight, None

        def forward(self, x):
            return 2 * self.inner(x)

    model = FlexBertForMaskedLM(small_config(kernels=kernels, num_hidden_layers=1)).to(DEVICE)
    wrapped, input_ids = copy.deepcopy(model), torch.arange(5, 14, device=DEVICE)[None]
    for name in ("attn.Wqkv", "mlp.Wo"):
        model.bert.blocks[0].get_submodule(name).weight.data *= 2
        wrapped.bert.blocks[0].set_submodule(name, Doubled(wrapped.bert.blocks[0].get_submodule(name)))
    wrapped.bert.use_kernels(model.bert.kernels(), DEVICE)
    torch.testing.assert_close(wrapped(input_ids).logits, model(input_ids).logits)


def test_a_change_of_the_rope_base_takes_effect_at_once():
    model, (batch, _) = FlexBertForMaskedLM(small_config()), padded_batch([30])
    other = FlexBertForMaskedLM(small_config(rotary_emb_base=10.0))
    other.load_state_dict(model.state_dict())
    assert not torch.allclose(model(**batch).logits, other(**batch).logits)
    model.config.rotary_emb_base = 10.0
    assert torch.equal(model(**batch).logits, other(**batch).logits)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_loading_runs_no_code_from_the_file(tmp_path):
    torch.save({"state": {"model": {}, "extra": Payload(tmp_path / "ran")}}, tmp_path / "model.pt")
    with pytest.raises(UserError, match="could run code"):
        flexbert.load_model(tmp_path / "model.pt")
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    with pytest.raises(UserError, match="not a checkpoint"):
        flexbert.load_model(tmp_path / "plain.pt")
    assert not (tmp_path / "ran").exists()
