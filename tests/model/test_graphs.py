"""CUDA graphs. Without a GPU, a stand-in runs the recorded work again, on the same fixed tensors."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("triton")

from flexbert import FlexBertForSequenceClassification
from flexbert.errors import UserError
from flexbert.model import graphs
from tests.support.models import DEVICE, gradients, padded_batch, small_config

pytestmark = [pytest.mark.gpu] if DEVICE.type == "cuda" else []


class Rerunner:
    def __init__(self, device):
        pass

    def record(self, *passes):
        for work in passes:
            work()
        return passes


@pytest.fixture
def model(monkeypatch):
    torch.manual_seed(0)
    config = small_config(kernels="triton", cuda_graphs=True, num_hidden_layers=2, pooling_type="mean")
    if DEVICE.type == "cpu":
        monkeypatch.setattr(graphs, "Recorder", Rerunner)
        monkeypatch.setattr(graphs, "DEVICES", ["cpu"])
        monkeypatch.setattr(graphs, "FEWEST_TOKENS", 16)
    return FlexBertForSequenceClassification(config).to(DEVICE)


def loss_of(model, lengths):
    batch = padded_batch(lengths)[0] | {"labels": torch.arange(len(lengths)) % 2}
    return model(**{name: value.to(DEVICE) for name, value in batch.items()}).loss


@given(st.integers(1, graphs.MOST_TOKENS))
def test_a_bucket_holds_its_tokens_with_little_padding(tokens):
    size = graphs.bucket_size(tokens)
    assert tokens <= size <= max(graphs.FEWEST_TOKENS, 1.5 * tokens) and graphs.bucket_size(size) == size


def test_replays_train_as_eager_calls_do(model):
    """Across updates, with gradients that add up over microbatches, and with less in a bucket than it last held."""
    eager, scale = copy.deepcopy(model), graphs.FEWEST_TOKENS // 16
    eager.config.cuda_graphs = False
    eager.bert.use_kernels(model.bert.kernels(), DEVICE)
    for step in ([[9, 6], [2, 3]], [[20, 1], [7]]):
        for each in (model, eager):
            each.zero_grad()
            for lengths in step:
                loss_of(each, [scale * length for length in lengths]).backward()
        torch.testing.assert_close(gradients(model), gradients(eager), atol=1e-5, rtol=1e-3)
        for each in (model, eager):
            torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert sorted(model.bert._graphs.buckets) == [16 * scale, 24 * scale] and eager.bert._graphs is None


def test_dropout_follows_the_seed_whether_or_not_the_graph_is_new(model):
    for block in model.bert.blocks:
        block.attn_dropout = 0.3
    losses = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        losses.append(loss_of(model, [5, 3]).item())
    assert losses[0] == losses[1] != losses[2]


def test_a_backward_pass_whose_activations_were_overwritten_is_refused(model):
    first, _ = loss_of(model, [3]), loss_of(model, [4])
    with pytest.raises(UserError, match="cuda_graphs"):
        first.backward()
