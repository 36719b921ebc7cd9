"""Classification: one class for each text or pair of texts. Other tasks with classes build on it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from flexbert.config.run import RunConfig
from flexbert.convert.stored import StoredModel
from flexbert.data.cells import as_list, looks_like_a_list, parse_cell
from flexbert.data.checks import refuse
from flexbert.data.records import BadRecord, Record
from flexbert.errors import UserError
from flexbert.registry import register
from flexbert.tasks.examples import Examples
from flexbert.tasks.labels import NO_LABEL, LabelNumbers, find_label_names, flagged_labels, label_name, quoted_list
from flexbert.tasks.rows import Rows
from flexbert.tasks.supervised import Outputs, SupervisedTask, rounded


@register("task", "classification")
class Classification(SupervisedTask):
    """Picks one class for each row, by cross-entropy.

    Args:
        class_weights: What each label's training loss is multiplied by; 1 if it is not named. `balanced` gives each
            class an equal share of the loss.
    """

    head_name = "sequence_classification"
    best_metric = "accuracy"
    problem_type = "single_label_classification"
    loss_weights: Tensor | None
    is_trained = False  # then the labels' names are the model's, and a file's must match them
    label_type = "text"  # or integer or boolean, as the training data had them; predictions have the same type

    def __init__(self, class_weights: Literal["balanced"] | dict[str, NonNegativeFloat] | None = None) -> None:
        super().__init__()
        self.class_weights = class_weights
        self.register_buffer("loss_weights", None, persistent=False)

    @property
    def label_names(self) -> list[str]:
        return self.options.label_names or []

    def names_in(self, row: Record) -> list[str]:
        """Return the names of a row's labels."""
        value = row.values[self.options.label]
        flags = parse_cell(value)
        items = flagged_labels(row, flags) if isinstance(flags, dict) else as_list(value)
        if items is None and not looks_like_a_list(value):
            return [label_name(row, value)]
        if items is None or len(items) != 1:
            raise BadRecord(
                row.place, f"The label {value!r:.40} is not one label. Give one, or pass --kind multi_label."
            )
        return [label_name(row, items[0])]

    def find_names(self, rows: Rows) -> list[str]:
        """Return the names of all labels in the training rows."""
        column = self.options.label
        if isinstance(parse_cell(rows.first.values[column]), dict):
            return list({name: None for row in rows for name in _require_label_flags(row, column)})
        return find_label_names(((row, self.names_in(row)) for row in rows), rows.origin, column, not self.pools)

    def learn_from_rows(self, rows: Rows) -> None:
        """Resolve the label names (from the config, the file's schema or the rows), and how they map to numbers."""
        given, schema = self.options.label_names, rows.first.class_names.get(self.options.label)
        self.resolve(label_names=given or schema or self.find_names(rows))
        renamed = None if self.is_trained else schema
        self.label_numbers = LabelNumbers(self.label_names, self.options.label, bool(given or schema), renamed)

    def labels(self, rows: Rows) -> Iterator[Any]:
        """Yield each row's class number as an array of one, or None if the row is marked as unlabelled."""
        for row in rows:
            numbers = self.label_numbers(row, self.names_in(row))
            yield None if NO_LABEL in numbers else np.array(numbers, np.int32)

    def learn_from_examples(self, examples: Examples) -> None:
        """Resolve the class weights, and whether predictions are written as text, integers or booleans."""
        cells = (row.values[self.options.label] for row in examples.rows)
        types = {type(label) for cell in cells for label in (cell if isinstance(cell, list) else [cell])}
        if types == {bool} and set(self.label_names) <= {"True", "False"}:
            self.label_type = "boolean"
        elif types <= {int, float} and all(name.removeprefix("-").isdecimal() for name in self.label_names):
            self.label_type = "integer"

        if self.class_weights == "balanced":
            weights = self.balanced_weights(examples.labels.concatenated()).tolist()
            self.resolve(class_weights=dict(zip(self.label_names, weights, strict=True)))
        elif self.class_weights:
            if unknown := [name for name in self.class_weights if name not in self.label_names]:
                known = quoted_list(self.label_names)
                raise UserError(f"The class weights name {unknown[0]!r}, but the labels are {known}. Correct it.")
            self.resolve(class_weights={name: self.class_weights.get(name, 1.0) for name in self.label_names})

    def balanced_weights(self, labels: np.ndarray) -> np.ndarray:
        """Return the weights that give each class in the training set an equal share of the loss."""
        counts = np.bincount(labels, minlength=len(self.label_names))
        return np.where(counts, counts.sum() / np.count_nonzero(counts) / counts.clip(min=1), 1)

    def check_examples(self, examples: Examples, is_training: bool) -> None:
        """Also refuse a training set that has nearly a class for each row."""
        super().check_examples(examples, is_training)
        labels = examples.labels.concatenated()
        classes = len(np.unique(labels))
        if is_training and classes > max(4, len(labels) / 2):
            problem = (
                f"{examples.origin} has {classes:,} classes in {len(labels):,} rows: nearly a class for each row. "
                f"Check that '{self.options.label}' is the right column; for a quantity, pass --kind regression."
            )
            refuse("many_classes", self.options.allow, problem)

    def model_options(self, model_config: Any, stated: Mapping[str, Any], pretrained: StoredModel | None) -> dict:
        options = super().model_options(model_config, stated, pretrained)
        return options | {"num_labels": len(self.label_names), "problem_type": self.problem_type}

    def describe_model(self, stored: StoredModel) -> StoredModel:
        stored = super().describe_model(stored)
        return replace(stored, task_inputs=stored.task_inputs | {"label_type": self.label_type})

    def setup(self, model: nn.Module, config: RunConfig) -> None:
        if weights := self.options.own_keys().get("class_weights"):
            self.loss_weights = torch.tensor([*weights.values()])

    def criterion(self, outputs: Tensor, labels: Tensor) -> Tensor:
        weights = self.loss_weights if self.training else None
        return F.cross_entropy(outputs, labels.long(), weights, reduction="sum") / len(labels)

    def metrics(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Return accuracy, macro F1 and Matthews' correlation; with two classes, also F1 and AUROC."""
        from sklearn import metrics

        predicted, is_constant = outputs.argmax(1), not np.ptp(labels)
        scores = {
            "accuracy": metrics.accuracy_score(labels, predicted),
            "macro_f1": metrics.f1_score(labels, predicted, average="macro", zero_division=0),
            "matthews": math.nan if is_constant else metrics.matthews_corrcoef(labels, predicted),
        }
        if outputs.shape[1] == 2:
            margins = outputs[:, 1] - outputs[:, 0]
            can_rank = not is_constant and np.isfinite(margins).all()
            scores["f1"] = metrics.f1_score(labels, predicted, zero_division=math.nan)
            scores["auroc"] = metrics.roc_auc_score(labels, margins) if can_rank else math.nan
        return scores

    def predicted_labels(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(1)

    def scores_by_class(self, examples: Examples, outputs: Outputs) -> dict[str, dict[str, float]]:
        """Return scikit-learn's precision, recall, F1 and support for each label."""
        from sklearn.metrics import precision_recall_fscore_support

        labels = np.concatenate([examples.labels[number] for number in outputs])
        predicted = self.predicted_labels(np.concatenate(list(outputs.values())))
        classes = np.arange(len(self.label_names))
        table = precision_recall_fscore_support(labels, predicted, labels=classes, zero_division=0)
        return {
            name: {"precision": float(precision), "recall": float(recall), "f1": float(f1), "support": int(support)}
            for name, precision, recall, f1, support in zip(self.label_names, *table, strict=True)
        }

    def sample_outputs(self, examples: Examples) -> Outputs:
        random, classes = np.random.default_rng(0), len(self.label_names)
        return {number: random.random((len(label), classes)) for number, label in enumerate(examples.labels)}

    def typed_label(self, number: int) -> str | int | bool:
        """Return the label of class `number` as a string, integer or boolean, as the training data had it."""
        name = self.label_names[number]
        if self.label_type == "boolean":
            return name == "True"
        return int(name) if self.label_type == "integer" else name

    def predict(self, output: np.ndarray) -> dict[str, Any]:
        """Return the likeliest label, its probability, and the probabilities of all labels."""
        logits = output.tolist()  # for a few numbers, plain Python is several times faster than torch
        largest = max(logits)
        best, weights = logits.index(largest), [math.exp(logit - largest) for logit in logits]
        total = sum(weights)
        probabilities = [rounded(weight / total) for weight in weights]
        return {
            "prediction": self.typed_label(best),
            "probability": probabilities[best],
            "probabilities": dict(zip(self.label_names, probabilities, strict=True)),
        }


def _require_label_flags(row: Record, column: str) -> dict[str, Any]:
    """Return a cell that maps labels to flags as a dict, or raise if it holds no dict."""
    flags = parse_cell(row.values[column])
    if not isinstance(flags, dict):
        raise BadRecord(row.place, f"The label is {flags!r:.40}. Map each label to 0 or 1, as in the first row.")
    return flags
