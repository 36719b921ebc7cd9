"""Which documents are relevant to which queries, from a BEIR folder or from pairs; and the scores of a ranking."""

import logging
import re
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
QRELS_COLUMNS = ("query-id", "corpus-id", "score")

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
    hits = [place for place, name in enumerate(ranked[:DEPTH]) if gains.get(name, 0) > 0]
    if not hits:
        return 0, 0, 0
    relevant = sum(gain > 0 for gain in gains.values())
    return ndcg(ranked, gains), len(hits) / relevant, 1 / (hits[0] + 1) if hits[0] < TOP else 0


def ndcg(ranked: Sequence[Any], gains: Mapping[Any, float]) -> float:
    """Return the nDCG of a ranking's first `TOP` documents, with linear gains. Some document must be relevant."""
    found = np.maximum([gains.get(name, 0) for name in ranked[:TOP]], 0)
    ideal = np.maximum(sorted(gains.values(), reverse=True)[:TOP], 0)
    return _discounted_cumulative_gain(found) / _discounted_cumulative_gain(ideal)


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
    gains = read_gains(_read(qrels, *QRELS_COLUMNS))
    if not gains:
        raise UserError(f"{qrels} has no rows.")

    queries: dict[str, str] = {}
    for row in _read(_file_in(folder, "queries"), "_id", "text"):
        name, text = id_of(row, "_id"), row.values["text"]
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
            name = id_of(row, "_id")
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


def read_gains(rows: Iterable[Record]) -> dict[str, dict[str, float]]:
    """Return the gains in rows with `QRELS_COLUMNS`, by the query's id and then the document's."""
    gains = defaultdict[str, dict[str, float]](dict)
    for row in rows:
        gain = as_number(row.values["score"])
        if gain is None:
            raise BadRecord(row.place, f"The score {row.values['score']!r:.40} is not a number. Write it as one.")
        gains[id_of(row, "query-id")][id_of(row, "corpus-id")] = gain
    return dict(gains)


def id_of(record: Record, column: str | None = None) -> str:
    """Return the id in a record's `column` (`id` or `_id` by default) as text, or raise if it is empty."""
    value = record.values[column] if column else record.values.get("id", record.values.get("_id"))
    if value is None or not str(value).strip():
        raise BadRecord(record.place, f"This row has no '{column or 'id'}'. Give it one.")
    return as_id(value)


def as_id(value: Any) -> str:
    """Return an id as text. pandas writes 7 as 7.0 in a column that has an empty cell."""
    return re.sub(r"^(\d+)\.0$", r"\1", str(value).strip())
