"""Queries with their documents: read from users' rows, and packed into the samples of token shards.

A packed sample is an array of unsigned integers of 16 bits or more:

    mark, format version, checksum of the prompts, documents, positives, scores
    the length of each text, the query first
    the scores, as the bytes of float32
    the texts' token ids

The mark is the type's largest value, which is no token's id. So a run that expects documents refuses these samples.
"""

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from flexbert.data.cells import as_list, as_number, looks_like_a_list
from flexbert.data.records import BadRecord, Record
from flexbert.data.records.lines import is_unicode
from flexbert.errors import check_format

FORMAT_VERSION = 1
LARGEST_COUNT = 65_535  # of a text's tokens, or of a row's documents

_HEADER_LENGTH = 6
_COLUMN_NAMES = {  # as sentence-transformers, FlagEmbedding, Tevatron and PyLate write them; the first that fits
    "query": ("query", "anchor", "question", "sentence1", "text1"),
    "positive": (
        *("positive", "positives", "pos", "positive_passages"),
        *("document", "passage", "answer", "context", "sentence2", "text2"),
    ),
    "candidates": ("documents", "docs", "passages", "candidates"),
    "scores": ("scores", "score", "labels", "label"),
}
_NEGATIVE_COLUMN = re.compile(r"(hard_)?neg(ative)?s?(_passages|_?\d+)?")


class Pair(NamedTuple):
    """A query with its documents, as texts or as arrays of token ids."""

    query: Any
    documents: list[Any]
    positives: int  # so many of the documents, from the first, are known to be relevant
    scores: Sequence[float] = ()  # none, or one for each document

    @property
    def texts(self) -> list[Any]:
        return [self.query, *self.documents]

    @property
    def is_scored_pair(self) -> bool:
        """Whether it is two texts and their similarity, as in STS-B."""
        return len(self.documents) == len(self.scores) == 1

    def with_texts(self, texts: Sequence[Any]) -> "Pair":
        """Return a copy with `texts[0]` as the query and the rest as the documents."""
        return Pair(texts[0], list(texts[1:]), self.positives, self.scores)


class _Columns(NamedTuple):
    query: str
    positive: str | None
    negatives: list[str]
    candidates: str | None
    scores: list[str]


def pair_in(record: Record, stated: Mapping[str, str | None] | None = None, labelled: bool = True) -> Pair:
    """Return the query, documents and scores in a row, or raise a `BadRecord`.

    Args:
        record: The row, with all its columns.
        stated: The columns that the user has named, by `query`, `positive` or `scores`.
        labelled: False ignores any scores.
    """
    try:
        columns = _find_columns(tuple(record.values), tuple((stated or {}).items()))
    except ValueError as error:
        raise BadRecord(record.place, str(error)) from None
    query = _text(record, columns.query, record.values[columns.query])
    scores = [score for column in columns.scores if labelled for score in _scores(record, column)]
    first_column = columns.positive or columns.candidates or ""
    documents = _texts(record, first_column)
    if not documents:
        raise BadRecord(record.place, f"The column '{first_column}' is empty. Fill it in, or remove the row.")
    positives = len(documents) if columns.positive else 0
    documents += [text for column in columns.negatives for text in _texts(record, column)]

    if len(documents) > LARGEST_COUNT:
        raise BadRecord(record.place, f"A row may have {LARGEST_COUNT:,} documents at most. Split it.")
    if labelled and (scores or not positives) and len(scores) != len(documents):
        raise BadRecord(
            record.place,
            f"There are {len(documents)} documents and {len(scores)} scores. "
            "Give a score for each document, the positives' first.",
        )
    if not positives and set(scores) == {0, 1}:  # these are labels, and not a teacher's scores
        order = sorted(range(len(scores)), key=lambda place: -scores[place])
        return Pair(query, [documents[place] for place in order], scores.count(1))
    return Pair(query, documents, positives, scores)


@lru_cache(maxsize=256)
def _find_columns(present: tuple[str, ...], stated: tuple[tuple[str, str | None], ...]) -> _Columns:
    """Return which of the `present` columns holds each role. `stated` (role, column) pairs override the usual names."""
    by_name = {name.strip().casefold(): name for name in present}
    listed = ", ".join(repr(name[:30]) for name in present[:12])
    found = {
        role: next((by_name[each] for each in names if each in by_name), None) for role, names in _COLUMN_NAMES.items()
    }
    for role, name in stated:
        if name:
            found[role] = by_name.get(name.strip().casefold())
            if not found[role]:
                raise ValueError(f"There is no column '{name}', only {listed}. Name the right one.")
    if not found["query"]:
        raise ValueError(f"There is no column 'query', only {listed}. Name the query's with --text.")
    if not (found["positive"] or found["candidates"]):
        if "document_ids" in by_name:
            raise ValueError("This row has the ids of documents. Put their texts in a column 'documents'.")
        raise ValueError(f"There is no column 'positive', only {listed}. Name the document's with --text-pair.")
    negatives = [column for name, column in by_name.items() if _NEGATIVE_COLUMN.fullmatch(name)]
    scores = [by_name[name] for name in ("pos_scores", "neg_scores") if name in by_name]
    if found["scores"] and not scores:
        scores = [found["scores"]]
    return _Columns(found["query"], found["positive"], negatives, found["candidates"], scores)


