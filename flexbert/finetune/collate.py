"""From a list of examples to the arrays of a fine-tuning microbatch, and from its logits back to the examples."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from flexbert.data.batch import Arrays
from flexbert.data.collate import stream_layout
from flexbert.finetune.encoding import Example
from flexbert.finetune.examples import Examples


@dataclass
class ExampleCollator:
    """Gives the loader the examples of one set."""

    examples: Examples

    def __call__(self, samples: np.ndarray, step: int) -> Arrays:
        chosen, kind = samples["index"].tolist(), self.examples.task.kind
        labels = np.concatenate([self.examples.labels[number] for number in chosen])
        if kind == "regression":
            labels = labels.astype(np.float32)
        arrays = model_inputs([self.examples.examples[number] for number in chosen], kind)
        return {**arrays, "labels": labels, "example_ids": samples["index"]}

    def filler(self, lengths: np.ndarray) -> Arrays:
        """Made-up documents. Their gradient is zero, but every parameter has one."""
        task, nothing = self.examples.task, np.empty(0, np.int32)
        limit = task.max_seq_len
        pieces = [min(limit, length - start) for length in lengths.tolist() for start in range(0, length, limit)]
        arrays = model_inputs([Example([np.zeros((2, piece), int)], nothing, False) for piece in pieces], task.kind)
        return {**arrays, "target_indices": arrays["target_indices"][:0], "labels": nothing, "example_ids": nothing}


def model_inputs(examples: list[Example], kind: str | None) -> Arrays:
    """All but the labels. `target_indices` picks what gets logits: documents, or words' first tokens.

    Where the model chooses among an example's documents or tokens, it has a row of them, filled up with -1.
    """
    sequences = [sequence for example in examples for sequence in example.sequences]
    layout = stream_layout(np.array([each.shape[1] for each in sequences]))
    input_ids, types = np.hstack(sequences).astype(np.int32)
    if kind == "token_classification":
        starts = layout["cu_seqlens"][:-1]
        targets = np.concatenate([start + each.word_starts for start, each in zip(starts, examples, strict=True)])
    elif counts := _candidates(examples, kind):
        exists = np.arange(max(counts)) < np.array(counts)[:, None]
        targets = np.where(exists, exists.cumsum().reshape(exists.shape) - 1, -1)
    else:
        targets = np.arange(len(examples))
    return {**layout, "input_ids": input_ids, "token_type_ids": types, "target_indices": targets.astype(np.int32)}


def logits_by_example(logits: Tensor, examples: list[Example], kind: str | None) -> list[np.ndarray]:
    """Each has a row for each of its targets."""
    rows = [len(example.word_starts) if kind == "token_classification" else 1 for example in examples]
    widths = _candidates(examples, kind) or [logits.shape[-1]] * len(examples)
    return [own[..., :width].numpy() for own, width in zip(logits.float().cpu().split(rows), widths, strict=True)]


def _candidates(examples: list[Example], kind: str | None) -> list[int]:
    if kind == "question_answering":
        return [example.length for example in examples]
    return [len(example.sequences) for example in examples] if kind == "multiple_choice" else []
