"""Regression: one number for each text or pair of texts."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from flexbert.config.run import RunConfig
from flexbert.convert.stored import StoredModel
from flexbert.data.cells import as_number
from flexbert.data.records import BadRecord, Record
from flexbert.registry import register
from flexbert.tasks.examples import Examples
from flexbert.tasks.supervised import Outputs, SupervisedTask


@register("task", "regression")
class Regression(SupervisedTask):
    """Predicts a number, by squared error.

    The head learns standardized labels, since an optimizer's steps suit a spread of 1. The model's outputs, and so
    its scores and predictions, are on the labels' own scale.
    """

    head_name = "sequence_classification"
    best_metric = "spearman"
    label_mean, label_std = 0.0, 1.0

    def label(self, row: Record) -> float | None:
        """Return a row's label as a number, or None if it is a class-label column's -1, which means unlabelled."""
        value = row.values[self.options.label]
        if value == -1 and self.options.label in row.class_names:
            return None
        number = as_number(value)
        if number is None:
            hint = ", or pass --kind multi_label if it lists labels" if "," in str(value) else ""
            raise BadRecord(row.place, f"The label {value!r:.40} is not a number. Write it like 3.5{hint}.")
        return number

    def learn_from_examples(self, examples: Examples) -> None:
        labels = examples.labels.concatenated()
        self.label_mean = float(labels.mean())
        self.label_std = float(labels.std()) if np.ptp(labels) else 1.0

    def model_options(self, model_config: Any, stated: Mapping[str, Any], pretrained: StoredModel | None) -> dict:
        return super().model_options(model_config, stated, pretrained) | {
            "num_labels": 1,
            "problem_type": "regression",
            "target_mean": stated.get("target_mean", self.label_mean),
            "target_std": stated.get("target_std", self.label_std),
        }

    def options_to_keep(self, model_config: Mapping[str, Any]) -> dict[str, Any]:
        return {"target_mean": model_config.get("target_mean", 0.0), "target_std": model_config.get("target_std", 1.0)}

    def setup(self, model: Any, config: RunConfig) -> None:
        self.label_std = model.config.target_std

    def criterion(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the mean squared error: in units of the labels' standard deviation in training, else in their own."""
        unit = self.label_std if self.training else 1.0
        return ((outputs[:, 0] - labels) / unit).square().mean()

    def metrics(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Return the mean squared error, and Pearson's and Spearman's correlations."""
        from scipy import stats

        predicted = outputs[:, 0]
        both_vary = np.ptp(predicted) > 0 and np.ptp(labels) > 0
        return {
            "mse": np.mean((predicted - labels) ** 2),
            "pearson": stats.pearsonr(predicted, labels)[0] if both_vary else math.nan,
            "spearman": stats.spearmanr(predicted, labels)[0] if both_vary else math.nan,
        }

    def sample_outputs(self, examples: Examples) -> Outputs:
        return dict(enumerate(np.random.default_rng(0).random((len(examples), 1, 1))))

    def predict(self, output: np.ndarray) -> dict[str, Any]:
        return {"prediction": float(str(output[0]))}  # the digits that 32 bits have, on any scale
