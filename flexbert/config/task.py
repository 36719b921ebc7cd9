"""The sections that name labelled data: `task`, which makes a run fine-tune, and `probes`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

from flexbert.config.data import DEFAULT_SOURCE
from flexbert.config.section import Section

Names = Annotated[list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]
Check = Literal["unknown_tokens", "numbers", "overlap", "many_classes", "one_class", "spans", "marked_rows"]


def _named_sets(sets: Any) -> Any:
    """Return `task.eval` as a dict of evaluation sets by name. A single set gets the default name."""
    return sets if isinstance(sets, dict) else {DEFAULT_SOURCE: sets}


class TaskConfig(Section):
    """The keys that all supervised tasks have. Each kind declares its own beside its class."""

    model_config = ConfigDict(extra="allow")
    has_entry_keys = True

    kind: str | None = None
    """The task's name: a built-in one, or a plug-in's. By default, it follows from the training data."""
    train: Names
    """The training data: files, folders, globs, URLs, or `dataset:NAME:CONFIG:SPLIT`."""
    eval: Annotated[dict[str, Names], BeforeValidator(_named_sets), Field(min_length=1)] = Field({DEFAULT_SOURCE: []})
    """The evaluation data, or sets by name; the first picks the best checkpoint. By default, a tenth of `train`."""
    text: str = "text"
    """The column of the text or its words. A template such as `{title}: {body}` joins columns."""
    text_pair: str | None = None
    """The column or template of a second text: by default `text_pair` if there is one, or a question's `context`."""
    label: str = "label"
    """The column of the label, labels, tags, spans or answers. `a,b,c` names a column for each label."""
    choices: Names | None = None
    """For multiple choice: a column of lists (`choices` by default), or a column or template for each choice."""
    label_names: list[str] | None = None
    """The names of all labels, in order. By default, those in the file's schema, or in the training data, sorted."""
    group: str | None = None
    """A column or template. It adds the metric `exact_match`: the share of groups with every row right."""
    allow_empty: bool = False
    """Accept an empty text, which is otherwise an error."""
    max_seq_len: PositiveInt = 512
    """Longer inputs are cut. Words to tag and a question's context are read in overlapping windows instead."""
    format: str | None = None
    """The format of all files, where their names do not tell: `jsonl`, `csv`, `tsv`, `conll`, `parquet` or `arrow`."""
    columns: list[str] | None = None
    """The column names of CSV, TSV or CoNLL files that have no header row."""
    encoding: str | None = None
    """The encoding of files that are not UTF-8."""
    quoting: Literal["csv", "none"] | None = None
    """`csv`: quotation marks enclose fields. `none`: they are text. Needed only for a TSV that fits both readings."""
    allow: list[Check] = Field(default_factory=list)
    """Checks of the data to turn off. The error of each names it."""
    metric: str | None = None
    """The metric that decides which checkpoint is best; the task's usual one by default."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row that are not the best."""

    def own_keys(self) -> dict[str, Any]:
        """Return the keys that only this `kind` of task has, leaving out blank ones so that they get their defaults."""
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}


class ProbeConfig(Section):
    """A labelled task, or a retrieval set."""

    train: Names | None = None
    """The examples that the linear head is fitted to: files, folders, globs, URLs, or `dataset:NAME:CONFIG:SPLIT`."""
    eval: Names | None = None
    """The examples that the linear head is scored on."""
    kind: str | None = None
    """The kind of labelled task, but not `question_answering`. By default, it follows from the training data."""
    text: str = "text"
    """The column of the text. A template such as `{title}: {body}` joins columns."""
    text_pair: str | None = None
    """The column or template of a second text; `text_pair` by default, if there is one."""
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
    """The encoding of files that are not UTF-8."""
    quoting: Literal["csv", "none"] | None = None
    """`csv`: quotation marks enclose fields. `none`: they are text. Needed only for a TSV that fits both readings."""
    allow: list[Check] = Field(default_factory=list)
    """Checks of the data to turn off. The error of each names it."""
    max_examples: PositiveInt = 1000
    """The rows used of each set. They are the same in every run."""
    max_seq_len: PositiveInt = 128
    """Longer inputs are cut, to this or to the run's own `max_seq_len`."""

    @model_validator(mode="after")
    def _check_files(self) -> "ProbeConfig":
        """Raise unless the probe names the files of either a labelled task or a retrieval set, and only its keys."""
        given = {key for key in ("train", "eval", "queries", "passages", "qrels") if getattr(self, key)}
        if given not in ({"train", "eval"}, {"queries", "passages"}, {"queries", "passages", "qrels"}):
            raise ValueError("Give `train` and `eval`, or for retrieval `queries` and `passages`.")
        unused = [key for key in ("kind", "text_pair", "choices", "metric") if getattr(self, key)]
        if self.queries and unused:
            raise ValueError(f"A retrieval probe has no use for `{unused[0]}`. Remove it.")
        return self

    def as_task(self) -> TaskConfig:
        """Return the probe's data settings as a `task` section, so that the fine-tuning code can read its files."""
        return TaskConfig(**self.model_dump(include=set(TaskConfig.model_fields)))
