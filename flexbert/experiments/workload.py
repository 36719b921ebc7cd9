"""Made-up models, documents and datasets, for measuring speed and memory without real data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models
from torch import Tensor

from flexbert.data.prepare.vocabulary import SPECIAL_TOKENS
from flexbert.data.storage.mds_writer import ShardWriter, encode_sample, narrowest_dtype, write_index
from flexbert.data.tokenizer import files_for
from flexbert.system.files import write_files

MASK_RATE = 0.3
SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2},
    "small": {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_hidden_layers": 6},
    "base": {"hidden_size": 768, "intermediate_size": 1152, "num_attention_heads": 12, "num_hidden_layers": 22},
    "large": {"hidden_size": 1024, "intermediate_size": 2624, "num_attention_heads": 16, "num_hidden_layers": 28},
}


@dataclass
class RandomDocuments:
    """Documents of random tokens, some of which are targets."""

    lengths: list[int]
    input_ids: Tensor  # [tokens]
    labels: Tensor  # [tokens], -100 where there is no target
    vocab_size: int

    @classmethod
    def generate(cls, count: int, max_seq_len: int, vocab_size: int, full_length: bool = False) -> "RandomDocuments":
        """Return documents with the lengths of web text: log-normal, with mu 6 and sigma 1.1.

        Args:
            count: The number of documents. Their lengths are evenly spaced quantiles, so even a few are typical.
            max_seq_len: The length at which documents are cut.
            vocab_size: Token ids are below this.
            full_length: Make every document `max_seq_len` long instead.
        """
        log_lengths = torch.distributions.Normal(6.0, 1.1).icdf((torch.arange(count) + 0.5) / count)
        lengths = [max_seq_len] * count if full_length else log_lengths.exp().clamp(2, max_seq_len).int().tolist()
        generator = np.random.default_rng(0)
        input_ids = torch.from_numpy(generator.integers(5, vocab_size, sum(lengths)))
        is_target = torch.from_numpy(generator.random(len(input_ids)) < MASK_RATE)
        return cls(lengths, input_ids, input_ids.masked_fill(~is_target, -100), vocab_size)

    @property
    def target_indices(self) -> Tensor:
        """The positions in `input_ids` of the tokens that the loss predicts."""
        return (self.labels != -100).nonzero()[:, 0]

    def padded(self, rows: slice) -> dict[str, Tensor]:
        """Return some of the documents as a padded batch for a transformers model."""

        def pad(flat: Tensor, value: int) -> Tensor:
            return torch.nn.utils.rnn.pad_sequence(list(flat.split(self.lengths)[rows]), True, value)

        mask = pad(torch.ones_like(self.input_ids), 0)
        return {"input_ids": pad(self.input_ids, 0), "attention_mask": mask, "labels": pad(self.labels, -100)}

    def write_dataset(self, folder: Path) -> None:
        """Write the documents to a new folder as an MDS dataset."""
        folder.mkdir(parents=True)
        dtype = narrowest_dtype(self.vocab_size)
        writer = ShardWriter(folder, dtype)
        for tokens in self.input_ids.split(self.lengths):
            writer.add(encode_sample(np.asarray(tokens.numpy(), dtype)))
        writer.flush()
        write_index(folder, writer.entries)

    def write_tokenizer(self, folder: Path) -> None:
        """Write a tokenizer of the documents' vocabulary size, whose words are numbers."""
        words = [*SPECIAL_TOKENS.values(), *map(str, range(len(SPECIAL_TOKENS), self.vocab_size))]
        vocabulary = {word: number for number, word in enumerate(words)}
        tokenizer = Tokenizer(models.WordLevel(vocabulary, SPECIAL_TOKENS["unk"]))
        roles = {f"{role}_token": token for role, token in SPECIAL_TOKENS.items()}
        write_files(folder, files_for(tokenizer, roles, 8192))
