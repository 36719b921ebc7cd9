"""Multiple choice: the right one of a row's own choices."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flexbert.convert.stored import StoredModel
from flexbert.data.batch import Microbatch
from flexbert.data.records import BadRecord, Record
from flexbert.errors import UserError
from flexbert.registry import register
from flexbert.tasks.examples import Example, Examples, padded_indices
from flexbert.tasks.labels import label_name
from flexbert.tasks.rows import Rows, checked_text, column_names, list_in
from flexbert.tasks.supervised import Outputs, SupervisedTask, rounded


@register("task", "multiple_choice")
class MultipleChoice(SupervisedTask):
    """Scores the text with each choice as a pair, and takes a softmax over the choices."""

    head_name = "multiple_choice"
    best_metric = "accuracy"
    most_choices = 1

    @property
    def input_columns(self) -> Sequence[str]:
        return [self.options.text, *(self.options.choices or [])]

    def find_columns(self, files: Sequence[str]) -> None:
        if self.options.choices:
            return
        if "choices" not in column_names(files, self.options):
            raise UserError(f"{files[0]} has no column 'choices'. Name the columns of the choices with --choices.")
        self.resolve(choices=["choices"])

    def choices(self, row: Record) -> list[str]:
        """Return a row's choices, from one column of lists or from a column for each."""
        columns = self.options.choices or []
        if len(columns) > 1:
            return [self.text(row, column) for column in columns]
        choices = list_in(row, columns[0], r"\|")
        if len(choices) < 2:
            raise BadRecord(row.place, f"The column '{columns[0]}' must list two choices or more.")
        return [checked_text(row, columns[0], choice, self.options.allow_empty) for choice in choices]

    def texts(self, row: Record) -> list[tuple[str, str]]:
        text = self.text(row, self.options.text)
        return [(text, choice) for choice in self.choices(row)]

    def labels(self, rows: Rows) -> Iterator[Any]:
        """A label is a choice's text or its place. Places win if all labels can be, since a choice may be a number."""

        def labelled() -> Iterator[tuple[Record, str, list[str]]]:
            for row in rows:
                label = row.values[self.options.label]
                is_wrapped = isinstance(label, list) and len(label) == 1
                yield row, label_name(row, label[0] if is_wrapped else label), self.choices(row)

        def is_place(name: str, choices: list[str]) -> bool:
            return name == "-1" or (name.isdecimal() and int(name) < len(choices))

        are_places = all(is_place(name, choices) for _, name, choices in labelled())
        are_texts = not are_places and all(name in choices for _, name, choices in labelled())
        for row, name, choices in labelled():
            if is_place(name, choices) and not are_texts:
                yield None if name == "-1" else np.array([int(name)], np.int32)
            elif name in choices:
                yield np.array([choices.index(name)], np.int32)
            else:
                problem = f"The label {name!r} is neither a choice nor a place from 0 to {len(choices) - 1}."
                raise BadRecord(row.place, problem)

    def tokenize(self, rows: Rows) -> Examples:
        examples = super().tokenize(rows)
        self.most_choices = max(self.most_choices, int(examples.sequence_counts.max()))
        return examples

    def model_options(self, model_config: Any, stated: Mapping[str, Any], pretrained: StoredModel | None) -> dict:
        options = super().model_options(model_config, stated, pretrained)
        return options | {"num_labels": self.most_choices, "problem_type": "single_label_classification"}

    def target_indices(self, examples: list[Example]) -> np.ndarray:
        return padded_indices([len(example.sequences) for example in examples])

    @staticmethod
    def transformers_logits(model: Any, **inputs: Tensor) -> Tensor:
        """Pass each sequence as a question with one choice, which gives that choice's score."""
        return model(**{name: value[:, None] for name, value in inputs.items()}).logits

    def outputs(self, model: Any, batch: Microbatch) -> Tensor:
        """Return [rows, choices], with -inf where a row has no more choices."""
        return super().outputs(model, batch).flatten(1)

    def criterion(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(outputs, labels.long())

    def split_outputs(self, outputs: Tensor, examples: list[Example]) -> list[np.ndarray]:
        parts = zip(super().split_outputs(outputs, examples), examples, strict=True)
        return [part[:, : len(example.sequences)] for part, example in parts]

    def score(self, examples: Examples, outputs: Outputs) -> dict[str, float]:
        widest = max(output.shape[1] for output in outputs.values())
        padded = {
            number: np.pad(output, [(0, 0), (0, widest - output.shape[1])], constant_values=-np.inf)
            for number, output in outputs.items()
        }
        return super().score(examples, padded)

    def predicted_labels(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(1)

    def metrics(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return {"accuracy": np.mean(outputs.argmax(1) == labels)}

    def sample_outputs(self, examples: Examples) -> Outputs:
        return {number: np.zeros((1, count)) for number, count in enumerate(examples.sequence_counts.tolist())}

    def predict(self, output: np.ndarray) -> dict[str, Any]:
        probabilities = [rounded(each) for each in torch.from_numpy(output).softmax(0).tolist()]
        best = int(output.argmax())
        return {"prediction": best, "probability": probabilities[best], "probabilities": probabilities}
