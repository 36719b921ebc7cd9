"""The base class of all config sections: they are frozen, refuse unknown keys, and word their errors for users."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_serializer, model_validator

from flexbert.config.limits import check_number
from flexbert.errors import UserError

Probability = Annotated[float, Field(ge=0, le=1)]
Switch = Annotated[bool, BeforeValidator(lambda value: False if value is None else value)]
SectionT = TypeVar("SectionT", bound="Section")

NO_SUGGESTION = "Remove it, or look up its name in docs/config.md."
_FROM_TRANSFORMERS = {  # its ModernBERT's options that are not spelt like ours
    "global_rope_theta": "rotary_emb_base",
    "local_rope_theta": "local_attn_rotary_emb_base",
    "local_attention": "sliding_window",
    "norm_eps": "norm_kwargs.eps",
    "norm_bias": "norm_kwargs.bias",
    "attention_bias": "attn_qkv_bias",
    "classifier_pooling": "pooling_type",
    "classifier_activation": "head_class_act",
    "embedding_dropout": "embed_dropout_prob",
}


class Section(BaseModel):
    """A part of a config. It cannot be changed; `replace` returns a changed copy."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", protected_namespaces=(), use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    no_effect: ClassVar[frozenset[str]] = frozenset()
    """Keys that are accepted and dropped: upstream ignores them, or our design has no need of them."""
    has_entry_keys: ClassVar[bool] = False
    """Whether other keys belong to the registry entry that the section names, and are checked against that."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        """Raise on unknown keys, unless `has_entry_keys`. Drop the `no_effect` keys and blank sections."""
        if values is None:
            values = {}
        if not isinstance(values, dict):
            return values
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        known = [*fields, *cls.no_effect]
        unknown = [str(key) for key in values if key not in known]
        if unknown and not cls.has_entry_keys:
            raise ValueError(" ".join(f"Unknown key '{key}'. {suggest(key, known)}" for key in unknown))
        # A blank value in YAML leaves a nested section at its defaults.
        return {
            key: value
            for key, value in values.items()
            if key in unknown or (key in fields and not (value is None and fields[key].default_factory))
        }

    @model_validator(mode="after")
    def _check_limits(self: SectionT) -> SectionT:
        """Raise if a number in this section is past its limit in `config.limits`."""
        for name, value in self:
            check_number(name, value, name)
        return self

    def replace(self: SectionT, **changes: Any) -> SectionT:
        """Return a copy with these keys changed. The new values are not validated."""
        return self.model_copy(update=changes)

    def replace_at(self: SectionT, key: str, value: Any) -> SectionT:
        """Return a copy with a new value at a dotted key, such as `optimizer.freeze.0.until`."""
        return _replace_at_path(self, key.split("."), value)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)


class Switches(Section):
    """A section in which naming a key turns that thing on, even with a blank value."""

    @model_validator(mode="before")
    @classmethod
    def _blank_means_defaults(cls, values: Any) -> Any:
        """Turn a blank or `true` value into `{}`, meaning on with defaults, and drop keys set to `false`."""
        if not isinstance(values, dict):
            return values
        return {key: {} if value in (None, True) else value for key, value in values.items() if value is not False}

    def enabled(self) -> dict[str, Any]:
        """Return the options of each entry that is turned on, by its name."""
        return {name: options for name, options in self if options is not None}

    @model_serializer(mode="wrap")
    def _leave_out_what_is_off(self, serialize: Any) -> dict[str, Any]:
        return {name: options for name, options in serialize(self).items() if options is not None}


def _replace_at_path(old: Any, path: list[str], value: Any) -> Any:
    """Return a copy of a section or list with `value` at `path`. Where the old value was text, it is stored as text."""
    if not path:
        return str(value) if isinstance(old, str) else value  # a registry entry's keys are kept as written
    if isinstance(old, list):
        return [_replace_at_path(each, path[1:], value) if str(at) == path[0] else each for at, each in enumerate(old)]
    return old.replace(**{path[0]: _replace_at_path(getattr(old, path[0]), path[1:], value)})


def parse(section: type[SectionT], values: Any, origin: object, within: str = "") -> SectionT:
    """Validate `values` as a section, or raise a `UserError` that names `origin` and each key, under `within`."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problems = "".join(f"\n  {_format_validation_error(problem, within)}" for problem in error.errors())
        raise UserError(f"{origin} is not valid:{problems}") from None


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known key nearest to an unknown one."""
    known = list(known)
    translated = [name for name in [_FROM_TRANSFORMERS.get(word, "")] if name.split(".")[0] in known]
    if close := translated or with_the_same_words(word, known) or get_close_matches(word, known, n=1, cutoff=0.7):
        return f"Did you mean '{close[0]}'?"
    return NO_SUGGESTION


def with_the_same_words(key: str, known: Iterable[str], at_least: int = 2) -> list[str]:
    """Return the known names that have all the `_`-separated words of `key`, in any order, shortest first.

    A key of fewer than `at_least` words matches nothing.
    """
    words = set(key.split("_"))
    return sorted((name for name in known if len(words) >= at_least and words <= set(name.split("_"))), key=len)


def _format_validation_error(problem: Any, within: str) -> str:
    """Format one pydantic error as `dotted.key: message`, with `within` as the key's prefix."""
    key = ".".join(map(str, [within, *problem["loc"]])).lstrip(".")
    if problem["type"] == "missing":
        return f"{key}: This key is required. Add it to the file, or pass {key}=VALUE."
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    else:
        message = f"{problem['msg']}, not {problem['input']!r}."
    return f"{key}: {message}" if key else message
