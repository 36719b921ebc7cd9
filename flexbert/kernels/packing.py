"""Where the documents lie in a flat stream of tokens."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Packing:
    """The boundaries of the documents, in the forms that the kernels read."""

    cu_seqlens: Tensor  # [documents + 1] int32: where each starts, and where the last one ends
    position_ids: Tensor  # [tokens]: each token's place in its document
    max_seqlen: int
    host_cu_seqlens: Tensor  # a copy that stays on the CPU, where reading it does not wait for the device
    spans: Tensor | None = None  # [tokens, 2] int32: where each token's document starts and ends
    key_counts: Tensor | None = None  # [documents], all of one length: only so many of their tokens are attended to

    @classmethod
    def on_host(cls, cu_seqlens: Tensor, position_ids: Tensor) -> "Packing":
        """Build a packing from CPU tensors. It keeps a CPU copy of `cu_seqlens`, and computes `max_seqlen`."""
        # Copies, not views: torch.compile would guard on the buffer that they were cut from.
        return cls(cu_seqlens.clone(), position_ids, int(cu_seqlens.diff().max()), cu_seqlens.clone())

    @classmethod
    def of_lengths(cls, lengths: Tensor | list[int]) -> "Packing":
        """Build a packing, on the CPU, for documents of these lengths laid end to end."""
        lengths = torch.as_tensor(lengths).cpu()
        cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        position_ids = torch.arange(int(cu_seqlens[-1])) - cu_seqlens[:-1].repeat_interleave(lengths)
        return cls.on_host(cu_seqlens.int(), position_ids.int())

    def to(self, device: torch.device | str) -> "Packing":
        """Return a copy on `device`, without waiting for the transfer. It drops `spans`, and leaves `key_counts`."""
        return replace(
            self,
            cu_seqlens=self.cu_seqlens.to(device, non_blocking=True),
            position_ids=self.position_ids.to(device, non_blocking=True, copy=True),
            spans=None,
        )

    def with_spans(self) -> "Packing":
        """Return this packing with `spans` filled in: the start and end of each token's document, as [tokens, 2]."""
        if self.spans is not None:
            return self
        bounds = self.cu_seqlens
        tokens = torch.arange(self.position_ids.shape[0], dtype=bounds.dtype, device=bounds.device)
        documents = torch.searchsorted(bounds[1:], tokens, right=True)
        return replace(self, spans=bounds.unfold(0, 2, 1).index_select(0, documents))
