"""Builds the autotuning candidates for one GPU architecture, with no GPU, and prints a line of JSON for each kernel.

It runs the real operations on CPU tensors and intercepts their launches, so what is built is exactly what training
would launch. It needs a process without TRITON_INTERPRET. For every tile at every shape, which takes a while:

    python -m tests.support.build_kernels 90 --shapes base large others --tiles wide
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from flexbert.config.model import FlexBertConfig
from flexbert.convert.huggingface import FIXED_OPTIONS
from flexbert.experiments.workload import SHAPES
from flexbert.kernels import operations as all_operations
from flexbert.kernels.trials import dropout_error
from flexbert.kernels.triton import attention, cross_entropy, glu, norm, rope, stable_adamw

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}
MODERNBERT = FIXED_OPTIONS | {"vocab_size": 50368, "sliding_window": 128, "global_attn_every_n_layers": 3}
MODERNBERT |= {"norm_kwargs": {"bias": False}, "attn_out_dropout_prob": 0.1}
BIASES = {"attn_qkv_bias": True, "mlp_in_bias": True, "norm_kwargs": {}, "loss_kwargs": {"label_smoothing": 0.1}}
CASES = {
    "base": [(SHAPES["base"], torch.bfloat16)],
    "large": [(SHAPES["large"] | {"residual_dtype": "bf16"}, torch.bfloat16)],
    "qk_norm": [(SHAPES["base"] | {"qk_norm": True}, torch.bfloat16)],
    "others": [
        (SHAPES["base"] | BIASES | {"num_attention_heads": 24, "hidden_act": "silu"}, torch.float16),
        (
            SHAPES["base"] | {"num_attention_heads": 6, "normalization": "rmsnorm", "vocab_size": 256_000},
            torch.bfloat16,
        ),
        (SHAPES["base"] | {"num_attention_heads": 6}, torch.float32),
        (SHAPES["base"] | {"attention_layer": "alibi"}, torch.bfloat16),
        (SHAPES["base"] | {"rotary_emb_interleaved": True, "rotary_emb_dim": 32}, torch.float32),
    ],
}


def describe(compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([CUOBJDUMP, "--dump-resource-usage", cubin.name], text=True)
    figures, ptx = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)), compiled.asm["ptx"]
    return {
        "registers": int(figures["REG"]),
        "spilled": int(figures["STACK"]) + int(figures["LOCAL"]),
        "shared": compiled.metadata.shared,
        "multiplies": "tt.dot" in compiled.asm["ttir"],
        "tensor cores": next((each for each in ("tcgen05.mma", "wgmma", "mma.sync") if each in ptx), None),
        "atomics": bool(re.search(r"\s(atom|red)\.global", ptx)),
        "64-bit": bool(re.search(r"arith.muli .*i64|descriptor_store|int_to_ptr", compiled.asm["ttir"])),
    }


def faults(build, architecture):
    checks = {
        "spills": build["spilled"],
        "too much shared memory": build["shared"] > SHARED_BYTES[architecture],
        "no tensor cores": build["multiplies"] and not build["tensor cores"],
        "atomics": build["atomics"],
        "32-bit offsets": not build["64-bit"],
    }
    return [fault for fault, holds in checks.items() if holds]


def main(architecture, shapes, tiles, operations):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    seen, faulty, label, cpu = set(), [], {}, torch.device("cpu")

    def launch(kernel, grid, device, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=grid, **constants)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            build = {**label, "kernel": kernel.__name__, **describe(compiled)}
            faulty.extend(found := faults(build, architecture))
            print(json.dumps({**build, "faults": found}), flush=True)

    with ExitStack() as stack:
        stack.enter_context(patch.object(all_operations, "gpu_generation", lambda device: architecture // 10))
        for module in (attention, cross_entropy, glu, norm, rope, stable_adamw):
            stack.enter_context(patch.object(module, "launch", launch))
        if not operations:
            label.update(shape="any", operation="optimizer", candidate="triton")
            passes = stable_adamw.FusedPasses([torch.ones(4, 8).unbind()])
            passes.update(passes.moments(torch.ones(2), 1e-6), 0.1, 1e-6)
        for shape in shapes:
            for number, (options, dtype) in enumerate(CASES[shape]):
                config = FlexBertConfig(**MODERNBERT | options, use_fa2=False)
                for operation in all_operations.operations_of(config):
                    if operations and operation.name not in operations:
                        continue
                    trial = operation.trial(config, [4], cpu, dtype, rope.Rope())
                    offered = list(operation.candidates(config, cpu, dtype, tiles == "wide").items())
                    for name, candidate in offered[-1:] if tiles == "one" else offered:
                        label.update(shape=f"{shape} {number}", operation=operation.name, candidate=name)
                        if operation.name == "cross_entropy_chunk":
                            logits, smoothing = (
                                torch.empty(3, config.vocab_size, dtype=dtype),
                                config.loss_kwargs.label_smoothing,
                            )
                            candidate.run(logits, torch.zeros(3).int(), 1.0, smoothing, 0.0, True)
                        else:
                            trial.run(candidate.run)
                        if operation.name == "add_norm":
                            dropout_error(candidate.run, config, cpu, dtype)
    return bool(faulty)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int, choices=SHARED_BYTES)
    parser.add_argument("--shapes", nargs="+", default=["base"], choices=CASES)
    parser.add_argument("--tiles", default="usual", choices=["one", "usual", "wide"])
    parser.add_argument("--operations", nargs="+", choices=all_operations.OPERATIONS)
    sys.exit(main(**vars(parser.parse_args())))
