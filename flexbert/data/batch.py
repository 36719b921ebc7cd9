"""The batches that the loader yields to the trainer."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from flexbert.errors import FlexBertError
from flexbert.kernels.packing import Packing

Arrays = dict[str, np.ndarray]
"""A microbatch in the making: `cu_seqlens`, `position_ids`, `labels` and other inputs, of any type and shape."""

Layout = dict[str, tuple[slice, torch.dtype, tuple[int, ...]]]  # each array's bytes, type and shape

_ALIGNMENT = 16  # bytes, so that each array in the buffer can be viewed in its own dtype


@dataclass(frozen=True)
class Microbatch:
    """Documents packed into one flat token stream. Counts stay on the host, so reading them needs no GPU sync."""

    packing: Packing
    inputs: dict[str, torch.Tensor]
    samples: int  # 0 for a filler, which keeps its rank in step with the others
    sources: torch.Tensor | None = None  # in a mixture, each target's source
    _on_host: dict[str, torch.Tensor] | None = None

    def host_array(self, name: str) -> np.ndarray:
        """Return one of the inputs as the loader made it, without waiting for the device."""
        return (self._on_host or self.inputs)[name].numpy()

    @property
    def targets(self) -> int:
        """The number of rows of `labels`, which weights its loss in the step. It is 0 for a filler."""
        return len(self.inputs["labels"]) if self.samples else 0

    def to(self, device: torch.device) -> "Microbatch":
        """Return a copy on `device`, without waiting for the transfer. The CPU inputs are kept for `host_array`."""
        inputs = {name: value.to(device, non_blocking=True) for name, value in self.inputs.items()}
        return replace(self, packing=self.packing.to(device), inputs=inputs, _on_host=self._on_host or self.inputs)


@dataclass(frozen=True)
class StepBatch:
    """One rank's microbatches for one optimizer step.

    All arrays lie in one buffer, which crosses from the worker, and is pinned, in one piece.
    """

    buffer: torch.Tensor
    layouts: list[Layout]
    samples: list[int]
    step: int = 0
    digest: str = ""
    global_tokens: int = 0
    global_samples: int = 0
    error: FlexBertError | None = None

    @classmethod
    def pack(cls, microbatches: list[Arrays], samples: list[int]) -> "StepBatch":
        """Copy the microbatches' arrays into one byte buffer. `samples` counts those of each microbatch."""
        parts, layouts, offset = [], list[Layout](), 0
        for arrays in microbatches:
            layouts.append({})
            for name, array in arrays.items():
                array = np.ascontiguousarray(array)
                dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
                layouts[-1][name] = slice(offset, offset + array.nbytes), dtype, array.shape
                parts += [array.ravel().view(np.uint8), np.zeros(-array.nbytes % _ALIGNMENT, np.uint8)]
                offset += array.nbytes + len(parts[-1])
        return cls(torch.from_numpy(np.concatenate(parts)), layouts, samples)

    @classmethod
    def single(cls, arrays: Arrays) -> Microbatch:
        """Turn one set of arrays into a `Microbatch` of CPU tensors, for use outside the loader."""
        return cls.pack([arrays], [len(arrays["cu_seqlens"]) - 1]).microbatches()[0]

    def pin_memory(self) -> "StepBatch":
        return replace(self, buffer=self.buffer.pin_memory())

    @property
    def lengths(self) -> np.ndarray:
        """The length in tokens of each sequence on this rank, without filler microbatches."""
        parts = [each.packing.host_cu_seqlens.diff().numpy() for each in self.microbatches() if each.samples]
        return np.concatenate([np.empty(0, np.int32), *parts])

    @property
    def targets(self) -> int:
        """The number of prediction targets on this rank, over all its microbatches."""
        return sum(microbatch.targets for microbatch in self.microbatches())

    def microbatches(self) -> list[Microbatch]:
        """Return the microbatches, whose tensors are views of the buffer."""
        result = []
        for layout, samples in zip(self.layouts, self.samples, strict=True):
            inputs = {
                name: self.buffer[place].view(dtype).view(shape) for name, (place, dtype, shape) in layout.items()
            }
            packing = Packing.on_host(inputs.pop("cu_seqlens"), inputs.pop("position_ids"))
            sources = inputs.pop("target_sources", None)
            result.append(Microbatch(packing, inputs, samples, sources))
        return result
