"""`SupervisedTask`: a task that learns from labelled files, and can label new ones."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from flexbert.config.data import LoaderConfig
from flexbert.config.model import FlexBertConfig
from flexbert.config.task import TaskConfig
from flexbert.convert.stored import StoredModel
from flexbert.data.batch import Arrays, Microbatch, StepBatch
from flexbert.data.checks import refuse
from flexbert.data.collate import Collator, stream_layout
from flexbert.data.hashing import digest_of
from flexbert.data.order.plan import Plan
from flexbert.data.records import Record
from flexbert.data.tokenizer import fast_backend, separate_pairs
from flexbert.errors import UserError
from flexbert.model.padded import pool
from flexbert.system.progress import phase
from flexbert.system.ranks import gather
from flexbert.tasks.examples import Example, ExampleCollator, Examples
from flexbert.tasks.heads import FlexBertEncoder, is_fine_tuned
from flexbert.tasks.load import build_model
from flexbert.tasks.rows import Rows, read_rows, text_in
from flexbert.tasks.task import Task

log = logging.getLogger(__name__)

CUSTOM_HEAD = "custom"
Outputs = Mapping[int, np.ndarray]
"""The model's outputs for some or all examples of a set, by their numbers."""

_SAVED_OPTIONS = {"kind", "text", "text_pair", "label", "choices", "allow_empty", "max_seq_len"}


