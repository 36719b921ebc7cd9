"""The FLOPs and bytes of one ModernBERT-base microbatch in bf16, by operation, traced on the meta device.

An operation's bytes are its inputs plus its outputs, each counted once: a floor on its memory traffic. What a fused
product moves beyond a plain one has a line of its own, and counts as outside the products.
"""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import ModernBertConfig

from benchmarks.common import web_lengths
from flexbert import FlexBertForMaskedLM
from flexbert.convert.huggingface import config_from
from flexbert.kernels.packing import Packing
from flexbert.kernels.select import choose_kernels
from flexbert.kernels.triton import attention, cross_entropy, glu, norm, rope
from flexbert.model.flops import training_flops

META, PRODUCTS = torch.device("meta"), "matrix products"
GROUPS = {attention: "attention", rope: "RoPE", norm: "add and norm", glu: "GLU", cross_entropy: "softmax and loss"}


def size_of(*values):
    return sum(leaf.nbytes for leaf in tree_leaves(values) if torch.is_tensor(leaf))


class Traffic(TorchDispatchMode):
    """Counts torch's operations as they are dispatched, and ours as they are launched."""

    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result, name = operation(*arguments, **options or {}), operation.overloadpacket.__name__
        if not operation.is_view and "empty" not in name:
            read = () if name == "new_zeros" else arguments
            self.bytes[PRODUCTS if name.endswith("mm") else "other"] += size_of(read, result)
        return result

    def launch(self, kernel, grid, device, *arguments, **constants):
        group = next(name for module, name in GROUPS.items() if module.__name__ == kernel.fn.__module__)
        moved = size_of(arguments)
        if group == "attention":  # it takes Q, K and V twice; the backward pass counts once, though it has two kernels
            moved = 0 if kernel is attention.attention_dkdv else moved - size_of(arguments[0])
        elif group == "softmax and loss":
            moved *= 3  # it reads the logits twice, and writes over them
        elif kernel in (rope.rope_product, glu.glu_product, glu.glu_product_backward):
            plain = size_of(arguments[: 4 if kernel is glu.glu_product else 3])
            self.bytes[PRODUCTS] += plain
            group, moved = f"{group}, within the products", moved - plain
        self.bytes[group] += moved


def trace(config, lengths, targets, fused):
    with META:
        model = FlexBertForMaskedLM(config)
        sizes = {"input_ids": int(lengths.sum()), "target_indices": targets, "labels": targets}
        inputs = {name: torch.zeros(size, dtype=torch.int32) for name, size in sizes.items()}
    # The meta device has no autocast. This is what it would do: the embedding and the norms stay in fp32.
    for module in (*model.bert.blocks, model.head.dense):
        for linear in filter(lambda each: isinstance(each, torch.nn.Linear), module.modules()):
            linear.bfloat16()
    kernels = choose_kernels(config, META, torch.bfloat16)
    if fused:
        tile = rope.Tile(128, 64, 4, 3)
        kernels = replace(kernels, rope=rope.Rope(tile), glu=glu.GLU(tile, tile))
    model.bert.kernels = lambda: kernels
    packing = Packing.of_lengths(lengths.tolist()).to(META)
    with ExitStack() as stack:
        traffic = stack.enter_context(Traffic())
        for module in GROUPS:
            stack.enter_context(patch.object(module, "launch", traffic.launch))
        model(**inputs, packing=packing).loss.backward()
    return traffic.bytes


def main():
    lengths = np.minimum(web_lengths(1000), 1024).astype(np.int64)
    lengths = lengths[lengths.cumsum() <= 96 * 1024]
    tokens, targets = int(lengths.sum()), int(0.3 * lengths.sum())
    config = config_from(ModernBertConfig().to_dict(), "base")
    print(f"{len(lengths)} documents, {tokens:,} tokens, {targets:,} targets")
    for name, flops in training_flops(config, lengths, targets).items():
        print(f"{name:32}{flops / 1e12:8.2f} TFLOP")
    for residual in ("fp32", "bf16"):
        for fused, dropout in ((True, 0.0), (True, 0.1), (False, 0.0)):
            options = {"residual_dtype": residual, "attn_out_dropout_prob": dropout, "attention_backend": "triton"}
            moved = trace(config.model_copy(update=options), lengths, targets, fused)
            print(f"\nA stream in {residual}, {'fused products' if fused else 'cuBLAS alone'}, dropout {dropout}")
            for name, size in [*moved.most_common(), ("all but the products", moved.total() - moved[PRODUCTS])]:
                print(f"{name:32}{size / 1e9:8.1f} GB")


if __name__ == "__main__":
    main()
