"""Probes: small tasks that are scored from a frozen model's hidden states."""

import heapq
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flexbert.config.probes import ProbeConfig
from flexbert.config.run import RunConfig
from flexbert.config.task import TaskInputs
from flexbert.data.hashing import digest_of
from flexbert.data.records import BadRecord, ReadOptions, Record, find_inputs, read_records
from flexbert.data.tokenizer import Tokenizer
from flexbert.errors import UserError
from flexbert.finetune.cells import as_number, listed
from flexbert.finetune.encoding import ExampleEncoder
from flexbert.finetune.examples import Examples
from flexbert.finetune.kinds import settle_kind
from flexbert.finetune.labels import Labels, check_that_it_makes_sense
from flexbert.finetune.metrics import deciding_metric, score
from flexbert.finetune.rows import columns_in, read_task_records

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Embed = Callable[[list[np.ndarray], list[np.ndarray] | None], Tensor]
"""From sequences of token ids to a row for each: its mean hidden state. Given places in each, a row for each place."""

PENALTIES = tuple(10.0 ** np.arange(-1, 5.5, 0.5))
RANKS_SCORED = 10
_QUERIES_AT_ONCE = 256


class Probe(Protocol):
    """Called with the model's `Embed`, it gives its metric's value."""

    metric: str
    tokens: int  # that one call runs through the model
    fingerprint: str

    def __call__(self, embed: Embed) -> float: ...


def open_probes(config: RunConfig, tokenizer: Tokenizer) -> dict[str, Probe]:
    if config.probes and not config.eval_interval.value:
        log.warning("The probes will not run, since eval_interval is 0.")
        return {}
    probes: dict[str, Probe] = {}
    for name, given in config.probes.items():
        own = given.model_copy(update={"max_seq_len": min(given.max_seq_len, config.longest_document)})
        try:
            probes[name] = RetrievalProbe(own, tokenizer) if own.queries else LinearProbe(own, tokenizer)
        except UserError as error:
            raise UserError(f"probes.{name}: {_with_keys(str(error), name)}") from None
    return probes


def _with_keys(message: str, name: str) -> str:
    """The readers of tasks advise the flags of `flexbert finetune`, for which a probe has keys."""
    keys = "|".join(key.replace("_", "[-_]") for key in ProbeConfig.model_fields)
    return re.sub(rf"(?<![\w/])(?:--|task\.)({keys})\b", lambda m: f"probes.{name}.{m[1].replace('-', '_')}", message)


