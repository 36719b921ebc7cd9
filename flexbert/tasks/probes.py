"""Probes: small tasks that are scored from a frozen model's hidden states, at each evaluation of a run."""

import heapq
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flexbert.config.run import RunConfig
from flexbert.config.task import ProbeConfig
from flexbert.data.batch import StepBatch
from flexbert.data.collate import stream_layout
from flexbert.data.hashing import digest_of
from flexbert.data.records import BadRecord, ReadOptions, Record, find_inputs, read_records
from flexbert.data.tokenizer import Tokenizer, fast_backend
from flexbert.errors import UserError
from flexbert.tasks.build import read_training_rows
from flexbert.tasks.examples import Examples
from flexbert.tasks.retrieval.judgments import QRELS_COLUMNS, TOP, as_id, id_of, ndcg, read_gains
from flexbert.tasks.rows import Rows, columns_in, list_in, text_in

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Embed = Callable[[list[np.ndarray], list[np.ndarray] | None], Tensor]
"""Returns the mean hidden state of each sequence of token ids; or, given positions in each, the state at each one."""

PENALTIES = tuple(10.0 ** np.arange(-1, 5.5, 0.5))
_QUERIES_AT_ONCE = 256
_JACKKNIFE_FOLDS = 20
_LINEAR_KINDS = ("classification", "multi_label", "regression", "token_classification", "multiple_choice")


class Probe(Protocol):
    """Called with the model's `Embed`, it returns the value of its metric, and the standard error over its examples."""

    metric: str
    tokens: int  # that one call runs through the model
    fingerprint: str

    def __call__(self, embed: Embed) -> tuple[float, float]: ...


def open_probes(config: RunConfig, tokenizer: Tokenizer) -> dict[str, Probe]:
    """Read and tokenize the data of each probe in the config."""
    if config.probes and not config.eval_interval.value:
        log.warning("The probes will not run, since eval_interval is 0.")
        return {}
    probes: dict[str, Probe] = {}
    for name, given in config.probes.items():
        options = given.replace(max_seq_len=min(given.max_seq_len, config.longest_document))
        try:
            probes[name] = RetrievalProbe(options, tokenizer) if options.queries else LinearProbe(options, tokenizer)
        except UserError as error:
            raise UserError(f"probes.{name}: {_flags_as_keys(str(error), name)}") from None
    return probes


def microbatch_features(
    forward: Callable[..., Tensor],
    numbers: Sequence[int],
    sequences: list[np.ndarray],
    positions: list[np.ndarray] | None,
) -> list[Tensor]:
    """Run some sequences as one microbatch, and return each one's rows of what `Embed` returns, on the device.

    Args:
        forward: Takes a microbatch and a function, as `Step.forward` does.
        numbers: Which of the sequences to run.
        sequences: The token ids of all.
        positions: For each, the tokens whose states are wanted; or None for the mean of all.
    """
    chosen = [sequences[number] for number in numbers]
    lengths = [len(ids) for ids in chosen]
    batch = StepBatch.single(stream_layout(np.array(lengths)) | {"input_ids": np.concatenate(chosen)})
    hidden = forward(batch, lambda model, batch: model.bert(batch.inputs["input_ids"], batch.packing))
    return [
        states[torch.from_numpy(positions[number])] if positions else states.mean(0, keepdim=True)
        for number, states in zip(numbers, hidden.float().split(lengths), strict=True)
    ]


def _flags_as_keys(message: str, name: str) -> str:
    """Rewrite the flags of `flexbert finetune` that a message advises as the keys of this probe."""
    keys = "|".join(key.replace("_", "[-_]") for key in ProbeConfig.model_fields)
    return re.sub(rf"(?<![\w/])(?:--|task\.)({keys})\b", lambda m: f"probes.{name}.{m[1].replace('-', '_')}", message)


