"""A whole training step, ours and transformers', from the same weights on the same documents."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from flexbert.config.model import FlexBertConfig
from flexbert.convert.huggingface import weights_from
from flexbert.experiments.bench.measure import peak_bytes
from flexbert.experiments.bench.workload import Documents
from flexbert.kernels.packing import Packing
from flexbert.kernels.select import Kernels
from flexbert.kernels.trials import seconds
from flexbert.model.masked_lm import FlexBertForMaskedLM
from flexbert.optim.adamw import StableAdamW

Losses = Callable[[], Iterator[Tensor]]  # the microbatches' shares of the step's loss
Entrant = Callable[[], tuple[nn.Module, Losses]]


@dataclass
class Contest:
    """Ours against transformers'."""

    their_config: Any
    config: FlexBertConfig
    kernels: Kernels
    documents: Documents
    device: torch.device
    dtype: torch.dtype

    def entrants(self) -> dict[str, Entrant]:
        """Transformers runs with `sparse_prediction`, in each of the ways that may be fastest here."""
        entrants: dict[str, Entrant] = {"flexbert": self._ours, "transformers, padded": self._theirs}
        if self.device.type != "cuda":
            return entrants | {"transformers, a document at a time": lambda: self._theirs(rows=1)}
        entrants["flexbert, compiled"] = lambda: self._ours(compiled=True)
        entrants["transformers, padded, compiled"] = lambda: self._theirs(compiled=True)
        if find_spec("flash_attn"):
            entrants["transformers, flash-attn"] = lambda: self._theirs(attention="flash_attention_2")
        return entrants

    def measure(self, name: str, budget: float) -> dict[str, float]:
        gc.collect()
        model, losses = self.entrants()[name]()
        optimizer = StableAdamW(model.parameters(), lr=1e-5)

        def step() -> Tensor:
            total, shares = torch.zeros((), device=self.device), losses()
            while True:
                with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    share = next(shares, None)
                if share is None:
                    break
                share.backward()
                total += share.detach()
            optimizer.step()
            optimizer.zero_grad()
            return total

        first_loss = step().item()
        resident = 3 * sum(parameter.nbytes for parameter in model.parameters())  # with the two moments
        memory = resident + peak_bytes(step, self.device)
        return {
            "seconds": seconds(step, self.device, budget, warm=True),
            "peak_bytes": memory,
            "first_loss": first_loss,
        }

    def _their_model(self, attention: str) -> Any:
        from transformers import AutoModelForMaskedLM

        torch.manual_seed(0)
        return AutoModelForMaskedLM.from_config(self.their_config, attn_implementation=attention)

    def _ours(self, compiled: bool = False) -> tuple[nn.Module, Losses]:
        model = FlexBertForMaskedLM(self.config.model_copy(update={"compile_model": compiled}))
        model.load_state_dict(weights_from(self._their_model("sdpa").state_dict(), self.config))
        model.bert.use_kernels(self.kernels, self.device)
        documents, targets = self.documents, self.documents.target_indices
        inputs = {"input_ids": documents.input_ids, "target_indices": targets, "labels": documents.labels[targets]}
        inputs = {name: value.to(self.device, torch.int32) for name, value in inputs.items()}
        packing = Packing.of_lengths(documents.lengths).to(self.device)

        def losses() -> Iterator[Tensor]:
            yield model(**inputs, packing=packing).loss

        return model.to(self.device), losses

    def _theirs(self, rows: int = 0, compiled: bool = False, attention: str = "sdpa") -> tuple[nn.Module, Losses]:
        model = self._their_model(attention).to(self.device)
        count = len(self.documents.lengths)
        if compiled:
            for layer in model.model.layers:
                layer.compile()
        rows = rows or count
        batches = [self.documents.padded(slice(start, start + rows)) for start in range(0, count, rows)]
        weights = [int((batch["labels"] != -100).sum()) / len(self.documents.target_indices) for batch in batches]
        batches = [{name: value.to(self.device) for name, value in batch.items()} for batch in batches]

        def losses() -> Iterator[Tensor]:
            yield from (weight * model(**batch).loss for weight, batch in zip(weights, batches, strict=True) if weight)

        return model, losses
