"""Add hard negatives to pairs: the corpus's best matches for each query that are probably not relevant to it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from flexbert.data.batch import StepBatch
from flexbert.data.pairs import Pair, pair_in, with_title
from flexbert.data.records import BadRecord, ReadOptions, Record, find_inputs
from flexbert.errors import UserError
from flexbert.inference.embed import Embedder, Shape
from flexbert.inference.output import Results, format_for
from flexbert.inference.predict import Predictor
from flexbert.inference.runner import Compute, pack_by_tokens
from flexbert.system.files import check_output, write_output
from flexbert.system.progress import phase
from flexbert.tasks.retrieval.retriever import Role
from flexbert.tasks.retrieval.search import TopK, Vectors
from flexbert.tasks.rows import checked_text, read_file

log = logging.getLogger(__name__)

_TEXTS_AT_ONCE = 256


@dataclass(frozen=True)
class Mining:
    """What to mine.

    Args:
        pairs: The files of queries and their positives.
        corpus: The files of documents, with a `text` and perhaps a `title`. With none, the pairs' own documents.
        negatives: How many to add to each row.
        margin: A negative scores below the row's lowest positive by at least this share of that score.
        reranker: A model whose scores are added for each row's documents.
        columns: The pairs' columns that the user has named, as `pair_in` takes them.
        reading: How to read the pairs' files.
    """

    pairs: Sequence[str]
    corpus: Sequence[str]
    negatives: int
    margin: float
    reranker: str | None
    columns: Mapping[str, str | None]
    reading: ReadOptions


def write_mined(model: str, mining: Mining, out: Path, changes: Mapping[str, Any], compute: Compute) -> int:
    """Write the pairs with their hard negatives to `out`, and return the number of rows.

    The pairs and the queries' vectors are held in memory. The corpus is streamed, twice.
    """
    if out.suffix.lower() not in (".jsonl", ".parquet"):
        raise UserError(f"Mined rows hold lists of texts, which {out} cannot. End its name in .jsonl or .parquet.")
    output, inputs = format_for(out), [*mining.pairs, *mining.corpus]
    check_output(out, inputs)
    records, pairs = _read_pairs(mining)
    reranker = _open_reranker(mining.reranker, compute) if mining.reranker else None
    if mining.corpus:
        corpus: Callable[[], Iterable[str]] = partial(_read_corpus, mining.corpus)
    else:
        corpus = dict.fromkeys(text for pair in pairs for text in pair.documents).keys

    found = _hard_negatives(Embedder(model, changes, Shape(), compute), pairs, corpus, mining)
    kept = [
        (record, Pair(pair.query, [*pair.documents, *negatives], pair.positives))
        for record, pair, negatives in zip(records, pairs, found, strict=True)
        if negatives or len(pair.documents) > pair.positives
    ]
    advice = "Lower --margin, or name a larger --corpus."
    if not kept:
        raise UserError(f"No row has a negative that scores below its positive. {advice}")
    short = sum(len(negatives) < mining.negatives for negatives in found)
    if short:
        left_out = len(pairs) - len(kept)
        log.warning(f"{short:,} rows got fewer than {mining.negatives} negatives, and {left_out:,} none. {advice}")

    lists_positives = any(pair.positives > 1 for pair in pairs)
    chunks = []
    with phase("Reranking" if reranker else f"Writing {out}", len(kept), "rows") as progress:
        for start in range(0, len(kept), _TEXTS_AT_ONCE):
            chunk_records, chunk = zip(*kept[start : start + _TEXTS_AT_ONCE], strict=True)
            columns: dict[str, Any] = {
                "query": [pair.query for pair in chunk],
                "positive": [
                    pair.documents[: pair.positives] if lists_positives else pair.documents[0] for pair in chunk
                ],
                "negatives": [pair.documents[pair.positives :] for pair in chunk],
            }
            if reranker:
                columns["scores"] = _reranker_scores(reranker, chunk)
            chunks.append(output.encode(Results(list(chunk_records), columns)))
            progress.advance(len(chunk))
    with write_output(out, inputs) as file:
        output.join(chunks.__iter__, file)
    return len(kept)


def _read_pairs(mining: Mining) -> tuple[list[Record], list[Pair]]:
    """Return an empty record with each row's file and line, and each row's `Pair`. Raise if one has no positive."""
    records, pairs = [], []
    for file in find_inputs(mining.pairs, mining.reading.format, split=None):
        for record in read_file(file, None, mining.reading):
            pair = pair_in(record, mining.columns)
            if not pair.positives or pair.is_scored_pair:
                problem = "This row has scores, and no document that is known to be relevant."
                raise BadRecord(record.place, f"{problem} Keep the relevant pairs, as 'query' and 'positive' alone.")
            records.append(Record(record.place, {}))
            pairs.append(pair)
    if not pairs:
        raise UserError(f"{', '.join(mining.pairs)} has no rows.")
    if not mining.reranker and any(pair.scores for pair in pairs):
        log.warning("The pairs' scores are left out, since the new negatives have none. Pass --reranker to score all.")
    return records, pairs


def _read_corpus(names: Sequence[str]) -> Iterator[str]:
    """Yield the text of each document that is not empty, after its title."""
    reading = ReadOptions(("text",), ("title",))
    for file in find_inputs(names, split=None):
        for record in read_file(file, None, reading):
            checked_text(record, "text", record.values["text"], allow_empty=True)
            text = with_title(record.values)
            if text:
                yield text


def _hard_negatives(
    embedder: Embedder, pairs: list[Pair], corpus: Callable[[], Iterable[str]], mining: Mining
) -> list[list[str]]:
    """Return each pair's new negatives, the hardest first."""
    relevant = defaultdict[str, set[str]](set)
    for pair in pairs:
        relevant[pair.query].update(text.strip() for text in pair.documents[: pair.positives])
    excluded = [
        {pair.query.strip(), *relevant[pair.query], *(text.strip() for text in pair.documents)} for pair in pairs
    ]

    queries, lowest = [], []
    with phase("Embedding the pairs", len(pairs), "rows") as progress:
        for chunk in _batches(pairs):
            queries.append(_embed_texts(embedder, [pair.query for pair in chunk], "query"))
            positives = [text for pair in chunk for text in pair.documents[: pair.positives]]
            scores = embedder.task.similarity(queries[-1], _embed_texts(embedder, positives, "document"))
            own_columns = scores.split([pair.positives for pair in chunk], dim=1)
            lowest += [columns[row].min() for row, columns in enumerate(own_columns)]
            progress.advance(len(chunk))
    floor = torch.stack(lowest)
    depth = 2 * mining.negatives + max(map(len, excluded))  # with room for a corpus that repeats its texts
    top = TopK(Vectors.joined(queries), depth, embedder.task.similarity, floor - mining.margin * floor.abs())

    with phase("Searching the corpus", unit="documents") as progress:
        for texts in _batches(corpus()):
            top.add(_embed_texts(embedder, texts, "document"), progress.done + np.arange(len(texts)))
            progress.advance(len(texts))
    hits = [
        numbers[scores.isfinite()].tolist() for numbers, scores in zip(top.numbers.cpu(), top.scores.cpu(), strict=True)
    ]
    wanted = {number for numbers in hits for number in numbers}
    with phase("Reading the negatives"):
        text_of = {number: text for number, text in enumerate(corpus()) if number in wanted}
    negatives = []
    for numbers, known in zip(hits, excluded, strict=True):
        distinct = dict.fromkeys(text_of[number] for number in numbers)
        negatives.append([text for text in distinct if text.strip() not in known][: mining.negatives])
    return negatives


