"""The arithmetic of a training step, for MFU. Only matmuls count, and only over real tokens.

As is usual, this is the model's count: it takes no credit away for the rows that the last block skips.
"""

from collections import Counter

import numpy as np
import torch

from flexbert.config.model import FlexBertConfig

# In 16 bits, and in fp32 without tensor cores. The first name that fits counts.
_TERAFLOPS = {
    "h200": (989.5, 67), "h100 pcie": (756.5, 51), "h100 80gb hbm3": (989.5, 67), "a100": (312, 19.5),
    "a10": (125, 31.2), "v100-sxm": (125, 15.7), "v100-pcie": (112, 14), "t4": (65, 8.1),
}  # fmt: skip


def training_flops(config: FlexBertConfig, lengths: np.ndarray, targets: int) -> dict[str, float]:
    """Return the matmul FLOPs of a forward and backward pass, by operation, for documents of these `lengths`.

    Each multiply-add of the forward pass counts as 6. `targets` is the number of tokens that the decoder predicts.
    """
    width = config.hidden_size
    tokens = int(lengths.sum())
    layers = config.layers
    pairs = {window: int(_attended_pairs(config, lengths, window).sum()) for window in {each.window for each in layers}}
    mlp_matrices = sum(3 if "glu" in layer.mlp else 2 for layer in layers)
    multiply_adds = {
        "attention projections": tokens * len(layers) * 4 * width * width,
        "attention": sum(pairs[layer.window] for layer in layers) * 2 * width,
        "MLP": tokens * mlp_matrices * width * config.intermediate_size,
        "head and decoder": targets * width * (width + config.vocab_size),
    }
    return {operation: 6.0 * count for operation, count in multiply_adds.items()}


def document_costs(config: FlexBertConfig, lengths: np.ndarray) -> np.ndarray:
    """Return each document's forward multiply-adds in the blocks, divided by hidden_size, for load balancing."""
    layers = config.layers
    mlp_matrices = sum(3 if "glu" in layer.mlp else 2 for layer in layers)
    per_token = len(layers) * 4 * config.hidden_size + mlp_matrices * config.intermediate_size
    windows = Counter(layer.window for layer in layers)
    pairs = sum(count * _attended_pairs(config, lengths, window) for window, count in windows.items())
    return per_token * lengths.astype(np.int64) + 2 * pairs


def _attended_pairs(config: FlexBertConfig, lengths: np.ndarray, window: int | None) -> np.ndarray:
    """Return the number of (query, key) pairs in each document, under the sliding `window` and any causal mask."""
    lengths = lengths.astype(np.int64)
    beyond = np.zeros_like(lengths) if window is None else np.maximum(lengths - window, 1)
    both_ways = lengths * lengths - beyond * (beyond - 1)
    return (both_ways + lengths) // 2 if config.causal_mask else both_ways


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """Return the GPU's dense FLOP/s from its data sheet, or None if unknown. For fp32 that is without tensor cores."""
    name = torch.cuda.get_device_name(device).lower() if device.type == "cuda" else ""
    half, full = next((rates for gpu, rates in _TERAFLOPS.items() if gpu in name), (0, 0))
    return 1e12 * (full if dtype == torch.float32 else half) or None
