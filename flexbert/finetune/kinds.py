"""Telling the kind of a task from its training data. Where it could be two, the user is asked."""

import re
from collections import Counter
from typing import Any

from flexbert.config.task import Kind, TaskConfig
from flexbert.data.records import Record
from flexbert.errors import UserError
from flexbert.finetune.answers import are_answers
from flexbert.finetune.cells import as_list, as_number, looks_like_a_list
from flexbert.finetune.entities import are_entity_tags
from flexbert.finetune.labels import SEPARATORS

_MOST_CODES = 10  # more whole numbers than this are classes only if they count up from 0 or 1


def settle_kind(task: TaskConfig, records: list[Record]) -> None:
    """Fill in what the config leaves to the training data."""
    first = records[0].values
    task.text_pair = task.text_pair or ("text_pair" if "text_pair" in first else None)
    task.choices = task.choices or (["choices"] if "choices" in first else None)
    task.kind = task.kind or _infer_kind(task, records)
    if (task.kind == "multiple_choice") != bool(task.choices):
        raise UserError(
            "Multiple choice, and no other kind of task, needs choices. Name their columns with --choices; "
            "for another kind, leave that out, and rename any column 'choices'."
        )


def _infer_kind(task: TaskConfig, records: list[Record]) -> Kind:
    def either(doubt: str, one: Kind, other: Kind) -> UserError:
        return UserError(f"The labels of {task.train[0]} {doubt}. Pass --kind {one} or --kind {other} (task.kind).")

    if task.choices:
        return "multiple_choice"
    texts, labels = ([record.values.get(column) for record in records] for column in (task.text, task.label))
    if task.text_pair and any(map(are_answers, labels)):
        return "question_answering"
    are_lists = any(as_list(label) is not None or looks_like_a_list(label) for label in labels)
    if are_lists and (as_list(texts[0]) is not None or looks_like_a_list(texts[0])):
        return "token_classification"

    tags = [as_list(label) or str(label).split() for label in labels]
    one_for_each_word = [len(own) == len(str(text).split()) for own, text in zip(tags, texts, strict=True)]
    if sum(one_for_each_word) > 0.9 * len(records):
        if are_entity_tags(str(tag) for own in tags for tag in own):
            return "token_classification"
        if len({len(own) for own in tags}) > 2:
            plain: Kind = "multi_label" if are_lists else "classification"
            raise either("are as many as each text's words", "token_classification", plain)
    if are_lists:
        return "multi_label"
    if task.label in records[0].class_names:
        return "classification"
    if task.label_names and not any((as_number(label) or 0) % 1 for label in labels):
        return "classification"

    numbers = [number for label in labels if (number := _as_any_number(label)) is not None]
    if 2 * len(numbers) > len(labels):
        if any(number % 1 for number in numbers):
            return "regression"
        distinct = set(numbers)
        count_up = -1 <= min(distinct) <= 1 and len(distinct) > 0.8 * max(distinct)
        if len(distinct) > _MOST_CODES and not count_up:
            doubt = f"are {len(distinct)} whole numbers from {min(distinct):g} to {max(distinct):g}"
            raise either(doubt, "regression", "classification")
    elif joined := _joined_labels(labels):
        raise either(f"may be several in one cell, as in {joined!r}", "multi_label", "classification")
    return "classification"


def _as_any_number(label: Any) -> float | None:
    """Also as a spreadsheet shows it. Reading the labels then asks for the plain form."""
    return as_number(re.sub(r"[%$€£\s]|[,.](?=\d{3}[,.])", "", str(label)).replace(",", "."))


def _joined_labels(labels: list[Any]) -> str | None:
    """A label whose parts all occur in other labels."""
    parts = {str(label): {part.strip() for part in re.split(SEPARATORS, str(label))} for label in labels}
    counts = Counter(part for own in parts.values() for part in own)
    return next((label for label, own in parts.items() if len(own) > 1 and all(counts[each] > 1 for each in own)), None)
