"""Extractive question answering: the span of a context that answers a question."""

import logging
import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from flexbert.convert.stored import StoredModel
from flexbert.data.cells import parse_cell
from flexbert.data.records import BadRecord, Record
from flexbert.errors import UserError
from flexbert.registry import register
from flexbert.tasks.examples import Example, Examples, padded_indices, window_starts
from flexbert.tasks.rows import Rows, column_names
from flexbert.tasks.supervised import Outputs, SupervisedTask, rounded

log = logging.getLogger(__name__)

USUAL_ANSWER_TOKENS = 30  # as in BERT
_QUESTION_SHARE = 0.5  # of a window, at most
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Answer(NamedTuple):
    """The span `context[start:end]`. An empty text means that there is no answer."""

    text: str
    start: int = 0
    end: int = 0
    probability: float = 1.0


@register("task", "question_answering")
class QuestionAnswering(SupervisedTask):
    """Predicts an answer's first and last tokens. A long context is read in overlapping windows.

    Args:
        max_answer_tokens: The longest answer that is picked: by default 30, or the training data's longest if that
            is more.
        unanswerable: Whether a question may have no answer, as in SQuAD 2.0. By default, if a training one has none.
    """

    head_name = "question_answering"
    best_metric = "f1"
    pools = False
    truncates = False

    def __init__(self, max_answer_tokens: PositiveInt | None = None, unanswerable: bool | None = None) -> None:
        super().__init__()
        self.max_answer_tokens = max_answer_tokens
        self.unanswerable = unanswerable

    def find_columns(self, files: Sequence[str]) -> None:
        """Take SQuAD's names for the columns that the user did not name."""
        options, columns = self.options, column_names(files, self.options)
        if options.text == "text" and "text" not in columns:
            self.resolve(text="question")
        if not options.text_pair:
            self.resolve(text_pair="text_pair" if "text_pair" in columns else "context")
        if options.label == "label" and "label" not in columns:
            self.resolve(label="answer" if "answer" in columns and "answers" not in columns else "answers")

    def context(self, row: Record) -> str:
        return self.text(row, self.options.text_pair or "context")

    def labels(self, rows: Rows) -> Iterator[list[Answer]]:
        """Yield each row's list of right answers, which is empty if the question has none."""
        for row in rows:
            # As in BERT's reader, SQuAD 2.0's flag wins over any answers that are listed.
            is_impossible = str(row.values.get("is_impossible")).lower() in ("true", "1")
            if is_impossible and "marked_rows" not in self.options.allow:
                yield []
            else:
                yield answers_in(row, self.options.label, self.context(row))

    def scored_content(self, rows: Rows) -> bytes:
        return repr(list(self.labels(rows))).encode()

    def examples_of(self, row: Record, encodings: list[Any]) -> list[Example]:
        """Return windows that each repeat the question. `positions` has each token's offsets in the context, or -1."""
        (whole,), (encoding,) = super().examples_of(row, encodings), encodings
        parts = np.array([-1 if part is None else part for part in encoding.sequence_ids])
        special, question, context = (np.flatnonzero(parts == part) for part in (-1, 0, 1))
        offsets = np.where(parts[:, None] == 1, np.reshape(encoding.offsets, (-1, 2)), -1).astype(np.int32)
        room = self.options.max_seq_len - len(special)
        asked = question[: max(room - len(context), int(room * _QUESTION_SHARE))]
        room -= len(asked)
        windows = []
        for start in window_starts(len(context), room):
            kept = np.sort(np.concatenate([special, asked, context[start : start + room]]))
            windows.append(Example([whole.sequences[0][:, kept]], offsets[kept], was_cut=len(asked) < len(question)))
        return windows

    def attach_label(self, windows: list[Example], label: Any) -> Iterator[tuple[Example, np.ndarray]]:
        """Yield each window with the answer's first and last tokens in it, or with (0, 0) if it lacks the answer."""
        return ((window, token_span(window.positions, label)) for window in windows)

    def learn_from_examples(self, examples: Examples) -> None:
        """Resolve `unanswerable` and `max_answer_tokens` from the training set, unless the user has set them."""
        if self.unanswerable is None:
            self.unanswerable = not all(self.labels(examples.rows))
        if not self.max_answer_tokens:
            self.max_answer_tokens = max(USUAL_ANSWER_TOKENS, 1 + int(np.diff(examples.labels.concatenated()).max()))
        self.resolve(unanswerable=self.unanswerable, max_answer_tokens=self.max_answer_tokens)

    def check_examples(self, examples: Examples, is_training: bool) -> None:
        """Refuse a set with no answers. Warn of unexpected unanswerable rows, and of answers that fit no window."""
        answered, origin = sum(map(bool, self.labels(examples.rows))), examples.origin
        if not answered:
            raise UserError(f"No question of {origin} has an answer, as is usual in a test set. Name a labelled one.")
        if answered < len(examples.rows) and not self.unanswerable:
            log.warning(
                f"Some questions of {origin} have no answer, which this model never says. If it was trained to, "
                "pass --unanswerable (task.unanswerable)."
            )
        held = {row for row, span in zip(examples.row_numbers, examples.labels, strict=True) if span.any()}
        if len(held) < answered:
            lost = answered - len(held)
            log.warning(f"{lost:,} answers in {origin} are whole in no window. Raise --max-seq-len to hold them.")

    def model_options(self, model_config: Any, stated: Mapping[str, Any], pretrained: StoredModel | None) -> dict:
        options = super().model_options(model_config, stated, pretrained)
        return options | {"num_labels": 2, "problem_type": "single_label_classification"}

    def target_indices(self, examples: list[Example]) -> np.ndarray:
        return padded_indices([example.length for example in examples])

    @staticmethod
    def transformers_logits(model: Any, **inputs: Tensor) -> Tensor:
        output = model(**inputs)
        return torch.stack([output.start_logits, output.end_logits], -1)

    def criterion(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the mean cross-entropy of the starts and the ends. `outputs` is [windows, 2, tokens]."""
        return F.cross_entropy(outputs.flatten(0, 1), labels.flatten().long())

    def split_outputs(self, outputs: Tensor, examples: list[Example]) -> list[np.ndarray]:
        parts = zip(super().split_outputs(outputs, examples), examples, strict=True)
        return [part[..., : example.length] for part, example in parts]

    def score(self, examples: Examples, outputs: Outputs) -> dict[str, float]:
        """Return the loss over the windows, and SQuAD's scores for the answers that `predict` would give."""
        windows_by_row, predictions, references = examples.by_row(outputs), [], []
        for number, (row, answers) in enumerate(zip(examples.rows, self.labels(examples.rows), strict=True)):
            if windows := windows_by_row.get(number):
                found = self.predict_row(row, [examples[each] for each in windows], [outputs[each] for each in windows])
                predictions.append(found["prediction"])
                references.append([answer.text for answer in answers])
        losses = [
            self.criterion(torch.from_numpy(outputs[number]), torch.from_numpy(examples.labels[number])).item()
            for number in sorted(outputs)
        ]
        return {"loss": float(np.mean(losses))} | squad_scores(predictions, references)

    def sample_outputs(self, examples: Examples) -> Outputs:
        return {0: np.zeros((1, 2, examples[0].length))}

    def predict_row(self, row: Record, windows: list[Example], outputs: list[np.ndarray]) -> dict[str, Any]:
        scored = [(window.positions, logits[0]) for window, logits in zip(windows, outputs, strict=True)]
        max_tokens = self.max_answer_tokens or USUAL_ANSWER_TOKENS
        text, start, end, probability = best_answer(self.context(row), scored, max_tokens, bool(self.unanswerable))
        return {"prediction": text, "start": start, "end": end, "probability": rounded(probability)}


def answers_in(row: Record, column: str, context: str) -> list[Answer]:
    """Return a row's answers. A wrong offset is corrected if the answer occurs only once in the context."""
    found = []
    for text, start in _texts_and_starts(row, column):
        if not text.strip():
            raise BadRecord(row.place, "The answer is empty. Fill it in; or, for no answer, write [].")
        if start is None or start < 0 or not context.startswith(text, start):
            if text not in context:
                raise BadRecord(row.place, f"The answer {text!r:.60} is not in the context. Copy it from there.")
            if start is not None and context.count(text) > 1:
                problem = f"The answer {text!r:.60} is not at character {start} of the context."
                raise BadRecord(row.place, f"{problem} Correct answer_start, which counts from 0.")
            whole_word = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", context)
            start = whole_word.start() if whole_word else context.index(text)
        found.append(_answer_at(context, start, start + len(text)))
    return found


def _texts_and_starts(row: Record, column: str) -> list[tuple[str, int | None]]:
    """Return each answer's text and stated offset, in any of the forms that SQuAD's copies have."""
    value = parse_cell(row.values[column])
    try:
        if isinstance(value, dict):
            texts = value["text"] if isinstance(value["text"], list) else [value["text"]]
            starts = np.ravel(value.get("answer_start", [None] * len(texts)))
            pairs = list(zip(texts, starts, strict=True))
        elif isinstance(value, list):
            pairs = [(x["text"], x.get("answer_start")) if isinstance(x, dict) else (x, None) for x in value]
        else:
            pairs = [(value, row.values.get("answer_start") or None)]
        return [("" if text is None else str(text), None if at is None else int(float(at))) for text, at in pairs]
    except (KeyError, ValueError, TypeError):
        example = '{"text": ["Paris"], "answer_start": [12]}'
        raise BadRecord(row.place, f"Cannot read the answers {value!r:.60}. Write them like {example}.") from None


def _answer_at(context: str, start: int, end: int, probability: float = 1.0) -> Answer:
    """Return the answer at these offsets, without the space that a byte-level token's offsets include."""
    text = context[start:end]
    start += len(text) - len(text.lstrip())
    return Answer(text.strip(), start, start + len(text.strip()), probability)


def token_span(offsets: np.ndarray, answers: Sequence[Answer]) -> np.ndarray:
    """Return the first answer's first and last tokens in a window; or (0, 0) if the window lacks any of it."""
    inside = np.flatnonzero(offsets[:, 0] >= 0)
    if answers and len(inside):
        (starts, ends), answer = offsets[inside].T, answers[0]
        covered = inside[(ends > answer.start) & (starts < answer.end)]
        if len(covered) and starts[0] <= answer.start and answer.end <= ends[-1]:
            return np.array([[covered[0], covered[-1]]], np.int32)
    return np.zeros((1, 2), np.int32)


def best_answer(
    context: str, windows: Sequence[tuple[np.ndarray, np.ndarray]], max_tokens: int, may_be_none: bool
) -> Answer:
    """Return the span whose start and end logits have the highest sum in any window.

    Args:
        context: The text that the answer is in.
        windows: Each window's token offsets, and its [2, tokens] logits.
        max_tokens: The longest answer.
        may_be_none: As in BERT, give no answer if the first token outscores the best span in every window.
    """
    spans, no_answers = [], []
    for offsets, (starts, ends) in windows:
        log_total = np.logaddexp.reduce(starts) + np.logaddexp.reduce(ends)
        no_answers.append((starts[0] + ends[0], Answer("", 0, 0, np.exp(starts[0] + ends[0] - log_total))))
        inside = np.flatnonzero(offsets[:, 0] >= 0)
        if len(inside):
            lasts = inside[:, None] + np.arange(max_tokens)  # [first token, length]
            sums = np.where(lasts <= inside[-1], starts[inside, None] + ends[lasts.clip(max=inside[-1])], -np.inf)
            first, length = np.unravel_index(sums.argmax(), sums.shape)
            start, end = offsets[inside[first], 0].item(), offsets[lasts[first, length], 1].item()
            spans.append((sums.max(), _answer_at(context, start, end, np.exp(sums.max() - log_total))))
    candidates = [*spans, min(no_answers)] if may_be_none or not spans else spans
    return max(candidates, key=lambda scored: scored[0])[1]


def squad_scores(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Return SQuAD's exact match and F1. Each prediction is scored against the reference that fits it best."""
    matches, overlaps = [], []
    for predicted, answers in zip(map(_normalized_words, predictions), references, strict=True):
        right = [words for words in map(_normalized_words, answers) if words] or [[]]
        matches.append(predicted in right)
        overlaps.append(max(_word_f1(predicted, words) for words in right))
    return {"exact_match": float(np.mean(matches)), "f1": float(np.mean(overlaps))}


def _normalized_words(text: str) -> list[str]:
    """Split a text into words without case, punctuation or English articles, as SQuAD's scorer does."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _word_f1(predicted: list[str], true: list[str]) -> float:
    """Return SQuAD's F1 of the overlap between two bags of words; 1 if both are empty."""
    shared = (Counter(predicted) & Counter(true)).total()
    return 2 * shared / len(predicted + true) if predicted or true else 1.0
