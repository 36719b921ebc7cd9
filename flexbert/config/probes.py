"""The `probes` section: the user's own tasks, scored on the frozen model at each evaluation."""

from typing import Literal

from pydantic import PositiveInt, model_validator

from flexbert.config.section import Section
from flexbert.config.task import Names, TaskConfig


class ProbeConfig(Section):
    """A labelled task, or a retrieval set."""

    train: Names | None = None
    """The examples that the linear head is fitted to: files, folders, globs, URLs, or `dataset:NAME:CONFIG:SPLIT`."""
    eval: Names | None = None
    """The examples that it is scored on."""
    kind: Literal["classification", "multi_label", "regression", "token_classification", "multiple_choice"] | None = (
        None
    )
    """By default, it follows from the training data."""
    text: str = "text"
    """The column of the text. A template such as `{title}: {body}` joins columns."""
    text_pair: str | None = None
    """The same for a second text; the column `text_pair`, if there is one."""
    choices: Names | None = None
    """For multiple choice: a column of lists (`choices` by default), or a column or template for each."""
    label: str = "label"
    """The column of the label."""
    label_names: list[str] | None = None
    """The names of all labels, in order. By default, those in the training data, sorted."""
    metric: str | None = None
    """The metric to log; the kind's usual one by default."""
    queries: Names | None = None
    """For retrieval: rows with a `text`, and an `id` or the `relevant` passages' ids."""
    passages: Names | None = None
    """For retrieval: rows with an `id` and a `text`, and perhaps a `title`."""
    qrels: Names | None = None
    """For retrieval, in place of `relevant`: rows with `query-id`, `corpus-id` and `score`, as in BEIR."""
    format: str | None = None
    """The format of all files, where their names do not tell."""
    columns: list[str] | None = None
    """The column names of CSV or TSV files that have no header row."""
    encoding: str | None = None
    """The encoding of files that are not UTF-8 and have no byte order mark."""
    max_examples: PositiveInt = 1000
    """The rows used of each set. They are the same in every run."""
    max_seq_len: PositiveInt = 128
    """Longer inputs are cut, to this or to the run's own `max_seq_len`."""

    @model_validator(mode="after")
    def _check_files(self) -> "ProbeConfig":
        given = {key for key in ("train", "eval", "queries", "passages", "qrels") if getattr(self, key)}
        if given not in ({"train", "eval"}, {"queries", "passages"}, {"queries", "passages", "qrels"}):
            raise ValueError("Give `train` and `eval`, or for retrieval `queries` and `passages`.")
        if self.queries and (
            unused := [key for key in ("kind", "text_pair", "choices", "metric") if getattr(self, key)]
        ):
            raise ValueError(f"A retrieval probe has no use for `{unused[0]}`. Remove it.")
        return self

    def as_task(self) -> TaskConfig:
        return TaskConfig(**self.model_dump(include=set(TaskConfig.model_fields)))
