"""Rerankers, or cross-encoders: one logit for a query and a document, read together."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt
from torch import Tensor

from flexbert.config.task import TaskConfig
from flexbert.convert import huggingface
from flexbert.convert.read import read_model
from flexbert.convert.stored import StoredModel
from flexbert.data.batch import Arrays, Microbatch, StepBatch
from flexbert.data.cells import as_number
from flexbert.data.hashing import digest_of
from flexbert.data.pairs import Pair
from flexbert.data.records import BadRecord, Record
from flexbert.data.tokenizer import tokenizer_from
from flexbert.errors import UserError
from flexbert.registry import register
from flexbert.system.files import write_json
from flexbert.system.progress import phase
from flexbert.tasks.build import build_supervised_task
from flexbert.tasks.examples import Example, Examples, padded_indices
from flexbert.tasks.retrieval import export
from flexbert.tasks.retrieval.evaluation import search
from flexbert.tasks.retrieval.judgments import DEPTH, RANKING_METRICS, Collection, Ranking, find_qrels, relevant_places
from flexbert.tasks.retrieval.load import open_retriever
from flexbert.tasks.retrieval.modules import SentenceModel
from flexbert.tasks.retrieval.rows import (
    CORRELATIONS,
    BeirRows,
    Forward,
    PairTask,
    correlations,
    microbatches_of,
    pair_of,
)
from flexbert.tasks.rows import Rows, column_names
from flexbert.tasks.supervised import Outputs, rounded
from flexbert.tasks.task import Learner

log = logging.getLogger(__name__)


class CandidateSet(Examples):
    """An evaluation set, with an example for each candidate of each query."""

    collection: Collection
    candidates: list[tuple[str, str]]  # the ids of each example's query and document
    grades: list[float]  # each example's label or score
    is_ranked: bool  # false for scored pairs, in which few queries have a second candidate


@register("task", "reranker")
class Reranker(PairTask):
    """Scores each of a query's documents.

    Args:
        loss: `binary` is the cross-entropy with labels from 0 to 1, and `mse` the squared error against a teacher's
            logits. `listwise` is the cross-entropy over a row's documents, with its positives or with the softmax of
            its scores (ListNet). By default, lists give `listwise`, and pairs whichever fits their labels.
        negatives: The most negatives to train on from a row; all by default.
        first_stage: For a BEIR folder, what finds the 100 candidates of each query: a retriever, or a TREC run file.
    """

    name = "reranker"
    head_name = "sequence_classification"

    def __init__(
        self,
        loss: Literal["binary", "mse", "listwise"] | None = None,
        negatives: NonNegativeInt | None = None,
        first_stage: str | None = None,
    ) -> None:
        super().__init__()
        self.loss_name, self.negatives, self.first_stage = loss, negatives, first_stage

    @classmethod
    def keys_of_model(cls, stored: StoredModel, files: Sequence[str] = ()) -> dict[str, Any] | None:
        """Return `max_seq_len` for a one-output classifier that is a reranker or is given queries; else None."""
        if not _has_one_output(stored) or stored.task_inputs.get("kind", cls.name) != cls.name:
            return None
        if not ("kind" in stored.task_inputs or (files and (find_qrels(files, ["test"]) or _has_queries(files)))):
            return None
        return {
            "max_seq_len": stored.task_inputs.get("max_seq_len") or SentenceModel(stored).text_keys()["max_seq_len"]
        }

    def describe_model(self, stored: StoredModel) -> StoredModel:
        """Also leave `first_stage` out of the saved keys, since it belongs to the evaluation set."""
        stored = super().describe_model(stored)
        return replace(
            stored, task_inputs={key: value for key, value in stored.task_inputs.items() if key != "first_stage"}
        )

    def model_options(self, model_config: Any, stated: Mapping[str, Any], pretrained: StoredModel | None) -> dict:
        return super().model_options(model_config, stated, pretrained) | {"num_labels": 1}

    def add_layers(self, model: Any, pretrained: StoredModel | None) -> None:
        """Keep the classifier of a model that has one output already."""
        if pretrained and _has_one_output(pretrained) and pretrained.task_inputs.get("kind", self.name) == self.name:
            encoder = f"{getattr(model, 'base_model_prefix', 'bert')}."
            head = {name: tensor for name, tensor in pretrained.weights.items() if not name.startswith(encoder)}
            model.load_state_dict(head, strict=False)
            log.info(f"{pretrained.origin} has one output already, so its classifier's weights are kept.")

    @classmethod
    def export(cls, stored: StoredModel, folder: Path, write: Callable[[StoredModel], float]) -> float:
        """Export the model as a sentence-transformers CrossEncoder that gives raw logits. Return the largest error."""
        error = write(stored)
        config = json.loads((folder / "config.json").read_bytes())
        config[huggingface.TASK_INPUTS] = {"kind": cls.name, "max_seq_len": stored.task_inputs["max_seq_len"]}
        config["sentence_transformers"] = {"activation_fn": "torch.nn.modules.linear.Identity"}
        write_json(folder / "config.json", config)
        export.write_card(folder, stored, "CrossEncoder", "model.rank(query, documents)")

        options = TaskConfig(kind=cls.name, train=[], max_seq_len=stored.task_inputs["max_seq_len"])
        task: Any = build_supervised_task(options, tokenizer_from(stored.tokenizer_files))
        row = task.row_of(Pair(export.SAMPLE_TEXTS[0], list(export.SAMPLE_TEXTS), 1))
        with torch.no_grad():
            batch = StepBatch.single(task.model_inputs(task.encode([row])[0]))
            expected = task.outputs(task.adapt(task.load_model(stored)), batch)

        def in_library(opened: Any) -> list[Tensor]:
            return [torch.as_tensor(opened.predict(task.texts(row)))]

        return max(error, export.check_in_library(folder, "CrossEncoder", [expected], in_library))

    # Training

    def learn_from_rows(self, rows: Rows) -> None:
        """Choose the loss if the user has not, and raise for rows that it cannot use."""
        super().learn_from_rows(rows)
        if not self.loss_name and len(pair_of(rows.first).documents) > 1:
            self.loss_name = "listwise"
        elif not self.loss_name:
            are_labels = all(0 <= score <= 1 for row in rows for score in pair_of(row).scores)
            self.loss_name = "binary" if are_labels else "mse"
        self.resolve(loss=self.loss_name)
        if len({grade for row in rows for grade in _grades(pair_of(row))}) == 1:
            raise UserError(
                f"{rows.origin} has no negatives, and a reranker takes none from other rows. "
                "Add them with `flexbert mine`, or give each pair a label."
            )
        for row in rows:
            pair = pair_of(row)
            if self.loss_name == "listwise" and len(pair.documents) < 2:
                raise BadRecord(row.place, "The loss listwise needs several documents. Add negatives, or change it.")
            if self.loss_name == "mse" and not pair.scores:
                raise BadRecord(row.place, "The loss mse needs a score for each document. Add them, or change it.")
            if self.loss_name == "binary" and not all(0 <= score <= 1 for score in pair.scores):
                raise BadRecord(row.place, "The loss binary needs labels from 0 to 1. For logits, choose mse.")

    def _pair_with_limited_negatives(self, row: Record) -> Pair:
        """Return a row's pair with only as many negatives as `negatives` allows."""
        pair = pair_of(row)
        end = pair.positives + self.negatives if pair.positives and self.negatives is not None else None
        return Pair(pair.query, pair.documents[:end], pair.positives, pair.scores[:end])

    def texts(self, row: Record) -> Sequence[Any]:
        return [(pair_of(row).query, document) for document in pair_of(row).documents]

    def labels(self, rows: Rows) -> Iterator[Any]:
        """Yield what each document's logit is trained towards."""
        for pair in map(self._pair_with_limited_negatives, rows):
            targets = torch.tensor(_grades(pair), dtype=torch.float32)
            if self.loss_name == "listwise":
                targets = targets.softmax(0) if pair.scores else targets / targets.sum()
            yield targets.numpy()

    def attach_label(self, windows: list[Example], label: Any) -> Iterator[tuple[Example, np.ndarray]]:
        """Yield the row's example with its documents' targets in `positions`. The label is only the first target.

        The step counts one target for each entry of a label, and a whole row must count as one.
        """
        example = windows[0]
        yield example._replace(sequences=example.sequences[: len(label)], positions=label), label[:1]

    def scored_content(self, rows: Rows) -> bytes:
        return json.dumps([_grades(pair_of(row)) for row in rows]).encode()

    def model_inputs(self, examples: list[Example]) -> Arrays:
        documents = padded_indices([len(example.sequences) for example in examples])
        grades = np.concatenate([example.positions for example in examples], dtype=np.float32)
        return super().model_inputs(examples) | {"documents": documents, "grades": grades}

    def target_indices(self, examples: list[Example]) -> np.ndarray:
        return np.arange(sum(len(example.sequences) for example in examples))

    def loss(self, model: Any, batch: Microbatch) -> Tensor:
        documents = batch.inputs["documents"]  # [rows, most documents], with -1 where a row has no more
        is_missing = documents < 0
        logits, targets = self.outputs(model, batch).float()[:, 0][documents], batch.inputs["grades"][documents]
        if self.loss_name == "listwise":
            terms = -targets * logits.masked_fill(is_missing, -torch.inf).log_softmax(1).masked_fill(is_missing, 0)
            return terms.sum(1).mean()
        criterion = F.mse_loss if self.loss_name == "mse" else F.binary_cross_entropy_with_logits
        terms = criterion(logits, targets, reduction="none").masked_fill(is_missing, 0)
        return (terms.sum(1) / (~is_missing).sum(1)).mean()

    # Scores and predictions

    def tokenize_evaluation(self, rows: Rows) -> CandidateSet:
        """Return an example for each (query, candidate) pair: from the first stage for BEIR, else from the rows."""
        collection, graded = self._first_stage(rows) if isinstance(rows, BeirRows) else _own_candidates(rows)
        wanted = {document for _, document in graded}
        texts = {name: text for name, text in collection.documents() if name in wanted}
        if wanted - texts.keys():
            raise UserError(f"{self.first_stage} names {min(wanted - texts.keys())!r}, which is not in the corpus.")
        flat = Rows(
            rows.origin,
            (self.row_of(Pair(collection.queries[query], [texts[document]], 1)) for query, document in graded),
        )
        with phase(f"Tokenizing {rows.origin}", len(flat), "candidates"):
            encoded = (windows[0] for chunk in flat.chunks() for windows in self.encode(chunk))
            label = np.zeros(1, np.float32)
            labelled = ((number, each._replace(positions=label), label) for number, each in enumerate(encoded))
            examples = CandidateSet(flat, labelled, None, lambda _: json.dumps(list(graded.values())).encode())
        examples.collection, examples.candidates, examples.grades = collection, list(graded), list(graded.values())
        examples.is_ranked = isinstance(rows, BeirRows) or len(graded) >= 1.5 * len(collection.queries)
        return examples

    def _first_stage(self, rows: BeirRows) -> tuple[Collection, dict[tuple[str, str], float]]:
        """Return a BEIR folder's collection, and the gain of each candidate that the first stage finds."""
        if not self.first_stage:
            raise UserError(
                f"A reranker is scored on the candidates of a first stage, and {rows.origin} lists none. Name a "
                "retriever or a TREC run file with --first-stage (in a config, task.first_stage)."
            )
        collection, path = rows.collection, Path(self.first_stage).expanduser()
        if path.is_file() and path.suffix != ".pt":
            rankings = _read_run(path)
        else:
            has_gpu = torch.cuda.is_available()
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if has_gpu else torch.device("cpu")
            task, model = open_retriever(read_model(self.first_stage))
            learner = Learner(model, task, torch.float32).to(device)
            with torch.no_grad():
                rankings = search(task, collection, lambda batch, function: learner(batch, device, function))
        graded = {
            (query, document): collection.gains[query].get(document, 0.0)
            for query in collection.queries
            for document in collection.best_first(query, rankings.get(query, {}))[:DEPTH]
        }
        if not graded:
            raise UserError(f"{self.first_stage} has none of the queries that {rows.origin} judges. Check the ids.")
        return collection, graded

    def source_digest(self, source: Any) -> str:
        if self.first_stage:  # its candidates may differ by rounding between machines
            return digest_of([source.collection.queries, source.collection.gains, self.first_stage])
        return super().source_digest(source)

    def metric_names(self, source: Any) -> Sequence[str]:
        return RANKING_METRICS if source.is_ranked else CORRELATIONS

    def split_outputs(self, outputs: Tensor, examples: list[Example]) -> list[np.ndarray]:
        ends = np.cumsum([len(example.sequences) for example in examples])
        return np.split(outputs.float().cpu().numpy()[:, 0], ends[:-1])

    def score(self, examples: Any, outputs: Outputs) -> dict[str, float]:
        logits = {number: float(output[0]) for number, output in outputs.items()}
        if not examples.is_ranked:
            return correlations(list(logits.values()), [examples.grades[number] for number in logits])
        rankings = defaultdict[str, dict[str, float]](dict)
        for number, logit in logits.items():
            query, document = examples.candidates[number]
            rankings[query][document] = logit
        return examples.collection.score(rankings)

    def score_files(self, files: Sequence[str], forward: Forward) -> dict[str, Any]:
        examples, outputs = self.tokenize_evaluation(self.read(files, ["test"])), dict[int, np.ndarray]()

        def inputs(numbers: list[int]) -> Arrays:
            return self.model_inputs([examples[number] for number in numbers])

        with phase("Scoring", len(examples), "candidates") as progress:
            for numbers, batch in microbatches_of(examples.index.lengths.astype(int).tolist(), inputs):
                outputs |= zip(numbers.tolist(), forward(batch, self.outputs).float().cpu().numpy(), strict=True)
                progress.advance(len(numbers))
        return {**self.score(examples, outputs), "rows": len(examples.collection.queries), "classes": {}}

    def unlabelled(self, row: Record) -> Record:
        return self.with_pair(row, labelled=False)

    def predict_row(self, row: Record, windows: list[Example], outputs: list[np.ndarray]) -> dict[str, Any]:
        """Return the logit of a row's document, or a list of those of its documents."""
        logits = [rounded(logit) for logit in outputs[0]]
        documents = pair_of(self.unlabelled(row)).documents
        is_one_cell = len(documents) == 1 and documents[0] in map(str, row.values.values())
        return {"prediction": logits[0] if is_one_cell else logits}


