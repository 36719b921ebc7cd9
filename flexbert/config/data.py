"""Where the documents are, and how they become batches."""

import re
from collections.abc import Container
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_serializer,
    model_validator,
)

from flexbert.config.duration import Tokens
from flexbert.config.section import Probability, Section
from flexbert.errors import UserError

DEFAULT_SOURCE = "default"
_WEIGHTS = {"share", "proportion", "repeat", "choose"}


def _parse_byte_size(size: object) -> object:
    """Convert a size such as `500mb` to bytes, in powers of 1,024. Any other type is returned as it is."""
    if not isinstance(size, str):
        return size
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?([kmgtp]?)b?", size.lower())):
        raise ValueError(f"{size!r} is not a size. Write it as 500mb or 2tb.")
    return int(float(match[1]) * 1024 ** " kmgtp".index(match[2] or " "))


class Location(Section):
    no_effect = frozenset({"keep_zip"})

    local: str | None = None
    """The folder of the MDS data; with `remote`, where fetched data is kept."""
    remote: str | None = None
    """A URL that fsspec opens, such as `s3://bucket/data`."""
    split: str | None = None
    """A subfolder of both."""
    token_dtype: Literal["uint8", "uint16", "int32", "uint32", "int64", "uint64"] | None = None
    """The type of token ids that are stored as bytes, where the data does not tell."""
    download_retry: NonNegativeInt | None = 4
    """How often a failed request is tried again."""
    download_timeout: PositiveFloat | None = 60
    """Seconds to wait for one request."""
    validate_hash: str | None = None
    """If set, remote shards are fetched whole, and checked against their hashes in index.json."""


class StreamConfig(Location):
    share: NonNegativeFloat | None = None
    """Its weight in tokens."""
    proportion: NonNegativeFloat | None = None
    """Its weight in documents."""
    repeat: NonNegativeFloat | None = None
    """How many passes over it make one epoch of the mixture."""
    choose: NonNegativeInt | None = None
    """How many of its documents make one epoch of the mixture."""

    def given(self, keys: Container[str]) -> dict[str, Any]:
        """Return the values of those `keys` that the config sets on this stream, leaving out nulls."""
        return {
            key: value for key in self.model_fields_set if key in keys and (value := getattr(self, key)) is not None
        }

    @model_serializer(mode="wrap")
    def _leave_out_defaults(self, serialize: Any) -> dict[str, Any]:
        """Serialize only the keys that differ from their defaults. A config may have thousands of streams."""
        fields = StreamConfig.model_fields
        return {key: value for key, value in serialize(self).items() if value != fields[key].default}


class Change(Section):
    at: Tokens
    """The run position, in tokens, from which this holds."""
    mlm_probability: Probability | None = None
    """The masking rate from then on."""
    shares: dict[str, NonNegativeFloat] | None = None
    """Each stream's weight in tokens from then on. One that is left out gets none."""
    temperature: PositiveFloat | None = None
    """The sampling temperature from then on."""


class ReadingOrder(Section):
    max_seq_len: PositiveInt
    """The longest sample, in tokens."""
    long_documents: Literal["cut", "split"] = "cut"
    """`split` uses all of a long document, as pieces of `max_seq_len`."""
    shuffle: bool = False
    """`false` keeps the stored order."""
    shuffle_seed: NonNegativeInt = 9176
    """Decides the order of the documents, and their masks."""


class Masking(Section):
    masking: Literal["tokens", "words", "spans"] = "tokens"
    """What is masked as one: a token, a whole word, or a span of up to 10 words."""
    mask_replace_prob: Probability = 0.8
    """The share of targets that are shown as the mask token."""
    random_replace_prob: Probability = 0.1
    """The share that are shown as a random token. The rest are shown as they are."""

    @model_validator(mode="after")
    def _check_replace_probs_sum_to_at_most_one(self) -> "Masking":
        if self.mask_replace_prob + self.random_replace_prob > 1 + 1e-9:
            raise ValueError("mask_replace_prob and random_replace_prob add up to more than 1. Lower one.")
        return self


