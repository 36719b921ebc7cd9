"""The memory that a run takes on each device, from the shapes of what it keeps."""

from typing import Any

import numpy as np
import psutil
import torch

from flexbert.config.model import FlexBertConfig, LayerSpec
from flexbert.config.run import RunConfig
from flexbert.data.order.dealing import deal
from flexbert.kernels.cross_entropy import CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS
from flexbert.training.dry_run import cpu_microbatch_size
from flexbert.training.inputs import Inputs
from flexbert.training.modeling import new_model

_FP32 = 4
_MOMENTS = 2  # for each parameter, as in AdamW
_CUDA_CONTEXT = 1e9
_FRAGMENTATION = 1.25  # a CPU's heap against its live tensors, as microbatches of many sizes come and go


class Footprint:
    """`lengths` are those of one full step's samples. The model has only its shapes, and no weights."""

    def __init__(self, config: RunConfig, inputs: Inputs, lengths: np.ndarray, max_seq_len: int, devices: int) -> None:
        self.config, self.devices = config, devices
        self.device = config.device or ("gpu" if torch.cuda.is_available() else "cpu")
        self.product_bytes = 2 if self.device == "gpu" and config.precision != "fp32" else _FP32
        with torch.device("meta"):
            self.parameters = sum(parameter.numel() for parameter in new_model(config, inputs).parameters())
        self.is_hf = bool(inputs.hf_config)
        self.model = _shape_of(inputs.hf_config) if self.is_hf else config.model.architecture

        size = config.device_train_microbatch_size
        if size == "auto":  # on a GPU it takes what is left, so the least that it needs is one row
            size = 1 if self.device == "gpu" else cpu_microbatch_size(config, max_seq_len, devices)
        parts = [part for hand in deal(lengths, devices, size * max_seq_len) for part in hand]
        self.lengths = max((lengths[part].astype(np.int64) for part in parts), key=np.sum)
        self.microbatch_tokens = int(self.lengths.sum())

    @property
    def checkpoint_bytes(self) -> int:
        return _FP32 * self.parameters * (1 + _MOMENTS + bool(self.config.algorithms.ema))

    def memory(self) -> dict[str, int]:
        """In bytes, with their `total`."""
        weights = _FP32 * self.parameters / self._shards()
        parts = {
            "weights": weights * (1 + bool(self.config.algorithms.ema)),
            "gradients": weights,
            "optimizer": weights * _MOMENTS,
            "activations": self._blocks() + self._head(),
        }
        if self.device == "gpu":
            parts["weights"] += 2 * self.parameters * (self.product_bytes == 2) / self._shards()  # autocast's copies
            parts["runtime"] = _CUDA_CONTEXT
        else:  # this process has loaded what a run does
            parts["activations"] *= _FRAGMENTATION
            parts["saving"] = self.checkpoint_bytes if self.config.run_folder else 0
            parts["runtime"] = psutil.Process().memory_info().rss
        rounded = {name: round(size) for name, size in parts.items()}
        return rounded | {"total": sum(rounded.values())}

    def _shards(self) -> int:
        options = self.config.fsdp_config
        if not options or options.sharding_strategy == "NO_SHARD":
            return 1
        if options.data_parallel_shard_degree > 0:
            return min(self.devices, options.data_parallel_shard_degree)
        return max(1, self.devices // abs(options.data_parallel_replicate_degree or 1))

    def _blocks(self) -> float:
        """What they keep for the backward pass, and as much as one of them again while that runs."""
        kept = [self._block(layer) for layer in self.model.layers]
        if self.config.recomputes_blocks:
            inputs = self.microbatch_tokens * self.model.hidden_size * (_FP32 + self.product_bytes)
            return len(kept) * inputs + 2 * max(kept)
        return sum(kept) + max(kept)

    def _block(self, layer: LayerSpec) -> float:
        model, gated = self.model, "glu" in layer.mlp
        streams = 2 * model.hidden_size  # the norms' inputs
        widths, inner = 6, 3 if gated else 2  # the norms' outputs, Q, K, V and attention's output; the MLP's
        scores = 0
        if self.device != "gpu":  # the plain operations keep what the fused kernels work out again
            widths += 2 * bool(layer.rope_dim) + bool(model.attn_out_dropout_prob)
            inner += gated + bool(model.mlp_dropout_prob)
            if model.attention_probs_dropout_prob:
                keys = np.minimum(self.lengths, 3 * max(64, layer.window)) if layer.window else self.lengths
                scores = 3 * model.num_attention_heads * int(self.lengths @ keys)
        products = widths * model.hidden_size + inner * model.intermediate_size
        return self.microbatch_tokens * (_FP32 * streams + self.product_bytes * products) + _FP32 * scores

    def _head(self) -> float:
        """The logits, and the decoder's gradient in the making."""
        if not (corpus := self.config.train_loader.corpus):
            return 0
        vocabulary, width = self.model.vocab_size, self.model.hidden_size
        if self.is_hf:  # all tokens' logits, and their gradient
            return 2 * self.product_bytes * self.microbatch_tokens * vocabulary
        rates = [corpus.mlm_probability, *(change.mlm_probability or 0 for change in corpus.schedule)]
        chunk = GPU_CHUNK_LOGITS if self.device == "gpu" else CPU_CHUNK_LOGITS
        logits = min(chunk, max(rates) * self.microbatch_tokens * vocabulary)
        return self.product_bytes * logits + 2 * _FP32 * vocabulary * width


def _shape_of(hf_config: Any) -> FlexBertConfig:
    """A model of transformers, taken as a BERT of the same sizes."""
    shared = {"vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "attention_probs_dropout_prob"}
    sizes = {key: getattr(hf_config, key) for key in shared if hasattr(hf_config, key)}
    return FlexBertConfig(**sizes, intermediate_size=getattr(hf_config, "intermediate_size", 4 * hf_config.hidden_size))
