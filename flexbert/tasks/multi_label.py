"""Multi-label classification: any number of classes for each row."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flexbert.data.cells import parse_cell
from flexbert.data.records import BadRecord, Record
from flexbert.registry import register
from flexbert.tasks.classification import Classification
from flexbert.tasks.examples import Examples
from flexbert.tasks.labels import NO_LABEL, flagged_labels, label_name
from flexbert.tasks.rows import Rows, list_in
from flexbert.tasks.supervised import SupervisedTask, rounded

SEPARATORS = "[,;|]"  # between the labels in one cell
_BITS = {"0": 0, "1": 1, "false": 0, "true": 1}


@register("task", "multi_label")
class MultiLabel(Classification):
    """Decides each class by itself, by binary cross-entropy. A row lists its labels, or has a 0/1 vector.

    Args:
        class_weights: What the loss of the rows that have a label is multiplied by; 1 if it is not named.
            `balanced` makes them weigh as much as the rows that lack it.
    """

    best_metric = "micro_f1"
    problem_type = "multi_label_classification"

    def names_in(self, row: Record) -> list[str]:
        value = row.values[self.options.label]
        flags = parse_cell(value)
        if isinstance(flags, dict):
            return flagged_labels(row, flags)
        names = [label_name(row, label) for label in list_in(row, self.options.label, SEPARATORS)]
        if value is None or any(re.fullmatch(r"0?\.\d+", name) for name in names):
            raise BadRecord(row.place, f"The label is {value!r:.40}. Give a list of names, or of 0s and 1s.")
        return names

    def find_names(self, rows: Rows) -> list[str]:
        """Return the label names in the training rows; for 0/1 vectors, their indices as text."""
        if not self._labels_are_multi_hot(rows):
            return super().find_names(rows)
        usual_length = Counter(len(self.names_in(row)) for row in rows).most_common(1)[0][0]
        return [str(place) for place in range(usual_length)]

    def labels(self, rows: Rows) -> Iterator[Any]:
        """Yield each row's labels as a 0/1 array of [1, classes], or None if the row is marked as unlabelled."""
        has_vectors, classes = self._labels_are_multi_hot(rows), len(self.label_names)
        for row in rows:
            names = self.names_in(row)
            if not has_vectors:
                numbers = self.label_numbers(row, names)
                yield None if NO_LABEL in numbers else np.isin(range(classes), numbers).astype(np.int32)[None]
            elif len(names) == classes:
                yield np.array([[_BITS[bit.lower()] for bit in names]], np.int32)
            else:
                problem = f"This 0/1 vector has {len(names)} places, and there are {classes} labels."
                raise BadRecord(row.place, f"{problem} Give each label one place.")

    def _labels_are_multi_hot(self, rows: Rows) -> bool:
        """Return whether the labels are 0/1 vectors, and not lists of the classes named 0 and 1."""
        if isinstance(parse_cell(rows.first.values[self.options.label]), dict):
            return False
        shortest, repeats = math.inf, False
        for names in map(self.names_in, rows):
            if not all(name.lower() in _BITS for name in names):
                return False
            shortest = min(shortest, len(names))
            repeats |= len(set(names)) < len(names)
        return shortest > 1 or repeats

    def balanced_weights(self, labels: np.ndarray) -> np.ndarray:
        """Return each class's `pos_weight`: the rows that lack it divided by those that have it."""
        counts = labels.sum(0)
        return np.where(counts, (len(labels) - counts).clip(min=1) / counts.clip(min=1), 1)

    def check_examples(self, examples: Examples, is_training: bool) -> None:
        """Check only that the labels vary. The check for too many classes does not apply."""
        SupervisedTask.check_examples(self, examples, is_training)

    def criterion(self, outputs: Tensor, labels: Tensor) -> Tensor:
        weights = self.loss_weights if self.training else None
        return F.binary_cross_entropy_with_logits(outputs, labels.to(outputs.dtype), pos_weight=weights)

    def predicted_labels(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs > 0).astype(np.int32)

    def metrics(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Return micro F1, macro F1, and the share of rows with every label right."""
        from sklearn import metrics

        predicted = self.predicted_labels(outputs)
        return {
            "micro_f1": metrics.f1_score(labels, predicted, average="micro", zero_division=math.nan),
            "macro_f1": metrics.f1_score(labels, predicted, average="macro", zero_division=0),
            "subset_accuracy": metrics.accuracy_score(labels, predicted),
        }

    def predict(self, output: np.ndarray) -> dict[str, Any]:
        probabilities = map(rounded, torch.from_numpy(output).sigmoid().tolist())
        return {
            "prediction": [self.typed_label(number) for number in np.flatnonzero(output > 0).tolist()],
            "probabilities": dict(zip(self.label_names, probabilities, strict=True)),
        }
