"""Use a fine-tuned model: label rows, or score it on labelled ones."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from flexbert.convert.baseline import config_of, position_limit
from flexbert.data.records import Record
from flexbert.inference.output import Results
from flexbert.inference.runner import Compute, ModelOrName, Runner, Tag, open_model
from flexbert.inference.work import CHUNK_ROWS, Work, rows_in_memory
from flexbert.system.progress import phase
from flexbert.system.startup import Precision
from flexbert.tasks.build import task_of_model
from flexbert.tasks.examples import Example
from flexbert.tasks.splits import check_inputs


def predict(
    model: ModelOrName,
    rows: Iterable[str | Mapping[str, Any]],
    *,
    precision: Precision | None = None,
    microbatch_tokens: int | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Return each row with the columns that `flexbert predict` adds, such as `prediction`.

    Args:
        model: A fine-tuned model's path or name, or a loaded one, which runs on the device that it is on.
        rows: Texts, or dicts with the columns that the model was trained on; or a pandas DataFrame.
        precision: On a GPU: amp_bf16, amp_fp16 or fp32. By default, that of the model's training.
        microbatch_tokens: The most tokens in one forward pass.
        options: Keys of the config's `task` section, such as `text="{title}: {body}"` or `max_seq_len=128`.
    """
    given = rows_in_memory(rows)
    if not given:
        return []
    columns = given[0] if isinstance(given[0], Mapping) else ["text"]
    predictor = Predictor.for_columns(model, columns, options, Compute(precision, microbatch_tokens))
    return [row for results in predictor.process_in_memory(given) for row in results.rows()]


class Predictor(Work):
    """A fine-tuned model with its task, set up to read some files.

    Args:
        model: Its path or name, or the loaded model.
        files: The files to label or score.
        changes: Keys of `task` that differ from those that the model was trained with.
        compute: How to run it.
    """

    verb = "Predicting"

    def __init__(self, model: ModelOrName, files: list[str], changes: Mapping[str, Any], compute: Compute) -> None:
        opened = open_model(model)
        stored = opened.stored
        longest = position_limit(config_of(stored)) if stored.hf_config else math.inf
        self.files = files
        self.task = task_of_model(stored, opened.tokenizer, files, changes, longest)
        module = self.task.load_model(stored) if opened.module is None else opened.module
        super().__init__(Runner(opened, module, self.task, compute), self.task.options, self.task.input_columns)

    @classmethod
    def for_columns(
        cls, model: ModelOrName, columns: Iterable[str], changes: Mapping[str, Any], compute: Compute
    ) -> "Predictor":
        """Return a predictor for rows in memory that have these columns."""
        with TemporaryDirectory() as folder:  # a task finds its columns in a file
            header = Path(folder) / "rows.jsonl"
            header.write_text(json.dumps(dict.fromkeys(columns, "")))
            return cls(model, [str(header)], changes, compute)

    def process(self, chunks: Iterable[tuple[Tag, list[Record]]]) -> Iterator[tuple[Tag, Results]]:
        task = self.task

        def encoded() -> Iterator[tuple[Any, list[Example]]]:
            """Yield each chunk's (tag, records, windows of each row), with all its windows as one list of examples."""
            for tag, records in chunks:
                windows_by_row = task.encode([task.unlabelled(record) for record in records])
                yield (tag, records, windows_by_row), list(chain.from_iterable(windows_by_row))

        for (tag, records, windows_by_row), outputs in self.runner.run(task, encoded()):
            remaining = iter(outputs)
            found = [
                task.predict_row(record, windows, list(islice(remaining, len(windows))))
                for record, windows in zip(records, windows_by_row, strict=True)
            ]
            columns = {name: [each[name] for each in found] for name in found[0]}
            yield tag, self.results(records, columns, sum(windows[0].was_cut for windows in windows_by_row))

    def score(self) -> dict[str, Any]:
        """Return the task's scores on the files, the number of `rows` scored, and the scores of all `classes`."""
        own_scores = self.task.score_files(self.files, self.runner)
        if own_scores is not None:
            return own_scores
        task, rows = self.task, self.task.read(self.files)
        check_inputs(task, rows)
        task.learn_from_rows(rows)
        examples = task.tokenize(rows)
        task.check_examples(examples, is_training=False)
        remaining = iter(examples)
        chunks = ((None, chunk) for chunk in iter(lambda: list(islice(remaining, CHUNK_ROWS)), []))
        outputs: dict[int, Any] = {}
        with phase("Scoring", len(examples), "examples") as progress:
            for _, found in self.runner.run(task, chunks):
                outputs |= enumerate(found, len(outputs))
                progress.advance(len(found))
        details = {"rows": examples.labelled_rows, "classes": task.scores_by_class(examples, outputs)}
        return task.defined_scores(examples, outputs) | details
