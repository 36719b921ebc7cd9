"""From users' records to a task's texts, with the file and row of whatever is wrong."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from string import Formatter
from typing import Any

from flexbert.config.task import TaskInputs
from flexbert.data.records import BadRecord, InputFile, ReadOptions, Record, conll, find_inputs, read_records, squad
from flexbert.data.records.lines import is_unicode
from flexbert.errors import UserError
from flexbert.finetune.cells import listed
from flexbert.finetune.entities import are_entity_tags

log = logging.getLogger(__name__)

SEPARATOR = "sep_token"  # in a template, the tokenizer's


def read_task_records(names: Sequence[str], inputs: TaskInputs, options: ReadOptions) -> Iterator[Record]:
    """`options` names the columns that are wanted besides the inputs."""
    named = [inputs.text, inputs.text_pair, *(inputs.choices or [])]
    wanted = [column for each in named if each for column in columns_in(each)]
    optional = ("text_pair", "choices", "answer_start")
    options = replace(options, wanted=tuple(dict.fromkeys([*wanted, *options.wanted])), optional=optional)
    count = 0
    for file in find_inputs(names, options.format):
        for record in read_records(_by_its_layout(file, inputs, options), options):
            if isinstance(record, BadRecord):
                raise record
            count += 1
            yield record
    if not count:
        raise UserError(f"{', '.join(names)} has no rows.")


def settle_question_columns(names: Sequence[str], inputs: TaskInputs, options: ReadOptions) -> None:
    """SQuAD's columns make a task question answering, and stand in for those that the user has not named."""
    if inputs.kind not in (None, "question_answering"):
        return
    file, columns = find_inputs(names, options.format)[0], set[str]()
    if file.format not in ("text", "conll"):
        options = replace(options, wanted=(), keeps_others=True)
        first = next(read_records(_by_its_layout(file, inputs, options), options), None)
        columns = {name.strip().casefold() for name in first.values} if isinstance(first, Record) else columns
    is_unnamed = (inputs.text, inputs.text_pair, inputs.label) == ("text", None, "label")
    if is_unnamed and {"question", "context"} <= columns and not {"text", "label"} & columns:
        inputs.kind = "question_answering"
    if inputs.kind:
        inputs.text = "question" if inputs.text == "text" and "text" not in columns else inputs.text
        inputs.text_pair = inputs.text_pair or ("text_pair" if "text_pair" in columns else "context")
        if inputs.label == "label" and "label" not in columns:
            inputs.label = "answer" if "answer" in columns and "answers" not in columns else "answers"


def _by_its_layout(file: InputFile, inputs: TaskInputs, options: ReadOptions) -> InputFile:
    """CoNLL files are as often named .txt or .tsv, and SQuAD's .json is not JSON Lines."""
    with file.explaining_errors():
        if file.format == "jsonl" and squad.is_squad(file, options):
            return replace(file, format="squad")
    if options.format or file.format not in ("text", "tsv") or inputs.kind not in (None, "token_classification"):
        return file
    with file.explaining_errors():
        tags = conll.first_tags(file, options)
    if not tags:
        return file
    if not inputs.kind and not are_entity_tags(tags[1:]):
        raise UserError(
            f"{file.url} has a word on each line, and blank lines between some. If those end sentences, pass "
            "--kind token_classification. If each line is an example, pass --kind classification."
        )
    log.info(f"Reading {file.url} as CoNLL: a blank line ends a sentence.")
    return replace(file, format="conll")


def columns_in(template: str) -> list[str]:
    try:
        return [name for _, name, _, _ in Formatter().parse(template) if name and name != SEPARATOR] or [template]
    except ValueError as error:
        raise UserError(f"The template {template!r} is not valid: {error}.") from None


@dataclass
class RowReader:
    """Finds a task's texts in a record."""

    inputs: TaskInputs
    sep_token: str

    def sequences(self, record: Record) -> list[Any]:
        """What is tokenized: a text, a pair, a pair for each choice, or a list of words."""
        inputs = self.inputs
        if inputs.kind == "token_classification":
            return [[self._checked(record, inputs.text, word) for word in self.words(record)]]
        text = self.fill(record, inputs.text)
        if not inputs.choices:
            return [(text, self.fill(record, inputs.text_pair)) if inputs.text_pair else text]
        return [(text, choice) for choice in self.choices(record)]

    def words(self, record: Record) -> list[Any]:
        return listed(record, self.inputs.text, r"\s+") or [""]

    def choices(self, record: Record) -> list[str]:
        names = self.inputs.choices or []
        if len(names) > 1:
            return [self.fill(record, name) for name in names]
        if len(choices := listed(record, names[0], r"\|")) < 2:
            raise BadRecord(record.place, f"The column '{names[0]}' must list two choices or more.")
        return [self._checked(record, names[0], choice) for choice in choices]

    def fill(self, record: Record, template: str) -> str:
        if template in record.values:
            return self._checked(record, template, record.values[template])
        values = {name: "" if value is None else value for name, value in record.values.items()}
        return self._checked(record, template, template.format_map({**values, SEPARATOR: self.sep_token}))

    def _checked(self, record: Record, column: str, text: Any) -> str:
        if isinstance(text, list | dict | bytes) or not is_unicode(str(text)):
            raise BadRecord(record.place, f"The column '{column}' holds {text!r:.40}, which is not text.")
        text = "" if text is None or text != text else str(text)  # pandas has NaN for a missing text
        if not (text.strip() or self.inputs.allow_empty):
            raise BadRecord(record.place, f"The text in '{column}' is empty. Fill it in, or remove the row.")
        return text
