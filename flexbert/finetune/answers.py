"""Extractive question answering: a record's answers, the span that a model picks, and SQuAD's scores."""

import ast
import json
import re
import string
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from flexbert.data.records import BadRecord, Record

USUAL_ANSWER_TOKENS = 30  # as in BERT
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Answer(NamedTuple):
    """`context[start:end]`. Where there is none, the text is empty."""

    text: str
    start: int = 0
    end: int = 0
    probability: float = 1.0


def answers_in(record: Record, column: str, context: str) -> list[Answer]:
    """An offset that misses its text is mended, if the text has only one place in the context."""
    found = []
    for text, start in _texts_and_starts(record, column):
        if not text.strip():
            raise BadRecord(record.place, "The answer is empty. Fill it in; or, for no answer, write [].")
        if start is None or start < 0 or not context.startswith(text, start):
            if text not in context:
                raise BadRecord(record.place, f"The answer {text!r:.60} is not in the context. Copy it from there.")
            if start is not None and context.count(text) > 1:
                problem = f"The answer {text!r:.60} is not at character {start} of the context."
                raise BadRecord(record.place, f"{problem} Correct answer_start, which counts from 0.")
            whole_word = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", context)
            start = whole_word.start() if whole_word else context.index(text)
        found.append(_trimmed(context, start, start + len(text)))
    return found


def are_answers(value: Any) -> bool:
    return "answer_start" in str(value)


def _texts_and_starts(record: Record, column: str) -> list[tuple[str, int | None]]:
    value = _parsed(record.values[column])
    try:
        if isinstance(value, dict):
            texts = value["text"] if isinstance(value["text"], list) else [value["text"]]
            starts = np.ravel(value.get("answer_start", [None] * len(texts)))
            pairs = list(zip(texts, starts, strict=True))
        elif isinstance(value, list):
            pairs = [(x["text"], x.get("answer_start")) if isinstance(x, dict) else (x, None) for x in value]
        else:
            pairs = [(value, record.values.get("answer_start") or None)]
        return [("" if text is None else str(text), None if at is None else int(float(at))) for text, at in pairs]
    except (KeyError, ValueError, TypeError):
        example = '{"text": ["Paris"], "answer_start": [12]}'
        raise BadRecord(record.place, f"Cannot read the answers {value!r:.60}. Write them like {example}.") from None


class _ArraysAsLists(ast.NodeTransformer):
    """pandas writes `array([12], dtype=int32)` into a CSV file's cell."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return node.args[0] if node.args else node


def _parsed(cell: Any) -> Any:
    """A cell's JSON or Python literal. Other text, such as `[1]`, is the answer itself."""
    if isinstance(cell, str) and re.match(r"""\s*(\[\s*\]|[\[{\s]+['"])""", cell):
        with suppress(ValueError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return ast.literal_eval(_ArraysAsLists().visit(ast.parse(cell.strip(), mode="eval")))
    return cell


def _trimmed(context: str, start: int, end: int, probability: float = 1.0) -> Answer:
    """A byte-level token's offsets take in the space before it."""
    text = context[start:end]
    start += len(text) - len(text.lstrip())
    return Answer(text.strip(), start, start + len(text.strip()), probability)


def token_span(offsets: np.ndarray, answers: Sequence[Answer]) -> np.ndarray:
    """The first answer's first and last tokens. A window that lacks any of it points to its first token."""
    inside = np.flatnonzero(offsets[:, 0] >= 0)
    if answers and len(inside):
        (starts, ends), answer = offsets[inside].T, answers[0]
        covered = inside[(ends > answer.start) & (starts < answer.end)]
        if len(covered) and starts[0] <= answer.start and answer.end <= ends[-1]:
            return np.array([[covered[0], covered[-1]]], np.int32)
    return np.zeros((1, 2), np.int32)


def best_answer(
    context: str, windows: Sequence[tuple[np.ndarray, np.ndarray]], most_tokens: int, may_be_none: bool
) -> Answer:
    """The span whose two logits have the highest sum in any window. Each has its offsets, and [2, tokens] logits.

    As in BERT, there is no answer if the first token scores higher than that in every window.
    """
    spans, nones = [], []
    for places, (starts, ends) in windows:
        normalizer = np.logaddexp.reduce(starts) + np.logaddexp.reduce(ends)
        nones.append((starts[0] + ends[0], Answer("", 0, 0, np.exp(starts[0] + ends[0] - normalizer))))
        if len(inside := np.flatnonzero(places[:, 0] >= 0)):
            lasts = inside[:, None] + np.arange(most_tokens)  # [first token, length]
            sums = np.where(lasts <= inside[-1], starts[inside, None] + ends[lasts.clip(max=inside[-1])], -np.inf)
            first, length = np.unravel_index(sums.argmax(), sums.shape)
            start, end = places[inside[first], 0].item(), places[lasts[first, length], 1].item()
            spans.append((sums.max(), _trimmed(context, start, end, np.exp(sums.max() - normalizer))))
    return max([*spans, min(nones)] if may_be_none or not spans else spans, key=lambda scored: scored[0])[1]


def squad_scores(predicted: Sequence[str], truth: Sequence[Sequence[str]]) -> dict[str, float]:
    """Each question counts by the one of its answers that fits best."""
    matches, overlaps = [], []
    for said, answers in zip(map(_words, predicted), truth, strict=True):
        right = [words for words in map(_words, answers) if words] or [[]]
        matches.append(said in right)
        overlaps.append(max(_word_f1(said, words) for words in right))
    return {"exact_match": float(np.mean(matches)), "f1": float(np.mean(overlaps))}


def _words(text: str) -> list[str]:
    """SQuAD ignores case, punctuation and English articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _word_f1(said: list[str], right: list[str]) -> float:
    return 2 * (Counter(said) & Counter(right)).total() / len(said + right) if said or right else 1.0
