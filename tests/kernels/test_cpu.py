import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from flexbert import FlexBertForMaskedLM
from flexbert.kernels import cpu
from flexbert.model.flops import training_flops
from tests.support.models import gradients, padded_batch, small_config


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_gives_the_same_loss_and_gradients(monkeypatch):
    model, (batch, labels) = FlexBertForMaskedLM(small_config(mlp_in_bias=True)), padded_batch([30, 9])
    monkeypatch.setattr(cpu, "_SMALLEST_MATMUL", 1)
    results = []
    for onednn in (False, True):
        monkeypatch.setattr(cpu, "prefers_onednn", lambda onednn=onednn: onednn)
        model.zero_grad()
        with torch.autograd.profiler.profile() as profile:
            loss = model(**batch, labels=labels).loss
            loss.backward()
        assert any("mkldnn" in event.name for event in profile.function_events) == onednn
        results.append((loss, gradients(model)))
    torch.testing.assert_close(*results)


def test_the_flop_count_matches_torchs_counter():
    config, (batch, labels) = small_config(), padded_batch([30, 9, 3])
    with FlopCounterMode(display=False) as counter:
        FlexBertForMaskedLM(config)(**batch, labels=labels).loss.backward()
    targets = int((labels != -100).sum())
    flops = training_flops(config, np.array([30, 9, 3]), targets)

    local_pairs = sum(abs(i - j) <= 4 for length in (30, 9, 3) for i in range(length) for j in range(length))
    assert flops.pop("attention") == 12 * 48 * (local_pairs + 2 * (30**2 + 9**2 + 3**2))
    spared = 6 * (42 - targets) * (48 * 48 + 3 * 48 * 40)  # after the last attention, only the targets go on
    assert sum(flops.values()) - spared == counter.get_total_flops()  # which does not see inside our attention op
