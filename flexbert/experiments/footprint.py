"""Estimating a run's memory on each device, from the shapes of the tensors that it keeps."""

from typing import Any

import numpy as np
import psutil
import torch

from flexbert.config.model import FlexBertConfig, LayerSpec
from flexbert.data.order.dealing import TOLERANCE, deal
from flexbert.kernels.cross_entropy import CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS
from flexbert.model.encoder import encoders_in
from flexbert.optim.groups import freeze_for_good
from flexbert.training.memory import HEADROOM, auto_limit, most_rows_within, state_bytes, update_bytes
from flexbert.training.modeling import cost_model, new_model
from flexbert.training.resolve import Inputs

_FP32 = 4
_CUDA_CONTEXT = 0.5e9
_FRAGMENTATION = 1.25  # a CPU's heap against its live tensors, as microbatches of many sizes come and go


class Footprint:
    """The memory and disk that a run needs. The model is built on the meta device, without weights.

    Args:
        inputs: The run's config, task and data.
        lengths: The lengths of one full step's documents.
        max_seq_len: The tokens in a row of a microbatch.
        devices: The number of ranks.
    """

    def __init__(self, inputs: Inputs, lengths: np.ndarray, max_seq_len: int, devices: int) -> None:
        config = inputs.config
        self.config, self.devices = config, devices
        self.device = config.device or ("gpu" if torch.cuda.is_available() else "cpu")
        self.matmul_bytes = 2 if self.device == "gpu" and config.precision != "fp32" else _FP32
        self.is_hf = bool(inputs.hf_config)
        self.architecture = _as_bert(inputs.hf_config) if self.is_hf else config.model.architecture
        with torch.device("meta"):
            model = new_model(inputs)
        added_layers = [layer for encoder in encoders_in(model)[1:] for layer in encoder.config.layers]
        self.layers = [*self.architecture.layers, *added_layers]
        freeze_for_good(model, config.optimizer.freeze)
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        self._state, self._update_bytes = state_bytes(config, model, devices), update_bytes(config, model)
        whole = state_bytes(config, model, ranks=1)
        self.checkpoint_bytes = whole["weights"] + whole["optimizer"]
        self._own_gradients = whole["gradients"] // self._shards
        if frozen := inputs.task.frozen_bytes():
            self._state["teacher"] = frozen

        cost_of = cost_model(config)
        tokens = self._microbatch_size(max_seq_len) * max_seq_len
        hands = deal(lengths, devices, tokens, cost_of(lengths) if cost_of else None)
        self._accumulates = len(hands[0]) > 1
        self.lengths = max((lengths[part].astype(np.int64) for hand in hands for part in hand), key=np.sum)
        if self._accumulates and config.train_loader.batch_size_warmup_tokens:  # some batch on the way fills them
            self.lengths = _full_microbatch(tokens, max_seq_len)
        self.microbatch_tokens = int(self.lengths.sum())

    def memory(self) -> dict[str, int]:
        """Return the bytes on each device at the peak of a step, by what they are for, and their `total`."""
        parts = self._bytes_by_kind(self.lengths, self._accumulates)
        if self.device == "gpu":
            parts["runtime"] = _CUDA_CONTEXT
        else:
            parts["activations"] *= _FRAGMENTATION
            parts["saving"] = self.checkpoint_bytes if self.config.run_folder else 0
            parts["runtime"] = psutil.Process().memory_info().rss  # this process has loaded what a run does
        rounded = {name: round(size) for name, size in parts.items()}
        return rounded | {"total": sum(rounded.values())}

    @property
    def _shards(self) -> int:
        """The FSDP shard degree; 1 without FSDP."""
        return self.config.fsdp_config.shards(self.devices) if self.config.fsdp_config else 1

    def _microbatch_size(self, max_seq_len: int) -> int:
        """Return the configured size, or the one that `auto` would find on this machine's GPU, if it has one."""
        if self.config.device_train_microbatch_size != "auto":
            return self.config.device_train_microbatch_size
        limit = auto_limit(self.config, max_seq_len, self.devices, self.device == "gpu")
        if self.device != "gpu" or not torch.cuda.is_available():
            return limit
        room = (1 - HEADROOM) * torch.cuda.get_device_properties(0).total_memory

        def bytes_for(rows: int) -> float:
            return sum(self._bytes_by_kind(_full_microbatch(rows * max_seq_len, max_seq_len), True).values())

        return max(1, most_rows_within(room, bytes_for, limit))

    def _bytes_by_kind(self, lengths: np.ndarray, accumulates: bool) -> dict[str, float]:
        """Return the bytes of weights, gradients, optimizer and activations, for a microbatch with these lengths.

        `accumulates` says whether a step has several microbatches, whose gradients then coexist with the activations.
        """
        activations = self._activation_bytes(lengths)
        if self.device == "gpu" and not accumulates:  # the gradients are made only as the activations are freed
            activations -= self._own_gradients
        return self._state | {"activations": max(activations, self._update_bytes)}

    def _activation_bytes(self, lengths: np.ndarray) -> float:
        """Estimate the peak activation bytes of one microbatch with these document lengths."""
        tokens, head = int(lengths.sum()), self._lm_head_bytes(int(lengths.sum()))
        blocks = [self._block_activation_bytes(layer, lengths) for layer in self.layers]
        inputs = len(blocks) * tokens * self.architecture.hidden_size * (_FP32 + self.matmul_bytes)
        if self.device != "gpu":  # a CPU's heap keeps the room that the head and a block's temporaries have had
            return (inputs + max(blocks) if self.config.recomputes_blocks else sum(blocks)) + max(blocks) + head
        casts = 2 * self.parameters if self.matmul_bytes == 2 else 0  # autocast's copies of the weights
        if self.config.recomputes_blocks:
            return inputs + max(1.5 * max(blocks), head + casts)
        return sum(blocks) - 0.5 * blocks[-1] + head + casts  # after its attention, the last block has only the targets

    def _block_activation_bytes(self, layer: LayerSpec, lengths: np.ndarray) -> float:
        """Return the bytes that one block keeps for the backward pass."""
        model, gated = self.architecture, "glu" in layer.mlp
        streams = 2 * model.hidden_size  # the norms' inputs
        widths = 6.0  # the norms' outputs, Q, K, V and attention's output
        if self.device == "gpu" and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0):
            widths += 1.5  # attention works on padded copies
        inner = 3 if gated else 2  # the MLP's
        scores = 0
        if self.device != "gpu":  # the plain operations keep what the fused kernels compute again
            widths += 2 * bool(layer.rope_dim) + bool(model.attn_out_dropout_prob)
            inner += gated + bool(model.mlp_dropout_prob)
            if model.attention_probs_dropout_prob:
                keys = np.minimum(lengths, 3 * max(64, layer.window)) if layer.window else lengths
                scores = 3 * model.num_attention_heads * int(lengths @ keys)
        per_token = _FP32 * streams + self.matmul_bytes * (widths * model.hidden_size + inner * model.intermediate_size)
        return int(lengths.sum()) * per_token + _FP32 * scores

    def _lm_head_bytes(self, tokens: int) -> float:
        """Return the bytes of a language model's logits and of its decoder's gradient."""
        corpus = self.config.train_loader.corpus
        if not corpus:
            return 0
        vocab_size, width = self.architecture.vocab_size, self.architecture.hidden_size
        if self.is_hf:  # all tokens' logits, and their gradient
            return 2 * self.matmul_bytes * tokens * vocab_size
        rates = [corpus.mlm_probability, *(change.mlm_probability or 0 for change in corpus.schedule)]
        chunk = GPU_CHUNK_LOGITS if self.device == "gpu" else CPU_CHUNK_LOGITS
        return self.matmul_bytes * min(chunk, max(rates) * tokens * vocab_size) + 2 * _FP32 * vocab_size * width


def _full_microbatch(tokens: int, max_seq_len: int) -> np.ndarray:
    """Return the document lengths of the largest microbatch that a budget of `tokens` allows."""
    whole, rest = divmod(int(tokens * TOLERANCE), max_seq_len)
    return np.array([max_seq_len] * whole + [rest])


def _as_bert(hf_config: Any) -> FlexBertConfig:
    """Return the config of a BERT with the sizes of a transformers model."""
    shared = {"vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "attention_probs_dropout_prob"}
    sizes = {key: getattr(hf_config, key) for key in shared if hasattr(hf_config, key)}
    return FlexBertConfig(**sizes, intermediate_size=getattr(hf_config, "intermediate_size", 4 * hf_config.hidden_size))
