"""The attention back ends that are not ours, and which one a model gets."""

import sys
from types import ModuleType

import pytest
import torch

from flexbert.errors import UserError
from flexbert.kernels import operations, sdpa
from flexbert.kernels.attention import FLASH_PACKAGES, AttentionOptions, alibi_slopes, load_flash
from flexbert.kernels.packing import Packing
from flexbert.kernels.reference import QKV, rope, rope_table
from flexbert.kernels.select import choose_kernels
from flexbert.kernels.trials import Trial
from flexbert.model.parts import Attention, Context
from tests import simulated_gpu
from tests.support.models import by_definition, small_config

META = torch.device("meta")


def trial_of(lengths, window, alibi=False, causal=False, device="cpu", dtype=torch.float32, size=8):
    torch.manual_seed(0)
    packing, slopes = Packing.of_lengths(lengths).to(device), alibi_slopes(3).to(device) if alibi else None
    inputs = list(torch.randn(3, sum(lengths), 3, size).to(device, dtype))
    return Trial(inputs, lambda function, *qkv: [function(*qkv, packing, AttentionOptions(window, causal, slopes))])


@pytest.mark.parametrize("attend", [sdpa.sdpa, sdpa._tile_by_tile, sdpa._batched])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("window", "alibi"), [(None, False), (None, True), (1, False), (64, False), (70, True)])
@pytest.mark.parametrize("lengths", [[1], [65, 0, 66], [193, 3, 192, 257]])
def test_sdpa(attend, lengths, window, alibi, causal):
    assert trial_of(lengths, window, alibi, causal).error(attend, by_definition) < 1e-5


@pytest.mark.parametrize("causal", [False, True])
def test_sdpa_with_a_window_wider_than_the_kernels_own_blocks(causal):
    assert trial_of([1900], 600, causal=causal).error(sdpa.sdpa, by_definition) < 1e-5


def test_a_window_scores_a_number_of_pairs_linear_in_length_and_none_across_documents():
    packing = Packing.of_lengths([8192, 100])
    tiles = sdpa._tiles(torch.empty(0), packing.host_cu_seqlens, None, 64, False)
    assert sum((q.stop - q.start) * (k.stop - k.start) for q, k, *_ in tiles) < 192 * 8292
    assert not any(tile.keys.start < 8192 < tile.keys.stop for tile in tiles)


def test_attention_dropout_drops_and_keeps_the_mean():
    q, ones = torch.zeros(400, 2, 8), torch.ones(400, 2, 8)
    mixed = sdpa.sdpa(q, q, ones, Packing.of_lengths([400]), AttentionOptions(8, dropout=0.5))
    assert mixed.std() > 0.1 and mixed.mean() == pytest.approx(1, abs=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*FLASH_PACKAGES, "torch", "sdpa"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("window", "alibi"), [(None, False), (64, False), (None, True)])
def test_each_back_end_on_the_gpu(name, window, alibi, causal):
    config, generation = (
        small_config(attention_layer="alibi" if alibi else "rope"),
        torch.cuda.get_device_capability()[0],
    )
    if name != "sdpa" and (objection := operations.BACKENDS[name].objection(config, generation, torch.bfloat16)):
        pytest.skip(objection)
    if not (attend := sdpa.sdpa if name == "sdpa" else load_flash(name, deterministic=True)):
        pytest.skip(f"{name} is not installed")
    trial = trial_of([700, 1, 129, 64], window, alibi, causal, "cuda", torch.bfloat16, size=64)
    assert trial.error(attend, by_definition) < 2e-2
    assert name == "sdpa" or all(map(torch.equal, trial.run(attend), trial.run(attend)))


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "expected"), [(None, 3), (64, 1)])
def test_sdpa_on_a_gpu_takes_a_few_calls_without_cudnn_or_a_wait(simulate, window, expected):
    trial = trial_of(list(range(1, 520, 13)), window, device="cuda", dtype=torch.float16, size=64)
    simulated_gpu.calls.clear()
    with simulated_gpu.record_waits() as waits:
        trial.run(sdpa.sdpa)
    calls = {name: count for name, count in simulated_gpu.calls.items() if name.endswith("_attention")}
    assert calls == {"_scaled_dot_product_efficient_attention": expected} and not waits


