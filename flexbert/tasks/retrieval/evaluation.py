"""Score a retriever: by exact search over a collection, or by its correlation with scored pairs."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from flexbert.data.batch import Microbatch
from flexbert.data.pairs import Pair
from flexbert.errors import UserError
from flexbert.system.progress import phase
from flexbert.system.ranks import gather, rank, world_size
from flexbert.tasks.examples import Example, Examples
from flexbert.tasks.retrieval.collate import PairCollator, ShardReader, example_pair
from flexbert.tasks.retrieval.judgments import DEPTH, Collection, Ranking, collection_of_pairs
from flexbert.tasks.retrieval.losses import BatchLayout, Contrast, text_key
from flexbert.tasks.retrieval.rows import BeirRows, Forward, correlations, microbatches_of, pair_of
from flexbert.tasks.retrieval.search import TopK, Vectors
from flexbert.tasks.rows import Rows

if TYPE_CHECKING:
    from flexbert.tasks.retrieval.retriever import Retriever

SHARD_ROWS_SCORED = 10_000
_DOCUMENTS_AT_ONCE = 2048
_KEPT = DEPTH + 1  # one may be the query itself


def has_scored_pairs(rows: Rows) -> bool:
    """Return whether a set is of scored pairs, as STS-B is. It is an error if only some of its rows are."""
    first = pair_of(rows.first).is_scored_pair
    for row in rows:
        if pair_of(row).is_scored_pair != first:
            raise UserError(f"{row.place}: Some rows of this set are scored pairs, and some are not. Split the set.")
    return first


def collection_of(rows: Rows) -> Collection:
    """Return the queries, corpus and relevance labels of a BEIR folder, or those that a set of pairs implies."""
    return rows.collection if isinstance(rows, BeirRows) else collection_of_pairs(map(pair_of, rows))


def _in_chunks(documents: Iterator[tuple[str, Any]]) -> Iterator[tuple[Sequence[str], Sequence[Any]]]:
    """Yield (ids, texts) for up to 2,048 documents at a time."""
    while chunk := list(islice(documents, _DOCUMENTS_AT_ONCE)):
        names, texts = zip(*chunk, strict=True)
        yield names, texts


class SearchSet(Examples):
    """An evaluation set of a run, in memory. Its examples are the documents."""

    def __init__(self, task: "Retriever", rows: Rows) -> None:
        self.collection = collection = collection_of(rows)
        self.queries = task.token_ids(list(collection.queries.values()), "query")
        self.names: list[str] = []

        def documents() -> Iterator[tuple[int, Example, np.ndarray]]:
            for names, texts in _in_chunks(collection.documents()):
                self.names += names
                for ids in task.token_ids(texts, "document"):
                    yield 0, Example([np.stack([ids, np.zeros_like(ids)])]), np.zeros(1, np.int8)
                progress.advance(len(names))

        def judgments(_: Rows) -> bytes:
            """Return the queries, relevance labels and document ids as bytes, for the set's fingerprint."""
            return json.dumps([[ids.tolist() for ids in self.queries], collection.gains, self.names]).encode()

        with phase(f"Tokenizing the documents of {rows.origin}", unit="documents") as progress:
            super().__init__(rows, documents(), None, judgments)


def _embed_in_microbatches(
    task: "Retriever", sequences: Sequence[np.ndarray], role: Any, forward: Forward, *share: int
) -> Iterator[tuple[np.ndarray, Vectors]]:
    """Yield the texts' indices and vectors, a microbatch at a time. `share`, if given, is (rank, world size)."""

    def inputs(numbers: list[int]) -> Any:
        return task.text_inputs([sequences[number] for number in numbers], role)

    for numbers, batch in microbatches_of([len(each) for each in sequences], inputs, *share):
        vectors = Vectors(forward(batch, task.embed), batch.host_array("vector_bounds"))
        if len(numbers):
            yield numbers, vectors


def _start_search(task: "Retriever", queries: Sequence[np.ndarray], forward: Forward) -> TopK:
    """Embed the queries, and return an empty top-k search for them, to which documents can be added."""
    numbers, parts = zip(*_embed_in_microbatches(task, queries, "query", forward), strict=True)
    return TopK(Vectors.joined(parts).take(np.concatenate(numbers).argsort()), _KEPT, task.similarity)


def _rankings(collection: Collection, found: Sequence[tuple[Any, Any]], names: Any) -> dict[str, Ranking]:
    """Merge the ranks' (scores, document indices) into `{query id: {document id: score}}`. `names` maps index to id."""
    scores, numbers = (np.hstack(arrays).tolist() for arrays in zip(*found, strict=True))
    return {
        query: {names[number]: score for number, score in zip(own_numbers, own_scores, strict=True)}
        for query, own_numbers, own_scores in zip(collection.queries, numbers, scores, strict=True)
    }


