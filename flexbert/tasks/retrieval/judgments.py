"""Which documents are relevant to which queries, from a BEIR folder or from pairs; and the scores of a ranking."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flexbert.data.cells import as_number
from flexbert.data.pairs import Pair, with_title
from flexbert.data.records import BadRecord, ReadOptions, Record, find_inputs, read_records
from flexbert.errors import UserError

log = logging.getLogger(__name__)

TOP, DEPTH = 10, 100
RANKING_METRICS = (f"ndcg@{TOP}", f"recall@{DEPTH}", f"mrr@{TOP}")

Ranking = Mapping[str, float]
"""The scores of the documents that were found for one query, by their ids."""


@dataclass
class Collection:
    """A retrieval task. Its texts may be strings or token ids."""

    queries: dict[str, Any]  # by id
    gains: dict[str, dict[str, float]]  # by the query's id, then the document's
    documents: Callable[[], Iterator[tuple[str, Any]]]  # reads each id and text

    def best_first(self, query: str, ranking: Ranking) -> list[str]:
        """Return a ranking's ids, with ties in trec_eval's order.

        As in BEIR, the document with the query's own id is the query itself, and is dropped unless it is relevant.
        """
        names = (name for name in ranking if name != query or self.gains[query].get(name, 0) > 0)
        return sorted(names, key=lambda name: (ranking[name], name), reverse=True)

    def score(self, rankings: Mapping[str, Ranking]) -> dict[str, float]:
        """Return the mean nDCG@10, recall@100 and MRR@10 over the queries, or `{}` if any score is NaN."""
        if any(np.isnan(list(ranking.values())).any() for ranking in rankings.values()):
            return {}
        table = [
            _query_metrics(self.best_first(query, rankings.get(query, {})), self.gains[query]) for query in self.queries
        ]
        return dict(zip(RANKING_METRICS, np.mean(table, 0).tolist(), strict=True))


def _query_metrics(ranked: list[str], gains: Mapping[str, float]) -> tuple[float, float, float]:
    """Return one query's nDCG@10, recall@100 and MRR@10, from its ranked document ids and their relevance."""
    ideal = sorted((gain for gain in gains.values() if gain > 0), reverse=True)
    found = np.array([max(0, gains.get(name, 0)) for name in ranked[:DEPTH]])
    if not found.any():
        return 0, 0, 0
    first = int(np.flatnonzero(found)[0])
    ndcg = _discounted_cumulative_gain(found[:TOP]) / _discounted_cumulative_gain(np.array(ideal[:TOP]))
    return ndcg, np.count_nonzero(found) / len(ideal), 1 / (first + 1) if first < TOP else 0


def _discounted_cumulative_gain(gains: np.ndarray) -> float:
    return float(gains @ (1 / np.log2(np.arange(len(gains)) + 2)))


def relevant_places(pair: Pair) -> Sequence[int]:
    """Return the indices of a row's relevant documents: its positives, or else those with the highest score."""
    if pair.positives:
        return range(pair.positives)
    return np.flatnonzero(np.array(pair.scores) == max(pair.scores)).tolist()


def collection_of_pairs(pairs: Iterable[Pair], key: Callable[[Any], Any] = str) -> Collection:
    """Return the task of finding each query's positives among the documents of all rows. `key` tells texts apart."""
    queries: dict[Any, tuple[str, Any]] = {}
    documents: dict[Any, tuple[str, Any]] = {}
    gains = defaultdict[str, dict[str, float]](dict)
    for pair in pairs:
        query, _ = queries.setdefault(key(pair.query), (f"q{len(queries)}", pair.query))
        names = [documents.setdefault(key(text), (f"d{len(documents)}", text))[0] for text in pair.documents]
        gains[query] |= {names[place]: 1.0 for place in relevant_places(pair)}
    return Collection(dict(queries.values()), gains, lambda: iter(documents.values()))


