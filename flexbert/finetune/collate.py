"""From a list of examples to the arrays of a fine-tuning microbatch."""

import numpy as np

from flexbert.config.model import FlexBertConfig
from flexbert.config.task import TaskConfig
from flexbert.data.batch import Arrays
from flexbert.data.collate import stream_layout
from flexbert.finetune.encoding import Example
from flexbert.finetune.examples import Examples


class ExampleCollator:
    """Gives the loader the examples of one set."""

    def __init__(self, examples: Examples, task: TaskConfig, architecture: FlexBertConfig) -> None:
        self.examples = examples
        self.task = task
        self.shape = (task.kind, architecture.num_labels, architecture.num_token_types)

    def __call__(self, samples: np.ndarray, step: int) -> Arrays:
        chosen = samples["index"].tolist()
        labels = np.concatenate([self.examples.labels[number] for number in chosen])
        if self.task.kind == "regression":
            labels = labels.astype(np.float32)
        arrays = model_inputs([self.examples.examples[number] for number in chosen], *self.shape)
        return {**arrays, "labels": labels, "example_ids": samples["index"]}

    def filler(self, lengths: np.ndarray) -> Arrays:
        """Made-up documents. Their gradient is zero, but every parameter has one."""
        limit, nothing = self.task.max_seq_len, np.empty(0, np.int32)
        pieces = [min(limit, length - start) for length in lengths.tolist() for start in range(0, length, limit)]
        arrays = model_inputs([Example([np.zeros((2, piece), int)], nothing, False) for piece in pieces], *self.shape)
        return {**arrays, "target_indices": nothing, "labels": nothing, "example_ids": nothing}


def model_inputs(examples: list[Example], kind: str | None, choices: int, token_types: int) -> Arrays:
    """All but the labels. `target_indices` picks what gets logits: documents, words' first tokens, or choices."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    layout = stream_layout(np.array([each.shape[1] for each in sequences]))
    input_ids, types = np.hstack(sequences)
    if kind == "token_classification":
        starts = layout["cu_seqlens"][:-1]
        targets = np.concatenate([start + each.word_starts for start, each in zip(starts, examples, strict=True)])
    elif kind == "multiple_choice":
        exists = np.arange(choices) < np.array([[len(example.sequences)] for example in examples])
        targets = np.where(exists.ravel(), exists.cumsum() - 1, -1)
    else:
        targets = np.arange(len(examples))
    arrays = {**layout, "input_ids": input_ids.astype(np.int32), "target_indices": targets.astype(np.int32)}
    return arrays | {"token_type_ids": types.astype(np.int32)} if token_types > 1 else arrays