def _texts(record: Record, column: str) -> list[str]:
    """Return the texts in a cell, which holds none, one or a list."""
    value = record.values[column]
    if value is None or value == "" or value != value:
        return []
    items = as_list(value)
    if items is None and column.casefold().endswith(("s", "neg")) and looks_like_a_list(value):
        problem = f'The list in \'{column}\', {value!r:.40}, cannot be read. Write it whole, like ["a", "b"].'
        raise BadRecord(record.place, problem)
    is_list = isinstance(value, list) or (items is not None and all(isinstance(each, str | dict) for each in items))
    return [_text(record, column, item) for item in (items or [] if is_list else [value])]


def _text(record: Record, column: str, value: Any) -> str:
    """Return a cell value as text, with any passage title. Raise a `BadRecord` if it is empty or not text."""
    if isinstance(value, dict) and "text" in value:
        value = with_title(value)
    if isinstance(value, list | dict | bytes) or not is_unicode(str(value)):
        raise BadRecord(record.place, f"The column '{column}' holds {value!r:.40}, which is not text.")
    if value is None or value != value or not str(value).strip():
        raise BadRecord(record.place, f"A text in '{column}' is empty. Fill it in, or remove the row.")
    return str(value)


def with_title(passage: Mapping[str, Any]) -> str:
    """Return a passage's `text` after its `title`, as BEIR joins them."""
    return f"{passage.get('title') or ''} {passage['text'] or ''}".strip()


def _scores(record: Record, column: str) -> list[float]:
    """Return the scores in a cell, which holds one or a list. Raise a `BadRecord` if one is not a finite number."""
    value = record.values[column]
    items = as_list(value)
    numbers = [as_number(item) for item in ([value] if items is None else items)]
    scores = [number for number in numbers if number is not None and abs(number) < 1e30]
    if len(scores) < len(numbers):
        raise BadRecord(record.place, f"The column '{column}' holds {value!r:.40}. Write each score as a number.")
    return scores


# Token shards


def packed_dtype(vocabulary_size: int) -> np.dtype:
    """Return the narrowest dtype, uint16 or wider, whose largest value is no token id and so can mark a pair."""
    return np.min_scalar_type(max(vocabulary_size, LARGEST_COUNT))


def prompts_checksum(query_prompt: str, document_prompt: str) -> int:
    """Return a 16-bit checksum of the two prompts, which each packed pair stores."""
    return zlib.crc32(json.dumps([query_prompt, document_prompt]).encode()) & 0xFFFF


def pack(pair: Pair, prompts: int, dtype: np.dtype) -> np.ndarray:
    """Return a tokenized pair as one sample. `prompts` is the `prompts_checksum` of those that its texts have."""
    counts = [len(pair.documents), pair.positives, len(pair.scores)]
    header = np.array([np.iinfo(dtype).max, FORMAT_VERSION, prompts, *counts, *map(len, pair.texts)], dtype)
    scores = np.array(pair.scores, "<f4").view(dtype)
    return np.concatenate([header, scores, *pair.texts], dtype=dtype, casting="unsafe")


def is_packed(sample: np.ndarray) -> bool:
    """Return whether a sample is a query with its documents, as `pack` writes it, and not a plain document."""
    if len(sample) <= _HEADER_LENGTH or sample.dtype not in (np.uint16, np.uint32):
        return False
    return sample[0] == np.iinfo(sample.dtype).max


def prompts_of(sample: np.ndarray) -> int:
    """Return the checksum of the prompts that a packed sample was tokenized with."""
    return int(sample[2])


def unpack(sample: np.ndarray) -> Pair:
    """Return the pair that `pack` stored. Its texts are views of the sample."""
    _, version, _, documents, positives, score_count = sample[:_HEADER_LENGTH].tolist()
    check_format("A dataset of pairs", version, FORMAT_VERSION)
    scores_start = _HEADER_LENGTH + 1 + documents
    start = scores_start + score_count * 4 // sample.itemsize
    scores = sample[scores_start:start].view("<f4").tolist()
    texts = []
    for length in sample[_HEADER_LENGTH:scores_start].tolist():
        texts.append(sample[start : start + length])
        start += length
    return Pair(texts[0], texts[1:], positives, scores)


def token_ids_in(sample: np.ndarray) -> np.ndarray:
    """Return the token ids of any sample: a document as it is, or a pair's texts end to end."""
    return np.concatenate(unpack(sample).texts) if is_packed(sample) else sample
