"""Each task's usual metrics, over a whole evaluation set at once, in 64 bits.

The tests hold each to scikit-learn's, scipy's or seqeval's. One that is undefined for a set is 0.
"""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from flexbert.config.task import TaskConfig
from flexbert.errors import UserError
from flexbert.finetune.entities import TagScheme, are_entity_tags

LOWER_IS_BETTER = ("loss", "mse")
_USUAL = ("entity_f1", "spearman", "accuracy", "micro_f1", "f1")


def score(
    task: TaskConfig, logits: list[np.ndarray], labels: list[np.ndarray], groups: list[str] | None
) -> dict[str, float]:
    """`logits` and `labels` have an entry for each row."""
    if task.kind == "multiple_choice":
        most = max(each.shape[1] for each in logits)
        logits = [np.pad(each, [(0, 0), (0, most - each.shape[1])], constant_values=-np.inf) for each in logits]
    outputs, truth = np.concatenate(logits, dtype=np.float64), np.concatenate(labels)
    if task.kind == "regression":
        scores = _regression(outputs[:, 0], truth.astype(np.float64))
    elif task.kind == "multi_label":
        scores = _multi_label(outputs, truth.reshape(outputs.shape) == 1)
    else:
        scores = _single_label(outputs, truth, has_classes=task.kind != "multiple_choice")

    if task.kind == "token_classification" and are_entity_tags(names := task.label_names or []):
        scores |= _entity_scores(TagScheme(names), [each.argmax(1) for each in logits], labels)
    if groups and task.kind != "regression":
        is_right = defaultdict[str, bool](lambda: True)
        for group, output, label in zip(groups, logits, labels, strict=True):
            predicted = output[0] > 0 if task.kind == "multi_label" else output.argmax(1)
            is_right[group] &= bool((predicted == label).all())
        scores["exact_match"] = sum(is_right.values()) / len(is_right)
    return {name: float(value) for name, value in scores.items()}


def scores_by_class(
    task: TaskConfig, logits: list[np.ndarray], labels: list[np.ndarray]
) -> dict[str, dict[str, float]]:
    """For each label, or each type of entity. `support` counts the true ones."""
    if not (names := task.label_names):
        return {}
    if task.kind == "multi_label":
        rows = ([each[0] > 0 for each in logits], labels)
        found, real = ({(row, names[bit]) for row, bit in np.argwhere(bits).tolist()} for bits in rows)
    elif task.kind == "token_classification" and are_entity_tags(names):
        rows = ([each.argmax(1) for each in logits], labels)
        found, real = ({(tuple(where), type) for type, *where in _entities(TagScheme(names), tags)} for tags in rows)
        names = sorted({type for _, type in found | real})
    else:
        numbers = (np.concatenate(logits).argmax(1), np.concatenate(labels))
        found, real = (set(enumerate(names[number] for number in each)) for each in numbers)
    right, said, true = (Counter(name for _, name in each) for each in (found & real, found, real))
    return {
        name: {
            "precision": right[name] / max(1, said[name]),
            "recall": right[name] / max(1, true[name]),
            "f1": 2 * right[name] / max(1, said[name] + true[name]),
            "support": true[name],
        }
        for name in names
    }


def deciding_metric(task: TaskConfig, some_labels: list[np.ndarray], groups: list[str] | None) -> str:
    """The config's, checked now and not after an epoch; or the task's usual one."""
    rows = [1 if task.kind == "multi_label" else len(each) for each in some_labels]
    if task.kind == "question_answering":
        known = ["loss", "exact_match", "f1"]
    else:
        outputs = 1 + max(map(int, np.concatenate(some_labels))) if task.choices else len(task.label_names or [None])
        known = [*score(task, [np.zeros((n, outputs)) for n in rows], some_labels, groups and [""] * len(rows))]
    if task.metric and task.metric not in known:
        raise UserError(f"task.metric is '{task.metric}', but this task has {', '.join(known)}. Choose one of them.")
    return task.metric or next(name for name in _USUAL if name in known)


def _single_label(logits: np.ndarray, truth: np.ndarray, has_classes: bool) -> dict[str, float]:
    predicted, classes = logits.argmax(1), logits.shape[1]
    loss = F.cross_entropy(torch.from_numpy(logits), torch.from_numpy(truth).long()).item()
    scores = {"loss": loss, "accuracy": np.mean(predicted == truth)}
    if not has_classes:
        return scores
    right, said, real = (
        np.bincount(each, minlength=classes).astype(np.float64)
        for each in (truth[predicted == truth], predicted, truth)
    )
    f1, rows = _f1(right, said, real), float(len(truth))
    scores["macro_f1"] = f1[said + real > 0].mean()
    spread = np.sqrt((rows**2 - said @ said) * (rows**2 - real @ real))
    scores["matthews"] = (right.sum() * rows - said @ real) / spread if spread else 0
    if classes == 2:
        # The share of pairs in which the positive example has the higher score, by the sum of their ranks.
        wins = _ranks(logits[:, 1] - logits[:, 0])[truth == 1].sum() - real[1] * (real[1] + 1) / 2
        scores |= {"f1": f1[1], "auroc": wins / max(1, real.prod())}
    return scores


def _multi_label(logits: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    predicted = logits > 0
    counts = np.stack([predicted & truth, predicted, truth]).sum(1)  # [3, labels]
    return {
        "loss": F.binary_cross_entropy_with_logits(torch.from_numpy(logits), torch.from_numpy(truth).double()).item(),
        "micro_f1": float(_f1(*counts.sum(1))),
        "macro_f1": _f1(*counts).mean(),
        "subset_accuracy": (predicted == truth).all(1).mean(),
    }


def _regression(predicted: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    mse = np.mean((predicted - truth) ** 2)
    spearman = _correlation(_ranks(predicted), _ranks(truth))
    return {"loss": mse, "mse": mse, "pearson": _correlation(predicted, truth), "spearman": spearman}


def _entity_scores(scheme: TagScheme, predicted: list[np.ndarray], truth: list[np.ndarray]) -> dict[str, float]:
    """An entity is right if its type and both its ends are."""
    found, real = _entities(scheme, predicted), _entities(scheme, truth)
    right = len(found & real)
    return {
        "entity_precision": right / max(1, len(found)),
        "entity_recall": right / max(1, len(real)),
        "entity_f1": 2 * right / max(1, len(found) + len(real)),
    }


def _entities(scheme: TagScheme, rows: list[np.ndarray]) -> set[tuple[Any, ...]]:
    return {(*entity, row) for row, tags in enumerate(rows) for entity in scheme.entities(tags.tolist())}


def _f1(right: np.ndarray, said: np.ndarray, real: np.ndarray) -> np.ndarray:
    return 2 * right / np.maximum(1, said + real)


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    return np.corrcoef(one, other)[0, 1] if np.ptp(one) and np.ptp(other) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """From 1. Ties share the mean of theirs."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse]
