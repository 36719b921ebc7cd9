"""Using a fine-tuned model: labelling a file, and scoring the model on a labelled one."""

import logging
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from flexbert.config.section import parse
from flexbert.config.task import Kind, TaskConfig, TaskInputs
from flexbert.convert.baseline import position_limit
from flexbert.convert.load import build_model
from flexbert.convert.stored import StoredModel
from flexbert.data.batch import StepBatch
from flexbert.data.order.dealing import deal
from flexbert.data.records import BadRecord, ReadOptions, Record
from flexbert.data.records.record import free_name
from flexbert.data.tokenizer import tokenizer_from
from flexbert.errors import UserError
from flexbert.finetune.answers import USUAL_ANSWER_TOKENS, best_answer
from flexbert.finetune.cells import as_list
from flexbert.finetune.collate import logits_by_example, model_inputs
from flexbert.finetune.encoding import Example, ExampleEncoder
from flexbert.finetune.entities import TagScheme, are_entity_tags, word_spans
from flexbert.finetune.examples import open_test_set
from flexbert.finetune.labels import WITH_CLASSES
from flexbert.finetune.rows import read_task_records, settle_question_columns
from flexbert.model.tasks import LANGUAGE_MODELS, task_logits
from flexbert.system.progress import phase

log = logging.getLogger(__name__)

_ROWS, _MICROBATCH_TOKENS = 256, 8192


def predict_rows(
    stored: StoredModel, names: list[str], changes: dict[str, Any], options: ReadOptions
) -> Iterator[dict[str, Any]]:
    """Each record's columns, with its prediction. `changes` are to how the model's inputs are found."""
    predictor = Predictor(stored, changes)
    inputs = predictor.inputs
    settle_question_columns(names, inputs, options)
    records = read_task_records(names, inputs, options)
    first = next(records)
    if not stored.task_inputs and "text_pair" in first.values:
        inputs.text_pair = inputs.text_pair or "text_pair"
    if inputs.kind == "multiple_choice" and not inputs.choices:
        if "choices" not in first.values:
            raise UserError(f"{first.place}: There is no column 'choices'. Name the columns with --choices.")
        inputs.choices = ["choices"]

    records, added = chain([first], records), dict[str, str]()
    with phase("Predicting", unit="rows") as predicting:
        while batch := list(islice(records, _ROWS)):
            for record, result in zip(batch, predictor(batch), strict=True):
                added = added or _free_names(result, first)
                if taken := record.values.keys() & added.values():
                    raise BadRecord(record.place, f"The column '{taken.pop()}' would be overwritten. Rename it.")
                yield record.values | {added[name]: value for name, value in result.items()}
            predicting.advance(len(batch))
    if predictor.rows_cut:
        log.warning(f"{predictor.rows_cut:,} rows were cut to {inputs.max_seq_len} tokens. See --max-seq-len.")


def score_model(stored: StoredModel, names: list[str], changes: dict[str, Any]) -> dict[str, Any]:
    """The scores on a test set, and those of each class. `changes` are keys of `task`."""
    predictor = Predictor(stored, {key: changes[key] for key in changes if key in TaskInputs.model_fields})
    settings = predictor.inputs.to_dict() | changes | {"train": names, "eval": names}
    if predictor.inputs.kind in WITH_CLASSES:
        settings["label_names"] = changes.get("label_names", predictor.labels)
        if (count := len(settings["label_names"])) != len(predictor.labels):
            raise UserError(
                f"--label-names lists {count}, but the model has {len(predictor.labels)} labels. Name each."
            )
    examples = open_test_set(parse(TaskConfig, settings, "The task"), predictor.tokenizer)
    logits: dict[int, np.ndarray] = {}
    with phase("Scoring", len(examples.examples), "examples") as scoring:
        while batch := examples.examples[len(logits) : len(logits) + _ROWS]:
            logits |= enumerate(predictor.logits(batch), len(logits))
            scoring.advance(len(batch))
    return {**examples.score(logits), "rows": len(set(examples.rows)), "classes": examples.scores_by_class(logits)}


def _free_names(result: dict[str, Any], record: Record) -> dict[str, str]:
    names = {name: free_name(name, record.values) for name in result}
    for name in (name for name in names if names[name] != name):
        log.warning(f"The input has a column '{name}' already, so the model's goes into '{names[name]}'.")
    return names