class LinearProbe:
    """A ridge head, fitted anew at each call. It has a closed form, so there is no rate to tune and no seed."""

    def __init__(self, config: ProbeConfig, tokenizer: Tokenizer) -> None:
        assert config.train and config.eval
        self.task = task = config.as_task()
        options = ReadOptions((task.label,), header=task.columns, encoding=task.encoding, format=task.format)
        train, held_out = (list(read_task_records(names, task, options)) for names in (config.train, config.eval))
        settle_kind(task, train)
        labels, encode = Labels(task, train), ExampleEncoder(task, tokenizer)  # from all rows, so no label is unknown
        self.train = Examples(config.train, fixed_sample(train, config.max_examples), labels, encode)
        self.eval = Examples(config.eval, fixed_sample(held_out, config.max_examples), labels, encode)
        for each in (self.train, self.eval):
            check_that_it_makes_sense(task, each.origin, each.labels, is_training=each is self.train)
        self.tokens = self.train.index.meta.tokens + self.eval.index.meta.tokens
        self.fingerprint = self.train.fingerprint + self.eval.fingerprint
        self.choices = max(self.train.most_choices, self.eval.most_choices)
        self.metric = deciding_metric(task, self.eval.labels[:8], None)

    def __call__(self, embed: Embed) -> float:
        train, held_out = self._features(self.train, embed), self._features(self.eval, embed)
        if not (train.isfinite().all() and held_out.isfinite().all()):
            return math.nan
        outputs = fit_ridge(train, torch.from_numpy(self._targets()))(held_out).numpy()
        logits, labels = self._by_example(outputs), self.eval.labels
        if self.task.kind == "token_classification":  # an entity may cross from one window into the next
            cuts = np.cumsum(list(map(len, labels)))[np.flatnonzero(np.diff(self.eval.rows))]
            logits, labels = np.split(outputs, cuts), np.split(np.concatenate(labels), cuts)
        return score(self.task, logits, labels, None)[self.metric]

    def _features(self, examples: Examples, embed: Embed) -> Tensor:
        by_word = self.task.kind == "token_classification"
        sequences = [sequence[0] for example in examples.examples for sequence in example.sequences]
        return embed(sequences, [example.word_starts for example in examples.examples] if by_word else None)

    def _targets(self) -> np.ndarray:
        """[rows of features, outputs]: a regression's values, or else 1 for right and -1 for wrong."""
        kind, labels = self.task.kind, self.train.labels
        if kind == "regression":
            return np.stack(labels)
        if kind == "multi_label":
            right = np.stack(labels)
        elif kind == "multiple_choice":
            rows = zip(self.train.examples, labels, strict=True)
            right = np.concatenate([np.arange(len(example.sequences)) == label for example, label in rows])[:, None]
        else:
            right = np.concatenate(labels)[:, None] == np.arange(len(self.task.label_names or []))
        return 2.0 * right - 1

    def _by_example(self, outputs: np.ndarray) -> list[np.ndarray]:
        parts = np.split(outputs, np.cumsum([len(each.sequences) for each in self.eval.examples])[:-1])
        if self.task.kind != "multiple_choice":
            return parts
        return [np.pad(part.T, [(0, 0), (0, self.choices - len(part))], constant_values=-np.inf) for part in parts]