class LinearProbe:
    """Fits a ridge regression on the hidden states at each call. It has a closed form, so it needs no rate or seed."""

    def __init__(self, config: ProbeConfig, tokenizer: Tokenizer) -> None:
        assert config.eval
        self.task, train_rows = read_training_rows(config.as_task(), tokenizer)  # all rows, so no label is unknown
        if self.task.name not in _LINEAR_KINDS:
            raise UserError(f"A probe cannot do {self.task.name}. Set --kind to one of {', '.join(_LINEAR_KINDS)}.")
        self.train, self.eval = (
            self.task.tokenize(Rows(rows.origin, fixed_sample(rows, config.max_examples)))
            for rows in (train_rows, self.task.read(config.eval))
        )
        self.task.check_examples(self.train, is_training=True)
        self.task.check_examples(self.eval, is_training=False)
        self.tokens = self.train.index.meta.tokens + self.eval.index.meta.tokens
        self.fingerprint = self.train.fingerprint + self.eval.fingerprint
        self.metric = self.task.deciding_metric(self.eval)

    def __call__(self, embed: Embed) -> tuple[float, float]:
        """Fit the ridge on the training set's features. Return the evaluation metric and its jackknife error."""
        train, held_out = self._features(self.train, embed), self._features(self.eval, embed)
        if not (train.isfinite().all() and held_out.isfinite().all()):
            return math.nan, math.nan
        outputs = fit_ridge(train, torch.from_numpy(self._targets()))(held_out).numpy()
        rows = self.eval.sequence_counts if self.task.pools else [len(label) for label in self.eval.labels]
        parts = np.split(outputs, np.cumsum(rows)[:-1])
        parts = [part.T for part in parts] if self.task.name == "multiple_choice" else parts

        def score_without(fold: int | None) -> float:
            """Return the metric on the evaluation rows outside `fold`; on all of them for None."""
            folds = np.asarray(self.eval.row_numbers) % fold_count
            kept = {number: part for number, part in enumerate(parts) if folds[number] != fold}
            return float(self.task.score(self.eval, kept).get(self.metric, math.nan)) if kept else math.nan

        # The jackknife fits any metric, and not only a mean over the rows.
        fold_count = min(_JACKKNIFE_FOLDS, len(self.eval.rows))
        return score_without(None), math.sqrt((fold_count - 1) * np.var([score_without(n) for n in range(fold_count)]))

    def _features(self, examples: Examples, embed: Embed) -> Tensor:
        """Return the frozen model's features: a row for each sequence, or for each word in token classification."""
        sequences = [sequence[0] for example in examples for sequence in example.sequences]
        return embed(sequences, None if self.task.pools else [example.positions[:, 0] for example in examples])

    def _targets(self) -> np.ndarray:
        """Return [rows of features, outputs]: a regression's values, or else 1 for right and -1 for wrong."""
        kind, labels = self.task.name, self.train.labels.concatenated()
        if kind == "regression":
            return labels[:, None]
        if kind == "multi_label":
            is_right = labels
        elif kind == "multiple_choice":
            rows = zip(self.train.sequence_counts, labels, strict=True)
            is_right = np.concatenate([np.arange(choices) == label for choices, label in rows])[:, None]
        else:
            is_right = labels[:, None] == np.arange(len(self.task.options.label_names or []))
        return 2.0 * is_right - 1