class DatasetConfig(Masking, ReadingOrder, Location):
    no_effect = Location.no_effect | {
        "use_decoder_attn_mask",  # Ettin's: whether a token is padding, and we never pad
        "tokenizer_name",
        "predownload",
        "partition_algo",
        "num_canonical_nodes",
        "shuffle_algo",
    }

    streams: dict[str, StreamConfig] | None = None
    """Named sources to mix; for evaluation, sets to score one by one. What a stream leaves out, it takes from here."""
    temperature: PositiveFloat = 1.0
    """Each stream's share of tokens is raised to 1 / this. Above 1, small streams gain."""
    schedule: list[Change] = Field(default_factory=list)
    """Changes to the masking rate and the mixture, as the run goes on."""
    order_version: Literal[1, 2] | None = None
    """How streams are mixed. 2 keeps each step within a document of its budget, and is the default for over 8."""
    one_source_a_step: bool = False
    """Take each step whole from one stream, in turns by their weights, so that a query's negatives are of its kind."""
    epoch_size: PositiveInt | None = None
    """The documents that `1ep` stands for; those of one pass by default."""
    streaming: bool = True
    """Either value reads the data in the same way and order. It says how upstream read it, for a rescue."""
    check_tokenizer: bool = True
    """`false` trains on the data even if it seems to be from another tokenizer."""
    cache_limit: Annotated[PositiveInt, BeforeValidator(_parse_byte_size)] | None = None
    """The most fetched or unpacked data to keep for each stream, such as `500gb`."""
    mlm_probability: Probability = 0.0
    """The share of ordinary tokens that become targets. `masked_lm` requires it."""
    suppress_masking: bool = False
    """Ettin's mark of a decoder's data. It is an error under `masked_lm`."""
    eos_token_id: NonNegativeInt | None = None
    """For samples that are several texts joined: the token that ends each. Attention does not cross it."""
    bos_token_id: NonNegativeInt | None = None
    """The same, for a token that begins each text."""

    @property
    def locations(self) -> dict[str, Location]:
        """Each stream's location by name, with unset keys taken from the dataset. Without streams, the dataset's."""
        if not self.streams:
            return {DEFAULT_SOURCE: self}
        shared = self.model_dump(include=set(Location.model_fields))
        return {name: Location(**shared | stream.given(shared)) for name, stream in self.streams.items()}

    def masking_rate(self, position: int) -> float:
        """Return the `mlm_probability` that the schedule gives once `position` tokens have been trained."""
        rate = self.mlm_probability
        for change in self.schedule:
            if change.at <= position and change.mlm_probability is not None:
                rate = change.mlm_probability
        return rate

    @model_validator(mode="after")
    def _check_sources(self) -> "DatasetConfig":
        """Raise if a stream has neither `local` nor `remote`, or if both separator token ids are set."""
        if self.eos_token_id is not None and self.bos_token_id is not None:
            raise ValueError("Set eos_token_id or bos_token_id, not both.")
        if lost := [name for name, location in self.locations.items() if not (location.local or location.remote)]:
            raise ValueError(f"Set `local` or `remote`{f' for the stream {lost[0]}' if self.streams else ''}.")
        return self

    @model_validator(mode="after")
    def _check_weights(self) -> "DatasetConfig":
        """Raise if the streams mix kinds of sampling weight, or if all their weights are zero."""
        weights = [each.given(_WEIGHTS) for each in (self.streams or {}).values()]
        relative = {("share" in given, "proportion" in given) for given in weights}
        if len(relative) > 1 or any(len(given) > 1 for given in weights):
            raise ValueError(
                "Give every stream a `share`, or every one a `proportion`, or each at most `repeat` or `choose`."
            )
        if weights and all(given and not sum(given.values()) for given in weights):
            raise ValueError("Every stream has a weight of 0. Raise one.")
        return self

    @model_validator(mode="after")
    def _check_schedule(self) -> "DatasetConfig":
        """Raise if the schedule is out of order, or its `shares` name an unknown stream or are all zero."""
        streams = self.streams or {}
        if [each.at for each in self.schedule] != sorted({each.at for each in self.schedule}):
            raise ValueError("List the schedule's changes in the order of their `at`, each once.")
        for shares in (each.shares for each in self.schedule if each.shares is not None):
            if shares.keys() - streams.keys() or not sum(shares.values()):
                raise ValueError(f"The schedule's shares must give a weight to some of the streams {sorted(streams)}.")
        return self


class LoaderConfig(Section):
    no_effect = frozenset({"drop_last", "packing_buffer_size", "packing_prefetch_factor", "persistent_workers"})

    name: Literal["text"] = "text"
    """The only kind of loader."""
    corpus: DatasetConfig | None = Field(None, alias="dataset")
    """Required, unless there is a `task`."""
    sequence_packing: bool = False
    """`true`: a step holds batch size x `max_seq_len` tokens. `false`: it holds batch size documents."""
    batch_size_warmup_min_size: PositiveInt | None = None
    """The batch size of one device at the start of the run. It comes before the next key."""
    batch_size_warmup_global_min_size: PositiveInt | None = None
    """The same over all devices, so that their number does not matter. The batch grows in steps of this size."""
    batch_size_warmup_tokens: Tokens | None = None
    """The tokens over which the batch grows to `global_train_batch_size`."""
    num_workers: NonNegativeInt = 1
    """Loader processes for each rank. One keeps up with a GPU."""
    prefetch_factor: PositiveInt | None = 2
    """Steps that each worker prepares ahead."""
    pin_memory: bool = True
    """On a GPU, keep batches in pinned memory, so that copying them does not block."""
    timeout: NonNegativeFloat = 0
    """Seconds to wait for a worker's batch; 0 for no limit of its own."""
    mask_token_id: NonNegativeInt | None = None
    """It must be the tokenizer's. If the tokenizer has no mask token, this one of its added tokens becomes it."""
    pad_token_id: NonNegativeInt | None = None
    """The same for padding."""
    sep_token_id: NonNegativeInt | None = None
    """The same for the separator."""
    bos_token_id: NonNegativeInt | None = None
    """The same for the start of a text."""
    eos_token_id: NonNegativeInt | None = None
    """The same for the end of a text."""

    @property
    def dataset(self) -> DatasetConfig:
        """The `dataset` section. It raises a `UserError` in a fine-tuning config, which has none."""
        if self.corpus is None:
            raise UserError("This config fine-tunes on a `task`, and this needs a corpus. Use a pretraining config.")
        return self.corpus

    @property
    def is_mixture(self) -> bool:
        return bool(self.corpus and self.corpus.streams)

    @field_validator("batch_size_warmup_min_size", mode="before")
    @classmethod
    def _refuse_auto_warmup_size(cls, size: object) -> object:
        if size == "auto":
            raise ValueError("The batches must not depend on a device's memory. Give a number here, not auto.")
        return size

    @property
    def half_a_warmup(self) -> str | None:
        """A warning if the batch-size warmup has only one of its start size and its length; else None."""
        smallest = self.batch_size_warmup_min_size or self.batch_size_warmup_global_min_size
        if bool(smallest) == bool(self.batch_size_warmup_tokens):
            return None
        missing = "batch_size_warmup_tokens" if smallest else "batch_size_warmup_min_size"
        return f"The batch size has no warmup, as in upstream, because train_loader.{missing} is not set."