class EncoderWithHead(FlexBertEncoder):
    """FlexBERT with the head that a task's `build_head` made. Calling it runs the encoder alone."""

    stored_name = CUSTOM_HEAD
    is_fine_tuned = True

    def __init__(self, config: FlexBertConfig, head: nn.Module) -> None:
        super().__init__(config)
        self.task_head = head

    @classmethod
    def export(cls, *arguments: Any) -> float:
        """Raise a `UserError`: transformers has no class for a custom head."""
        raise UserError(
            "transformers has no class for a task's own head. To save the model for flexbert.load_model and "
            "`flexbert predict`, run `flexbert export MODEL OUT --format flexbert`."
        )

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Raise a `UserError`, as `export` does."""
        self.export()


class SupervisedTask(Task):
    """Learns from rows of labelled files. Write `label`, `build_head`, `outputs`, `criterion`, `metrics` and `predict`.

    `self.options` is the config's `task` section. What is learnt from the training data goes there too, by `resolve`.
    """

    head_name = CUSTOM_HEAD
    best_metric = "loss"  # picks the best checkpoint, unless `task.metric` names another
    pools = True  # whether the head sees one vector for each text
    truncates = True  # whether a long text is cut to `max_seq_len`, and not read in windows
    reads_shards = False  # whether it can be a run's `objective` too, and learn from token shards
    options: TaskConfig

    # Rows

    @property
    def input_columns(self) -> Sequence[str]:
        """The columns, or templates of them, that the model's input is made from."""
        return [column for column in (self.options.text, self.options.text_pair) if column]

    @property
    def label_columns(self) -> Sequence[str]:
        """The columns that only labelled rows need: the label's, and the group's if there is one."""
        return [column for column in (self.options.label, self.options.group) if column]

    def resolve(self, **keys: Any) -> None:
        """Record keys of the `task` section that follow from the data. The checkpoint stores them."""
        self.options = self.options.replace(**keys)

    def resolve_keys(self) -> None:
        """Resolve the keys whose defaults follow from the tokenizer. It is called once, when the task is built."""

    def find_columns(self, files: Sequence[str]) -> None:
        """Resolve the columns that the user did not name, before these files are read."""

    def read(self, files: Sequence[str]) -> Rows:
        """Read a labelled set."""
        origin = ", ".join(files)
        with phase(f"Reading {origin}"):
            return self.convert(
                Rows(origin, read_rows(files, self.options, [*self.input_columns, *self.label_columns]))
            )

    def convert(self, rows: Rows) -> Rows:
        """Return labelled rows in the form that the task's other methods take. By default they are unchanged."""
        return rows

    @cached_property
    def _separator(self) -> str:
        return self.tokenizer.sep_token or self.tokenizer.eos_token or ""  # transformers is slow to look these up

    def text(self, row: Record, column: str) -> str:
        """Return the text in a column or template. It is an error if it is empty, or is not text."""
        separator = self._separator
        if not separator and "{sep_token}" in column:
            raise UserError(f"The tokenizer has no separator for the template {column!r}. Write other text there.")
        return text_in(row, column, separator, self.options.allow_empty)

    def texts(self, row: Record) -> Sequence[str | tuple[str, str]]:
        """Return a row's sequences: each is a text, or a pair of texts that the encoder sees together."""
        text, text_pair = self.text(row, self.options.text), self.options.text_pair
        return [(text, self.text(row, text_pair)) if text_pair else text]

    def label(self, row: Record) -> ArrayLike | None:
        """Return a row's label, a number or a list of numbers; or None to leave the row out."""
        raise NotImplementedError(f"{type(self).__name__} needs a method label(self, row).")

    def labels(self, rows: Rows) -> Iterator[Any]:
        """Yield each row's label as an array whose first dimension counts the row's targets, or None."""
        for row in rows:
            label = self.label(row)
            yield None if label is None else np.array([label])

    def learn_from_rows(self, rows: Rows) -> None:
        """Resolve what is needed to number the labels, such as their names, from the training rows."""

    def learn_from_examples(self, examples: Examples) -> None:
        """Resolve what follows from the tokenized training set, such as class weights."""

    def check_examples(self, examples: Examples, is_training: bool) -> None:
        """Warn about, or refuse, a set that was read without error but makes no sense."""
        labels = examples.labels.concatenated()
        if (labels != labels[0]).any():
            return
        problem = f"The label is constant in {examples.origin}"
        if is_training:
            refuse("one_class", self.options.allow, f"{problem}, so there is nothing to learn. Check --label.")
        else:
            log.warning(f"{problem}, so its scores say little. Check '{self.options.label}'.")

    # Examples

    def adapt_tokenizer(self, first_row: Record) -> None:
        """Change the tokenizer as the task needs, before a new run tokenizes anything. The model is saved with it."""
        if any(isinstance(text, tuple) for text in self.texts(first_row)):
            separate_pairs(self.tokenizer)

    @cached_property
    def _backend(self) -> Any:
        """A copy of the Rust tokenizer. It truncates at `max_seq_len`, unless the task reads in windows."""
        backend, max_seq_len = fast_backend(self.tokenizer), self.options.max_seq_len
        if max_seq_len <= backend.num_special_tokens_to_add(True) + 1:
            raise UserError(f"max_seq_len is {max_seq_len}, which leaves no room for text. Raise it.")
        if self.truncates:
            backend.enable_truncation(max_seq_len)
        return backend

    def encode(self, rows: list[Record]) -> list[list[Example]]:
        """Tokenize rows. Each gives one example, or one for each of its windows."""
        texts = [self.texts(row) for row in rows]
        may_read_offsets = type(self).examples_of is not SupervisedTask.examples_of  # which take a fifth of the time
        encode_batch = self._backend.encode_batch if may_read_offsets else self._backend.encode_batch_fast
        encodings = iter(encode_batch([text for own in texts for text in own]))
        return [self.examples_of(row, [next(encodings) for _ in own]) for row, own in zip(rows, texts, strict=True)]

    def examples_of(self, row: Record, encodings: list[Any]) -> list[Example]:
        """Return a row's examples, given the tokenizer's `Encoding` of each of its sequences."""
        sequences = [np.array([encoding.ids, encoding.type_ids], np.int32) for encoding in encodings]
        return [Example(sequences, was_cut=any(encoding.overflowing for encoding in encodings))]

    def attach_label(self, windows: list[Example], label: Any) -> Iterator[tuple[Example, np.ndarray]]:
        """Yield each of a row's windows (usually one) with its label array, or nothing if `label` is None."""
        if label is not None:
            yield from ((window, label) for window in windows)

    def scored_content(self, rows: Rows) -> bytes:
        """Return what decides a set's scores besides its tokens and labels, for its fingerprint."""
        return b""

    def tokenize(self, rows: Rows) -> Examples:
        """Tokenize and label a set, and log what was cut or left out."""

        def labelled() -> Iterator[tuple[int, Example, np.ndarray]]:
            """Yield the row's index, the example and its label, for each labelled window of each row."""
            encoded = (windows for chunk in rows.chunks() for windows in self.encode(chunk))
            for number, (label, windows) in enumerate(zip(self.labels(rows), encoded, strict=True)):
                yield from ((number, *pair) for pair in self.attach_label(windows, label))
                progress.advance()

        with phase(f"Tokenizing {rows.origin}", len(rows), "rows") as progress:
            examples = Examples(rows, labelled(), self.options.label_names, self.scored_content)
        used, of_all = examples.labelled_rows, f"of {len(rows):,} rows in {rows.origin}"
        if not used:
            raise UserError(f"No row of {rows.origin} has a label, as is usual in a test set. Name a labelled one.")
        if used < len(rows):
            log.warning(f"{len(rows) - used:,} {of_all} have no label, and are left out.")
        if examples.cut_count:
            log.warning(f"{examples.cut_count:,} {of_all} are cut to max_seq_len, {self.options.max_seq_len}.")
        log.info(f"{rows.origin}: {used:,} rows" + (f", in {len(examples):,} windows" if len(examples) > used else ""))
        return examples

    def tokenize_evaluation(self, rows: Rows) -> Examples:
        """Return an evaluation set as `evaluate` takes it."""
        return self.tokenize(rows)

    def model_inputs(self, examples: list[Example]) -> Arrays:
        """Lay the examples' sequences end to end, as the inputs of one microbatch."""
        sequences = [sequence for example in examples for sequence in example.sequences]
        layout = stream_layout(np.array([sequence.shape[1] for sequence in sequences]))
        input_ids, token_types = np.hstack(sequences).astype(np.int32)
        targets = self.target_indices(examples).astype(np.int32)
        return layout | {"input_ids": input_ids, "token_type_ids": token_types, "target_indices": targets}

    def target_indices(self, examples: list[Example]) -> np.ndarray:
        """Return the sequences or tokens of a microbatch at which the model's head computes logits."""
        return np.arange(len(examples))

    def collator(self, plan: Plan, loader: LoaderConfig) -> Collator:
        (examples,) = plan.sources.values()
        return ExampleCollator(cast(Examples, examples), self.model_inputs, self.options.max_seq_len)

    # The model and its loss

    def build_head(self, hidden_size: int) -> nn.Module:
        """Return the task's own layers. They become `model.task_head`, and are saved with the model."""
        raise NotImplementedError(f"{type(self).__name__} needs a method build_head(self, hidden_size).")

    def new_model(self, architecture: FlexBertConfig) -> nn.Module:
        if self.head_name == CUSTOM_HEAD:
            return EncoderWithHead(architecture, self.build_head(architecture.hidden_size))
        return super().new_model(architecture)

    def load_model(self, stored: StoredModel) -> nn.Module:
        """Return a stored model as this task runs it, in eval mode."""
        return build_model(stored)

    def model_options(self, model_config: Any, stated: Mapping[str, Any], pretrained: StoredModel | None) -> dict:
        """Return a new head's options (the masked-LM head's, with mean or last pooling) where the user set none."""
        if not isinstance(model_config, FlexBertConfig):
            if self.head_name == CUSTOM_HEAD:
                raise UserError(f"The task {self.name} has its own head, which needs a FlexBERT or ModernBERT.")
            return {}
        options = {}
        if not pretrained or not is_fine_tuned(pretrained.task):
            # As ModernBERT has it, so that the head starts from the masked-LM head and the model can be exported.
            options = {
                "head_class_act": model_config.head_pred_act,
                "head_class_bias": model_config.head_pred_bias,
                "head_class_norm": model_config.head_pred_norm,
                "pooling_type": "last" if model_config.causal_mask else "mean",
            }
            options = {key: value for key, value in options.items() if key not in stated}
        if self.pools and model_config.causal_mask and options.get("pooling_type", model_config.pooling_type) == "cls":
            raise UserError("A decoder's first token sees no other. Set model.model_config.pooling_type: last.")
        return options

    def describe_model(self, stored: StoredModel) -> StoredModel:
        keys = self.options.model_dump(mode="json", include=_SAVED_OPTIONS) | self.options.own_keys()
        return replace(stored, labels=self.options.label_names or [], task_inputs=keys)

    def pooled(self, model: Any, batch: Microbatch) -> Tensor:
        """Return one vector for each sequence, by the model's `pooling_type`: [sequences, hidden size]."""

        def encode(rows: Tensor | None = None) -> Tensor:
            return model.bert(batch.inputs["input_ids"], batch.packing, _token_types(model, batch), rows=rows)

        return pool(encode, batch.packing, model.config.pooling_type)

    def outputs(self, model: Any, batch: Microbatch) -> Tensor:
        """Return the model's outputs, with a row for each target."""
        input_ids, targets = batch.inputs["input_ids"], batch.inputs["target_indices"]
        token_types = _token_types(model, batch)
        return model(input_ids, token_type_ids=token_types, target_indices=targets, packing=batch.packing).logits

    def criterion(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss of these outputs."""
        raise NotImplementedError(f"{type(self).__name__} needs a method criterion(self, outputs, labels).")

    def loss(self, model: Any, batch: Microbatch) -> Tensor:
        return self.criterion(self.outputs(model, batch).float(), batch.inputs["labels"])

    def estimate_targets(self, batch: StepBatch) -> int:
        return batch.global_samples

    # Scores and predictions

    def split_outputs(self, outputs: Tensor, examples: list[Example]) -> list[np.ndarray]:
        """Split a microbatch's outputs into an array for each example, with a row for each of its targets."""
        return list(outputs.float().cpu().numpy()[:, None])

    def evaluate(self, source: Any, batches: Iterable[Microbatch], forward: Callable[..., Any]) -> dict[str, float]:
        """Gather the outputs of all ranks, and score the set as a whole."""
        found: dict[int, np.ndarray] = {}
        for batch in batches:
            outputs = forward(batch, self.outputs)
            if batch.samples:
                numbers = batch.inputs["example_ids"].tolist()
                found |= zip(numbers, self.split_outputs(outputs, [source[each] for each in numbers]), strict=True)
        return self.defined_scores(source, {number: each for part in gather(found) for number, each in part.items()})

    def score_files(self, files: Sequence[str], forward: Callable[..., Any]) -> dict[str, Any] | None:
        """Return a test set's scores, `rows` and `classes`; or None to have each row run, and passed to `score`.

        Args:
            files: The set.
            forward: Takes a microbatch and a function, as `Step.forward` does.
        """
        return None

    def metrics(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Return the task's metrics over a whole set. One that the set leaves undefined is NaN, and is not shown."""
        return {}

    def score(self, examples: Examples, outputs: Outputs) -> dict[str, float]:
        """Return the loss and the metrics of these outputs."""
        numbers = sorted(outputs)
        all_outputs = np.concatenate([outputs[number] for number in numbers], dtype=np.float64)
        all_labels = np.concatenate([examples.labels[number] for number in numbers])
        loss = self.criterion(torch.from_numpy(all_outputs), torch.from_numpy(all_labels))
        scores = {"loss": loss.item()} | self.metrics(all_outputs, all_labels)
        if self.options.group:
            scores["exact_match"] = self._group_exact_match(examples, outputs)
        return scores

    def predicted_labels(self, outputs: np.ndarray) -> np.ndarray:
        """Return the labels that these outputs stand for, in the form of the true ones."""
        raise UserError(f"A row of the task {self.name} is not simply right or wrong. Remove task.group.")

    def groups(self, examples: Examples) -> list[str] | None:
        """Return each row's value of `task.group`."""
        return [self.text(row, self.options.group) for row in examples.rows] if self.options.group else None

    def _group_exact_match(self, examples: Examples, outputs: Outputs) -> float:
        """Return the fraction of `task.group` values in which every row is predicted right."""
        groups, is_right = self.groups(examples) or [], defaultdict[str, bool](lambda: True)
        for number, output in outputs.items():
            right = (self.predicted_labels(output) == examples.labels[number]).all()
            is_right[groups[examples.row_numbers[number]]] &= bool(right)
        return sum(is_right.values()) / len(is_right)

    def source_digest(self, source: Any) -> str:
        return digest_of((source.fingerprint, self.groups(source)))

    def defined_scores(self, examples: Examples, outputs: Outputs) -> dict[str, float]:
        """Return `score` without the metrics that are undefined."""
        scores = self.score(examples, outputs)
        return {name: float(value) for name, value in scores.items() if name == "loss" or not math.isnan(value)}

    def scores_by_class(self, examples: Examples, outputs: Outputs) -> dict[str, dict[str, float]]:
        """Return the precision, recall, F1 and support of each class, if the task has classes."""
        return {}

    def sample_outputs(self, examples: Examples) -> Outputs | None:
        """Return made-up outputs for a set, to learn before training which metrics it defines."""
        return None

    def deciding_metric(self, source: Any) -> str:
        """Return the metric that picks the best checkpoint, or raise if this evaluation set does not define it."""
        metric, outputs = self.options.metric or self.best_metric, self.sample_outputs(source)
        known = [*self.defined_scores(source, outputs)] if outputs else [metric]
        if metric not in known:
            raise UserError(
                f"The best checkpoint is picked by '{metric}', but on {source.origin} this task has "
                f"{', '.join(known)}. Set task.metric to one of them, or evaluate on more varied labels."
            )
        return metric

    def predict(self, output: np.ndarray) -> dict[str, Any]:
        """Return the columns that `flexbert predict` adds to a row, from the model's output for it."""
        raise NotImplementedError(f"{type(self).__name__} needs a method predict(self, output).")

    def unlabelled(self, row: Record) -> Record:
        """Return a row to be labelled in the form that `encode` takes."""
        return row

    def predict_row(self, row: Record, windows: list[Example], outputs: list[np.ndarray]) -> dict[str, Any]:
        """Return a row's new columns, from the outputs for each of its windows."""
        return self.predict(outputs[0][0])


def rounded(probability: Any) -> float:
    """Return a number as a Python float with 6 decimals, for an output file."""
    return round(float(probability), 6)


def _token_types(model: Any, batch: Microbatch) -> Tensor | None:
    """Return the batch's token types, unless the model has an embedding for only one."""
    return batch.inputs["token_type_ids"] if getattr(model.config, "num_token_types", 2) > 1 else None
