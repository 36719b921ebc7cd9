"""Sections that choose a registered entry. An entry's keys are the arguments of its signature."""

import inspect
import runpy
import sys
from collections.abc import Container, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic import ConfigDict, Field, GetCoreSchemaHandler, create_model
from pydantic_core import core_schema

from flexbert.config.section import Section, Switches, parse, suggest
from flexbert.errors import UserError
from flexbert.registry import BUILT_IN, PLUG_INS, build, entries, is_built_in

_CHECKED_TYPES = {"int": int, "float": float, "bool": bool, "str": str}


class Choice(Section):
    """A section whose `name` picks an entry of the registry."""

    model_config = ConfigDict(extra="allow")  # for a plug-in's arguments, which are checked apart

    name: str

    def arguments(self) -> dict[str, Any]:
        """Return every key but `name`: the keyword arguments of the chosen optimizer, scheduler or task."""
        return {key: value for key, value in self if key != "name"}


class ObjectiveConfig(Choice):
    has_entry_keys = True

    name: str
    """The task: `masked_lm`, `causal_lm`, `electra` or a plug-in's name. The other keys are the task's own."""


class _Arguments(Section):
    """The keyword arguments of a registry entry."""

    model_config = ConfigDict(arbitrary_types_allowed=True)


class NamedEntries(Switches):
    """A section whose keys are the names of registry entries, each with its own keys: `callbacks` or `loggers`."""

    model_config = ConfigDict(extra="allow")
    has_entry_keys = True

    def checked(self, kind: str) -> "NamedEntries":
        """Return a copy in which each entry's keys are checked, and have their defaults filled in."""
        return self.replace(**{name: check_keys(kind, name, keys, f"{kind}s.{name}").stored for name, keys in self})

    def build(self, kind: str) -> dict[str, Any]:
        """Return an instance of each entry, by the name that its state is stored under."""
        return {f"{kind} {name}": build(kind, name, check_keys(kind, name, keys).arguments) for name, keys in self}


@dataclass(frozen=True)
class Pluggable:
    """An annotation that lets a section name a plug-in, which has its own keys and the `shared` ones of `built_in`."""

    kind: str
    built_in: type[Choice]
    shared: tuple[str, ...] = ()

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        dump = core_schema.plain_serializer_function_ser_schema(lambda section: section and section.to_dict())
        return core_schema.no_info_wrap_validator_function(self._validate, handler(source), serialization=dump)

    def _validate(self, values: Any, as_built_in: Any) -> Any:
        """Validate the section against its plug-in's signature if it names one, and else with `as_built_in`."""
        if not isinstance(values, dict) or not isinstance(name := values.get("name"), str):
            return as_built_in(values)
        ours = self.built_in.model_fields
        check_name(self.kind, name, get_args(ours["name"].annotation))
        if name not in PLUG_INS[self.kind]:
            return as_built_in(values)
        fields: dict[str, Any] = {key: (ours[key].annotation, ours[key]) for key in self.shared}
        common = {key: value for key, value in values.items() if key in ("name", *fields)}
        kind: Any = create_model(name, __base__=Choice, **fields)
        section = kind.model_validate(common)
        return section.model_copy(update=check_keys(self.kind, name, _without_keys(values, common)).arguments)


def import_plug_ins(modules: Any, folder: Path) -> None:
    """Import modules by name, and run .py files. Both are also looked for in `folder` and in the current one."""
    homes = [folder.resolve(), Path.cwd()]
    sys.path += [str(home) for home in homes if str(home) not in sys.path]
    invalidate_caches()  # a notebook may have just written the module
    for module in map(str, modules if isinstance(modules, list) else [modules]):
        try:
            if not module.endswith(".py"):
                import_module(module)
            elif path := next((home / module for home in homes if (home / module).is_file()), None):
                runpy.run_path(str(path), run_name=f"plug_in_{path.stem}")  # its stem may be another module's name
            else:
                raise UserError(f"imports: There is no file {module}, beside the config or here. Check the path.")
        except ModuleNotFoundError as error:
            raise UserError(f"imports: Cannot import {module}: {error}. Install it, or correct its name.") from None


def check_name(kind: str, name: str, built_in: Iterable[str]) -> None:
    """Raise a `ValueError` with a suggestion unless `name` is built in, or a registered plug-in."""
    known = [*built_in, *PLUG_INS[kind]]
    if name not in known:
        close = get_close_matches(str(name), known, n=1, cutoff=0.7)
        hint = f"Did you mean '{close[0]}'?" if close else f"Choose from {', '.join(known)}."
        raise ValueError(f"Unknown {kind} '{name}'. {hint} For a plug-in, list its module under `imports`.")


class EntryKeys(NamedTuple):
    """The checked keys of a registry entry."""

    arguments: dict[str, Any]  # to call it with
    stored: dict[str, Any]  # as plain values, for the resolved config


def check_keys(kind: str, name: str, values: Any, section: str = "", other_keys: Iterable[str] = ()) -> EntryKeys:
    """Check a section's keys against the signature of the registered class or function that it names, and return them.

    Args:
        kind: The kind of entry.
        name: Its name.
        values: The keys, as written.
        section: Where they are in the config, for messages.
        other_keys: The section's other keys, to suggest for a misspelt one.
    """
    try:
        check_name(kind, name, BUILT_IN[kind])
    except ValueError as error:
        raise UserError(str(error)) from None
    keys = keys_of_entry(kind, name)
    fields = {str(field.alias): attribute for attribute, field in keys.model_fields.items()}
    unchecked = _without_keys(values, [*fields, *keys.no_effect]) if isinstance(values, dict) else {}
    takes_any = any(
        each.kind == each.VAR_KEYWORD for each in inspect.signature(entries(kind)[name]).parameters.values()
    )
    if unchecked and not takes_any:
        key = next(iter(unchecked))
        raise UserError(f"The {kind} {name}: Unknown key '{key}'. {suggest(str(key), [*fields, *other_keys])}")

    checked = parse(keys, _without_keys(values, unchecked) if unchecked else values, f"The {kind} {name}", section)
    stored = checked.model_dump(mode="json", by_alias=True, exclude_unset=not is_built_in(kind, name))
    return EntryKeys({key: getattr(checked, fields[key]) for key in stored} | unchecked, stored | unchecked)


def keys_of_entry(kind: str, name: str) -> type[Section]:
    """Return a `Section` class with a config key for each argument of a registered class or function."""
    entry, fields = entries(kind)[name], dict[str, Any]()
    parameters = list(inspect.signature(entry).parameters.values())[kind == "optimizer" :]  # which gets the model
    for number, each in enumerate(parameters):  # by alias, since an argument may have the name of a method
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            default = each.default if is_built_in(kind, name) else None  # a plug-in's may be any object
            fields[f"argument{number}"] = (
                _type_of(each),
                Field(... if each.default is each.empty else default, alias=each.name),
            )
    keys = create_model(name, __base__=_Arguments, **fields)
    keys.no_effect = getattr(entry, "no_effect", frozenset())
    return keys


def _without_keys(values: dict[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _type_of(parameter: inspect.Parameter) -> Any:
    """Return the type to validate an argument as: its annotation, or `Any` if that is missing or cannot be resolved."""
    if isinstance(parameter.annotation, str):  # postponed, and perhaps not importable
        return _CHECKED_TYPES.get(parameter.annotation, Any)
    return Any if parameter.annotation is parameter.empty else parameter.annotation