@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "sdpa"), *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("sdpa", "torch", "triton"))],
)
def test_qk_norm(device, backend, monkeypatch):
    """RoPE keeps a head's length, so the plain form may normalize before it."""
    monkeypatch.setenv("SIMULATED_GPU_KERNELS", "interpreter")
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 2e-2)
    config = small_config(qk_norm=True, norm_kwargs={"eps": 0.5}, attention_backend=backend, sliding_window=16)
    if device == "cuda" and backend != "sdpa" and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs an Ampere or later GPU")
    layer, packing = Attention(config, config.layer(1), 1).to(device), Packing.of_lengths([70, 1, 9]).to(device)
    layer.Wo, table = torch.nn.Identity(), rope_table(16, 100.0, 70, torch.device(device))
    kernels = choose_kernels(config, torch.device(device), dtype)

    def ours(x, weight):
        layer.Wqkv.weight = weight
        return layer(x, Context(kernels, packing, table))

    def plain(x, weight):
        q, k, v = (x @ weight.T).unflatten(1, (3, 3, 16)).unbind(1)
        q, k = (each / (each.square().mean(2, keepdim=True) + 0.5).sqrt() for each in (q, k))
        rotated = rope(QKV(torch.cat([q, k, v], 1).flatten(1), torch.nn.Identity(), 3, table, packing.position_ids))
        return by_definition(*rotated, packing, AttentionOptions(8)).flatten(1)

    torch.manual_seed(0)
    inputs = [torch.randn(80, 48).to(device, dtype), (0.3 * torch.randn(144, 48)).to(device, dtype)]
    assert Trial(inputs, lambda run, *inputs: [run(*inputs)]).error(ours, plain) < tolerance
    assert kernels.names["local_attention"].startswith(backend) and not kernels.failures


@pytest.fixture
def install(monkeypatch):
    """Makes the named back ends, and only those, look installed on a GPU of some generation."""

    def install(names, generation, varlen=lambda *arguments, **options: None):
        monkeypatch.setattr(operations, "gpu_generation", lambda device: generation)
        for name, (path, _) in FLASH_PACKAGES.items():
            module = ModuleType(path)
            module.flash_attn_varlen_func = varlen
            monkeypatch.setitem(sys.modules, path, module if name in names else None)

    return install


ALL = ["flash2", "flash3", "flash4"]


@pytest.mark.parametrize(
    ("installed", "generation", "options", "expected"),
    [
        (ALL, 9, {}, "flash3"),
        (ALL, 10, {}, "flash4"),
        (ALL, 8, {}, "flash2"),
        (ALL, 7, {}, "sdpa"),
        ([], 9, {}, "triton"),
        ([], 9, {"kernels": "reference"}, "torch"),
        ([], 9, {"num_attention_heads": 2}, "torch"),
        (ALL, 9, {"attention_probs_dropout_prob": 0.1}, "flash2"),
        ([], 9, {"attention_probs_dropout_prob": 0.1, "deterministic_fa2": True}, "torch"),
        (ALL, 9, {"attention_layer": "alibi"}, "flash2"),
        ([], 9, {"attention_layer": "alibi"}, "triton"),
        ([], 9, {"deterministic_fa2": True}, "triton"),
        (ALL, 9, {"attention_backend": "torch"}, "torch"),
        (ALL, 9, {"attention_backend": "triton", "kernels": "reference"}, "triton"),
        (ALL, 9, {"attention_backend": "sdpa"}, "sdpa"),
        (ALL, 9, {"use_fa2": False}, "triton"),
    ],
)
def test_the_hardware_chooses(install, installed, generation, options, expected, caplog):
    install(installed, generation)
    names = choose_kernels(small_config(**options), META, torch.bfloat16).names
    assert names["attention"].split()[0] == names["local_attention"].split()[0] == expected
    assert f" attention: {expected}" in caplog.text and "atomics" not in caplog.text


@pytest.mark.parametrize(
    ("options", "dtype", "message"),
    [
        ({"attention_backend": "flash2"}, torch.bfloat16, "not installed"),
        ({"attention_backend": "torch"}, torch.float32, "amp_bf16"),
        ({"attention_backend": "triton", "attention_probs_dropout_prob": 0.1}, torch.bfloat16, "no attention dropout"),
    ],
)
def test_a_forced_back_end_that_cannot_run_is_an_error(install, options, dtype, message):
    install([], 9)
    with pytest.raises(UserError, match=message):
        choose_kernels(small_config(**options), META, dtype)


@pytest.mark.parametrize(("shift", "expected"), [(0, "flash2"), (1, "sdpa")])
def test_the_start_up_check_replaces_a_back_end_whose_window_is_off_by_one(install, shift, expected, caplog):
    def varlen(q, k, v, cu_seqlens_q, window_size, **options):
        window = None if window_size[0] < 0 else window_size[0] - shift
        return by_definition(q, k, v, Packing.of_lengths(cu_seqlens_q.diff()), AttentionOptions(window))

    install(["flash2"], 9, varlen)
    config, cpu = small_config(sliding_window=128, kernels="reference"), torch.device("cpu")
    names = choose_kernels(config, cpu, torch.bfloat16).names
    assert (names["attention"], names["local_attention"]) == ("flash2", expected)
    assert ("flash2 failed its check" in caplog.text) == bool(shift)
    if shift:
        with pytest.raises(UserError, match="away from its reference"):
            choose_kernels(config.model_copy(update={"attention_backend": "flash2"}), cpu, torch.bfloat16)