def find_qrels(files: Sequence[str], splits: Sequence[str]) -> Path | None:
    """Return the path of the qrels (relevance labels) file if `files` names a BEIR folder, and else None.

    Args:
        files: A folder, or the file of one split in it: `FOLDER/qrels/dev.tsv`.
        splits: Of a folder, the first of these that it has is taken.
    """
    paths = [Path(name).expanduser() for name in files]
    is_beir = [path.parent.name == "qrels" or (path / "qrels").is_dir() or _has_corpus(path) for path in paths]
    if not any(is_beir):
        return None
    if len(paths) > 1:
        raise UserError(f"{paths[is_beir.index(True)]} is a BEIR folder, which is scored by itself. Name it alone.")
    choices = [paths[0] / "qrels" / f"{split}.tsv" for split in splits] if paths[0].is_dir() else paths
    found = next(filter(Path.is_file, choices), None)
    if not found:
        raise UserError(
            f"There is no {choices[0]}. Unpack the BEIR set there, or name the split's file, as FOLDER/qrels/SPLIT.tsv."
        )
    return found


def _has_corpus(folder: Path) -> bool:
    """Return whether a folder has BEIR's `corpus.*` and `queries.*` files."""
    return all(any(folder.glob(f"{stem}.*")) for stem in ("corpus", "queries"))


def read_beir(qrels: Path) -> Collection:
    """Open the BEIR folder that these judgments are in. Only judged queries count, and the corpus is read later."""
    folder = qrels.absolute().parent.parent
    gains = defaultdict[str, dict[str, float]](dict)
    for row in _read(qrels, "query-id", "corpus-id", "score"):
        gain = as_number(row.values["score"])
        if gain is None:
            raise BadRecord(row.place, f"The score {row.values['score']!r:.40} is not a number. Write it as one.")
        gains[_id(row, "query-id")][_id(row, "corpus-id")] = gain
    if not gains:
        raise UserError(f"{qrels} has no rows.")

    queries: dict[str, str] = {}
    for row in _read(_file_in(folder, "queries"), "_id", "text"):
        name, text = _id(row), row.values["text"]
        if name in queries:
            raise BadRecord(row.place, f"An earlier query has the id {name!r} too. Change one.")
        if name in gains:
            if not (isinstance(text, str) and text.strip()):
                raise BadRecord(row.place, "The query is empty, or is not text. Fill it in.")
            queries[name] = text
    lost = sorted(gains.keys() - queries.keys())
    if lost:
        raise UserError(f"{qrels} judges the query {lost[0]!r}, which is not among the queries. Check the ids.")
    corpus = _file_in(folder, "corpus")
    relevant = {name for judged in gains.values() for name, gain in judged.items() if gain > 0}

    def documents() -> Iterator[tuple[str, str]]:
        """Yield each document's id and its title with its text. Then warn or raise if relevant ones were missing."""
        seen = set()
        for row in _read(corpus, "_id", "text"):
            name = _id(row)
            if name in seen:
                raise BadRecord(row.place, f"An earlier document has the id {name!r} too. Change one.")
            if name in relevant:
                seen.add(name)
            yield name, with_title(row.values)
        if not seen:
            raise UserError(f"No document that {qrels} calls relevant is in {corpus}. Check the ids.")
        if len(seen) < len(relevant):
            log.warning(f"{len(relevant - seen):,} relevant documents are not in {corpus}, and count as not found.")

    return Collection(queries, gains, documents)


def _file_in(folder: Path, stem: str) -> Path:
    """Return the file called `stem.*` in a BEIR folder, or raise if there is none."""
    found = sorted(folder.glob(f"{stem}.*"))
    if not found:
        raise UserError(f"{folder} has no {stem}.jsonl. A BEIR folder has corpus.jsonl, queries.jsonl and qrels/.")
    return found[0]


def _read(path: Path, *columns: str) -> Iterator[Record]:
    """Yield the records of a file that must have these columns. A bad record is an error."""
    for file in find_inputs([str(path)], None):
        for record in read_records(file, ReadOptions(columns, ("title",))):
            if isinstance(record, BadRecord):
                raise record
            yield record


def _id(row: Record, column: str = "_id") -> str:
    """Return the id in a row's `column` as stripped text, or raise if it is empty."""
    name = "" if row.values[column] is None else str(row.values[column]).strip()
    if not name:
        raise BadRecord(row.place, f"This row has no '{column}'. Give it one.")
    return name