class Predictor:
    """Turns records into the columns that they gain."""

    def __init__(self, stored: StoredModel, changes: dict[str, Any]) -> None:
        if stored.task in LANGUAGE_MODELS or not stored.tokenizer_files:
            raise UserError(
                f"{stored.origin} is not a fine-tuned model with a tokenizer. Make one with `flexbert finetune`."
            )
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.model: Any = build_model(stored).to(self.device)
        self.tokenizer, config = tokenizer_from(stored.tokenizer_files), self.model.config
        stored.check_tokenizer(self.tokenizer, "Put its own tokenizer back.")
        self.labels = stored.labels or [str(number) for number in range(config.num_labels)]
        limit = position_limit(config) if stored.hf_config else np.inf
        usual = {"kind": _kind_of(stored.task, config), "max_seq_len": min(limit, TaskInputs().max_seq_len)}
        self.inputs = TaskInputs(**usual | stored.task_inputs | changes)
        if self.inputs.max_seq_len > limit:
            raise UserError(f"{stored.origin} takes {limit} tokens at most. Lower --max-seq-len.")
        self.encode = ExampleEncoder(self.inputs, self.tokenizer)
        self.rows_cut = 0

    def __call__(self, records: list[Record]) -> list[dict[str, Any]]:
        tags_words = self.inputs.kind == "token_classification"
        by_record = self.encode([self._with_words(each) for each in records] if tags_words else records)
        self.rows_cut += sum(windows[0].was_cut for windows in by_record)
        in_order = iter(self.logits(list(chain.from_iterable(by_record))))
        rows = zip(records, by_record, strict=True)
        return [self._columns(record, windows, list(islice(in_order, len(windows)))) for record, windows in rows]

    @torch.no_grad()
    def logits(self, examples: list[Example]) -> list[np.ndarray]:
        found: dict[int, np.ndarray] = {}
        for part in filter(len, deal(np.array([example.length for example in examples]), 1, _MICROBATCH_TOKENS)[0]):
            chosen, kind = [examples[number] for number in part], self.inputs.kind
            batch = StepBatch.single(model_inputs(chosen, kind)).to(self.device)
            logits = task_logits(self.model, batch.inputs, batch.packing)
            if logits.isnan().any():
                raise UserError(
                    f"{self.model.origin.origin} gives logits that are NaN. Name a checkpoint from before it diverged."
                )
            found |= zip(part.tolist(), logits_by_example(logits, chosen, kind), strict=True)
        return [found[number] for number in range(len(examples))]

    def _columns(self, record: Record, windows: list[Example], outputs: list[np.ndarray]) -> dict[str, Any]:
        inputs = self.inputs
        if inputs.kind == "question_answering":
            context = self.encode.reader.fill(record, inputs.text_pair or "")
            scored = [(window.offsets, logits[0]) for window, logits in zip(windows, outputs, strict=True)]
            most_tokens = inputs.max_answer_tokens or USUAL_ANSWER_TOKENS
            text, start, end, chance = best_answer(context, scored, most_tokens, bool(inputs.unanswerable))
            return {"prediction": text, "start": start, "end": end, "probability": _rounded(chance)}
        logits = torch.from_numpy(np.concatenate(outputs))
        if inputs.kind == "regression":
            return {"prediction": float(str(logits.numpy()[0, 0]))}  # the digits that 32 bits have, on any scale
        if inputs.kind == "multi_label":
            return {
                "prediction": [name for name, logit in zip(self.labels, logits[0], strict=True) if logit > 0],
                "probabilities": dict(zip(self.labels, map(_rounded, logits[0].sigmoid()), strict=True)),
            }
        chances, best = logits.softmax(1).max(1)
        if inputs.kind == "token_classification":
            return self._tags_and_entities(record, best.tolist(), chances)
        name = best.item() if inputs.kind == "multiple_choice" else self.labels[best]
        return {"prediction": name, "probability": _rounded(chances)}

    def _words(self, record: Record) -> tuple[str, list[tuple[int, int]], list[int]]:
        """The text, the places in it of the words that the model tags, and which of those `prediction` shows."""
        words = self.encode.reader.sequences(record)[0]
        text = record.values[self.inputs.text]
        if not (isinstance(text, str) and text.strip() and as_list(text) is None):
            ends = np.cumsum([len(word) + 1 for word in words]).tolist()
            spans = [(end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True)]
            return " ".join(words), spans, list(range(len(words)))
        # A run of characters between spaces has the tag of the word with its first letter.
        spans, runs = word_spans(text), re.finditer(r"(?:[^\w\s]+(?=\w))?(\S)\S*", text)
        starts = [start for start, _ in spans]
        return text, spans, [bisect_right(starts, run.start(1)) - 1 for run in runs]

    def _with_words(self, record: Record) -> Record:
        text, spans, _ = self._words(record)
        return Record(record.place, {self.inputs.text: [text[start:end] for start, end in spans]})

    def _tags_and_entities(self, record: Record, tags: list[int], chances: torch.Tensor) -> dict[str, Any]:
        text, spans, shown = self._words(record)
        columns: dict[str, Any] = {"prediction": [self.labels[tags[word]] for word in shown]}
        if are_entity_tags(self.labels):
            columns["entities"] = []
            for label, first, last in TagScheme(self.labels).entities(tags):
                start, end, chance = spans[first][0], spans[last][1], _rounded(chances[first : last + 1].mean())
                entity = {"label": label, "text": text[start:end], "start": start, "end": end, "probability": chance}
                columns["entities"].append(entity)
        return columns


def _kind_of(task: str, config: Any) -> Kind | str:
    if task != "sequence_classification":
        return task
    if config.problem_type == "multi_label_classification":
        return "multi_label"
    return "regression" if config.num_labels == 1 else "classification"


def _rounded(probability: Any) -> float:
    return round(float(probability), 6)
