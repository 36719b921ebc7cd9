"""Use a fine-tuned model: label the rows of files, or score it on labelled ones."""

import logging
import math
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from flexbert.convert.baseline import config_of, position_limit
from flexbert.convert.stored import StoredModel, load_weights
from flexbert.data.batch import StepBatch
from flexbert.data.order.dealing import deal
from flexbert.data.records import BadRecord, Record
from flexbert.data.records.record import free_name
from flexbert.data.tokenizer import tokenizer_from
from flexbert.errors import UserError
from flexbert.system.progress import phase
from flexbert.tasks.build import task_of_model
from flexbert.tasks.examples import Example
from flexbert.tasks.load import build_model
from flexbert.tasks.rows import read_rows
from flexbert.tasks.splits import check_inputs
from flexbert.tasks.task import Learner

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256
_MICROBATCH_TOKENS = 8192


class Predictor:
    """A fine-tuned model with its task, set up to read some files.

    Args:
        stored: The model.
        files: The files to label or score.
        changes: Keys of `task` that differ from those that the model was trained with.
    """

    def __init__(self, stored: StoredModel, files: list[str], changes: Mapping[str, Any]) -> None:
        if not stored.tokenizer_files:
            raise UserError(f"{stored.origin} holds no tokenizer. Put the model's own tokenizer files beside it.")
        self.origin, self.files = stored.origin, files
        tokenizer = tokenizer_from(stored.tokenizer_files)
        stored.check_tokenizer(tokenizer, "Put its own tokenizer back.")
        longest = position_limit(config_of(stored)) if stored.hf_config else math.inf
        self.task = task_of_model(stored, tokenizer, files, changes, longest)
        if stored.hf_config:
            model = build_model(stored)
        else:
            model = self.task.new_model(stored.architecture.for_any_machine())
            load_weights(model, stored.weights, stored.origin)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.learner = Learner(model, self.task, torch.float32).to(self.device).eval()

    def predict(self) -> Iterator[dict[str, Any]]:
        """Yield each row's columns, with those of its prediction."""
        task, rows_cut = self.task, 0
        rows = read_rows(self.files, task.options, task.input_columns, keep_others=True)
        new_columns: dict[str, str] = {}
        with phase("Predicting", unit="rows") as progress:
            while batch := list(islice(rows, _ROWS_AT_ONCE)):
                windows_by_row = task.encode([task.unlabelled(row) for row in batch])
                outputs = iter(self.outputs(list(chain.from_iterable(windows_by_row))))
                for row, windows in zip(batch, windows_by_row, strict=True):
                    result = task.predict_row(row, windows, list(islice(outputs, len(windows))))
                    new_columns = new_columns or _name_new_columns(result, row)
                    if taken := row.values.keys() & new_columns.values():
                        raise BadRecord(row.place, f"The column '{taken.pop()}' would be overwritten. Rename it.")
                    rows_cut += windows[0].was_cut
                    yield row.values | {new_columns[name]: value for name, value in result.items()}
                progress.advance(len(batch))
        if rows_cut:
            log.warning(f"{rows_cut:,} rows were cut to {task.options.max_seq_len} tokens. See --max-seq-len.")

    def score(self) -> dict[str, Any]:
        """Return the task's scores on the files, the number of `rows` scored, and the scores of all `classes`."""
        task, rows = self.task, self.task.read(self.files)
        check_inputs(task, rows)
        task.learn_from_rows(rows)
        examples = task.tokenize(rows)
        task.check_examples(examples, is_training=False)
        outputs: dict[int, np.ndarray] = {}
        remaining = iter(examples)
        with phase("Scoring", len(examples), "examples") as progress:
            while batch := list(islice(remaining, _ROWS_AT_ONCE)):
                outputs |= enumerate(self.outputs(batch), len(outputs))
                progress.advance(len(batch))
        details = {"rows": examples.labelled_rows, "classes": task.scores_by_class(examples, outputs)}
        return task.defined_scores(examples, outputs) | details

    @torch.no_grad()
    def outputs(self, examples: list[Example]) -> list[np.ndarray]:
        """Run the model on examples, in microbatches, and return each one's outputs."""
        found: dict[int, np.ndarray] = {}
        lengths = np.array([example.length for example in examples])
        for numbers in filter(len, deal(lengths, 1, _MICROBATCH_TOKENS)[0]):
            chosen = [examples[number] for number in numbers]
            outputs = self.learner(StepBatch.single(self.task.model_inputs(chosen)), self.device, self.task.outputs)
            if outputs.isnan().any():
                raise UserError(f"{self.origin} gives logits that are NaN. Name a checkpoint from before it diverged.")
            found |= zip(numbers.tolist(), self.task.split_outputs(outputs, chosen), strict=True)
        return [found[number] for number in range(len(examples))]


def _name_new_columns(result: dict[str, Any], row: Record) -> dict[str, str]:
    """Return a name for each column of a prediction that none of the input's columns has."""
    names = {name: free_name(name, row.values) for name in result}
    for name in (name for name in names if names[name] != name):
        log.warning(f"The input has a column '{name}' already, so the model's goes into '{names[name]}'.")
    return names
