"""`Retriever`: a task that embeds queries and documents apart, and scores them by their vectors."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from flexbert.config.data import LoaderConfig
from flexbert.config.run import RunConfig
from flexbert.config.section import parse
from flexbert.config.task import TaskConfig
from flexbert.convert.baseline import config_of, load_baseline, position_limit
from flexbert.convert.read import read_model
from flexbert.convert.stored import CONFIG_DIFFERS, StoredModel, load_weights
from flexbert.data import pairs
from flexbert.data.batch import Arrays, Microbatch, StepBatch
from flexbert.data.collate import Collator, stream_layout
from flexbert.data.order.plan import Plan
from flexbert.data.pairs import Pair
from flexbert.data.records import BadRecord, Record
from flexbert.data.tokenizer import Tokenizer, fast_backend, special_ends, tokenizer_from
from flexbert.errors import UserError
from flexbert.model.adapter import TransformersAdapter
from flexbert.tasks.build import build_supervised_task
from flexbert.tasks.examples import Example, Examples
from flexbert.tasks.heads import MODELS
from flexbert.tasks.retrieval import evaluation, export
from flexbert.tasks.retrieval.caching import cached_forward_backward
from flexbert.tasks.retrieval.collate import PairCollator, example_pair
from flexbert.tasks.retrieval.judgments import RANKING_METRICS
from flexbert.tasks.retrieval.losses import ROW_LOSSES, BatchLayout, Contrast, cosent, text_key
from flexbert.tasks.retrieval.modules import DenseLayer, SentenceModel, dense_stack
from flexbert.tasks.retrieval.rows import CORRELATIONS, Forward, PairTask, pair_of
from flexbert.tasks.retrieval.search import Vectors, query_blocks, to_device
from flexbert.tasks.rows import Rows
from flexbert.tasks.task import TARGET_LOSSES, Metrics, Step, Task

log = logging.getLogger(__name__)

Role = Literal["query", "document"]
LossName = Literal["contrastive", "listwise", "kl", "margin_mse", "cosent"]
Losses = LossName | list[LossName] | None


class Retriever(PairTask):
    """Write `embed`, `similarity`, and how sentence-transformers stores the model. Subclasses describe the keys."""

    head_name = "encoder"
    reads_shards = True
    vector_form: Literal["dense", "tokens", "sparse"]
    library_class: str  # of sentence-transformers, which opens an export
    model_keys: tuple[str, ...] = ("query_prompt", "document_prompt")  # those that a run takes from its first model
    dense: Sequence[DenseLayer] = ()

    def __init__(
        self, loss: Losses, scale: float, negatives: int | None, query_prompt: str, document_prompt: str
    ) -> None:
        super().__init__()
        self.losses = [loss] if isinstance(loss, str) else loss or []
        if "cosent" in self.losses and len(self.losses) > 1:
            raise UserError("The loss cosent is for scored pairs, and cannot be added to another. Name it alone.")
        self.scale, self.negatives = scale, negatives
        self.prompts = {"query": query_prompt, "document": document_prompt}
        self._also_relevant: dict[int, list[int]] = {}

    # What each kind defines

    def embed(self, model: Any, batch: Microbatch) -> Tensor:
        """Return a microbatch's vectors in fp32, as [vectors, dimensions]. It does not wait for the device."""
        raise NotImplementedError

    def similarity(self, queries: Vectors, documents: Vectors) -> Tensor:
        """Return the scores as [queries, documents]."""
        return queries.values @ documents.values.T

    def trained_similarities(self, queries: Vectors, documents: Vectors) -> Iterator[Tensor]:
        """Yield each matrix of scores that the losses apply to."""
        yield self.similarity(queries, documents)

    def penalty(self, vectors: Vectors, contrast: Contrast) -> Tensor | None:
        """Return a regularization term over the whole batch's vectors, or None if the task has none."""
        return None

    @classmethod
    def published_keys(cls, model: SentenceModel) -> dict[str, Any] | None:
        """Return the task keys that reproduce a saved sentence-transformers model, or None if it is of another kind."""
        raise NotImplementedError

    def module_files(self, model: Any) -> dict[str, bytes]:
        """Return the files that make an export a model of sentence-transformers."""
        raise NotImplementedError

    # Texts

    @cached_property
    def _backend(self) -> Any:
        """The Rust tokenizer, without truncation. It raises if `max_seq_len` leaves no room for text."""
        backend = fast_backend(self.tokenizer)
        if self.options.max_seq_len <= backend.num_special_tokens_to_add(False):
            raise UserError(f"max_seq_len is {self.options.max_seq_len}, which leaves no room for text. Raise it.")
        return backend

    @cached_property
    def _closing_tokens(self) -> int:
        """The number of special tokens, such as [SEP], that the tokenizer puts after a text."""
        return len(special_ends(self._backend)[1])

    def token_ids(self, texts: Sequence[str], role: Role, prompt: str | None = None) -> list[np.ndarray]:
        """Return each text's tokens as the model takes them.

        Args:
            texts: Queries, or documents.
            role: Which of the two.
            prompt: What to put before each text, if not the model's prompt for that role.
        """
        return [self.fit(ids, role) for ids in self.uncut_ids(texts, role, prompt)]

    def uncut_ids(self, texts: Sequence[str], role: Role, prompt: str | None = None) -> list[np.ndarray]:
        """Return each text's token ids after its prompt, without truncation. The arguments are those of `token_ids`."""
        prompt = self.prompts[role] if prompt is None else prompt
        encodings = self._backend.encode_batch_fast([prompt + text for text in texts])
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def fit(self, ids: np.ndarray, role: Role) -> np.ndarray:
        """Truncate a text's token ids to `max_seq_len`. A subclass may treat queries differently."""
        return self.cut(ids, self.options.max_seq_len)

    def cut(self, ids: np.ndarray, length: int) -> np.ndarray:
        """Truncate token ids to `length`, keeping the special tokens at their end."""
        if len(ids) <= length:
            return ids
        return np.concatenate([ids[: max(1, length - self._closing_tokens)], ids[len(ids) - self._closing_tokens :]])

    def text_inputs(self, sequences: Sequence[np.ndarray], role: Role) -> Arrays:
        """Return the inputs of a microbatch of queries, or of documents, from their `token_ids`."""
        return self.stream_inputs(sequences, np.full(len(sequences), role == "query"))

    def stream_inputs(self, sequences: Sequence[np.ndarray], is_query: np.ndarray) -> Arrays:
        """Lay texts end to end. `vector_bounds` says which rows of `embed`'s result belong to each."""
        layout = stream_layout(np.array([len(sequence) for sequence in sequences]))
        input_ids = np.concatenate(sequences).astype(np.int32)
        return layout | {"input_ids": input_ids, "vector_bounds": np.arange(len(sequences) + 1)}

    # Training data

    def problem_with(self, pair: Pair) -> str | None:
        """Return why the losses cannot use a row, or None."""
        if "contrastive" in self.losses and not pair.positives:
            return "The loss contrastive needs a column 'positive'. Add it, or choose the loss kl."
        has_negatives = 0 < pair.positives < len(pair.documents) and self.negatives != 0
        if "listwise" in self.losses and not has_negatives:
            return "The loss listwise needs a positive and negatives. Add them, or choose the loss contrastive."
        if "cosent" in self.losses and not pair.is_scored_pair:
            return "The loss cosent needs two texts and one score. Give every row those, or choose another loss."
        for name in {"kl", "margin_mse"}.intersection(self.losses):
            has_choice = len(pair.documents) > max(1, pair.positives) and self.negatives != 0
            if not pair.scores or not (has_choice or "contrastive" in self.losses):
                return f"The loss {name} needs negatives, and a score for each document. Add them, or change the loss."
        return None

    def _choose_losses(self, first: Pair) -> None:
        """Set `losses`, if the user has not, by whether the `first` row has positives and scores; and log them."""
        if not self.losses and first.is_scored_pair:
            self.losses = ["cosent"]
        elif not self.losses:
            self.losses = ["contrastive"] if first.positives else []
            self.losses += ["kl"] if first.scores else []
        log.info(f"The loss is {' + '.join(self.losses)}.")

    def learn_from_rows(self, rows: Rows) -> None:
        """Choose the losses from the first training row's columns, and check that every row suits them."""
        super().learn_from_rows(rows)
        self._choose_losses(pair_of(rows.first))
        self.resolve(loss=self.losses)
        for row in rows:
            problem = self.problem_with(pair_of(row))
            if problem:
                raise BadRecord(row.place, problem)
        if self.losses == ["cosent"] and len({pair_of(row).scores[0] for row in rows}) == 1:
            raise UserError(f"All pairs in {rows.origin} have one score. If all are positives, remove that column.")

    def encode(self, rows: list[Record]) -> list[list[Example]]:
        found = [pair_of(row) for row in rows]
        queries = self.uncut_ids([pair.query for pair in found], "query")
        documents = iter(self.uncut_ids([text for pair in found for text in pair.documents], "document"))
        examples = []
        for query, pair in zip(queries, found, strict=True):
            whole = [query, *islice(documents, len(pair.documents))]
            texts = [self.fit(query, "query"), *(self.fit(ids, "document") for ids in whole[1:])]
            was_cut = any(len(ids) > self.options.max_seq_len for ids in whole)
            examples.append([Example([np.stack([ids, np.zeros_like(ids)]) for ids in texts], was_cut=was_cut)])
        return examples

    def learn_from_examples(self, examples: Examples) -> None:
        """Find the queries that have several rows, so that one row's positive is no negative in another."""
        query_keys = np.fromiter((text_key(example.sequences[0][0]) for example in examples), np.int64)
        _, query_of_row, counts = np.unique(query_keys, return_inverse=True, return_counts=True)
        relevant = defaultdict[int, set[int]](set)
        for number in np.flatnonzero(counts[query_of_row] > 1).tolist():
            pair = example_pair(examples, number)
            relevant[int(query_keys[number])].update(map(text_key, pair.documents[: pair.positives]))
        self._also_relevant = {query: sorted(keys) for query, keys in relevant.items()}

    def check_config(self, config: RunConfig) -> None:
        for loader in config.loaders_in_use:
            if loader.sequence_packing or loader.dataset.long_documents == "split":
                raise UserError(
                    "A batch of pairs is a number of whole pairs, and has no padding. "
                    "Remove sequence_packing and long_documents from the loaders."
                )

    def collator(self, plan: Plan, loader: LoaderConfig) -> Collator:
        source = plan.sources[plan.names[0]]
        if isinstance(source, evaluation.SearchSet):
            return super().collator(plan, loader)
        if isinstance(source, Examples):

            def read(samples: np.ndarray) -> list[Pair]:
                return [example_pair(source, number) for number in samples["index"].tolist()]

            return PairCollator(self, read, self._also_relevant)
        return PairCollator.of_shards(self, plan, loader.is_mixture)

    def learn_from_sources(self, sources: Mapping[str, Any]) -> None:
        """Choose the losses, and check that some source has the prompts that the model is saved with."""
        wanted = pairs.prompts_checksum(self.prompts["query"], self.prompts["document"])
        for number, source in enumerate(sources.values()):
            sample = source[0]
            if not pairs.is_packed(sample):
                raise UserError(f"{source.origin} holds no pairs. Make it with `flexbert prepare --pairs`.")
            if number == 0:
                self._choose_losses(pairs.unpack(sample))
                self.resolve(loss=self.losses)
            if pairs.prompts_of(sample) == wanted:
                return
        raise UserError(
            f"The model's prompts are {self.prompts['query']!r} and {self.prompts['document']!r}, but no source was "
            "prepared with them. Set objective.query_prompt and document_prompt to those of `flexbert prepare`."
        )

    # The model

    def model_options(self, model_config: Any, stated: Mapping[str, Any], pretrained: StoredModel | None) -> dict:
        has_dropout = any(value for key, value in model_config.to_dict().items() if key.endswith("dropout_prob"))
        if getattr(model_config, "cuda_graphs", False) and has_dropout:
            raise UserError("Gradient caching cannot repeat the dropout of cuda_graphs. Turn off one of the two.")
        return {}

    @classmethod
    def keys_of_model(cls, stored: StoredModel, files: Sequence[str] = ()) -> dict[str, Any] | None:
        """Return the task keys that a stored retriever of this kind fixes, or None if it is of another kind."""
        saved = stored.task_inputs
        if "kind" not in saved:
            return cls.published_keys(SentenceModel(stored))
        return (
            {key: saved[key] for key in (*cls.model_keys, "max_seq_len") if key in saved}
            if saved["kind"] == cls.name
            else None
        )

    def add_layers(self, model: Any, pretrained: StoredModel | None) -> None:
        """Add the dense layers as `model.task_head`, with the pretrained model's weights if it has the same layers."""
        if not self.dense:
            return
        model.task_head = dense_stack(model.config.hidden_size, self.dense)
        if pretrained and (self.keys_of_model(pretrained) or {}).get("dense") == list(self.dense):
            load_weights(model.task_head, SentenceModel(pretrained).dense_weights(), pretrained.origin, CONFIG_DIFFERS)

    def project(self, model: Any, vectors: Tensor) -> Tensor:
        """Apply the dense layers, if there are any."""
        model = model.model if isinstance(model, TransformersAdapter) else model
        return model.task_head(vectors).float() if self.dense else vectors

    def load_model(self, stored: StoredModel) -> nn.Module:
        model: Any
        if stored.hf_config:
            model = load_baseline(stored, config_of(stored), MODELS[self.head_name].transformers_suffix)
        else:
            model = self.new_model(stored.architecture.for_any_machine())
            parts = tuple(f"{name}." for name, _ in model.named_children())
            weights = {name: tensor for name, tensor in stored.weights.items() if name.startswith(parts)}
            load_weights(model, weights, stored.origin, CONFIG_DIFFERS)
        self.add_layers(model, stored)
        return model.eval()

    @classmethod
    def module_files_of(cls, stored: StoredModel) -> dict[str, bytes]:
        task = task_as(cls, stored, None, tokenizer_from(stored.tokenizer_files))
        outline = SimpleNamespace(config=config_of(stored) if stored.hf_config else stored.architecture)
        task.add_layers(outline, stored)  # the files need these layers, and no encoder
        return task.module_files(outline)

    @classmethod
    def export(cls, stored: StoredModel, folder: Path, write: Callable[[StoredModel], float]) -> float:
        """Export with sentence-transformers' modules, check the folder's vectors, and return the largest error."""
        error = write(stored)
        usage = "model.similarity(model.encode_query([query]), model.encode_document(documents))"
        export.write_card(folder, stored, cls.library_class, usage)

        def in_library(opened: Any) -> list[Tensor]:
            methods = opened.encode_query, opened.encode_document
            return [torch.as_tensor(vectors) for encode in methods for vectors in encode(list(export.SAMPLE_TEXTS))]

        expected = _sample_vectors(*open_as(cls, stored))
        reopened = export.largest_difference(expected, _sample_vectors(*open_as(cls, read_model(folder))))
        return max(error, reopened, export.check_in_library(folder, cls.library_class, expected, in_library))

    # The loss

    @property
    def couples_microbatches(self) -> bool:  # type: ignore[override]
        return not {"contrastive", "cosent"}.isdisjoint(self.losses)

    def loss_terms(self, vectors: Vectors, contrast: Contrast, rows: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
        """Yield the terms of some rows' losses, each for a slice of `rows`. Each has a graph of its own.

        A term of the whole batch counts once for each row, so the mean over all rows is the batch's loss.
        """
        device, everything = vectors.values.device, slice(None)
        if "cosent" in self.losses:
            terms = [cosent(self.scale * each, contrast.teacher[:, 0]) for each in self.pair_scores(vectors, contrast)]
            yield everything, torch.stack(terms).sum().expand(len(rows))
        else:
            for block in query_blocks(np.diff(vectors.bounds)[contrast.queries[rows]], len(contrast.documents)):
                queries, documents = vectors.take(contrast.queries[rows[block]]), vectors.take(contrast.documents)
                targets = contrast.targets(rows[block], device)
                terms = [
                    ROW_LOSSES[name](self.scale * scores, targets)
                    for scores in self.trained_similarities(queries, documents)
                    for name in self.losses
                ]
                yield block, torch.stack(terms).sum(0)
        penalty = self.penalty(vectors, contrast)
        if penalty is not None:
            yield everything, penalty.expand(len(rows))

    def pair_scores(self, vectors: Vectors, contrast: Contrast, size: int = 64) -> Tensor:
        """Return each query's score for its first document, as [Matryoshka sizes or 1, rows], `size` rows at a time."""
        blocks = []
        for start in range(0, len(contrast.queries), size):
            columns, column_of_row = np.unique(contrast.candidates[start : start + size, 0], return_inverse=True)
            queries = vectors.take(contrast.queries[start : start + size])
            own = to_device(column_of_row[:, None], vectors.values.device)
            matrices = self.trained_similarities(queries, vectors.take(contrast.documents[columns]))
            blocks.append(torch.stack([scores.gather(1, own)[:, 0] for scores in matrices]))
        return torch.cat(blocks, 1)

    def loss(self, model: Any, batch: Microbatch) -> Metrics:  # type: ignore[override]
        """Return the mean loss of one microbatch by itself, and each row's. Other microbatches give it no negatives."""
        vectors = Vectors(self.embed(model, batch), batch.host_array("vector_bounds"))
        contrast = Contrast(BatchLayout.of(batch))
        losses = vectors.values.new_zeros(len(contrast.queries))
        with torch.autocast(losses.device.type, enabled=False):
            for rows, term in self.loss_terms(vectors, contrast, np.arange(len(losses))):
                losses[rows] += term
        return {"loss": losses.mean(), TARGET_LOSSES: losses[: batch.targets]}

    def forward_backward(self, step: Step) -> None:
        """Compute this rank's gradients, by gradient caching if the loss compares texts across the global batch."""
        if not self.couples_microbatches:
            return Task.forward_backward(self, step)

        def terms(vectors: Vectors, layout: BatchLayout, rows: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
            """Return these rows' loss terms in the global batch. Raise if a contrastive batch has no negatives."""
            contrast = Contrast(layout)
            if "contrastive" in self.losses and not contrast.has_negatives:
                raise UserError(
                    f"A batch of {len(contrast.queries):,} rows has no negatives: each of its documents is a positive "
                    "of each of its queries. Raise the batch size, or add a column 'negatives'."
                )
            return self.loss_terms(vectors, contrast, rows)

        cached_forward_backward(step, self.embed, terms)

    # Scores

    def tokenize_evaluation(self, rows: Rows) -> Examples:
        return self.tokenize(rows) if evaluation.has_scored_pairs(rows) else evaluation.SearchSet(self, rows)

    def model_inputs(self, examples: list[Example]) -> Arrays:
        """Return the inputs for some documents of a `SearchSet`."""
        return self.text_inputs([example.sequences[0][0] for example in examples], "document")

    def metric_names(self, source: Any) -> Sequence[str]:
        return RANKING_METRICS if isinstance(source, evaluation.SearchSet) else CORRELATIONS

    def source_digest(self, source: Any) -> str:
        return super().source_digest(source) if isinstance(source, Examples) else Task.source_digest(self, source)

    def evaluate(self, source: Any, batches: Iterable[Microbatch], forward: Forward) -> dict[str, float]:
        if isinstance(source, evaluation.SearchSet):
            return evaluation.score_search_set(self, source, batches, forward)
        if isinstance(source, Examples):
            return evaluation.score_pairs(self, batches, forward)
        return evaluation.score_shards(self, source, forward)

    def score_files(self, files: Sequence[str], forward: Forward) -> dict[str, Any]:
        return evaluation.score_files(self, self.read(files, ["test"]), forward)

    def unlabelled(self, row: Record) -> Record:
        """Raise a `UserError`: a retriever works with `flexbert embed`, and not with `flexbert predict`."""
        raise UserError("This model embeds texts, and labels none. Use `flexbert embed`.")


def open_as(kind: type[Retriever], stored: StoredModel, keys: Mapping[str, Any] | None = None) -> tuple[Any, nn.Module]:
    """Return the task and the model of a stored retriever of this kind. `keys` replace those that it has."""
    if not stored.tokenizer_files:
        raise UserError(f"{stored.origin} holds no tokenizer. Put the model's own tokenizer files beside it.")
    tokenizer = tokenizer_from(stored.tokenizer_files)
    stored.check_tokenizer(tokenizer, "Put its own tokenizer back.")
    task = task_as(kind, stored, keys, tokenizer)
    return task, task.load_model(stored)


def task_as(kind: type[Retriever], stored: StoredModel, keys: Mapping[str, Any] | None, tokenizer: Tokenizer) -> Any:
    """Return the task of a stored retriever of this kind, without its model. `keys` replace the stored ones."""
    keys = {"kind": kind.name, **(kind.keys_of_model(stored) or {}), **(keys or {})}
    task = build_supervised_task(parse(TaskConfig, {**keys, "train": []}, "The task"), tokenizer)
    longest = position_limit(config_of(stored)) if stored.hf_config else task.options.max_seq_len
    if task.options.max_seq_len > longest:
        raise UserError(f"{stored.origin} takes {longest} tokens at most. Lower --max-seq-len.")
    return task


@torch.no_grad()
def _sample_vectors(task: Retriever, model: nn.Module) -> list[Tensor]:
    """Return the vectors of `SAMPLE_TEXTS` as queries and as documents, to check an export against."""
    roles: tuple[Role, ...] = ("query", "document")
    inputs = (task.text_inputs(task.token_ids(export.SAMPLE_TEXTS, role), role) for role in roles)
    return [task.embed(task.adapt(model), StepBatch.single(arrays)) for arrays in inputs]
