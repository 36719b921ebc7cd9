"""The `task` section, which turns a run into fine-tuning."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt

from flexbert.config.data import DEFAULT_SOURCE
from flexbert.config.section import Section

Kind = Literal[
    "classification", "multi_label", "regression", "token_classification", "multiple_choice", "question_answering"
]
Names = Annotated[list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


def _named_sets(sets: Any) -> Any:
    return sets if isinstance(sets, dict) else {DEFAULT_SOURCE: sets}


class TaskInputs(Section):
    """How a record becomes the model's input. A fine-tuned model keeps these, for `flexbert predict`."""

    kind: Kind | None = None
    """By default, it follows from the training data."""
    text: str = "text"
    """The column of the text or its words. A template such as `{title}: {body}` joins columns."""
    text_pair: str | None = None
    """The same for a second text; the column `text_pair`, if there is one. A question's `context` is its second."""
    label: str = "label"
    """The column of the label: a name, a number, a list of them, a 0/1 vector, a choice's place, or answers."""
    choices: Names | None = None
    """For multiple choice: a column of lists (`choices` by default), or a column or template for each."""
    allow_empty: bool = False
    """Take an empty text as it is, instead of as a mistake."""
    max_seq_len: PositiveInt = 512
    """Longer inputs are cut. Words to tag and a question's context are read in overlapping windows instead."""
    max_answer_tokens: PositiveInt | None = None
    """The longest answer that is picked: by default 30, or the training data's longest if that is more."""
    unanswerable: bool | None = None
    """Whether a question may have no answer, as in SQuAD 2.0. By default, if a labelled one has none."""


class TaskConfig(TaskInputs):
    train: Names
    """Files, folders, globs, URLs, or `dataset:NAME:CONFIG:SPLIT`."""
    eval: Annotated[dict[str, Names], BeforeValidator(_named_sets), Field(min_length=1)]
    """The same, or several by name. The first decides which checkpoint is best."""
    label_names: list[str] | None = None
    """The names of all labels, in order. By default, those in the file's schema, or in the training data, sorted."""
    class_weights: Literal["balanced"] | dict[str, NonNegativeFloat] | None = None
    """What each label's training loss is multiplied by; 1 if not named. `balanced` gives each class an equal sum."""
    group: str | None = None
    """A column or template. It adds the metric `exact_match`: the share of groups with every row right."""
    format: str | None = None
    """The format of all files, where their names do not tell: `jsonl`, `csv`, `tsv`, `conll`, `parquet` or `arrow`."""
    columns: list[str] | None = None
    """The column names of CSV, TSV or CoNLL files that have no header row."""
    encoding: str | None = None
    """The encoding of files that are not UTF-8 and have no byte order mark."""
    metric: str | None = None
    """The metric that decides which checkpoint is best; the task's usual one by default."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row that are not the best."""
