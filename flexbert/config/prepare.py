"""The settings of `flexbert prepare`, from its flags or from a YAML file."""

import codecs
from typing import Literal

from pydantic import Field, PositiveInt, field_validator, model_validator

from flexbert.config.section import Section
from flexbert.config.task import Names


class TextInputs(Section):
    inputs: list[str] = Field(min_length=1)
    """Files, folders, globs, URLs, or `dataset:NAME[:CONFIG[:SPLIT]]`."""
    format: str | None = None
    """The format of all files, where their names do not tell."""
    text: str = "text"
    """The column or key that holds the text, or its token ids. Without a `text`, `input_ids` is read."""
    columns: list[str] | None = None
    """The column names of CSV or TSV files that have no header row."""
    text_unit: Literal["line", "paragraph", "file"] = "line"
    """What makes one document in a text file."""
    encoding: str | None = None
    """The encoding of files that are not UTF-8."""
    quoting: Literal["csv", "none"] | None = None
    """`csv`: quotation marks enclose fields. `none`: they are text. Needed only for a TSV that fits both readings."""
    skip_bad: bool = False
    """Skip and count records that cannot be read, instead of stopping."""

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        """Return Python's canonical name for a text encoding, or raise if there is none."""
        try:
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"There is no encoding {name!r}. Try cp1252, latin-1 or utf-16-le.") from None


class PrepareConfig(TextInputs):
    tokenizer: str
    """A tokenizer's folder or hub name."""
    out: str
    """The folder to write `train` and `validation` into."""
    max_seq_len: PositiveInt | None = None
    """The longest document, with its special tokens. By default, texts are stored whole."""
    long_documents: Literal["split", "cut"] = "split"
    """What happens to a text past `max_seq_len`."""
    validation: float = Field(0.01, ge=0, lt=1)
    """The share of texts held out, chosen by a hash of their content."""
    shard_mb: float = Field(64, gt=0, le=2048)
    """The size of a shard."""
    pairs: bool = False
    """The rows are queries with their documents, for a retriever. Each text is cut at `max_seq_len`, or at 512."""
    query_prompt: str = ""
    """Put before each query of `pairs`."""
    document_prompt: str = ""
    """Put before each document of `pairs`."""
    keep: Names = Field(default_factory=list)
    """Conditions that a row must all meet, such as `language=en,de` and `score>=3`."""
    drop: Names = Field(default_factory=list)
    """Conditions of which a row must meet none."""
    drop_duplicates: bool = False
    """Keep only the first copy of each text."""
    min_tokens: PositiveInt | None = None
    """Drop texts with fewer tokens, not counting the special ones."""
    allow: list[Literal["unknown_tokens", "numbers"]] = Field(default_factory=list)
    """Checks to turn off. `unknown_tokens` accepts text that the tokenizer lacks; `numbers`, texts of digits."""

    @model_validator(mode="after")
    def _check_pairs(self) -> "PrepareConfig":
        """Raise if prompts are set without `pairs`, or if `pairs` is combined with `long_documents: split`."""
        if not self.pairs and (self.query_prompt or self.document_prompt):
            raise ValueError("Prompts are for queries and their documents. Pass --pairs too.")
        if self.pairs and "long_documents" in self.model_fields_set and self.long_documents == "split":
            raise ValueError("The texts of a pair are cut, and cannot be split. Remove --long-documents.")
        return self
