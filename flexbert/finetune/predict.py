"""Labelling a file with a fine-tuned model."""

import logging
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from flexbert.config.task import Kind, TaskInputs
from flexbert.convert.load import build_model
from flexbert.convert.stored import StoredModel
from flexbert.data.batch import StepBatch
from flexbert.data.order.dealing import deal
from flexbert.data.records import BadRecord, ReadOptions, Record
from flexbert.data.records.record import free_name
from flexbert.data.tokenizer import tokenizer_from
from flexbert.errors import UserError
from flexbert.finetune.collate import model_inputs
from flexbert.finetune.encoding import ExampleEncoder
from flexbert.finetune.rows import read_task_records
from flexbert.model.tasks import LANGUAGE_MODELS
from flexbert.progress import phase

log = logging.getLogger(__name__)

_ROWS, _MICROBATCH_TOKENS = 256, 8192


def predict_rows(
    stored: StoredModel, names: list[str], changes: dict[str, Any], options: ReadOptions
) -> Iterator[dict[str, Any]]:
    """Each record's columns, with its prediction. `changes` are to how the model's inputs are found."""
    if stored.task in LANGUAGE_MODELS or not stored.tokenizer_files:
        raise UserError(
            f"{stored.origin} is not a fine-tuned model with a tokenizer. Make one with `flexbert finetune`."
        )
    inputs = TaskInputs(**{"kind": _kind_of(stored)} | stored.task_inputs | changes)
    records = read_task_records(names, inputs, options)
    first = next(records)
    if not stored.task_inputs and "text_pair" in first.values:
        inputs.text_pair = inputs.text_pair or "text_pair"
    if inputs.kind == "multiple_choice" and not inputs.choices:
        if "choices" not in first.values:
            raise UserError(f"{first.place}: There is no column 'choices'. Name the columns with --choices.")
        inputs.choices = ["choices"]

    added = {name: free_name(name, first.values) for name in ("prediction", "probability")}
    for name in (name for name in added if added[name] != name):
        log.warning(f"The input has a column '{name}' already, so the model's goes into '{added[name]}'.")
    predictor, records = _Predictor(stored, inputs), chain([first], records)
    with phase("Predicting", unit="rows") as predicting:
        while batch := list(islice(records, _ROWS)):
            for record, result in zip(batch, predictor(batch), strict=True):
                if taken := record.values.keys() & added.values():
                    raise BadRecord(record.place, f"The column '{taken.pop()}' would be overwritten. Rename it.")
                yield record.values | {added[name]: value for name, value in result.items()}
            predicting.advance(len(batch))
    if predictor.rows_cut:
        log.warning(f"{predictor.rows_cut:,} rows were cut to {inputs.max_seq_len} tokens. See --max-seq-len.")


def _kind_of(stored: StoredModel) -> Kind:
    config = stored.architecture
    if stored.task != "sequence_classification":
        return "multiple_choice" if stored.task == "multiple_choice" else "token_classification"
    if config.problem_type == "multi_label_classification":
        return "multi_label"
    return "regression" if config.num_labels == 1 else "classification"


class _Predictor:
    """Turns records into the columns that they gain."""

    def __init__(self, stored: StoredModel, inputs: TaskInputs) -> None:
        self.kind = inputs.kind
        self.rows_cut = 0
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.model: Any = build_model(stored).to(self.device)
        self.labels = stored.labels or [str(number) for number in range(stored.architecture.num_labels)]
        self.encode = ExampleEncoder(inputs, tokenizer_from(stored.tokenizer_files))

    @torch.no_grad()
    def __call__(self, records: list[Record]) -> list[dict[str, Any]]:
        by_record = self.encode(records)
        examples = list(chain.from_iterable(by_record))
        self.rows_cut += sum(example.was_cut for example in examples)
        config = self.model.config
        outputs: dict[int, torch.Tensor] = {}
        if self.kind == "multiple_choice":
            config.num_labels = max(len(example.sequences) for example in examples)
        for part in filter(len, deal(np.array([example.length for example in examples]), 1, _MICROBATCH_TOKENS)[0]):
            chosen = [examples[number] for number in part]
            arrays = model_inputs(chosen, self.kind, config.num_labels, config.num_token_types)
            batch = StepBatch.single(arrays).to(self.device)
            logits = self.model(**batch.inputs, packing=batch.packing).logits.cpu()
            rows = [len(example.word_starts) if self.kind == "token_classification" else 1 for example in chosen]
            outputs |= zip(part.tolist(), logits.split(rows), strict=True)
        in_order = (outputs[number] for number in range(len(examples)))
        return [self._read(torch.cat(list(islice(in_order, len(windows))))) for windows in by_record]

    def _read(self, logits: torch.Tensor) -> dict[str, Any]:
        if self.kind == "regression":
            return {"prediction": float(str(logits.numpy()[0, 0]))}  # the digits that 32 bits have, on any scale
        if self.kind == "multi_label":
            return {"prediction": [name for name, logit in zip(self.labels, logits[0], strict=True) if logit > 0]}
        probabilities, best = logits.softmax(1).max(1)
        if self.kind == "token_classification":
            return {"prediction": [self.labels[number] for number in best]}
        name = best.item() if self.kind == "multiple_choice" else self.labels[best]
        return {"prediction": name, "probability": round(probabilities.item(), 6)}
