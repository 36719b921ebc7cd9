"""Infer the kind of a supervised task from its training data. Where it could be two, ask the user."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from flexbert.config.task import TaskConfig
from flexbert.data.cells import as_list, as_number, looks_like_a_list, parse_cell
from flexbert.errors import UserError
from flexbert.tasks.entities import are_entity_tags, spans_in
from flexbert.tasks.labels import flagged_labels
from flexbert.tasks.multi_label import SEPARATORS
from flexbert.tasks.rows import Rows, column_names

_MOST_CODES = 10  # more whole numbers than this are classes only if they count up from 0 or 1


def kind_from_columns(options: TaskConfig) -> str | None:
    """Return `multiple_choice` or `question_answering` if the column names imply it, and else None."""
    columns = column_names(options.train, options)
    if options.choices or "choices" in columns:
        return "multiple_choice"
    names_none = (options.text, options.text_pair, options.label) == ("text", None, "label")
    if names_none and {"question", "context"} <= columns and not {"text", "label"} & columns:
        return "question_answering"
    return None


def kind_from_labels(options: TaskConfig, rows: Rows) -> str:
    """Infer the kind of task from the training rows' labels. Raise if they fit two kinds."""

    def labels() -> Iterator[Any]:
        return (row.values[options.label] for row in rows)

    def ambiguous(doubt: str, one: str, other: str) -> UserError:
        return UserError(f"The labels of {options.train[0]} {doubt}. Pass --kind {one} or --kind {other} (task.kind).")

    if options.text_pair and any("answer_start" in str(label) for label in labels()):
        return "question_answering"
    if any(spans_in(label) for label in labels()):
        return "token_classification"
    if all(isinstance(parse_cell(label), dict) for label in labels()):
        has_one_each = all(len(flagged_labels(row, parse_cell(row.values[options.label]))) == 1 for row in rows)
        return "classification" if has_one_each else "multi_label"
    are_lists = any(_is_list(label) for label in labels())
    if are_lists and _is_list(rows.first.values.get(options.text)):
        return "token_classification"

    tags, tag_counts, rows_with_a_tag_for_each_word = set[str](), set[int](), 0
    for row in rows:
        own = as_list(row.values[options.label]) or str(row.values[options.label]).split()
        tag_counts.add(len(own))
        if len(own) == len(str(row.values.get(options.text)).split()):
            rows_with_a_tag_for_each_word += 1
            tags.update(map(str, own))
    if rows_with_a_tag_for_each_word > 0.9 * len(rows):
        if are_entity_tags(tags):
            return "token_classification"
        if len(tag_counts) > 2:
            other = "multi_label" if are_lists else "classification"
            raise ambiguous("are as many as each text's words", "token_classification", other)
    if are_lists:
        return "multi_label"
    if options.label in rows.first.class_names:
        return "classification"
    if options.label_names and not any((as_number(label) or 0) % 1 for label in labels()):
        return "classification"

    counts = Counter(map(str, labels()))
    numbers = {label: number for label in counts if (number := _as_formatted_number(label)) is not None}
    if 2 * sum(counts[label] for label in numbers) > len(rows):
        distinct = set(numbers.values())
        if any(number % 1 for number in distinct):
            return "regression"
        count_up = -1 <= min(distinct) <= 1 and len(distinct) > 0.8 * max(distinct)
        if len(distinct) > _MOST_CODES and not count_up:
            doubt = f"are {len(distinct)} whole numbers from {min(distinct):g} to {max(distinct):g}"
            raise ambiguous(doubt, "regression", "classification")
    elif joined := _find_joined_label(list(counts)):
        raise ambiguous(f"may be several in one cell, as in {joined!r}", "multi_label", "classification")
    return "classification"


def _is_list(cell: Any) -> bool:
    """Return whether a cell holds a list, or text that looks like one even if it does not parse."""
    return as_list(cell) is not None or looks_like_a_list(cell)


def _as_formatted_number(label: str) -> float | None:
    """Parse a number as a spreadsheet may show it, such as `1,200.50 €`."""
    return as_number(re.sub(r"[%$€£\s]|[,.](?=\d{3}[,.])", "", label).replace(",", "."))


def _find_joined_label(labels: list[str]) -> str | None:
    """Return a label such as `a,b` whose parts all occur in other labels too."""
    parts = {label: {part.strip() for part in re.split(SEPARATORS, label)} for label in labels}
    counts = Counter(part for own in parts.values() for part in own)
    return next((label for label, own in parts.items() if len(own) > 1 and all(counts[each] > 1 for each in own)), None)