def fit_ridge(features: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
    """Fit a ridge regression, and return a function from new features to predictions.

    The features are standardized, and the penalty is the one with the least leave-one-out error.
    """
    features, targets = features.double(), targets.double()
    mean, std, intercept = features.mean(0), features.std(0, correction=0).clamp(min=1e-8), targets.mean(0)
    x, y = (features - mean) / std, targets - intercept
    variances, axes = torch.linalg.eigh(x.T @ x)
    x = x @ axes  # its columns are now orthogonal, so each has a fit of its own
    covariances, squares = x.T @ y, x.square()

    def leave_one_out_error(penalty: float) -> float:
        leverage = squares @ (1 / (variances + penalty)) + 1 / len(x)
        residuals = y - x @ (covariances / (variances + penalty)[:, None])
        return float((residuals / (1 - leverage)[:, None]).square().mean())

    weights = axes @ (covariances / (variances + min(PENALTIES, key=leave_one_out_error))[:, None])
    return lambda others: ((others.double() - mean) / std) @ weights + intercept


class RetrievalProbe:
    """Ranks passages by cosine. It keeps those relevant to its queries, and a sample of the others."""

    metric = f"ndcg@{TOP}"

    def __init__(self, config: ProbeConfig, tokenizer: Tokenizer) -> None:
        assert config.queries and config.passages
        self.config = config
        queries = fixed_sample(self._judged_queries(config.queries), config.max_examples)
        if not queries:
            raise UserError(f"No query in {config.queries[0]} has a relevant passage. Check the ids.")
        relevant = self._sample_passages(config.passages, queries)
        numbers = {name: number for number, name in enumerate(relevant)}
        self.gains = [{numbers[name]: gain for name, gain in gains.items()} for _, gains in queries]

        backend = fast_backend(tokenizer)
        backend.enable_truncation(config.max_seq_len)

        def token_ids(rows: Iterable[Record]) -> list[np.ndarray]:
            texts = [text_in(row, config.text, tokenizer.sep_token or "", allow_empty=True) for row in rows]
            return [np.array(encoding.ids, np.int32) for encoding in backend.encode_batch(texts)]

        self.queries = token_ids(query for query, _ in queries)
        self.passages = token_ids(map(self._with_title, relevant.values()))
        self.tokens = sum(map(len, [*self.queries, *self.passages]))
        self.fingerprint = digest_of(([ids.tolist() for ids in (*self.queries, *self.passages)], self.gains))

    def __call__(self, embed: Embed) -> tuple[float, float]:
        """Return the mean nDCG@10 over the queries, and its standard error."""
        queries, passages = (F.normalize(embed(texts, None).double()) for texts in (self.queries, self.passages))
        if not (queries.isfinite().all() and passages.isfinite().all()):
            return math.nan, math.nan
        count = min(TOP, len(passages))
        rankings = torch.cat([(part @ passages.T).topk(count).indices for part in queries.split(_QUERIES_AT_ONCE)])
        scores = [ndcg(*pair) for pair in zip(rankings.tolist(), self.gains, strict=True)]
        return float(np.mean(scores)), math.sqrt(np.var(scores) / max(1, len(scores) - 1))

    def _judged_queries(self, names: list[str]) -> Iterator[tuple[Record, dict[str, float]]]:
        """Yield each query that has relevant passages, with their gains by id."""
        texts = columns_in(self.config.text)
        if not self.config.qrels:
            for query in self._read(names, *texts, "relevant"):
                if relevant := list_in(query, "relevant", "[,;|]"):
                    yield query, dict.fromkeys(map(as_id, relevant), 1.0)
            return
        judged = read_gains(self._read(self.config.qrels, *QRELS_COLUMNS))
        for query in self._read(names, *texts):
            gains = {name: gain for name, gain in judged.get(id_of(query), {}).items() if gain > 0}
            if gains:
                yield query, gains

    def _sample_passages(self, names: list[str], queries: list[tuple[Record, Any]]) -> dict[str, Record]:
        """Return the passages that are relevant to these queries, and a sample of the others, by id."""
        query_of, found = {name: query for query, gains in queries for name in gains}, dict[str, Record]()

        def others() -> Iterator[Record]:
            """Yield the passages that no query needs, and collect the relevant ones in `found`."""
            for passage in self._read(names, *columns_in(self.config.text)):
                if (name := id_of(passage)) not in query_of:
                    yield passage
                elif found.setdefault(name, passage) is not passage:
                    raise BadRecord(passage.place, f"The id {name!r} is also at {found[name].place}. Change one.")

        sample = fixed_sample(others(), self.config.max_examples)
        if lost := sorted(query_of.keys() - found.keys()):
            raise BadRecord(query_of[lost[0]].place, f"Its passage {lost[0]!r} is not in {names[0]}. Check the ids.")
        return found | {id_of(passage): passage for passage in sample}

    def _with_title(self, passage: Record) -> Record:
        """Return the passage with its `title` before its text, unless it has none or `text` names another column."""
        if self.config.text != "text" or not (title := passage.values.get("title")):
            return passage
        return Record(passage.place, {"text": f"{title} {passage.values['text'] or ''}"})

    def _read(self, names: list[str], *wanted: str) -> Iterator[Record]:
        """Yield the records of these files, which must have the `wanted` columns. A bad record is an error."""
        config = self.config
        optional = ("id", "_id", "title")
        options = ReadOptions(wanted, optional, config.columns, config.encoding, config.format, quoting=config.quoting)
        for file in find_inputs(names, options.format, split=None, streams=False):
            for record in read_records(file, options):
                if isinstance(record, BadRecord):
                    raise record
                yield record


def fixed_sample(items: Iterable[Item], most: int) -> list[Item]:
    """Return up to `most` items, in their order. Only their positions decide, so every run takes the same."""
    chosen = heapq.nsmallest(most, enumerate(items), key=lambda each: digest_of(each[0]))
    return [item for _, item in sorted(chosen, key=lambda each: each[0])]
