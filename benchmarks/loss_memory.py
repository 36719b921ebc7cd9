"""The loss's peak memory at a vocabulary of 256,000 and 8,192 targets, fused and not.

The unfused form needs 25 GB, so both are traced on the meta device, which takes the GPU's chunks:
every tensor is counted while it lives. A smaller real run on the CPU checks that count.
"""

import weakref

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flexbert.experiments.bench import peak_bytes
from flexbert.kernels.cross_entropy import cross_entropy_chunk, linear_cross_entropy
from flexbert.kernels.triton.cross_entropy import BLOCKS, CrossEntropyChunk

VOCABULARY, WIDTH = 256_000, 768


class LiveBytes(TorchDispatchMode):
    def __init__(self, existing):
        super().__init__()
        self.sizes = {id(tensor.untyped_storage()): 0 for tensor in existing}
        self.peak = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def unfused(hidden, weight, bias, labels):
    return F.cross_entropy(F.linear(hidden, weight.to(hidden.dtype), bias.to(hidden.dtype)).float(), labels)


def peak_gb(loss, targets, device, dtype):
    hidden = torch.zeros(targets, WIDTH, device=device, dtype=dtype, requires_grad=True)
    weight, bias = (
        torch.zeros(shape, device=device, requires_grad=True) for shape in [(VOCABULARY, WIDTH), VOCABULARY]
    )
    inputs = (hidden, weight, bias, torch.zeros(targets, dtype=torch.long, device=device))
    if device == "cpu":
        return peak_bytes(lambda: loss(*inputs).backward(), torch.device("cpu")) / 1e9
    with LiveBytes(inputs) as live:
        loss(*inputs).backward()
    return live.peak / 1e9


def fused_by(kernel):
    return lambda *inputs: linear_cross_entropy(*inputs, kernel=kernel).loss


def main():
    for dtype, kernel in ((torch.bfloat16, CrossEntropyChunk(*BLOCKS[0])), (torch.float32, cross_entropy_chunk)):
        ours, theirs = (peak_gb(loss, 8192, "meta", dtype) for loss in (fused_by(kernel), unfused))
        print(f"traced, {dtype}: fused {ours:.2f} GB, unfused {theirs:.2f} GB, ratio {ours / theirs:.3f}")
    print(f"measured on the CPU, fused: {peak_gb(fused_by(cross_entropy_chunk), 8192, 'cpu', torch.float32):.2f} GB")
    traced, measured = (peak_gb(unfused, 1024, device, torch.float32) for device in ("meta", "cpu"))
    print(f"check, unfused at 1,024 targets: traced {traced:.2f} GB, measured {measured:.2f} GB")


if __name__ == "__main__":
    main()
