"""What can be known of the GPU path without a GPU."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from flexbert import FlexBertForMaskedLM
from flexbert.experiments.workload import SHAPES
from flexbert.kernels.packing import Packing
from flexbert.kernels.triton import attention, cross_entropy, glu, norm, rope
from flexbert.training.kernels import compiled_fault
from tests import simulated_gpu
from tests.support.models import DEVICE, gradients, small_config

COMPILER = "inductor" if DEVICE.type == "cuda" and not simulated_gpu.is_active() else "aot_eager"


@pytest.mark.parametrize(("architecture", "instruction"), [(80, "mma.sync"), (90, "wgmma"), (100, "tcgen05.mma")])
def test_each_kernel_builds_without_spills_or_atomics(architecture, instruction):
    """One tile of each. The script itself can build them all."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.build_kernels", str(architecture), "--tiles", "one"]
    command += [] if architecture == 90 else ["--operations", "local_attention", "glu"]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)
    builds = list(map(json.loads, result.stdout.splitlines()))
    assert [build for build in builds if build["faults"]] == [] and result.returncode == 0
    assert sum(build["tensor cores"] == instruction for build in builds) == (9 if architecture == 90 else 5)


def loss_of(model, lengths, device, targets=9):
    inputs = {"input_ids": sum(lengths), "target_indices": targets, "labels": targets}
    inputs = {name: (torch.arange(size, dtype=torch.int32) % 50).to(device) for name, size in inputs.items()}
    return model(**inputs, packing=Packing.of_lengths(lengths).to(device)).loss


def fuse_matmuls(model):
    kernels, tile = model.bert.kernels(), rope.Tile(64, 32, 4, 2)
    fused = replace(kernels, rope=rope.Rope(tile), glu=glu.GLU(tile, tile))
    model.bert.use_kernels(fused, model.decoder.weight.device)


@pytest.fixture
def launches(monkeypatch):
    seen = []

    def launch(kernel, grid, device, first, *arguments, **constants):
        seen.append((kernel.fn.__name__, len(first)))

    for module in (attention, cross_entropy, glu, norm, rope):
        monkeypatch.setattr(module, "launch", launch)
    return seen


def modernbert_base(**options):
    with torch.device("meta"):
        local = {"vocab_size": 50368, "sliding_window": 128, "global_attn_every_n_layers": 3}
        return FlexBertForMaskedLM(small_config(**SHAPES["base"] | local | options)).bfloat16()


def test_modernbert_base_runs_on_the_meta_device_in_bf16(launches):
    """A meta tensor has no values, so any read by the host would raise."""
    model = modernbert_base(attn_out_dropout_prob=0.1, attention_backend="triton")
    fuse_matmuls(model)
    loss = loss_of(model, [1024] * 95 + [700, 324], "meta", targets=29_000)
    loss.backward()

    assert loss.dtype == torch.float32
    assert all(gradient.dtype == torch.bfloat16 for gradient in gradients(model).values())
    everywhere = ["rope_matmul", "attention_forward", "attention_dq", "attention_dkdv"]
    expected = {(name, 98304): 22 for name in everywhere}
    for name in ("glu_matmul", "glu_matmul_backward"):  # the last MLP and three norms see the targets alone
        expected |= {(name, 98304): 21, (name, 29_000): 1}
    for name in ("add_norm_forward", "add_norm_backward"):
        expected |= {(name, 98304): 43, (name, 29_000): 3}
    assert Counter(each for each in launches if "entropy" not in each[0]) == expected


@pytest.mark.parametrize("causal", [False, True])
def test_torchs_flash_attention_gets_the_mask_and_is_deterministic_in_its_backward_pass_alone(causal):
    seen = Counter()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            name, strict = operation.overloadpacket.__name__, torch.are_deterministic_algorithms_enabled()
            if name.startswith("_flash_attention"):
                flag = arguments[8 if name.endswith("forward") else 11]
                seen[name, strict, flag, options.get("window_size_left"), options.get("window_size_right")] += 1
            elif name in ("mm", "embedding_dense_backward"):
                assert strict == (name != "mm")
            return operation(*arguments, **options or {})

    model = modernbert_base(attention_backend="torch", num_hidden_layers=3)
    for block in model.bert.blocks:
        block.attn.causal = causal
    with Watch():
        loss_of(model, [700, 324], "meta").backward()
    passes = [("_flash_attention_forward", False, causal), ("_flash_attention_backward", True, causal)]
    masks = {(64, 0 if causal else 64): 2, (None, None): 1}
    assert seen == {(*each, *mask): count for each in passes for mask, count in masks.items()}


