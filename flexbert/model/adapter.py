"""Run a transformers model, which needs padded rows, on our flat stream of tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flexbert.kernels.packing import Packing
from flexbert.kernels.sdpa import without_cudnn_attention
from flexbert.model.padded import Output, pick


@dataclass
class TransformersAdapter:
    """Gives a transformers model the call signature of a FlexBERT, so that a task treats both alike.

    Args:
        model: Any `AutoModelFor...` encoder.
        logits_of: Runs the model on padded rows, and returns [rows, outputs] or [rows, length, outputs].
    """

    model: Any
    logits_of: Callable[..., Tensor]

    @property
    def config(self) -> Any:
        return self.model.config

    def bert(
        self, input_ids: Tensor, packing: Packing, token_type_ids: Tensor | None = None, *, rows: Tensor | None = None
    ) -> Tensor:
        """Return the encoder's output, [tokens, hidden size], or only its `rows`."""

        def hidden_states(model: Any, **inputs: Tensor) -> Tensor:
            return model.base_model(**inputs).last_hidden_state

        hidden = self._run_padded(hidden_states, input_ids, token_type_ids, packing)
        return hidden if rows is None else hidden.index_select(0, rows)

    def __call__(
        self,
        input_ids: Tensor,
        *,
        packing: Packing,
        target_indices: Tensor,
        labels: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Output:
        """Return the logits at `target_indices`; or, given their `labels`, the mean cross-entropy and accuracy."""
        if labels is not None:
            return self._token_loss(input_ids, packing, target_indices, labels.long())
        logits = self._run_padded(self.logits_of, input_ids, token_type_ids, packing)
        return Output(logits=pick(logits, target_indices))

    def _run_padded(
        self, run: Callable[..., Tensor], input_ids: Tensor, token_type_ids: Tensor | None, packing: Packing
    ) -> Tensor:
        """Call `run` on padded batches, and return its outputs for each token or document, unpadded and in order."""
        parts, order = [], []
        for documents, places, inputs in self._padded_groups(input_ids, token_type_ids, packing):
            with without_cudnn_attention():
                output = run(self.model, **inputs)
            is_per_token = output.ndim == 3
            parts.append(output[inputs["attention_mask"].bool()] if is_per_token else output)
            order.append(places[places >= 0] if is_per_token else documents)
        return torch.cat(parts)[torch.from_numpy(np.concatenate(order).argsort())]

    def _token_loss(self, input_ids: Tensor, packing: Packing, target_indices: Tensor, labels: Tensor) -> Output:
        """Return the mean cross-entropy and accuracy at `target_indices`. Documents must come longest first."""
        is_target = torch.zeros_like(input_ids, dtype=torch.bool)
        is_target[target_indices.long()] = True
        parts = []  # documents come longest first, so the groups are in the targets' order
        for _, places, inputs in self._padded_groups(input_ids, None, packing):
            wanted = is_target[torch.from_numpy(places)] & inputs["attention_mask"].bool()
            with without_cudnn_attention():
                parts.append(self.logits_of(self.model, **inputs)[wanted])
        logits, count = torch.cat(parts).float(), max(1, len(labels))
        losses = F.cross_entropy(logits, labels, reduction="none")
        loss = losses.sum() / count
        accuracy = (logits.argmax(1) == labels).sum() / count
        return Output(loss=loss, z_loss=torch.zeros_like(loss), accuracy=accuracy, target_losses=losses.detach())

    def _padded_groups(
        self, input_ids: Tensor, token_type_ids: Tensor | None, packing: Packing
    ) -> Iterator[tuple[np.ndarray, np.ndarray, dict[str, Tensor]]]:
        """Yield padded batches of documents that are within a factor of two in length, so that under half is padding.

        Each is the documents' indices, their tokens' indices in the stream (-1 for padding), and the model's inputs.
        """
        bounds = packing.host_cu_seqlens.numpy()
        lengths = np.diff(bounds)
        groups = np.log2(lengths.max() / lengths).astype(int)
        for group in np.unique(groups):
            documents = np.flatnonzero(groups == group)
            positions = np.arange(lengths[documents].max())
            places = np.where(positions < lengths[documents, None], bounds[documents, None] + positions, -1)
            index = torch.from_numpy(places).to(input_ids.device)
            is_real = index >= 0
            padded_ids = input_ids[index].masked_fill(~is_real, self.config.pad_token_id or 0)
            inputs = {"input_ids": padded_ids, "attention_mask": is_real}
            if token_type_ids is not None and getattr(self.config, "type_vocab_size", 0) > 1:
                inputs["token_type_ids"] = token_type_ids[index] * is_real
            yield documents, places, {name: value.long() for name, value in inputs.items()}
