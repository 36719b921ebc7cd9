"""Muon against torch's, NorMuon against its paper, and the groups of layer-wise decay."""

from copy import deepcopy

import optimi
import pytest
import torch

from flexbert import FlexBertForMaskedLM
from flexbert.config.optimization import OptimizerConfig
from flexbert.optim.muon import block_matrices, orthogonalize
from flexbert.optim.optimizer import build_optimizer, update
from tests.support.models import small_config

PARALLEL = {"bert_layer": "parallel_prenorm", "attention_layer": "rope_parallel", "mlp_layer": "parallel_glu"}
ROWS = {"attn.Wqkv": 48, "attn.Wo": 48, "mlp.Wi": 40, "mlp.Wo": 48, "Wqkvff": [48, 48, 48, 40, 40]}  # of each matrix


def new_model(**options):
    torch.manual_seed(0)
    return FlexBertForMaskedLM(small_config(num_hidden_layers=2, **options))


def matrices_in(name, tensor):
    rows = next((rows for end, rows in ROWS.items() if name.endswith(f"{end}.weight")), None)
    return tensor.split(rows) if rows else None


def step(model, optimizer, scale=1.0):
    for parameter in model.parameters():
        parameter.grad = scale * torch.randn_like(parameter) * torch.rand_like(parameter[..., :1])
    update(optimizer, 1.0, cancel=torch.tensor(scale).isnan())


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
@pytest.mark.parametrize("options", [{}, {"mlp_layer": "mlp"}, PARALLEL])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_matrix_moves_as_under_torchs_muon_and_the_rest_as_under_stableadamw(options, dtype):
    """torch orthogonalizes in bf16, as we do on a GPU."""
    model, settings = new_model(**options), {"lr": 0.02, "weight_decay": 0.5}
    start, optimizer = deepcopy(model.state_dict()), build_optimizer(OptimizerConfig(name="muon", **settings), model)
    optimizer.dtype = dtype
    named = dict(model.named_parameters())
    theirs = {
        name: [each.detach().clone() for each in matrices_in(name, whole) or [whole]] for name, whole in named.items()
    }
    muons = [each for name in named if matrices_in(name, named[name]) for each in theirs[name]]
    others = [theirs[name][0] for name in named if not matrices_in(name, named[name])]
    oracles = (
        torch.optim.Muon(muons, adjust_lr_fn="match_rms_adamw", **settings),
        optimi.StableAdamW(others, betas=(0.9, 0.98), eps=1e-6, triton=False, foreach=False, **settings),
    )
    for _ in range(3):
        step(model, optimizer)
        for name, whole in named.items():
            for each, gradient in zip(theirs[name], matrices_in(name, whole.grad) or [whole.grad], strict=True):
                each.grad = gradient.clone()
        for oracle in oracles:
            oracle.step()
    for name, whole in named.items():
        expected = torch.cat(theirs[name])
        error = (whole - expected).norm() / (expected - start[name]).norm()
        assert error < (0.03 if matrices_in(name, whole) else 1e-4), name


def test_normuon_divides_each_row_by_its_running_rms_and_keeps_each_matrix_at_an_rms_of_a_fifth():
    model = new_model()
    optimizer, weight = (
        build_optimizer(OptimizerConfig(name="normuon", lr=0.1), model),
        model.bert.blocks[1].mlp.Wi.weight,
    )
    mean, squares = torch.zeros_like(weight), torch.zeros(80, 1)
    for _ in range(3):
        before = weight.detach().clone()
        step(model, optimizer)
        mean = 0.95 * mean + 0.05 * weight.grad
        orthogonal = orthogonalize((0.95 * mean + 0.05 * weight.grad)[None], (40, 40))[0]
        squares = 0.95 * squares + 0.05 * orthogonal.square().mean(1, keepdim=True)
        halves = [0.2 * half / half.square().mean().sqrt() for half in (orthogonal / squares.sqrt()).chunk(2)]
        torch.testing.assert_close(before - weight, 0.1 * torch.cat(halves), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("name", ["muon", "normuon"])
def test_a_cancelled_step_leaves_no_trace(name):
    results = []
    for scales in ([1, 3], [torch.nan, 1, torch.nan, 3]):
        model = new_model()
        optimizer = build_optimizer(OptimizerConfig(name=name, lr=0.1, weight_decay=0.1), model)
        for scale in scales:
            torch.manual_seed(0 if scale == 1 else 1)
            step(model, optimizer, float(scale))
        results.append(model.state_dict())
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_only_the_blocks_matrices_are_orthogonalized():
    model = new_model(tie_word_embeddings=False, attn_qkv_bias=True)
    expected = {parameter for name, parameter in model.named_parameters() if matrices_in(name, parameter)}
    assert set(block_matrices(model)) == expected and len(expected) == 8


def test_the_rate_decays_from_the_head_down_to_the_embeddings():
    model = new_model(tie_word_embeddings=False)
    config = OptimizerConfig(name="adamw", lr=1, layer_decay=0.5, filter_bias_norm_wd=True, weight_decay=0.1)
    groups = {each: group for group in build_optimizer(config, model).param_groups for each in group["params"]}
    for name, parameter in model.named_parameters():
        rate = 1 / 8 if "embeddings" in name else 1 / 4 if ".0." in name else 1 / 2 if ".1." in name else 1
        assert (groups[parameter]["initial_lr"], groups[parameter]["weight_decay"]) == (
            rate,
            0.1 * (parameter.ndim > 1),
        )