def _results_on_host(top: TopK) -> tuple[np.ndarray, np.ndarray]:
    """Return a search's best scores and document indices as NumPy arrays, each [queries, k]."""
    return top.scores.cpu().numpy(), top.numbers.cpu().numpy()


def search(task: "Retriever", collection: Collection, forward: Forward) -> dict[str, Ranking]:
    """Return each query's best documents. The corpus is read once, and is never held in memory."""
    top = _start_search(task, task.token_ids(list(collection.queries.values()), "query"), forward)
    names: dict[int, str] = {}
    count = 0
    with phase("Searching", unit="documents") as progress:
        for new_names, texts in _in_chunks(collection.documents()):
            for numbers, vectors in _embed_in_microbatches(
                task, task.token_ids(texts, "document"), "document", forward
            ):
                top.add(vectors, count + numbers)
                progress.advance(len(numbers))
            names |= enumerate(new_names, count)
            count += len(new_names)
            if len(names) > 2 * top.numbers.numel():
                names = {number: names[number] for number in top.numbers.flatten().tolist()}
    return _rankings(collection, [_results_on_host(top)], names)


def score_search_set(
    task: "Retriever", source: SearchSet, batches: Iterable[Microbatch], forward: Forward
) -> dict[str, float]:
    """Return the metrics of a search in which each rank has its own documents. Call it on all ranks."""
    top = _start_search(task, source.queries, forward)
    for batch in batches:
        vectors = Vectors(forward(batch, task.embed), batch.host_array("vector_bounds"))
        if batch.samples:
            top.add(vectors, batch.host_array("example_ids"))
    return source.collection.score(_rankings(source.collection, gather(_results_on_host(top)), source.names))


def score_pairs(task: "Retriever", batches: Iterable[Microbatch], forward: Forward) -> dict[str, float]:
    """Return how the similarities of scored pairs correlate with their scores. Call it on all ranks."""
    similarities, labels = [torch.empty(0)], []
    for batch in batches:
        vectors = Vectors(forward(batch, task.embed), batch.host_array("vector_bounds"))
        if batch.samples:
            contrast = Contrast(BatchLayout.of(batch))
            similarities.append(task.pair_scores(vectors, contrast)[0].cpu())
            labels += contrast.teacher[:, 0].tolist()
    found = gather((torch.cat(similarities).numpy(), labels))
    return correlations(*(np.concatenate(arrays) for arrays in zip(*found, strict=True)))


def _pair_batches(task: "Retriever", rows: list[Pair], *share: int) -> Iterator[Microbatch]:
    """Yield microbatches of these pairs. `share`, if given, is (rank, world size), and selects that rank's."""
    collator = PairCollator(task, lambda samples: [], {})
    lengths = [sum(map(len, pair.texts)) for pair in rows]
    for numbers, batch in microbatches_of(lengths, lambda own: collator.arrays([rows[n] for n in own], 0), *share):
        yield batch if len(numbers) else Microbatch(batch.packing, batch.inputs, 0)


def score_shards(task: "Retriever", source: Any, forward: Forward) -> dict[str, float]:
    """Return the metrics of up to 10,000 evenly spaced pairs of a tokenized dataset. Call it on all ranks."""
    numbers = np.unique(np.linspace(0, len(source) - 1, SHARD_ROWS_SCORED, dtype=np.int64))
    rows = ShardReader(task, task.options.max_seq_len)(source.files, numbers)
    if all(pair.is_scored_pair for pair in rows):
        return score_pairs(task, _pair_batches(task, rows, rank(), world_size()), forward) | {"samples": len(rows)}
    collection = collection_of_pairs(rows, text_key)
    names, documents = zip(*collection.documents(), strict=True)
    top = _start_search(task, list(collection.queries.values()), forward)
    for numbers, vectors in _embed_in_microbatches(task, documents, "document", forward, rank(), world_size()):
        top.add(vectors, numbers)
    return collection.score(_rankings(collection, gather(_results_on_host(top)), names)) | {"samples": len(rows)}


def score_files(task: "Retriever", rows: Rows, forward: Forward) -> dict[str, Any]:
    """Return the metrics of a test set, and the number of `rows` that they are of."""
    if has_scored_pairs(rows):
        examples = task.tokenize(rows)
        pairs = [example_pair(examples, number) for number in range(len(examples))]
        scores, count = score_pairs(task, _pair_batches(task, pairs), forward), len(pairs)
    else:
        collection = collection_of(rows)
        scores, count = collection.score(search(task, collection, forward)), len(collection.queries)
    if not scores:
        raise UserError(f"The scores for {rows.origin} are NaN or constant. Check that set, and the model.")
    return {**scores, "rows": count, "classes": {}}