def _has_one_output(stored: StoredModel) -> bool:
    """Return whether a stored model is a sequence classifier with a single logit."""
    if stored.task != Reranker.head_name:
        return False
    config = stored.description()["model_config"]
    return (len(stored.labels) or config.get("num_labels") or len(config.get("id2label") or "01")) == 1


def _has_queries(files: Sequence[str]) -> bool:
    """Return whether the files have a `query` or `anchor` column, and no `text`."""
    try:
        columns = column_names(files, TaskConfig(train=list(files)))
    except UserError:  # they need flags to be read, and whichever task reads them will say so
        return False
    return "text" not in columns and bool(columns & {"query", "anchor"})


def _grades(pair: Pair) -> list[float]:
    """Return each document's score, or else 1 for a positive and 0 for a negative."""
    return list(pair.scores) or [float(place < pair.positives) for place in range(len(pair.documents))]


def _own_candidates(rows: Rows) -> tuple[Collection, dict[tuple[str, str], float]]:
    """Return the rows' queries, documents and relevance, and the label or score of each (query id, document id)."""
    queries, documents = dict[str, str](), dict[str, str]()
    graded: dict[tuple[str, str], float] = {}
    gains, of_pairs = defaultdict[str, dict[str, float]](dict), defaultdict[str, dict[str, float]](dict)
    for pair in map(pair_of, rows):
        query = queries.setdefault(pair.query, f"q{len(queries)}")
        names = [documents.setdefault(text, f"d{len(documents)}") for text in pair.documents]
        graded |= {(query, name): grade for name, grade in zip(names, _grades(pair), strict=True)}
        if pair.scores and (pair.is_scored_pair or not pair.positives):
            of_pairs[query] |= zip(names, pair.scores, strict=True)
        else:
            gains[query] |= {names[place]: 1.0 for place in relevant_places(pair)}
    # Whole numbers from 0 are grades of relevance. Of other scores, a query's highest marks what is relevant.
    are_grades = all(score >= 0 and score == int(score) for scores in of_pairs.values() for score in scores.values())
    for query, scores in of_pairs.items():
        gains[query] |= scores if are_grades else {name: 1.0 for name in scores if scores[name] == max(scores.values())}
    texts = {name: text for text, name in queries.items()}
    return Collection(texts, gains, lambda: ((name, text) for text, name in documents.items())), graded


def _read_run(path: Path) -> Mapping[str, Ranking]:
    """Read a TREC run: lines of a query's id, `Q0`, a document's id, its rank, its score and the run's name."""
    rankings = defaultdict[str, dict[str, float]](dict)
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, fields in enumerate(map(str.split, lines), 1):
            score = as_number(fields[4]) if len(fields) == 6 else None
            if score is not None:
                rankings[fields[0]][fields[2]] = score
            elif fields:
                raise BadRecord(f"{path}, line {number}", "Write it as: QUERY_ID Q0 DOCUMENT_ID RANK SCORE NAME.")
    return rankings
