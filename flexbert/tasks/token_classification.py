"""Token classification: a tag for each word, as in named entity recognition."""

import logging
import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flexbert.config.run import RunConfig
from flexbert.data.batch import Arrays, Microbatch
from flexbert.data.cells import as_list
from flexbert.data.checks import refuse
from flexbert.data.records import BadRecord, Record
from flexbert.data.tokenizer import add_prefix_space, fast_backend, splits_words_as_text
from flexbert.errors import UserError
from flexbert.registry import register
from flexbert.tasks.classification import Classification
from flexbert.tasks.entities import Span, TagScheme, are_entity_tags, spans_in, tag_words, word_spans
from flexbert.tasks.examples import Example, Examples, window_starts
from flexbert.tasks.labels import NO_LABEL, label_name
from flexbert.tasks.rows import Rows, checked_text, list_in
from flexbert.tasks.supervised import Outputs, SupervisedTask, rounded

log = logging.getLogger(__name__)

_MOST_MISALIGNED = 0.2  # a share of the spans
_FEW_TAGS = 40


@register("task", "token_classification")
class TokenClassification(Classification):
    """Tags each word at its first token. A long row is read in overlapping windows, and each word is tagged once.

    Training also tags a word's later tokens, with I-X after B-X, since transformers' pipeline reads every token's tag.

    Args:
        class_weights: What each tag's training loss is multiplied by; 1 if it is not named. `balanced` gives each
            tag an equal share of the loss.
    """

    head_name = "token_classification"
    pools = False
    truncates = False  # true only to resume a checkpoint whose long rows were cut
    tags_lone_spaces = True  # whether a space that is a token by itself is the first token of the word after it
    later_tags: Tensor  # for each tag, that of the word's later tokens

    def convert(self, rows: Rows) -> Rows:
        """Turn raw texts whose entities are character spans into words and their tags."""
        text_column, label_column = self.options.text, self.options.label
        if spans_in(rows.first.values[label_column]) is None or isinstance(rows.first.values.get(text_column), list):
            return rows
        types, count, misaligned = set[str](), 0, []
        for row in rows:
            text = self.text(row, text_column)
            for start, end, entity_type in self._spans(row, text):
                types.add(entity_type)
                count += 1
                if any(re.fullmatch(r"[^\W\u3001-\u9fff]{2}", text[max(0, at - 1) : at + 1]) for at in (start, end)):
                    misaligned.append(f"{text[start:end]!r:.40} in {row.place}")
        if misaligned:
            problem = (
                f"{len(misaligned):,} of {count:,} spans start or end inside a word, such as {misaligned[0]}. Offsets "
                "must count characters from 0, and `end` is the one after the last."
            )
            if len(misaligned) > _MOST_MISALIGNED * count:
                refuse("spans", self.options.allow, problem)
            log.warning(problem)
        names = {label_column: sorted(["O", *(f"{role}-{name}" for name in types for role in "BI")])} if types else {}

        def tagged(row: Record) -> Record:
            """Return the row with its text split into words, and its character spans turned into IOB tags."""
            text = self.text(row, text_column)
            words, tags = tag_words(text, self._spans(row, text))
            return Record(row.place, row.values | {text_column: words, label_column: tags}, names)

        return Rows(rows.origin, map(tagged, rows))

    def _spans(self, row: Record, text: str) -> list[Span]:
        """Return a row's entities. Of two that overlap, the longer is kept, if the user allows that."""
        cell = row.values[self.options.label]
        spans = [] if cell is None else spans_in(cell)
        if spans is None:
            raise BadRecord(row.place, f'Cannot read the spans {cell!r:.60}. Write them like [[0, 5, "PER"]].')
        kept: list[Span] = []
        for span in sorted(set(spans), key=lambda each: (each[0] - each[1], each)):
            if span[1] > len(text) or not text[span[0] : span[1]].strip():
                raise BadRecord(row.place, f"The span {span} is empty, or ends after the text. Correct its offsets.")
            other = next((other for other in kept if other[0] < span[1] and span[0] < other[1]), None)
            if other:
                problem = f"{row.place}: The spans {other} and {span} overlap. Only the longer can be kept."
                refuse("spans", self.options.allow, problem)
            else:
                kept.append(span)
        return kept

    def words(self, row: Record) -> list[Any]:
        """Return a row's words: its list, or its text split at white space. An empty text is one empty word."""
        return list_in(row, self.options.text, r"\s+") or [""]

    def texts(self, row: Record) -> list[str]:
        """Join the words by spaces, because a word after a space is another token than the word alone."""
        column = self.options.text
        text = " ".join(checked_text(row, column, word, allow_empty=True) for word in self.words(row))
        return [checked_text(row, column, text, self.options.allow_empty)]

    def names_in(self, row: Record) -> list[str]:
        """Return the tag of each of a row's words. A blank word gets the mark for no label, unless `allow_empty`."""
        tags = [label_name(row, tag) for tag in list_in(row, self.options.label, r"\s+")]
        words = self.words(row)
        if len(tags) != len(words):
            raise BadRecord(row.place, f"There are {len(words)} words and {len(tags)} tags. Give each word one tag.")
        if self.options.allow_empty:
            return tags
        return [tag if str(word).strip() else str(NO_LABEL) for word, tag in zip(words, tags, strict=True)]

    def learn_from_rows(self, rows: Rows) -> None:
        super().learn_from_rows(rows)
        self.best_metric = "entity_f1" if are_entity_tags(self.label_names) else "accuracy"

    def labels(self, rows: Rows) -> Iterator[np.ndarray]:
        return (np.array(self.label_numbers(row, self.names_in(row)), np.int32) for row in rows)

    def adapt_tokenizer(self, first_row: Record) -> None:
        add_prefix_space(self.tokenizer.backend_tokenizer)

    @cached_property
    def _starts_at_spaces(self) -> bool:
        """Whether a space that is a token by itself counts as the next word's first token, as in transformers."""
        return self.tags_lone_spaces and splits_words_as_text(fast_backend(self.tokenizer))

    def examples_of(self, row: Record, encodings: list[Any]) -> list[Example]:
        """Return the row's windows. Their `positions` are [words, 2]: each word's first token, and its end."""
        (whole,), (encoding,) = super().examples_of(row, encodings), encodings
        words = [checked_text(row, self.options.text, word, allow_empty=True) for word in self.words(row)]
        text_tokens = np.flatnonzero(np.equal(encoding.special_tokens_mask, 0))
        if not len(text_tokens):  # the tokenizer drops all of these words
            return [Example(whole.sequences, np.zeros((len(words), 2), np.int32))]
        first_characters = np.cumsum([0, *(len(word) + 1 for word in words[:-1])])
        token_ends = np.array(encoding.offsets)[text_tokens, 1]
        starts = np.searchsorted(token_ends, first_characters, side="left" if self._starts_at_spaces else "right")
        spans = np.stack([starts, np.append(starts[1:], len(text_tokens))], 1)
        if self.truncates:
            return [whole._replace(positions=(text_tokens[0] + spans[starts < len(text_tokens)]).astype(np.int32))]
        spans[:, 0] = starts.clip(max=len(text_tokens) - 1)
        return list(self._windows(whole.sequences[0], text_tokens, spans))

    def _windows(self, tokens: np.ndarray, text_tokens: np.ndarray, spans: np.ndarray) -> Iterator[Example]:
        """Split a sequence into windows. Each word is tagged in the window whose middle is nearest to it."""
        prefix, text, suffix = np.split(tokens, [text_tokens[0], text_tokens[-1] + 1], axis=1)
        room = self.options.max_seq_len - prefix.shape[1] - suffix.shape[1]
        starts = window_starts(len(text_tokens), room)
        window_of_word = np.searchsorted((starts[:-1] + starts[1:] + room - 1) / 2, spans[:, 0])
        for number in np.unique(window_of_word):
            start = starts[number]
            window = np.hstack([prefix, text[:, start : start + room], suffix])
            positions = (spans[window_of_word == number] - start).clip(max=room) + prefix.shape[1]
            yield Example([window], positions.astype(np.int32))

    def attach_label(self, windows: list[Example], label: Any) -> Iterator[tuple[Example, np.ndarray]]:
        """Yield each window with the tags of its words, leaving out untagged words and windows that have only those."""
        ends = np.cumsum([len(window.positions) for window in windows])
        for window, tags in zip(windows, np.split(label, ends), strict=False):
            is_tagged = tags != NO_LABEL
            if is_tagged.any():
                yield window._replace(positions=window.positions[is_tagged]), tags[is_tagged]

    def check_examples(self, examples: Examples, is_training: bool) -> None:
        if is_training and len(examples.labels.concatenated()) == len(examples):
            raise UserError(
                f"Each row of {examples.origin} is one word, so none has a sentence around it. Put a blank line "
                "between sentences and pass --format conll; or, to label words alone, pass --kind classification."
            )
        SupervisedTask.check_examples(self, examples, is_training)
        if is_training and len(self.label_names) > _FEW_TAGS:
            words = {str(word) for row in examples.rows for word in self.words(row)}
            if 2 * len(self.label_names) > len(words):
                problem = f"{examples.origin} has {len(self.label_names):,} tags for {len(words):,} distinct words."
                refuse("many_classes", self.options.allow, f"{problem} Name the column of the tags with --columns.")
        if is_training and not are_entity_tags(self.label_names) and self.label_names[0].isdigit():
            log.warning("The tags are numbers, so entities are not scored. Name them in order with --label-names.")

    def target_indices(self, examples: list[Example]) -> np.ndarray:
        return _word_spans_in_stream(examples)[:, 0]

    def model_inputs(self, examples: list[Example]) -> Arrays:
        """Also return each word's tokens after its first (`later_tokens`), and their words' indices."""
        starts, ends = _word_spans_in_stream(examples).T
        words = np.repeat(np.arange(len(starts)), (ends - starts - 1).clip(min=0))
        tokens = starts[words] + 1 + np.arange(len(words)) - np.searchsorted(words, words)
        return super().model_inputs(examples) | {"later_tokens": tokens.astype(np.int32), "later_words": words}

    def setup(self, model: nn.Module, config: RunConfig) -> None:
        """Also build `later_tags`, which maps each B-X tag to I-X for a word's tokens after its first."""
        super().setup(model, config)
        names = self.label_names
        inside = [re.sub("^B-", "I-", name) for name in names]
        numbers = [names.index(name) if name in names else number for number, name in enumerate(inside)]
        self.register_buffer("later_tags", torch.tensor(numbers), persistent=False)

    def loss(self, model: Any, batch: Microbatch) -> Tensor:
        """Return the loss of all the words' tokens, divided by the number of words."""
        inputs, labels = batch.inputs, batch.inputs["labels"].long()
        tokens = torch.cat([inputs["target_indices"], inputs["later_tokens"]])
        tags = torch.cat([labels, self.later_tags[labels[inputs["later_words"]]]])
        outputs = self.outputs(model, replace(batch, inputs=inputs | {"target_indices": tokens}))
        return self.criterion(outputs.float(), tags) * (len(tags) / len(labels))

    def split_outputs(self, outputs: Tensor, examples: list[Example]) -> list[np.ndarray]:
        counts = [len(example.positions) for example in examples]
        return [part.numpy() for part in outputs.float().cpu().split(counts)]

    def score(self, examples: Examples, outputs: Outputs) -> dict[str, float]:
        scores = super().score(examples, outputs)
        if not are_entity_tags(self.label_names):
            return scores
        predicted, true = self._entities(examples, outputs)
        totals = _entity_scores(len(predicted & true), len(predicted), len(true))
        return scores | {f"entity_{name}": totals[name] if true else math.nan for name in ("precision", "recall", "f1")}

    def scores_by_class(self, examples: Examples, outputs: Outputs) -> dict[str, dict[str, float]]:
        if not are_entity_tags(self.label_names):
            return super().scores_by_class(examples, outputs)
        predicted, true = self._entities(examples, outputs)
        counts = [Counter(entity[0] for entity in entities) for entities in (predicted & true, predicted, true)]
        types = sorted({entity[0] for entity in predicted | true})
        return {name: _entity_scores(*(count[name] for count in counts)) for name in types}

    def _entities(self, examples: Examples, outputs: Outputs) -> tuple[set[tuple], set[tuple]]:
        """Return the predicted and the true entities, each as its type, first word, last word and row."""
        scheme, predicted, true = TagScheme(self.label_names), set[tuple](), set[tuple]()
        for row, windows in examples.by_row(outputs).items():  # an entity may cross from one window into the next
            tags = np.concatenate([outputs[number].argmax(1) for number in windows])
            labels = np.concatenate([examples.labels[number] for number in windows])
            predicted.update((*entity, row) for entity in scheme.entities(tags.tolist()))
            true.update((*entity, row) for entity in scheme.entities(labels.tolist()))
        return predicted, true

    def unlabelled(self, row: Record) -> Record:
        text, spans, _ = self._split_into_words(row)
        return Record(row.place, {self.options.text: [text[start:end] for start, end in spans]})

    def predict_row(self, row: Record, windows: list[Example], outputs: list[np.ndarray]) -> dict[str, Any]:
        """Return a tag for each word and, if the tags mark entities, each entity with its offsets in the text."""
        probabilities, best = torch.from_numpy(np.concatenate(outputs)).softmax(1).max(1)
        tags = best.tolist()
        text, spans, shown = self._split_into_words(row)
        columns: dict[str, Any] = {"prediction": [self.typed_label(tags[word]) for word in shown]}
        if are_entity_tags(self.label_names):
            columns["entities"] = []
            for label, first, last in TagScheme(self.label_names).entities(tags):
                start, end = spans[first][0], spans[last][1]
                entity = {"label": label, "text": text[start:end], "start": start, "end": end}
                columns["entities"].append(entity | {"probability": rounded(probabilities[first : last + 1].mean())})
        return columns

    def _split_into_words(self, row: Record) -> tuple[str, list[tuple[int, int]], list[int]]:
        """Return a row's text, the spans of the words that the model tags, and which of them `prediction` lists."""
        (joined,), text = self.texts(row), row.values[self.options.text]
        if not (isinstance(text, str) and text.strip() and as_list(text) is None):
            lengths = [len(checked_text(row, self.options.text, word, allow_empty=True)) for word in self.words(row)]
            ends = (np.cumsum(lengths) + np.arange(len(lengths))).tolist()
            return joined, [(end - size, end) for size, end in zip(lengths, ends, strict=True)], list(range(len(ends)))
        # A run of characters between spaces gets the tag of the word that has its first letter.
        spans, runs = word_spans(text), re.finditer(r"(?:[^\w\s]+(?=\w))?(\S)\S*", text)
        starts = [start for start, _ in spans]
        return text, spans, [bisect_right(starts, run.start(1)) - 1 for run in runs]


def _word_spans_in_stream(examples: list[Example]) -> np.ndarray:
    """Return [words, 2]: each word's first token and its end, as indices into the packed microbatch."""
    starts = np.cumsum([0, *(example.length for example in examples)])
    return np.concatenate([start + example.positions for start, example in zip(starts, examples, strict=False)])


def _entity_scores(true_positives: int, predicted: int, support: int) -> dict[str, float]:
    """Return precision, recall and F1 from counts of entities. One is right if its type and both its ends are."""
    return {
        "precision": true_positives / max(1, predicted),
        "recall": true_positives / max(1, support),
        "f1": 2 * true_positives / max(1, predicted + support),
        "support": support,
    }
