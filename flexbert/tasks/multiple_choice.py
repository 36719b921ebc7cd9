"""Multiple choice: the right one of a row's own choices."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flexbert.convert.stored import StoredModel
from flexbert.data.batch import Microbatch
from flexbert.data.cells import parse_cell
from flexbert.data.records import BadRecord, Record
from flexbert.errors import UserError
from flexbert.registry import register
from flexbert.tasks.examples import Example, Examples, padded_indices
from flexbert.tasks.labels import label_name
from flexbert.tasks.rows import Rows, checked_text, column_names, list_in
from flexbert.tasks.supervised import Outputs, SupervisedTask, rounded


@register("task", "multiple_choice")
class MultipleChoice(SupervisedTask):
    """Scores the text with each choice as a pair, and takes a softmax over the choices.

    Args:
        first_choice: What the labels call the first choice. By default, it follows from the training data.
    """

    head_name = "multiple_choice"
    best_metric = "accuracy"
    most_choices = 1

    def __init__(self, first_choice: Literal[0, 1, "A", "a"] | None = None) -> None:
        super().__init__()
        self.first_choice = first_choice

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
        choices = list(_named_choices(row.values[columns[0]]).values()) or list_in(row, columns[0], r"\|")
        if len(choices) < 2:
            raise BadRecord(row.place, f"The column '{columns[0]}' must list two choices or more.")
        return [checked_text(row, columns[0], choice, self.options.allow_empty) for choice in choices]

    def texts(self, row: Record) -> list[tuple[str, str]]:
        text = self.text(row, self.options.text)
        return [(text, choice) for choice in self.choices(row)]

    def _rows_with_label_and_choices(self, rows: Rows) -> Iterator[tuple[Record, str, list[str]]]:
        """Yield each row with its label as text, and its choices."""
        for row in rows:
            label = row.values[self.options.label]
            is_wrapped = isinstance(label, list) and len(label) == 1
            yield row, label_name(row, label[0] if is_wrapped else label), self.choices(row)

    def learn_from_rows(self, rows: Rows) -> None:
        """Resolve `first_choice` if the labels are letters, or numbers that count from 1 and reach the last choice."""
        if self.first_choice is not None or all(
            name in choices for _, name, choices in self._rows_with_label_and_choices(rows)
        ):
            return
        labels = {(name, len(choices)) for _, name, choices in self._rows_with_label_and_choices(rows) if name != "-1"}
        counts_from_one = any(name == str(count) for name, count in labels)
        candidates: list[Any] = ["A", "a", 1] if counts_from_one else ["A", "a"]
        for first in candidates:
            if labels and all(name in _choice_names(first, count) for name, count in labels):
                self.first_choice = first
                self.resolve(first_choice=first)

    def labels(self, rows: Rows) -> Iterator[Any]:
        """Yield the index of each row's right choice, or None for the label -1.

        A label is a choice's name (`B`, `1`) or its text. If all labels can be read as names, they are.
        """

        def names_of(row: Record, choices: list[str]) -> list[str]:
            """Return the names of a row's choices: those in its cell, or else consecutive letters or numbers."""
            own = _named_choices(row.values.get((self.options.choices or [""])[0]))
            return list(own) or _choice_names(self.first_choice, len(choices))

        are_names = all(
            name in ("-1", *names_of(row, choices)) for row, name, choices in self._rows_with_label_and_choices(rows)
        )
        are_texts = not are_names and all(
            name in choices for _, name, choices in self._rows_with_label_and_choices(rows)
        )
        for row, name, choices in self._rows_with_label_and_choices(rows):
            names = names_of(row, choices)
            if name in ("-1", *names) and not are_texts:
                yield None if name == "-1" else np.array([names.index(name)], np.int32)
            elif name in choices:
                yield np.array([choices.index(name)], np.int32)
            else:
                problem = f"The label {name!r} is neither a choice nor a place from {names[0]} to {names[-1]}."
                raise BadRecord(row.place, problem)

    def check_examples(self, examples: Examples, is_training: bool) -> None:
        """Accept a constant label: each choice is scored alone, so the right one may always come first."""

    def tokenize(self, rows: Rows) -> Examples:
        """Tokenize a set, and record the largest number of choices in a row, for the model's `num_labels`."""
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
        """Return the loss and accuracy, after padding all rows to the same number of choices with -inf."""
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
        """Return the likeliest choice, its probability, and the probabilities of all choices."""
        probabilities = [rounded(each) for each in torch.from_numpy(output).softmax(0).tolist()]
        best = int(output.argmax())
        name = _choice_names(self.first_choice, len(output))[best]
        return {
            "prediction": int(name) if name.isdecimal() else name,
            "probability": probabilities[best],
            "probabilities": probabilities,
        }


def _choice_names(first: int | str | None, count: int) -> list[str]:
    """Return the names of `count` choices, such as A, B, C or 1, 2, 3, starting from `first` (0 if None)."""
    if isinstance(first, str):
        return [chr(ord(first) + place) for place in range(count)]
    return [str((first or 0) + place) for place in range(count)]


def _named_choices(cell: Any) -> dict[str, Any]:
    """Return the choices by their names if the cell gives each one, as ARC's and MedQA's do; or else nothing."""
    value = parse_cell(cell)
    if isinstance(value, list) and all(isinstance(each, dict) and {"label", "text"} <= each.keys() for each in value):
        return {str(each["label"]): each["text"] for each in value}
    if isinstance(value, dict) and all(isinstance(value.get(key), list) for key in ("label", "text")):
        return dict(zip(map(str, value["label"]), value["text"], strict=False))
    return value if isinstance(value, dict) else {}
