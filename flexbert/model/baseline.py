"""Running a model of transformers, which needs padded rows, on our flat stream of tokens."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexbert.kernels.packing import Packing
from flexbert.model.classifier import pick

_BY_DOCUMENT = ("sequence_classification", "multiple_choice")


def padded_groups(packing: Packing) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Documents within a factor of two in length share a pass, so under half of it is padding.

    Yields their numbers, and their tokens' places in the stream: [documents, longest], with -1 for padding.
    """
    bounds = packing.host_cu_seqlens.numpy()
    lengths = np.diff(bounds)
    groups = np.log2(lengths.max() / lengths).astype(int)
    for documents in (np.flatnonzero(groups == group) for group in np.unique(groups)):
        positions = np.arange(lengths[documents].max())
        yield documents, np.where(positions < lengths[documents, None], bounds[documents, None] + positions, -1)


def on_padded_rows(
    run: Callable[..., Tensor], pad: int | None, inputs: dict[str, Tensor], packing: Packing, by_document: bool = False
) -> Tensor:
    """What `run` gives for each token, or for each document, in the stream's order."""
    parts, order = [], []
    for documents, places in padded_groups(packing):
        on_device = torch.from_numpy(places).to(inputs["input_ids"].device)
        real = on_device >= 0
        rows = {"input_ids": inputs["input_ids"][on_device].masked_fill(~real, pad or 0), "attention_mask": real}
        if "token_type_ids" in inputs:
            rows["token_type_ids"] = inputs["token_type_ids"][on_device] * real
        output = run(**{name: each.long() for name, each in rows.items()})
        parts.append(output if by_document else output[real])
        order.append(documents if by_document else places[places >= 0])
    return torch.cat(parts)[torch.from_numpy(np.concatenate(order).argsort())]


def baseline_states(model: Any, tokens: Tensor, packing: Packing) -> Tensor:
    def run(**rows: Tensor) -> Tensor:
        return model.base_model(**rows).last_hidden_state

    return on_padded_rows(run, model.config.pad_token_id, {"input_ids": tokens}, packing)


def baseline_logits(model: Any, inputs: dict[str, Tensor], packing: Packing) -> Tensor:
    """In the shape that our own model for the task gives."""
    task = model.origin.task

    def run(**rows: Tensor) -> Tensor:
        if task == "multiple_choice":  # a question with one choice gives that choice's score
            return model(**{name: each[:, None] for name, each in rows.items()}).logits
        output = model(**rows)
        return (
            torch.stack([output.start_logits, output.end_logits], -1) if task == "question_answering" else output.logits
        )

    logits = on_padded_rows(run, model.config.pad_token_id, inputs, packing, task in _BY_DOCUMENT)
    logits = pick(logits, inputs["target_indices"])
    return logits[:, 0] if task == "multiple_choice" else logits
