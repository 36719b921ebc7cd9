"""Make a retriever's microbatches, from examples in memory or from token shards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from flexbert.data import pairs
from flexbert.data.batch import Arrays
from flexbert.data.hashing import draw, key_of
from flexbert.data.order.plan import Plan
from flexbert.data.pairs import Pair
from flexbert.errors import UserError
from flexbert.tasks.examples import Examples
from flexbert.tasks.retrieval.losses import BatchLayout, text_key

if TYPE_CHECKING:
    from flexbert.tasks.retrieval.retriever import Retriever


def example_pair(examples: Examples, number: int) -> Pair:
    """Return the example with this index as a `Pair`: its query's and documents' token ids, and its labels."""
    query, *documents = (sequence[0] for sequence in examples[number].sequences)
    positives, *scores = examples.labels[number].tolist()
    return Pair(query, documents, int(positives), scores)


@dataclass
class ShardReader:
    """Reads the pairs of `flexbert prepare --pairs`. The texts of one share `max_seq_len` tokens."""

    task: "Retriever"
    max_seq_len: int

    def __call__(self, files: Any, numbers: np.ndarray) -> list[Pair]:
        """Read the pairs with these indices from a dataset's shards, truncating their longest texts to fit."""
        found = []
        for number, sample in zip(numbers.tolist(), files.read(numbers), strict=True):
            if not pairs.is_packed(sample):
                raise UserError(f"{files.locate(number)} is no pair. Make the data with `flexbert prepare --pairs`.")
            pair = pairs.unpack(sample)
            longest = _longest_that_fits([len(text) for text in pair.texts], self.max_seq_len)
            query, *documents = (self.task.cut(text, longest) for text in pair.texts)
            texts = [self.task.fit(query, "query"), *(self.task.fit(text, "document") for text in documents)]
            found.append(pair.with_texts(texts))
        return found


def _longest_that_fits(lengths: list[int], total: int) -> int:
    """Return the largest length at which to truncate all texts, so that together they have at most `total` tokens."""
    for place, length in enumerate(sorted(lengths)):
        if length * (len(lengths) - place) > total:
            return total // (len(lengths) - place)
        total -= length
    return max(lengths)


@dataclass
class PairCollator:
    """Lays a microbatch out as its queries and then its distinct documents.

    Args:
        task: The retriever.
        read: Returns the pairs that some samples of the plan stand for.
        also_relevant: By a query's key, the keys of its positives in all rows, where it has several rows.
        is_mixture: Whether the loss of each source is logged.
    """

    task: "Retriever"
    read: Callable[[np.ndarray], list[Pair]]
    also_relevant: Mapping[int, Sequence[int]]
    is_mixture: bool = False

    @classmethod
    def of_shards(cls, task: "Retriever", plan: Plan, is_mixture: bool) -> "PairCollator":
        """Return a collator that reads pairs from the plan's token shards, and refuses any that the loss cannot use."""
        reader = ShardReader(task, plan.phase.order.max_seq_len)

        def read(samples: np.ndarray) -> list[Pair]:
            found: dict[int, Pair] = {}
            for source in np.unique(samples["source"]).tolist():
                places = np.flatnonzero(samples["source"] == source)
                files = getattr(plan.sources[plan.names[source]], "files")  # noqa: B009
                for place, pair in zip(places.tolist(), reader(files, samples["index"][places]), strict=True):
                    problem = task.problem_with(pair)
                    if problem:
                        raise UserError(f"{files.locate(int(samples['index'][place]))}: {problem}")
                    found[place] = pair
            return [found[place] for place in range(len(samples))]

        return cls(task, read, {}, is_mixture)

    def __call__(self, samples: np.ndarray, step: int) -> Arrays:
        sources = {"target_sources": samples["source"].astype(np.int64)} if self.is_mixture else {}
        return self.arrays(self.read(samples), step) | sources

    def filler(self, lengths: np.ndarray) -> Arrays:
        """Return a dummy microbatch of pairs of random tokens, with about these lengths in tokens."""
        made_up, longest = [], self.task.options.max_seq_len
        for row, length in enumerate(lengths.tolist()):
            tokens = draw(key_of("filler", row), np.arange(length + 1)) % np.uint64(len(self.task.tokenizer))
            query, *documents = np.array_split(tokens.astype(np.int32), max(2, -(-len(tokens) // longest)))
            made_up.append(Pair(self.task.fit(query, "query"), documents, 1, [0.0] * len(documents)))
        return self.arrays(made_up, 0, limits_negatives=False)

    def arrays(self, rows: list[Pair], step: int, limits_negatives: bool = True) -> Arrays:
        """Return a microbatch of pairs: the packed queries and distinct documents, and the fields of a `BatchLayout`.

        `step` seeds the choice of one positive for a row that has several. `limits_negatives` applies the task's
        `negatives`.
        """
        query_keys = [text_key(pair.query) for pair in rows]
        draws = draw(key_of("positive", step), np.array(query_keys)).tolist()
        documents: dict[int, np.ndarray] = {}
        counts, candidate_keys, scores, relevant = [], [], [], []
        for pair, query_key, drawn in zip(rows, query_keys, draws, strict=True):
            keys = [text_key(document) for document in pair.documents]
            positives = [*keys[: pair.positives], *self.also_relevant.get(query_key, ())]
            relevant += [(query_key, key) for key in positives]
            # Of several positives, a step takes one.
            negatives = range(pair.positives, len(keys))[: self.task.negatives if limits_negatives else None]
            places = [drawn % pair.positives, *negatives] if pair.positives else range(len(keys))
            documents |= {keys[place]: pair.documents[place] for place in places}
            counts.append(len(places))
            candidate_keys += [keys[place] for place in places]
            scores += [pair.scores[place] if pair.scores else 0.0 for place in places]

        is_query = np.arange(len(rows) + len(documents)) < len(rows)
        inputs = self.task.stream_inputs([*(pair.query for pair in rows), *documents.values()], is_query)
        layout = BatchLayout(
            text_keys=np.array([*query_keys, *documents], np.int64),
            is_query=is_query,
            vector_counts=np.diff(inputs["vector_bounds"]),
            candidate_counts=np.array(counts),
            candidate_keys=np.array(candidate_keys, np.int64),
            candidate_scores=np.array(scores, np.float32),
            relevant=np.array(relevant, np.int64).reshape(-1, 2),
        )
        return inputs | layout._asdict() | {"labels": np.zeros(len(rows), np.int8)}
