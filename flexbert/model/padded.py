"""Shape a model's inputs and outputs: remove and restore padding, pool documents, and pick targets."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flexbert.kernels.packing import Packing


@dataclass
class Output:
    """A model's outputs. A field that was not asked for is None."""

    logits: Tensor | None = None
    loss: Tensor | None = None
    z_loss: Tensor | None = None  # the part of `loss` that is z-loss
    accuracy: Tensor | None = None
    target_losses: Tensor | None = None  # each target's cross-entropy, without the z-loss or a gradient
    hidden_states: tuple[Tensor, ...] | None = None  # the embeddings' output, then each block's, shaped as the input

    @property
    def last_hidden_state(self) -> Tensor | None:
        """The encoder's output after its final norm. A model with a head needs `output_hidden_states=True`."""
        return None if self.hidden_states is None else self.hidden_states[-1]

    @property
    def start_logits(self) -> Tensor | None:
        """In question answering, the logits of the answer's first token."""
        return None if self.logits is None else self.logits[:, 0]

    @property
    def end_logits(self) -> Tensor | None:
        """In question answering, the logits of the answer's last token."""
        return None if self.logits is None else self.logits[:, 1]


class Unpadder:
    """Moves tensors between [rows, length, ...] and the flat stream of real tokens."""

    def __init__(self, input_ids: Tensor, attention_mask: Tensor | None) -> None:
        self.real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        self.packing = Packing.of_lengths(self.real.sum(-1).flatten()).to(input_ids.device)

    def flatten(self, padded: Tensor | None) -> Tensor | None:
        """Return the tokens that the attention mask keeps, as [tokens, ...], or None for None."""
        return None if padded is None else padded[self.real]

    def pad(self, flat: Tensor) -> Tensor:
        """Scatter [tokens, ...] back to [rows, length, ...], with zeros for padding."""
        return flat.new_zeros(*self.real.shape, *flat.shape[1:]).index_put_((self.real,), flat)


def shaped(hidden_states: list[Tensor] | None, rows: Unpadder | None) -> tuple[Tensor, ...] | None:
    """Return the hidden states as a tuple, padded again if the input was."""
    if hidden_states is None:
        return None
    return tuple(hidden_states if rows is None else map(rows.pad, hidden_states))


Encode = Callable[..., Tensor]
"""Runs the encoder on the batch: for all tokens, or for some `rows`."""


def pool(encode: Encode, packing: Packing, kind: str) -> Tensor:
    """Run `encode`, and pool each document by `kind` ("cls", "last", "mean" or "max") into [documents, hidden size]."""
    if kind == "cls":
        return encode(rows=packing.cu_seqlens[:-1])
    if kind == "last":
        return encode(rows=packing.cu_seqlens[1:] - 1)
    hidden = encode()
    return torch.segment_reduce(hidden.float(), kind, offsets=packing.cu_seqlens, unsafe=True).to(hidden.dtype)


def pick(logits: Tensor, indices: Tensor) -> Tensor:
    """Select rows of [n, outputs] logits. [rows, k] `indices` give [rows, outputs, k], with -inf where one is -1."""
    picked = logits.index_select(0, indices.clamp(min=0).flatten()).view(*indices.shape, logits.shape[1])
    return picked if indices.ndim == 1 else picked.masked_fill(indices[..., None] < 0, -torch.inf).transpose(1, 2)