def _batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    """Yield the items in lists of up to 256."""
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, _TEXTS_AT_ONCE)), [])


def _embed_texts(embedder: Embedder, texts: Sequence[str], role: Role) -> Vectors:
    """Return the texts' vectors, on the model's device."""
    task, runner = embedder.task, embedder.runner
    sequences = task.token_ids(texts, role)
    groups = pack_by_tokens(np.array([len(ids) for ids in sequences]), runner.microbatch_tokens)
    parts = []
    for group in groups:
        inputs = task.text_inputs([sequences[number] for number in group], role)
        parts.append(Vectors(runner(StepBatch.single(inputs), task.embed), inputs["vector_bounds"]))
    return Vectors.joined(parts).take(np.concatenate(groups).argsort())


def _open_reranker(name: str, compute: Compute) -> Predictor:
    """Return a reranker, after trying it, so that a wrong model is refused before the search."""
    reranker = Predictor.for_columns(name, ["query", "documents"], {}, compute)
    try:
        list(reranker.process_in_memory([{"query": "a", "documents": ["a", "a"]}]))
    except UserError:
        raise UserError(
            f"{name} is not a reranker. Name a model that gives a query and a document one score."
        ) from None
    return reranker


def _reranker_scores(reranker: Predictor, pairs: Sequence[Pair]) -> list[list[float]]:
    """Return the reranker's logit for each document of each pair."""
    records = [Record("", {"query": pair.query, "documents": pair.documents}) for pair in pairs]
    ((_, results),) = reranker.process([(None, records)])
    return results.columns["prediction"]