@pytest.mark.parametrize(
    ("device", "backend"),
    [("meta", "triton"), ("meta", "torch"), ("cpu", "auto"), pytest.param("cuda", "triton", marks=pytest.mark.gpu)],
)
def test_compiling_breaks_no_graph_and_never_recompiles(device, backend):
    torch.compiler.reset()
    config = small_config(num_hidden_layers=5, attn_out_dropout_prob=0.1, attention_backend=backend, qk_norm=True)
    model = FlexBertForMaskedLM(config).to(device, torch.float32 if device == "cpu" else torch.bfloat16)
    counter = CompileCounterWithBackend(COMPILER if device == "cuda" else "aot_eager")
    model.bert.compile_blocks(backend=counter, fullgraph=True)

    # The first batch has as many tokens as the model is wide, and is one document, to tempt the compiler.
    loss_of(model, [48], device).backward()
    compiled = counter.frame_count
    for lengths in ([5, 70, 300], [3, 3, 3, 3], [9000, 1] if device == "meta" else [11, 1]):
        loss_of(model, lengths, device, targets=len(lengths) + 3).backward()
    assert counter.frame_count == compiled >= 3


def test_compiled_blocks_run_the_same_kernels_with_the_same_dropout():
    torch.compiler.reset()
    config = small_config(kernels="triton", num_hidden_layers=2, intermediate_size=32, attn_out_dropout_prob=0.2)
    model, results = FlexBertForMaskedLM(config).to(DEVICE), []
    fuse_matmuls(model)
    for _ in range(2):
        torch.manual_seed(0)
        model.zero_grad()
        loss_of(model, [9, 4], DEVICE).backward()
        results.append(gradients(model))
        model.bert.compile_blocks(backend=COMPILER, fullgraph=True)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("kernels", "matmuls", "residual", "stream"),
    [
        ("triton", torch.float16, "fp32", torch.float32),
        ("reference", torch.bfloat16, "fp32", torch.float32),
        ("auto", torch.bfloat16, "bf16", torch.bfloat16),
    ],
)
def test_under_autocast_the_residual_stream_has_the_type_that_is_asked_for(kernels, matmuls, residual, stream):
    model = FlexBertForMaskedLM(small_config(kernels=kernels, num_hidden_layers=2, residual_dtype=residual)).to(DEVICE)
    seen = []
    model.bert.blocks[1].register_forward_hook(lambda block, inputs, outputs: seen.extend(x.dtype for x in outputs))
    exact = loss_of(model, [9, 4], DEVICE)
    with torch.autocast(DEVICE.type, matmuls):
        mixed = loss_of(model, [9, 4], DEVICE)
        assert not model.bert.kernels().failures
    assert seen == [torch.float32, torch.float32, stream, matmuls]
    assert mixed.item() == pytest.approx(exact.item(), abs=3e-2)
    for found, right in zip(
        *(torch.autograd.grad(loss, [*model.parameters()]) for loss in (mixed, exact)), strict=True
    ):
        assert found.dtype == torch.float32 and (found - right).norm() < 0.05 * right.norm()


def test_a_compiler_that_fails_is_named():
    def backend(graph, inputs):
        raise AssertionError("no such kernel on this GPU")

    torch.compiler.reset()
    model = FlexBertForMaskedLM(small_config(num_hidden_layers=1)).to(DEVICE)
    model.bert.compile_blocks(backend=backend)
    assert "no such kernel on this GPU" in compiled_fault(model.bert)


@pytest.mark.parametrize("wrong", [False, True])
def test_a_compiler_that_changes_the_result_is_caught(wrong):
    def backend(graph, inputs):
        return lambda *given: [1.1 * x if wrong else x for x in graph(*given)]

    torch.compiler.reset()
    model = FlexBertForMaskedLM(small_config(num_hidden_layers=1, attn_out_dropout_prob=0.1)).to(DEVICE)
    model.bert.compile_blocks(backend=backend)
    state, fault = torch.get_rng_state(), compiled_fault(model.bert)
    assert ("block 0 is" in fault) if wrong else fault is None
    assert model.bert.training and torch.equal(state, torch.get_rng_state())
    assert all(gradient is None for gradient in gradients(model).values())
