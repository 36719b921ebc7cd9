"""The models and the documents that are measured."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

MASKED_SHARE = 0.3
SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2},
    "small": {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_hidden_layers": 6},
    "base": {"hidden_size": 768, "intermediate_size": 1152, "num_attention_heads": 12, "num_hidden_layers": 22},
    "large": {"hidden_size": 1024, "intermediate_size": 2624, "num_attention_heads": 16, "num_hidden_layers": 28},
}


@dataclass
class Documents:
    """Random tokens, with a share of them as targets."""

    lengths: list[int]
    input_ids: Tensor  # [tokens]
    labels: Tensor  # [tokens], -100 where there is no target

    @classmethod
    def like_the_web(cls, count: int, max_seq_len: int, vocabulary: int, full_length: bool) -> "Documents":
        """Log-normal lengths (mu 6, sigma 1.1), taken at even quantiles so that even a few are typical."""
        normal = torch.distributions.Normal(6.0, 1.1).icdf((torch.arange(count) + 0.5) / count)
        lengths = [max_seq_len] * count if full_length else normal.exp().clamp(2, max_seq_len).int().tolist()
        generator = np.random.default_rng(0)
        input_ids = torch.from_numpy(generator.integers(5, vocabulary, sum(lengths)))
        is_target = torch.from_numpy(generator.random(len(input_ids)) < MASKED_SHARE)
        return cls(lengths, input_ids, input_ids.masked_fill(~is_target, -100))

    @property
    def target_indices(self) -> Tensor:
        return (self.labels != -100).nonzero()[:, 0]

    def padded(self, rows: slice) -> dict[str, Tensor]:
        def pad(flat: Tensor, value: int) -> Tensor:
            return torch.nn.utils.rnn.pad_sequence(list(flat.split(self.lengths)[rows]), True, value)

        mask = pad(torch.ones_like(self.input_ids), 0)
        return {"input_ids": pad(self.input_ids, 0), "attention_mask": mask, "labels": pad(self.labels, -100)}