def fit_ridge(features: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
    """On standardized features, with the penalty that has the least leave-one-out error."""
    features, targets = features.double(), targets.double()
    mean, spread, intercept = features.mean(0), features.std(0, correction=0).clamp(min=1e-8), targets.mean(0)
    x, y = (features - mean) / spread, targets - intercept
    variances, axes = torch.linalg.eigh(x.T @ x)
    x = x @ axes  # its columns are now orthogonal, so each has a fit of its own
    products, squares = x.T @ y, x.square()

    def error(penalty: float) -> float:
        leverage = squares @ (1 / (variances + penalty)) + 1 / len(x)
        residuals = y - x @ (products / (variances + penalty)[:, None])
        return float((residuals / (1 - leverage)[:, None]).square().mean())

    weights = axes @ (products / (variances + min(PENALTIES, key=error))[:, None])
    return lambda others: ((others.double() - mean) / spread) @ weights + intercept


class RetrievalProbe:
    """Ranks passages by cosine. It keeps those relevant to its queries, and a sample of the others."""

    metric = f"ndcg@{RANKS_SCORED}"

    def __init__(self, config: ProbeConfig, tokenizer: Tokenizer) -> None:
        assert config.queries and config.passages
        self.config = config
        queries = fixed_sample(self._judged_queries(config.queries), config.max_examples)
        if not queries:
            raise UserError(f"No query in {config.queries[0]} has a relevant passage. Check the ids.")
        relevant = self._passages_and_others(config.passages, queries)
        numbers = {name: number for number, name in enumerate(relevant)}
        self.gains = [{numbers[name]: gain for name, gain in gains.items()} for _, gains in queries]

        encode = ExampleEncoder(
            TaskInputs(text=config.text, max_seq_len=config.max_seq_len, allow_empty=True), tokenizer
        )
        self.queries = [each.sequences[0][0] for (each,) in encode([query for query, _ in queries])]
        self.passages = [each.sequences[0][0] for (each,) in encode(list(map(self._with_title, relevant.values())))]
        self.tokens = sum(map(len, [*self.queries, *self.passages]))
        self.fingerprint = digest_of(([ids.tolist() for ids in (*self.queries, *self.passages)], self.gains))

    def __call__(self, embed: Embed) -> float:
        queries, passages = (F.normalize(embed(texts, None).double()) for texts in (self.queries, self.passages))
        if not (queries.isfinite().all() and passages.isfinite().all()):
            return math.nan
        count = min(RANKS_SCORED, len(passages))
        rankings = torch.cat([(part @ passages.T).topk(count).indices for part in queries.split(_QUERIES_AT_ONCE)])
        return float(np.mean([ndcg(*pair) for pair in zip(rankings.tolist(), self.gains, strict=True)]))

    def _judged_queries(self, names: list[str]) -> Iterator[tuple[Record, dict[str, float]]]:
        """With the gain of each relevant passage, by its id."""
        texts = columns_in(self.config.text)
        if not self.config.qrels:
            for query in self._read(names, *texts, "relevant"):
                if relevant := listed(query, "relevant", "[,;|]"):
                    yield query, dict.fromkeys(map(_as_id, relevant), 1.0)
            return
        gains: defaultdict[str, dict[str, float]] = defaultdict(dict)
        for row in self._read(self.config.qrels, "query-id", "corpus-id", "score"):
            if (gain := as_number(row.values["score"])) is None:
                raise BadRecord(row.place, f"The score {row.values['score']!r:.40} is not a number. Write it as one.")
            if gain > 0:
                gains[_id_of(row, "query-id")][_id_of(row, "corpus-id")] = gain
        yield from ((query, gains[name]) for query in self._read(names, *texts) if (name := _id_of(query)) in gains)

    def _passages_and_others(self, names: list[str], queries: list[tuple[Record, Any]]) -> dict[str, Record]:
        askers, found = {name: query for query, gains in queries for name in gains}, dict[str, Record]()

        def others() -> Iterator[Record]:
            for passage in self._read(names, *columns_in(self.config.text)):
                if (name := _id_of(passage)) not in askers:
                    yield passage
                elif found.setdefault(name, passage) is not passage:
                    raise BadRecord(passage.place, f"The id {name!r} is also at {found[name].place}. Change one.")

        sample = fixed_sample(others(), self.config.max_examples)
        if lost := sorted(askers.keys() - found.keys()):
            raise BadRecord(askers[lost[0]].place, f"Its passage {lost[0]!r} is not in {names[0]}. Check the ids.")
        return found | {_id_of(passage): passage for passage in sample}

    def _with_title(self, passage: Record) -> Record:
        if self.config.text != "text" or not (title := passage.values.get("title")):
            return passage
        return Record(passage.place, {"text": f"{title} {passage.values['text'] or ''}"})

    def _read(self, names: list[str], *wanted: str) -> Iterator[Record]:
        options = ReadOptions(
            wanted, ("id", "_id", "title"), self.config.columns, self.config.encoding, self.config.format
        )
        for file in find_inputs(names, options.format):
            for record in read_records(file, options):
                if isinstance(record, BadRecord):
                    raise record
                yield record


def ndcg(ranking: list[int], gains: dict[int, float]) -> float:
    """With gains that are linear in the relevance."""
    found = [gains.get(passage, 0) for passage in ranking]
    ideal = heapq.nlargest(RANKS_SCORED, gains.values())
    achieved, best = (np.dot(each, 1 / np.log2(np.arange(len(each)) + 2)) for each in (found, ideal))
    return float(achieved / best)


def fixed_sample(items: Iterable[Item], most: int) -> list[Item]:
    """In their order. Only their places decide, so every run and rank takes the same, in one pass."""
    chosen = heapq.nsmallest(most, enumerate(items), key=lambda each: digest_of(each[0]))
    return [item for _, item in sorted(chosen, key=lambda each: each[0])]


def _id_of(record: Record, column: str | None = None) -> str:
    value = record.values[column] if column else record.values.get("id", record.values.get("_id"))
    if value is None or not str(value).strip():
        raise BadRecord(record.place, f"This row has no '{column or 'id'}'. Give it one.")
    return _as_id(value)


def _as_id(value: Any) -> str:
    """A column of whole numbers with an empty cell is written as 7.0."""
    return re.sub(r"^(\d+)\.0$", r"\1", str(value).strip())
