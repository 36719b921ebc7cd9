"""`PairTask`: what retrievers and rerankers share in reading queries and documents."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flexbert.data.batch import Arrays, Microbatch, StepBatch
from flexbert.data.order.dealing import deal
from flexbert.data.pairs import Pair, pair_in
from flexbert.data.records import BadRecord, Record
from flexbert.errors import UserError
from flexbert.system.progress import activity, phase
from flexbert.tasks.examples import Examples
from flexbert.tasks.retrieval.judgments import RANKING_METRICS, Collection, find_qrels, read_beir
from flexbert.tasks.rows import Rows, read_rows
from flexbert.tasks.supervised import SupervisedTask

Forward = Callable[..., Any]
"""Takes a microbatch and a function, as `Step.forward` does."""

CORRELATIONS = ("spearman", "pearson")

_PAIR = "\0pair"  # the column in which a row keeps its `Pair`
_TRIPLES = "triples:"
_MICROBATCH_TOKENS = 8192


def pair_of(row: Record) -> Pair:
    """Return the query and documents of a row that `PairTask.read` gave."""
    return row.values[_PAIR]


class BeirRows(Rows):
    """The judged queries of a BEIR folder."""

    collection: Collection


class PairTask(SupervisedTask):
    """A task whose rows are queries with documents. `text`, `text_pair` and `label` name columns with unusual names."""

    input_columns = ()
    label_columns = ()
    best_metric = RANKING_METRICS[0]

    def read(self, files: Sequence[str], splits: Sequence[str] = ("dev", "test")) -> Rows:
        """Read pairs, or the first of `splits` that a BEIR folder has."""
        origin, qrels = ", ".join(files), find_qrels(files, splits)
        with phase(f"Reading {qrels or origin}"):
            if origin.startswith(_TRIPLES):
                return Rows(origin, (self.row_of(*each) for each in _read_triples(origin.removeprefix(_TRIPLES))))
            if not qrels:
                return Rows(origin, map(self.with_pair, read_rows(files, self.options, (), keep_others=True)))
            collection = read_beir(qrels)
            queries = collection.queries.values()
            rows = BeirRows(str(qrels), (self.row_of(Pair(query, [], 0), origin) for query in queries))
            rows.collection = collection
            return rows

    def with_pair(self, row: Record, labelled: bool = True) -> Record:
        """Return the row with its query and documents parsed into a `Pair`, which `pair_of` then gives."""
        options = self.options
        stated = {
            "query": None if options.text == "text" else options.text,
            "positive": options.text_pair,
            "scores": None if options.label == "label" else options.label,
        }
        return self.row_of(pair_in(row, stated, labelled), row.place)

    def row_of(self, pair: Pair, place: str = "") -> Record:
        """Wrap a pair as a record, whose `text` and `text_pair` decide which rows are held out together."""
        options = self.options
        values = {options.text: pair.query, _PAIR: pair}
        if options.text_pair and pair.documents:
            values[options.text_pair] = pair.documents[0]
        return Record(place, values)

    def texts(self, row: Record) -> Sequence[Any]:
        return pair_of(row).texts

    def label(self, row: Record) -> Any:
        """Return the number of positives, and then the scores."""
        return [float(pair_of(row).positives), *pair_of(row).scores]

    def labels(self, rows: Rows) -> Iterator[Any]:
        return (np.array(self.label(row)) for row in rows)

    def learn_from_rows(self, rows: Rows) -> None:
        if isinstance(rows, BeirRows):
            raise UserError(f"{rows.origin} is of a BEIR folder, which is for --eval. Train on a file of pairs.")
        if self.options.group:
            raise UserError(f"The task {self.name} groups rows by their query. Remove task.group.")

    def check_examples(self, examples: Examples, is_training: bool) -> None:
        """Check nothing: pairs need no labels, so constant ones are no fault."""

    def metric_names(self, source: Any) -> Sequence[str]:
        """Return the metrics that an evaluation set has. The first is the usual one."""
        raise NotImplementedError

    def deciding_metric(self, source: Any) -> Any:
        if not isinstance(source, Examples):
            return None
        names = self.metric_names(source)
        if self.options.metric not in (None, *names):
            raise UserError(
                f"The best checkpoint is picked by '{self.options.metric}', but on {source.origin} this task has "
                f"{', '.join(names)}. Set task.metric to one of them."
            )
        return self.options.metric or names[0]


def _read_triples(name: str) -> Iterator[tuple[Pair, str]]:
    """Yield each pair with its file and line, from a folder or hub dataset in ColBERT's format of ids and tables."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(name, repo_type="dataset", allow_patterns=["*.colbert.*"]))
        except (OSError, ValueError) as error:
            raise UserError(f"{name} is neither a folder nor a dataset that the hub serves ({error!s:.200})") from None

    def lines(file: str) -> Iterator[str]:
        if not (folder / file).is_file():
            raise UserError(f"{name} has no {file}. Name data in the format that upstream trains ColBERT on.")
        with (folder / file).open(encoding="utf-8-sig", newline="\n") as opened:
            yield from opened

    queries, corpus = (
        dict(line.strip().partition("\t")[::2] for line in lines(f"{table}.train.colbert.tsv"))
        for table in ("queries", "corpus")
    )
    for number, line in enumerate(lines("triples.train.colbert.jsonl"), 1):
        place = f"{name}/triples.train.colbert.jsonl, line {number}"
        try:
            query, positive, *negatives = map(str, json.loads(line))
            row = {"query": queries[query], "positive": corpus[positive], "neg": [corpus[each] for each in negatives]}
        except (ValueError, TypeError, KeyError):
            raise BadRecord(place, "Write a list of ids that the tables have: [query, positive, negative].") from None
        yield pair_in(Record(place, row)), place


def microbatches_of(
    lengths: Sequence[int], inputs: Callable[[list[int]], Arrays], rank: int = 0, ranks: int = 1
) -> Iterator[tuple[np.ndarray, Microbatch]]:
    """Split items among the ranks, and yield this rank's microbatches, each as (its items' indices, the batch).

    Args:
        lengths: The items' tokens.
        inputs: Returns the arrays of the items with these numbers.
        rank: This rank. Every rank gets as many microbatches, though one may stand for no item.
        ranks: How many share the items.
    """
    for numbers in deal(np.array(lengths), ranks, _MICROBATCH_TOKENS)[rank]:
        activity.mark("forward pass")
        yield numbers, StepBatch.single(inputs(numbers.tolist() or [0]))


def correlations(predicted: Sequence[float] | np.ndarray, labels: Sequence[float] | np.ndarray) -> dict[str, float]:
    """Return Spearman's and Pearson's correlation, or nothing where they are undefined."""
    from scipy import stats

    if not (np.ptp(predicted) > 0 and np.ptp(labels) > 0):
        return {}
    found = stats.spearmanr(predicted, labels)[0], stats.pearsonr(predicted, labels)[0]
    return dict(zip(CORRELATIONS, map(float, found), strict=True))
