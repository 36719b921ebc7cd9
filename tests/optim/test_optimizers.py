"""Our optimizers against torch-optimi's, torch's and Composer's."""

from copy import deepcopy
from functools import partial

import optimi
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from flexbert import FlexBertForMaskedLM
from flexbert.config.optimization import OptimizerConfig
from flexbert.optim import adamw
from flexbert.optim.groups import parameter_roles
from flexbert.optim.optimizer import LossScale, build_optimizer, update

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SETTINGS = {"lr": 0.05, "betas": (0.9, 0.98), "eps": 1e-6, "weight_decay": 5e-4}


def composers(*given, **named):
    from composer.optim import DecoupledAdamW

    return DecoupledAdamW(*given, **named)


def fused():
    return pytest.importorskip("flexbert.kernels.triton.stable_adamw").FusedPasses


ORACLES = {
    "stableadamw": partial(optimi.StableAdamW, triton=False, foreach=False),
    "decoupled_stableadamw": partial(optimi.StableAdamW, triton=False, foreach=False, decouple_lr=True),
    "adamw": torch.optim.AdamW,
    "decoupled_adamw": composers,
}


@pytest.mark.parametrize(
    ("name", "is_fused"), [*((name, False) for name in ORACLES), ("stableadamw", True), ("decoupled_stableadamw", True)]
)
@settings(max_examples=6, phases=[Phase.generate])
@given(st.lists(st.sampled_from([1, 7, 4096, 4097, 9000]), min_size=1, max_size=3), st.integers(0, 99))
def test_steps_are_the_oracles_and_a_cancelled_one_leaves_no_trace(name, is_fused, sizes, seed):
    torch.manual_seed(seed)
    ours = torch.nn.ParameterList([torch.randn(size) for size in sizes]).to(DEVICE)
    theirs = deepcopy(ours)
    optimizer, oracle = build_optimizer(OptimizerConfig(name=name, **SETTINGS), ours), ORACLES[name](theirs, **SETTINGS)
    optimizer.passes = fused() if is_fused else adamw.PlainPasses
    for share, size in ((1, torch.nan), (0, 1), (1, 1e-7), (0.5, 30), (1, torch.inf), (0.2, 1)):
        cancel, before = ~torch.tensor(size, device=DEVICE).isfinite(), deepcopy(ours.state_dict())
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = size * torch.randn_like(mine)
            other.grad = mine.grad.clone()
        update(optimizer, share, cancel)
        if cancel:
            torch.testing.assert_close(ours.state_dict(), before, rtol=0, atol=0)
        else:
            oracle.param_groups[0]["lr"] = share * SETTINGS["lr"]
            oracle.step()
            torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=2e-6)


def test_the_fused_step_makes_as_many_launches_for_many_tensors_as_for_one(monkeypatch):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            calls.append(operation.__name__)
            return operation(*arguments, **options or {})

    passes, counts = fused(), []
    monkeypatch.setattr(f"{passes.__module__}.launch", lambda kernel, *given, **named: calls.append("triton"))
    for tensors in (1, 50):
        calls, parameters = [], [torch.nn.Parameter(torch.ones(9, device=DEVICE)) for _ in range(tensors)]
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        optimizer = adamw.StableAdamW(parameters, lr=0.1, passes=passes)
        optimizer.step()
        calls.clear()
        with Counting():
            optimizer.step()
        counts.append(len(calls))
        assert calls.count("triton") == 2 and not any("_local_scalar" in call for call in calls)
    assert counts[0] == counts[1]


def test_the_fused_step_is_checked_before_use(monkeypatch):
    adamw.check_passes(fused(), DEVICE)
    monkeypatch.setattr(fused(), "update", lambda *given: None)
    with pytest.raises(AssertionError):
        adamw.check_passes(fused(), DEVICE)


def test_a_role_may_have_its_own_rate_and_decay(project):
    groups = "optimizer.groups={embedding: {lr: 0.03, weight_decay: 0}, bias: {lr: 1e-4}}"
    config = project.config(groups)
    model = FlexBertForMaskedLM(config.model.architecture)
    roles = parameter_roles(model)
    by_name = {name: roles[parameter] for name, parameter in model.named_parameters()}
    assert by_name["bert.embeddings.tok_embeddings.weight"] == "embedding" and by_name["decoder.bias"] == "bias"
    assert by_name["bert.encoder.layers.1.mlp.Wi.weight"] == "matrix" and by_name["head.dense.weight"] == "head"
    assert by_name["bert.final_norm.weight"] == "norm"

    found = [
        ({roles[each] for each in group["params"]}, group["initial_lr"], group["max_lr"], group["weight_decay"])
        for group in build_optimizer(config.optimizer, model).param_groups
    ]
    assert found == [
        ({"norm"}, 3e-3, 3e-3, 0),
        ({"matrix", "head"}, 3e-3, 3e-3, 1e-5),
        ({"embedding"}, 0.03, 0.03, 0),
        ({"bias"}, 1e-4, 1e-4, 0),
    ]


def test_an_objectives_own_vectors_are_spared_from_decay_and_have_their_roles():
    model, head = torch.nn.Linear(4, 4), torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 2))
    config = OptimizerConfig(name="adamw", filter_bias_norm_wd=True, groups={"head": {"lr": 0.5}}, **SETTINGS)
    groups = build_optimizer(config, model, head).param_groups
    settings = {each: (group["lr"], group["weight_decay"]) for group in groups for each in group["params"]}
    assert [settings[each] for each in head.parameters()] == [(0.05, 0), (0.05, 0), (0.5, 5e-4), (0.05, 0)]


@given(st.lists(st.booleans(), max_size=30))
def test_the_loss_scale_moves_as_torchs_does(overflows):
    ours, theirs = LossScale(torch.device("cpu"), enabled=True), torch.amp.GradScaler("cpu", growth_interval=3)
    ours.GROWTH_INTERVAL = 3
    optimizer = torch.optim.SGD([parameter := torch.nn.Parameter(torch.ones(()))], lr=0)
    for overflowed in overflows:
        optimizer.zero_grad()
        theirs.scale(parameter * (torch.inf if overflowed else 1)).backward()
        theirs.step(optimizer)
        theirs.update()
        ours.update(torch.tensor(overflowed))
        assert ours.state_dict() == theirs.state_dict()
